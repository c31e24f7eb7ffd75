"""`Client`, which submits and manages jobs on a cluster through the coordinator's gRPC API.

`local` is the counterpart for training on this host.
"""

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
    """A connection to a gradmesh cluster, through which you submit and manage jobs.

    The client talks to the cluster's coordinator, the daemon that queues jobs and schedules them on
    workers. `submit` returns a job's id, which the other methods take:

        with gradmesh.Client() as client:
            job_id = client.submit(job, ranks=8)
            client.wait(job_id)
            result = client.download(job_id, "trained")

    Any method raises ClusterError if the coordinator is unavailable, AccessError if your account
    may not make the call, and BadInputError if the job does not exist. Once the coordinator has
    answered a call, later calls are retried for a minute, so that they survive its restart.

    Args:
        address: The coordinator, as HOST:PORT or unix:PATH. Defaults to $GRADMESH_COORDINATOR, then
            to the config file's address, then to 127.0.0.1:7470.
        ca: The path of the cluster's CA certificate (ca.pem), which turns TLS on. Defaults to
            $GRADMESH_CA, then to the config file's.
        token: Your account's access token. Defaults to $GRADMESH_TOKEN, then to the config file's.
            A token is sent only over TLS, so it requires `ca`.
        config: The path of a client.toml, as written by `gradmesh token`. Defaults to
            $GRADMESH_CONFIG, then to ~/.config/gradmesh/client.toml if that exists.

    Raises:
        BadInputError: A setting is invalid, or a file that it names cannot be read.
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
        """Closes the connection. Submitted jobs keep running."""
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
        """Uploads the files that the cluster cannot read itself, and queues the job.

        The cluster reads the data later, so errors in data files are raised by `wait`.

        Args:
            job: A `Job`, or the path of a YAML or JSON job file.
            ranks: The number of training processes (the world size). Overrides the job's.
            mesh: The device mesh, such as {"data": 2, "model": 2}. See `gradmesh.run`.
            resume: The id of a job that has ended. The new job continues from its newest
                checkpoint.
            upload: Whether to upload even the files at paths that the cluster can read.
            request_id: Makes the call idempotent. Submitting the same job with the same request id
                again returns the first id and queues nothing.
            progress: Whether to show a bar for uploads on standard error.

        Returns:
            The job's id.

        Raises:
            BadInputError: The job is invalid, or `request_id` was used for a different job.
            LimitError: Your account has too many unfinished jobs, or has reached its upload limit.
        """
        if isinstance(resume, bool):
            raise TypeError("resume takes the id of the job to continue from, not True or False")
        job = _with_layout(as_job(job), ranks, mesh)
        # This call comes first, so that a wrong address or token is reported before a large model
        # is written to disk.
        cluster = self._connection.call("GetCluster", api.GetClusterRequest(), api.ClusterInfo)
        readable = [] if upload else readable_folders(cluster)
        with StagingFolder.private() as folder:

            def needs_upload(path: Path) -> bool:
                # Staged files are always uploaded, since they are deleted when this call returns.
                return folder.holds(path) or not any(map(path.is_relative_to, readable))

            staged = stage(job, folder, Path.cwd() / "<job>")
            files = local_inputs(staged.sections(), needs_upload, resumes=resume is not None)
            uploads = upload_files(self._connection, files, progress)
        file = staged.file
        request = api.SubmitJobRequest(
            file=api.JobText(text=file.text, path=str(file.path), variables=file.variables()),
            resume_job=resume,
            uploads=uploads,
            # A request id makes the call safe to retry when only its response was lost.
            request_id=request_id or uuid.uuid4().hex,
        )
        try:
            job_id = self._job_call("SubmitJob", request).id
        except (AccessError, BadInputError) as error:
            raise type(error)(staged.explain(str(error))) from None
        self._submitted[job_id] = staged
        return job_id

    def status(self, job_id: int) -> Status:
        """Returns the job's current state, step, loss and latest evaluation."""
        return self._job_call("GetJob", api.GetJobRequest(id=job_id))

    def jobs(
        self,
        *,
        owner: str | None = None,
        states: str | Iterable[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> list[Status]:
        """Lists the jobs that match all the given filters, newest first.

        Args:
            owner: The account that submitted the job.
            states: One or more values of `Status.state`, such as "running".
            labels: Labels that the job must have. A value of "" matches any value.

        Returns:
            A `Status` for each job, whose `details` omit the job's spec and plan.
        """
        wanted = [api_state(state) for state in _names(states)]
        request = api.ListJobsRequest(owner=owner, states=wanted, labels=labels)
        pages = self._connection.pages("ListJobs", request, api.ListJobsResponse)
        return [status_of(job) for page in pages for job in page.jobs]

    def workers(self) -> list[api.Worker]:
        """Lists the cluster's workers by name, as `Worker` messages of coordinator.proto."""
        request = api.ListWorkersRequest()
        pages = self._connection.pages("ListWorkers", request, api.ListWorkersResponse)
        return [worker for page in pages for worker in page.workers]

    def wait(self, job_id: int, *, timeout: float | None = None, progress: bool = True) -> Status:
        """Blocks until the job has succeeded, and returns its final status.

        A timeout or a KeyboardInterrupt ends only the wait; the job keeps running.

        Args:
            job_id: The id that `submit` returned.
            timeout: The most seconds to wait. By default there is no limit.
            progress: Whether to show a bar, warnings and evaluations on standard error.

        Raises:
            BadInputError: The job failed because it or its data is invalid.
            JobFailedError: The job failed for another reason, or was cancelled.
            TimeoutError: The job has not ended after `timeout` seconds.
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
        # The coordinator omits the cause if the caller may not read the job.
        cause = cause or "it failed, and your account may not read the job to see why"
        if staged := self._submitted.get(job_id):
            cause = staged.explain(cause)
        raise (BadInputError if failure.bad_input else JobFailedError)(f"job {job_id}: {cause}")

    def metrics(self, job_id: int, *, follow: bool = True) -> Iterator[dict[str, Any]]:
        """Yields the records of the job's metrics.jsonl: a dict for each step and evaluation.

        With `follow`, waits for new records until the job ends. Each record is yielded once, even
        if the job restarts from a checkpoint and repeats steps.
        """
        read_at = partial(self._read_file, job_id, METRICS_FILE)
        count = 0
        for number, line in numbered_lines(read_at, partial(self._is_final, job_id, follow)):
            if number == count and line.endswith(b"\n"):
                count += 1
                yield json.loads(line)

    def logs(self, job_id: int, *, rank: int | None = None, follow: bool = True) -> Iterator[str]:
        """Yields the lines of the job's history, or of one rank's output.

        Args:
            job_id: The id that `submit` returned.
            rank: The rank whose output to read, from the job's latest start or restart on. By
                default the lines are the history: the coordinator's log of the job.
            follow: Whether to wait for new lines, across restarts, until the job ends.
        """

        def read(attempt: int, offset: int) -> api.ReadLogResponse:
            request = api.ReadLogRequest(id=job_id, rank=rank, attempt=attempt, offset=offset)
            return self._connection.call("ReadLog", request, api.ReadLogResponse)

        return history_lines(partial(read, 0), follow) if rank is None else rank_lines(read, follow)

    def cancel(self, job_id: int) -> Status:
        """Cancels a job. Raises BadInputError if the job has already succeeded or failed."""
        return self._job_call("CancelJob", api.CancelJobRequest(id=job_id))

    def pause(self, job_id: int) -> Status:
        """Asks a job to save a checkpoint and release its CPUs or GPUs, without waiting for it."""
        return self._job_call("PauseJob", api.PauseJobRequest(id=job_id))

    def resume(self, job_id: int) -> Status:
        """Queues a paused job again. The job continues from its newest checkpoint."""
        return self._job_call("ResumeJob", api.ResumeJobRequest(id=job_id))

    def checkpoint(self, job_id: int) -> Status:
        """Asks a running job to save a checkpoint, without waiting for it."""
        return self._job_call("CheckpointJob", api.CheckpointJobRequest(id=job_id))

    def share(self, job_id: int, accounts: str | Iterable[str]) -> Status:
        """Sets the accounts that may read a job, besides its owner. "*" means every account."""
        request = api.ShareJobRequest(id=job_id, shared_with=_names(accounts))
        return self._job_call("ShareJob", request)

    def delete(self, job_id: int) -> None:
        """Deletes a job that has ended, with its folder and the uploads that no other job needs."""
        request = api.DeleteJobRequest(id=job_id)
        self._connection.call("DeleteJob", request, api.DeleteJobResponse, idempotent=False)
        self._submitted.pop(job_id, None)

    def download(self, job_id: int, directory: str | os.PathLike[str]) -> Result:
        """Downloads the trained model and the metrics of a job that has succeeded.

        The files appear in `directory` all at once, or not at all.

        Returns:
            A `Result` for that folder, like the one that `gradmesh.run` returns.

        Raises:
            BadInputError: The job has not succeeded.
            FileExistsError: `directory` exists and is not an empty folder.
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
    """Returns the job with the `ranks` and `mesh` arguments in place of its own."""
    if mesh is not None:
        if isinstance(mesh, str):
            axes = dict(axis.partition("=")[::2] for axis in mesh.replace(" ", "").split(","))
        else:
            axes = {axis: str(size) for axis, size in mesh.items()}
        job = job.replace(layout={"mesh": axes})
        # An axis of size -1 is inferred from the job's number of ranks, so that number is kept.
        if "-1" not in axes.values():
            job = job.replace(resources={"ranks": None})
    return job if ranks is None else job.replace(resources={"ranks": ranks})
