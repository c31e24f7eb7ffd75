"""Trains a tiny model in eager PyTorch or in gradmesh, and compares two such runs."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import gradmesh
from bench.architectures.tiny_model import IGNORED, Problem, Row, padded

# A loss may be off by this share of its value.
LOSS_TOLERANCE = 1e-4
# A tensor may be off by this share of the largest change that training made to it, plus the floor.
# The floor is for tensors whose gradient is nothing but rounding.
WEIGHT_TOLERANCE = 1e-2
WEIGHT_FLOOR = 2e-6


@dataclass(frozen=True)
class Trained:
    # The last loss is that of the evaluation.
    losses: list[float]
    state: dict[str, torch.Tensor]


@dataclass(frozen=True, order=True)
class Difference:
    # The unit is the tolerance, so a run is right up to 1.
    size: float
    place: str


def train_in_pytorch(
    problem: Problem, rate: float, dtype: torch.dtype = torch.float32, seed: int = 0
) -> Trained:
    """Trains a copy of the model. The seed matters only to a model that draws random numbers."""
    torch.manual_seed(seed)
    model = copy.deepcopy(problem.model)
    if dtype != torch.float32:
        model.to(dtype)

    def loss_of(rows: list[Row]) -> torch.Tensor:
        batch = {k: x.to(dtype) if x.is_floating_point() else x for k, x in padded(rows).items()}
        loss: torch.Tensor = model(**batch)["loss"]
        return loss

    optimizer = torch.optim.SGD(model.parameters(), rate)
    losses = []
    for rows in problem.steps:
        optimizer.zero_grad()
        loss = loss_of(rows)
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    model.eval()
    return Trained([*losses, loss_of(problem.evaluation).item()], model.state_dict())


def train_in_gradmesh(
    exported: gradmesh.ExportedModel, problem: Problem, rate: float, ranks: int, out: Path
) -> Trained:
    def as_table(rows: list[Row]) -> dict[str, list[object]]:
        return {name: [row[name].numpy()[()] for row in rows] for name in rows[0]}

    has_label_lists = problem.example[0]["labels"].ndim > 0
    job = gradmesh.Job(
        model=exported,
        data={
            "train": as_table([row for rows in problem.steps for row in rows]),
            "eval": as_table(problem.evaluation),
            "shuffle": False,
            "features": {"labels": {"id": {"pad_value": IGNORED}}} if has_label_lists else {},
        },
        losses={"output": "loss"},
        optimizer={"convention": "torch", "sgd": {"learning_rate": rate}},
        train={"steps": len(problem.steps), "batch_size": len(problem.steps[0])},
    )
    result = gradmesh.run(job, ranks=ranks, out=out, progress=False)
    steps = [record["loss"] for record in result.metrics if "loss" in record]
    return Trained([*steps, result.evaluation["loss"]], load_file(result.weights_path))


def largest_difference(
    untrained: nn.Module, want: Trained, got: Trained, share: float = 1
) -> Difference:
    """Compares the losses and all weights. `share` tightens the relative tolerances."""
    found = []

    def note(error: float, tolerance: float, place: str) -> None:
        # A NaN compares as false, and so counts as infinitely far.
        size = error / tolerance if error >= 0 and tolerance > 0 else float("inf")
        found.append(Difference(0 if error == 0 else size, place))

    names = [*(f"step {n}" for n in range(1, len(want.losses))), "the evaluation"]
    for name, right, other in zip(names, want.losses, got.losses, strict=True):
        place = f"the loss of {name} is {other:.7g}, against {right:.7g}"
        note(abs(other - right), share * LOSS_TOLERANCE * abs(right), place)
    # The losses show best where a run went astray, so the first wrong one is reported.
    if wrong := [each for each in found if each.size > 1]:
        return wrong[0]
    for name, before in untrained.state_dict().items():
        if name not in got.state or got.state[name].shape != before.shape:
            return Difference(float("inf"), f"{name} is missing, or has another shape")
        change, error = _gap(want.state[name], before), _gap(want.state[name], got.state[name])
        place = f"{name} is off by {error:.1e}, where training changed it by {change:.1e}"
        note(error, share * WEIGHT_TOLERANCE * change + WEIGHT_FLOOR, place)
    return max(found)


def _gap(a: torch.Tensor, b: torch.Tensor) -> float:
    gaps = torch.where(a == b, 0, a.double() - b.double()).abs()
    return gaps.max().item() if gaps.numel() else 0
