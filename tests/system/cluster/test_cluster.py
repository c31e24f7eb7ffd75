"""A coordinator and two workers, used through the command line and watched through /metrics."""

import json
import re
import shutil
from http.client import HTTPConnection

import pytest

from comparisons import assert_close, assert_same_training
from harness import CASES, assert_mentions, wait_for
from jobs import endless_job, line_job
from sockets import listeners

LABEL = re.compile(r'(\w+)="((?:[^"\\\n]|\\["\\n])*)"')


def scrape(cluster):
    """Parses Prometheus's text strictly into {(name, label values sorted by key): value}."""
    connection = HTTPConnection(cluster.metrics_address, timeout=60)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    samples = {}
    for line in text.splitlines():
        if not line.startswith("#"):
            name, labels, value = re.fullmatch(r"(\w+)(?:\{(.*)\})? (\S+)", line).groups("")
            assert not LABEL.sub("", labels).strip(","), line
            values = [json.loads(f'"{text}"') for _, text in sorted(LABEL.findall(labels))]
            samples[name, *values] = float(value)
    return samples


def test_one_job_spans_two_workers(cluster, run):
    cluster.start(workers=2, slots=1)
    case = CASES / "recommender/job.yaml"

    job_id = cluster.submit(case, "--mesh", "model=2", "--wait")

    job = cluster.status(job_id)
    assert job["state"] == "SUCCEEDED"
    assert sorted(job["workers"]) == ["worker-0", "worker-1"]
    assert job["directory"] == str(cluster.output(job_id).directory)
    assert_mentions(
        cluster.cli("status", job_id).stdout.lower(), "recommender", "succeeded", "rmse"
    )
    assert_mentions(cluster.cli("jobs").stdout.lower(), "recommender", "succeeded")
    assert_mentions(cluster.cli("workers").stdout, "worker-0", "worker-1")
    assert_mentions(cluster.cli("logs", job_id).stdout, "203 rows", "2 ranks", "succeeded")
    rank_logs = cluster.output(job_id).directory.glob("attempts/*/rank-1.log")
    assert cluster.cli("logs", job_id, "--rank", 1).stdout == max(rank_logs).read_text()
    assert_mentions(cluster.cli("cancel", job_id, expect=1).stderr.lower(), "succeeded")
    assert_mentions(cluster.cli("status", 404, expect=1).stderr, "404")
    cluster.assert_only_daemons_left()

    cluster.stop()
    assert_same_training(cluster.output(job_id), run(case))


def test_job_waits_for_slots_and_says_why(cluster, tmp_path):
    cluster.start(workers=2, slots=1)
    first = cluster.submit(endless_job(tmp_path), "--ranks", 2)
    cluster.wait_for_state(first, "RUNNING")
    assert [w.get("free_slots", 0) for w in cluster.listed_workers().values()] == [0, 0]

    second = cluster.submit(line_job(tmp_path, steps=100), "--ranks", 2)

    waiting = cluster.status(second)
    assert waiting["state"] == "QUEUED"
    assert "slot" in waiting["reason"]
    assert waiting["reason"] in cluster.cli("status", second).stdout

    cluster.cancel(first)

    cluster.wait_for_state(second, "SUCCEEDED")
    assert_close(cluster.output(second).weights["line/kernel"], [[2]])
    jobs = json.loads(cluster.cli("jobs", "--json").stdout)["jobs"]
    assert [(int(j["id"]), j["state"]) for j in jobs] == [
        (second, "SUCCEEDED"),
        (first, "CANCELLED"),
    ]
    assert not cluster.output(first).model_path.exists()
    cluster.assert_only_daemons_left()


def test_job_too_large_for_the_cluster_starts_when_a_worker_joins(cluster, tmp_path):
    cluster.start(workers=1, slots=1)
    job_id = cluster.submit(line_job(tmp_path, steps=5), "--ranks", 3)
    wait_for(lambda: "3 slots" in cluster.status(job_id).get("reason", ""), "a reason to wait")
    assert cluster.status(job_id)["state"] == "QUEUED"

    cluster.add_worker("large", slots=2)

    job = cluster.wait_for_state(job_id, "SUCCEEDED")
    assert sorted(job["workers"]) == ["large", "large", "worker-0"]


def test_bad_job_is_refused_and_the_cluster_goes_on(cluster, tmp_path):
    cluster.start(workers=1)
    job = cluster.sandbox.job_file(line_job(tmp_path, steps=5))

    early = cluster.cli("submit", job, "--set", "train.steps=0", expect=2)
    late = cluster.cli("submit", job, "--set", "data.features.x.column=z", "--wait", expect=2)

    assert_mentions(early.stderr, "train.steps", "at least 1")
    assert_mentions(late.stderr, "line.csv:1", '"z"')
    assert cluster.status(cluster.submit(job, "--wait"))["state"] == "SUCCEEDED"


def test_prometheus_metrics(cluster, tmp_path):
    cluster.start(workers=2, slots=1)
    name = 'a "b"} 1\ngradmesh_workers 99 \\n é'
    job_id = cluster.submit(endless_job(tmp_path, name))
    cluster.wait_for_step(job_id)
    job = (str(job_id), name)

    evaluation = ("gradmesh_job_evaluation", *job, "rmse")
    samples = wait_for(lambda: evaluation in (found := scrape(cluster)) and found, "an evaluation")

    assert samples["gradmesh_workers",] == 2
    assert samples["gradmesh_slots", "busy"] == samples["gradmesh_slots", "free"] == 1
    assert samples["gradmesh_jobs", "running"] == 1
    assert samples["gradmesh_job_step", *job] >= 100
    assert samples["gradmesh_job_rows_per_second", *job] > 0
    assert 0 <= samples["gradmesh_job_loss", *job] <= cluster.output(job_id).losses[0]
    assert samples[evaluation] < 1e-3

    cluster.cancel(job_id)
    wait_for(lambda: scrape(cluster)["gradmesh_slots", "free"] == 2, "the slot to be free")
    samples = scrape(cluster)
    assert (samples["gradmesh_jobs", "running"], samples["gradmesh_jobs", "cancelled"]) == (0, 1)


def test_coordinator_listens_on_loopback_by_default(sandbox):
    process = sandbox.start("gradmesh-coordinator", "--help")

    assert process.wait() == 0
    assert_mentions(process.stdout, "127.0.0.1:7470", "127.0.0.1:7471")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_on_one_host_listens_only_on_loopback(cluster, sandbox, tmp_path, ranks):
    cluster.start(workers=2, slots=1)
    cluster.wait_for_step(cluster.submit(endless_job(tmp_path), "--ranks", ranks))

    found = listeners(sandbox.processes())

    assert "prterun" in {program for program, _ in found}
    assert not [(program, address) for program, address in found if not address.is_loopback]


@pytest.mark.parametrize("is_empty", [False, True])
def test_no_job_starts_without_the_library_that_keeps_it_on_loopback(
    run, sandbox, tmp_path, is_empty
):
    without = shutil.ignore_patterns("gradmesh-bind.so")
    sandbox.programs = shutil.copytree(sandbox.programs, tmp_path / "bin", ignore=without)
    if is_empty:
        (sandbox.programs / "gradmesh-bind.so").touch()

    result = run(line_job(tmp_path, 1) | {"recovery": {"max_retries": 0}}, expect=1)

    assert_mentions(result.stderr, "gradmesh-bind.so", "would listen on all interfaces")
