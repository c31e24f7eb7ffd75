"""Snapshots the Python objects that a module can reach, to detect and undo changes to them.

The export uses this to leave the user's module as it was, and to refuse a module that keeps state
in Python, which a Program cannot do.
"""

import argparse
import itertools
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from gradmesh.torch_export.source_files import is_users

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
# Larger arrays are data, not state, and copying them would double the memory of an export.
_LARGEST_COPY = 1 << 20
_ABSENT = object()

type _Contents = dict[Any, Any]


@contextmanager
def left_unchanged(module: nn.Module) -> Iterator[None]:
    """Undoes what the body does to the module, its hooks and the random number generators."""
    snapshot = Snapshot(module)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        snapshot.restore()


class Snapshot:
    """A record of a module's attributes, and of the containers, closures and globals they reach.

    The walk stops at objects of installed libraries, such as loggers, unless a submodule comes from
    the same library, as with the configs of transformers.
    """

    def __init__(self, module: nn.Module, copies_tensors: bool = True) -> None:
        """`copies_tensors` must be false during a trace, which would record the copying."""
        self._copies_tensors = copies_tensors
        self._packages = {_package(type(part)) for part in module.modules()} - {"torch"}
        # Maps each object's path to a format string for its items' paths, and to those items.
        self._contents: dict[str, tuple[str, _Contents]] = {}
        self._undo: list[Callable[[], object]] = []
        pending: deque[tuple[str, Any]] = deque(
            [("self", module), ("random", random), ("numpy.random", np.random)]
        )
        seen: dict[int, object] = {}
        while pending:
            path, item = pending.popleft()
            if id(item) in seen or (found := self._record(item)) is None:
                continue
            seen[id(item)] = item
            self._contents[path] = form, contents = found
            pending += [
                (path + form.format(key), child)
                for key, child in contents.items()
                if not isinstance(child, _PLAIN) and form
            ]

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def changes(self, later: "Snapshot", with_new_keys: bool = True) -> list[str]:
        """Returns the paths of the objects that differ in `later`.

        `with_new_keys=False` ignores added attributes and keys, which are often caches or hooks.
        """
        paths = []
        for path in self._contents.keys() & later._contents.keys():
            (form, old), (_, new) = self._contents[path], later._contents[path]
            keys = (
                old | new if with_new_keys else [k for k in old if not _is_filled_in(k, old, new)]
            )
            paths += [
                (path + form.format(key)).removesuffix("['length']")
                for key in keys
                if not _is_same(old.get(key, _ABSENT), new.get(key, _ABSENT), self._copies_tensors)
            ]
        return sorted(set(map(_as_in_source, paths)), key=lambda path: (len(path), path))

    def _record(self, item: Any) -> tuple[str, _Contents] | None:
        """Records how to restore `item`, and returns its contents. Returns None if it is opaque."""
        if (state := self._record_state(item)) is not None:
            return "", {"": state}
        if isinstance(item, dict):
            return "[{!r}]", self._record_mapping(item)
        if isinstance(item, list | deque | set | tuple):
            items = list(item)
            if not isinstance(item, tuple):
                self._undo.append(partial(_refill, item, items))
            return "[{!r}]", {"length": len(items)} | dict(enumerate(items))
        if isinstance(item, MethodType):
            return ".{}", {"__self__": item.__self__, "__func__": item.__func__}
        if isinstance(item, partial):
            return ".{}", {"func": item.func, "args": item.args, "keywords": item.keywords}
        if isinstance(item, FunctionType):
            return ": {}", self._record_function(item)
        if isinstance(item, type):
            return (".{}", self._record_class(item)) if _is_users_class(item) else None
        if isinstance(item, torch.Tensor) or not self._is_open(item):
            return None
        attributes = self._record_mapping(vars(item))
        return ".{}", attributes | {"__class__": type(item)}

    def _record_state(self, item: Any) -> bytes | None:
        """Returns a copy of the state of an array or a generator, and None for anything else."""
        state: Any = None
        if item is random or type(item) is random.Random:
            self._undo.append(partial(item.setstate, state := item.getstate()))
        elif item is np.random or isinstance(item, np.random.RandomState):
            self._undo.append(partial(item.set_state, state := item.get_state(legacy=False)))
        elif isinstance(item, np.random.Generator):
            state = item.bit_generator.state
            self._undo.append(partial(setattr, item.bit_generator, "state", state))
        elif isinstance(item, itertools.count):
            return repr(item).encode()
        elif isinstance(item, np.ndarray) and item.size <= _LARGEST_COPY and item.flags.writeable:
            self._undo.append(partial(np.copyto, item, state := item.copy()))
            return bytes(state.tobytes())
        elif self._copies_tensors and _is_small_tensor(item):
            self._undo.append(partial(_copy_back, item, state := item.detach().clone()))
            return _bytes(state)
        elif hasattr(type(item), "cache_clear") and is_users(_file_of(item)):
            # A functools cache is cleared, since it would keep the trace's fake tensors.
            self._undo.append(item.cache_clear)
        return None if state is None else pickle.dumps(state)

    def _record_mapping(self, mapping: dict[Any, Any]) -> _Contents:
        # A subclass may compute its items on demand, and an OrderedDict has an order of its own.
        base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
        contents = dict(base.items(mapping))

        def undo() -> None:
            if not _are_identical(base.keys(mapping), contents) or not _are_identical(
                base.values(mapping), contents.values()
            ):
                mapping.clear()
                for key, value in contents.items():
                    mapping[key] = value

        self._undo.append(undo)
        return contents

    def _record_function(self, function: FunctionType) -> _Contents:
        code, scope = function.__code__, function.__globals__
        contents = {"__wrapped__": getattr(function, "__wrapped__", None)}
        if not is_users(code.co_filename):
            return contents
        cells: Iterable[CellType] = function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            # A cell is empty until its variable is assigned.
            with suppress(ValueError):
                contents[name] = cell.cell_contents
                self._undo.append(partial(setattr, cell, "cell_contents", contents[name]))
        named = {name: scope[name] for name in code.co_names if name in scope}
        self._undo.append(partial(scope.update, named))
        return contents | named | {"__defaults__": function.__defaults__}

    def _record_class(self, cls: type) -> _Contents:
        contents = {name: item for name, item in vars(cls).items() if not name.startswith("__")}

        def undo() -> None:
            for name, item in contents.items():
                if vars(cls).get(name) is not item:
                    setattr(cls, name, item)

        self._undo.append(undo)
        return contents | {"__bases__": cls.__bases__, "__call__": vars(cls).get("__call__")}

    def _is_open(self, item: object) -> bool:
        """Returns whether the walk looks at the attributes of `item`."""
        return isinstance(getattr(item, "__dict__", None), dict) and (
            isinstance(item, nn.Module | SimpleNamespace | argparse.Namespace)
            or _package(type(item)) in self._packages
            or _is_users_class(type(item))
        )


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _file_of(item: Any) -> str:
    name = getattr(item, "__module__", "builtins")
    if str(name).partition(".")[0] in sys.stdlib_module_names:
        return "<frozen>"
    return getattr(sys.modules.get(name), "__file__", None) or ""


def _is_users_class(cls: type) -> bool:
    return is_users(_file_of(cls))


def _as_in_source(path: str) -> str:
    """Turns "self._modules['head'].calls" into "self.head.calls", and drops a function's path."""
    for holder in ("._modules['", "._buffers['"):
        first, *others = path.split(holder)
        path = ".".join([first, *(other.replace("']", "", 1) for other in others)])
    return path.rpartition(": ")[2]


def _is_small_tensor(item: object) -> bool:
    return (
        type(item) is torch.Tensor
        and item.layout == torch.strided
        and not (item.is_meta or item.is_quantized)
        and item.numel() <= _LARGEST_COPY
    )


def _bytes(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    return flat.copy_(tensor.detach().flatten()).view(torch.uint8).numpy().tobytes()


def _copy_back(tensor: torch.Tensor, original: torch.Tensor) -> None:
    if tensor.shape == original.shape and _bytes(tensor) != _bytes(original):
        tensor.detach().copy_(original)


def _refill(container: Any, items: list[object]) -> None:
    if not _are_identical(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _are_identical(first: Iterable[object], second: Iterable[object]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _is_filled_in(key: object, old: _Contents, new: _Contents) -> bool:
    """Returns whether a None has become a string, as `problem_type` does in a first call."""
    return old[key] is None and isinstance(new.get(key), str)


def _is_same(old: object, new: object, by_contents: bool) -> bool:
    """Compares shallowly. An object's contents are compared under their own paths."""
    if old is new:
        return True
    if type(old) is not type(new) or (isinstance(old, torch.Tensor) and not by_contents):
        return False
    return not isinstance(old, _PLAIN) or bool(old == new) or (old != old and new != new)
