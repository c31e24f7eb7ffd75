"""Exports a PyTorch module as a Program, the graph that gradmesh's engine trains.

A Program (proto/gradmesh/v1/program.proto) is a graph of ATen operators and a few of gradmesh's
own, with symbolic shapes. Its "variables" are the module's parameters and buffers, and its
"features" are the inputs. "Rows" are the samples of a batch, which the engine divides among ranks.

`assemble` drives three stages, each of which is a package that lists its own parts:

1. `tracing` traces the module in training and in evaluation mode.
2. `conversion` turns the traces into one Program.
3. `comparison` checks the Program against the eager module.

`retracing` calls `assemble`, and again if another trace, or `unrolling`, would take more sizes.
`pretrained` then matches a checkpoint to the variables. The other files serve several stages:

    sizes, conditions: Name the symbolic sizes, and state what they must satisfy.
    variables: Collects the parameters and buffers.
    module_setup, python_state, patching: Prepare the module and PyTorch, and restore them.
    registry: Reads the definitions of the operators that a Program may use.
    hugging_face, source_files: Know the libraries that a module may come from.
"""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gradmesh.errors import ExportError
from gradmesh.paths import AnyPath, any_path, local_path
from gradmesh.torch_export.hugging_face import class_names, loaded_files
from gradmesh.torch_export.pretrained.weight_files import write_safetensors
from gradmesh.torch_export.pretrained.weights import match_weights
from gradmesh.torch_export.retracing import assemble_for_most_sizes
from gradmesh.v1.program_pb2 import Program

type ExampleInputs = Mapping[str, Any] | Sequence[torch.Tensor] | torch.Tensor


@dataclass(frozen=True)
class ExportedModel:
    """The result of `export_torch`: a traced module with its weights.

    Pass it as a `Job`'s `model`, or call `save` to use it in a job file.

    Attributes:
        program: The traced graph, as a `Program` message of program.proto.
        weights: The initial values that are not read from `pretrained`, by `state_dict` name. The
            module's tensors are shared, not copied.
        pretrained: The path that was given to `export_torch` as `weights`, if any.
        attachments: The text of each file to save beside the trained model, such as config.json.
        loaded_files: The files that `from_pretrained` loaded some of `weights` from. A job that
            resumes checks that these are unchanged.
        example_shapes: The shape of each example input, which inferred image features take.
    """

    program: Program = field(repr=False)
    weights: dict[str, torch.Tensor] = field(repr=False)
    pretrained: AnyPath | None
    attachments: dict[str, str] = field(repr=False)
    loaded_files: Sequence[Path] = field(default=(), repr=False)
    example_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict, repr=False)

    def save(self, directory: str | os.PathLike[str]) -> dict[str, Any]:
        """Writes the graph, the weights and the attachments into `directory`.

        The weights are the module's current values, not those at the time of the export.

        Returns:
            The `model` section of a job that uses the files.

        Raises:
            ExportError: Saving would overwrite the pretrained weights.
        """
        folder = local_path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        program, weights = folder / "model.gmp", folder / "weights.safetensors"
        source = self.pretrained.resolve() if isinstance(self.pretrained, Path) else None
        if self.weights and weights.resolve() == source:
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
    """Traces a PyTorch module so that gradmesh can train it. Use the result as a Job's `model`.

    gradmesh trains in C++ and runs no Python, so `module(**example_inputs)` is captured with
    torch.export, once in training mode and once in evaluation mode. The module is not modified.

    Each input is a parameter of `forward`, has the batch as its first dimension, and is fed by the
    job's feature of the same name. The batch size is dynamic. So is each other dimension, unless
    the module fixes it or it has size 1 in the example. Code that branches on a length keeps the
    branch that the example took, and a job refuses data that would take another branch.

    A job's losses refer to outputs by name: the key in a returned dict, or "output" for a single
    tensor. If the module returns a mean loss, the job takes that mean over the global batch.

    Before it returns, this function compares the exported graph with the eager module, in both
    modes and at several sizes. It warns of anything that it could not compare. docs/pytorch.md
    lists the supported operators.

    Args:
        module: The module, on any device and in any floating-point type.
        example_inputs: One batch, as a dict of tensors by parameter name, a sequence of tensors in
            the order of `forward`, or a single tensor. Its values are used only for the comparison.
        weights: A pretrained checkpoint: a safetensors file, the index of a sharded one, or a
            folder with either, on a disk or at an s3:// URL. The training processes read it
            directly, so the module may be on the meta device. Names are matched as by
            `from_pretrained`. By default, training starts from the module's own values.

    Returns:
        An `ExportedModel`.

    Raises:
        ExportError: The module cannot be traced, uses an unsupported operator, draws random numbers
            from Python or NumPy, keeps state in Python objects, or computes something other than
            its graph; or `weights` does not fit the module.
    """
    example = _by_name(module, example_inputs)
    pretrained = None if weights is None else any_path(weights)
    program, attachments, variables = assemble_for_most_sizes(module, example)
    program.class_names.extend(class_names(module))
    tensors = match_weights(module, variables.all, program, pretrained)
    shapes = {name: tuple(x.shape) for name, x in example.items() if isinstance(x, torch.Tensor)}
    files = loaded_files(module, tensors)
    return ExportedModel(program, tensors, pretrained, attachments, files, shapes)


def _by_name(module: torch.nn.Module, inputs: ExampleInputs) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    tensors = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    if len(tensors) > len(names):
        raise ExportError(f"there are {len(tensors)} example inputs, but `forward` names {names}")
    return dict(zip(names, tensors, strict=False))
