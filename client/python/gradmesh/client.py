"""Jobs on a running cluster."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from google.protobuf.message import Message

from gradmesh.connection import Connection
from gradmesh.errors import AccessError, BadInputError, JobFailedError
from gradmesh.job import Job, JobLike, as_job
from gradmesh.job_inputs import local_inputs, readable_folders
from gradmesh.logs import history_lines, rank_lines
from gradmesh.paths import local_path
from gradmesh.progress import ProgressDisplay
from gradmesh.remote_files import download_folder, numbered_lines
from gradmesh.settings import find_settings
from gradmesh.staging import StagedJob, stage
from gradmesh.staging.folder import StagingFolder
from gradmesh.status import METRICS_FILE, Result, Status, api_state, status_of
from gradmesh.uploads import upload_files
from gradmesh.v1 import coordinator_pb2 as api


class Client:
    """A connection to a coordinator. Jobs are named by their ids.

    Each method raises ClusterError if the coordinator gives no service, AccessError if it refuses
    the caller, and BadInputError for a job that does not exist. A coordinator that has answered
    before gets a minute to restart.

    Args:
        address: HOST:PORT or unix:PATH. By default $GRADMESH_COORDINATOR, that of the config file,
            or 127.0.0.1:7470.
        ca: The file of the cluster's CA, which turns TLS on. By default $GRADMESH_CA, or that of
            the config file.
        token: By default $GRADMESH_TOKEN, or that of the config file. It needs a CA.
        config: A client.toml. By default $GRADMESH_CONFIG, or the one in ~/.config/gradmesh.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        ca: str | os.PathLike[str] | None = None,
        token: str | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        self._connection = Connection(find_settings(address, ca, token, config))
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
        upload: bool = False,
        request_id: str | None = None,
        progress: bool = True,
    ) -> int:
        """Uploads what the cluster lacks, queues a Job or a job file, and returns its id.

        Errors in its data come from `wait`.

        Args:
            ranks: As for `run`, and so is `mesh`.
            resume: The id of a job that has ended, from whose newest checkpoint this one goes on.
            upload: Uploads even the files at paths that the cluster can read.
            request_id: If the caller has submitted this job with this one, returns its id and
                queues nothing. With another job, it raises BadInputError.
            progress: Whether to show uploads as a bar on standard error.

        Raises:
            LimitError: The caller has too many jobs that have not ended, or too much uploaded.
        """
        if isinstance(resume, bool):
            raise TypeError("resume takes the id of the job to go on from")
        job = _with_layout(as_job(job), ranks, mesh)
        # First, so that a wrong address or token shows before a large model is written.
        cluster = self._connection.call("GetCluster", api.GetClusterRequest(), api.ClusterInfo)
        readable = [] if upload else readable_folders(cluster)
        with StagingFolder.private() as folder:

            def needs_upload(path: Path) -> bool:
                # Staged files are swept long before the job ends.
                return folder.holds(path) or not any(map(path.is_relative_to, readable))

            staged = stage(job, folder, Path.cwd() / "<job>")
            files = local_inputs(staged.sections(), needs_upload)
            uploads = upload_files(self._connection, files, progress)
        file = staged.file
        request = api.SubmitJobRequest(
            file=api.JobText(text=file.text, path=str(file.path), variables=file.variables()),
            resume_job=resume,
            uploads=uploads,
            # It makes the call safe to repeat when only the answer was lost.
            request_id=request_id or uuid.uuid4().hex,
        )
        try:
            job_id = self._job_call("SubmitJob", request).id
        except (AccessError, BadInputError) as error:
            raise type(error)(staged.explain(str(error))) from None
        self._submitted[job_id] = staged
        return job_id

    def status(self, job_id: int) -> Status:
        return self._job_call("GetJob", api.GetJobRequest(id=job_id))

    def jobs(
        self,
        *,
        owner: str | None = None,
        states: str | Iterable[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> list[Status]:
        """Those that match all that is given, newest first, without their specs and plans.

        A label whose value is "" matches any value.
        """
        wanted = [api_state(state) for state in _names(states)]
        request = api.ListJobsRequest(owner=owner, states=wanted, labels=labels)
        pages = self._connection.pages("ListJobs", request, api.ListJobsResponse)
        return [status_of(job) for page in pages for job in page.jobs]

    def workers(self) -> list[api.Worker]:
        """The `Worker` messages of coordinator.proto, by name."""
        request = api.ListWorkersRequest()
        pages = self._connection.pages("ListWorkers", request, api.ListWorkersResponse)
        return [worker for page in pages for worker in page.workers]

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
        # The cause is hidden from those who may not read the job.
        cause = cause or "it failed"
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

        With `follow` they come as they are written, through all later attempts, until the job ends.
        """

        def read(attempt: int, offset: int) -> api.ReadLogResponse:
            request = api.ReadLogRequest(id=job_id, rank=rank, attempt=attempt, offset=offset)
            return self._connection.call("ReadLog", request, api.ReadLogResponse)

        return history_lines(partial(read, 0), follow) if rank is None else rank_lines(read, follow)

    def cancel(self, job_id: int) -> Status:
        """Ends a job. One that has already succeeded or failed gives a BadInputError."""
        return self._job_call("CancelJob", api.CancelJobRequest(id=job_id))

    def pause(self, job_id: int) -> Status:
        """Has a job save a checkpoint and give up its slots. Returns before it has done so."""
        return self._job_call("PauseJob", api.PauseJobRequest(id=job_id))

    def resume(self, job_id: int) -> Status:
        """Queues a paused job again."""
        return self._job_call("ResumeJob", api.ResumeJobRequest(id=job_id))

    def checkpoint(self, job_id: int) -> Status:
        """Has a running job save a checkpoint. Returns before it has done so."""
        return self._job_call("CheckpointJob", api.CheckpointJobRequest(id=job_id))

    def share(self, job_id: int, accounts: str | Iterable[str]) -> Status:
        """Replaces the accounts that may read a job beside its owner. "*" stands for all."""
        request = api.ShareJobRequest(id=job_id, shared_with=_names(accounts))
        return self._job_call("ShareJob", request)

    def delete(self, job_id: int) -> None:
        """Removes a job that has ended, with its folder and the uploads that no other job needs."""
        request = api.DeleteJobRequest(id=job_id)
        self._connection.call("DeleteJob", request, api.DeleteJobResponse, repeatable=False)
        self._submitted.pop(job_id, None)

    def download(self, job_id: int, directory: str | os.PathLike[str]) -> Result:
        """Copies the model and the metrics of a job that has succeeded, all or nothing.

        Raises:
            FileExistsError: `directory` is neither new nor empty.
        """
        target = local_path(directory).resolve()
        status = self.status(job_id)
        if status.state != "succeeded":
            raise BadInputError(f"job {job_id} has no model, because its state is {status.state}")
        names = [METRICS_FILE, *status.details.model_files]
        download_folder({name: partial(self._read_file, job_id, name) for name in names}, target)
        return Result(target, status)

    def _job_call(self, method: str, request: Message) -> Status:
        return status_of(self._connection.call(method, request, api.Job))

    def _is_final(self, job_id: int, follow: bool) -> bool:
        return not follow or self.status(job_id).has_ended

    def _read_file(self, job_id: int, name: str, offset: int) -> bytes:
        request = api.ReadJobFileRequest(id=job_id, name=name, offset=offset)
        return self._connection.call("ReadJobFile", request, api.ReadJobFileResponse).data


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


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
