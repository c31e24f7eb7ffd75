"""Measures whether padding rows to the longest in their batch changes a Program's results.

`parity_check` stores the answer in the Program. If padding matters, the engine runs together only
rows of equal length, which is slower but exact. The exception is a module that is meant to be
trained on padded batches; see `mark_training_on_padding`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gradmesh.torch_export.comparison import probes
from gradmesh.torch_export.comparison.differences import describe_mismatch, scale_of
from gradmesh.torch_export.comparison.evaluator import Results, TooLargeError, evaluate
from gradmesh.torch_export.comparison.padding_views import before_losses, with_inputs_of_mixing
from gradmesh.torch_export.conditions import InputSizes, Sizes
from gradmesh.torch_export.hugging_face import is_stock_model
from gradmesh.torch_export.sizes import Size
from gradmesh.v1.program_pb2 import Graph, Program

# Wrongly deciding that padding matters costs only speed, so this is tighter than the parity check.
_TOLERANCE = 2e-5
_LENGTHS_TRIED = 32

type Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Effect:
    """The effect of padding on a Program's results."""

    is_ignored: bool
    # Padding is ignored only if these inputs are padded with zeros, as when the module masks id 0.
    needing_zeros: frozenset[str] = frozenset()
    # The module takes a mask and follows it, but its own loss sees the padded positions.
    is_only_in_loss: bool = False


def mark_training_on_padding(
    program: Program, module: nn.Module, input_sizes: InputSizes, effect: Effect | None
) -> list[str]:
    """Sets Graph.trains_on_padding where users expect PyTorch's numbers. Returns the warnings.

    Such a module's authors have trained it on padded batches, and its users cannot mask more.
    """
    if effect is None:
        program.graph.trains_on_padding = bool(padded_lengths(input_sizes)) and is_stock_model(
            module
        )
        return []
    if effect.is_ignored or not (effect.is_only_in_loss or is_stock_model(module)):
        return []
    program.graph.trains_on_padding = True
    return [
        f"padding changes the module's {'loss' if effect.is_only_in_loss else 'results'}, and "
        "training and evaluation pad each batch to its longest row, as in PyTorch; set "
        "data.mask_padding to true to run only rows of equal length together"
    ]


def _largest_offset_from_end(graph: Graph, symbols: set[str]) -> int:
    """Returns the largest offset from the end of a padded axis, such as 48 for x[:, -48:]."""
    reach, lengths = 0, set[int]()
    for node in graph.nodes:
        name, numbers = node.op.split(".")[1], [argument.integer for argument in node.arguments]
        inputs = [argument.value for argument in node.arguments if argument.HasField("value")]
        if name == "arithmetic" and not lengths.isdisjoint(inputs):
            lengths.update(node.results)
            reach = max(reach, max(numbers) if node.arguments[0].text == "sub" else -min(numbers))
        elif name in ("narrow", "select", "slice", "sym_size") and len(numbers) > 1:
            size = graph.values[inputs[0]].shape[numbers[1]].symbol
            if not symbols.isdisjoint(re.findall(r"\w+", size)):
                lengths.update(node.results)
                reach = max(reach, -min(numbers[2:], default=0))
    return reach


def likely_masks(example: Mapping[str, Tensor]) -> set[str]:
    """Returns the inputs that look like masks, by their name or by holding only 0 and 1."""

    def is_binary(x: Tensor) -> bool:
        return x.ndim == 2 and not x.is_meta and bool(((x == 0) | (x == 1)).all())

    return {n for n, x in example.items() if "mask" in n or (len(example) > 1 and is_binary(x))}


def padded_lengths(input_sizes: InputSizes) -> list[Size]:
    """Returns the sizes that can be padded. Only dimension 1 can vary from row to row."""
    ragged = {shape[1] for shape in input_sizes.shapes.values() if len(shape) > 1}
    return [size for size in input_sizes.lengths if size in ragged]


@dataclass(frozen=True)
class PaddingMeter:
    """Runs a Program with and without padding, and compares the results.

    The Program is run instead of the module, because it returns a loss for each position.
    """

    program: Program
    values: Mapping[str, Tensor]
    input_sizes: InputSizes
    example: Mapping[str, Tensor]
    # These inputs are never negated in a probe, since a real mask has no negative values.
    masks: Collection[str]

    def measure(self, base: Sizes) -> Effect | None:
        """Returns None if no input has a variable length, or if the runs are too large."""
        effect = replace(self, program=with_inputs_of_mixing(self.program))._measure(base)
        if effect is None or effect.is_ignored or not self.masks:
            return effect
        if (scores := before_losses(self.program)) is None:
            return effect
        of_scores = replace(self, program=scores)._measure(base)
        if of_scores is None or not of_scores.is_ignored:
            return effect
        return replace(effect, is_only_in_loss=True)

    def _measure(self, base: Sizes) -> Effect | None:
        lengths = padded_lengths(self.input_sizes)
        try:
            effects = [self._measure_along(each, base) for each in lengths]
        except TooLargeError:
            return None
        if not effects:
            return None
        needing_zeros = frozenset().union(*(each.needing_zeros for each in effects))
        return Effect(all(each.is_ignored for each in effects), needing_zeros)

    def _measure_along(self, length: Size, base: Sizes) -> Effect:
        known = base[length]
        longest = (
            max(2 * known, _largest_offset_from_end(self.program.graph, self._symbols_of(length)))
            + 4
        )
        counts = {*range(1, _LENGTHS_TRIED), 2 * known}
        counts |= {*range(known, known + _LENGTHS_TRIED), *range(longest - 3, longest + 1)}
        candidates = [{**base, length: n} for n in sorted(counts) if n <= longest]
        allowed = list(filter(self.input_sizes.allow, candidates))
        # The longest lengths may fail, as when they exceed a table of position embeddings.
        while allowed and self._run(self._batch(allowed[-1]), training=False) is None:
            del allowed[len(allowed) * 3 // 4 :]
        # Padding may affect only short rows, as in x[:, :4].mean(1), or only long ones.
        starts = [sizes for sizes in allowed[:-1] if sizes[length] <= known]
        batches = [self._batch(start) for start in starts[:2] + starts[2:][-1:]]
        inputs = [name for name, shape in self.input_sizes.shapes.items() if length in shape[1:2]]
        # Both signs are tried, since zero padding does not change a maximum of positive numbers or
        # a minimum of negative ones.
        numbers = [n for n in inputs if self.example[n].is_floating_point() and n not in self.masks]
        negated = [batch | {name: -batch[name] for name in numbers} for batch in batches if numbers]

        def agrees(batches: Sequence[Batch], longer: Sizes, repeated: str = "") -> bool:
            verdicts = [
                self._agrees(batch, self._padded(batch, longer, repeated), length, training)
                for batch in batches
                # In training, padding could also enter batch statistics.
                for training in (False, True)
            ]
            return True in verdicts and False not in verdicts

        if not (batches and agrees(batches + negated, allowed[-1])):
            return Effect(is_ignored=False)
        next_longer = allowed[len(starts)]
        return Effect(
            True, frozenset(n for n in inputs if not agrees(batches[-1:], next_longer, n))
        )

    def _symbols_of(self, length: Size) -> set[str]:
        """Returns the Program's symbols for a padded length."""
        return {
            value.shape[1].symbol
            for value in self.program.graph.values
            if value.feature and self.input_sizes.shapes[value.feature][1:2] == (length,)
        }

    def _batch(self, sizes: Sizes) -> Batch:
        return probes.resized(self.example, self.input_sizes, sizes)

    def _run(self, batch: Batch, training: bool) -> Results | None:
        try:
            return evaluate(self.program, self.values, batch, training)
        except (RuntimeError, IndexError, ValueError):
            return None

    def _agrees(self, batch: Batch, padded: Batch, length: Size, training: bool) -> bool | None:
        """Returns whether both batches give the same results, or None if there are none."""
        if (short := self._run(batch, training)) is None:
            return None
        if (long := self._run(padded, training)) is None:
            return False
        shapes = self.input_sizes.shapes
        real = next(x.shape[1] for name, x in batch.items() if length in shapes[name][1:2])
        pairs = list(
            zip(*(self._counted(each, length, real) for each in (long, short)), strict=True)
        )
        for got, want in pairs:
            if got.shape != want.shape or describe_mismatch(got, want, _TOLERANCE, scale_of(want)):
                return False
        if all(want.ndim == 0 and want == 0 for _, want in pairs):
            # A loss of zero, such as a hinge's, shows nothing.
            return None
        return all(want.numel() > 0 and not want.isnan().any() for _, want in pairs) or None

    def _padded(self, batch: Batch, sizes: Sizes, repeated: str) -> Batch:
        """Pads as the engine does by default, except that `repeated` is padded with its maximum."""
        padded = {}
        for value in self.program.graph.values:
            if value.feature:
                x, shape = batch[value.feature], self.input_sizes.shapes[value.feature]
                longer = x.new_full(
                    [sizes[size] if size.is_Symbol else int(size) for size in shape],
                    x.max().item()
                    if value.feature == repeated and not value.HasField("ignored_label")
                    else value.ignored_label,
                    dtype=None if x.is_floating_point() else torch.int64,
                )
                longer[tuple(map(slice, x.shape))] = x
                padded[value.feature] = longer
        return padded

    def _counted(self, results: Results, length: Size, real: int) -> list[Tensor]:
        """Returns the results that count, without masked and padded positions."""
        graph, symbols = self.program.graph, self._symbols_of(length)
        outputs = {}
        for name, x in results.outputs.items():
            shape = graph.values[graph.outputs[name]].shape
            outputs[name] = x[tuple(slice(real if d.symbol in symbols else None) for d in shape)]
        counted = list(results.updates.values())
        for name, x in outputs.items():
            mask = outputs.get(f"{name}_mask")
            if mask is not None and mask.shape == x.shape[: mask.ndim]:
                counted.append(x[mask.bool()])
            elif not (name.endswith("_mask") and name.removesuffix("_mask") in outputs):
                counted.append(x)
        return counted
