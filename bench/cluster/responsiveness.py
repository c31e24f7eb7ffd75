"""Times the calls that must answer whatever the planner and the storage are doing."""

import json
import time
from collections import defaultdict
from collections.abc import Callable

import grpc

from bench.cluster.harness import Cluster, print_latency, timed
from bench.setups import LINE_JOB, BenchmarkError, wait_for
from gradmesh.v1 import coordinator_pb2 as api

MOST_LAYERS, MOST_RANKS = 2000, 4096
RUNNING_JOB = LINE_JOB + "train: {steps: 1000000000}\nresources: {device: cuda}"
# This job is larger than the cluster, so it waits in the queue until it is cancelled.
WAITING_JOB = LINE_JOB + "train: {steps: 1}\nresources: {ranks: 64, device: cuda}"


def largest_job() -> str:
    """Returns a job with as many layers and ranks as are allowed, which fits in no layout."""
    layers: list[dict[str, object]] = [{"dense": {"units": 64}} for _ in range(MOST_LAYERS)]
    layers[0]["inputs"], layers[-1]["dense"] = "x", {"units": 1}
    lines = [line for line in LINE_JOB.splitlines() if not line.startswith("model:")]
    resources = {"ranks": MOST_RANKS, "device_memory": 1000}
    return "\n".join(
        [*lines, f"model: {json.dumps({'layers': layers})}", f"resources: {json.dumps(resources)}"]
    )


class BusyPlanner:
    """Keeps two of the largest jobs in the planner, so that one is there while the other is
    replaced."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._text = cluster, largest_job()
        self._jobs = [cluster.submit(self._text) for _ in range(2)]
        self.finished = 0

    def top_up(self) -> None:
        for place, job_id in enumerate(self._jobs):
            job = self._cluster.status(job_id)
            if not job.HasField("end_time"):
                continue
            if "does not fit" not in job.reason:
                raise BenchmarkError(f"the largest job was not planned: {job.reason}")
            self._jobs[place] = self._cluster.submit(self._text)
            self.finished += 1

    def stop(self) -> None:
        for job_id in self._jobs:
            if not self._cluster.status(job_id).HasField("end_time"):
                self._cluster.cancel(job_id)


def submit_waiting_jobs(cluster: Cluster, count: int) -> list[int]:
    jobs = [cluster.submit(WAITING_JOB) for _ in range(count)]
    wait_for(lambda: cluster.status(jobs[-1]).layers, "the jobs to be prepared", pause=0.1)
    return jobs


def cancel_unstored(cluster: Cluster, job_id: int) -> None:
    """Cancels a job while the database hangs. The call must say that it is not stored."""
    try:
        cluster.cancel(job_id)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.ABORTED:
            return
        raise
    raise BenchmarkError("a cancel has succeeded although the database hangs")


def measure(
    cluster: Cluster,
    when: str,
    jobs: list[int],
    seconds: float,
    between: Callable[[], None] = lambda: None,
    cancel: Callable[[Cluster, int], object] = Cluster.cancel,
) -> None:
    """Makes each call once for each of the jobs, which it cancels, spread over `seconds`."""
    times, start = defaultdict(list), time.monotonic()
    for done, job_id in enumerate(jobs):
        time.sleep(max(0, start + seconds * done / len(jobs) - time.monotonic()))
        between()
        times["status"].append(timed(cluster.status, job_id))
        times["list"].append(timed(cluster.list_all, "Jobs"))
        times["/metrics"].append(timed(cluster.scrape))
        times["cancel"].append(timed(cancel, cluster, job_id))
    for name, each in times.items():
        print_latency(f"{when}, {name}", each)


def measure_responsiveness(cluster: Cluster, seconds: float, calls: int) -> None:
    """Measures each of three situations for at least `seconds`, while one job trains."""
    cluster.add_simulated_workers(4)
    running = cluster.submit(RUNNING_JOB)
    wait_for(lambda: cluster.status(running).state == api.Job.RUNNING, "a running job")
    # All jobs are submitted first, so that the list is as long in each situation.
    idle, planning, frozen = (submit_waiting_jobs(cluster, calls) for _ in range(3))

    measure(cluster, "idle", idle, seconds)
    with cluster.frozen_storage():
        measure(cluster, "with frozen storage", frozen, seconds, cancel=cancel_unstored)
    planner = BusyPlanner(cluster)
    measure(cluster, "during the largest planning", planning, seconds, planner.top_up)
    planner.stop()
    print(f"the planner has finished {planner.finished} of the largest jobs meanwhile", flush=True)
