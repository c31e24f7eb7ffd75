"""The types that describe a workload, and the helpers that `bench.workloads` share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Rows = Mapping[str, NDArray[Any]]

# This peer has a hand-written update for each workload, in place of an optimizer class.
BY_HAND = "PyTorch by hand"
# This peer joins a batch's texts into one row, and computes only the logits that have a label.
UNPADDED = "PyTorch unpadded"
# These peers need code that was written for one model, so each gets a ratio of its own.
TUNED = (BY_HAND, UNPADDED, "FBGEMM")


@dataclass(frozen=True)
class Size:
    steps: int
    # The scale multiplies the rows of the embedding tables, and the layers of a transformer.
    scale: float = 1
    # Each system draws its own dropout masks, so losses agree only without dropout.
    has_dropout: bool = True

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


@dataclass(frozen=True)
class Problem:
    """A job with its data. Its layout, if it has one, shards embedding tables over `model`."""

    job: dict[str, Any]
    rows: Rows
    # These are lower bounds for one step: the FLOPs of its matrix products, and the bytes that it
    # moves to and from embedding tables.
    flops: float = 0
    table_bytes: float = 0


@dataclass(frozen=True)
class Peer:
    system: str
    # A compiled peer uses torch.compile or XLA.
    is_compiled: bool = False


@dataclass(frozen=True)
class Workload:
    # `make` may write files into the folder, for data or models that an npz file cannot hold.
    make: Callable[[Size, Path], Problem]
    steps: int
    peers: tuple[Peer, ...]
    # A short step may be faster on one thread than on several.
    has_short_steps: bool = False
    # The time of a step depends on the lengths of its rows, so all systems must take all batches.
    # They take them twice, and only the second time counts, when every shape has been seen.
    is_uneven: bool = False


def scattered(ranks: NDArray[np.int64], table_rows: int) -> NDArray[np.int64]:
    """Maps frequency ranks to ids that are spread over the whole embedding table."""
    # The multiplier is prime, so the mapping is one to one.
    return ranks * 2_654_435_761 % table_rows


def log_uniform_ids(random: np.random.Generator, table_rows: int, count: int) -> NDArray[np.int64]:
    """Draws ids of which a few are common and most are rare, scattered over the table."""
    return scattered(
        np.power(table_rows + 1, random.random(count)).astype(np.int64) - 1, table_rows
    )


def row_sharded(variables: str) -> dict[str, Any]:
    """Returns a layout that shards the matching variables by rows over the `model` axis."""
    return {"map": [{"match": variables, "dims": ["model", "unsharded"]}]}


def updated_bytes(rows: float, width: int, state_tensors: int) -> float:
    """Returns the bytes to read and write float32 embedding rows with their optimizer state."""
    return 2 * 4 * rows * width * (1 + state_tensors)
