"""Measures how long a small job with default settings stalls after each kind of failure."""

import json
import os
import re
import signal
import statistics
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.setups import GRADMESH, LINE_JOB, wait_for

REPEATS = 3
FAULTS = {
    "killed rank": ("rank", signal.SIGKILL),
    "killed worker": ("worker", signal.SIGKILL),
    "frozen rank": ("rank", signal.SIGSTOP),
    "frozen worker": ("worker", signal.SIGSTOP),
}
JOB = LINE_JOB + "train: {steps: 1000000000}\nresources: {ranks: 2}"


def seconds_lost(folder: Path, victim: str, signal_number: signal.Signals) -> float:
    """Signals a rank or a worker, and returns the seconds until the restarted job logs a step."""
    address = f"unix:{folder}/socket"
    environment = os.environ | {"GRADMESH_COORDINATOR": address, "TMPDIR": str(folder)}
    job, daemons = folder / "jobs/1", {}

    def start(name: str, program: str, *arguments: str) -> None:
        command = [str(Path(GRADMESH).with_name(program)), *arguments]
        daemons[name] = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)

    def cli(*arguments: str) -> str:
        return subprocess.check_output([GRADMESH, *arguments], env=environment, text=True)

    def is_training(attempt: int) -> bool:
        # Attempt 1 prepares the data, so training starts in attempt 2. There is no checkpoint yet,
        # so each attempt starts with empty metrics.
        metrics = job / "metrics.jsonl"
        return (
            (job / f"attempts/{attempt}").exists()
            and metrics.exists()
            and metrics.stat().st_size > 0
        )

    (folder / "line.csv").write_text("x,y\n1,3\n2,5\n")
    (folder / "job.yaml").write_text(JOB)
    try:
        start(
            "",
            "gradmesh-coordinator",
            f"--storage={folder}",
            f"--listen={address}",
            "--metrics-listen=off",
        )
        wait_for((folder / "socket").exists, "the coordinator")
        for name in "abc":
            start(name, "gradmesh-worker", f"--name={name}", "--slots=1", "--threads-per-slot=1")
        cli("submit", str(folder / "job.yaml"))
        wait_for(lambda: is_training(2), "the job")
        worker = daemons[json.loads(cli("status", "1", "--json"))["workers"][1]]
        rank = re.findall(r"is process (\d+)", (job / "attempts/2/rank-1.log").read_text())[0]

        signalled = time.monotonic()
        os.kill(int(rank) if victim == "rank" else worker.pid, signal_number)
        wait_for(lambda: is_training(3), "the job to come back")
        return time.monotonic() - signalled
    finally:
        for daemon in reversed(daemons.values()):
            daemon.send_signal(signal.SIGCONT)
            daemon.terminate()
            daemon.wait()


def main() -> None:
    for name, (victim, signal_number) in FAULTS.items():
        times = []
        for _ in range(REPEATS):
            with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
                times.append(seconds_lost(Path(directory), victim, signal_number))
        median = statistics.median(times)
        print(f"{name:<14} {median:.1f} s ({min(times):.1f} to {max(times):.1f})", flush=True)


if __name__ == "__main__":
    main()
