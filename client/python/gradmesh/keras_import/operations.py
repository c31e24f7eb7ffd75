"""Converts what a model computes outside layers, such as `x * 0.5` or `x[:, 0]`, for `network`.

Functions of `keras.ops` become `operation` layers, whose table is in
common/compiler/layers/operation.cc. Those that only move values become slices, reshapes and
permutations.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from gradmesh.keras_import.calls import Call
from gradmesh.keras_import.options import (
    Options,
    defaults_of,
    plain,
    refuse_overrides,
    stock_class,
    translate,
)
from gradmesh.keras_import.review import Review
from gradmesh.v1.layers_pb2 import Layer

type Described = tuple[str, Options]

COMPARISONS = (
    *("equal", "not_equal", "greater", "greater_equal", "less", "less_equal"),
    *("logical_and", "logical_or", "logical_not"),
)
ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "mod", "power", "maximum", "minimum"),
    *("abs", "negative", "reciprocal", "square", "sqrt", "rsqrt", "sign", "ceil", "floor", "round"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "erf"),
    *("clip", "where", "stop_gradient", *COMPARISONS),
)
ALONG_AXES = ("sum", "mean", "max", "min", "var", "std", "cumsum", "softmax")
_ALIASES = {"absolute": "abs", "true_divide": "divide", "amax": "max", "amin": "min"}
# A job computes in floats, which stand for these integers but not for narrow ones that wrap around.
_INTEGERS = ("int32", "int64")


class _UnsupportedError(Exception):
    """The operation is known, but a job cannot compute it with these arguments."""


def describe_operation(call: Call, review: Review) -> Described | None:
    """Returns the kind and options of a layer that reads the call's tensors, or else refuses."""
    name = re.sub(r"(?<=.)(?=[A-Z])", "_", stock_class(call.operation).__name__).lower()
    name = _ALIASES.get(name, name)
    if name not in (*_CONVERTERS, *ELEMENTWISE, *ALONG_AXES):
        review.refuse("gradmesh has no such operation")
        return None
    refuse_overrides(call.operation, review)
    settings = {
        option: getattr(call.operation, option)
        for option in defaults_of(stock_class(call.operation)).keys() - {"name"}
        if hasattr(call.operation, option)
    }
    try:
        if name in _CONVERTERS:
            return _CONVERTERS[name](call, settings)
        options = _along_axes(call, settings) if name in ALONG_AXES else _operands(call, settings)
        _check_type(call.outputs[0], name)
    except _UnsupportedError as error:
        review.refuse(str(error))
        return None
    message = Layer.DESCRIPTOR.fields_by_name["operation"].message_type
    options |= translate(settings, message, defaults_of(stock_class(call.operation)), review)
    return "operation", {"function": name} | options


def index_text(items: Sequence[Any]) -> str:
    """Writes the items of an index as they stand between Python's brackets."""

    def written(item: Any) -> str:
        if isinstance(item, slice):
            parts = (item.start, item.stop, item.step)[: 2 if item.step is None else 3]
            return ":".join("" if part is None else str(int(part)) for part in parts)
        return "..." if item is Ellipsis else str(item)

    return ", ".join(map(written, items))


def _operands(call: Call, settings: Options) -> Options:
    """Returns the options for an elementwise function's constants, and pops those of `settings`."""
    operands = list(call.arguments.values())
    operands += [settings.pop(bound) for bound in ("x_min", "x_max") if bound in settings]
    tensors = [x for x in operands if isinstance(x, keras.KerasTensor)]
    if len({x.ndim for x in (*tensors, call.outputs[0])}) > 1:
        raise _UnsupportedError("its inputs must have the same number of dimensions")
    if len(tensors) != len(call.tensors_read) or (
        len(operands) == 3 and operands[0] is not tensors[0]
    ):
        raise _UnsupportedError("it does not support this choice of tensors and constants")
    options: Options = {}
    for option, operand in zip(("x1", "x2"), operands[-2:], strict=False):
        if isinstance(operand, keras.KerasTensor):
            continue
        constant = _constant(operand)
        if constant.ndim == tensors[0].ndim and len(constant) > 1:
            raise _UnsupportedError("its constant has a value for each row of a batch")
        options[option] = constant.ravel().tolist()
        if constant.size > 1 and options.setdefault("shape", constant.shape) != constant.shape:
            raise _UnsupportedError("its two constants must have the same shape")
    return {option: plain(value) for option, value in options.items()}


def _constant(operand: Any) -> np.ndarray[Any, Any]:
    if isinstance(operand, keras.Variable) or getattr(operand, "requires_grad", False):
        raise _UnsupportedError("it reads a variable, which only a layer may do")
    if keras.ops.is_tensor(operand):
        operand = keras.ops.convert_to_numpy(operand)
    constant = np.asarray(operand, np.float64)
    if not np.isfinite(constant).all():
        raise _UnsupportedError("its constants must be finite numbers")
    return constant


def _along_axes(call: Call, settings: Options) -> Options:
    return {"axis": _axes(settings.pop("axis"), call.first_argument.ndim)}


def _axes(given: Any, ndim: int) -> list[int]:
    """Returns the axes without negative ones. The batch axis must not be among them."""
    axes = [0] if given is None else [int(axis) % ndim for axis in np.ravel(given)]
    if 0 in axes:
        raise _UnsupportedError(f"axis={plain(given)} includes the rows of the batch")
    return axes


def _check_type(result: keras.KerasTensor, name: str) -> None:
    allowed = ("bool",) if name in COMPARISONS else _INTEGERS
    if "float" not in result.dtype and result.dtype not in allowed:
        raise _UnsupportedError(f"it computes in {result.dtype}; cast its inputs to float32 first")


def _slice(items: Sequence[Any], ndim: int) -> Described:
    spanned = ndim - sum(item is not None and item is not Ellipsis for item in items)
    if not (items[0] == slice(None) or (items[0] is Ellipsis and spanned > 0)):
        raise _UnsupportedError('its index must keep all the rows of the batch, with ":" first')
    return "slice", {"index": index_text(items)}


def _get_item(call: Call, _: Options) -> Described:
    key = call.arguments["key"]
    items = list(key) if isinstance(key, tuple | list) else [key]
    bounds = [[x.start, x.stop, x.step] if isinstance(x, slice) else x for x in items]
    if any(isinstance(x, keras.KerasTensor | bool) for x in keras.tree.flatten(bounds)):
        raise _UnsupportedError("its index must consist of whole numbers and ranges of them")
    return _slice(items, call.first_argument.ndim)


def _index_at(axes: list[int], item: Any, call: Call) -> Described:
    items = [item if axis in axes else slice(None) for axis in range(max(axes, default=0) + 1)]
    return _slice(items, call.first_argument.ndim)


def _expand_dims(call: Call, settings: Options) -> Described:
    return _index_at(_axes(settings["axis"], call.outputs[0].ndim), None, call)


def _squeeze(call: Call, settings: Options) -> Described:
    shape = call.first_argument.shape
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    axes = _axes(ones if settings["axis"] is None else settings["axis"], len(shape))
    return _index_at(axes, 0, call)


def _flip(call: Call, settings: Options) -> Described:
    axes = _axes(settings["axis"], call.first_argument.ndim)
    return _index_at(axes, slice(None, None, -1), call)


def _reshape(call: Call, settings: Options) -> Described:
    rows, *target = plain(np.ravel(settings["newshape"]))
    row = call.first_argument.shape[1:]
    if rows != -1 or None in row or math.prod(row) != math.prod(target):
        raise _UnsupportedError("its shape must keep the rows of the batch; use a Reshape layer")
    if target:
        return "reshape", {"target_shape": target}
    return _slice([slice(None), *[0] * len(row)], 1 + len(row))


def _transpose(call: Call, settings: Options) -> Described:
    ndim = call.first_argument.ndim
    first, *others = [axis % ndim for axis in settings["axes"] or range(ndim)[::-1]]
    if first != 0 or not others:
        raise _UnsupportedError("its axes must keep the rows of the batch first")
    return "permute", {"dims": plain(others)}


def _matmul(call: Call, _: Options) -> Described:
    if [x.ndim for x in call.tensors_read] != [3, 3]:
        raise _UnsupportedError("it needs two tensors of the shape [rows, m, n]")
    return "dot", {"axes": [2, 1]}


def _cast(call: Call, _: Options) -> Described:
    dtype = call.outputs[0].dtype
    # Every operation casts its inputs to float32.
    if dtype == "float32":
        return "operation", {"function": "multiply", "x2": 1}
    if dtype in _INTEGERS:
        return "operation", {"function": "to_ids"}
    if dtype == "bool":
        return "operation", {"function": "not_equal", "x2": 0}
    raise _UnsupportedError(f"dtype={dtype!r} is not supported")


_CONVERTERS: dict[str, Callable[[Call, Options], Described]] = {
    "get_item": _get_item,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "flip": _flip,
    "reshape": _reshape,
    "transpose": _transpose,
    "matmul": _matmul,
    "cast": _cast,
}
