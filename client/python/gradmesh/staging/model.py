"""Writes a model and tokenizers that are in memory, and names their files in the job."""

import filecmp
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.job import Model
from gradmesh.job_file import as_list, with_absolute_paths
from gradmesh.staging.folder import ATTACHMENTS, StagingFolder
from gradmesh.v1.program_pb2 import Program, Value


def inputs_of(model: object) -> dict[str, Value]:
    """The inputs of its Program, if it has one in memory."""
    program = getattr(model, "program", None)
    values = program.graph.values if isinstance(program, Program) else ()
    return {value.feature: value for value in values if value.HasField("feature")}


def stage_model(model: object, tokenizers: Sequence[Any], folder: StagingFolder) -> dict[str, Any]:
    if isinstance(model, Mapping):
        section = dict(model)
        own = []
    # A Keras model has a `save` of another meaning.
    elif isinstance(model, Model) and not hasattr(model, "save_weights"):
        section = _save(model, folder)
        own = [Path(path) for path in as_list(section.pop("attachments", None))]
    else:
        raise BadInputError(
            f"model: expected a mapping as in a job file, but found {type(model).__name__}; use "
            "gradmesh.export_torch for a PyTorch model, and gradmesh.from_keras for one of Keras"
        )
    if own or tokenizers:
        _, entry, _ = folder.add(ATTACHMENTS, partial(_gather, own, tokenizers))
        section["attachments"] = [*as_list(section.get("attachments")), *sorted(entry.iterdir())]
    return section


def _save(model: Model, folder: StagingFolder) -> dict[str, Any]:
    draft, entry, section = folder.add("model", model.save)
    if not isinstance(section, Mapping):
        raise BadInputError(f"model: {type(model).__name__}.save must return the model section")

    def moved(value: object) -> object:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if isinstance(value, str) and Path(value).is_relative_to(draft):
            return str(entry / Path(value).relative_to(draft))
        return value

    absolute = with_absolute_paths({"model": section}, draft)["model"]
    return {key: moved(value) for key, value in absolute.items()}


def _gather(files: Sequence[Path], tokenizers: Sequence[Any], directory: Path) -> None:
    for file in files:
        _attach(file, directory)
    for tokenizer in tokenizers:
        with tempfile.TemporaryDirectory() as scratch:
            _save_tokenizer(tokenizer, scratch)
            for file in Path(scratch).iterdir():
                if file.is_file():
                    _attach(file, directory)


def _save_tokenizer(tokenizer: Any, directory: str) -> None:
    # A fast tokenizer would save the settings of its last call. Each call makes them anew.
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    tokenizer.save_pretrained(directory)


def _attach(file: Path, directory: Path) -> None:
    target = directory / file.name
    if not target.exists():
        shutil.copyfile(file, target)
    elif not filecmp.cmp(file, target, shallow=False):
        raise BadInputError(
            f"model.attachments: two different files are named {file.name!r}; a model is saved "
            "with one tokenizer only"
        )
