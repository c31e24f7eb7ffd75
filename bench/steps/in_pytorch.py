"""Times a workload in eager PyTorch, with all batches on the device before the clock starts."""

import copy
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench.compare import LEAST_WARM_UP, WARM_UP_SHARE
from bench.steps.workloads import MOMENTUM, Training


@dataclass(frozen=True)
class Timing:
    setup: str
    # This is the mean of the steps that bench.compare.milliseconds counts for gradmesh.
    milliseconds: float
    losses: list[float]


def timings(training: Training, steps: int, device: str) -> list[Timing]:
    """Times each PyTorch configuration that could be the fastest."""
    # TF32 is off, as in gradmesh by default. cuDNN may pick its kernels by timing them.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    # Adagrad is the only one of these optimizers that takes sparse gradients.
    choices = [False, True] if training.method == "adagrad" else [False]
    return [_timing(training, steps, device, is_sparse) for is_sparse in choices]


def _optimizer(training: Training, module: nn.Module, is_sparse: bool) -> tuple[Any, str]:
    weights, rate = list(module.parameters()), training.learning_rate
    if training.method == "adamw":
        return torch.optim.AdamW(weights, rate, fused=True), "fused AdamW"
    if training.method == "sgd":
        return torch.optim.SGD(weights, rate, MOMENTUM, fused=True), "fused SGD"
    if is_sparse:
        return torch.optim.Adagrad(weights, rate), "Adagrad on sparse gradients"
    # Not every release has a fused Adagrad for CUDA, and one without says so at its first step.
    trial = torch.zeros(1, device=weights[0].device, requires_grad=True)
    trial.grad = torch.zeros_like(trial)
    try:
        torch.optim.Adagrad([trial], fused=True).step()
    except RuntimeError:
        return torch.optim.Adagrad(weights, rate, foreach=True), "foreach Adagrad"
    return torch.optim.Adagrad(weights, rate, fused=True), "fused Adagrad"


def _placed(batch: Tensor, device: str) -> Tensor:
    layout = torch.channels_last if batch.dim() == 4 else torch.contiguous_format
    return batch.to(device).contiguous(memory_format=layout)


def _clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _timing(training: Training, steps: int, device: str, is_sparse: bool) -> Timing:
    module: Any = copy.deepcopy(training.module)
    module.train().to(device, memory_format=torch.channels_last)
    for part in module.modules():
        if isinstance(part, nn.Embedding):
            part.sparse = is_sparse
    optimizer, setup = _optimizer(training, module, is_sparse)
    columns = [torch.split(column, training.batch_size) for column in training.rows.values()]
    batches = [
        {name: _placed(part, device) for name, part in zip(training.rows, parts, strict=True)}
        for parts in zip(*columns, strict=True)
    ]
    is_mixed = training.precision == "mixed_bfloat16"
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
