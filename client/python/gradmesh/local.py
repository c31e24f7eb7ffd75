"""`run` and `check`, which train or plan a job on this host.

Both stage the job, start the `gradmesh` program on it, and read that program's JSON output.
`client` is the counterpart for a cluster.
"""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from gradmesh.errors import BadInputError, ClusterError, JobFailedError
from gradmesh.executable import find_program, run_program
from gradmesh.job import JobLike, as_job, file_of
from gradmesh.paths import any_path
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
    """Trains a job on this host, and blocks until the trained model is saved.

    This is `gradmesh run` from Python. gradmesh starts the training processes itself, so call this
    once from a plain script or a notebook, without torchrun.

    Args:
        job: A `Job`, or the path of a YAML or JSON job file.
        ranks: The number of training processes (the world size). Overrides the job's
            `resources.ranks`. The global batch size does not depend on it.
        mesh: The device mesh, as {"data": 2, "model": 2} or "data=2,model=2". The sizes multiply to
            the number of ranks. Batches are divided among all ranks, and the job's `layout` shards
            parameters over the axes. Overrides the job's mesh and ranks.
        out: The folder or s3:// URL for the model, its checkpoints and its metrics. Defaults to
            runs/NAME, then runs/NAME-2 and so on, where NAME is the job's name. An earlier run is
            never overwritten.
        resume: Whether to continue from the newest checkpoint in that folder.
        progress: Whether to show a bar, warnings and evaluations on standard error.
        program: The path of the `gradmesh` executable. Defaults to $GRADMESH, then to the one that
            the wheel installed, then to the one on the PATH.

    Returns:
        A `Result` with the path of the trained weights, the metrics and the last evaluation. A
            module that the job was exported from is not updated; load the weights into it.

    Raises:
        BadInputError: The job or its data is invalid, or `out` cannot be used.
        JobFailedError: Training failed, for example because the loss was not finite.
        ClusterError: The `gradmesh` executable cannot be found or started.
        KeyboardInterrupt: You interrupted the run. The job saves a checkpoint first, from which
            `resume=True` continues. A second interrupt does not wait for that.
    """
    options = _layout_options(ranks, mesh) + ["--resume"] * resume
    if out is not None:
        options.append(f"--out={any_path(out)}")
    latest: dict[str, Any] = {}
    with ProgressDisplay(progress) as display:

        def show(staged: StagedJob, line: bytes) -> None:
            nonlocal latest
            # A program that is killed may leave half a line.
            if line.endswith(b"\n"):
                latest = json.loads(line)
                # The spec and the plan are skipped, since they are too slow to convert ten times a
                # second.
                shown = {key: latest[key] for key in _SHOWN_FIELDS if key in latest}
                display.show(_status(shown, staged))

        staged = _execute(program, ["run", *options], job, show, display)
    status = _status(latest, staged)
    return Result(any_path(status.details.directory), status)


def check(
    job: JobLike,
    *,
    ranks: int | None = None,
    mesh: str | Mapping[str, int] | None = None,
    program: str | os.PathLike[str] | None = None,
) -> Status:
    """Validates a job, reads its data and plans its layout, without training.

    This is `gradmesh check` from Python. No weights are allocated, so you can plan for more ranks
    than this host could run. The arguments are those of `run`.

    Returns:
        A `Status`. In its `details`, `layers` has the output shapes, `plan` says how each parameter
            is sharded, and `estimate` has the memory of each rank.

    Raises:
        BadInputError: The job or its data is invalid.
        JobFailedError: Reading the data or planning failed for another reason.
        ClusterError: The `gradmesh` executable cannot be found or started.
    """
    lines: list[bytes] = []
    arguments = ["check", *_layout_options(ranks, mesh)]
    staged = _execute(
        program, arguments, job, lambda _, line: lines.append(line), ProgressDisplay(enabled=False)
    )
    return _status(json.loads(b"".join(lines)), staged)


def _layout_options(ranks: int | None, mesh: str | Mapping[str, int] | None) -> list[str]:
    if isinstance(mesh, Mapping):
        mesh = ",".join(f"{axis}={size}" for axis, size in mesh.items())
    options = {"ranks": ranks, "mesh": mesh}
    return [f"--{name}={value}" for name, value in options.items() if value is not None]


def _execute(
    program: str | os.PathLike[str] | None,
    arguments: list[str],
    job: JobLike,
    take_line: Callable[[StagedJob, bytes], None],
    display: ProgressDisplay,
) -> StagedJob:
    """Stages the job and runs a subcommand on it. Each line of output goes to `take_line`."""
    command = [*find_program(program), *arguments]
    job = as_job(job)
    with StagingFolder.private() as folder, tempfile.TemporaryDirectory() as scratch:
        generated = Path(scratch, "job.json")
        staged = stage(job, folder, generated, program)
        if file_of(job) is None:
            generated.write_text(staged.file.text, encoding="utf-8")
        finished = run_program(
            [*command, "--json", str(staged.file.path)], partial(take_line, staged), display
        )
    if finished.exit_status != 0:
        kinds = {_BAD_INPUT: BadInputError, _NOT_STARTED: ClusterError}
        raise kinds.get(finished.exit_status, JobFailedError)(
            staged.explain(finished.error_message)
        )
    return staged


def _status(message: dict[str, Any], staged: StagedJob) -> Status:
    job = json_format.ParseDict(message, coordinator_pb2.Job(), ignore_unknown_fields=True)
    job.warnings[:] = [staged.explain(warning) for warning in job.warnings]
    return status_of(job)
