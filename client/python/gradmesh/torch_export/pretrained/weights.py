"""Matches a pretrained checkpoint to a Program's variables, as the last step of an export.

Ranks read matched tensors straight from the checkpoint. The others, such as a new head, are saved
from the module.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from gradmesh.errors import ExportError
from gradmesh.paths import AnyPath
from gradmesh.torch_export.pretrained.backbone_check import (
    Shapes,
    check_backbone_is_loaded,
    variables_before,
)
from gradmesh.torch_export.pretrained.weight_files import WeightFiles
from gradmesh.torch_export.pretrained.weight_names import (
    TransformersModel,
    spellings,
    under_one_prefix,
)
from gradmesh.torch_export.variables import Variable
from gradmesh.v1.program_pb2 import Program


def match_weights(
    module: nn.Module, variables: Sequence[Variable], program: Program, pretrained: AnyPath | None
) -> dict[str, torch.Tensor]:
    """Sets each variable's `load_names`, and returns the tensors that the checkpoint lacks.

    Tensors that had to be converted from the checkpoint are returned too. Raises ExportError if a
    variable would have no value, or if the backbone does not match the checkpoint.
    """
    stored = {each.names[0]: each for each in variables if not each.is_constant}
    models = list(TransformersModel.all_in(module))
    if pretrained is None:
        offers = {model: model.likely_keys() for model in models}
        keys = _keys_by_variable(stored, [(m, offers[m]) for m in _models_to_load(offers, None)])
        tensors = {name: variable.tensor for name, variable in stored.items()}
    else:
        keys, tensors = _match_files(stored, models, program, WeightFiles(pretrained))
    if absent := [repr(name) for name, tensor in tensors.items() if tensor.is_meta]:
        reason = (
            f"{pretrained} lacks them in that shape" if pretrained else "`weights` is not given"
        )
        raise ExportError(
            f"some tensors have no values, since they are on the meta device and {reason}: "
            f"{', '.join(absent)}"
        )
    for message in program.variables:
        if variable := stored.get(message.name):
            message.load_names.extend(k for k in keys[message.name] if k not in variable.names)
    return tensors


def _models_to_load(
    offers: Mapping[TransformersModel, set[str]], path: AnyPath | None
) -> list[TransformersModel]:
    """Returns the models that match some keys and share none with a model of higher priority."""
    local = path if isinstance(path, Path) else None
    priorities = {model: model.load_priority(local) for model in offers}
    return [
        model
        for model, keys in offers.items()
        if keys
        and not any(
            keys & offers[rival] and priorities[rival] > priorities[model] for rival in offers
        )
    ]


def _keys_by_variable(
    stored: Mapping[str, Variable], offers: Iterable[tuple[TransformersModel, Iterable[str]]]
) -> dict[str, list[str]]:
    """Returns each variable's candidate keys, best first, without other variables' own names."""
    owners = {name: first for first, variable in stored.items() for name in variable.names}
    keys = {
        first: [*variable.names, *(key for name in variable.names for key in spellings(name))]
        for first, variable in stored.items()
    }
    for model, offered in offers:
        for name, key in model.renamed(offered):
            if name in owners:
                keys[owners[name]].append(key)
    return {
        first: [key for key in dict.fromkeys(each) if owners.get(key, first) == first]
        for first, each in keys.items()
    }


def _match_files(
    stored: Mapping[str, Variable],
    models: list[TransformersModel],
    program: Program,
    files: WeightFiles,
) -> tuple[dict[str, list[str]], dict[str, torch.Tensor]]:
    """Returns the key that each variable loads, if any, and the values of the other variables."""
    offers = {model: {key for _, key in model.renamed(files.shapes)} for model in models}
    models = _models_to_load(offers, files.path)
    wanted = _keys_by_variable(stored, [(model, files.shapes) for model in models])
    if not models:
        owners = {name: first for first, variable in stored.items() for name in variable.names}
        shapes = {name: tuple(stored[first].tensor.shape) for name, first in owners.items()}
        for name, key in under_one_prefix(shapes, files.shapes).items():
            if key not in owners:
                wanted[owners[name]].append(key)
    used = {key for each in wanted.values() for key in each}
    converted: dict[str, torch.Tensor] = {}
    for model in models:
        results, sources = model.converted(files.shapes, files.read)
        converted |= {name: tensor for name, tensor in results.items() if name in stored}
        used |= sources
    unused = {key: shape for key, shape in files.shapes.items() if key not in used}

    keys = {name: [k for k in each if k in files.shapes][:1] for name, each in wanted.items()}
    inner = variables_before(program, stored)
    for name, variable in stored.items():
        may_be_new_head = name not in inner and variable.value.has_gradient
        if not (keys[name] or name in converted or may_be_new_head):
            keys[name] = _key_before_wrapping(variable, stored, unused)
            used.update(keys[name])
    unused = {key: shape for key, shape in unused.items() if key not in used}

    held = {name: files.shapes[key] for name, each in keys.items() for key in each}
    held |= {name: tuple(tensor.shape) for name, tensor in converted.items()}
    loaded = {name for name, shape in held.items() if shape == stored[name].tensor.shape}
    if files.is_trained_model:
        # The engine remaps an embedding table's rows by vocabulary, so their number may differ.
        loaded |= {
            name
            for name in (_lookup_tables(program) & held.keys()) - loaded
            if held[name][1:] == stored[name].tensor.shape[1:]
            and not _is_resized(stored[name].tensor, keys[name], files)
        }
    own = {name: variable.tensor for name, variable in stored.items() if name not in loaded}
    backbone = variables_before(program, loaded) if loaded else own.keys()
    for name, tensor in own.items():
        if name in held and name in backbone and not _is_resized(tensor, keys[name], files):
            raise ExportError(
                f"{files.path} has {name!r} in the shape {list(held[name])}, but the module needs "
                f"{list(tensor.shape)}; only a head may differ in size"
            )
    floats = {name for name, variable in stored.items() if variable.tensor.is_floating_point()}
    unloaded = {name: tuple(tensor.shape) for name, tensor in own.items() if name in floats}
    if models and files.is_transformers_model:
        # A transformers checkpoint cannot hold the user's own layers around the model, even if the
        # shapes match.
        inside = {name for model in models for name in model.names}
        unloaded = {name: shape for name, shape in unloaded.items() if name in inside}
    check_backbone_is_loaded(program, loaded & floats, unloaded, unused, str(files.path))
    return keys, converted | own


def _lookup_tables(program: Program) -> set[str]:
    lookups = (node for node in program.graph.nodes if node.op == "gradmesh.lookup")
    return {program.graph.values[node.arguments[0].value].variable for node in lookups}


def _key_before_wrapping(
    variable: Variable, stored: Mapping[str, Variable], unused: Shapes
) -> list[str]:
    """Finds the key of a layer that a custom adapter wraps, if that is unambiguous.

    Such an adapter moves "query.weight" to a name such as "query.base.weight".
    """

    def without_wrapper(name: str) -> str:
        return re.sub(r"\.[^.]+(\.[^.]+)$", r"\1", name)

    former, shape = without_wrapper(variable.names[0]), variable.tensor.shape
    rivals = [
        each
        for name, each in stored.items()
        if each.tensor.shape == shape and without_wrapper(name) == former
    ]
    # A full-rank adapter has the shape of the layer that it wraps, so the frozen one is preferred.
    rivals = [each for each in rivals if not each.value.has_gradient] or rivals

    def fits(key: str) -> bool:
        # The first part of a long key may be the prefix of a base model.
        ending = key.partition(".")[2] if key.count(".") > 2 else key
        return f".{former}".endswith(f".{ending}") or key.endswith(f".{former}")

    found = [key for key, held in unused.items() if held == shape and fits(key)]
    return found if len(rivals) == 1 and rivals[0] is variable and len(found) == 1 else []


def _is_resized(table: torch.Tensor, keys: Sequence[str], files: WeightFiles) -> bool:
    """Returns whether the module has the file's rows, as after resize_token_embeddings."""
    if not keys or table.is_meta or table.ndim == 0 or not files.shapes[keys[0]]:
        return False
    saved = files.read(keys[0])[: len(table)]
    return torch.equal(saved.to(table), table[: len(saved)])
