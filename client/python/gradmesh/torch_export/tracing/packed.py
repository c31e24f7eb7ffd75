"""Traces packed sequences as padded tensors with a mask, so that their rows stay apart.

The `data` of a PackedSequence is an empty placeholder, which stands for a padded tensor. The packed
elements themselves are gathered only for a function that needs them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from gradmesh.errors import ExportError
from gradmesh.torch_export.patching import patched
from gradmesh.torch_export.tracing.callers import calling_frames
from gradmesh.torch_export.tracing.packed_lengths import checked_lengths, checked_mask
from gradmesh.torch_export.tracing.recurrent import Stack

_TENSOR: Any = Tensor
# A placeholder answers these as the packed elements would.
_QUESTIONS = {Tensor.dim, Tensor.is_floating_point} | {
    getattr(_TENSOR, name).__get__ for name in ("device", "dtype", "is_cuda", "ndim")
}
# These functions treat each step of their first argument alone, wherever the steps are.
_OF_EACH_STEP = {
    getattr(owner, name)
    for owner, names in (
        (Tensor, "contiguous cpu detach double float relu sigmoid tanh to"),
        (torch, "relu sigmoid tanh"),
        (functional, "dropout embedding gelu layer_norm linear relu silu"),
    )
    for name in names.split()
}


class _HostLengths:
    """Stands for `lengths.tolist()`. Reading its items fixes their number, as the list would."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __len__(self) -> int:
        return int(self.tensor.shape[0])

    def __getitem__(self, index: int) -> Any:
        return self.tensor[range(len(self))[index]].item()


@dataclass(frozen=True)
class _Steps:
    """Says which steps of each row are real. The mask is [B, T]."""

    lengths: Tensor
    mask: Tensor

    def order(self) -> Tensor:
        return self.lengths.argsort(descending=True, stable=True)

    def packed(self, padded: Tensor) -> Tensor:
        return padded[self.order()].transpose(0, 1)[self.mask[self.order()].t()]

    def padded(self, packed: Tensor) -> Tensor:
        mask = self.mask[self.order()].t()
        by_steps = packed.new_zeros(*mask.shape, *packed.shape[1:]).index_put((mask,), packed)
        return by_steps.transpose(0, 1)[self.order().argsort()]


class PackedSequences:
    """Knows the packed sequences of one trace."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        # The keys are the `batch_sizes` of the sequences.
        self._steps = WeakIdKeyDictionary()
        # Maps each placeholder to its padded tensor and its _Steps.
        self._padded = WeakIdKeyDictionary()
        self._substitutes: dict[object, Callable[..., Any]] = {
            torch.sort: _unsorted,
            torch._pack_padded_sequence: self._pack,
            torch._pad_packed_sequence: self._unpack,
            Tensor.numpy: self._on_host,
        }
        for kind in ("gru", "lstm", "rnn_relu", "rnn_tanh"):
            self._substitutes[getattr(torch, kind)] = partial(self._layers, kind)

    @contextmanager
    def patches(self) -> Iterator[None]:
        """Replaces two methods that would fix the batch size, and that no tracing mode sees."""
        check: Callable[..., None] = nn.RNNBase.check_forward_args
        as_list: Callable[..., Any] = FakeTensor.tolist

        def check_input(layer: nn.RNNBase, x: Tensor, state: object, sizes: Tensor | None) -> None:
            if sizes is None:
                check(layer, x, state, sizes)
            else:
                layer.check_input(x, sizes)

        def tolist(x: Tensor) -> Any:
            return as_list(x) if (lengths := self._on_host(x)) is None else lengths

        with (
            patched(nn.RNNBase, check_forward_args=check_input),
            patched(FakeTensor, tolist=tolist),
        ):
            yield

    def call(
        self,
        func: object,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        proceed: Callable[..., Any],
    ) -> Any:
        """Traces a call of `func`. `proceed` traces it once it has only ordinary arguments."""
        substitute, first = self._substitutes.get(func), args[0] if args else None
        if substitute and (result := substitute(*args, **kwargs)) is not None:
            return result
        if func in (torch.as_tensor, torch.tensor) and isinstance(first, _HostLengths):
            return first.tensor.to(kwargs.get("dtype") or first.tensor.dtype, copy=True)
        if func is functional.ctc_loss:
            args, kwargs = tree_map_only(_HostLengths, lambda each: each.tensor, (args, kwargs))
        if not self._steps or func in _QUESTIONS or (func is Tensor.size and any(args[1:])):
            return proceed(*args, **kwargs)
        if func is Tensor.__getitem__ and first in self._steps and args[1] == 0:
            return self._steps[first].mask.shape[0]
        if func in _OF_EACH_STEP and first in self._padded:
            padded, steps = self._padded[first]
            return self._placeholder(proceed(padded, *args[1:], **kwargs), steps)
        places = [n for n, item in enumerate(args) if item in self._padded]
        args, kwargs = tree_map_only(Tensor, self._elements, (args, kwargs))
        # Packed scores and packed labels, for example, pair off, which tracing cannot know.
        for n in places[1:]:
            torch._check(args[n].shape[0] == args[places[0]].shape[0])  # type: ignore[no-untyped-call]
        return proceed(*args, **kwargs)

    def _on_host(self, x: Tensor, **_: object) -> _HostLengths | None:
        size: Any = x.shape[0] if x.ndim == 1 and not x.is_floating_point() else None
        has_rows = isinstance(size, torch.SymInt) and size.node.expr.has(self._rows.node.expr)
        return _HostLengths(x) if has_rows else None

    def _elements(self, x: Tensor) -> Tensor:
        if x not in self._padded:
            return x
        padded, steps = self._padded[x]
        packed: Tensor = steps.packed(padded)
        return packed

    def _placeholder(self, padded: Tensor, steps: _Steps) -> Tensor:
        placeholder = padded.new_empty(0, *padded.shape[2:])
        self._padded[placeholder] = padded, steps
        return placeholder

    def _find(self, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, _Steps]:
        if batch_sizes not in self._steps:
            raise ExportError("a PackedSequence must get its batch_sizes from pack_padded_sequence")
        steps = self._steps[batch_sizes]
        return self._padded[data][0] if data in self._padded else steps.padded(data), steps

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x if batch_first else x.transpose(0, 1)
        lengths = checked_lengths(lengths, x.shape[1])
        steps = _Steps(lengths, torch.arange(x.shape[1]) < lengths.unsqueeze(1))
        batch_sizes = steps.mask.sum(0)
        self._steps[batch_sizes] = steps
        return self._placeholder(_filled(x, steps.mask, 0), steps), batch_sizes

    def _unpack(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, length: int
    ) -> tuple[Tensor, Tensor]:
        x, steps = self._find(data, batch_sizes)
        if _arguments_of(pad_packed_sequence).get("total_length") is None:
            x = _filled(x, checked_mask(steps.mask), padding)
        else:
            amounts = [0] * (2 * x.ndim - 3) + [length - x.shape[1]]
            x = functional.pad(_filled(x, steps.mask, padding), amounts, value=padding)
        return x if batch_first else x.transpose(0, 1), steps.lengths.clone()

    def _layers(self, kind: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
        if isinstance(args[2], bool):
            *options, batch_first = args
            y, *states = Stack(*options).run(kind, x if batch_first else x.transpose(0, 1), None)
            return y if batch_first else y.transpose(0, 1), *states
        x, steps = self._find(x, args[0])
        y, *states = Stack(*args[1:]).run(kind, x, steps.mask)
        return self._placeholder(y, steps), *states


def _filled(x: Tensor, mask: Tensor, padding: float) -> Tensor:
    return x.masked_fill(~mask[(..., *[None] * (x.ndim - 2))], padding)


def _arguments_of(function: Callable[..., Any]) -> Mapping[str, Any]:
    """Returns the locals of the running call of `function`, or nothing if it is not running."""
    return next((f.f_locals for f in calling_frames() if f.f_code is function.__code__), {})


def _unsorted(lengths: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor] | None:
    """Leaves out the sort by length in pack_padded_sequence, since a mask works in any order."""
    is_packing = bool(_arguments_of(pack_padded_sequence))
    return (lengths, torch.arange(lengths.shape[0])) if is_packing else None
