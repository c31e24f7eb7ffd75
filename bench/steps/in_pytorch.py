"""Times a workload in eager PyTorch, with all batches on the device before the clock starts."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.compare import LEAST_WARM_UP
from bench.setups import WARM_UP_SHARE
from bench.steps.batches import padded_batches
from bench.steps.optimizers import optimizer_for, set_sparse_gradients
from bench.steps.workloads import Training


@dataclass(frozen=True)
class Timing:
    setup: str
    # This is the mean of the steps that bench.compare.milliseconds counts for gradmesh.
    milliseconds: float
    losses: list[float]


def timings(training: Training, steps: int, precision: str, device: str) -> list[Timing]:
    """Times each PyTorch configuration that could be the fastest."""
    # TF32 is off, as in gradmesh by default. cuDNN may pick its kernels by timing them.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    # Adagrad is the only one of these optimizers that takes sparse gradients.
    choices = [False, True] if training.method == "adagrad" else [False]
    return [_timing(training, steps, precision, device, is_sparse) for is_sparse in choices]


def _placed(batch: Tensor, device: str) -> Tensor:
    layout = torch.channels_last if batch.dim() == 4 else torch.contiguous_format
    return batch.to(device).contiguous(memory_format=layout)


def _clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _timing(training: Training, steps: int, precision: str, device: str, is_sparse: bool) -> Timing:
    module: Any = training.module()
    module.train().to(device, memory_format=torch.channels_last)
    set_sparse_gradients(module, is_sparse)
    optimizer, setup = optimizer_for(module, training.method, training.options)
    batches = [
        {name: _placed(column, device) for name, column in batch.items()}
        for batch in padded_batches(training.rows, training.batch_size)
    ]
    is_mixed = precision == "mixed_bfloat16"
    warm_up = max(LEAST_WARM_UP, int(WARM_UP_SHARE * steps))
    losses = []
    for step in range(steps):
        if step == warm_up:
            start = _clock(device)
        optimizer.zero_grad()
        # Autocast runs the recurrent layers of cuDNN in float16, whatever type it is given.
        with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
            loss = module(**batches[step % len(batches)])["loss"]
        loss.backward()
        optimizer.step()
        # Reading the loss here would make the host wait for the GPU.
        losses.append(loss.detach())
    milliseconds = 1000 * (_clock(device) - start) / (steps - warm_up)
    return Timing(setup, milliseconds, torch.stack(losses).tolist())
