"""What a workload is made of, and what the workloads share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Rows = Mapping[str, NDArray[Any]]

# The peer whose steps are written for one workload each, with no autograd or optimizer class.
BY_HAND = "PyTorch by hand"


@dataclass(frozen=True)
class Size:
    steps: int
    # Multiplies the rows of the tables, and the layers of a transformer.
    scale: float = 1
    # Each system draws masks of its own, so losses agree only without.
    has_dropout: bool = True

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


@dataclass(frozen=True)
class Problem:
    """A job with its rows. Its layout map splits tables over `model`."""

    job: dict[str, Any]
    rows: Rows
    # The least that a step needs: in matrix products, and to and from tables.
    operations: float = 0
    table_bytes: float = 0


@dataclass(frozen=True)
class Peer:
    system: str
    # By torch.compile or XLA.
    is_compiled: bool = False


@dataclass(frozen=True)
class Workload:
    # Writes into the folder what gradmesh cannot read from the rows as npz.
    make: Callable[[Size, Path], Problem]
    steps: int
    peers: tuple[Peer, ...]
    # Then a step is so short that one thread may beat several.
    is_sparse: bool = False


def scattered(ranks: NDArray[np.int64], table_rows: int) -> NDArray[np.int64]:
    # The multiplier is a prime, so no two ranks get the same id.
    return ranks * 2_654_435_761 % table_rows


def log_uniform_ids(random: np.random.Generator, table_rows: int, count: int) -> NDArray[np.int64]:
    """A few ids are common and most are rare, and the common ones lie all over the table."""
    return scattered(
        np.power(table_rows + 1, random.random(count)).astype(np.int64) - 1, table_rows
    )


def by_rows(variables: str) -> dict[str, Any]:
    return {"map": [{"match": variables, "dims": ["model", "unsharded"]}]}


def updated_bytes(rows: float, width: int, slots: int) -> float:
    """To read and write so many rows of float32 with their slots."""
    return 2 * 4 * rows * width * (1 + slots)
