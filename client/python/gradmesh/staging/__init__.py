"""Turns a Job into a job file, by writing what it holds in memory to files."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.job import Job, file_of
from gradmesh.job_file import JobFile, with_absolute_paths
from gradmesh.staging.data import StagedData
from gradmesh.staging.folder import StagingFolder
from gradmesh.staging.job_text import job_text, without_job_file
from gradmesh.staging.model import inputs_of, stage_model


@dataclass(frozen=True)
class StagedJob:
    file: JobFile
    is_generated: bool
    # For the path of each staged file, the file or the table that its rows come from.
    origins: Mapping[str, str]

    def sections(self) -> dict[str, Any]:
        """With absolute paths."""
        return dict(json.loads(self.file.text)) if self.is_generated else self.file.sections()

    def explain(self, message: str) -> str:
        """Replaces the places in files that the user has never seen by those that they know."""
        if self.is_generated:
            message = without_job_file(message, self.file.path)
        for path, origin in self.origins.items():
            message = message.replace(path, origin)
        return message


def stage(
    job: Job, folder: StagingFolder, path: Path, program: str | os.PathLike[str] | None = None
) -> StagedJob:
    """`path` names the text, unless the job is a file as it stands. Nothing is written there.

    `program` is as in `gradmesh.run`, and is needed only to tokenise files.
    """
    if file := file_of(job):
        return StagedJob(file, is_generated=False, origins={})
    given = {name: section for name, section in job.sections.items() if section is not None}
    sections = with_absolute_paths(given, Path.cwd())
    origins, tokenizers = {}, []
    if isinstance(sections.get("data"), Mapping):
        inputs = inputs_of(sections.get("model"))
        data = StagedData(sections["data"], inputs, sections.get("losses"), folder, program)
        sections["data"], origins = data.section, data.origins
        tokenizers = [encoder.tokenizer for encoder in data.encoders]
    elif "data" in sections:
        raise BadInputError('data: expected a mapping, such as {"train": table, "features": ...}')
    if "model" in sections:
        sections["model"] = stage_model(sections["model"], tokenizers, folder)
    return StagedJob(JobFile(path, job_text(sections)), is_generated=True, origins=origins)
