"""`gradmesh.Client` against a real cluster."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import gradmesh
from gradmesh.remote_files import download_folder, numbered_lines
from harness import assert_mentions, wait_for
from jobs import line_job
from python_client import home, line_in_memory  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def client(cluster, tmp_path):
    cluster.start(workers=1, slots=2)
    with gradmesh.Client(cluster.address, staging=tmp_path / "staging") as client:
        yield client


def test_a_job_is_submitted_followed_and_downloaded(cluster, client, tmp_path, capsys):
    # Its weights take several calls to download.
    layers = [{"inputs": "x", "dense": {"units": 200_000}}, {"dense": {"units": 1}}]
    job = line_in_memory(3).replace(model={"layers": layers})

    job_id = client.submit(job, mesh="data=2")
    records = list(client.metrics(job_id))
    status = client.wait(job_id)
    result = client.download(job_id, "models/line")

    stored = cluster.output(job_id)
    assert records == stored.records == result.metrics
    assert (status.state, status.step, len(status.details.ranks)) == ("succeeded", 3, 2)
    assert status == client.status(job_id)
    assert result.evaluation == stored.evaluation
    assert result.weights_path.stat().st_size > 2 << 20
    assert result.weights_path.read_bytes() == stored.model_path.read_bytes()
    assert list(client.logs(job_id)) == (stored.directory / "job.log").read_text().splitlines()
    rank_log = stored.directory / "attempts/2/rank-1.log"
    assert list(client.logs(job_id, rank=1)) == rank_log.read_text().splitlines()
    assert_mentions(capsys.readouterr().err, "3/3", "evaluation after step 3")
    with pytest.raises(FileExistsError, match="models/line"):
        client.download(job_id, "models/line")
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["line"]

    resumed = client.submit(job.replace(train={"steps": 5}), resume=job_id)
    assert client.wait(resumed, progress=False).step == 5
    assert cluster.output(resumed).steps[:3] == stored.steps
    assert len(list((tmp_path / "staging").iterdir())) == 1


def test_a_file_is_read_by_the_coordinator_with_the_clients_variables(
    client, tmp_path, monkeypatch
):
    (tmp_path / "points").mkdir()
    job = line_job(tmp_path / "points", 2)
    job["data"] |= {"train": "${POINTS}/line.csv", "eval": "../points/line.csv"}
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/line.json").write_text(json.dumps(job, indent=1))
    with pytest.raises(gradmesh.BadInputError, match=r"jobs/line.json:3: .*POINTS is not set"):
        client.submit("jobs/line.json")

    monkeypatch.setenv("POINTS", "points")

    assert client.wait(client.submit("jobs/line.json")).step == 2
    assert list(gradmesh.job_file.JobFile.read("jobs/line.json").variables()) == ["POINTS"]


def test_mistakes_are_named(cluster, client):
    with pytest.raises(gradmesh.BadInputError, match=r"^train.epoch: unknown key"):
        client.submit(line_in_memory().replace(train={"epoch": 1}))
    with pytest.raises(gradmesh.BadInputError, match="99"):
        client.wait(99)
    with gradmesh.Client(cluster.address) as bare, pytest.raises(ValueError, match="staging="):
        bare.submit(line_in_memory())

    job_id = client.submit(line_in_memory().replace(data={"eval": {"x": ["?"], "y": [1]}}))
    with pytest.raises(gradmesh.BadInputError, match=r'data.eval: row 0: column "x": found "\?"'):
        client.wait(job_id)
    with pytest.raises(gradmesh.BadInputError, match="no model, because its state is failed"):
        client.download(job_id, "model")


def test_an_address_with_no_coordinator_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with (
            gradmesh.Client(address) as client,
            pytest.raises(gradmesh.ClusterError, match=address),
        ):
            client.status(1)


def test_waiting_outlasts_a_restart_of_the_coordinator_and_ends_with_a_cancel(cluster, client):
    job_id = client.submit(line_in_memory(10**9))
    with pytest.raises(TimeoutError, match=r"still \w+ after 0.1 seconds"):
        client.wait(job_id, timeout=0.1, progress=False)

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.wait, job_id, timeout=120, progress=False)
        cluster.wait_for_step(job_id)
        cluster.coordinator.stop(signal.SIGKILL)
        cluster.start_coordinator()

        assert client.cancel(job_id).state == "cancelled"
        with pytest.raises(gradmesh.JobFailedError, match="was cancelled"):
            waiting.result()


def test_each_step_is_streamed_once_though_a_recovery_repeats_it(cluster, client, sandbox):
    job_id = client.submit(line_in_memory(10**9).replace(checkpoint={"enabled": False}))
    steps = (record["step"] for record in client.metrics(job_id) if "loss" in record)
    before = list(islice(steps, 200))

    os.kill(sandbox.rank_pids()[0], signal.SIGKILL)
    wait_for(lambda: client.status(job_id).details.restarts == 1, "the recovery")
    lost = client.status(job_id).step
    wait_for(lambda: client.status(job_id).step > lost + 2000, "further steps")
    client.cancel(job_id)

    assert before + list(steps) == [step["step"] for step in cluster.output(job_id).steps]


def test_a_followed_file_is_read_anew_when_it_has_changed_under_the_reader():
    versions = [b"a 1\nb 1\nc", b"a 1\n", b"a 1\nb 22\nc 22\nd"]
    seen = []

    def read_at(offset):
        return versions[0][offset : offset + 300]

    def is_final():
        if seen and len(versions) > 1:
            del versions[0]
        return len(versions) == 1

    for numbered in numbered_lines(read_at, is_final):
        seen.append(numbered)

    assert dict(seen) == {0: b"a 1\n", 1: b"b 22\n", 2: b"c 22\n", 3: b"d"}


def test_a_download_that_breaks_off_leaves_nothing(tmp_path):
    def broken(offset):
        if offset > 0:
            raise gradmesh.ClusterError("gone")
        return b"half"

    with pytest.raises(gradmesh.ClusterError, match="gone"):
        download_folder({"model.safetensors": broken}, tmp_path / "models/a")
    with pytest.raises(gradmesh.ClusterError, match="no name of a file"):
        download_folder({"../b": broken}, tmp_path / "models/a")

    assert list((tmp_path / "models").iterdir()) == []
