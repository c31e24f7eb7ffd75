"""Times kernels and whole steps beside PyTorch. A loss must fall, but no time is judged."""

from statistics import fmean

import pytest
import torch

from bench.compare import milliseconds
from bench.setups import read_run
from bench.steps.in_pytorch import timings
from bench.steps.workloads import WORKLOADS, Scale
from device import REAL_GPUS

SCALE = Scale(batches=10, batch_factor=4) if REAL_GPUS else Scale(batches=2, is_full=False)
STEPS = 200 if REAL_GPUS else 12
IN_FLOAT32 = {"clicks", "tabular"}
MODES = {"true": "gradmesh", "false": "gradmesh without determinism"}


def test_the_kernels_beside_pytorch(device, judge):
    table = device.run_gpu_program("gpu_bench")

    judge.note(table)
    assert "speed-up" in table


def judge_losses(judge, system, losses):
    """Returns words for the mean losses of the first and the last epoch."""
    first, last = fmean(losses[: SCALE.batches]), fmean(losses[-SCALE.batches :])
    judge.expect(last < first, f"the loss of {system} went from {first:.4f} to {last:.4f}")
    return f"loss {first:.3f} to {last:.3f}"


@pytest.mark.parametrize("workload", WORKLOADS)
def test_whole_steps_beside_pytorch(device, judge, tmp_path, workload):
    torch.manual_seed(0)
    training = WORKLOADS[workload](SCALE)
    precision = "float32" if workload in IN_FLOAT32 else "mixed_bfloat16"
    judge.note(f"{training.description}; {precision}; {STEPS} steps")
    if not SCALE.is_full:
        judge.note("this small size only proves the code, and its times say nothing")

    peers = timings(training, STEPS, precision, "cuda" if REAL_GPUS else "cpu")
    torch.cuda.empty_cache()
    for peer in peers:
        system = f"PyTorch with {peer.setup}"
        losses = judge_losses(judge, system, peer.losses)
        judge.note(f"{system}: {peer.milliseconds:.3f} ms a step, {losses}")

    job = training.job(STEPS, precision, tmp_path)
    for deterministic, system in MODES.items():
        settings = {"train.deterministic": deterministic, "resources.threads": None}
        try:
            run = read_run(device.start(job, settings).result().directory)
        except AssertionError as error:
            judge.faults.append(f"{system}: {error}")
            continue
        (own,) = milliseconds([run])
        ratio = min(peer.milliseconds for peer in peers) / own
        losses = judge_losses(judge, system, run.losses)
        judge.note(
            f"{system}: {own:.3f} ms a step, {losses}; **{ratio:.2f} times** PyTorch's speed"
        )
