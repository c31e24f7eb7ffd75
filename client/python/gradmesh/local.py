"""Jobs on a private cluster on this host."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from gradmesh.errors import BadInputError, ClusterError, JobFailedError
from gradmesh.job import JobLike, as_job, file_of
from gradmesh.paths import local_path
from gradmesh.program import find_program, run_program
from gradmesh.progress import ProgressDisplay
from gradmesh.staging import StagedJob, stage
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
        options.append(f"--out={local_path(out)}")
    news: dict[str, Any] = {}
    with ProgressDisplay(progress) as display:

        def show(staged: StagedJob, line: bytes) -> None:
            nonlocal news
            # A program that is killed may leave half a line.
            if line.endswith(b"\n"):
                news = json.loads(line)
                # The spec and the plan are large, and slow to convert ten times a second.
                shown = {key: news[key] for key in _SHOWN_FIELDS if key in news}
                display.show(_status(shown, staged))

        staged = _execute(program, ["run", *options], job, show, display)
    status = _status(news, staged)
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
    words = ["check", *_layout_options(ranks, mesh)]
    staged = _execute(
        program, words, job, lambda _, line: lines.append(line), ProgressDisplay(enabled=False)
    )
    return _status(json.loads(b"".join(lines)), staged)


def _layout_options(ranks: int | None, mesh: str | Mapping[str, int] | None) -> list[str]:
    if isinstance(mesh, Mapping):
        mesh = ",".join(f"{axis}={size}" for axis, size in mesh.items())
    options = {"ranks": ranks, "mesh": mesh}
    return [f"--{name}={value}" for name, value in options.items() if value is not None]


def _execute(
    program: str | os.PathLike[str] | None,
    words: list[str],
    job: JobLike,
    take_line: Callable[[StagedJob, bytes], None],
    display: ProgressDisplay,
) -> StagedJob:
    command = [*find_program(program), *words]
    job = as_job(job)
    with StagingFolder.private() as folder, tempfile.TemporaryDirectory() as scratch:
        staged = stage(job, folder, Path(scratch, "job.json"), program)
        if file_of(job) is None:
            staged.file.path.write_text(staged.file.text, encoding="utf-8")
        ending = run_program(
            [*command, "--json", str(staged.file.path)], partial(take_line, staged), display
        )
    if ending.exit_status != 0:
        kinds = {_BAD_INPUT: BadInputError, _NOT_STARTED: ClusterError}
        raise kinds.get(ending.exit_status, JobFailedError)(staged.explain(ending.complaint))
    return staged


def _status(message: dict[str, Any], staged: StagedJob) -> Status:
    job = json_format.ParseDict(message, coordinator_pb2.Job(), ignore_unknown_fields=True)
    job.warnings[:] = [staged.explain(warning) for warning in job.warnings]
    return status_of(job)
