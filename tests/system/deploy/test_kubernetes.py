"""The chart's objects on a real API server, which has no nodes and so runs no pod."""

import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess
import uuid
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from pathlib import Path
from signal import SIGKILL

import pytest
import yaml

from deployment import CHART, deploy_tool, output_of, pod_of, rendered
from harness import DEADLINE_SECONDS, assert_mentions, wait_for

ALL_OPTIONS = {
    "imagePullSecrets": [{"name": "registry"}],
    "dataClaim": "data",
    "coordinator": {
        "volume": {"storageClass": "fast"},
        "serviceType": "NodePort",
        "extraArgs": ["--retention-days=90"],
    },
    "workers": {
        "nodeSelector": {"pool": "gpus"},
        "extraArgs": ["--threads-per-slot=1"],
        "extraResources": {"rdma/hca": 1, "hugepages-2Mi": "1Gi"},
        "ipcLock": True,
        "env": {
            "NCCL_NET": "IB",
            "NCCL_BUFFSIZE": 8388608,
            "NCCL_IB_DISABLE": 0,
            "LD_LIBRARY_PATH": {"configMapKeyRef": {"name": "site", "key": "libraries"}},
        },
        "podAnnotations": {"k8s.v1.cni.cncf.io/networks": [{"name": "roce"}], "scrape": False},
        "runtimeClassName": "nvidia",
        "interface": "net1",
        "metricsPort": 17472,
    },
    "monitoring": {"operator": True, "dashboards": True, "labels": {"release": "prometheus"}},
}
# The host's network excludes the network policy, so no one release has both.
ON_HOST_NETWORK = ALL_OPTIONS | {
    "networkPolicy": False,
    "s3": {"url": "s3://lab/runs", "secret": "keys", "dataUrls": ["s3://lab/data"]},
    "serviceAccountName": "default",
    "workers": ALL_OPTIONS["workers"] | {"hostNetwork": True},
}

# The Prometheus operator brings these kinds. The outlines have only the fields that the chart uses.
SECRET_KEY = {"name": str, "key": str}
OPERATOR_KINDS = {
    "PodMonitor": {
        "selector": {"matchLabels": dict},
        "podMetricsEndpoints": [
            {
                **dict.fromkeys(["port", "interval", "scheme"], str),
                "tlsConfig": {
                    "serverName": str,
                    "ca": {"secret": SECRET_KEY},
                    "cert": {"secret": SECRET_KEY},
                    "keySecret": SECRET_KEY,
                },
                "relabelings": [{"targetLabel": str, "replacement": str, "sourceLabels": [str]}],
            }
        ],
    },
    "PrometheusRule": {
        "groups": [
            {
                "name": str,
                "rules": [
                    {"alert": str, "expr": str, "for": str, "labels": dict, "annotations": dict}
                ],
            }
        ]
    },
}


def schema_of(outline):
    if outline is str:
        return {"type": "string"}
    if outline is dict:
        return {"type": "object", "additionalProperties": schema_of(str)}
    if isinstance(outline, list):
        return {"type": "array", "items": schema_of(outline[0])}
    return {"type": "object", "properties": {key: schema_of(outline[key]) for key in outline}}


def plural_of(kind):
    return kind.lower().replace("policy", "policie").replace("class", "classe") + "s"


def definition_of(kind):
    """GRADMESH_OPERATOR_CRDS may name the operator's own folder example/prometheus-operator-crd."""
    group, plural = "monitoring.coreos.com", plural_of(kind)
    if folder := os.environ.get("GRADMESH_OPERATOR_CRDS"):
        return yaml.safe_load(Path(folder, f"{group}_{plural}.yaml").read_text())
    schema = {"openAPIV3Schema": schema_of({"spec": OPERATOR_KINDS[kind]})}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


class ApiServer:
    """kube-apiserver and etcd on loopback."""

    def __init__(self, sandbox):
        self._sandbox, self._processes = sandbox, []
        self._token = uuid.uuid4().hex
        self._key, self._certificate = sandbox.directory / "key", sandbox.directory / "certificate"
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-noenc", "-newkey", "ec", "-subj", "/CN=test"),
                *("-pkeyopt", "ec_paramgen_curve:P-256", "-addext", "subjectAltName=IP:127.0.0.1"),
                *("-keyout", self._key, "-out", self._certificate),
            ],
            check=True,
        )
        self._tls = ssl.create_default_context(cafile=self._certificate)

    def start(self):
        # Another test may take a port between its choice and its use.
        for _ in range(5):
            self._launch()
            wait_for(lambda: self._logs_of_ended() or self._is_ready(), "the API server")
            if not (logs := self._logs_of_ended()):
                return
            assert "address already in use" in logs, logs
            self.stop()
        pytest.fail(logs)

    def stop(self):
        while self._processes:
            self._processes.pop().stop(SIGKILL)

    def request(self, method, path, body=None):
        """Returns the status and the text of the answer."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self._port, context=self._tls, timeout=DEADLINE_SECONDS
        )
        with closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

    def create(self, item, namespace=None, dry_run=False, expect=201):
        """Returns the object as the server has it, or the message with which it is refused."""
        group = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        query = "fieldValidation=Strict" + "&dryRun=All" * dry_run
        path = f"{group}{scope}/{plural_of(item['kind'])}?{query}"
        status, text = self.request("POST", path, item)
        assert status == expect, f"{item['kind']} {item['metadata']['name']}: {text}"
        return json.loads(text) if status == 201 else json.loads(text)["message"]

    def add_namespace(self, name, security_level):
        labels = {"pod-security.kubernetes.io/enforce": security_level}
        self.create(object_of("Namespace", name, {"labels": labels}))
        # No controller runs that would make this account.
        self.create(object_of("ServiceAccount", "default"), name)

    def helm(self, *arguments, values):
        server = {"server": f"https://127.0.0.1:{self._port}"}
        server["certificate-authority"] = str(self._certificate)
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        home = self._sandbox.directory
        (home / "kubeconfig").touch(0o600)
        (home / "kubeconfig").write_text(json.dumps(config))
        # No variable of the developer's may lead Helm to another cluster.
        env = {"HOME": home, "KUBECONFIG": home / "kubeconfig"}
        return output_of("helm", *arguments, "--values=-", input=json.dumps(values), env=env)

    def _launch(self):
        self._port, *ports = free_ports(3)
        clients, peers = (f"http://127.0.0.1:{port}" for port in ports)
        tokens = self._sandbox.new_path("tokens")
        tokens.write_text(f"{self._token},test,test,system:masters\n")
        programs = {
            "etcd": {
                "data-dir": self._sandbox.new_path("etcd"),
                "listen-client-urls": clients,
                "advertise-client-urls": clients,
                "listen-peer-urls": peers,
                "initial-advertise-peer-urls": peers,
                "initial-cluster": f"default={peers}",
                "unsafe-no-fsync": "true",
            },
            "kube-apiserver": {
                "etcd-servers": clients,
                "bind-address": "127.0.0.1",
                "secure-port": self._port,
                # The server would otherwise look for a default route, and refuse loopback.
                "advertise-address": "127.0.0.1",
                "endpoint-reconciler-type": "none",
                "tls-cert-file": self._certificate,
                "tls-private-key-file": self._key,
                "token-auth-file": tokens,
                "anonymous-auth": "false",
                "service-account-issuer": "test",
                "service-account-key-file": self._certificate,
                "service-account-signing-key-file": self._key,
                "service-cluster-ip-range": "10.96.0.0/24",
                "request-timeout": f"{DEADLINE_SECONDS}s",
            },
        }

        def start(name):
            words = [f"--{flag}={value}" for flag, value in programs[name].items()]
            self._processes.append(self._sandbox.start(deploy_tool(name), *words))
            return self._processes[-1]

        # The API server would not wait for etcd as long as a busy machine may take.
        etcd = start("etcd")
        wait_for(lambda: self._logs_of_ended() or "ready to serve" in etcd.stderr, "etcd")
        start("kube-apiserver")

    def _logs_of_ended(self):
        return "".join(each.stderr for each in self._processes if each.returncode is not None)

    def _is_ready(self):
        with suppress(OSError, http.client.HTTPException):
            return self.request("GET", "/readyz")[0] == 200
        return False


def object_of(kind, name, metadata=None, **fields):
    metadata = {"name": name} | (metadata or {})
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata} | fields


def first_pod(chart, role):
    """Returns the pod that the controller of the StatefulSet would ask for."""
    template = deepcopy(pod_of(chart, role))
    for claim in chart["StatefulSet", f"lab-{role}"]["spec"].get("volumeClaimTemplates", []):
        name = claim["metadata"]["name"]
        source = {"persistentVolumeClaim": {"claimName": f"{name}-lab-{role}-0"}}
        template["spec"]["volumes"].append({"name": name} | source)
    return object_of("Pod", f"lab-{role}-0", template["metadata"], spec=template["spec"])


@pytest.fixture
def server(sandbox):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    server = ApiServer(sandbox)
    try:
        server.start()
        yield server
    finally:
        server.stop()


def add_what_the_options_need(server):
    runtime = object_of("RuntimeClass", "nvidia", apiVersion="node.k8s.io/v1", handler="nvidia")
    server.create(runtime)
    for kind in OPERATOR_KINDS:
        server.create(definition_of(kind))

    def are_served():
        _, resources = server.request("GET", "/apis/monitoring.coreos.com/v1")
        return all(plural_of(kind) in resources for kind in OPERATOR_KINDS)

    wait_for(are_served, "the operator's kinds")


def accepted_worker(server, namespace, security_level, values):
    """Has the server check every object and pod of a release, and returns a worker's pod."""
    server.add_namespace(namespace, security_level)
    chart = rendered(values=values)
    for item in [*chart.values(), first_pod(chart, "coordinator")]:
        server.create(item, namespace, dry_run=True)
    return server.create(first_pod(chart, "worker"), namespace, dry_run=True)


def assert_broken_objects_are_refused(server):
    chart = rendered(values=ALL_OPTIONS)

    def refusal(item, status):
        return server.create(item, "options", dry_run=True, expect=status)

    pod = first_pod(chart, "worker")
    pod["spec"]["containers"][0]["resources"]["limits"]["rdma/hca"] = 0.5
    assert_mentions(refusal(pod, 422), "rdma/hca", "must be an integer")
    pod_of(chart, "worker")["spec"]["hostNetworking"] = True
    assert_mentions(refusal(chart["StatefulSet", "lab-worker"], 400), "unknown", "hostNetworking")
    monitor = chart["PodMonitor", "lab-worker"]
    monitor["spec"]["podMetricsEndpoints"][0]["tlsConfig"]["keyFile"] = "key.pem"
    assert_mentions(refusal(monitor, 400), "unknown", "keyFile")


def test_a_real_api_server_accepts_the_chart(server):
    """This is one test so that the server starts once, however tests are spread over processes."""
    add_what_the_options_need(server)

    (worker,) = accepted_worker(server, "defaults", "restricted", {})["spec"]["containers"]
    assert worker["resources"]["requests"]["nvidia.com/gpu"] == "8"

    pod = accepted_worker(server, "options", "privileged", ALL_OPTIONS)
    (worker,) = pod["spec"]["containers"]
    assert pod["spec"]["runtimeClassName"] == "nvidia"
    annotations = pod["metadata"]["annotations"]
    assert json.loads(annotations["k8s.v1.cni.cncf.io/networks"]) == [{"name": "roce"}]
    assert worker["resources"]["requests"]["rdma/hca"] == "1"
    assert "--interface=net1" in worker["args"]
    env = {each["name"]: each.get("value") or each["valueFrom"] for each in worker["env"]}
    for name, value in ALL_OPTIONS["workers"]["env"].items():
        assert env[name] == (value if isinstance(value, dict) else str(value))

    pod = accepted_worker(server, "host", "privileged", ON_HOST_NETWORK)
    assert pod["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    # The scheduler keeps pods with the same port of the host apart.
    assert [port["hostPort"] for port in pod["spec"]["containers"][0]["ports"]] == [17472]

    assert_broken_objects_are_refused(server)

    # An upgrade also fails if an option changes a field that is immutable.
    release = ["lab", CHART, "--namespace=host"]
    first = {"coordinator": ALL_OPTIONS["coordinator"]}
    assert_mentions(server.helm("install", *release, values=first), "NVLink", "will use TCP")
    assert "will use TCP" not in server.helm("upgrade", *release, values=ON_HOST_NETWORK)
