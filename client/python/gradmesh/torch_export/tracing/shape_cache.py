"""Infers the result of each distinct operator call once, since a model repeats its layers.

PyTorch's own cache of fake tensors tests the memory format of every argument, and rebuilds every
result to validate it. With symbolic sizes that costs more than the inference that it saves.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.sizes import expression_of, in_example, plain_quotient

_PLAIN = {int, float, bool, str, type(None)}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class _UncachedError(Exception):
    """The call has an argument or a result that its type and its sizes do not describe."""


@contextmanager
def cached_shape_inference(mode: Any) -> Iterator[None]:
    """Replaces the cache of a FakeTensorMode while the body runs."""
    known: dict[Hashable, _Result | tuple[_Result, ...]] = {}

    def dispatch(op: Any, types: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensors: list[FakeTensor] = []
        try:
            key = _is_cacheable(op) and (op, _key([*args, *kwargs.items()], tensors))
        except _UncachedError:
            key = False
        if not key:
            return mode._dispatch_impl(op, types, args, kwargs)
        key = key, torch.get_default_dtype()
        if isinstance(found := known.get(key), tuple):
            return tuple(each.empty_strided(mode, tensors) for each in found)
        if found is not None:
            return found.empty_strided(mode, tensors)
        if op in _VIEWS and (view := _view(*args)) is not None:
            known[key] = view
            return view.empty_strided(mode, tensors)
        result = mode._dispatch_impl(op, types, args, kwargs)
        with suppress(_UncachedError):
            if isinstance(result, tuple):
                known[key] = tuple(_describe(each, tensors) for each in result)
            else:
                known[key] = _describe(result, tensors)
        return result

    with patched(mode, _cached_dispatch_impl=dispatch):
        yield


@dataclass(frozen=True)
class _Result:
    dtype: torch.dtype
    device: torch.device
    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any
    # If the result is a view, this is the position of its base among the call's tensors.
    base: int | None

    def empty_strided(self, mode: Any, tensors: Sequence[FakeTensor]) -> FakeTensor:
        with in_kernel_invocation_manager(mode):
            if self.base is None:
                x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
            else:
                x = tensors[self.base].as_strided(self.shape, self.strides, self.offset)
        return FakeTensor(mode, x, self.device)


@functools.cache
def _is_cacheable(op: Any) -> bool:
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace in ("aten", "prims")
        and not op._schema.is_mutable
        and torch.Tag.data_dependent_output not in op.tags
    )


def _key(item: Any, tensors: list[FakeTensor]) -> Any:
    """Describes an argument, and appends the tensors in it to `tensors`."""
    kind = type(item)
    if kind in _PLAIN:
        return kind, item
    if kind is torch.SymInt and item.node.hint is not None:
        return item.node
    if isinstance(item, list | tuple):
        return tuple([_key(each, tensors) for each in item])
    if kind is not FakeTensor or item.constant is not None or item.layout != torch.strided:
        raise _UncachedError
    if item.is_conj() or item.is_neg():
        raise _UncachedError
    tensors.append(item)
    sizes = _key([*item.shape, *item.stride(), item.storage_offset()], tensors)
    return item.dtype, item.fake_device, sizes


def _describe(result: Any, tensors: Sequence[FakeTensor]) -> _Result:
    if type(result) is not FakeTensor or any(result is each for each in tensors):
        raise _UncachedError
    _key(result, [])
    storage = result.untyped_storage()._cdata
    bases = [n for n, each in enumerate(tensors) if each.untyped_storage()._cdata == storage]
    if len(bases) > 1 or (bases and tensors[bases[0]].dtype != result.dtype):
        raise _UncachedError
    layout = result.shape, result.stride(), result.storage_offset()
    return _Result(result.dtype, result.fake_device, *layout, bases[0] if bases else None)


def _view(x: FakeTensor, wanted: Sequence[Any]) -> _Result | None:
    """Infers a view whose sizes plainly fit, or returns None.

    PyTorch would prove, by factoring polynomials, how each dimension splits. Only the strides
    depend on that, so the example's sizes may decide it.
    """
    total = math.prod(x.shape)
    given = [size for size in wanted if in_example(size) != -1]
    if x.ndim == 0 or in_example(total) == 0 or not all(in_example(size) > 0 for size in given):
        return None
    rest = plain_quotient(expression_of(total), expression_of(math.prod(given)))
    if rest is None or len(wanted) - len(given) not in ((0, 1) if rest == 1 else (1,)):
        return None
    shape = [total // math.prod(given) if in_example(size) == -1 else size for size in wanted]
    strides: list[Any] = []
    for length, stride in _runs(x):
        covered = 1
        for size in shape[: len(shape) - len(strides)][::-1]:
            if in_example(covered) >= length and in_example(size) != 1:
                break
            strides.insert(0, stride * covered)
            covered *= size
        if in_example(covered) != length:
            return None
    return _Result(x.dtype, x.fake_device, shape, strides, x.storage_offset(), base=0)


def _runs(x: FakeTensor) -> list[tuple[int, Any]]:
    """Returns the length and the stride of each evenly spaced run of dimensions, the last first."""
    runs: list[tuple[int, Any]] = []
    for size, stride in zip(map(in_example, x.shape[::-1]), x.stride()[::-1], strict=True):
        if runs and (size == 1 or in_example(stride) == runs[-1][0] * in_example(runs[-1][1])):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    return runs
