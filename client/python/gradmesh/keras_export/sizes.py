"""Lets Keras compute with the symbolic sizes of a trace as it does with integers.

Keras fails on a `torch.SymInt` in three ways: it finds no dtype for it, it takes it for a sequence
because it is not an `int`, and it reads sizes back from tensors, which have no contents in a trace.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from keras.src.backend.common import dtypes
from keras.src.backend.torch import numpy as backend_numpy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradmesh.keras_export.patching import Patches

_PYTHON_TYPES: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_INTEGERS = (torch.int32, torch.int64)
# A tensor of integers whose elements are known holds them in this attribute, as a NumPy array of
# Python objects.
_KNOWN = "_gradmesh_known_elements"
_MOST_KNOWN = 64


def accept_symbolic_sizes(patches: Patches) -> None:
    promote = dtypes._lattice_result_type

    def promote_sizes(*types: Any) -> Any:
        return promote(*(_PYTHON_TYPES.get(each, each) for each in types))

    def is_instance(item: object, kinds: Any) -> bool:
        return isinstance(item, kinds) or (type(item) is torch.SymInt and isinstance(0, kinds))

    patches.set(dtypes, "_lattice_result_type", promote_sizes)
    # The module's global hides the built-in function from all operations of the back end.
    patches.set(backend_numpy, "isinstance", is_instance)


def pinned(x: Tensor, axis: int, size: int) -> Tensor:
    """Returns `x` with a plain integer as the size of an axis, which the trace then fixes."""
    shape = list(x.shape)
    if type(shape[axis]) is int:
        return x
    torch._check(shape[axis] == size)  # type: ignore[no-untyped-call]
    shape[axis] = size
    return x.reshape(shape)


class SizeTensors(TorchFunctionMode):
    """Makes tensors of symbolic sizes, and gives the sizes back to the calls that need numbers."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.as_tensor and not isinstance(args[0], Tensor):
            return _as_tensor(*args, **kwargs)
        if name in _READERS and (known := _known(args[0])) is not None:
            return _READERS[name](known)
        if name in _TAKE_SIZES:
            keeps = name in _TAKE_TENSOR_FIRST and bool(args)
            args = [*args[:keeps], *map(_as_sizes, args[keeps:])]
            kwargs = {key: _as_sizes(item) for key, item in kwargs.items()}
        call = _REWRITES.get(func) or func
        result = call(*args, **kwargs)
        if name in _FOLLOWED:
            _follow(_FOLLOWED[name], result, args, kwargs)
        elif args and result is args[0] and _known(result) is not None:
            # The call may have written to the tensor.
            delattr(result, _KNOWN)
        return result


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    leaves = tree_leaves(data)
    if not any(type(leaf) in _PYTHON_TYPES for leaf in leaves):
        result = torch.as_tensor(data, dtype=dtype, device=device)
    elif isinstance(data, list | tuple):
        is_real = any(isinstance(leaf, float | torch.SymFloat) for leaf in leaves)
        dtype = dtype or (torch.float32 if is_real else torch.int32)
        result = torch.stack([_as_tensor(item, dtype, device) for item in data])
    else:
        default = torch.int32 if isinstance(data, torch.SymInt) else torch.float32
        result = torch.full((), data, dtype=dtype or default, device=device)
    # A number with a fraction would have been rounded.
    if result.dtype in _INTEGERS and result.numel() <= _MOST_KNOWN and all(map(_is_whole, leaves)):
        setattr(result, _KNOWN, np.array(data, dtype=object))
    return result


def _is_whole(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype.kind in "iu"
    return type(item) in (int, torch.SymInt) or isinstance(item, np.integer)


def _tile(input: Tensor, dims: Sequence[Any]) -> Tensor:
    """Expands an axis of size 1. Tiling it for each row would count as a use of the batch size."""
    x = input.reshape(*[1] * (len(dims) - input.ndim), *input.shape)
    counts = [*[1] * (x.ndim - len(dims)), *dims]
    expands = [type(size) is int and size == 1 for size in x.shape]
    x = x.expand([count if each else -1 for count, each in zip(counts, expands, strict=True)])
    return x.tile([1 if each else count for count, each in zip(counts, expands, strict=True)])


def _full(size: Sequence[Any], fill_value: Any, **options: Any) -> Tensor:
    """Keras makes a tensor of the value, which PyTorch would have to read."""
    if not isinstance(fill_value, Tensor):
        return torch.full(size, fill_value, **options)
    return fill_value.to(options.get("dtype") or fill_value.dtype).expand(size).clone()


def _known(item: object) -> Any:
    return getattr(item, _KNOWN, None) if isinstance(item, Tensor) else None


def _as_sizes(item: Any) -> Any:
    """Replaces each tensor whose elements are known by those elements."""
    if type(item) in (list, tuple):
        return list(map(_as_sizes, item))
    return item if (known := _known(item)) is None else known.tolist()


def _follow(
    function: Callable[..., Any], result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Repeats a call on the known elements of its arguments, to know those of its result."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if getattr(result, "dtype", None) in _INTEGERS and all(_known(x) is not None for x in tensors):
        args, kwargs = tree_map_only(Tensor, _known, (args, kwargs))
        # If the call has options that `function` lacks, the result's elements stay unknown.
        with suppress(TypeError):
            setattr(result, _KNOWN, np.array(function(*args, **kwargs), dtype=object))


def _same(x: Any, *_: object, **__: object) -> Any:
    return x


_REWRITES: dict[object, Callable[..., Any]] = {torch.tile: _tile, torch.full: _full}
_FOLLOWED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("to", "int", "long"), _same),
    **dict.fromkeys(("add", "__add__", "__radd__"), operator.add),
    **dict.fromkeys(("sub", "subtract", "__sub__"), operator.sub),
    **dict.fromkeys(("mul", "multiply", "__mul__", "__rmul__"), operator.mul),
    **dict.fromkeys(("floor_divide", "__floordiv__"), operator.floordiv),
    **dict.fromkeys(("cat", "concat"), lambda tensors, dim=0: np.concatenate(tensors, dim)),
    "stack": lambda tensors, dim=0: np.stack(tensors, dim),
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "prod": lambda x, *, dtype=None: math.prod(x.flat),
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "numpy": _same,
    "tolist": np.ndarray.tolist,
    "item": np.ndarray.item,
}
_TAKE_TENSOR_FIRST = {"reshape", "view", "broadcast_to", "expand", "tile"}
_TAKE_SIZES = {*_TAKE_TENSOR_FIRST, "arange", "eye", "ones", "zeros", "rand", "randn"}
