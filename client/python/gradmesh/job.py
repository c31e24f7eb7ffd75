"""A job, as the sections of a job file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from gradmesh.job_file import JobFile


@runtime_checkable
class Model(Protocol):
    """A model that is held in memory, such as the result of `export_torch`."""

    def save(self, directory: Path) -> dict[str, Any]:
        """Writes its files into `directory`, and returns the job's `model` section."""
        ...


class Job:
    """The sections of a job file as Python values, in the same shorthand.

    Beyond what a file can hold, `model` may be a `Model`, `data.train` and `data.eval` may be
    tables, and a feature may be `Tokens`. Paths are relative to the working directory.
    """

    def __init__(self, **sections: Any) -> None:
        self._source: dict[str, Any] | JobFile = sections

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Job":
        """Reads a YAML or JSON job file, whose paths stay relative to that file."""
        job = cls()
        job._source = JobFile.read(path)
        return job

    @property
    def sections(self) -> Mapping[str, Any]:
        """For reading; `replace` makes changes."""
        return self._source.sections() if isinstance(self._source, JobFile) else self._source

    def replace(self, **sections: Any) -> "Job":
        """Returns a copy with other sections.

        A mapping is merged into the section of its name, one level deep. None removes a section,
        or a key of one.
        """
        return Job(**_merged(self.sections, sections, depth=1))

    def __repr__(self) -> str:
        if isinstance(self._source, JobFile):
            return f"Job.from_file({str(self._source.path)!r})"
        return f"Job({', '.join(f'{name}=...' for name in self._source)})"


type JobLike = Job | str | os.PathLike[str]


def as_job(job: JobLike) -> Job:
    if isinstance(job, str | os.PathLike):
        return Job.from_file(job)
    if not isinstance(job, Job):
        raise TypeError(f"expected a gradmesh.Job or a path, but found {type(job).__name__}")
    return job


def file_of(job: Job) -> JobFile | None:
    """The file that a job was read from, unless the job has been changed since."""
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
