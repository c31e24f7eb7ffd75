"""A job is hit by one fault after another, at seeded times, and ends with the same bits.

GRADMESH_FAULTS says how many, and GRADMESH_SEED which.
"""

import os
import random
import signal
import time
from collections import Counter

from harness import wait_for
from recovery import (
    QUICK_TO_NOTICE,
    Injector,
    Training,
    sturdy_job,
)

FAULTS = int(os.environ.get("GRADMESH_FAULTS", "8"))
SEED = int(os.environ.get("GRADMESH_SEED", "1"))
OPTIONS = ["--worker-timeout", 3]


class Saboteur:
    """Each method returns once its fault has fired and has been noticed."""

    def __init__(self, training, injector, dice):
        self.training, self.cluster = training, training.cluster
        self.injector, self.dice = injector, dice

    def kill_a_rank(self):
        self._await_restart(lambda: self.training.signal_rank(self.dice.randrange(2)))

    def freeze_a_rank(self):
        rank = self.dice.randrange(2)
        self._await_restart(lambda: self.training.signal_rank(rank, signal.SIGSTOP))

    def kill_a_worker(self):
        name = self.dice.choice(self.training.status["workers"])
        self._await_restart(lambda: self.cluster.workers[name].stop(signal.SIGKILL))
        wait_for(lambda: name not in self.cluster.listed_workers(), "the worker to be dropped")
        self.cluster.add_worker(name)

    def freeze_a_worker(self):
        pid = self.cluster.workers[self.dice.choice(self.training.status["workers"])].pid
        self._await_restart(lambda: os.kill(pid, signal.SIGSTOP))
        os.kill(pid, signal.SIGCONT)

    def kill_the_coordinator(self):
        self.cluster.coordinator.stop(signal.SIGKILL)
        self.cluster.start_coordinator(*OPTIONS)

    def kill_a_rank_in_a_save(self):
        call = self.dice.choice(["pwrite", "fsync"])
        process = f"--rank {self.dice.randrange(2)}"
        self._await_restart(lambda: self.injector.arm(call, "kill", process, "/checkpoints/"))
        assert self.injector.struck(call)

    def freeze_a_rank_in_a_save(self):
        self._await_restart(lambda: self.injector.arm("fsync", "stop", "--rank", "/checkpoints/"))
        assert self.injector.struck("fsync")

    def kill_the_coordinator_in_a_commit(self):
        call = self.dice.choice(["pwrite", "fsync", "rename"])
        self.injector.arm(call, "kill", "gradmesh-coordinator", "/checkpoints")
        assert self.cluster.coordinator.wait() == -signal.SIGKILL
        self.cluster.start_coordinator(*OPTIONS)

    def _await_restart(self, strike):
        before = self.training.status.get("restarts", 0)
        strike()
        wait_for(lambda: self.training.status.get("restarts", 0) > before, "a restart")


def test_a_job_hit_by_many_faults_ends_with_the_same_bits(cluster, sandbox, tmp_path):
    dice = random.Random(SEED)
    injector = Injector(sandbox)
    job = sturdy_job(tmp_path, recovery=QUICK_TO_NOTICE)
    training = Training(cluster.start(workers=3, options=OPTIONS), job)
    saboteur = Saboteur(training, injector, dice)
    kinds = [name for name in vars(Saboteur) if not name.startswith("_")]
    faults = dice.sample(kinds * -(-FAULTS // len(kinds)), FAULTS)

    for kind in faults:
        training.await_ranks(2)
        training.await_steps(dice.randrange(300))
        time.sleep(dice.uniform(0, 0.05))
        getattr(saboteur, kind)()

    training.await_ranks(2)
    restarts = training.status["restarts"]
    training.assert_ends_as_if_undisturbed()
    print(f"{len(training.output.steps)} steps, {restarts} restarts, after {dict(Counter(faults))}")
