"""A job comes through a kill with the same bits, and is not retried for a fault of its own."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from device import GPUS
from export_models import BATCH_SIZE, ROWS, Call, Case
from harness import STACK_DUMP
from inputs import write_jsonl
from interruptions import judge_kill_and_resume
from jobs import ID, layer, loss, make_job

CLASSES = 5
# Each fault is in a number that the model computes, which no check of the data can foresee.
USES = {
    "label": lambda self, scores, ids: F.cross_entropy(scores, ids, reduction="none"),
    "gather": lambda self, scores, ids: scores.gather(1, ids[:, None]),
    "index": lambda self, scores, ids: scores * self.head.bias[ids][:, None],
    "table": lambda self, scores, ids: scores * self.table(ids),
}


def test_a_kill_and_a_resume(device, judge):
    judge_kill_and_resume(device, judge)


@pytest.mark.parametrize("use", USES)
def test_a_number_out_of_range_is_the_fault_of_the_job(device, judge, tmp_path, use):
    module = Call(
        lambda self, x: USES[use](self, self.head(x.float()), x.sum(1)),
        head=nn.Linear(2, CLASSES),
        table=nn.Embedding(CLASSES, CLASSES),
    )
    x = torch.ones(ROWS, 2, dtype=torch.long)
    x[2 * BATCH_SIZE + 1] = 3
    job = Case(module, {"x": x}, output="output").export(tmp_path).job(6, learning_rate=0.01)

    judge_bad_third_step(device, judge, job, "out of (bounds|range)|outside")


def test_a_bad_label_that_no_mask_hides_is_the_fault_of_the_job(device, judge, tmp_path):
    """Masked labels may be invalid, so only the step can check the others."""
    x, y = [[1, 0]] * 6, [[1, -100]] * 6
    y[2] = [CLASSES, -100]
    write_jsonl(tmp_path / "train.jsonl", {"x": x, "y": y})
    job = make_job(
        {"x": ID, "y": ID},
        [layer("embedding", "out", "x", output_dim=CLASSES, mask_zero=True)],
        [loss("sparse_categorical_crossentropy", "out")],
        train={"batch_size": 1},
    )

    judge_bad_third_step(device, judge, job, f"out of (bounds|range)|outside|found {CLASSES}")


def judge_bad_third_step(device, judge, job, cause):
    result = device.start(job, {"recovery.max_retries": 1}).ended()

    message = result.status.get("failure", {}).get("message", "")
    judge.note(f"status {result.returncode}: {' '.join(message.split())[:300]}")
    judge.expect(result.status["state"] == "FAILED", f"the job is {result.status['state']}")
    judge.expect(result.returncode == 2, f"its exit status is {result.returncode}")
    judge.expect(
        not result.status.get("restarts"), f"it was retried: {result.status.get('warnings')}"
    )
    is_explained = re.search(cause, message)
    judge.expect(is_explained, f"its cause is not named: {message}")
    judge.expect(len(result.steps) <= 2, "it went on after the bad row of its third step")
    judge.expect(not STACK_DUMP.search(result.stderr), "it showed the user a stack")
    assert result.status["plan"].get("device", "CPU") == ("CUDA" if GPUS else "CPU")
