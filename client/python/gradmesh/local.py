"""Jobs on a private cluster on this host."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from gradmesh.errors import BadInputError, ClusterError, JobFailedError
from gradmesh.job import JobLike, as_job, file_of
from gradmesh.program import find_program, run_program
from gradmesh.progress import ProgressDisplay
from gradmesh.staging import stage
from gradmesh.staging.folder import StagingFolder
from gradmesh.status import Result, Status, status_of
from gradmesh.v1 import coordinator_pb2

_BAD_INPUT = 2
_NOT_STARTED = 127
_SHOWN_FIELDS = ("name", "state", "reason", "warnings", "progress")


def run(
    job: JobLike,
    *,
    ranks: int | None = None,
    mesh: str | Mapping[str, int] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    program: str | os.PathLike[str] | None = None,
) -> Result:
    """Trains a job on this host, as `gradmesh run` does.

    Args:
        job: A Job, or the path of a job file.
        ranks: Replaces the job's own number.
        mesh: Replaces the job's mesh and ranks, as in {"data": 2, "model": 2}.
        out: The job's folder. By default runs/NAME, then runs/NAME-2 and so on.
        resume: Goes on from the newest checkpoint in that folder.
        progress: Whether to show a bar, warnings and evaluations on standard error.
        program: The `gradmesh` program. By default $GRADMESH, the wheel's, or that on the PATH.

    Raises:
        BadInputError: The job or its data is wrong, or `out` cannot be used.
        JobFailedError: Training failed.
        ClusterError: The program is missing.
        KeyboardInterrupt: Only once the job has saved a checkpoint and stopped.
    """
    options = _layout_options(ranks, mesh) + ["--resume"] * resume
    if out is not None:
        options.append(f"--out={Path(out).absolute()}")
    news: dict[str, Any] = {}
    with ProgressDisplay(progress) as display:

        def show(line: bytes) -> None:
            nonlocal news
            # A program that is killed may leave half a line.
            if line.endswith(b"\n"):
                news = json.loads(line)
                # The spec and the plan are large, and slow to convert ten times a second.
                display.show(_status({key: news[key] for key in _SHOWN_FIELDS if key in news}))

        _execute([*find_program(program), "run", *options], job, show, display)
    status = _status(news)
    return Result(Path(status.details.directory).absolute(), status)


def check(
    job: JobLike,
    *,
    ranks: int | None = None,
    mesh: str | Mapping[str, int] | None = None,
    program: str | os.PathLike[str] | None = None,
) -> Status:
    """Reads the data and plans the job as `run` would, but trains nothing.

    The shapes, the layout and the memory are in `layers`, `plan` and `estimate` of the status's
    `details`. The arguments and the exceptions are those of `run`.
    """
    lines: list[bytes] = []
    command = [*find_program(program), "check", *_layout_options(ranks, mesh)]
    _execute(command, job, lines.append, ProgressDisplay(enabled=False))
    return _status(json.loads(b"".join(lines)))


def _layout_options(ranks: int | None, mesh: str | Mapping[str, int] | None) -> list[str]:
    if isinstance(mesh, Mapping):
        mesh = ",".join(f"{axis}={size}" for axis, size in mesh.items())
    options = {"ranks": ranks, "mesh": mesh}
    return [f"--{name}={value}" for name, value in options.items() if value is not None]


def _execute(
    command: list[str], job: JobLike, take_line: Callable[[bytes], None], display: ProgressDisplay
) -> None:
    job = as_job(job)
    with StagingFolder.private() as folder, tempfile.TemporaryDirectory() as scratch:
        staged = stage(job, folder, Path(scratch, "job.json"))
        if file_of(job) is None:
            staged.file.path.write_text(staged.file.text, encoding="utf-8")
        ending = run_program([*command, "--json", str(staged.file.path)], take_line, display)
    if ending.exit_status != 0:
        kinds = {_BAD_INPUT: BadInputError, _NOT_STARTED: ClusterError}
        raise kinds.get(ending.exit_status, JobFailedError)(staged.explain(ending.complaint))


def _status(message: dict[str, Any]) -> Status:
    job = json_format.ParseDict(message, coordinator_pb2.Job(), ignore_unknown_fields=True)
    return status_of(job)
