"""Jobs on a running cluster."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from gradmesh.connection import Connection
from gradmesh.errors import BadInputError, JobFailedError
from gradmesh.job import Job, JobLike, as_job
from gradmesh.progress import ProgressDisplay
from gradmesh.remote_files import download_folder, numbered_lines
from gradmesh.staging import StagedJob, stage
from gradmesh.staging.folder import StagingFolder
from gradmesh.status import METRICS_FILE, Result, Status, status_of
from gradmesh.v1 import coordinator_pb2 as api


class Client:
    """A connection to a coordinator. Jobs are named by their ids.

    Each method raises ClusterError if the coordinator gives no service, and BadInputError for a
    job that does not exist. A coordinator that has answered before gets a minute to restart.

    Args:
        address: HOST:PORT or unix:PATH. By default $GRADMESH_COORDINATOR, or 127.0.0.1:7470.
        staging: A folder that the workers can read at the same path. Tables, models and tokenizers
            that are in memory are written there, and stay until you delete them.
    """

    def __init__(
        self, address: str | None = None, *, staging: str | os.PathLike[str] | None = None
    ) -> None:
        address = address or os.environ.get("GRADMESH_COORDINATOR") or "127.0.0.1:7470"
        self._connection = Connection(address)
        self._staging = None if staging is None else Path(staging).absolute()
        self._submitted: dict[int, StagedJob] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs go on."""
        self._connection.close()

    def submit(
        self,
        job: JobLike,
        *,
        ranks: int | None = None,
        mesh: str | Mapping[str, int] | None = None,
        resume: int | None = None,
    ) -> int:
        """Queues a Job or a job file, and returns its id. Errors in its data come from `wait`.

        `ranks` and `mesh` are as for `run`. `resume` is the id of a job that has ended, from whose
        newest checkpoint the new one goes on.
        """
        if isinstance(resume, bool):
            raise TypeError("resume takes the id of the job to go on from")
        job = _with_layout(as_job(job), ranks, mesh)
        with StagingFolder.shared(self._staging) as folder:
            staged = stage(job, folder, Path.cwd() / "<job>")
        file = staged.file
        text = api.JobText(text=file.text, path=str(file.path), variables=file.variables())
        request = api.SubmitJobRequest(file=text, resume_job=resume)
        try:
            job_id = self._connection.call("SubmitJob", request, api.Job, repeatable=False).id
        except BadInputError as error:
            raise BadInputError(staged.explain(str(error))) from None
        self._submitted[job_id] = staged
        return job_id

    def status(self, job_id: int) -> Status:
        return status_of(self._connection.call("GetJob", api.GetJobRequest(id=job_id), api.Job))

    def wait(self, job_id: int, *, timeout: float | None = None, progress: bool = True) -> Status:
        """Returns once the job has succeeded. A timeout or a KeyboardInterrupt leaves it running.

        Raises:
            BadInputError: The job or its data is wrong.
            JobFailedError: The job failed otherwise, or was cancelled.
            TimeoutError: It has not ended after `timeout` seconds.
        """
        with ProgressDisplay(progress) as display:
            status = self.status(job_id)
            display.show(status)
            for job in () if status.has_ended else self._connection.watch(job_id, timeout):
                status = status_of(job)
                display.show(status)
        if status.state == "succeeded":
            return status
        if not status.has_ended:
            raise TimeoutError(f"job {job_id} is still {status.state} after {timeout} seconds")
        if status.state == "cancelled":
            raise JobFailedError(f"job {job_id} was cancelled")
        failure = status.details.failure
        cause = f"{failure.field}: {failure.message}" if failure.field else failure.message
        if staged := self._submitted.get(job_id):
            cause = staged.explain(cause)
        raise (BadInputError if failure.bad_input else JobFailedError)(f"job {job_id}: {cause}")

    def metrics(self, job_id: int, *, follow: bool = True) -> Iterator[dict[str, Any]]:
        """Yields the lines of metrics.jsonl; with `follow`, as they come, until the job ends.

        Each comes once, even if the job goes back to a checkpoint and repeats steps.
        """
        read_at = partial(self._read_file, job_id, METRICS_FILE)
        count = 0
        for number, line in numbered_lines(read_at, partial(self._is_final, job_id, follow)):
            if number == count and line.endswith(b"\n"):
                count += 1
                yield json.loads(line)

    def logs(self, job_id: int, *, rank: int | None = None, follow: bool = True) -> Iterator[str]:
        """Yields the lines of the job's history, or of one rank's output in the latest attempt.

        With `follow` they come as they are written, until the job ends.
        """

        def read_at(offset: int) -> bytes:
            request = api.ReadLogRequest(id=job_id, rank=rank, offset=offset)
            return self._connection.call("ReadLog", request, api.ReadLogResponse).text

        for _, line in numbered_lines(read_at, partial(self._is_final, job_id, follow)):
            yield line.decode(errors="replace").removesuffix("\n")

    def cancel(self, job_id: int) -> Status:
        """Ends a job. One that has already succeeded or failed gives a BadInputError."""
        request = api.CancelJobRequest(id=job_id)
        return status_of(self._connection.call("CancelJob", request, api.Job))

    def download(self, job_id: int, directory: str | os.PathLike[str]) -> Result:
        """Copies the model and the metrics of a job that has succeeded, all or nothing.

        Raises:
            FileExistsError: `directory` is neither new nor empty.
        """
        status = self.status(job_id)
        if status.state != "succeeded":
            raise BadInputError(f"job {job_id} has no model, because its state is {status.state}")
        names = [METRICS_FILE, *status.details.model_files]
        target = Path(directory).resolve()
        download_folder({name: partial(self._read_file, job_id, name) for name in names}, target)
        return Result(target, status)

    def _is_final(self, job_id: int, follow: bool) -> bool:
        return not follow or self.status(job_id).has_ended

    def _read_file(self, job_id: int, name: str, offset: int) -> bytes:
        request = api.ReadJobFileRequest(id=job_id, name=name, offset=offset)
        return self._connection.call("ReadJobFile", request, api.ReadJobFileResponse).data


def _with_layout(job: Job, ranks: int | None, mesh: str | Mapping[str, int] | None) -> Job:
    if mesh is not None:
        if isinstance(mesh, str):
            axes = dict(axis.partition("=")[::2] for axis in mesh.replace(" ", "").split(","))
        else:
            axes = {axis: str(size) for axis, size in mesh.items()}
        job = job.replace(layout={"mesh": axes})
        # An axis of -1 takes what is left of the job's own ranks, so those must stay.
        if "-1" not in axes.values():
            job = job.replace(resources={"ranks": None})
    return job if ranks is None else job.replace(resources={"ranks": ranks})
