"""Runs a job on two hosts that are network namespaces of this machine, for `bench.scaling`.

Making the namespaces needs root and the `ip` program.
"""

import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.setups import (
    DEADLINE_SECONDS,
    GRADMESH,
    BenchmarkError,
    Run,
    Setup,
    mesh_options,
    read_run,
    wait_for,
)

IP = shutil.which("ip", path="/usr/sbin:/sbin:/usr/bin:/bin")
HEAD = "10.78.0.1"


def can_make_hosts() -> bool:
    return IP is not None and os.geteuid() == 0


@contextmanager
def _two_hosts() -> Iterator[list[list[str]]]:
    """Makes the namespaces, and yields for each the command prefix that runs a program in it."""
    first, second = names = [f"gradmesh-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(command: str) -> None:
        subprocess.run([str(IP), *command.split()], check=True)

    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {first} link add lan type veth peer name lan netns {second}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.78.0.{number}/24 dev lan")
            for interface in ("lo", "lan"):
                ip(f"-n {name} link set {interface} up")
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
        yield [[str(IP), "netns", "exec", name, *named, name] for name in names]


def _run(directory: Path) -> Run:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=directory)))
        hosts = stack.enter_context(_two_hosts())

        def start(host: list[str], role: str, *options: str) -> None:
            program = Path(GRADMESH).with_name(f"gradmesh-{role}")
            config = f"--config={folder}/secrets/{role}/{role}.toml"
            command = [*host, str(program), config, "--metrics-listen=off", *options]
            daemon = stack.enter_context(subprocess.Popen(command, text=True, stderr=log))
            stack.callback(daemon.terminate)

        def cli(*arguments: str) -> None:
            process = subprocess.run(
                [*hosts[0], GRADMESH, *arguments],
                env=os.environ | {"GRADMESH_CONFIG": f"{folder}/secrets/admin/client.toml"},
                capture_output=True,
                text=True,
                timeout=DEADLINE_SECONDS,
            )
            if process.returncode != 0:
                raise BenchmarkError(f"gradmesh {arguments[0]} failed:\n{process.stderr}")

        log = stack.enter_context((folder / "daemons.log").open("w"))
        places = [f"--host={HEAD}", f"--storage={folder}/storage", f"--allow-root={directory}"]
        cli("init", f"{folder}/secrets", *places)
        start(hosts[0], "coordinator")
        wait_for(lambda: "listening on" in (folder / "daemons.log").read_text(), "the coordinator")
        for host in hosts:
            start(host, "worker", "--slots=1", "--threads-per-slot=1")
        cli("submit", str(directory / "job.json"), "--wait", *mesh_options(directory, 2, 1))
        return read_run(folder / "storage/jobs/1")


def on_two_hosts(directory: Path) -> Setup:
    return Setup("gradmesh", "two hosts", lambda: _run(directory), ranks=2)
