"""Runs jobs on the device under test, and fails any that has trained elsewhere."""

import ctypes
import math
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import Process, Runner
from outputs import Result


def count_gpus():
    """Asks the driver in two ways and never gradmesh, whose own search is under test."""
    listed, usable = 0, ctypes.c_int(0)
    if shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        listed = len(re.findall(r"^GPU \d+", listing, re.MULTILINE))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        listed = min(listed, len(re.findall(r"(?:^|,) *(?:\d|GPU-|MIG-)", visible)))
    if not listed:
        with suppress(OSError):
            driver = ctypes.CDLL("libcuda.so.1")
            if driver.cuInit(0) == 0:
                driver.cuDeviceGetCount(ctypes.byref(usable))
    return listed or usable.value


# With this variable, the stages' jobs take the GPU path on so many doubles of a checkout's build.
DOUBLES = int(os.environ.get("GRADMESH_KIT_DOUBLES", "0"))
REAL_GPUS = 0 if DOUBLES else count_gpus()
GPUS = DOUBLES or REAL_GPUS
DESCRIPTION = f"{GPUS} GPU{' double' * bool(DOUBLES)}{'s' * (GPUS > 1)}" if GPUS else "the CPU"
SKIPPED_STATUS = 77
# A retry would only repeat a failure, and jobs that run side by side share the cores.
DEFAULTS = {"recovery.max_retries": 0, "resources.threads": 1}


def assert_trained_on(status, is_gpu):
    device, ranks = status["plan"].get("device", "CPU"), status["ranks"]
    want = "CUDA" if is_gpu else "CPU"
    assert device == want, f"the job ran on {device}, not on {want}: {status.get('warnings')}"
    for rank in ranks if is_gpu else ():
        assert rank.get("gpu"), f"a rank names no GPU: {rank}"
        assert int(rank.get("peak_device_memory_bytes", 0)), f"a rank left its GPU empty: {rank}"
    assert not status.get("restarts"), f"the job was restarted: {status.get('warnings')}"


@dataclass
class Running:
    process: Process
    directory: Path
    is_gpu: bool

    def ended(self):
        """Returns the Result, however the job has ended."""
        return Result(self.directory, self.process.wait(), self.process.stdout, self.process.stderr)

    def result(self):
        """Returns the Result of a job that must succeed."""
        result = self.ended()
        where = DESCRIPTION if self.is_gpu else "the CPU"
        assert result.returncode == 0, (
            f"{self.directory.name} on {where} ended with status {result.returncode}:\n"
            + result.stderr[-1500:]
        )
        assert_trained_on(result.status, self.is_gpu)
        return result


class Device:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self._started = []
        if DOUBLES:
            sandbox.use_gpu_doubles(DOUBLES)
        elif GPUS:
            del sandbox.environment["CUDA_VISIBLE_DEVICES"]
            sandbox.environment |= {
                name: value for name, value in os.environ.items() if name == "CUDA_VISIBLE_DEVICES"
            }

    def start(self, job, settings=(), *, data=1, model=1, out=None, on_cpu=False):
        """Starts `gradmesh run`. `settings` maps paths in the job to values; None leaves one."""
        is_gpu = bool(GPUS) and not on_cpu
        settings = DEFAULTS | {"resources.device": "cuda" if is_gpu else "cpu"} | dict(settings)
        sets = [f"--set={path}={value}" for path, value in settings.items() if value is not None]
        out = out or self.sandbox.new_path("out")
        # A new run that fails before its first step removes its logs, but a resumed one keeps them.
        (out / "attempts").mkdir(parents=True, exist_ok=True)
        process = Runner(self.sandbox).start(
            *(job, f"--out={out}", "--resume", f"--mesh=data={data},model={model}", *sets),
            env=self._sharing(data * model) if is_gpu else {"CUDA_VISIBLE_DEVICES": ""},
        )
        self._started.append(process)
        return Running(process, out, is_gpu)

    def twice(self, job, settings=(), **mesh):
        """Returns the Results of two runs, which go side by side because a GPU is slow to start."""
        runs = [self.start(job, settings, **mesh) for _ in range(2)]
        return [running.result() for running in runs]

    def cli(self, *arguments, ranks=1):
        """Returns the finished Process of another command, which must succeed."""
        process = self.sandbox.start("gradmesh", *arguments, env=self._sharing(ranks))
        assert process.wait() == 0, (
            f"gradmesh {arguments[0]} ended with status {process.returncode}:\n"
            f"{process.stdout[-1500:]}{process.stderr[-1500:]}"
        )
        return process

    def run_gpu_program(self, program, *arguments, env=None):
        """Returns the output of a program that needs a GPU, or skips the test if there is none."""
        if DOUBLES:
            pytest.skip("for lack of a GPU: the doubles serve only jobs")
        process = self.sandbox.start(program, *arguments, env=env)
        status, output = process.wait(), process.stdout + process.stderr
        if output.startswith("skipped, for lack of a GPU") and status in {0, SKIPPED_STATUS}:
            assert not REAL_GPUS, f"{program} cannot use the host's GPU: {output}"
            pytest.skip(output.splitlines()[0].removeprefix("skipped, "))
        telling = [line for line in output.splitlines() if "NCCL INFO" not in line]
        assert status == 0, f"{program} ended with status {status}:\n" + "\n".join(telling)
        return output

    def kill_all(self):
        """Freezes the sandbox's processes first, so that none reacts to another's end."""
        pids = self.sandbox.processes()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def abandon_jobs(self):
        """Ends the jobs that a failed test has left running, and keeps their daemons' logs."""
        if all(process.returncode is not None for process in self._started):
            return
        while self.sandbox.processes():
            self.kill_all()
        for log in self.sandbox.temporary.glob("*/*.log"):
            shutil.copy(log, self.sandbox.new_path(log.stem, ".log"))

    def _sharing(self, ranks):
        return {"GRADMESH_RANKS_PER_GPU": math.ceil(ranks / GPUS)} if 0 < GPUS < ranks else {}
