"""Lets Python's own functions, such as `len`, `int` and `math.sqrt`, take symbolic sizes.

Each of them would otherwise fix a size at the example's value.
"""

import builtins
import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import SymFloat, SymInt
from torch.fx.experimental.proxy_tensor import get_proxy_mode, handle_sym_dispatch
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import OpaqueUnaryFn_log

from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.source_files import is_framework

_LENGTH, _SQRT, _LOG, _LOG2 = len, math.sqrt, math.log, math.log2
_as_real: Callable[[Any], Any] = torch.sym_float

type _Namespace = dict[str, Any]


class NewConversionError(BaseException):
    """Ends an export whose trace has fixed a size that another trace can keep symbolic."""


# Holds the globals of the Python modules whose `int` and `float` are replaced in a trace.
_NAMESPACES: ContextVar[list[_Namespace] | None] = ContextVar("namespaces", default=None)


@contextmanager
def replacing_conversions(namespaces: list[_Namespace]) -> Iterator[None]:
    """Makes the traces in the body use symbolic forms of `int` and `float` in `namespaces`.

    Those two names cannot be replaced everywhere, since much code compares types. A trace that
    converts a size elsewhere adds that module's globals, and raises NewConversionError.
    """
    token = _NAMESPACES.set(namespaces)
    try:
        yield
    finally:
        _NAMESPACES.reset(token)


@contextmanager
def python_functions_on_sizes() -> Iterator[None]:
    """Wraps the call of the module in a trace."""
    replaced = _NAMESPACES.get()
    converting: dict[int, _Namespace] = {}
    with ExitStack() as undo:
        undo.enter_context(patched(builtins, len=_length))
        undo.enter_context(patched(math, sqrt=_sqrt, log=_log, log2=_log2))
        for kind, number in ((SymInt, int), (SymFloat, float)):
            exact = getattr(kind, f"__{number.__name__}__")
            methods = {f"__{to.__name__}__": _noting(exact, to, converting) for to in (int, float)}
            undo.enter_context(patched(kind, __format__=_format, **methods))
        for namespace in replaced or []:
            undo.enter_context(patched(_Globals(namespace), **_replacements(namespace)))
        yield
    if replaced is not None and (new := converting.keys() - set(map(id, replaced))):
        replaced += [converting[key] for key in new]
        raise NewConversionError


class _Globals:
    """Presents a module's globals as attributes."""

    def __init__(self, namespace: _Namespace) -> None:
        self.__dict__ = namespace


def _replacements(namespace: _Namespace) -> dict[str, object]:
    """Also covers functions that were imported by name, as by `from math import sqrt`."""
    functions = {id(_SQRT): _sqrt, id(_LOG): _log, id(_LOG2): _log2}
    imported = {name: functions[id(x)] for name, x in namespace.items() if id(x) in functions}
    types = {"int": _Int, "float": _Float}
    return {**imported, **{name: kind for name, kind in types.items() if name not in namespace}}


def _noting(
    exact: Callable[[Any], Any], to: type, converting: dict[int, _Namespace]
) -> Callable[[Any], Any]:
    def note_and_convert(size: Any) -> Any:
        frame = sys._getframe(1)
        is_open = size.node.hint is not None and size.node.expr.free_symbols
        if is_open and not is_framework(frame.f_code.co_filename):
            converting[id(frame.f_globals)] = frame.f_globals
        if to is int and isinstance(size, SymFloat):
            # Only the integer part needs a guard.
            return operator.index(math.trunc(size))
        return to(exact(size))

    return note_and_convert


class _StandIn(type):
    """A class of this type acts as its base, `int` or `float`, but keeps a size symbolic."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], SymInt | SymFloat):
            convert: Any = torch.sym_int if cls.__base__ is int else torch.sym_float
            return convert(args[0])
        return cls.__mro__[1](*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class _Int(int, metaclass=_StandIn):
    pass


class _Float(float, metaclass=_StandIn):
    pass


def _length(item: Any, /) -> Any:
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else _LENGTH(item)


def _sqrt(x: Any, /) -> Any:
    return torch.sym_sqrt(_as_real(x)) if isinstance(x, SymInt | SymFloat) else _SQRT(x)


def _log2(x: Any, /) -> Any:
    if isinstance(x, SymInt | SymFloat):
        return torch._sym_log2(_as_real(x))  # type: ignore[attr-defined]
    return _LOG2(x)


def _log(x: Any, /, *base: Any) -> Any:
    """PyTorch has a SymPy function for the natural logarithm, but no method of SymFloat."""
    if not isinstance(x, SymInt | SymFloat) or x.node.hint is None:
        return _LOG(x, *base)
    if base:
        return _log(x) / _LOG(*base)
    if get_proxy_mode():
        return handle_sym_dispatch(_log, (x,), {})
    real = _as_real(x).node
    node = SymNode(OpaqueUnaryFn_log(real.expr), real.shape_env, float, _LOG(real.hint))
    return SymFloat(node)  # type: ignore[no-untyped-call]


def _format(size: Any, _specification: str) -> str:
    """Gives a size's symbol, which suits a message and makes a lookup by that text fail."""
    return str(size)
