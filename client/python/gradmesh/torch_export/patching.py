"""Replaces attributes of PyTorch's classes and of Python's builtins for the time of a trace."""

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def patched(owner: object, **attributes: object) -> Iterator[None]:
    """Sets attributes of a module, a class or an object, and restores them on exit."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    for name, attribute in attributes.items():
        setattr(owner, name, attribute)
    try:
        yield
    finally:
        for name, attribute in before.items():
            if attribute is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, attribute)
