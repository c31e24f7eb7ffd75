"""Finds example labels for a traced loss, and computes class weights from labels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradmesh.errors import ExportError
from gradmesh.job_file import as_list
from gradmesh.keras_export.examples import Column, Examples
from gradmesh.keras_export.inputs import GIVE_EXAMPLE, Inputs
from gradmesh.keras_export.outputs import Output

_KINDS_OF_CLASSES = ("id", "label", "category", "text")


def label_column(
    output: Output, inputs: Inputs, examples: Examples, try_out: Callable[[Column], object]
) -> Column:
    """Returns the label's column, or else labels in the output's shape, or else class ids.

    `try_out` raises ExportError if the loss rejects a column. A wrong guess cannot change training,
    since the engine refuses data of another shape than the Program's input.
    """
    if column := examples.column(output.label):
        return column
    lengths = {
        size
        for each in inputs.columns.values()
        for size, fixed in zip(each.rows.shape[1:], each.shape, strict=True)
        if fixed is None
    }
    sizes = tuple(output.symbol.shape[1:])
    shape = tuple(None if size in lengths else size for size in sizes)
    numbers = Column(Column.synthetic(sizes, "int64").rows.astype("float32"), shape)
    classes = Column(Column.synthetic(sizes[:-1], "int64").rows, shape[:-1])
    declared = examples.declared.get(output.label) or {}
    kinds = declared if isinstance(declared, Mapping) else as_list(declared)
    has_classes = sizes[-1:] > (1,) and any(kind in kinds for kind in _KINDS_OF_CLASSES)
    failures = []
    for guess in (classes, numbers) if has_classes else (numbers, classes):
        try:
            try_out(guess)
            return guess
        except ExportError as failure:
            failures.append(failure)
    raise ExportError(f'{failures[0]}. If the label "{output.label}" is at fault, {GIVE_EXAMPLE}')


def check_class_weights(output: Output, examples: Examples) -> None:
    """Raises ValueError unless the keys of `class_weight` are the numbers that the loss sees."""
    keys = output.given.get("class_weight") or {}
    is_renumbered = not (
        examples.has_plain_numbers(output.label) or output.given.get("class_weight_by_position")
    )
    if keys and (is_renumbered or not all(str(key).isdecimal() for key in keys)):
        raise ValueError(
            f'the class_weight of "{output.name}" needs classes that are numbers from 0, since its '
            "loss is traced; for labels with names, give positions and class_weight_by_position"
        )


def class_weights(weights: Mapping[Any, float], label: Tensor, output: Tensor) -> Tensor:
    """Returns the weight of each label's class, as `fit` computes it from `class_weight`."""
    if label.ndim == output.ndim > 1:
        label = label.argmax(-1) if label.shape[-1] != 1 else label.squeeze(-1)
    classes = label.round() if label.is_floating_point() else label
    result = torch.ones_like(classes, dtype=torch.float32)
    for key, weight in weights.items():
        result = result.masked_fill(classes == int(key), float(weight))
    return result
