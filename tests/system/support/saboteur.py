"""The faults of the soak test, and a cluster that is cheap to follow through a thousand of them."""

import os
import re
import signal
import time
from functools import cached_property

from google.protobuf.json_format import MessageToDict

from clusters import Cluster
from gradmesh.connection import Connection
from gradmesh.settings import Settings
from gradmesh.v1 import coordinator_pb2 as api
from harness import wait_for
from outputs import Output
from soak_storage import try_to_signal

COLUMN = r"/train-\w+\.values$"


class SoakCluster(Cluster):
    """Runs on a storage of soak_storage.py, and polls the API instead of starting the CLI."""

    def __init__(self, sandbox, storage):
        super().__init__(sandbox)
        self.storage, self.shell, self.files = storage.path, storage.shell, storage.files
        self._options = ["--worker-timeout", 2, *storage.options]
        self.worker_cache = sandbox.directory / "worker-cache"

    @cached_property
    def connection(self):
        return Connection(Settings(self.address, ca=None, token=None))

    def start_coordinator(self):
        super().start_coordinator(*self._options)

    def add_worker(self, name, slots=1):
        super().add_worker(name, slots, shell=self.shell)

    def status(self, job_id):
        job = self.connection.call("GetJob", api.GetJobRequest(id=job_id), api.Job)
        for large in ["spec", "plan", "layers", "estimate"]:
            job.ClearField(large)
        job.progress.ClearField("evaluations")
        return MessageToDict(job, preserving_proto_field_name=True)

    def listed_workers(self):
        page = self.connection.call(
            "ListWorkers", api.ListWorkersRequest(), api.ListWorkersResponse
        )
        return {worker.name: worker for worker in page.workers}

    def history(self, job_id):
        request = api.ReadLogRequest(id=job_id)
        return self.connection.call("ReadLog", request, api.ReadLogResponse).text.decode()

    def output(self, job_id):
        """Copies the job's folder as it is, which also keeps it for a look after a failure."""
        return Output(self.files.download(f"jobs/{job_id}", self.sandbox.new_path(f"job-{job_id}")))


class Saboteur:
    """Each public method is a kind of fault, and returns only with proof that it has struck."""

    def __init__(self, training, storage, dice):
        self.training, self.cluster = training, training.cluster
        self.storage, self.files, self.dice = storage, storage.files, dice

    def kill_a_rank(self):
        self._await_restart(lambda: self._signal_a_rank(signal.SIGKILL))

    def freeze_a_rank(self):
        self._await_restart(lambda: self._signal_a_rank(signal.SIGSTOP))

    def kill_a_worker(self):
        name = self._any_worker()
        self._await_restart(lambda: self.cluster.workers[name].stop(signal.SIGKILL))
        wait_for(lambda: name not in self.cluster.listed_workers(), "the worker to be dropped")
        self.cluster.add_worker(name)

    def freeze_a_worker(self):
        pid = self.cluster.workers[self._any_worker()].pid
        self._await_restart(lambda: os.kill(pid, signal.SIGSTOP))
        os.kill(pid, signal.SIGCONT)

    def kill_the_coordinator(self):
        assert self.cluster.coordinator.stop(signal.SIGKILL) == -signal.SIGKILL
        self.cluster.start_coordinator()

    def kill_a_rank_in_a_save(self):
        rank = self.dice.randrange(2)
        self._await_restart(lambda: self.storage.signal_in_a_save(rank, signal.SIGKILL))

    def freeze_a_rank_in_a_save(self):
        rank = self.dice.randrange(2)
        self._await_restart(lambda: self.storage.signal_in_a_save(rank, signal.SIGSTOP))

    def kill_the_coordinator_in_a_commit(self):
        self.storage.kill_in_a_commit(self.cluster.coordinator.pid)
        assert self.cluster.coordinator.wait() == -signal.SIGKILL
        self.cluster.start_coordinator()

    def stop_both_daemons(self):
        step = self.training.step
        daemons = [self.cluster.coordinator, *self.cluster.workers.values()]
        for daemon in self.dice.sample(daemons, len(daemons)):
            os.kill(daemon.pid, signal.SIGTERM)
        assert [daemon.wait() for daemon in daemons] == [0] * len(daemons)
        self.cluster.start_coordinator()
        starts = len(self._starts())
        for name in list(self.cluster.workers):
            self.cluster.add_worker(name)
        start = wait_for(lambda: self._starts()[starts:], "the job to start again")[0]
        assert start >= step, "the stop has skipped the checkpoint"

    def fill_the_disk(self):
        self._endure(self.storage.full())

    def lose_the_mount(self):
        self._endure(self.storage.unmounted())

    def fail_s3_requests(self):
        self._endure(self.storage.flaky())

    def lose_the_s3_store(self):
        self._endure(self.storage.away())

    def damage_a_shard(self):
        self._damage_the_newest_checkpoint(
            ".safetensors", [self._flip, self._cut, self.files.remove]
        )

    def damage_a_manifest(self):
        self._damage_the_newest_checkpoint("/manifest.json", [self._flip, self._cut])

    def damage_a_cached_column(self):
        self._spoil_a_column(self.dice.choice([self._zero, self._flip]))

    def clear_a_part_of_the_cache(self):
        self._spoil_a_column(self.files.remove)

    def _signal_a_rank(self, signal_number):
        rank = self.dice.randrange(2)
        pids = self.cluster.sandbox.rank_pids
        wait_for(lambda: try_to_signal(pids().get(rank), signal_number), f"rank {rank}")

    def _any_worker(self):
        return self.dice.choice(self.training.status["workers"])

    def _starts(self):
        history = self.cluster.history(self.training.id)
        return [
            int(step) for step in re.findall(r"running: training .*? at step (\d+) of", history)
        ]

    def _restarts(self):
        return sum(self.training.status.get("restarts_by_cause", {}).values())

    def _await_restart(self, strike):
        before = self._restarts()
        strike()
        wait_for(lambda: self._restarts() > before, "a restart")

    def _endure(self, fault):
        """Keeps a fault of the storage for a while. Sometimes the job must also restart in it."""
        before = self._restarts()
        pid = self.cluster.sandbox.rank_pids().get(self.dice.randrange(2))
        kills, seconds = self.dice.random() < 0.2, self.dice.choice([0, 0.3, 1, 4])
        with fault:
            has_killed = kills and try_to_signal(pid, signal.SIGKILL)
            time.sleep(seconds)
        wait_for(lambda: not has_killed or self._restarts() > before, "a restart")

    def _damage_the_newest_checkpoint(self, ending, ways):
        # A running job could commit a newer checkpoint before it has to load this one.
        job = self.training.id
        self.cluster.cli("pause", job)
        newest = self.cluster.wait_for_state(job, "PAUSED")["checkpoints"][-1]
        folder = f"jobs/{job}/checkpoints/step-{int(newest['step']):09d}"
        keys = [key for key in self.files.keys(folder) if key.endswith(ending)]
        self.dice.choice(ways)(self.dice.choice(keys))
        self.cluster.cli("resume", job)
        warning = f"the checkpoint of step {newest['step']} is damaged"
        self.training.await_warning(warning)
        kept = self.files.keys(folder + ".damaged")
        assert kept
        # As its owner would, the test frees the space of the damaged checkpoint.
        for key in kept:
            self.files.remove(key)

    def _spoil_a_column(self, spoil):
        def times_prepared():
            return self.cluster.history(self.training.id).count("preparing: preparing the data")

        before = times_prepared()
        columns = [key for key in self.files.keys("cache") if re.search(COLUMN, key)]
        # The cache may have several entries for the data, of which the job reads one.
        name = self.dice.choice(columns).rpartition("/")[2]
        for key in columns:
            if key.endswith(name):
                spoil(key)
        # Workers and ranks may have intact copies, so those go too.
        for path in self.cluster.worker_cache.glob("*/*"):
            path.unlink()
        self.kill_a_rank()
        wait_for(lambda: times_prepared() > before, "the data to be prepared again")

    def _flip(self, key):
        contents = bytearray(self.files.read(key))
        contents[self.dice.randrange(len(contents))] ^= 1 << self.dice.randrange(8)
        self.files.write(key, bytes(contents))

    def _cut(self, key):
        contents = self.files.read(key)
        self.files.write(key, contents[: self.dice.randrange(len(contents))])

    def _zero(self, key):
        self.files.write(key, bytes(len(self.files.read(key))))
