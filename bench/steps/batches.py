"""Cuts the rows of a workload into the batches that PyTorch's users would give their model."""

from collections.abc import Mapping

import torch
from torch import Tensor

type Batch = dict[str, Tensor]

# This column has the lengths of the texts. It is no input of the model.
LENGTHS = "lengths"
IGNORED = -100


def to_longest(batch: Mapping[str, Tensor]) -> Batch:
    """Cuts the padding of a batch's texts down to its longest row."""
    if LENGTHS not in batch:
        return dict(batch)
    longest = int(batch[LENGTHS].max())
    return {
        name: column[:, :longest].contiguous() if column.dim() > 1 else column
        for name, column in batch.items()
        if name != LENGTHS
    }


def padded_batches(rows: Mapping[str, Tensor], batch_size: int) -> list[Batch]:
    columns = [torch.split(column, batch_size) for column in rows.values()]
    return [to_longest(dict(zip(rows, parts, strict=True))) for parts in zip(*columns, strict=True)]
