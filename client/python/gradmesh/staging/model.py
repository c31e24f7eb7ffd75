"""Stages a job's `model` section: saves an in-memory model and the job's tokenizers as files."""

import filecmp
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.job import Model
from gradmesh.job_file import as_list, with_absolute_paths
from gradmesh.paths import is_url
from gradmesh.staging.folder import ATTACHMENTS, StagingFolder
from gradmesh.v1.program_pb2 import Program, Value


def inputs_of(model: object) -> dict[str, Value]:
    """Returns the inputs of an exported model by feature name. Other models give an empty dict."""
    program = getattr(model, "program", None)
    values = program.graph.values if isinstance(program, Program) else ()
    return {value.feature: value for value in values if value.HasField("feature")}


def stage_model(model: object, tokenizers: Sequence[Any], folder: StagingFolder) -> dict[str, Any]:
    """Returns the `model` section, with the files of `tokenizers` among its attachments."""
    if isinstance(model, Mapping):
        section = dict(model)
        own = []
    # A Keras model also has a `save` method, but is not a `Model`.
    elif isinstance(model, Model) and not hasattr(model, "save_weights"):
        section = _save(model, folder)
        attached = as_list(section.pop("attachments", None))
        own = [Path(path) for path in attached if not is_url(path)]
        if urls := list(filter(is_url, attached)):
            section["attachments"] = urls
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
    """Saves the model into `folder`, and returns its section with the files' final paths."""
    draft, entry, section = folder.add("model", partial(_save_marked, model))

    def moved(value: object) -> object:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if isinstance(value, str) and Path(value).is_relative_to(draft):
            return str(entry / Path(value).relative_to(draft))
        return value

    return {key: moved(value) for key, value in section.items()}


def _save_marked(model: Model, draft: Path) -> dict[str, Any]:
    """Saves the model, and renames its weight files to NAME.DIGEST.in-memory.safetensors.

    A script initializes some or all weights randomly in each run, so a resumed job cannot require
    the same contents. For files with this suffix the engine compares only the name, whose digest
    identifies the pretrained files that the model was loaded from.
    """
    saved = model.save(draft)
    if not isinstance(saved, Mapping):
        raise BadInputError(f"model: {type(model).__name__}.save must return the model section")
    section: dict[str, Any] = with_absolute_paths({"model": saved}, draft)["model"]

    suffix = f".{_digest(getattr(model, 'loaded_files', ()))}.in-memory.safetensors"

    def marked(path: Path) -> str:
        is_own = path.is_relative_to(draft) and path.suffix == ".safetensors" and path.is_file()
        return str(path.rename(path.with_suffix(suffix)) if is_own else path)

    if "weights" in section:
        section["weights"] = [
            path if is_url(path) else marked(Path(path)) for path in as_list(section["weights"])
        ]
    return section


def _digest(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, dict.fromkeys(files)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _gather(files: Sequence[Path], tokenizers: Sequence[Any], directory: Path) -> None:
    """Copies the model's attachments and the tokenizers' files into `directory`."""
    for file in files:
        _attach(file, directory)
    for tokenizer in tokenizers:
        with tempfile.TemporaryDirectory() as scratch:
            _save_tokenizer(tokenizer, scratch)
            for file in Path(scratch).iterdir():
                if file.is_file():
                    _attach(file, directory)


def _save_tokenizer(tokenizer: Any, directory: str) -> None:
    # A fast tokenizer would save the truncation and padding of its last call. Clearing them is
    # safe, since each call sets them again.
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    tokenizer.save_pretrained(directory)
    if (config := Path(directory, "tokenizer_config.json")).exists():
        _drop_local_paths(config)


def _drop_local_paths(config: Path) -> None:
    """Removes this host's absolute paths, which a tokenizer saves among its arguments."""
    options = json.loads(config.read_bytes())
    kept = {
        key: value
        for key, value in options.items()
        if not (key.endswith(("_file", "_path", "_dir")) and Path(str(value)).is_absolute())
    }
    if kept != options:
        config.write_text(json.dumps(kept, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _attach(file: Path, directory: Path) -> None:
    target = directory / file.name
    if not target.exists():
        shutil.copyfile(file, target)
    elif not filecmp.cmp(file, target, shallow=False):
        raise BadInputError(
            f"model.attachments: two different files are named {file.name!r}; a model is saved "
            "with one tokenizer only"
        )
