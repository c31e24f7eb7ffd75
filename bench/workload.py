"""What a workload must provide, and what the workloads share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# Trains on the batch with the given number, and returns its loss.
type Step = Callable[[int], float]


@dataclass(frozen=True)
class Size:
    steps: int
    # Multiplies the rows of the tables.
    scale: float


class Workload(Protocol):
    """A model with its data, which depend on the Size alone."""

    def write_job(self, directory: Path) -> dict[str, Any]:
        """Writes the data, and returns a job whose layout map splits variables over `model`."""

    def peers(self) -> Mapping[str, Callable[[], Step]]:
        """By name, methods that each build the same model, optimizer and batches in PyTorch."""


def log_uniform_ids(random: np.random.Generator, table_rows: int, count: int) -> NDArray[np.int64]:
    """A few ids are common and most are rare, and the common ones lie all over the table."""
    ranks = np.power(table_rows + 1, random.random(count)).astype(np.int64) - 1
    # The multiplier is a prime, so no two ranks get the same id.
    return ranks * 2_654_435_761 % table_rows
