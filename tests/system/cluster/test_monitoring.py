"""A real Prometheus runs the files of deploy/, and TensorBoard's readers read the event files."""

import json
import math
import re
import shutil
import signal
import socket
import ssl
import subprocess
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlencode

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from harness import DEADLINE_SECONDS, ROOT, wait_for
from jobs import line_job
from recovery import Training, checkpoint_steps, sturdy_job

CONFIG = ROOT / "deploy/prometheus"
GRAFANA = ROOT / "deploy/grafana"
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in GRAFANA.glob("dashboards/*.json")}
ALERTS = yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"][0]["rules"]
LINGER_SECONDS = 6


@pytest.mark.skipif(
    not shutil.which("promtool"), reason="needs promtool, from Debian's package prometheus"
)
@pytest.mark.parametrize(
    "command",
    [
        # The certificates that the file names exist only in a cluster.
        "check config --syntax-only prometheus.yml",
        "check rules alerts.yml",
        "test rules alerts_test.yml",
    ],
)
def test_promtool(command):
    words = ["promtool", *command.split()]
    subprocess.run(words, cwd=CONFIG, check=True, timeout=DEADLINE_SECONDS)


def test_panels_use_the_provisioned_data_source():
    provisioned = yaml.safe_load((GRAFANA / "provisioning/datasources/gradmesh.yml").read_text())
    (source,) = provisioned["datasources"]

    assert sorted(DASHBOARDS) == ["cluster", "job"]
    for panel in panels():
        assert panel["datasource"] == {"type": source["type"], "uid": source["uid"]}


def panels():
    return [p for board in DASHBOARDS.values() for p in board["panels"] if p["type"] != "row"]


def get(connection, path):
    """Returns the status and the text of the answer."""
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class Prometheus:
    """The server, set up as the manual says, with every interval and every `for` cut short."""

    def __init__(self, cluster):
        folder = cluster.secrets / "prometheus"
        config = (CONFIG / "prometheus.yml").read_text()
        config = config.replace("coordinator.example:7471", cluster.metrics_address)
        (folder / "prometheus.yml").write_text(config.replace("interval: 15s", "interval: 1s"))
        alerts = (CONFIG / "alerts.yml").read_text()
        (folder / "alerts.yml").write_text(re.sub(r"for: \d+m", "for: 0s", alerts))
        # Prometheus does not log which port it got for port 0.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.process = cluster.sandbox.start(
            shutil.which("prometheus"),
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={self.address}",
        )
        self.process.wait_for_log("Server is ready")

    def api(self, path, **parameters):
        connection = HTTPConnection(self.address, timeout=DEADLINE_SECONDS)
        status, text = get(connection, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, f"{parameters}: {text}"
        return json.loads(text)["data"]

    def query(self, expression):
        """Returns (labels, value) for each series."""
        series = self.api("query", query=expression)["result"]
        return [(one["metric"], float(one["value"][1])) for one in series]

    def by(self, label, expression):
        return {labels[label]: value for labels, value in self.query(expression)}

    def value(self, expression):
        ((_, value),) = self.query(expression)
        return value

    def await_data(self, expressions):
        """Waits until each expression has returned series, with only finite values."""
        missing = set(expressions)

        def none_is_missing():
            for expression in sorted(missing):
                values = [value for _, value in self.query(expression)]
                if values and all(map(math.isfinite, values)):
                    missing.remove(expression)
            return not missing

        # The message shows the set as it is by then.
        wait_for(none_is_missing, missing)

    def await_alert(self, name):
        """Waits for the alert to fire, and returns its summary."""

        def firing():
            return [a for a in self.api("alerts")["alerts"] if a["labels"]["alertname"] == name]

        (alert,) = wait_for(firing, name)
        return alert["annotations"]["summary"]


@pytest.fixture
def prometheus(cluster, sandbox):
    """Scrapes `cluster`, which has TLS, three workers and three GPUs."""
    sandbox.use_gpu_doubles(3)
    cluster.secure().start(workers=3, options=["--metrics-linger", LINGER_SECONDS])
    server = Prometheus(cluster)
    yield server
    server.process.stop()


def interpolated(expression, job_id):
    """Returns the expression with its variables filled in, as Grafana would send it."""
    for name, value in {"$job": job_id, "$__rate_interval": "5s", "$__range": "1h"}.items():
        expression = expression.replace(name, str(value))
    return expression


def check_only_certified_clients_get_metrics(cluster, prometheus):
    folder = cluster.secrets / "prometheus"
    stranger, client = (ssl.create_default_context(cafile=folder / "ca.pem") for _ in range(2))
    client.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
    # Prometheus checks the names. Here all addresses are loopback's.
    stranger.check_hostname = client.check_hostname = False
    pages = [(address, "/metrics") for address in prometheus.by("instance", "up")]
    for address, path in [*pages, (cluster.metrics_address, "/targets")]:
        assert get(HTTPSConnection(address, context=client, timeout=60), path)[0] == 200
        for connection in (
            HTTPSConnection(address, context=stranger, timeout=60),
            HTTPConnection(address, timeout=60),
        ):
            with pytest.raises((ssl.SSLError, ConnectionError, HTTPException)):
                get(connection, path)


def check_every_query_returns_data(prometheus, job_id, job_name):
    queries = [target["expr"] for panel in panels() for target in panel["targets"]]
    unconditional = [re.fullmatch(r"(.*) (?:>|==) [\d.]+", rule["expr"])[1] for rule in ALERTS]
    prometheus.await_data(interpolated(query, job_id) for query in queries + unconditional)

    (variable,) = DASHBOARDS["job"]["templating"]["list"]
    query = re.fullmatch(r"query_result\((.*)\)", variable["query"])[1]
    (title,) = prometheus.by("title", interpolated(query, job_id))
    choice = re.search(variable["regex"].strip("/").replace("(?<", "(?P<"), f'{{title="{title}"}}')
    assert choice.groupdict() == {"value": str(job_id), "text": f"{job_id} {job_name}"}


def check_values(prometheus, output):
    value, by = prometheus.value, prometheus.by
    assert by("state", "gradmesh_slots") == {"busy": 2, "free": 0}
    assert by("state", "gradmesh_gpus")["busy"] == 2
    assert by("user", "gradmesh_user_slots") == {"alice": 2}
    assert by("user", "gradmesh_user_quota_slots") == {"alice": 3}
    assert set(by("gpu", "gradmesh_gpu_utilization_ratio").values()) == {0.4}
    assert value("sum(gradmesh_job_restarts_total)") == 0
    assert 0 < value("gradmesh_job_useful_ratio") <= 1
    assert value("gradmesh_job_slowest_rank") in {0, 1}
    assert value("gradmesh_job_slowest_rank_ratio") >= 1
    assert value("gradmesh_job_checkpoint_step") % 100 == 0

    # One query, so that all are of one scrape.
    job = by("__name__", '{__name__=~"gradmesh_job_(step|loss|learning_rate|rows_per_second)"}')
    step = int(job["gradmesh_job_step"])
    steps = wait_for(lambda: len(found := output.steps) >= step and found, f"step {step}")[:step]
    assert job["gradmesh_job_loss"] == pytest.approx(steps[-1]["loss"])
    assert job["gradmesh_job_learning_rate"] == pytest.approx(learning_rate(step))
    speed = 24 / np.mean([record["seconds"] for record in steps[-200:]])
    assert speed / 4 < job["gradmesh_job_rows_per_second"] < speed * 4

    for rank in range(2):
        series = prometheus.query(f'{{rank="{rank}"}}')
        own = {labels.get("phase", labels["__name__"]): number for labels, number in series}
        phases = [own[labels["phase"]] for labels, _ in series if "phase" in labels]
        assert len(phases) == 6
        assert min(phases) > 0, own
        step = int(own["gradmesh_rank_steps_total"])
        wait_for(lambda step=step: len(output.steps) >= step, f"step {step}")
        wall_time = sum(record["seconds"] for record in output.steps[:step])
        assert sum(phases) == pytest.approx(wall_time, rel=0.2), own
        assert own["gradmesh_rank_sent_bytes_total"] > step
        assert 1e7 < own["gradmesh_rank_memory_bytes"] < 1e10


def learning_rate(step):
    """Returns the learning rate of `sturdy_job` at a step."""
    return 0.003 * 0.9 ** ((step - 1) / 1000)


def test_prometheus_follows_a_secure_cluster(cluster, prometheus, tmp_path):
    alice = cluster.add_user("alice", "--quota", 3)
    cluster.workers["worker-2"].stop(signal.SIGKILL)
    wait_for(lambda: "worker-2" not in cluster.listed_workers(), "the worker to be dropped")
    job_id = cluster.submit(sturdy_job(tmp_path) | {"name": "pairs é"}, env=alice)
    cluster.wait_for_step(job_id)

    found = {"worker-0": 1, "worker-1": 1}
    wait_for(lambda: prometheus.by("worker", 'up{host!=""}') == found, "both workers' targets")
    assert prometheus.await_alert("GradmeshWorkerLost") == "Worker worker-2 is lost"
    check_only_certified_clients_get_metrics(cluster, prometheus)
    check_every_query_returns_data(prometheus, job_id, "pairs é")
    check_values(prometheus, cluster.output(job_id))

    cluster.cancel(job_id)
    prometheus.await_data([f'gradmesh_job_info{{job_id="{job_id}", state="cancelled"}}'])
    diverging = line_job(tmp_path, 1000) | {"optimizer": {"sgd": {"learning_rate": 100}}}
    failed = cluster.submit(diverging)
    summary = prometheus.await_alert("GradmeshLossNotFinite")
    assert summary == f"The loss of job {failed} (line) is not finite"

    expired = 'absent({job_id!=""}) and on () up{job="gradmesh-coordinator"} == 1'
    prometheus.await_data([expired])

    cluster.stop()
    assert cluster.metrics_address in prometheus.await_alert("GradmeshCoordinatorDown")


def read_as_scripts_do(folder):
    """Returns {tag: [(step, value)]}."""
    reader = event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()
    tags = reader.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in tags}


def read_as_the_server_does(folder):
    """Returns the same from the server's reader, which has its own rule for undone steps."""
    reader = plugin_event_accumulator.EventAccumulator(str(folder), None, {"scalars": 0}).Reload()
    return {
        tag: [(event.step, event.tensor_proto.float_val[0]) for event in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def steps_ever_written(folder):
    files = sorted(folder.glob("events.out.tfevents.*"))
    events = [event for path in files for event in LegacyEventFileLoader(str(path)).Load()]
    return [event.step for event in events for value in event.summary.value if value.tag == "loss"]


def test_tensorboard_reads_each_step_once_after_a_recovery(cluster, tmp_path):
    training = Training(cluster.start(), sturdy_job(tmp_path) | {"checkpoint": {"on_best": False}})
    output, folder = training.output, training.output.directory / "tensorboard"
    training.await_ranks(2)
    cluster.cli("checkpoint", training.id)
    (saved,) = checkpoint_steps(output)
    wait_for(lambda: saved + 60 in steps_ever_written(folder), "steps and an evaluation to undo")

    training.signal_rank(1)

    training.await_restart()
    wait_for(lambda: steps_ever_written(folder).count(saved + 60) == 2, "the steps to be repeated")
    cluster.cancel(training.id)
    cluster.stop()

    want = {"loss": [(record["step"], np.float32(record["loss"])) for record in output.steps]}
    for record in output.records:
        for name, value in record.get("eval", {}).items():
            want.setdefault(f"eval/{name}", []).append((record["step"], np.float32(value)))
    steps = [record["step"] for record in output.steps]
    for read in (read_as_scripts_do, read_as_the_server_does):
        got = read(folder)
        assert got.keys() == want.keys() | {"learning_rate", "gradient_norm", "rows_per_second"}
        assert {tag: got[tag] for tag in want} == want, read.__name__
        assert got["learning_rate"] == [(s, pytest.approx(learning_rate(s))) for s in steps]
        assert [step for step, _ in got["gradient_norm"]] == steps[::10]
        assert all(0 < v < math.inf for _, v in got["gradient_norm"] + got["rows_per_second"])
