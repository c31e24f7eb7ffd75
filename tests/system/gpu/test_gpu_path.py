"""The whole GPU path, from finding GPUs to the saved model, on doubles of the hardware."""

import math
import re
from urllib.request import urlopen

import pytest

from comparisons import assert_same_training, recorded_answers
from harness import CASE_NAMES, CASES, GRADMESH, assert_mentions
from inputs import write_jsonl
from jobs import ID, NUMBER, endless_job, layer, line_job, loss, make_job


def device_counts(result):
    """Returns the counters of each rank's strict device, such as its copies and waits."""
    logs = sorted(result.directory.glob("attempts/2/rank-*.log"))
    lines = [re.search(r"strict device: (.*)", log.read_text())[1] for log in logs]
    return [{name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", line)} for line in lines]


@pytest.mark.parametrize("mesh", ["data=1", "model=3", "data=2,model=2"])
@pytest.mark.parametrize("case", CASE_NAMES)
def test_case_gives_the_recorded_answers(run, sandbox, case, mesh):
    sandbox.use_gpu_doubles(4)

    result = run(CASES / case / "job.yaml", "--mesh", mesh)

    assert_same_training(result, recorded_answers(case))
    assert result.status["plan"]["device"] == "CUDA"
    gpus = [rank["gpu"] for rank in result.status["ranks"]]
    assert len(set(gpus)) == len(gpus) == len(device_counts(result))
    for rank in result.status["ranks"]:
        weights = sum(4 * math.prod(map(int, shard.get("shape", []))) for shard in rank["shards"])
        assert int(rank["peak_device_memory_bytes"]) >= weights


@pytest.mark.parametrize("case", CASE_NAMES)
def test_a_steady_step_copies_only_its_loss_and_never_waits(run, sandbox, case):
    sandbox.use_gpu_doubles(4)

    def counts_after(steps):
        settings = ["train.epochs=null", f"train.steps={steps}", "eval.every_steps=1000"]
        options = [word for setting in settings for word in ("--set", setting)]
        return device_counts(run(CASES / case / "job.yaml", "--mesh", "data=2,model=2", *options))

    short, long = counts_after(4), counts_after(10)

    assert len(short) == 4
    for before, after in zip(short, long, strict=True):
        assert after["copies_to_host"] - before["copies_to_host"] == 6
        assert after["waits"] == before["waits"]
        assert after["staged_copies"] - before["staged_copies"] >= 6


def masked_job(folder):
    """Returns a job with what the cases lack: dropout, a GRU, masks, Lamb and lazy updates."""
    words = [[1 + (row * step) % 9 for step in range(1 + row % 5)] for row in range(23)]
    labels = [[word % 2 for word in row] for row in words]
    write_jsonl(folder / "train.jsonl", {"words": words, "y": labels})
    metrics = ["auc", "precision", "recall", "accuracy", "rmse"]
    return make_job(
        {"words": ID, "y": ID},
        [
            layer("embedding", "table", "words", output_dim=8, mask_zero=True),
            layer("dropout", "drop", "table", rate=0.3),
            layer("gru", "rnn", "drop", units=5, return_sequences=True),
            layer("dense", "out", "rnn", units=1, activation="sigmoid"),
        ],
        [loss("binary_crossentropy", "out", metrics=metrics)],
        data={"eval": "train.jsonl"},
        optimizer={"lamb": {}, "global_clipnorm": 0.1, "sparse_updates": "lazy"},
        train={"batch_size": 8, "epochs": 2, "micro_batch_size": 2},
    )


def test_a_gpu_gives_the_numbers_of_a_cpu_and_evaluates_without_waiting(run, sandbox):
    sandbox.use_gpu_doubles(2)
    job = masked_job(sandbox.directory)

    on_cpu = run(job, "--set", "resources.device=cpu")
    on_gpus = run(job, "--ranks", 2)
    in_more_batches = run(job, "--ranks", 2, "--set", "eval.batch_size=3")

    assert on_cpu.status["plan"].get("device", "CPU") == "CPU"
    assert "on 2 GPUs" in on_gpus.stderr
    assert_same_training(on_gpus, on_cpu)
    for name in ["waits", "copies_to_host"]:
        assert device_counts(in_more_batches)[0][name] == device_counts(on_gpus)[0][name]


def test_a_rank_with_no_rows_sums_as_many_elements_as_the_others(run, sandbox, tmp_path):
    """The one variable is a bucket of its own, and its size is no multiple of a GPU's vector."""
    sandbox.use_gpu_doubles(2)
    write_jsonl(tmp_path / "train.jsonl", {"x": [[1, 2, 3], [3, 1, 2], [2, 3, 1]], "y": [1, 2, 3]})
    job = make_job(
        {"x": NUMBER, "y": NUMBER},
        [layer("dense", "out", "x", units=1, use_bias=False)],
        [loss("mse", "out")],
        train={"batch_size": 2},
    )

    assert_same_training(run(job, "--mesh=data=2"), run(job, "--set=resources.device=cpu"))


def test_a_masked_recurrent_layer_sorts_one_key_for_each_step(run, sandbox):
    sandbox.use_gpu_doubles(1)
    job = masked_job(sandbox.directory) | {"train": {"batch_size": 23, "steps": 1}}
    job["losses"] = [loss("binary_crossentropy", "out")]

    result = run(job)

    # The real steps of 23 rows of length 5 move to the front, and their outputs move back.
    assert device_counts(result)[0]["sorted_keys"] == 2 * 23 * 5


def wide_job(folder):
    """Returns a job whose one kernel takes 64 MB."""
    write_jsonl(folder / "train.jsonl", {"x": [[1.0] * 4000] * 2, "y": [[0.0] * 4000] * 2})
    layers = [layer("dense", "big", "x", units=4000)]
    return make_job({"x": NUMBER, "y": NUMBER}, layers, [loss("mse", "big")])


def test_the_planner_uses_the_memory_of_the_gpu(run, sandbox):
    sandbox.use_gpu_doubles(1, memory=1_100_000_000)

    message = run.refused(wide_job(sandbox.directory))

    assert_mentions(message, "does not fit", "what a GPU has room for is 45")


def test_running_out_of_memory_names_the_rank_the_sizes_and_the_remedy(run, sandbox):
    sandbox.use_gpu_doubles(1)

    result = run(wide_job(sandbox.directory), expect=1, env={"STRICT_DEVICE_BYTES": 100_000_000})

    assert_mentions(
        result.stderr,
        *("rank 0 ran out of memory on GPU-0", "asked for 64000000 bytes", "of the GPU's 100"),
        *("train.micro_batch_size", "resources.device_memory"),
    )


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        ({"NVML_DOUBLE_GPUS": None}, "Driver Not Loaded"),
        ({"NVML_DOUBLE_GPUS": ""}, "finds no GPU"),
        ({"NVML_DOUBLE_GPUS": "0"}, "GPU is lost"),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, 'CUDA_VISIBLE_DEVICES="-1" hides the host\'s 2 GPUs'),
    ],
)
def test_cuda_without_a_gpu_says_what_is_missing(run, sandbox, settings, missing):
    sandbox.use_gpu_doubles(2)
    sandbox.environment = {
        k: v for k, v in (sandbox.environment | settings).items() if v is not None
    }

    message = run.refused(line_job(sandbox.directory, 1), "--set", "resources.device=cuda")

    assert_mentions(message, "needs a GPU", missing)


def test_more_ranks_than_gpus_do_not_move_to_the_cpu(run, sandbox):
    sandbox.use_gpu_doubles(1)

    message = run.refused(line_job(sandbox.directory, 1), "--ranks", 2)

    assert_mentions(message, "needs 2 GPUs", "has 1", "resources.device to cpu")


def test_a_build_without_cuda_says_that_it_leaves_gpus_idle(run, sandbox):
    sandbox.use_gpu_doubles(2)
    sandbox.programs = GRADMESH.parent
    job = line_job(sandbox.directory, 1)

    assert_mentions(run(job).stderr, "warning: training on the CPU", "built without CUDA")
    assert "built without CUDA" in run.refused(job, "--set", "resources.device=cuda")


@pytest.mark.parametrize(
    ("visible", "numbers"),
    [
        (None, "012"),
        ("2, 0", "20"),
        ("GPU-1,0", "10"),
        ("1,7,0", "1"),
        ("1,1,0", "1"),
        ("GPU-", ""),
    ],
)
def test_a_worker_offers_a_slot_for_each_visible_gpu(cluster, sandbox, visible, numbers):
    sandbox.use_gpu_doubles(3)
    if visible is not None:
        sandbox.environment["CUDA_VISIBLE_DEVICES"] = visible
    cluster.start(workers=0).add_worker("one", slots=None)

    worker = cluster.listed_workers()["one"]

    assert [gpu["uuid"] for gpu in worker.get("gpus", [])] == [f"GPU-{n}d0b1e" for n in numbers]
    assert not numbers or worker["slots"] == len(numbers)


def test_jobs_get_gpus_of_their_own_and_auto_waits_for_a_busy_one(cluster, sandbox):
    sandbox.use_gpu_doubles(2)
    cluster.start(workers=1, slots=4)
    first = cluster.submit(endless_job(sandbox.directory))
    cluster.wait_for_step(first)

    second = cluster.submit(line_job(sandbox.directory, 3))
    assert cluster.wait_for_state(second, "SUCCEEDED")["ranks"][0]["gpu"] == "GPU-1d0b1e"
    third = cluster.submit(line_job(sandbox.directory, 3), "--ranks", 2)
    cluster.wait_for_reason(third, "needs 2 GPUs")

    assert_mentions(cluster.cli("workers").stdout, "1 of 2 free", "GPU double", "20.0 GB", "40%")
    with urlopen(f"http://{cluster.metrics_address}/metrics") as page:
        assert re.search(r'gpu_utilization_ratio\{.*gpu="GPU-1d0b1e".*\} 0.4', page.read().decode())
    cluster.cancel(first)
    cluster.wait_for_state(third, "SUCCEEDED")


def test_a_broken_driver_is_not_taken_for_a_host_without_gpus(run, sandbox):
    sandbox.use_gpu_doubles(1, memory=0)

    result = run(line_job(sandbox.directory, 1))

    assert_mentions(result.stderr, "warning: training on the CPU", "GPU is lost")


def test_workers_that_see_the_same_gpus_share_them(cluster, sandbox):
    sandbox.use_gpu_doubles(2)
    cluster.start(workers=2, slots=1)

    job = cluster.status(cluster.submit(line_job(sandbox.directory, 3), "--ranks", 2, "--wait"))

    assert {rank["gpu"] for rank in job["ranks"]} == {"GPU-0d0b1e", "GPU-1d0b1e"}
