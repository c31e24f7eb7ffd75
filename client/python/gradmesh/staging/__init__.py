"""Staging: writes a Job's in-memory data and model to files, since the engine reads only files.

`stage` is the entry point, for both `gradmesh.run` and `Client.submit`. The modules:

    data: Rewrites the `data` section, and drives the modules for rows below.
    source: `Source` and `Block`, the interface through which rows are read.
    tables, files: The two sources, which are in-memory tables and data files.
    sparse_rows: Presents a SciPy sparse matrix as a column of a table.
    cells, text: Validate a table's cells, and tokenize text columns.
    media: Stages the cells and the processors of images and sounds.
    feature_inference: Infers the features that the job does not declare.
    rows_file: Reads and writes the Arrow files that hold staged rows.
    model: Saves the model and the tokenizers.
    folder: The content-addressed folder that holds all staged files.
    job_text: Writes the resulting job as JSON.
"""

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
from gradmesh.staging.model import stage_model


@dataclass(frozen=True)
class StagedJob:
    """A job that refers only to files. `is_generated` is false for the user's own job file."""

    file: JobFile
    is_generated: bool
    # Maps the path of each staged file to the user's file or table that its rows came from.
    origins: Mapping[str, str]

    def sections(self) -> dict[str, Any]:
        """Returns the job's sections, with absolute paths."""
        return dict(json.loads(self.file.text)) if self.is_generated else self.file.sections()

    def explain(self, message: str) -> str:
        """Rewrites an engine's message to name the user's own inputs, not generated files."""
        if self.is_generated:
            message = without_job_file(message, self.file.path)
        for path, origin in self.origins.items():
            message = message.replace(path, origin)
        return message


def stage(
    job: Job, folder: StagingFolder, path: Path, program: str | os.PathLike[str] | None = None
) -> StagedJob:
    """Writes the job's in-memory parts into `folder`, and returns a job that refers to them.

    A job that was read from a file is returned unchanged. Otherwise `path` becomes the name of the
    generated job file, which the caller writes if it needs to. `program` is as in `gradmesh.run`,
    and is used only to tokenize data files.
    """
    if file := file_of(job):
        return StagedJob(file, is_generated=False, origins={})
    given = {name: section for name, section in job.sections.items() if section is not None}
    sections = with_absolute_paths(given, Path.cwd())
    origins, tokenizers = {}, []
    if isinstance(sections.get("data"), Mapping):
        model, losses = sections.get("model"), sections.get("losses")
        data = StagedData(sections["data"], model, losses, folder, program)
        sections["data"], origins = data.section, data.origins
        tokenizers = [encoder.tokenizer for encoder in data.encoders]
    elif "data" in sections:
        raise BadInputError('data: expected a mapping, such as {"train": table, "features": ...}')
    if "model" in sections:
        sections["model"] = stage_model(sections["model"], tokenizers, folder)
    return StagedJob(JobFile(path, job_text(sections)), is_generated=True, origins=origins)
