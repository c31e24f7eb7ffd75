"""Runs a coordinator and its workers, and calls them through the command line."""

import json

from harness import STACK_DUMP, reserved_port, wait_for
from outputs import Output


class Cluster:
    """A coordinator on free loopback ports, with its workers and a CLI that calls it."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.storage = sandbox.directory / "storage"
        self._port = reserved_port()
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        self.workers = {}
        self.coordinator = None
        # This command prefix puts the coordinator and the CLI on another host.
        self.shell = ()
        # The folder that `gradmesh init` has filled, if the cluster has TLS and tokens.
        self.secrets = None

    def secure(self, *options):
        """Turns on TLS and tokens, before `start`. By default the CLI is the administrator."""
        self.secrets = self.sandbox.directory / "secrets"
        host = self.address.rpartition(":")[0]
        init = ["init", self.secrets, "--host", host, "--storage", self.storage, *options]
        process = self.sandbox.start("gradmesh", *init)
        assert process.wait() == 0, process.stderr
        return self

    def add_user(self, name, *options):
        """Creates an account, and returns the environment in which the CLI acts as it."""
        self.cli("account", name, *options)
        self.cli("token", name, "--out", self.secrets / name)
        return {"GRADMESH_CONFIG": self.secrets / name / "client.toml"}

    def _config(self, folder, name):
        return ("--config", self.secrets / folder / f"{name}.toml") if self.secrets else ()

    def start(self, workers=2, slots=1, options=()):
        """Starts the coordinator with `options`, and workers named worker-0, worker-1, ..."""
        self.start_coordinator(*options)
        for number in range(workers):
            self.add_worker(f"worker-{number}", slots)
        return self

    def start_coordinator(self, *options):
        """Starts the coordinator. A restart keeps the address and the storage."""
        self.coordinator = self.sandbox.start(
            "gradmesh-coordinator",
            *("--storage", self.storage, "--listen", self.address),
            *("--metrics-listen", "127.0.0.1:0", *options),
            *self._config("coordinator", "coordinator"),
            shell=self.shell,
        )
        self.address = self.coordinator.wait_for_log(r"listening on (\S+:\d+)\s")[1]
        self.metrics_address = self.coordinator.wait_for_log(r"serving metrics on (\S+:\d+)\s")[1]

    def add_worker(self, name, slots=1, options=(), shell=()):
        self.workers[name] = self.sandbox.start(
            "gradmesh-worker",
            *("--coordinator", self.address, "--name", name),
            *("--threads-per-slot", 1, "--metrics-listen", "127.0.0.1:0"),
            *self._config("worker", "worker"),
            *(("--slots", slots) if slots else ()),
            *options,
            shell=shell,
        )
        wait_for(lambda: name in self.listed_workers(), f"{name} to join")

    def cli(self, *arguments, expect=0, env=None):
        """Returns the finished Process of one `gradmesh` command."""
        process = self.start_cli(*arguments, env=env)
        assert process.wait() == expect, f"exit status {process.returncode}:\n{process.stderr}"
        assert not STACK_DUMP.search(process.stderr), process.stderr
        return process

    def start_cli(self, *arguments, env=None):
        admin = {"GRADMESH_CONFIG": self.secrets / "admin/client.toml"} if self.secrets else {}
        env = {"GRADMESH_COORDINATOR": self.address} | admin | (env or {})
        return self.sandbox.start("gradmesh", *arguments, env=env, shell=self.shell)

    def submit(self, job, *options, **settings):
        """Submits a job, and returns its id."""
        process = self.cli("submit", self.sandbox.job_file(job), *options, **settings)
        return int(process.stdout.split()[0])

    def cancel(self, job_id):
        """Cancels a job. The request is repeated while a busy disk keeps it from being stored."""

        def is_stored():
            process = self.start_cli("cancel", job_id)
            assert process.wait() == 0 or "not stored yet" in process.stderr, process.stderr
            return process.returncode == 0

        wait_for(is_stored, "the cancel to be stored")

    def status(self, job_id):
        return json.loads(self.cli("status", job_id, "--json").stdout)

    def listed_workers(self):
        listing = json.loads(self.cli("workers", "--json").stdout)
        return {worker["name"]: worker for worker in listing.get("workers", [])}

    def output(self, job_id):
        return Output(self.storage / "jobs" / str(job_id))

    def wait_for_state(self, job_id, state):
        """Returns the job's status once it has `state`. Fails at once if it ends otherwise."""

        def reached():
            job = self.status(job_id)
            assert job["state"] in {state, "QUEUED", "PREPARING", "RUNNING"}, job
            return job["state"] == state and job

        return wait_for(reached, f"job {job_id} to be {state}")

    def wait_for_reason(self, job_id, text):
        wait_for(lambda: text in self.status(job_id).get("reason", ""), f"the reason {text!r}")

    def wait_for_step(self, job_id):
        """Waits for the job's first step. Fails at once if the job ends instead."""

        def has_stepped():
            return self.wait_for_state(job_id, "RUNNING") and self.output(job_id).steps

        wait_for(has_stepped, f"the first step of job {job_id}")

    def assert_only_daemons_left(self):
        self.sandbox.assert_no_process_left(but=[daemon.pid for daemon in self._daemons()])

    def stop(self):
        statuses = [(daemon.stop(), daemon.stderr) for daemon in self._daemons()]
        assert all(status == 0 for status, _ in statuses), statuses

    def __del__(self):
        self._port.close()

    def _daemons(self):
        daemons = [*self.workers.values(), self.coordinator]
        return [daemon for daemon in daemons if daemon and daemon.returncode is None]
