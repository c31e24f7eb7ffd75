"""Traces mixtures of experts as `gradmesh.grouped_linear`, which runs only the chosen experts.

Most mixtures of experts in transformers look up how to run in that library's experts interface.
This module answers in its place, and imports nothing of the library.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradmesh.torch_export.tracing.custom_operators import declare

type _Forward = Callable[..., Tensor]


def _empty_result(
    x: Tensor, weight: Tensor, bias: Tensor | None, expert: Tensor, transposed: bool
) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[1 if transposed else 2])


declare("grouped_linear", "Tensor", _empty_result)


def grouped_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, expert: Tensor, transposed: bool
) -> Tensor:
    """The reference implementation, for `evaluator`."""
    result = _empty_result(x, weight, bias, expert, transposed).zero_()
    for number in [] if x.is_meta else set(expert.flatten().tolist()):
        if 0 <= number < len(weight):
            chosen, matrix = expert == number, weight[number] if transposed else weight[number].T
            offset = None if bias is None else bias[number]
            result[chosen] = functional.linear(x[chosen], matrix, offset)
    return result


def _grouped_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Keeps each token's choices beside each other, so that no operator mixes rows."""

    def project(x: Tensor, name: str, expert: Tensor) -> Tensor:
        weight = getattr(experts, name).to(x.dtype)
        bias = getattr(experts, f"{name}_bias").to(x.dtype) if experts.has_bias else None
        # The library calls [in, out] transposed, and gradmesh calls [out, in] so.
        y: Tensor = torch.ops.gradmesh.grouped_linear(
            x, weight, bias, expert, not experts.is_transposed
        )
        return y

    choices = top_k_index.shape[1]
    x = hidden_states.unsqueeze(1).expand(-1, choices, -1)
    x = project(x, "gate_up_proj" if experts.has_gate else "up_proj", top_k_index).flatten(0, 1)
    x = experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)
    x = project(x.unflatten(0, top_k_index.shape), "down_proj", top_k_index)
    return (x * top_k_weights.unsqueeze(2)).sum(1).to(hidden_states.dtype)


@contextmanager
def _answering(choose: Callable[[Any, _Forward], _Forward]) -> Iterator[None]:
    """Makes the experts interface return `choose(interface, the model's own forward)`."""
    library = sys.modules.get("transformers.integrations.moe")
    if library is None:
        yield
        return
    interface = library.ALL_EXPERTS_FUNCTIONS
    look_up = interface.get_interface

    def answer(name: str | None, own: _Forward) -> _Forward:
        found: _Forward = look_up(name, own)
        # The library's implementations all compute one function. One that a user added may not.
        is_known = found is own or found.__module__.startswith("transformers.")
        return choose(interface, own) if is_known else found

    interface.get_interface = answer
    try:
        yield
    finally:
        del interface.get_interface


def grouped_experts() -> AbstractContextManager[None]:
    """Makes the experts of transformers call gradmesh.grouped_linear, for a trace."""
    return _answering(lambda interface, own: _grouped_forward)


def looped_experts(device: str) -> AbstractContextManager[None]:
    """Makes the experts of transformers run as each model defines them, for an eager run.

    That code needs no particular device or alignment. But it loops over the experts that were
    chosen, so on the meta device the library's form with fixed shapes runs instead.
    """
    return _answering(lambda interface, own: interface["batched_mm"] if device == "meta" else own)


def grouped_mm(
    x: Tensor,
    weight: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | None:
    """Stands in for torch._grouped_mm, if that has one matrix for each group of the rows of `x`."""
    if bias is not None or weight.dim() != 3 or (x.dim() == 2) != (offs is not None):
        return None
    if offs is None:
        return torch.bmm(x, weight).to(out_dtype or x.dtype)
    expert = torch.searchsorted(offs.long(), torch.arange(x.shape[0]), right=True)
    y: Tensor = torch.ops.gradmesh.grouped_linear(x, weight, None, expert, False)
    return y.to(out_dtype or x.dtype)
