"""Measures how long a small job with default settings stalls after each kind of failure, and
counts the failures that are reported on a heavily loaded host although nothing has failed."""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.setups import CORES, GRADMESH, LINE_JOB, wait_for

# Each fault is a signal to rank 1, to its worker, or to both.
FAULTS = {
    "killed rank": (["rank"], signal.SIGKILL),
    "killed worker": (["worker"], signal.SIGKILL),
    "frozen rank": (["rank"], signal.SIGSTOP),
    "frozen worker": (["worker"], signal.SIGSTOP),
    "frozen host": (["worker", "rank"], signal.SIGSTOP),
}
JOB = LINE_JOB + "train: {steps: 1000000000}\nresources: {ranks: 2}"
# One process of the load keeps a core busy, and keeps faulting in fresh pages.
HOG = "while True: b'x' * (40 << 20)"


class Cluster:
    """A coordinator and three workers of one slot each, with default settings."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.job = folder, folder / "jobs/1"
        self.address = f"unix:{folder}/socket"
        self.environment = os.environ | {
            "GRADMESH_COORDINATOR": self.address,
            "TMPDIR": str(folder),
        }
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, program: str, *arguments: str) -> None:
        command = [str(Path(GRADMESH).with_name(program)), *arguments]
        with (self.folder / f"{name}.log").open("w") as log:
            self.daemons[name] = subprocess.Popen(command, env=self.environment, stderr=log)

    def cli(self, *arguments: str) -> str:
        return subprocess.check_output([GRADMESH, *arguments], env=self.environment, text=True)

    def submit(self, settings: list[str]) -> None:
        (self.folder / "line.csv").write_text("x,y\n1,3\n2,5\n")
        (self.folder / "job.yaml").write_text(JOB)
        self.cli("submit", str(self.folder / "job.yaml"), *(f"--set={each}" for each in settings))

    def status(self) -> Any:
        return json.loads(self.cli("status", "1", "--json"))

    def is_training(self, attempt: int) -> bool:
        # Attempt 1 prepares the data, so training starts in attempt 2. There is no checkpoint yet,
        # so each attempt starts with empty metrics.
        metrics = self.job / "metrics.jsonl"
        return (
            (self.job / f"attempts/{attempt}").exists()
            and metrics.exists()
            and metrics.stat().st_size > 0
        )


@contextmanager
def running_cluster() -> Iterator[Cluster]:
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
        cluster = Cluster(Path(directory))
        try:
            options = [f"--storage={directory}", f"--listen={cluster.address}"]
            cluster.start("coordinator", "gradmesh-coordinator", *options, "--metrics-listen=off")
            wait_for((cluster.folder / "socket").exists, "the coordinator")
            for name in "abc":
                options = [f"--name={name}", "--slots=1", "--threads-per-slot=1"]
                cluster.start(name, "gradmesh-worker", *options)
            yield cluster
        finally:
            for daemon in reversed(cluster.daemons.values()):
                daemon.send_signal(signal.SIGCONT)
                daemon.terminate()
                daemon.wait()


def seconds_lost(victims: list[str], signal_number: signal.Signals, settings: list[str]) -> float:
    """Signals the victims, and returns the seconds until the restarted job logs a step."""
    with running_cluster() as cluster:
        cluster.submit(settings)
        wait_for(lambda: cluster.is_training(2), "the job")
        log = (cluster.job / "attempts/2/rank-1.log").read_text()
        pids = {
            "worker": cluster.daemons[cluster.status()["workers"][1]].pid,
            "rank": int(re.findall(r"is process (\d+)", log)[0]),
        }
        signalled = time.monotonic()
        for victim in victims:
            os.kill(pids[victim], signal_number)
        wait_for(lambda: cluster.is_training(3), "the job to come back")
        return time.monotonic() - signalled


def count_false_alarms(seconds: float, hogs_per_core: int, settings: list[str]) -> str:
    """Starts and runs the job under load, and describes what the coordinator took for failures."""
    with running_cluster() as cluster:
        with ExitStack() as stack:
            end = time.monotonic() + seconds
            for _ in range(hogs_per_core * CORES):
                hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", HOG]))
                stack.callback(hog.kill)
            cluster.submit(settings)
            time.sleep(max(0, end - time.monotonic()))
            load = os.getloadavg()[0]
        status = cluster.status()
        lost = (cluster.folder / "coordinator.log").read_text().count(" is lost: ")
    steps = status.get("progress", {}).get("last_step", {}).get("step", 0)
    return (
        f"{status.get('restarts', 0)} restarts and {lost} reports of a lost worker in "
        f"{seconds:.0f} s and {steps} steps, at a load average of {load:.0f} on {CORES} cores"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="how often to time each fault")
    parser.add_argument("--load-seconds", type=float, default=300, help="0 leaves out the load")
    parser.add_argument("--hogs-per-core", type=int, default=16, help="the processes of the load")
    parser.add_argument("--set", action="append", default=[], help="changes a key of the job")
    options = parser.parse_args()
    for name, fault in FAULTS.items():
        if times := [seconds_lost(*fault, options.set) for _ in range(options.repeats)]:
            median = statistics.median(times)
            print(f"{name:<14} {median:.1f} s ({min(times):.1f} to {max(times):.1f})", flush=True)
    if options.load_seconds > 0:
        found = count_false_alarms(options.load_seconds, options.hogs_per_core, options.set)
        print(f"{'false alarms':<14} {found}")


if __name__ == "__main__":
    main()
