"""Real processes work under the rules of Linux's NFS client, which the fault injector models."""

import sys
from collections import defaultdict

from safetensors.numpy import load_file

from comparisons import assert_close, recorded_answers
from harness import CASES, assert_mentions, wait_for
from jobs import endless_job
from recovery import Injector

# Two processes lock the folder, open one file, and then each write one half of it.
TWO_HOSTS = """
import fcntl, os, subprocess, sys
fcntl.flock(os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
file = os.open(sys.argv[1] + "/file", os.O_RDWR)
if sys.argv[2] == "first":
    subprocess.run([*sys.orig_argv[:-1], "second"], check=True)
    os.pwrite(file, b"aaaa", 0)
else:
    os.pwrite(file, b"bbbb", 4)
"""


def writers_by_file(injector):
    writers = defaultdict(set)
    for pid, path in injector.nfs_writes():
        writers[path].add(pid)
    return writers


def test_two_hosts_share_a_directorys_lock_and_overwrite_each_others_bytes(sandbox, tmp_path):
    (folder := tmp_path / "nfs").mkdir()
    (folder / "file").write_text("........")
    injector = Injector(sandbox, nfs=folder)

    hosts = sandbox.start(sys.executable, "-c", TWO_HOSTS, folder, "first")

    assert hosts.wait() == 0, hosts.stderr
    assert (folder / "file").read_text() == "aaaa...."
    assert len(writers_by_file(injector)[folder / "file"]) == 2


def test_each_file_of_a_model_from_several_ranks_has_one_writer(run, sandbox, tmp_path):
    out = tmp_path / "out"
    injector = Injector(sandbox, nfs=out)

    run(
        CASES / "recommender/job.yaml", "--ranks=3", "--set=checkpoint.model_shard_bytes=1", out=out
    )

    weights = {}
    for path in out.glob("model-*.safetensors"):
        weights |= load_file(path)
    assert_close(weights, recorded_answers("recommender").weights)
    writers = writers_by_file(injector)
    assert {path: pids for path, pids in writers.items() if len(pids) > 1} == {}
    of_model = [pids for path, pids in writers.items() if path.name.startswith("model-")]
    assert len(set().union(*of_model)) == 3


def test_a_second_host_cannot_resume_a_folder_that_is_in_use(run, sandbox, tmp_path):
    out = tmp_path / "out"
    Injector(sandbox, nfs=out).arm("backward", "slow 0.06", "--rank")
    job = sandbox.job_file(endless_job(tmp_path))
    first = run.start(job, "--out", out)
    wait_for((out / "metrics.jsonl").exists, "the first step")

    second = run.cli("run", job, "--out", out, "--resume", expect=2)

    assert_mentions(second.stderr, str(out), "another")
    assert first.returncode is None
    first.stop()
