"""Starts the cluster that the benchmarks measure, and times calls to it."""

import os
import re
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from bench.setups import DEADLINE_SECONDS, GRADMESH, BenchmarkError, wait_for
from gradmesh.v1 import coordinator_pb2 as api

PROGRAMS = Path(GRADMESH).parent


class Cluster:
    """A secure coordinator on loopback, and a client that acts as its administrator."""

    def __init__(self, folder: Path, held: ExitStack, can_freeze: bool = False) -> None:
        """With `can_freeze`, the coordinator runs under the tests' fault injector."""
        self.folder, self._held = folder, held
        self._secrets, self._storage = folder / "secrets", folder / "storage"
        (folder / "data").mkdir()
        (folder / "faults").mkdir()
        (folder / "data/line.csv").write_text("x,y\n1,3\n2,5\n")
        init = [f"--storage={self._storage}", f"--allow-root={folder}/data", "--host=127.0.0.1"]
        subprocess.check_output([GRADMESH, "init", self._secrets, *init])
        injector = PROGRAMS.parent / "tests/doubles/libfault_injector.so"
        faults = {"LD_PRELOAD": str(injector), "FAULT_DIRECTORY": str(folder / "faults")}
        log = self._start(
            PROGRAMS / "gradmesh-coordinator",
            f"--config={self._secrets}/coordinator/coordinator.toml",
            *("--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"),
            env=os.environ | faults if can_freeze else None,
        )
        wait_for(lambda: re.search(r"listening on \S+\n", log.read_text()), "the coordinator")
        self._address = re.findall(r"listening on (\S+)", log.read_text())[0]
        self._metrics_address = re.findall(r"serving metrics on (\S+)", log.read_text())[0]
        credentials = grpc.composite_channel_credentials(
            grpc.ssl_channel_credentials((self._secrets / "admin/ca.pem").read_bytes()),
            grpc.access_token_call_credentials((self._secrets / "admin/token").read_text().strip()),
        )
        options = [("grpc.enable_http_proxy", 0)]
        self._channel = held.enter_context(grpc.secure_channel(self._address, credentials, options))

    def add_simulated_workers(self, count: int) -> None:
        program = PROGRAMS.parent / "tests/simulated_workers"
        options = [f"--storage={self._storage}", f"--count={count}"]
        # These workers stand for other hosts, so they get only the time that this host can spare.
        self._start(Path("nice"), "-n19", str(program), *self._as_worker(), *options)

    def add_real_worker(self) -> None:
        options = ["--slots=2", "--threads-per-slot=1", "--metrics-listen=off"]
        log = self._start(PROGRAMS / "gradmesh-worker", *self._as_worker(), *options)
        wait_for(lambda: "joined" in log.read_text(), "the real worker")

    def call(self, method: str, request: Any, answer: Any = api.Job) -> Any:
        path = f"/gradmesh.v1.Coordinator/{method}"
        send = self._channel.unary_unary(path, type(request).SerializeToString, answer.FromString)
        return send(request, timeout=DEADLINE_SECONDS)

    def submit(self, text: str) -> int:
        file = api.JobText(text=text, path=f"{self.folder}/data/job.yaml")
        return int(self.call("SubmitJob", api.SubmitJobRequest(file=file)).id)

    def status(self, job_id: int) -> Any:
        return self.call("GetJob", api.GetJobRequest(id=job_id))

    def cancel(self, job_id: int) -> Any:
        return self.call("CancelJob", api.CancelJobRequest(id=job_id))

    def scrape(self) -> bytes:
        """Reads /metrics over a new connection, with Prometheus's certificate."""
        folder = self._secrets / "prometheus"
        context = ssl.create_default_context(cafile=folder / "ca.pem")
        context.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
        with closing(
            HTTPSConnection(self._metrics_address, timeout=DEADLINE_SECONDS, context=context)
        ) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read()

    @contextmanager
    def frozen_storage(self) -> Iterator[None]:
        """Makes the coordinator's calls on its storage hang, those of its database included."""
        switch = self.folder / "faults/storage"
        switch.with_suffix(".new").write_text(f"hang\n\n{self._storage}\n")
        switch.with_suffix(".new").rename(switch)
        try:
            yield
            if not switch.with_suffix(".fired").exists():
                raise BenchmarkError("no call on the storage has hung")
        finally:
            switch.unlink()

    def list_all(self, kind: str) -> list[Any]:
        request, items = getattr(api, f"List{kind}Request")(), []
        while True:
            page = self.call(f"List{kind}", request, getattr(api, f"List{kind}Response"))
            items += getattr(page, kind.lower())
            request.page_token = page.next_page_token
            if not request.page_token:
                return items

    def _as_worker(self) -> list[str]:
        folder = self._secrets / "worker"
        secrets = [f"--ca={folder}/ca.pem", f"--token-file={folder}/token"]
        return [f"--coordinator={self._address}", *secrets]

    def _start(self, program: Path, *arguments: str, env: dict[str, str] | None = None) -> Path:
        log = self.folder / f"{program.name}.log"
        with log.open("w") as errors:
            process = self._held.enter_context(
                subprocess.Popen([program, *arguments], stderr=errors, env=env)
            )
        self._held.callback(process.terminate)
        return log


def timed(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def print_latency(name: str, seconds: list[float]) -> None:
    median, tail, worst = 1000 * np.percentile(seconds, [50, 99, 100])
    print(
        f"{name}: median {median:.1f} ms, 99th percentile {tail:.1f} ms, "
        f"worst {worst:.1f} ms, of {len(seconds):,} calls",
        flush=True,
    )
