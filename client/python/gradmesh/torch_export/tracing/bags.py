"""Computes embedding bags during tracing as a lookup and a reduction, so that the table shards."""

import torch
from torch import Tensor
from torch.nn import functional

from gradmesh.torch_export.tracing.own_decompositions import exact_quotient


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    """Spells out `scale_grad_by_freq`, whose counts must cover the global batch."""
    if not scale_grad_by_freq:
        return None
    vectors = functional.embedding(input, weight, padding_idx, max_norm, norm_type)
    ids = input.flatten().sort().values
    counts = torch.searchsorted(ids, input, right=True) - torch.searchsorted(ids, input)
    return vectors.detach() + (vectors - vectors.detach()) / counts.unsqueeze(-1)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor | None:
    if input.dim() != (2 if offsets is None else 1):
        return None
    vectors = functional.embedding(
        input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq
    )
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights.unsqueeze(-1)
    is_padding = None if padding_idx is None else input == padding_idx % weight.shape[0]
    if offsets is None:
        return _even_bags(vectors, is_padding, mode)
    bags = offsets.shape[0] - int(include_last_offset)
    uneven = _bags_at_offsets(vectors, is_padding, mode, offsets, bags)
    if (length := exact_quotient(input.shape[0], bags)) is None:
        return uneven
    # If the offsets are provably even, `progressions` drops the branch that mixes rows.
    is_even = (offsets == torch.arange(offsets.shape[0]) * length).all()
    is_padding = None if is_padding is None else is_padding.reshape(bags, length)
    even = _even_bags(vectors.reshape(bags, length, weight.shape[1]), is_padding, mode)
    return torch.where(is_even, even, uneven)


def _even_bags(vectors: Tensor, is_padding: Tensor | None, mode: str) -> Tensor:
    if is_padding is None and mode == "max":
        return vectors.max(1).values
    if is_padding is None:
        return vectors.sum(1) if mode == "sum" else vectors.mean(1)
    is_padding = is_padding.unsqueeze(2)
    if mode == "max":
        largest = vectors.masked_fill(is_padding, -torch.inf).max(1).values
        return largest.masked_fill(is_padding.all(1), 0)
    total = vectors.masked_fill(is_padding, 0).sum(1)
    return total if mode == "sum" else total / is_padding.logical_not().sum(1).clamp_min(1)


def _bags_at_offsets(
    vectors: Tensor, is_padding: Tensor | None, mode: str, offsets: Tensor, bags: int
) -> Tensor:
    # One more bag takes the padding, and the ids that follow a last offset.
    bag = torch.searchsorted(offsets, torch.arange(vectors.shape[0]), right=True) - 1
    bag = bag if is_padding is None else bag.masked_fill(is_padding, bags)
    zeros = vectors.new_zeros(bags + 1, vectors.shape[1])
    counts = bag.new_zeros(bags + 1).index_add(0, bag, torch.ones_like(bag)).unsqueeze(1)
    if mode == "max":
        # The gradient of scatter_reduce would count an initial value that equals the maximum.
        index = bag.unsqueeze(1).expand_as(vectors)
        largest = (zeros - torch.inf).scatter_reduce(0, index, vectors, "amax")
        return largest.masked_fill(counts == 0, 0)[:bags]
    total = zeros.index_add(0, bag, vectors)
    return (total if mode == "sum" else total / counts.clamp_min(1))[:bags]
