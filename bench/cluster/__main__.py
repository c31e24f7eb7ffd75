"""Times submit and status on a coordinator with many workers and jobs, under TLS and tokens."""

import argparse
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import grpc
import numpy as np

from bench.compare import with_range
from bench.setups import DEADLINE_SECONDS, GRADMESH, LINE_JOB, wait_for
from gradmesh.v1 import coordinator_pb2 as api

PROGRAMS = Path(GRADMESH).parent
LARGE_JOB = LINE_JOB + "train: {steps: 1000000000}\nresources: {ranks: 8, device: cuda}"
SMALL_JOB = LINE_JOB + "train: {steps: 1}\nresources: {device: cpu}"


class Cluster:
    """A secure coordinator on loopback, and a client that acts as its administrator."""

    def __init__(self, folder: Path, held: ExitStack) -> None:
        self.folder, self._held = folder, held
        self._secrets, self._storage = folder / "secrets", folder / "storage"
        (folder / "data").mkdir()
        (folder / "data/line.csv").write_text("x,y\n1,3\n2,5\n")
        init = [f"--storage={self._storage}", f"--allow-root={folder}/data", "--host=127.0.0.1"]
        subprocess.check_output([GRADMESH, "init", self._secrets, *init])
        log = self._start(
            PROGRAMS / "gradmesh-coordinator",
            f"--config={self._secrets}/coordinator/coordinator.toml",
            *("--listen=127.0.0.1:0", "--metrics-listen=off"),
        )
        wait_for(lambda: re.search(r"listening on \S+\n", log.read_text()), "the coordinator")
        self._address = re.findall(r"listening on (\S+)", log.read_text())[0]
        credentials = grpc.composite_channel_credentials(
            grpc.ssl_channel_credentials((self._secrets / "admin/ca.pem").read_bytes()),
            grpc.access_token_call_credentials((self._secrets / "admin/token").read_text().strip()),
        )
        options = [("grpc.enable_http_proxy", 0)]
        self._channel = held.enter_context(grpc.secure_channel(self._address, credentials, options))

    def add_simulated_workers(self, count: int) -> None:
        program = PROGRAMS.parent / "tests/simulated_workers"
        options = [f"--storage={self._storage}", f"--count={count}"]
        # They stand for other hosts, and so get only the time that this one can spare.
        self._start(Path("nice"), "-n19", str(program), *self._as_worker(), *options)

    def add_real_worker(self) -> None:
        options = ["--slots=2", "--threads-per-slot=1", "--metrics-listen=off"]
        log = self._start(PROGRAMS / "gradmesh-worker", *self._as_worker(), *options)
        wait_for(lambda: "joined" in log.read_text(), "the real worker")

    def call(self, method: str, request: Any, answer: Any = api.Job) -> Any:
        path = f"/gradmesh.v1.Coordinator/{method}"
        send = self._channel.unary_unary(path, type(request).SerializeToString, answer.FromString)
        return send(request, timeout=DEADLINE_SECONDS)

    def submit(self, text: str) -> int:
        file = api.JobText(text=text, path=f"{self.folder}/data/job.yaml")
        return int(self.call("SubmitJob", api.SubmitJobRequest(file=file)).id)

    def status(self, job_id: int) -> Any:
        return self.call("GetJob", api.GetJobRequest(id=job_id))

    def list_all(self, kind: str) -> list[Any]:
        request, items = getattr(api, f"List{kind}Request")(), []
        while True:
            page = self.call(f"List{kind}", request, getattr(api, f"List{kind}Response"))
            items += getattr(page, kind.lower())
            request.page_token = page.next_page_token
            if not request.page_token:
                return items

    def _as_worker(self) -> list[str]:
        folder = self._secrets / "worker"
        secrets = [f"--ca={folder}/ca.pem", f"--token-file={folder}/token"]
        return [f"--coordinator={self._address}", *secrets]

    def _start(self, program: Path, *arguments: str) -> Path:
        log = self.folder / f"{program.name}.log"
        with log.open("w") as errors:
            process = self._held.enter_context(
                subprocess.Popen([program, *arguments], stderr=errors)
            )
        self._held.callback(process.terminate)
        return log


def timed(call: Callable[..., object], argument: object) -> float:
    start = time.perf_counter()
    call(argument)
    return time.perf_counter() - start


def fill(cluster: Cluster, workers: int, queued: int) -> None:
    cluster.add_simulated_workers(workers)
    wait_for(lambda: len(cluster.list_all("Workers")) == workers, "the workers", pause=1)
    for _ in range(workers + queued):
        cluster.submit(LARGE_JOB)
    await_prepared(cluster, workers + queued)


def await_prepared(cluster: Cluster, job_id: int) -> None:
    wait_for(lambda: cluster.status(job_id).layers, "the jobs to be prepared", pause=0.5)


def measure_calls(cluster: Cluster, seconds: float, last: int) -> int:
    """Running jobs end meanwhile, so that the queue moves. Returns the newest job."""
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
            cluster.call("CancelJob", api.CancelJobRequest(id=cancelled))
    beats = cluster.status(witness.id).progress.last_step.step - first_step
    print(f"a worker has reported {beats / elapsed:.2f} times a second")
    for name, times in [("submit", submits), ("status", statuses)]:
        median, tail, worst = 1000 * np.percentile(times, [50, 99, 100])
        print(
            f"{name}: median {median:.1f} ms, 99th percentile {tail:.1f} ms, "
            f"worst {worst:.1f} ms, of {len(times):,} calls",
            flush=True,
        )
    return last + len(submits)


def seconds_to_first_step(cluster: Cluster) -> float:
    start = time.monotonic()
    job_id = cluster.submit(SMALL_JOB)
    wait_for(lambda: cluster.status(job_id).progress.last_step.step, "a step", pause=0.02)
    seconds = time.monotonic() - start
    wait_for(lambda: cluster.status(job_id).HasField("end_time"), "the job's end", pause=0.1)
    # For the slots to be free again, or else a simulated worker would get the next job.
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
    options = parser.parse_args()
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
