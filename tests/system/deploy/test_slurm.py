"""The batch script, on a real Slurm of one node that has a network of its own."""

import os
import re
import secrets
import shutil
import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from harness import GRADMESH, ROOT, bound, wait_for
from jobs import endless_job, line_job
from network import BIN
from outputs import Output
from recovery import (
    Injector,
    assert_attempts_start_from_the_newest_commit,
    assert_same_bits,
    sturdy_job,
)

SCRIPT = ROOT / "deploy/slurm/train.sbatch"
PROGRAMS = ["munged", "slurmctld", "slurmd", "sbatch"]
CONFIG = """
ClusterName=test
SlurmctldHost=node
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName=node CPUs=2
PartitionName=all Nodes=node Default=YES
"""

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(shutil.which(name, path=BIN) for name in PROGRAMS),
    reason="needs root, and Debian's packages munge, slurmctld, slurmd and slurm-client",
)


@pytest.fixture
def slurm(network, sandbox):
    """A function that runs one of Slurm's commands, and returns its output."""
    folder = sandbox.temporary
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{network.add_host('node')} node\n")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    # Left to choose, slurmd insists on this machine's control groups, which it would not use.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "spool").mkdir()
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    (folder / "munge.key").chmod(0o600)
    shell = [*network.shell_of("node"), *bound(folder / "hosts", "/etc/hosts")]
    settings = {"SLURM_CONF": folder / "slurm.conf", "PATH": f"{GRADMESH.parent}:{BIN}"}

    def start(*words):
        return sandbox.start("/usr/bin/env", *words, env=settings, shell=shell)

    def command(*words):
        process = start(*words)
        assert process.wait() == 0, process.stderr
        return process.stdout.strip()

    with ExitStack() as stack:
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        paths = [f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items()]
        stack.callback(start("munged", "--foreground", "--force", *paths).stop)
        wait_for((folder / "munge.socket").exists, "munged")
        for daemon in ("slurmctld", "slurmd"):
            stack.callback(start(daemon, "-D").stop)
        wait_for(lambda: command("sinfo", "--noheader", "--format=%T") == "idle", "the node")
        yield command
        command("scancel", "--me")
        wait_for(lambda: not command("squeue", "--noheader"), "Slurm's queue to be empty")


class Batch:
    def __init__(self, slurm, sandbox, job, *options):
        self._slurm = slurm
        words = ["--parsable", "--cpus-per-task=2", *options, SCRIPT, sandbox.job_file(job)]
        self.id = slurm("sbatch", *words)
        self.state = sandbox.directory / f"gradmesh-{self.id}"
        self.log = sandbox.directory / f"slurm-{self.id}.out"

    def is_in(self, name):
        state = re.search(r"JobState=(\w+)", self._slurm("scontrol", "show", "job", self.id))[1]
        assert state in (name, "PENDING", "RUNNING", "COMPLETING"), self.log.read_text()
        return state == name

    def starts(self):
        """The first step of each attempt."""
        folder = self.state / "storage/jobs/1"
        if not (folder / "job.log").exists():
            return []
        return assert_attempts_start_from_the_newest_commit(Output(folder))


def test_a_job_goes_on_after_its_time_limit_with_the_same_bits(slurm, run, sandbox):
    job = sturdy_job(sandbox.directory, steps=400, checkpoint={"every_steps": 50})
    calm = Output(sandbox.directory / "calm")
    run.cli("run", sandbox.job_file(job), "--out", calm.directory)
    injector = Injector(sandbox)
    # Holds the job in mid-training.
    injector.arm("fsync", "sleep 3", "--rank 0", "step-000000050/rank-0")
    batch = Batch(slurm, sandbox, job)

    wait_for(lambda: batch.is_in("RUNNING") and injector.struck("fsync"), "the job to train")
    # Slurm looks at time limits too seldom for a test, and then sends this.
    (name,) = re.findall(r"#SBATCH --signal=B:(\w+)@", SCRIPT.read_text())
    slurm("scancel", "--batch", f"--signal={signal.Signals['SIG' + name].value}", batch.id)
    wait_for(lambda: batch.is_in("PENDING"), "the job to be requeued")
    wait_for(lambda: batch.is_in("COMPLETED"), "the job to end")

    assert [0 < step < 400 for step in batch.starts()] == [False, True]
    assert (batch.state / "interruptions").read_text() == f"step-{batch.starts()[1]:09}\n"
    assert_same_bits(Output(batch.state / "model"), calm)


def test_a_job_outlives_its_daemons_until_it_gets_nowhere(slurm, sandbox):
    job = endless_job(sandbox.directory) | {"checkpoint": {"enabled": False}}
    batch = Batch(slurm, sandbox, job, "--export=ALL,GRADMESH_TRIES=2")

    def kill(program):
        pids = [pid for pid in sandbox.processes() if runs(pid, program)]
        assert pids
        os.kill(min(pids), signal.SIGKILL)

    def runs(pid, program):
        return Path(f"/proc/{pid}/exe").resolve().name == program

    wait_for(lambda: batch.is_in("RUNNING") and batch.starts(), "the job to train")
    kill("gradmesh-worker")
    wait_for(lambda: batch.is_in("PENDING"), "the job to be requeued")
    wait_for(lambda: batch.is_in("RUNNING") and batch.starts()[1:], "the job to train again")
    kill("gradmesh-coordinator")
    wait_for(lambda: batch.is_in("FAILED"), "the job to be given up")

    assert "2 runs were cut short at the same checkpoint (none)" in batch.log.read_text()


def test_a_changed_job_goes_on_in_the_same_folder(slurm, run, sandbox):
    run.cli("run", sandbox.job_file(line_job(sandbox.directory, 5)), "--out", "calm")
    state = sandbox.directory / "state"
    for steps in (3, 5):
        job = line_job(sandbox.directory, steps)
        batch = Batch(slurm, sandbox, job, f"--export=ALL,GRADMESH_STATE={state}")
        wait_for(partial(batch.is_in, "COMPLETED"), "the job to end")

    assert assert_attempts_start_from_the_newest_commit(Output(state / "storage/jobs/2")) == [3]
    assert Output(state / "model").losses == Output(sandbox.directory / "calm").losses
