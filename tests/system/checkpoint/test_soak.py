"""Jobs are hit by one fault after another, and each ends with the bits of an undisturbed run.

GRADMESH_FAULTS says how many faults there are in all, by default those of SHORT_RUN. They are
dealt to GRADMESH_CLUSTERS clusters, half of them on a disk and half on S3. GRADMESH_SEED says which
faults, and GRADMESH_FAULT_KINDS, with commas, limits them to some methods of Saboteur.
"""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress

import pytest

from faulty_proxy import FaultyProxy
from harness import wait_for
from recovery import Injector, Training, sturdy_job
from saboteur import Saboteur, SoakCluster
from soak_storage import DiskStorage, S3Storage, can_mount

ALL_KINDS = [name for name in vars(Saboteur) if not name.startswith("_")]
SEED = int(os.environ.get("GRADMESH_SEED", "1"))
CLUSTERS = [
    f"{['disk', 's3'][number % 2]}-{number}"
    for number in range(int(os.environ.get("GRADMESH_CLUSTERS", "2")))
]
ONLY_ON = {
    "fill_the_disk": "disk",
    "lose_the_mount": "disk",
    "fail_s3_requests": "s3",
    "lose_the_s3_store": "s3",
}

# These faults seldom restart the ranks, which is most of the cost of the others.
CHEAP = {*ONLY_ON, "kill_the_coordinator", "kill_the_coordinator_in_a_commit"}
SHORT_RUN = [*sorted(CHEAP), "kill_a_rank_in_a_save", "damage_a_manifest"]
DEFAULT_KINDS = ALL_KINDS if "GRADMESH_FAULTS" in os.environ else SHORT_RUN
KINDS = os.environ.get("GRADMESH_FAULT_KINDS", ",".join(DEFAULT_KINDS)).split(",")
FAULTS = int(os.environ.get("GRADMESH_FAULTS", len(KINDS)))


def deal_faults():
    """Returns each cluster's faults. Each kind comes once, and then cheap ones thrice as often."""
    assert set(KINDS) <= set(ALL_KINDS), f"the kinds of fault are {ALL_KINDS}"
    dice = random.Random(SEED)
    takers = {
        kind: [name for name in CLUSTERS if name.startswith(ONLY_ON.get(kind, ""))]
        for kind in KINDS
        if can_mount() or ONLY_ON.get(kind) != "disk"
    }
    kinds = [kind for kind in takers if takers[kind]]
    weighted = kinds + 2 * [kind for kind in kinds if kind in CHEAP]
    deck = dice.sample(kinds, len(kinds))
    while kinds and len(deck) < FAULTS:
        deck += dice.sample(weighted, len(weighted))
    hands = {name: [] for name in CLUSTERS}
    for kind in deck[:FAULTS]:
        min((hands[name] for name in takers[kind]), key=len).append(kind)
    return hands


def await_progress(training, beyond):
    """Returns the step of a job that trains again. A failure before that would cause a back-off."""

    def step():
        status = training.status
        reached = int(status.get("progress", {}).get("last_step", {}).get("step", 0))
        return status["state"] == "RUNNING" and reached > beyond and reached

    return wait_for(step, f"a step after {beyond}")


@pytest.mark.parametrize("name", CLUSTERS)
def test_a_job_hit_by_many_faults_ends_with_the_same_bits(name, sandbox, request):
    if not (faults := deal_faults()[name]):
        pytest.skip("none of the chosen faults is for this cluster")
    dice = random.Random(f"{SEED} {name}")
    injector = Injector(sandbox)
    # Ranks sleep through most of each step and each wait, and so leave the cores to the restarts.
    injector.arm("backward", "slow 0.06", "--rank")
    sandbox.environment["OMPI_MCA_threads_pthreads_nanosleep_time"] = "2000000"
    job = sturdy_job(
        sandbox.directory,
        checkpoint={"every_steps": 10},
        recovery={"hang_timeout": 2, "max_retries": 100},
    )

    with ExitStack() as stack:
        if name.startswith("disk"):
            storage = stack.enter_context(DiskStorage(sandbox, injector, dice))
        else:
            server = request.getfixturevalue("object_store")
            proxy = stack.enter_context(FaultyProxy(server.address))
            storage = S3Storage(sandbox, request.getfixturevalue("bucket"), proxy, dice)
        cluster = SoakCluster(sandbox, storage)
        stack.callback(cluster.stop)
        training = Training(cluster.start(workers=3), job)
        saboteur = Saboteur(training, storage, dice)
        place, seconds = "before the first fault", Counter()
        try:
            step = await_progress(training, beyond=10)
            for number, kind in enumerate(faults, 1):
                place, start = f"in or after fault {number} of {len(faults)}, {kind}", time.time()
                with (sandbox.directory / "faults.log").open("a") as log:
                    print(time.strftime("%FT%TZ", time.gmtime()), number, kind, step, file=log)
                time.sleep(dice.uniform(0, 0.05))
                getattr(saboteur, kind)()
                # The first new steps may be the late report of an attempt that has since failed.
                step = await_progress(training, max(step, training.step))
                step = await_progress(training, step + dice.randrange(3))
                seconds[kind] += time.time() - start
            place = "after the last fault"
            causes = training.status.get("restarts_by_cause", {})
            injector.disarm("backward")
            steps = len(training.assert_ends_as_if_undisturbed().steps)
        except Exception as error:
            error.add_note(f"Seed {SEED}, cluster {name}, {place}. Logs: {sandbox.directory}")
            with suppress(OSError):
                log = (training.output.directory / "job.log").read_text()
                error.add_note("".join(log.splitlines(keepends=True)[-15:]))
            raise

    print(f"{len(faults)} faults in {steps} steps; restarts: {causes}")
    for kind, count in sorted(Counter(faults).items()):
        print(f"{count:5} {kind}, {seconds[kind] / count:.1f} s each")
