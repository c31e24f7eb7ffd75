"""Turns a Job into a job file, by writing what it holds in memory to files."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradmesh.errors import BadInputError
from gradmesh.job import Job, file_of
from gradmesh.job_file import JobFile, is_path, with_absolute_paths
from gradmesh.staging.data import StagedData
from gradmesh.staging.folder import StagingFolder
from gradmesh.staging.model import inputs_of, stage_model
from gradmesh.staging.source import Origin


@dataclass(frozen=True)
class StagedJob:
    file: JobFile
    is_generated: bool
    origins: Mapping[str, Origin]

    def sections(self) -> dict[str, Any]:
        """With absolute paths."""
        return dict(json.loads(self.file.text)) if self.is_generated else self.file.sections()

    def explain(self, message: str) -> str:
        """Replaces the places in files that the user has never seen by those that they know."""
        if self.is_generated:
            message = re.sub(re.escape(str(self.file.path)) + r"(:\d+)?: ", "", message)
        for path, origin in self.origins.items():
            message = _with_origin(message, path, origin)
        return message


def stage(job: Job, folder: StagingFolder, path: Path) -> StagedJob:
    """`path` names the text, unless the job is a file as it stands. Nothing is written there."""
    if file := file_of(job):
        return StagedJob(file, is_generated=False, origins={})
    given = {name: section for name, section in job.sections.items() if section is not None}
    sections = with_absolute_paths(given, Path.cwd())
    origins, tokenizers = {}, []
    if isinstance(sections.get("data"), Mapping):
        inputs = inputs_of(sections.get("model"))
        data = StagedData(sections["data"], inputs, sections.get("losses"), folder)
        sections["data"], origins = data.section, data.origins
        tokenizers = [encoder.tokenizer for encoder in data.encoders]
    elif "data" in sections:
        raise BadInputError('data: expected a mapping, such as {"train": table, "features": ...}')
    if "model" in sections:
        sections["model"] = stage_model(sections["model"], tokenizers, folder)
    # YAML has no surrogate pairs, with which JSON would escape some characters.
    text = json.dumps({k: _plain(v, k) for k, v in sections.items()}, ensure_ascii=False)
    return StagedJob(JobFile(path, text), is_generated=True, origins=origins)


def _plain(value: Any, field: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{field}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{field}[{index}]") for index, item in enumerate(value)]
    if is_path(value):
        return os.fspath(value)
    if value is None or isinstance(value, int | float):
        return value
    raise BadInputError(
        f"{field}: expected text, a number, a list or a mapping, but found {type(value).__name__}"
    )


def _with_origin(message: str, path: str, origin: Origin) -> str:
    def place(match: re.Match[str]) -> str:
        return origin.place(int(match[1])) if match[1] else origin.name

    return re.sub(re.escape(path) + r"(?::(\d+))?", place, message)
