"""Chooses PyTorch's fastest implementation of a workload's optimizer."""

from typing import Any

import torch
from torch import nn


def optimizer_for(module: nn.Module, method: str, options: dict[str, float]) -> tuple[Any, str]:
    """Returns the optimizer and its description. `options` are those of a gradmesh job."""
    weights, rate = list(module.parameters()), options["learning_rate"]
    if method == "adamw":
        return torch.optim.AdamW(weights, rate, fused=True), "fused AdamW"
    if method == "sgd":
        return torch.optim.SGD(weights, rate, options["momentum"], fused=True), "fused SGD"
    if any(getattr(part, "sparse", False) for part in module.modules()):
        return torch.optim.Adagrad(weights, rate), "Adagrad on sparse gradients"
    # Not every release has a fused Adagrad for CUDA, and one without says so at its first step.
    trial = torch.zeros(1, device=weights[0].device, requires_grad=True)
    trial.grad = torch.zeros_like(trial)
    try:
        torch.optim.Adagrad([trial], fused=True).step()
    except RuntimeError:
        return torch.optim.Adagrad(weights, rate, foreach=True), "foreach Adagrad"
    return torch.optim.Adagrad(weights, rate, fused=True), "fused Adagrad"


def set_sparse_gradients(module: nn.Module, is_sparse: bool) -> None:
    for part in module.modules():
        if isinstance(part, nn.Embedding):
            part.sparse = is_sparse
