"""Generates the weights and batches on which `parity_check` and `padding` run a Program."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from gradmesh.torch_export.conditions import InputSizes, Sizes
from gradmesh.torch_export.hugging_face import is_model
from gradmesh.torch_export.sizes import ROWS
from gradmesh.torch_export.tracing.float64 import traced_type
from gradmesh.torch_export.variables import Variable
from gradmesh.v1.program_pb2 import Program

# A module with more weights than this, not counting embedding tables, is checked only for its
# shapes, on the meta device.
MOST_WEIGHTS = 1 << 29
_LARGEST_COPY = 1 << 16
_LONGEST_NOISE = 1 << 22
_SHORT_LENGTH = 16
_FURTHEST_SEARCH = 64


def count_weights(program: Program) -> int:
    """Counts the weights, except for embedding tables, of which a lookup reads few rows."""
    graph = program.graph
    used = {
        graph.values[argument.value].variable
        for node in graph.nodes
        for argument in node.arguments[node.op == "gradmesh.lookup" :]
        if argument.HasField("value")
    }
    return sum(math.prod(each.shape) for each in program.variables if each.name in used)


def probe_values(
    module: nn.Module, variables: Sequence[Variable], device: str
) -> dict[str, Tensor]:
    """Returns a value for each variable that takes little memory and hides no difference.

    Zero or tiny weights, as in a new head or adapter, would hide the layers before them, so small
    weights get noise. Large tensors are used as they are, if that needs no copy.
    """
    random = torch.Generator().manual_seed(0)
    parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    # An adapter's own `train` method may merge it into the weights in place, so sharing is unsafe.
    may_share = all(
        is_model(part) or type(part).train is nn.Module.train for part in module.modules()
    )
    values = {}
    for variable in variables:
        name, own, dtype = variable.names[0], variable.tensor, variable.value.dtype
        is_weight = name in parameters and dtype.is_floating_point
        if device == "meta":
            value = torch.empty(own.shape, dtype=dtype, device=device)
        elif not is_weight:
            value = torch.ones(own.shape, dtype=dtype) if own.is_meta else own.to(device, dtype)
        elif not own.is_meta and own.numel() <= _LARGEST_COPY:
            value = own.to(device, dtype)
            if variable.value.has_gradient:
                # Noise keeps the sign, since a parameter may have to be positive.
                noise = torch.randn(own.shape, generator=random, device=device) * _spread(own)
                value = value + torch.where(value == 0, noise, noise.abs() * value.sign())
        elif may_share and own.is_cpu and own.dtype == dtype and own[0].ne(0).any():
            value = own
        else:
            value = _overlapping_noise(own, dtype, random)
        values[name] = value
    return values


def _spread(weight: Tensor) -> float:
    return 0.1 if weight.ndim < 2 else 0.5 / math.sqrt(max(1, math.prod(weight.shape[1:])))


def _overlapping_noise(like: Tensor, dtype: torch.dtype, random: torch.Generator) -> Tensor:
    """Returns noise of the shape of `like`, as overlapping views of one short vector."""
    strides = [int(size <= _LONGEST_NOISE) for size in like.shape]
    length = 1 + sum(size * stride for size, stride in zip(like.shape, strides, strict=True))
    noise = torch.randn(length, generator=random, dtype=dtype, device="cpu") * _spread(like)
    # A vector is centred on 1, since it may be the scale of a normalization layer.
    return (noise + (like.ndim < 2)).as_strided(like.shape, strides)


def candidate_examples(example: Mapping[str, Tensor], device: str) -> Iterator[dict[str, Tensor]]:
    """Yields values for the inputs, the most informative first. The module may reject some.

    The user's example need not hold real data. Equal elements would hide a change of their order,
    and zeros could not be told from padding.
    """
    random = torch.Generator().manual_seed(0)

    def own(x: Tensor) -> Tensor:
        return plain(x, 1) if x.is_meta else x.detach().to("cpu", traced_type(x))

    def plain(x: Tensor, number: int) -> Tensor:
        return torch.full(x.shape, number, dtype=traced_type(x), device="cpu")

    def varied(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return plain(x, 0).uniform_(0.25, 0.75, generator=random)
        return plain(x, 1)

    def informative(x: Tensor) -> Tensor:
        x = own(x)
        is_even = (x == x.flatten()[0]).all() and (x.is_floating_point() or not x.any())
        return varied(x) if is_even or not x.isfinite().all() else x

    for make in (informative, own, varied, lambda x: plain(x, 0)):
        yield {name: make(x).to(device) for name, x in example.items()}


def resized(
    example: Mapping[str, Tensor], input_sizes: InputSizes, sizes: Sizes
) -> dict[str, Tensor]:
    """Resizes the example by repeating or dropping rows and positions, alike in all inputs.

    Each row keeps its first and its last real position, since a module may look for an end token.
    """
    lengths = {
        input_sizes.shapes[name][1]: x.ne(0).sum(1, keepdim=True).clamp(min=1)
        for name, x in example.items()
        if "mask" in name and x.ndim == 2 and not x.is_meta
    }
    batch = {}
    for name, x in example.items():
        for dimension, size in reversed(list(enumerate(input_sizes.shapes[name]))):
            old, new = x.shape[dimension], sizes.get(size, x.shape[dimension])
            steps = torch.arange(new, device=x.device)
            if dimension == 1 and size in lengths and new != old:
                x = x[torch.arange(len(x))[:, None], _positions(lengths[size], old, new)]
            else:
                x = x.index_select(dimension, steps % old if size == ROWS else steps * old // new)
        batch[name] = x
    return batch


def _positions(lengths: Tensor, old: int, new: int) -> Tensor:
    """Returns `new` of the `old` positions of each row. A row with padding keeps its share."""
    steps, kept = torch.arange(new), (lengths * new // old).clamp(min=1)
    real = torch.where(
        steps == kept - 1, lengths - 1, steps * (lengths - 1) // (kept - 1).clamp(min=1)
    )
    return real.where(steps < kept, old - 1)


def first_allowed(input_sizes: InputSizes, candidates: Iterable[Sizes]) -> Sizes | None:
    return next(filter(input_sizes.allow, candidates), None)


def shortened(input_sizes: InputSizes) -> Iterator[Sizes]:
    """Yields allowed sizes with few rows, from the shortest lengths up to the example's."""
    example, limit = input_sizes.example, _SHORT_LENGTH
    while limit < max(example.values()):
        sizes = {size: min(length, limit) for size, length in example.items()} | {ROWS: 2}
        if input_sizes.allow(sizes):
            yield sizes
        limit *= 4
    # A module may need more rows, as one that picks the hardest negatives in the batch does.
    for rows in sorted({2, example[ROWS]}):
        if input_sizes.allow(sizes := {**example, ROWS: rows}):
            yield sizes


def moved(input_sizes: InputSizes, start: Sizes, direction: int) -> Iterator[Sizes]:
    """Yields sizes with longer (`direction` 1) or shorter (-1) lengths than `start`.

    The first candidates change every length, each by a different amount.
    """
    lengths = input_sizes.lengths
    steps = [*range(3, _FURTHEST_SEARCH), 2, 1]
    patterns = [{size: n for n, size in enumerate(lengths)}, dict.fromkeys(lengths, 0)]
    for pattern in patterns + [{size: 0} for size in lengths]:
        for step in steps:
            changed = {size: start[size] + direction * (step + n) for size, n in pattern.items()}
            if all(length > 1 for length in changed.values()):
                yield {**start, **changed}
