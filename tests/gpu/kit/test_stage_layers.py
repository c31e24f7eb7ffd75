"""Layers train on the device as on the CPU, whose runs tests/system compares with Keras."""

import pytest

from judge import in_precision
from layer_jobs import attention, dropout, masked_gru, padded_windows
from rare_positives import rare_positives_job

JOBS = [attention, dropout, masked_gru, padded_windows]
_references = {}


def on_the_cpu(device, make_job, job):
    """Returns the run in float32, with micro-batches so that it differs even on a host's CPU."""
    if make_job not in _references:
        settings = {"train.micro_batch_size": 5}
        _references[make_job] = device.start(job, settings, on_cpu=True).result()
    return _references[make_job]


@pytest.mark.parametrize("make_job", JOBS)
@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_twice_beside_the_cpu(device, judge, tmp_path, make_job, precision):
    job = make_job(tmp_path)

    first, second = device.twice(job, in_precision(precision))

    judge.same_bits(second, first)
    judge.same_training(first, on_the_cpu(device, make_job, job), precision)


@pytest.mark.parametrize(
    ("precision", "make_job"), [("mixed_bfloat16", attention), ("float32", masked_gru)]
)
def test_without_determinism_beside_the_cpu(device, judge, tmp_path, make_job, precision):
    job = make_job(tmp_path)

    result = device.start(job, in_precision(precision) | {"train.deterministic": "false"}).result()

    judge.same_training(result, on_the_cpu(device, make_job, job), precision)


def test_the_auc_is_exact(device, judge, tmp_path):
    job, right = rare_positives_job(tmp_path, rows=5000, width=4)

    result = device.start(job).result()

    judge.close("auc", result.evaluation["auc"], right, 1e-5)
