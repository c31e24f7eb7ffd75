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

from deployment import CHART, DEPLOY, EVERYTHING, output_of, pod_of, rendered
from harness import GRADMESH, ROOT, assert_mentions, bound, wait_for
from jobs import endless_job, line_job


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

    def start(self, host, words, folders, hidden=()):
        """The program finds the folders of `hidden` empty."""
        words = [relocated(word, folders) for word in words]
        shell = self.shell(host)
        for folder in hidden:
            empty = self.cluster.sandbox.new_path("empty")
            empty.mkdir()
            shell += bound(empty, folder)
        return self.cluster.sandbox.start("/usr/bin/env", *words, shell=shell)

    def start_coordinator(self, words, folders):
        self.cluster.coordinator = self.start("head", words, folders)
        self.cluster.coordinator.wait_for_log("listening on")

    def add_worker(self, host, words, folders, hidden=()):
        self.network.add_host(host)
        self.cluster.workers[host] = self.start(host, words, folders, hidden)
        wait_for(lambda: host in self.cluster.listed_workers(), f"{host} to join")

    def assert_listens(self, host, port):
        probe = f"import socket; socket.create_connection(('127.0.0.1', {port})).close()"
        subprocess.run([*self.shell(host), sys.executable, "-c", probe], check=True)

    def assert_probes_pass(self, host, container):
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for kind in ("startupProbe", "livenessProbe"):
            self.assert_listens(host, ports[container[kind]["tcpSocket"]["port"]])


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
    hidden = relocated(unit("worker")["InaccessiblePaths"].removeprefix("-"), folders)
    assert Path(hidden, "accounts.json").exists()
    site.add_worker("node", shlex.split(unit("worker")["ExecStart"]), folders, [hidden])

    assert len(cluster.output(cluster.submit(line_job(tmp_path, 3), "--wait")).steps) == 3
    assert (tmp_path / "coordinator.db").exists()
    drain = tomllib.loads(examples["worker"])["drain-timeout"]
    assert drain < int(unit("worker")["TimeoutStopSec"])


def mounts_of(pod, container, cluster):
    """A secret is a folder of `init`, and any other volume a folder of its name."""
    secrets = {v["name"]: v["secret"]["secretName"] for v in pod["volumes"] if "secret" in v}
    folders = {}
    for mount in container["volumeMounts"]:
        role = secrets.get(mount["name"], "").removeprefix("gradmesh-")
        folder = cluster.secrets / role if role else cluster.sandbox.directory / mount["name"]
        folder.mkdir(exist_ok=True)
        folders[mount["mountPath"]] = folder
    return folders


def expanded(words, container, fields):
    """Replaces each $(NAME) as the kubelet does, for a pod that has these `fields`."""
    env = {
        each["name"]: each.get("value") or fields.get(each["valueFrom"]["fieldRef"]["fieldPath"])
        for each in container["env"]
    }
    return [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words]


def start_coordinator_pod(site, chart):
    pod = pod_of(chart, "coordinator")["spec"]
    (first,), (container,) = pod["initContainers"], pod["containers"]
    assert site.start("head", first["command"], mounts_of(pod, first, site.cluster)).wait() == 0
    site.start_coordinator(container["args"], mounts_of(pod, container, site.cluster))
    site.assert_probes_pass("head", container)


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
    start_coordinator_pod(site, chart)
    worker = pod_of(chart, "worker")["spec"]
    (container,) = worker["containers"]
    for host in ("lab-worker-0", "lab-worker-1"):
        site.add_worker(host, container["args"], mounts_of(worker, container, cluster))
        site.assert_probes_pass(host, container)
    ada = cluster.add_user("ada")
    doctor = cluster.cli("doctor", "--on-cluster", env=ada)
    assert_mentions(doctor.stdout, "ranks use 10.77.0.3", "among 2 ranks on 2 workers")

    job_id = cluster.submit(endless_job(tmp_path / "data"), "--ranks=2", env=ada)
    cluster.wait_for_step(job_id)
    assert cluster.workers["lab-worker-1"].stop() == 0
    assert cluster.coordinator.stop() == 0
    start_coordinator_pod(site, chart)

    status = json.loads(cluster.cli("status", job_id, "--json", env=ada).stdout)
    assert status["restarts_by_cause"] == {"drained": 1}
    assert int(status["checkpoints"][-1]["step"]) == len(cluster.output(job_id).steps)


def test_the_pods_of_the_chart_share_no_volume_on_s3():
    s3 = {"url": "s3://lab/runs", "secret": "keys", "dataUrls": ["s3://lab/data"]}
    chart = rendered(values={"s3": s3})
    arguments = {}
    for role in ("coordinator", "worker"):
        pod = pod_of(chart, role)["spec"]
        (container,) = pod["containers"]
        assert not [volume for volume in pod["volumes"] if "persistentVolumeClaim" in volume]
        volumes = {volume["name"] for volume in pod["volumes"]} | {"state"}
        assert {mount["name"] for mount in container["volumeMounts"]} <= volumes
        assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
        arguments[role] = set(container["args"])
    assert {"--storage=s3://lab/runs", "--allow-root=s3://lab/data"} <= arguments["coordinator"]
    assert {"--cache=/var/cache/gradmesh/worker", "--cache-limit=50GB"} <= arguments["worker"]


def test_each_pod_has_only_its_own_secret():
    chart = rendered(EVERYTHING)
    for role in ("coordinator", "worker"):
        volumes = pod_of(chart, role)["spec"]["volumes"]
        assert [v["secret"]["secretName"] for v in volumes if "secret" in v] == [f"gradmesh-{role}"]


def test_workers_on_the_network_of_their_nodes_keep_their_names(stopped_first, network, tmp_path):
    workers = {"hostNetwork": True, "metricsPort": 17472, "extraArgs": ["--slots=1"]}
    chart = rendered(values={"workers": workers, "networkPolicy": False})
    site = Site(stopped_first, network, "lab")
    cluster = site.cluster.secure()
    start_coordinator_pod(site, chart)
    pod = pod_of(chart, "worker")["spec"]
    (container,) = pod["containers"]

    addresses = {}
    for number in range(2):
        name, node = f"lab-worker-{number}", f"node-{number}"
        addresses[name] = network.add_host(node)
        # The route to the coordinator starts at an address that is not the node's own.
        network.ip(node, f"address add 10.77.0.{100 + number}/24 dev lan")
        network.ip(node, f"route add 10.77.0.1 dev lan src 10.77.0.{100 + number}")
        fields = {"metadata.name": name, "status.podIP": addresses[name]}
        words = expanded(container["args"], container, fields)
        cluster.workers[name] = site.start(node, words, mounts_of(pod, container, cluster))
        wait_for(lambda: len(cluster.listed_workers()) == len(addresses), f"{name} to join")
        site.assert_probes_pass(node, container)

    assert {name: each["address"] for name, each in cluster.listed_workers().items()} == addresses
    job_id = cluster.submit(line_job(tmp_path, 3), "--ranks=2", "--wait")
    assert len(cluster.output(job_id).steps) == 3


def test_the_chart_refuses_a_policy_that_would_protect_nothing(capfd):
    with pytest.raises(subprocess.CalledProcessError):
        rendered("--set=workers.hostNetwork=true")
    assert_mentions(capfd.readouterr().err, "firewall", "networkPolicy=false")


def test_extra_arguments_replace_those_for_the_network_of_a_node():
    own = ["--name=$(POD_IP)", "--interface=ib0"]
    values = {"workers": {"hostNetwork": True, "extraArgs": own}, "networkPolicy": False}
    (container,) = pod_of(rendered(values=values), "worker")["spec"]["containers"]
    assert [word for word in container["args"] if word.startswith(("--name", "--inter"))] == own


@pytest.mark.parametrize("env", [{}, {"LD_LIBRARY_PATH": "/opt/plugin"}], ids=["image", "values"])
def test_ipc_lock_reaches_the_children_of_a_worker_that_is_not_root(sandbox, env):
    folder = sandbox.temporary
    path = {"PATH": f"{folder}:/usr/sbin:/sbin:{os.defpath}"}
    if os.geteuid() or not all(shutil.which(t, path=path["PATH"]) for t in ("setcap", "setpriv")):
        pytest.skip("needs root, setcap and setpriv")
    if os.statvfs(folder).f_flag & os.ST_NOSUID:
        pytest.skip("needs a temporary folder that honours the capabilities of files")
    status = Path("/proc/self/status").read_text()
    ipc_lock = 1 << 14
    if not int(re.search(r"CapPrm:\s(\w+)", status)[1], 16) & ipc_lock:
        pytest.skip("needs IPC_LOCK")
    folder.chmod(0o755)
    (folder / "tini").symlink_to("/usr/bin/env")
    folders = {"/usr/local/libexec": folder}
    dockerfile = (DEPLOY / "docker/Dockerfile").read_text().replace("\\\n", "")
    step = re.search(r"^RUN (.*setcap .*)", dockerfile, re.MULTILINE)[1]
    subprocess.run(["sh", "-ec", relocated(step, folders)], env=path, check=True)
    libraries = dict(re.findall(r"^ENV (LD_LIBRARY_PATH)=(.*)", dockerfile, re.MULTILINE)) | env
    pod = pod_of(rendered(values={"workers": {"ipcLock": True, "env": env}}), "worker")["spec"]
    (container,) = pod["containers"]

    def capabilities_and_libraries(command):
        """setpriv stands in for the container's runtime, and a shell for the worker."""
        (added,) = container["securityContext"]["capabilities"]["add"]
        runtime = ["setpriv", f"--reuid={pod['securityContext']['runAsUser']}", "--no-new-privs"]
        runtime.append(f"--bounding-set=-all,+{added.lower()}")
        script = "grep CapEff /proc/self/status; printenv LD_LIBRARY_PATH"
        words = [*runtime, *(relocated(word, folders) for word in command), "sh", "-c", script]
        _, mask, found = subprocess.check_output(words, env=path | libraries, text=True).split()
        return int(mask, 16), found

    wanted = libraries["LD_LIBRARY_PATH"]
    assert capabilities_and_libraries(["tini", "--"]) == (0, wanted)
    command = expanded(container["command"], container, {})
    assert capabilities_and_libraries(command) == (ipc_lock, wanted)


def compose_services():
    file = DEPLOY / "docker/compose.yaml"
    return json.loads(output_of("docker-compose", "-f", file, "config", "--format=json"))[
        "services"
    ]


def test_each_service_of_the_compose_file_has_only_its_own_secrets():
    services = compose_services()
    parts = {
        (name, each.get("volume", {}).get("subpath"), each.get("read_only", False))
        for name, service in services.items()
        for each in service["volumes"]
        if each["source"] == "secrets"
    }
    assert parts == {
        ("init", None, False),
        ("coordinator", "coordinator", False),
        ("worker", "worker", True),
        ("prometheus", "prometheus", False),
    }
    assert services["worker"]["ulimits"] == {"memlock": -1}


def test_the_services_of_the_compose_file_make_a_cluster(stopped_first, network, tmp_path):
    services = compose_services()
    (alias,) = services["coordinator"]["networks"]["default"]["aliases"]
    site = Site(stopped_first, network, alias)
    cluster = site.cluster

    def folders(service):
        return {
            each["target"]: tmp_path / each["source"] / each.get("volume", {}).get("subpath", "")
            for each in services[service]["volumes"]
        }

    for _ in range(2):
        assert site.start("head", services["init"]["command"], folders("init")).wait() == 0
    manual = (ROOT / "docs/deploy/docker.md").read_text()
    service, source, copy = re.search(r"docker compose cp (\w+):(\S+) (\S+)", manual).groups()
    cluster.secrets = tmp_path / "copied"
    shutil.copytree(relocated(source, folders(service)), cluster.secrets / copy)
    site.start_coordinator(services["coordinator"]["command"], folders("coordinator"))
    others = [tmp_path / "secrets" / part for part in ("admin", "coordinator", "prometheus")]
    site.add_worker("worker", services["worker"]["command"], folders("worker"), others)

    assert len(cluster.output(cluster.submit(line_job(tmp_path, 3), "--wait")).steps) == 3
    assert f"{alias}:7471" in (DEPLOY / "prometheus/prometheus.yml").read_text()
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    assert all(Path(each["source"]).exists() for each in volumes if each["type"] == "bind")
