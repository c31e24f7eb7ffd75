"""Tests mixed precision, its loss scale, and optimizer state in bfloat16."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from comparisons import DRIFT, SPACING, assert_close, distance, recorded_answers
from harness import CASE_NAMES, CASES, assert_mentions
from inputs import write_jsonl
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, layer, loss, make_job, split

MIXED = ["mixed_bfloat16", "mixed_float16"]


def one_weight_job(folder, x, y, **sections):
    """Returns a job that trains the model w * x from w = 1, with the rows in their order."""
    write_jsonl(folder / "train.jsonl", {"x": x, "y": y})
    w = layer("dense", "w", "x", units=1, use_bias=False, kernel_initializer="ones")
    return make_job({"x": NUMBER, "y": NUMBER}, [w], [loss("mse", "w")], **sections)


@pytest.mark.parametrize(
    ("precision", "gpus"), [("mixed_bfloat16", 0), ("mixed_float16", 0), ("mixed_bfloat16", 2)]
)
@pytest.mark.parametrize("case", CASE_NAMES)
def test_case_follows_float32_to_the_precision_of_16_bits(run, sandbox, case, precision, gpus):
    if gpus:
        sandbox.use_gpu_doubles(gpus)
    settings = ["--set", f"train.precision={precision}"]

    result = run(
        CASES / case / "job.yaml",
        *("--mesh", "model=2", *settings, "--set", "train.loss_scale.initial_scale=1024"),
    )

    want = recorded_answers(case)
    assert not any(step.get("skipped") for step in result.steps)
    assert_close(result.losses[0], want.losses[0], SPACING[precision])
    assert_close(result.losses, want.losses, DRIFT[precision])
    assert_close(result.evaluation["loss"], want.evaluation["loss"], DRIFT[precision])
    # A model of embedding tables alone has nothing that runs in 16 bits.
    has_products = any("kernel" in name for name in want.weights)
    assert (distance(result.losses, want.losses) > 5e-6) == has_products
    assert {weights.dtype for weights in result.weights.values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize("precision", MIXED)
def test_small_updates_do_not_vanish(run, tmp_path, precision):
    job = one_weight_job(
        tmp_path,
        [1, 1],
        [0, 0],
        optimizer={"sgd": {"learning_rate": 1e-5}},
        train={"batch_size": 2, "steps": 1000, "precision": precision},
    )
    # The gradient of this loss is 1 for any w above 0.
    job["losses"] = [loss("mae", "w")]

    result = run(job, "--ranks", 2)

    # Float32 itself rounds each of the 1,000 updates by 1.4e-8.
    assert_close(result.weights["w/kernel"], [[0.99]], 2e-5)


def test_scaling_keeps_a_gradient_that_float16_would_lose(run, tmp_path):
    job = one_weight_job(tmp_path, [1], [0], optimizer={"sgd": {"learning_rate": 2**26}})
    job["losses"] = [loss("mae", "w", weight=2**-27)]

    def weight_with(scale):
        job["train"] = {"precision": "mixed_float16", "loss_scale": {"initial_scale": scale}}
        return run(job).weights["w/kernel"].item()

    assert (weight_with(2**15), weight_with(1)) == (0.5, 1)


def overflowing_job(folder, x, **train):
    """Uses Adam, so that a skipped step would show in its state and its bias correction."""
    train = {"batch_size": 2, "precision": "mixed_float16"} | train
    return one_weight_job(
        folder, x, [0] * len(x), optimizer={"adam": {"learning_rate": 0.1}}, train=train
    )


@pytest.mark.parametrize("gpus", [0, 2])
@pytest.mark.parametrize(("large", "its_loss"), [(100, 4050), (1e5, None)], ids=["back", "forward"])
def test_all_ranks_skip_the_step_in_which_one_overflows(
    run, sandbox, tmp_path, large, its_loss, gpus
):
    if gpus:
        sandbox.use_gpu_doubles(gpus)
    scale = {"loss_scale": {"initial_scale": 1024}}
    without = run(overflowing_job(tmp_path, [1, 2, 2, 1], **scale), "--ranks", 2)

    result = run(overflowing_job(tmp_path, [1, 2, 1, large, 2, 1], **scale), "--ranks", 2)

    assert [step.get("skipped", False) for step in result.steps] == [False, True, False]
    assert [step["loss_scale"] for step in result.steps] == [1024, 1024, 512]
    assert result.losses[1] == (its_loss and pytest.approx(its_loss, rel=0.01))
    # The third loss has the weights of both ranks.
    assert result.losses[::2] == without.losses
    assert result.weights["w/kernel"] == without.weights["w/kernel"]


def test_skipped_step_leaves_batch_statistics_alone(run, tmp_path):
    job = overflowing_job(tmp_path, [1, 1e5, 1, 3], loss_scale={"initial_scale": 1})
    job["model"]["layers"].append(layer("batch_normalization", "norm", "w"))
    job["losses"] = [loss("mse", "norm")]

    result = run(job, "--ranks", 2)

    assert [step.get("skipped", False) for step in result.steps] == [True, False]
    # The statistics go from 0 and 1 a hundredth of the way to the second step's 2 and 1.
    assert_close(result.weights["norm/moving_mean"], [0.02], 1e-7)
    assert_close(result.weights["norm/moving_variance"], [1], 1e-7)


def test_scale_grows_and_is_restored_with_the_count_of_updates(run, tmp_path):
    scale = {"initial_scale": 1024, "dynamic_growth_steps": 3}
    job = overflowing_job(tmp_path, [1, 100, *[1, 2] * 6], steps=7, loss_scale=scale)
    whole = run(job, "--ranks", 2)

    first = run(job, "--ranks", 2, "--set", "train.steps=3")
    resumed = run(job, "--ranks", 2, "--resume", out=first.directory)

    assert [step["loss_scale"] for step in resumed.steps] == [1024, *[512] * 3, *[1024] * 3]
    assert resumed.losses == whole.losses
    assert resumed.model_path.read_bytes() == whole.model_path.read_bytes()


@pytest.mark.parametrize(
    ("steps", "message"), [(1000, "step 36 overflows float16"), (5, "nothing was trained")]
)
def test_overflow_that_no_scale_ends_stops_the_job(run, tmp_path, steps, message):
    result = run(overflowing_job(tmp_path, [1, 1e5], steps=steps), expect=1)
    assert_mentions(result.stderr, message, "mixed_bfloat16")


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_overflow_without_scaling_names_the_step_and_keeps_the_checkpoint(run, tmp_path, precision):
    job = overflowing_job(tmp_path, [1, 2, 2, 1, 1, 1e30, 1, 2], precision=precision)
    job["checkpoint"] = {"every_steps": 1}
    good = run(job, "--ranks", 2, "--set", "train.epochs=null", "--set", "train.steps=2")

    result = run(job, "--ranks", 2, "--resume", out=good.directory, expect=1)

    assert "the loss is not finite at step 3" in result.stderr
    assert [checkpoint["step"] for checkpoint in result.status["checkpoints"]] == [1, 2]


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_weights_of_any_float_type_load(run, tmp_path, precision):
    types = {"a": torch.float16, "b": torch.bfloat16, "c": torch.float64}
    saved = {f"{name}/kernel": torch.tensor([[1.37]], dtype=dtype) for name, dtype in types.items()}
    save_file(saved, tmp_path / "weights.safetensors")
    job = one_weight_job(
        tmp_path, [1], [0], optimizer={"sgd": {"learning_rate": 0}}, train={"precision": precision}
    )
    layers = [{"name": name, "dense": {"units": 1, "use_bias": False}} for name in types]
    layers[0]["inputs"] = "x"
    job["model"] = {"layers": layers, "weights": "weights.safetensors"}
    job["losses"] = [loss("mse", "c")]

    result = run(job)

    assert_close(result.weights, {name: t.float().numpy() for name, t in saved.items()}, 0)


def summing_job(folder, steps):
    """Every weight has the gradient 1 in every step, so Adagrad's state counts the steps."""
    write_jsonl(folder / "train.jsonl", {"x": [[1] * 7], "id": [[0, 1, 2, 3, 4]]})
    return make_job(
        {"x": NUMBER, "id": ID},
        [
            layer("dense", "dense", "x", units=301, use_bias=False),
            layer("embedding", "table", "id", output_dim=301),
        ],
        [{"output": name, "reduction": "sum"} for name in ("dense", "table")],
        optimizer={"adagrad": {"initial_accumulator_value": 0}, "slot_type": "bfloat16"},
        train={"batch_size": 1, "steps": steps},
    )


def test_bfloat16_optimizer_state_adds_up_what_is_below_its_spacing(run, tmp_path):
    result = run(summing_job(tmp_path, 1000))

    (shard,) = result.directory.glob("checkpoints/*/*.safetensors")
    slots = [t for t in load_file(shard).values() if t.dtype == torch.bfloat16]
    assert len(slots) == 2
    for slot in slots:
        # Rounded to the nearest, each would have stopped at 256.
        assert slot.float().mean().item() == pytest.approx(1000, rel=0.005)
        assert 0 < slot.float().std() < 60


@pytest.mark.parametrize("gpus", [0, 4])
def test_bfloat16_optimizer_state_is_rounded_alike_on_any_mesh_and_after_a_resume(
    run, sandbox, tmp_path, gpus
):
    job = summing_job(tmp_path, 300)
    whole = run(job)
    first = run(job, "--set", "train.steps=280")
    if gpus:
        sandbox.use_gpu_doubles(gpus)
    job["layout"] = split({"dense/kernel": ["model", "data"], "table/embeddings": BY_COLUMNS})

    resumed = run(job, "--mesh", "data=2,model=2", "--resume", out=first.directory)

    assert resumed.model_path.read_bytes() == whole.model_path.read_bytes()


def test_mixed_precision_gathers_half_the_bytes(run, tmp_path):
    job = summing_job(tmp_path, 10)
    job["model"]["layers"] = [layer("dense", "dense", "x", units=3000, use_bias=False)]
    job["model"]["layers"][0]["trainable"] = False
    job["losses"].pop()
    job["layout"] = split({"dense/kernel": BY_ROWS}) | {"mesh": {"model": 2}}

    full, mixed = (
        sum(run(job, "--set", f"train.precision={precision}").bytes_sent_by_rank)
        for precision in ("float32", "mixed_bfloat16")
    )

    assert full - mixed == 10 * 7 * 3000 * 2
