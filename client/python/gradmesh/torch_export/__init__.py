"""Turns a PyTorch module into a Program and its weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from gradmesh.torch_export.convert import convert
from gradmesh.torch_export.trace import trace
from gradmesh.v1.program_pb2 import Program


@dataclass(frozen=True)
class ExportedModel:
    """A Program, and a copy of each of its variables as it was at the export."""

    program: Program
    weights: dict[str, torch.Tensor]

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes model.gmp and weights.safetensors, for `model.program` and `model.weights`."""
        path = Path(directory)
        path.mkdir(parents=True, exist_ok=True)
        (path / "model.gmp").write_bytes(self.program.SerializeToString(deterministic=True))
        safetensors.torch.save_file(self.weights, path / "weights.safetensors")


def export_torch(
    module: torch.nn.Module, example_inputs: Mapping[str, torch.Tensor]
) -> ExportedModel:
    """Exports what `module(**example_inputs)` computes in training mode.

    Each input is a named parameter of `forward`, is fed by the job's feature of that name, and has
    the rows of the batch first. The Program takes any number of rows, and any size in the other
    dimensions that the module leaves open. One of those in which the example has size 1 stays 1,
    and Python code that branches on a length keeps the branch that the example took.

    A module that returns a dict gives outputs named by its keys; a single tensor is named "output".
    Tied parameters become one variable, under the first of their names.

    Raises:
        ExportError: The module uses operators or types that a Program cannot hold.
    """
    return ExportedModel(*convert(trace(module, example_inputs)))
