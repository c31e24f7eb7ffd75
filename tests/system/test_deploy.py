"""The real programs, with the commands and settings of deploy/, each on a host of its own."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from harness import DEADLINE_SECONDS, GRADMESH, ROOT, assert_mentions, bound, wait_for
from jobs import endless_job, line_job

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/gradmesh"
EVERYTHING = "--set=dataClaim=data,monitoring.operator=true,monitoring.dashboards=true"


def output_of(tool, *arguments):
    path = shutil.which(tool, path=os.environ.get("GRADMESH_DEPLOY_TOOLS"))
    if not path:
        pytest.skip(f"needs {tool}, which ./dev test installs")
    return subprocess.check_output([path, *arguments], text=True, timeout=DEADLINE_SECONDS)


def relocated(text, folders):
    """With each absolute path of `folders` replaced by its stand-in."""
    starts = "|".join(map(re.escape, folders))
    return re.sub(rf"(?<![\w/])({starts})\b", lambda match: str(folders[match[1]]), text)


class Site:
    """Hosts on which `name` is the first of them, and the cluster's programs are on the PATH."""

    def __init__(self, cluster, network, name):
        self.cluster, self.network = cluster, network
        self.hosts_file = cluster.sandbox.directory / "hosts"
        self.hosts_file.write_text(f"127.0.0.1 localhost\n{network.add_host('head')} {name}\n")
        cluster.sandbox.environment["PATH"] = f"{GRADMESH.parent}:{os.defpath}"
        cluster.address = f"{name}:7470"
        cluster.shell = self.shell("head")

    def shell(self, host):
        return [*self.network.shell_of(host), *bound(self.hosts_file, "/etc/hosts")]

    def start(self, host, words, folders):
        words = [relocated(word, folders) for word in words]
        return self.cluster.sandbox.start("/usr/bin/env", *words, shell=self.shell(host))

    def start_coordinator(self, words, folders):
        self.cluster.coordinator = self.start("head", words, folders)
        self.cluster.coordinator.wait_for_log("listening on")

    def add_worker(self, host, words, folders):
        self.network.add_host(host)
        self.cluster.workers[host] = self.start(host, words, folders)
        wait_for(lambda: host in self.cluster.listed_workers(), f"{host} to join")

    def assert_listens(self, host, port):
        probe = f"import socket; socket.create_connection(('127.0.0.1', {port})).close()"
        subprocess.run([*self.shell(host), sys.executable, "-c", probe], check=True)


@pytest.fixture
def stopped_first(network, cluster):
    """The cluster, which stops while its network is still there."""
    return cluster


def unit(role):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(DEPLOY / f"systemd/gradmesh-{role}.service")
    return parser["Service"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_units(tmp_path):
    for path in DEPLOY.glob("systemd/*.service"):
        text = relocated(path.read_text(), {"/opt/gradmesh/bin": GRADMESH.parent})
        (tmp_path / path.name).write_text(text)
    verify = subprocess.run(
        ["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True
    )
    # An unknown key is only a warning.
    assert (verify.returncode, "gradmesh" in verify.stderr) == (0, False), verify.stderr


def test_the_commands_of_the_units_make_a_cluster(stopped_first, network, tmp_path):
    site = Site(stopped_first, network, "head.example.com")
    cluster = site.cluster.secure()
    folders = {
        "/opt/gradmesh/bin": GRADMESH.parent,
        "/etc/gradmesh": cluster.secrets,
        "/var/lib/gradmesh": tmp_path,
    }
    examples = {r: (DEPLOY / f"systemd/{r}.toml").read_text() for r in ("coordinator", "worker")}
    for role, text in examples.items():
        with (cluster.secrets / role / f"{role}.toml").open("a") as file:
            file.write(relocated(text, folders))

    site.start_coordinator(shlex.split(unit("coordinator")["ExecStart"]), folders)
    site.add_worker("node", shlex.split(unit("worker")["ExecStart"]), folders)

    assert len(cluster.output(cluster.submit(line_job(tmp_path, 3), "--wait")).steps) == 3
    assert (tmp_path / "coordinator.db").exists()
    drain = tomllib.loads(examples["worker"])["drain-timeout"]
    assert drain < int(unit("worker")["TimeoutStopSec"])


def rendered(*options):
    documents = yaml.safe_load_all(output_of("helm", "template", "lab", CHART, *options))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents if each}


def test_the_chart_brings_alerts_dashboards_and_a_policy():
    output_of("helm", "lint", "--strict", CHART, EVERYTHING)
    chart = rendered(EVERYTHING)

    alerts = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())
    assert chart["PrometheusRule", "lab"]["spec"] == alerts
    dashboards = chart["ConfigMap", "lab-dashboards"]["data"]
    assert {name: json.loads(text) for name, text in dashboards.items()} == {
        path.name: json.loads(path.read_text()) for path in DEPLOY.glob("grafana/dashboards/*")
    }
    for role in ("coordinator", "worker"):
        labels = chart["StatefulSet", f"lab-{role}"]["spec"]["template"]["metadata"]["labels"]
        assert chart["PodMonitor", f"lab-{role}"]["spec"]["selector"]["matchLabels"] == labels
    policy = chart["NetworkPolicy", "lab-worker"]["spec"]
    assert policy["podSelector"]["matchLabels"] == labels
    assert policy["ingress"][0]["from"] == [{"podSelector": policy["podSelector"]}]


def test_the_pods_of_the_chart_train_drain_and_restart(stopped_first, network, tmp_path):
    chart = rendered(EVERYTHING, "--set=workers.extraArgs={--slots=1,--threads-per-slot=1}")
    site = Site(stopped_first, network, chart["Service", "lab"]["metadata"]["name"])
    cluster = site.cluster.secure()
    head, worker = (
        chart["StatefulSet", f"lab-{role}"]["spec"]["template"]["spec"]
        for role in ("coordinator", "worker")
    )

    def mounts(pod, container):
        """A secret is a folder of `init`, and any other volume a folder of its name."""
        secrets = {v["name"]: v["secret"]["secretName"] for v in pod["volumes"] if "secret" in v}
        folders = {}
        for mount in container["volumeMounts"]:
            role = secrets.get(mount["name"], "").removeprefix("gradmesh-")
            folder = cluster.secrets / role if role else tmp_path / mount["name"]
            folder.mkdir(exist_ok=True)
            folders[mount["mountPath"]] = folder
        return folders

    def assert_probes_pass(host, container):
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for kind in ("startupProbe", "livenessProbe"):
            site.assert_listens(host, ports[container[kind]["tcpSocket"]["port"]])

    def start_coordinator():
        (first,), (container,) = head["initContainers"], head["containers"]
        assert site.start("head", first["command"], mounts(head, first)).wait() == 0
        site.start_coordinator(container["args"], mounts(head, container))
        assert_probes_pass("head", container)

    start_coordinator()
    (container,) = worker["containers"]
    for host in ("lab-worker-0", "lab-worker-1"):
        site.add_worker(host, container["args"], mounts(worker, container))
        assert_probes_pass(host, container)
    ada = cluster.add_user("ada")
    doctor = cluster.cli("doctor", "--on-cluster", env=ada)
    assert_mentions(doctor.stdout, "ranks use 10.77.0.3", "among 2 ranks on 2 workers")

    job_id = cluster.submit(endless_job(tmp_path / "data"), "--ranks=2", env=ada)
    cluster.wait_for_step(job_id)
    assert cluster.workers["lab-worker-1"].stop() == 0
    assert cluster.coordinator.stop() == 0
    start_coordinator()

    status = json.loads(cluster.cli("status", job_id, "--json", env=ada).stdout)
    assert status["restarts_by_cause"] == {"drained": 1}
    assert int(status["checkpoints"][-1]["step"]) == len(cluster.output(job_id).steps)


def test_the_services_of_the_compose_file_make_a_cluster(stopped_first, network, tmp_path):
    file = DEPLOY / "docker/compose.yaml"
    services = json.loads(output_of("docker-compose", "-f", file, "config", "--format=json"))
    services = services["services"]
    (alias,) = services["coordinator"]["networks"]["default"]["aliases"]
    site = Site(stopped_first, network, alias)
    cluster = site.cluster
    folders = {each["target"]: tmp_path / each["source"] for each in services["init"]["volumes"]}
    cluster.secrets = folders["/secrets"]

    for _ in range(2):
        assert site.start("head", services["init"]["command"], folders).wait() == 0
    site.start_coordinator(services["coordinator"]["command"], folders)
    site.add_worker("worker", services["worker"]["command"], folders)

    assert len(cluster.output(cluster.submit(line_job(tmp_path, 3), "--wait")).steps) == 3
    assert f"{alias}:7471" in (DEPLOY / "prometheus/prometheus.yml").read_text()
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    assert all(Path(each["source"]).exists() for each in volumes if each["type"] == "bind")
