"""Exported models train on the device as they do in PyTorch on the CPU."""

import numpy as np
import pytest

from compiled_models import decoder, many_chunks, masked_mean, residual_network
from export_models import ROWS, dlrm, gpt2, llama, lstm, resnet
from exported import SGD, STEPS, bert, exported
from judge import in_precision
from spatial_models import OPERATORS, operators, unet

# After one step at this rate, a gradient stands well above the rounding of the weights.
RATE = 1024


@pytest.mark.parametrize(
    ("make_case", "precision"),
    [
        *((make_case, "float32") for make_case in (bert, gpt2, unet, resnet, lstm, dlrm)),
        (llama, "mixed_bfloat16"),
        (bert, "mixed_float16"),
        (unet, "mixed_bfloat16"),
    ],
)
def test_twice_beside_pytorch(device, judge, tmp_path, make_case, precision):
    case = exported(make_case, tmp_path)

    first, second = device.twice(case.job(STEPS, **SGD), in_precision(precision))

    judge.same_bits(second, first)
    judge.same_training(first, case.train_eagerly(STEPS, **SGD), precision)


@pytest.mark.parametrize("make_case", [decoder, masked_mean, many_chunks, residual_network])
def test_compiled_twice_beside_eager(device, judge, tmp_path, make_case):
    job = exported(make_case, tmp_path).job(STEPS, **SGD)

    first, second = device.twice(job)

    judge.same_bits(second, first)
    judge.same_training(first, device.start(job, {"train.eager": "true"}).result())


def name_failing_operators(device, judge, job):
    """Runs each operator alone, since a job stops at the first that fails."""
    runs = {name: device.start(job | {"losses": [{"output": name}]}) for name in OPERATORS}
    for name, running in runs.items():
        result = running.ended()
        last_line = result.stderr.strip().rpartition("\n")[2]
        judge.expect(result.returncode == 0, f"{name} fails alone: {last_line[:150]}")


def judge_gradients(judge, result, case):
    want = case.train_eagerly(1, ROWS, learning_rate=RATE)
    start = {name: weights.detach().numpy() for name, weights in case.module.named_parameters()}
    largest = {name: np.abs(gradient).max() for name, gradient in want.gradients.items()}
    judge.close("loss", result.losses, want.losses)
    judge.close(
        "gradients, as shares of their largest elements",
        {name: (start[name] - result.weights[name]) / RATE / largest[name] for name in start},
        {name: want.gradients[name] / largest[name] for name in start},
    )


def operators_job(case):
    job = case.job(1, ROWS, learning_rate=RATE)
    del job["data"]["eval"], job["eval"]
    return job


def test_spatial_operators_twice_beside_pytorch(device, judge, tmp_path):
    case = exported(operators, tmp_path)

    try:
        first, second = device.twice(operators_job(case))
    except AssertionError:
        name_failing_operators(device, judge, operators_job(case))
        raise

    judge.same_bits(second, first)
    judge_gradients(judge, first, case)


def test_spatial_operators_without_determinism_beside_pytorch(device, judge, tmp_path):
    case = exported(operators, tmp_path)

    result = device.start(operators_job(case), {"train.deterministic": "false"}).result()

    judge_gradients(judge, result, case)
