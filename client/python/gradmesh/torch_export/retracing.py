"""Exports a module again if another trace is likely to take more sizes than the first.

An example is small, so its trace may take a path for special sizes, such as one chunk or no
padding. A later Program replaces the earlier one only if it passes the same checks, and takes all
the sizes that the earlier one does.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradmesh.errors import ExportError
from gradmesh.torch_export.assemble import assemble
from gradmesh.torch_export.comparison import probes
from gradmesh.torch_export.comparison.refinement import Grid
from gradmesh.torch_export.conditions import InputSizes, Sizes
from gradmesh.torch_export.sizes import ROWS, size_of_input
from gradmesh.torch_export.tracing.assumptions import Cause
from gradmesh.torch_export.tracing.python_numbers import NewConversionError, replacing_conversions
from gradmesh.torch_export.tracing.trace_checks import ANY_NUMBER_OF_ROWS
from gradmesh.torch_export.unrolling import plan_unrolling
from gradmesh.torch_export.variables import Variables
from gradmesh.v1.program_pb2 import Program

# With this many rows, none of B - 1, B/2 and B%2 is 1, which tracing would take for a constant.
_ROWS = 6
# If the module has taken more special paths than this, one other trace will hardly avoid them all.
_MOST_SPECIAL_PATHS = 3
# Lengths grow by at most this much, since the parity check runs at the new sizes.
_FURTHEST = 300


@dataclass(frozen=True)
class _Export:
    example: Mapping[str, Tensor]
    program: Program
    attachments: dict[str, str]
    variables: Variables
    sizes: InputSizes
    warnings: list[warnings.WarningMessage]


def assemble_for_most_sizes(
    module: nn.Module, example: Mapping[str, Tensor]
) -> tuple[Program, dict[str, str], Variables]:
    """Returns the Program, the attachments' texts by name, and the variables."""
    best = _with_enough_rows(module, example)
    best = _at_general_sizes(module, best) or best
    best = _with_unrolled_loop(module, best) or best
    for warning in best.warnings:
        warnings.warn(warning.message, stacklevel=3)
    return best.program, best.attachments, best.variables


def _export(module: nn.Module, example: Mapping[str, Tensor]) -> _Export:
    """Keeps sizes symbolic in the module's calls of `int` and `float`, unless that fails."""
    namespaces: list[dict[str, Any]] = []
    try:
        while True:
            with replacing_conversions(namespaces), suppress(NewConversionError):
                return _assemble(module, example)
    except ExportError:
        if namespaces:
            with suppress(ExportError):
                return _assemble(module, example)
        raise


def _assemble(module: nn.Module, example: Mapping[str, Tensor]) -> _Export:
    variables = Variables(module)
    with warnings.catch_warnings(record=True) as caught:
        program, attachments, sizes = assemble(module, example, variables)
    return _Export(example, program, attachments, variables, sizes, caught)


def _try_export(module: nn.Module, example: Mapping[str, Tensor]) -> _Export | None:
    try:
        return _export(module, example)
    except ExportError:
        return None


def _with_enough_rows(module: nn.Module, example: Mapping[str, Tensor]) -> _Export:
    try:
        return _export(module, example)
    except ExportError as error:
        if ANY_NUMBER_OF_ROWS not in str(error):
            raise
        rows = len(next(iter(example.values())))
        longer = {name: x[torch.arange(_ROWS) % rows] for name, x in example.items()}
        if rows >= _ROWS or (second := _try_export(module, longer)) is None:
            raise
        return second


def _at_general_sizes(module: nn.Module, first: _Export) -> _Export | None:
    if (target := _general_sizes(first.sizes)) is None:
        return None
    tied = _with_fixed_sizes_tied(first.sizes)
    for sizes in [first.sizes] if tied.shapes == first.sizes.shapes else [tied, first.sizes]:
        if (second := _try_export(module, probes.resized(first.example, sizes, target))) is None:
            continue
        grid = Grid(sizes, sizes.example)
        before, after = grid.allowed(sizes.conditions), _allowed(second.sizes, grid)
        is_wider = after[before].all() and after.sum() > before.sum()
        return second if is_wider and second.sizes.compared else None
    return None


def _with_fixed_sizes_tied(sizes: InputSizes) -> InputSizes:
    """Lets a fixed dimension follow a length that has the same place and size in the example.

    If the example is exactly one chunk long, tracing fixes the labels at the size of a chunk.
    """
    lengths = {
        (dimension, sizes.example[size]): size
        for shape in sizes.shapes.values()
        for dimension, size in enumerate(shape)
        if size.is_Symbol
    }
    shapes = {
        name: tuple(lengths.get(place, place[1]) for place in enumerate(shape))
        for name, shape in sizes.shapes.items()
    }
    return replace(sizes, shapes=shapes)


def _general_sizes(sizes: InputSizes) -> Sizes | None:
    """Returns the nearest larger sizes that violate the most conditions of special cases."""
    special = [
        condition
        for condition in sizes.conditions
        if condition.cause in (Cause.BRANCH, Cause.SHAPE) and sizes.is_special(condition.fact)
    ]
    if sum(each.is_own for each in special) > _MOST_SPECIAL_PATHS:
        return None
    grid = Grid(sizes, sizes.example)
    is_larger = grid.allowed([each for each in sizes.conditions if each not in special])
    is_larger &= (grid.distance <= _FURTHEST) & (grid.columns[ROWS] == sizes.example[ROWS])
    for size, column in grid.columns.items():
        is_larger &= column >= sizes.example[size]
    counts = sum((~grid.table.holds(each.fact) for each in special), np.zeros(len(is_larger)))
    counts *= is_larger
    if not counts.any():
        return None
    # Just past a boundary, some size would be 1. The next point on the same line avoids that.
    points = np.flatnonzero(counts == counts.max())
    return grid.sizes(points[grid.line[points] == grid.line[points[0]]][:2][-1])


def _allowed(sizes: InputSizes, grid: Grid) -> np.ndarray:
    """Returns which points of another Program's grid fit the shapes and conditions of `sizes`."""
    allowed = grid.allowed(sizes.conditions)
    for name, shape in sizes.shapes.items():
        for dimension, size in enumerate(shape):
            allowed &= grid.table.values(size_of_input(name, dimension)) == grid.table.values(size)
    return allowed


def _with_unrolled_loop(module: nn.Module, first: _Export) -> _Export | None:
    if (unrolling := plan_unrolling(first.program, first.sizes, first.example)) is None:
        return None
    with unrolling.applied(module):
        second = _try_export(module, first.example)
    if second is None:
        return None
    length = second.sizes.shapes[next(iter(unrolling.pad_values))][1]
    # A module that rejects every other length has not been shown to ignore the padding.
    if len({sizes.get(length) for sizes in second.sizes.compared}) < 2:
        return None
    padded = {size_of_input(name, 1) for name in unrolling.pad_values}
    for message, condition in zip(second.program.conditions, second.sizes.conditions, strict=True):
        if condition.fact.free_symbols <= padded:
            message.place = f"the loop at {unrolling.place}"
    return second
