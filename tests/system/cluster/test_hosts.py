"""A job spans hosts with no ssh, under TLS and tokens, and the network between them fails."""

import subprocess

import pytest

from clusters import Cluster
from comparisons import assert_same_training, recorded_answers
from harness import CASES, assert_mentions, wait_for
from jobs import endless_job, line_job
from outputs import Output
from recovery import (
    QUICK_TO_NOTICE,
    Injector,
    Training,
    assert_attempts_start_from_the_newest_commit,
    history,
    sturdy_job,
)
from sockets import listeners

HOSTS = ["alpha", "beta", "gamma"]


@pytest.fixture
def hosts(sandbox, network):
    """A secure cluster whose coordinator has a host of its own. Start its workers with `join`."""
    cluster = Cluster(sandbox)
    cluster.address = network.add_host("head") + ":0"
    cluster.shell = network.shell_of("head")
    cluster.secure()
    for name in HOSTS:
        network.add_host(name)
    yield cluster
    cluster.stop()


def join(hosts, network, names, *options):
    for name in names:
        hosts.add_worker(name, options=options, shell=network.shell_of(name))


def test_a_case_across_three_hosts_of_which_one_is_cut_off(hosts, network, sandbox):
    injector = Injector(sandbox)
    # Holds the job in mid-training for the cut.
    injector.arm("fsync", "sleep 3", "--rank 0", "step-000000006/rank-0")
    join(hosts.start(workers=0, options=["--worker-timeout", 5]), network, HOSTS)
    ada = hosts.add_user("ada")
    network.add_host("laptop")
    hosts.shell = network.shell_of("laptop", hidden=hosts.storage)
    assert subprocess.check_output([*hosts.shell, "ls", hosts.storage]) == b""
    settings = ["resources={ranks: 3, min_ranks: 2}", "checkpoint.every_steps=2"]
    job_id = hosts.submit(
        CASES / "recommender/job.yaml", *(f"--set={s}" for s in settings), env=ada
    )

    injector.await_strike("fsync")
    assert hosts.status(job_id)["workers"] == HOSTS
    wait_for(lambda: "checkpoint of step 4" in history(hosts.output(job_id)), "a commit")
    network.cut("gamma")

    job = hosts.wait_for_state(job_id, "SUCCEEDED")
    assert job["workers"] == ["alpha", "beta"]
    assert job["restarts"] == 1
    assert "gamma" in job["warnings"][0]
    assert 4 <= assert_attempts_start_from_the_newest_commit(hosts.output(job_id))[1] <= 8
    hosts.cli("download", job_id, "--out", "fetched", env=ada)
    assert_same_training(Output(sandbox.directory / "fetched"), recorded_answers("recommender"))
    network.mend("gamma")
    wait_for(lambda: "gamma" in hosts.listed_workers(), "gamma to come back")
    hosts.assert_only_daemons_left()


def test_a_cut_between_ranks_alone_is_named_with_both_hosts(hosts, network, tmp_path):
    join(hosts.start(workers=0), network, HOSTS, "--interface", "lan")
    job = sturdy_job(tmp_path, resources={"ranks": 3}, recovery=QUICK_TO_NOTICE)
    training = Training(hosts, job).await_checkpoint()

    network.cut("beta", "gamma")

    assert_mentions(training.await_warning("has failed"), "waited for each other", "beta", "gamma")
    network.mend("beta")
    training.await_restart()
    training.assert_ends_as_if_undisturbed()


def test_a_job_listens_only_on_the_interface_of_each_host(hosts, network, sandbox, tmp_path):
    join(hosts.start(workers=0), network, HOSTS, "--interface", "lan")
    hosts.wait_for_step(hosts.submit(endless_job(tmp_path), "--ranks", 3))

    processes = sandbox.processes()
    found = listeners(processes.keys() - {hosts.coordinator.pid})

    alpha, beta, gamma = (network.address_of(name) for name in HOSTS)
    assert {(program, str(address)) for program, address in found if not address.is_loopback} == {
        *(("prterun", alpha), ("prted", beta), ("prted", gamma)),
        *(("gradmesh-rank", address) for address in (alpha, beta, gamma)),
    }
    # Each rank takes the library that narrows its addresses from its own worker.
    assert len({processes[pid]["LD_PRELOAD"] for pid in sandbox.rank_pids().values()}) == 3


@pytest.mark.parametrize("label", ["", " label lan:1"])
def test_an_address_on_which_ranks_would_not_listen_is_refused(network, sandbox, label):
    first = network.add_host("alpha")
    network.ip("alpha", f"address add 10.78.0.1/24 dev lan{label}")

    worker = sandbox.start(
        *("gradmesh-worker", "--coordinator", "unix:none", "--interface", "10.78.0.1"),
        shell=network.shell_of("alpha"),
    )

    assert worker.wait() == 2
    assert_mentions(worker.stderr, "10.78.0.1", first, "--interface lan")


def test_a_job_on_one_host_of_a_cluster_leaves_its_interface_alone(
    hosts, network, sandbox, tmp_path
):
    hosts.start(workers=0).add_worker("alpha", slots=2, shell=network.shell_of("alpha"))
    hosts.wait_for_step(hosts.submit(endless_job(tmp_path), "--ranks", 2))

    found = listeners(sandbox.processes().keys() - {hosts.coordinator.pid})

    assert {address.is_loopback for _, address in found} == {True}


def test_two_workers_of_one_host_join_one_of_another(hosts, network, tmp_path):
    join(hosts.start(workers=0), network, ["alpha", "beta"])
    for name in ["alpha", "beta"]:
        hosts.add_worker(f"{name}-2", shell=network.shell_of(name))

    job_id = hosts.submit(CASES / "two-heads/job.yaml", "--mesh", "data=2,model=2", "--wait")

    assert [name[0] for name in hosts.status(job_id)["workers"]] == list("aabb")
    assert_same_training(hosts.output(job_id), recorded_answers("two-heads"))


def test_a_network_that_hosts_do_not_share_gives_an_error_with_both(hosts, network, tmp_path):
    network.ip("alpha", "link add own up type veth peer name own-end")
    network.ip("alpha", "address add 10.99.0.1/24 dev own")
    join(hosts.start(workers=0), network, ["alpha"], "--interface", "10.99.0.1")
    join(hosts, network, ["beta"])

    job_id = hosts.submit(line_job(tmp_path, 3) | {"recovery": {"max_retries": 0}}, "--ranks", 2)

    message = hosts.wait_for_state(job_id, "FAILED")["failure"]["message"]
    assert_mentions(message, "on beta", "cannot reach alpha (10.99.0.1)", "--interface")


def test_two_hosts_of_one_name_are_told_so(hosts, network, sandbox):
    join(hosts.start(workers=0), network, ["alpha"])

    twin = sandbox.start(
        "gradmesh-worker",
        *("--coordinator", hosts.address, "--config", hosts.secrets / "worker/worker.toml"),
        shell=network.shell_of("beta", "alpha"),
    )

    twin.wait_for_log("another host of the same name")
    assert twin.stop() == 0
    assert list(hosts.listed_workers()) == ["alpha"]


def test_an_unknown_interface_is_refused(sandbox):
    worker = sandbox.start("gradmesh-worker", "--coordinator", "unix:none", "--interface", "lo0")

    assert worker.wait() == 2
    assert_mentions(worker.stderr, 'no IPv4 interface "lo0"', '"lo"')
