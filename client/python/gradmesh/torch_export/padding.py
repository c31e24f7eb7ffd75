"""Measures whether the padding that the engine appends to rows changes their results."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradmesh.torch_export import probes
from gradmesh.torch_export.conditions import InputSizes, Sizes
from gradmesh.torch_export.differences import describe_mismatch, scale_of
from gradmesh.torch_export.evaluator import Results, TooLargeError, evaluate
from gradmesh.torch_export.sizes import Size
from gradmesh.v1.program_pb2 import Program

# An answer of "no" costs only speed, so this is tighter than the comparison with the module.
_TOLERANCE = 2e-5
_LENGTHS_TRIED = 32


def padded_lengths(input_sizes: InputSizes) -> list[Size]:
    """Only the first dimension after the rows can vary from row to row."""
    ragged = {shape[1] for shape in input_sizes.shapes.values() if len(shape) > 1}
    return [size for size in input_sizes.lengths if size in ragged]


@dataclass(frozen=True)
class PaddingMeter:
    """Measures the Program, not the module, since it has the loss of each position."""

    program: Program
    values: Mapping[str, Tensor]
    input_sizes: InputSizes
    example: Mapping[str, Tensor]

    def ignores_padding(self, base: Sizes) -> bool | None:
        """Returns None if no input can be a list of varying length, or the runs are too large."""
        lengths = padded_lengths(self.input_sizes)
        try:
            return all(self._ignores_along(each, base) for each in lengths) if lengths else None
        except TooLargeError:
            return None

    def _ignores_along(self, length: Size, base: Sizes) -> bool:
        known = base[length]
        counts = {*range(1, _LENGTHS_TRIED), *range(known, known + _LENGTHS_TRIED), 2 * known}
        candidates = [{**base, length: n} for n in sorted(counts) if n <= 2 * known + 4]
        allowed = list(filter(self.input_sizes.allow, candidates))
        # A table of positions may end before that.
        while allowed and self._run(self._batch(allowed[-1]), training=False) is None:
            del allowed[len(allowed) * 3 // 4 :]
        # Padding may reach only short rows, as in x[:, :4].mean(1), or only long ones.
        starts = [sizes for sizes in allowed[:-1] if sizes[length] <= known]
        verdicts = [
            self._agrees(start, allowed[-1], length, training)
            for start in starts[:2] + starts[2:][-1:]
            # In training, padding could also enter batch statistics.
            for training in (False, True)
        ]
        return True in verdicts and False not in verdicts

    def _batch(self, sizes: Sizes) -> dict[str, Tensor]:
        return probes.resized(self.example, self.input_sizes, sizes)

    def _run(self, batch: Mapping[str, Tensor], training: bool) -> Results | None:
        try:
            return evaluate(self.program, self.values, batch, training)
        except (RuntimeError, IndexError, ValueError):
            return None

    def _agrees(self, sizes: Sizes, longer: Sizes, length: Size, training: bool) -> bool | None:
        """Returns None if rows of these sizes have no results to compare."""
        batch = self._batch(sizes)
        if (short := self._run(batch, training)) is None:
            return None
        if (long := self._run(self._padded(batch, longer), training)) is None:
            return False
        pairs = list(
            zip(
                *(self._counted(each, length, sizes[length]) for each in (long, short)), strict=True
            )
        )
        for got, want in pairs:
            if got.shape != want.shape or describe_mismatch(got, want, _TOLERANCE, scale_of(want)):
                return False
        return all(want.numel() > 0 and not want.isnan().any() for _, want in pairs) or None

    def _padded(self, batch: Mapping[str, Tensor], sizes: Sizes) -> dict[str, Tensor]:
        padded = {}
        for value in self.program.graph.values:
            if value.feature:
                x, shape = batch[value.feature], self.input_sizes.shapes[value.feature]
                longer = x.new_full(
                    [sizes[size] if size.is_Symbol else int(size) for size in shape],
                    value.ignored_label,
                    dtype=None if x.is_floating_point() else torch.int64,
                )
                longer[tuple(map(slice, x.shape))] = x
                padded[value.feature] = longer
        return padded

    def _counted(self, results: Results, length: Size, real: int) -> list[Tensor]:
        """The results without what is masked, and without what the engine knows to be padding."""
        graph = self.program.graph
        symbols = {
            value.shape[1].symbol
            for value in graph.values
            if value.feature and self.input_sizes.shapes[value.feature][1:2] == (length,)
        }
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
