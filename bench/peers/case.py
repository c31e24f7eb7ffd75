"""`Case`, the inputs of a peer's run: the job, its data, and gradmesh's initial weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

# A Step trains on the batch with the given index, and returns its loss.
type Step = Callable[[int], float]


@dataclass
class Case:
    workload: str
    directory: Path
    is_compiled: bool
    threads: int
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        self.job: dict[str, Any] = json.loads((self.directory / "job.json").read_text())
        size = self.job["train"]["batch_size"]
        # Each column holds this rank's share of every batch, and is indexed by step.
        self.batches: dict[str, NDArray[Any]] = {
            name: np.ascontiguousarray(
                column.reshape(-1, size, *column.shape[1:])[:, self.rank :: self.ranks]
            )
            for name, column in np.load(self.directory / "rows.npz").items()
        }
        self.method, self.settings = next(
            item for item in self.job["optimizer"].items() if isinstance(item[1], dict)
        )

    def weights(self) -> dict[str, NDArray[Any]]:
        return load_file(self.directory / "start.safetensors")

    def option(self, kind: str, name: str) -> Any:
        """Returns an option of the job's first layer of the given kind."""
        return next(layer[kind] for layer in self.job["model"]["layers"] if kind in layer).get(name)

    @property
    def l1(self) -> float:
        return float((self.option("dense", "kernel_regularizer") or {"l1": 0})["l1"])
