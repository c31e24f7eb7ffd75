"""Workers that offer parts of GPUs: MIG slices, and shares for several ranks."""

import pytest

from comparisons import assert_same_training, recorded_answers
from harness import CASES, assert_mentions
from jobs import line_job

WHOLE_AND_SLICED = "80000000000,80000000000/2"


@pytest.mark.parametrize(
    ("visible", "offered"),
    [
        (None, ["GPU-0d0b1e", "MIG-1d0b1e0", "MIG-1d0b1e1"]),
        ("1", ["MIG-1d0b1e0", "MIG-1d0b1e1"]),
        ("GPU-1", ["MIG-1d0b1e0", "MIG-1d0b1e1"]),
        ("MIG-1d0b1e1,0", ["MIG-1d0b1e1", "GPU-0d0b1e"]),
    ],
)
def test_a_gpu_in_mig_mode_is_offered_as_its_slices(cluster, sandbox, visible, offered):
    sandbox.use_gpu_doubles(2)
    sandbox.environment["NVML_DOUBLE_GPUS"] = WHOLE_AND_SLICED
    if visible is not None:
        sandbox.environment["CUDA_VISIBLE_DEVICES"] = visible
    cluster.start(workers=0).add_worker("one", slots=None)

    gpus = cluster.listed_workers()["one"]["gpus"]

    assert [gpu["uuid"] for gpu in gpus] == offered
    assert {int(gpu["memory_bytes"]) for gpu in gpus if "MIG" in gpu["uuid"]} == {40_000_000_000}


def test_mig_mode_without_slices_is_named(run, sandbox):
    sandbox.use_gpu_doubles(1, memory="80000000000/0")

    message = run.refused(line_job(sandbox.directory, 1), "--set", "resources.device=cuda")

    assert_mentions(message, "MIG mode and has no slice")


def test_ranks_share_a_gpu_only_when_the_others_are_taken(run, sandbox):
    sandbox.use_gpu_doubles(2)

    result = run(CASES / "recommender/job.yaml", "--ranks", 3, env={"GRADMESH_RANKS_PER_GPU": 2})

    assert_same_training(result, recorded_answers("recommender"))
    gpus = [rank["gpu"] for rank in result.status["ranks"]]
    assert gpus == ["GPU-0d0b1e#0", "GPU-1d0b1e#0", "GPU-0d0b1e#1"]


def test_a_share_has_its_part_of_the_memory(cluster, sandbox):
    sandbox.use_gpu_doubles(1)
    cluster.start(workers=0).add_worker("one", slots=None, options=["--ranks-per-gpu", 4])

    worker = cluster.listed_workers()["one"]

    assert worker["slots"] == 4
    assert [int(gpu["memory_bytes"]) for gpu in worker["gpus"]] == [20_000_000_000] * 4
