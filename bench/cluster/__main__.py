"""Times the coordinator's calls under TLS and tokens: with many workers and jobs, and while it
plans the largest legal job or its storage hangs."""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.cluster.harness import Cluster, print_latency, timed
from bench.cluster.responsiveness import measure_responsiveness
from bench.compare import with_range
from bench.setups import LINE_JOB, wait_for
from gradmesh.v1 import coordinator_pb2 as api

LARGE_JOB = LINE_JOB + "train: {steps: 1000000000}\nresources: {ranks: 8, device: cuda}"
SMALL_JOB = LINE_JOB + "train: {steps: 1}\nresources: {device: cpu}"


def fill(cluster: Cluster, workers: int, queued: int) -> None:
    cluster.add_simulated_workers(workers)
    wait_for(lambda: len(cluster.list_all("Workers")) == workers, "the workers", pause=1)
    for _ in range(workers + queued):
        cluster.submit(LARGE_JOB)
    await_prepared(cluster, workers + queued)


def await_prepared(cluster: Cluster, job_id: int) -> None:
    wait_for(lambda: cluster.status(job_id).layers, "the jobs to be prepared", pause=0.5)


def measure_calls(cluster: Cluster, seconds: float, last: int) -> int:
    """Times submit and status while jobs end and the queue moves. Returns the newest job's id."""
    random = np.random.default_rng(0)
    submits, statuses, cancelled = [], [], 0
    # The newest job that runs takes a step with each heartbeat of its worker.
    witness = next(job for job in cluster.list_all("Jobs") if job.state == api.Job.RUNNING)
    first_step, start = cluster.status(witness.id).progress.last_step.step, time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        submits.append(timed(cluster.submit, LARGE_JOB))
        for _ in range(3):
            time.sleep(random.exponential(0.01))
            statuses.append(timed(cluster.status, int(random.integers(last)) + 1))
        if elapsed > cancelled:
            cancelled += 1
            cluster.cancel(cancelled)
    beats = cluster.status(witness.id).progress.last_step.step - first_step
    print(f"a worker has reported {beats / elapsed:.2f} times a second")
    print_latency("submit", submits)
    print_latency("status", statuses)
    return last + len(submits)


def seconds_to_first_step(cluster: Cluster) -> float:
    start = time.monotonic()
    job_id = cluster.submit(SMALL_JOB)
    wait_for(lambda: cluster.status(job_id).progress.last_step.step, "a step", pause=0.02)
    seconds = time.monotonic() - start
    wait_for(lambda: cluster.status(job_id).HasField("end_time"), "the job's end", pause=0.1)
    # The slots must be free again, or else a simulated worker would get the next job.
    time.sleep(2)
    return seconds


def measure_start(cluster: Cluster, repeats: int, where: str) -> None:
    times = [seconds_to_first_step(cluster) for _ in range(repeats)]
    print(f"from submit to the first step, {where}: {with_range(times)} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--queued", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=60, help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=5, help="of the small job (%(default)s)")
    parser.add_argument(
        "--responsiveness",
        action="store_true",
        help="instead, time status, list, cancel and /metrics when idle, during the largest "
        "planning and with frozen storage, each for a third of --seconds",
    )
    parser.add_argument(
        "--calls", type=int, default=100, help="of each kind, with --responsiveness (%(default)s)"
    )
    options = parser.parse_args()
    if options.responsiveness:
        with TemporaryDirectory(prefix="gradmesh-bench-") as directory, ExitStack() as held:
            cluster = Cluster(Path(directory), held, can_freeze=True)
            measure_responsiveness(cluster, options.seconds / 3, options.calls)
        return
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory, ExitStack() as held:
        cluster = Cluster(Path(directory), held)
        cluster.add_real_worker()
        measure_start(cluster, options.repeats, "on an idle cluster")
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory, ExitStack() as held:
        cluster = Cluster(Path(directory), held)
        fill(cluster, options.workers, options.queued)
        await_prepared(
            cluster, measure_calls(cluster, options.seconds, options.workers + options.queued)
        )

        jobs = cluster.list_all("Jobs")
        states = [api.Job.State.Name(job.state) for job in jobs]
        print(
            f"{len(cluster.list_all('Workers')):,} workers, {states.count('RUNNING'):,} running, "
            f"{states.count('QUEUED'):,} queued jobs, {sum(job.restarts for job in jobs)} restarts",
            flush=True,
        )
        cluster.add_real_worker()
        measure_start(cluster, options.repeats, "under that load")


if __name__ == "__main__":
    main()
