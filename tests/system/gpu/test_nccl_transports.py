"""Ranks learn NCCL's transports from its log, and the doctor shows them. NCCL is a double here."""

import re

import pytest

from clusters import Cluster
from harness import assert_mentions
from jobs import line_job


def nccl_line(doctor):
    """Returns the mark of the doctor's line on NCCL, and its text with any hint."""
    return re.search(r"^  (\w+) +NCCL +(.*(?:\n {24}.*)?)", doctor.stdout, re.MULTILINE).groups()


@pytest.mark.parametrize(
    ("env", "mark", "words"),
    [
        ({}, "ok", ["over P2P"]),
        ({"NCCL_DEBUG": "INFO", "NCCL_P2P_DISABLE": 1}, "ok", ["over SHM"]),
        ({"NCCL_P2P_DISABLE": 1, "NCCL_SHM_DISABLE": 1}, "note", ["NET/Socket", "on one host"]),
        (
            {"NCCL_DEBUG_FILE": "/dev/null"},
            "note",
            ["cannot tell which transports", "NCCL_DEBUG_FILE"],
        ),
    ],
    ids=["default", "users-log", "sockets", "users-file"],
)
def test_the_doctor_names_the_transports_on_one_host(run, sandbox, env, mark, words):
    sandbox.use_gpu_doubles(2)

    doctor = run.cli("doctor", env=env)

    assert re.search(r"ok +all-reduce +16.8 MB among 2 ranks .* or [\d.]+ \w+/s", doctor.stdout)
    assert nccl_line(doctor)[0] == mark
    assert_mentions(nccl_line(doctor)[1], *words)


def test_the_doctor_notes_tcp_between_hosts(sandbox, network):
    sandbox.use_gpu_doubles(2)
    cluster = Cluster(sandbox)
    cluster.address = network.add_host("alpha") + ":0"
    cluster.shell = network.shell_of("alpha")
    network.add_host("beta")
    try:
        cluster.secure().start(workers=0)
        for gpu, host in enumerate(["alpha", "beta"]):
            own_gpu = ["env", f"CUDA_VISIBLE_DEVICES={gpu}"]
            cluster.add_worker(host, shell=[*network.shell_of(host), *own_gpu])

        mark, said = nccl_line(cluster.cli("doctor", "--on-cluster"))
    finally:
        cluster.stop()

    assert mark == "note"
    assert_mentions(said, "over NET/Socket", "InfiniBand")


def test_the_log_of_nccl_is_kept_apart_from_that_of_the_rank(run, sandbox, tmp_path):
    sandbox.use_gpu_doubles(2)

    attempt = run(line_job(tmp_path, 3), "--ranks=2").directory / "attempts/2"

    assert "1[0] -> 0[0] via P2P" in (attempt / "nccl-1.log").read_text()
    assert "NCCL INFO" not in (attempt / "rank-1.log").read_text()
