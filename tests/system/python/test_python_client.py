"""Tests `gradmesh.Client` against a real cluster."""

import copy
import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import grpc
import numpy as np
import pytest

import gradmesh
from comparisons import assert_close
from gradmesh.job_inputs import local_inputs, readable_folders
from gradmesh.logs import rank_lines
from gradmesh.remote_files import download_folder, numbered_lines
from gradmesh.settings import Settings, find_settings
from gradmesh.v1 import coordinator_pb2 as api
from harness import assert_mentions, wait_for
from inputs import write_csv, write_safetensors
from jobs import line_job
from python_client import home, line_in_memory, staged_entries  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")
PEM = b"-----BEGIN CERTIFICATE-----\n"


@pytest.fixture
def client(cluster):
    cluster.start(workers=1, slots=2)
    with gradmesh.Client(cluster.address) as client:
        yield client


class Outage(grpc.RpcError):
    def code(self):
        return grpc.StatusCode.UNAVAILABLE


class Wire(grpc.UnaryUnaryClientInterceptor):
    """Keeps the requests that pass. `before` may change one, and `after` may lose its answer."""

    def __init__(self):
        self.requests = []
        self.before = self.after = lambda _: None

    def intercept_unary_unary(self, continuation, details, request):
        self.before(request)
        self.requests.append(copy.copy(request))
        answer = continuation(details, request)
        self.after(request)
        return answer

    def of(self, kind):
        return [request for request in self.requests if isinstance(request, kind)]

    def uploaded_bytes(self):
        return sum(len(piece.data) for piece in self.of(api.UploadChunkRequest))


@pytest.fixture
def wire(monkeypatch):
    """Intercepts the calls of each client without TLS that the test goes on to make."""
    wire, connect = Wire(), grpc.insecure_channel
    monkeypatch.setattr(
        grpc, "insecure_channel", lambda *given: grpc.intercept_channel(connect(*given), wire)
    )
    return wire


def client_of(cluster, user):
    config = cluster.add_user(user)["GRADMESH_CONFIG"]
    return gradmesh.Client(cluster.address, config=config)


def write_shards(folder):
    """Writes sharded weights with which the line fits its points exactly."""
    folder.mkdir()
    write_safetensors(folder / "a.safetensors", {"line/kernel": [[2]]})
    write_safetensors(folder / "b.safetensors", {"line/bias": [1]})
    index = {"weight_map": {"line/kernel": "a.safetensors", "line/bias": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "notes.txt").write_text("not for the cluster")


def test_a_user_trains_on_a_secure_cluster_from_files_that_only_they_have(
    cluster, tmp_path, capsys
):
    cluster.secure().start(workers=1)
    laptop = tmp_path / "laptop"
    laptop.mkdir()
    write_shards(laptop / "weights")
    write_csv(laptop / "test-1.csv", {"x": [0], "y": [1]})
    write_csv(laptop / "test-2.csv", {"x": [1], "y": [5]})
    job = line_in_memory(2).replace(
        data={"eval": "laptop/test-*.csv"},
        model={"weights": "laptop/../laptop/weights"},
        labels={"team": "lines"},
        resources={"priority": -1},
    )

    with client_of(cluster, "ada") as ada, client_of(cluster, "bob") as bob:
        cluster.cli("drain", "worker-0")
        job_id = ada.submit(job)
        assert "uploading" in capsys.readouterr().err
        assert staged_entries(tmp_path) == []
        shutil.rmtree(laptop)
        cluster.cli("drain", "worker-0", "--undo")
        status = ada.wait(job_id, progress=False)

        assert (status.owner, status.labels, status.priority) == ("ada", {"team": "lines"}, -1)
        assert_close(status.evaluation["loss"], (0**2 + 2**2) / 2)
        with pytest.raises(gradmesh.AccessError):
            bob.download(job_id, "model")
        with pytest.raises(gradmesh.AccessError):
            list(bob.logs(job_id))
        assert ada.share(job_id, "bob").details.shared_with == ["bob"]
        assert bob.download(job_id, "model").metrics[0]["loss"] == 0
        with pytest.raises(gradmesh.AccessError):
            bob.delete(job_id)
        ada.delete(job_id)
        assert bob.jobs() == []


def test_refusals_have_their_own_exceptions_and_never_show_the_token(cluster):
    cluster.secure().start(workers=0, options=["--queue-limit", 1, "--upload-limit", 1_500_000])
    ca = cluster.secrets / "admin/ca.pem"
    for settings, kind, message in [
        ({}, gradmesh.ClusterError, "if it uses TLS, pass its ca.pem"),
        ({"ca": ca}, gradmesh.AccessError, "needs a token; .*GRADMESH_TOKEN"),
        ({"ca": ca, "token": "sesame"}, gradmesh.AccessError, "refuses the token"),
    ]:
        with gradmesh.Client(cluster.address, **settings) as client:
            with pytest.raises(kind, match=message) as caught:
                client.jobs()
            assert "sesame" not in f"{caught.value} {client!r} {vars(client)}"

    job = line_in_memory()
    with client_of(cluster, "ada") as ada:
        with pytest.raises(gradmesh.AccessError, match="priority"):
            ada.submit(job.replace(resources={"priority": 1}))
        with pytest.raises(gradmesh.LimitError, match=r"^cannot upload .*limit"):
            ada.submit(job.replace(data={"eval": {"x": [1.0], "y": [1.0]}}))
        ada.submit(job)
        with pytest.raises(gradmesh.LimitError):
            ada.submit(job)


def test_settings_come_from_arguments_then_the_environment_then_the_file(tmp_path, monkeypatch):
    assert find_settings() == Settings("127.0.0.1:7470", None, None)
    for name in ("config/gradmesh", "named", "given"):
        (folder := tmp_path / name).mkdir(parents=True)
        keys = f'coordinator = "{folder.name}:1"\nca = "ca.pem"\ntoken-file = "token"'
        (folder / "client.toml").write_text(keys)
        (folder / "ca.pem").write_bytes(PEM + folder.name.encode())
        (folder / "token").write_text(f" {folder.name}-sesame\n")

    def of(name):
        return Settings(f"{name}:1", PEM + name.encode(), f"{name}-sesame")

    assert find_settings() == of("gradmesh")
    monkeypatch.setenv("GRADMESH_CONFIG", "named/client.toml")
    assert find_settings() == of("named")
    assert find_settings(config="given/client.toml") == of("given")
    monkeypatch.setenv("GRADMESH_COORDINATOR", "gradmesh:1")
    monkeypatch.setenv("GRADMESH_CA", "config/gradmesh/ca.pem")
    monkeypatch.setenv("GRADMESH_TOKEN", "gradmesh-sesame")
    assert find_settings(config="given/client.toml") == of("gradmesh")
    assert find_settings("given:1", "given/ca.pem", "given-sesame") == of("given")
    assert "sesame" not in repr(find_settings())


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ('token = "sesame"', {}, "client.toml: unknown key 'token'; .*token-file"),
        ("token-file = sesame", {}, "client.toml: this is not valid TOML"),
        ("coordinator = 7470", {}, "coordinator must be text"),
        ('token-file = "absent"', {}, "cannot read the token absent"),
        ('ca = "client.toml"', {}, "this is not a certificate"),
        ("", {"config": "absent.toml"}, "cannot read the config file absent.toml"),
        ("", {"token": "sesame"}, "a token is sent only over TLS"),
        ("", {"token": "open\nsesame"}, "one word of printable ASCII"),
    ],
)
def test_bad_settings_are_named(config, arguments, message, tmp_path):
    (tmp_path / "client.toml").write_text(config)

    with pytest.raises(gradmesh.BadInputError, match=message) as caught:
        find_settings(**{"config": "client.toml"} | arguments)

    assert "sesame" not in str(caught.value)


def test_the_cluster_reads_its_roots_and_all_else_only_on_a_host_that_it_shares(tmp_path):
    cluster = api.ClusterInfo(roots=["/data"], storage=str(tmp_path), storage_id="1")
    anywhere = api.ClusterInfo(reads_anywhere=True, storage=str(tmp_path), storage_id="1")

    assert readable_folders(anywhere) == [tmp_path]
    (tmp_path / "storage.id").write_text("2")
    assert readable_folders(anywhere) == [tmp_path]
    (tmp_path / "storage.id").write_text("1")
    assert readable_folders(anywhere) == [Path("/")]
    assert readable_folders(cluster) == [Path("/data"), tmp_path]


def test_a_path_stands_for_the_files_that_the_engine_would_read(tmp_path):
    def found(section, key, path):
        files = local_inputs({section: {key: f"{tmp_path}/{path}"}}, lambda _: True)
        return sorted(str(Path(name).relative_to(tmp_path)) for name in files)

    write_shards(tmp_path / "w")
    index = "w/model.safetensors.index.json"
    sharded = ["w/a.safetensors", "w/b.safetensors", index]
    for name in ("a1.csv", "a2.csv", "a[1].csv"):
        (tmp_path / name).touch()

    assert found("data", "train", "w/../a?.csv") == ["a1.csv", "a2.csv"]
    assert found("data", "eval", "a[1].csv") == ["a[1].csv"]
    assert found("data", "train", "absent.csv") == found("model", "attachments", "*.csv") == []
    assert found("model", "weights", "w") == found("model", "weights", index) == sharded
    assert found("model", "attachments", index) == [index]
    (tmp_path / "w/model.safetensors").touch()
    assert found("model", "weights", "w") == ["w/model.safetensors"]
    for text, message in [("[]", "weight_map"), ('{"weight_map": {"t": "../a1.csv"}}', "beside")]:
        (tmp_path / index).write_text(text)
        with pytest.raises(gradmesh.BadInputError, match=message):
            found("model", "weights", index)
    with pytest.raises(gradmesh.BadInputError, match=r"neither model\.safetensors"):
        found("model", "weights", ".")


def test_an_upload_goes_on_after_an_interrupt_and_is_made_once(cluster, wire, tmp_path, capsys):
    cluster.start(workers=0)
    content = np.random.default_rng(0).bytes(5 << 20)
    for name in ("a.bin", "b.bin"):
        (tmp_path / name).write_bytes(content)
    job = gradmesh.Job(**line_job(tmp_path, 1)).replace(model={"attachments": ["a.bin", "b.bin"]})

    def interrupt(_):
        if wire.uploaded_bytes() > 1 << 20:
            raise KeyboardInterrupt

    with gradmesh.Client(cluster.address) as client:
        client.submit(job)
        assert wire.uploaded_bytes() == 0
        wire.after = interrupt
        with pytest.raises(KeyboardInterrupt):
            client.submit(job, upload=True, progress=False)
        wire.after = lambda _: None
        client.submit(job, upload=True, progress=False)
        client.submit(job, upload=True)

    assert wire.uploaded_bytes() == len(content) + (tmp_path / "line.csv").stat().st_size
    assert len(wire.of(api.SubmitJobRequest)[-1].uploads) == 3
    assert "uploading" not in capsys.readouterr().err


@pytest.mark.parametrize("changed", ["x,y\n9,9\n", ""])
def test_a_file_that_changes_during_its_upload_is_named(changed, cluster, wire, tmp_path):
    cluster.start(workers=0)
    points = write_csv(tmp_path / "line.csv", {"x": [1], "y": [3]})
    wire.after = lambda request: hasattr(request, "sha256") and points.write_text(changed)

    with (
        gradmesh.Client(cluster.address) as client,
        pytest.raises(gradmesh.BadInputError, match=f"cannot upload {points}"),
    ):
        client.submit(gradmesh.Job(**line_job(tmp_path, 1)), upload=True)


def test_a_submit_whose_answer_is_lost_makes_one_job(cluster, wire):
    cluster.start(workers=0)

    def lose_the_first(_):
        if len(wire.of(api.SubmitJobRequest)) == 1:
            raise Outage

    wire.after = lose_the_first
    with gradmesh.Client(cluster.address) as client:
        job_id = client.submit(line_in_memory())

        assert len(wire.of(api.SubmitJobRequest)) == 2
        assert [job.id for job in client.jobs()] == [job_id]
        ids = {client.submit(line_in_memory(), request_id="mine") for _ in range(2)}
        assert ids == {job_id + 1}


def test_lists_are_filtered_and_read_through_all_pages(cluster, wire):
    cluster.start(workers=2)
    wire.before = lambda request: hasattr(request, "page_size") and setattr(request, "page_size", 1)
    too_wide = line_in_memory().replace(resources={"ranks": 4})

    with gradmesh.Client(cluster.address) as client:
        a, b, c = (client.submit(too_wide.replace(labels={"team": team})) for team in "aba")
        client.cancel(c)

        def listed(**filters):
            return [job.id for job in client.jobs(**filters)]

        assert listed() == listed(owner="anonymous") == [c, b, a]
        assert len(wire.of(api.ListJobsRequest)) == 6
        assert listed(owner="ada") == []
        assert listed(states="cancelled") == [c]
        assert listed(labels={"team": "a"}, states=["queued", "preparing"]) == [a]
        with pytest.raises(gradmesh.BadInputError, match=r"unknown state 'done'; .* queued"):
            listed(states="done")
        assert [worker.name for worker in client.workers()] == ["worker-0", "worker-1"]


def test_a_job_saves_pauses_and_resumes_while_a_rank_is_followed(cluster, client):
    job_id = client.submit(line_in_memory(10**9))
    cluster.wait_for_step(job_id)
    lines = client.logs(job_id, rank=0)
    first_line = next(lines)

    client.checkpoint(job_id)
    wait_for(lambda: client.status(job_id).details.checkpoints, "the checkpoint")
    client.pause(job_id)
    wait_for(lambda: client.status(job_id).state == "paused", "the pause")
    paused_at = client.status(job_id).step
    client.resume(job_id)
    wait_for(lambda: client.status(job_id).step > paused_at, "further steps")
    with pytest.raises(gradmesh.BadInputError):
        client.delete(job_id)
    client.cancel(job_id)
    cluster.assert_only_daemons_left()

    logs = [cluster.output(job_id).directory / f"attempts/{n}/rank-0.log" for n in (2, 3)]
    earlier, latest = (log.read_text().splitlines() for log in logs)
    assert [first_line, *lines] == earlier + latest
    assert list(client.logs(job_id, rank=0, follow=False)) == latest


def test_a_rank_is_followed_from_the_queue_through_attempts_that_pass_between_two_reads():
    logs = {1: b"one\nhalf", 2: b"", 3: "thr\u00e9e\n".encode()}
    latest_attempts = iter([0, 0, 2, 2, 2, 2, 2, 2])

    def read(attempt, offset):
        latest = next(latest_attempts, 3)
        text = logs.get(attempt or latest, b"")[offset : offset + 4]
        return api.ReadLogResponse(text=text, latest_attempt=latest, job_has_ended=latest == 3)

    assert list(rank_lines(read, follow=True)) == ["one", "half", "thr\u00e9e"]


def test_a_job_is_submitted_followed_and_downloaded(cluster, client, tmp_path, capsys):
    # The model's weights take several calls to download.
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
    assert staged_entries(tmp_path) == []


def test_a_file_is_read_by_the_coordinator_with_the_clients_variables(
    client, tmp_path, monkeypatch
):
    (tmp_path / "points").mkdir()
    job = line_job(tmp_path / "points", 2)
    job["data"] |= {"train": "${POINTS}/line.csv", "eval": "../points/line.csv"}
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/line.json").write_text(json.dumps(job, indent="\t"))
    with pytest.raises(gradmesh.BadInputError, match=r"jobs/line.json:3: .*POINTS is not set"):
        client.submit("jobs/line.json")

    monkeypatch.setenv("POINTS", "points")

    assert client.wait(client.submit("jobs/line.json")).step == 2
    uploaded = client.submit("jobs/line.json", upload=True)
    shutil.rmtree(tmp_path / "points")
    assert client.wait(uploaded).step == 2
    assert list(gradmesh.job_file.JobFile.read("jobs/line.json").variables()) == ["POINTS"]


def test_mistakes_are_named(client):
    with pytest.raises(gradmesh.BadInputError, match=r"^train.epoch: unknown key"):
        client.submit(line_in_memory().replace(train={"epoch": 1}))
    with pytest.raises(gradmesh.BadInputError, match="99"):
        client.wait(99)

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
    with pytest.raises(gradmesh.ClusterError, match="not a plain file name"):
        download_folder({"../b": broken}, tmp_path / "models/a")

    assert list((tmp_path / "models").iterdir()) == []
