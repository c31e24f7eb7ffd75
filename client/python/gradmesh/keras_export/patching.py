"""Replaces attributes of Keras's modules, classes and objects for the duration of an export."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch


class Patches(ExitStack):
    """A context that undoes all of its replacements on exit."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def while_tracing(self, owner: Any, name: str, substitute: Callable[..., Any]) -> None:
        """Has traces call `substitute`, or the original function if that returns NotImplemented.

        Eager calls keep the original. The exporter's parity check therefore compares each
        substitute with Keras's own code.
        """
        original = getattr(owner, name)

        @wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            is_traced = torch.compiler.is_exporting()
            result = substitute(*args, **kwargs) if is_traced else NotImplemented
            return original(*args, **kwargs) if result is NotImplemented else result

        self.set(owner, name, either)
