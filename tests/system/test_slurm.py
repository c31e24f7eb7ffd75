"""The batch script, on a real Slurm of one node that has a network of its own."""

import os
import re
import secrets
import shutil
import signal
from contextlib import ExitStack

import pytest

from harness import GRADMESH, ROOT, Output, bound, wait_for
from network import BIN
from recovery import Injector, assert_same_bits, history, sturdy_job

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


def test_a_job_goes_on_after_its_time_limit_with_the_same_bits(slurm, run, sandbox):
    job = sturdy_job(sandbox.directory, steps=400, checkpoint={"every_steps": 50})
    calm = Output(sandbox.directory / "calm")
    run.cli("run", sandbox.job_file(job), "--out", calm.directory)
    injector = Injector(sandbox)
    # Holds the job in mid-training.
    injector.arm("fsync", "sleep 3", "--rank 0", "step-000000050/rank-0")
    script = ROOT / "deploy/slurm/train.sbatch"
    slurm_id = slurm("sbatch", "--parsable", "--cpus-per-task=2", script, sandbox.job_file(job))
    state = sandbox.directory / f"gradmesh-{slurm_id}"

    def is_in(name):
        shown = slurm("scontrol", "show", "job", slurm_id)
        assert "JobState=FAILED" not in shown, (state.parent / f"slurm-{slurm_id}.out").read_text()
        return f"JobState={name}" in shown

    wait_for(lambda: is_in("RUNNING") and injector.struck("fsync"), "the job to train")
    # Slurm looks at time limits too seldom for a test, and then sends this.
    (name,) = re.findall(r"#SBATCH --signal=B:(\w+)@", script.read_text())
    slurm("scancel", "--batch", f"--signal={signal.Signals['SIG' + name].value}", slurm_id)
    wait_for(lambda: is_in("PENDING"), "the job to be requeued")
    wait_for(lambda: is_in("COMPLETED"), "the job to end")

    starts = re.findall(r"trains from step (\d+)", history(Output(state / "storage/jobs/1")))
    assert [0 < int(step) < 400 for step in starts] == [False, True]
    assert_same_bits(Output(state / "model"), calm)
