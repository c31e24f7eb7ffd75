"""Turns a PyTorch module into a Program and its weights."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gradmesh.errors import ExportError
from gradmesh.paths import local_path
from gradmesh.torch_export.assemble import assemble
from gradmesh.torch_export.hugging_face import class_names, loaded_files
from gradmesh.torch_export.variables import Variables
from gradmesh.torch_export.weight_files import write_safetensors
from gradmesh.torch_export.weights import match_weights
from gradmesh.v1.program_pb2 import Program

type ExampleInputs = Mapping[str, Any] | Sequence[torch.Tensor] | torch.Tensor


@dataclass(frozen=True)
class ExportedModel:
    """A Program, and what a job needs beside it."""

    program: Program = field(repr=False)
    # The module's own tensors, not copies, without those that `pretrained` holds.
    weights: dict[str, torch.Tensor] = field(repr=False)
    pretrained: Path | None
    # The name and the text of each file to keep beside the trained model.
    attachments: dict[str, str] = field(repr=False)
    # The files from which from_pretrained has read some of `weights`. A resume compares them.
    loaded_files: Sequence[Path] = field(default=(), repr=False)

    def save(self, directory: str | os.PathLike[str]) -> dict[str, Any]:
        """Writes the model's files, and returns the `model` section of a job that uses them.

        The weights are those that the module has now.
        """
        folder = local_path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        program, weights = folder / "model.gmp", folder / "weights.safetensors"
        if self.weights and self.pretrained and weights.resolve() == self.pretrained.resolve():
            raise ExportError(f"saving would overwrite the pretrained weights in {weights}")
        program.write_bytes(self.program.SerializeToString(deterministic=True))
        if self.weights:
            write_safetensors(weights, self.weights)
        for name, text in self.attachments.items():
            (folder / name).write_text(text, encoding="utf-8")
        sources = [weights if self.weights else None, self.pretrained]
        return {
            "program": str(program),
            "weights": [str(source) for source in sources if source],
            "attachments": [str(folder / name) for name in self.attachments],
        }


def export_torch(
    module: torch.nn.Module,
    example_inputs: ExampleInputs,
    weights: str | os.PathLike[str] | None = None,
) -> ExportedModel:
    """Exports what `module(**example_inputs)` computes in training and in evaluation.

    Each input is a parameter of `forward`, is fed by the job's feature of that name, and has the
    rows of the batch first. The Program takes any number of rows, and any size in the other
    dimensions that the module leaves open. One of those in which the example has size 1 stays 1.
    Code that branches on a length keeps the branch that the example took, and a job refuses data
    that would take another.

    Outputs are named by their keys; a single tensor is named "output". A final mean over the rows
    is left to the job, which takes it over the global batch. The module is left as it was.

    The Program is run beside the module, in both modes and at several sizes, before it is returned.
    A warning says what could not be compared.

    Args:
        module: In any floating-point type and on any device.
        example_inputs: Tensors by name, or in the order of `forward`. Their values serve only
            for the comparison.
        weights: A safetensors file, an index of several, or a folder with either. Ranks read what
            it holds from there, so the module may be on the meta device. Names are matched as by
            `from_pretrained`.

    Raises:
        ExportError: The module cannot be traced, uses what a Program cannot hold, draws Python's
            random numbers, keeps state in Python, or differs from its Program.
    """
    example = _by_name(module, example_inputs)
    pretrained = None if weights is None else local_path(weights)
    variables = Variables(module)
    program, attachments = assemble(module, example, variables)
    program.class_names.extend(class_names(module))
    tensors = match_weights(module, variables.all, program, pretrained)
    return ExportedModel(program, tensors, pretrained, attachments, loaded_files(module, tensors))


def _by_name(module: torch.nn.Module, inputs: ExampleInputs) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    tensors = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    if len(tensors) > len(names):
        raise ExportError(f"there are {len(tensors)} example inputs, but `forward` names {names}")
    return dict(zip(names, tensors, strict=False))
