"""`Job`, the description of a training run that `run`, `check` and `Client.submit` take.

A Job only holds its sections. `staging` writes them as a job file, and the engine validates that.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from gradmesh.job_file import JobFile


@runtime_checkable
class Model(Protocol):
    """An in-memory model that can be a job's `model`, such as the result of `export_torch`."""

    def save(self, directory: Path) -> dict[str, Any]:
        """Writes the model's files into `directory`, and returns the job's `model` section."""
        ...


class Job:
    """Describes a training run: the model, the data, the losses and the optimizer.

    Pass a Job to `gradmesh.run` to train on this host, or to `Client.submit` for a cluster. Its
    keys are validated then, not here. Each keyword argument is a section of a job file, given as
    Python values; docs/jobs.md lists all the keys. Paths are relative to the working directory.

    Args:
        model: The result of `export_torch`, or a mapping such as {"layers": [...]}.
        data: A mapping with "train" and optionally "eval". Each is a path, an in-memory table (a
            DataFrame, an Arrow table, or a dict of arrays), or a list of these. "features" says how
            columns become the model's inputs and labels, as in {"text": Tokens(tokenizer),
            "category": "label"}. The features for an exported model's inputs, and for the labels in
            an in-memory table, are inferred.
        losses: One loss or a list of them, such as {"label": "y", "loss": "mse"}. For a module that
            returns its own loss, name that output: {"output": "loss"}.
        optimizer: The method and its options, such as {"adamw": {"learning_rate": 1e-4},
            "convention": "torch"}. Without that convention, formulas and defaults are Keras's.
        train: Options such as {"batch_size": 32, "epochs": 3}. The batch size is global: each batch
            is divided among the ranks.
        **sections: Any other top-level key of a job file, such as `name`, `seed`, `eval`, `layout`,
            `resources` or `checkpoint`.
    """

    def __init__(self, **sections: Any) -> None:
        self._source: dict[str, Any] | JobFile = sections

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Job":
        """Reads a YAML or JSON job file. Paths in the file are relative to the file's folder.

        Raises:
            BadInputError: The file cannot be read, or is not UTF-8 text.
        """
        job = cls()
        job._source = JobFile.read(path)
        return job

    @property
    def sections(self) -> Mapping[str, Any]:
        """The job's sections by name. Treat them as read-only, and use `replace` for changes."""
        return self._source.sections() if isinstance(self._source, JobFile) else self._source

    def replace(self, **sections: Any) -> "Job":
        """Returns a copy of the job with some sections changed.

        A mapping is merged into the section of the same name, one level deep. None removes a
        section, or a key in a section:

            job.replace(train={"epochs": None, "steps": 10})
        """
        return Job(**_merged(self.sections, sections, depth=1))

    def __repr__(self) -> str:
        if isinstance(self._source, JobFile):
            return f"Job.from_file({str(self._source.path)!r})"
        return f"Job({', '.join(f'{name}=...' for name in self._source)})"


type JobLike = Job | str | os.PathLike[str]


def as_job(job: JobLike) -> Job:
    """Returns `job` itself, or reads it from a file if it is a path."""
    if isinstance(job, str | os.PathLike):
        return Job.from_file(job)
    if not isinstance(job, Job):
        raise TypeError(f"expected a gradmesh.Job or a path, but found {type(job).__name__}")
    return job


def file_of(job: Job) -> JobFile | None:
    """Returns the file that `Job.from_file` read, or None for a job built or changed in Python."""
    return job._source if isinstance(job._source, JobFile) else None


def _merged(old: Mapping[str, Any], changes: Mapping[str, Any], depth: int) -> dict[str, Any]:
    merged = dict(old)
    for key, new in changes.items():
        if new is None:
            merged.pop(key, None)
        elif depth > 0 and isinstance(new, Mapping):
            section = old.get(key)
            merged[key] = _merged(section if isinstance(section, Mapping) else {}, new, depth - 1)
        else:
            merged[key] = new
    return merged
