"""Gives one case its verdict."""

import copy
import io
import math
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

import gradmesh
from bench.architectures.cases import Case, Outcome, Verdict
from bench.architectures.tiny_model import Problem, make_problem, padded
from bench.architectures.training import (
    Trained,
    largest_difference,
    train_in_gradmesh,
    train_in_pytorch,
)

# These pairs of a learning rate and whether to smooth the activations are tried in order, until
# PyTorch agrees with itself. Otherwise rounding alone could make a right run look wrong.
_RECIPES = [(0.05, False), (0.005, False), (0.005, True), (5e-4, True), (1e-4, True)]
# PyTorch must agree with itself within this share of the relative tolerances.
_MARGIN = 0.25
_KINKED = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.Hardsigmoid)


@dataclass(frozen=True)
class Settings:
    eager_only: bool
    ranks: int
    least_layers: int
    verbose: bool


@dataclass(frozen=True)
class _Reference:
    problem: Problem
    rate: float
    trained: Trained
    recipe: str


def try_case(settings: Settings, case: Case, folder: Path) -> Iterator[Outcome]:
    """Yields the verdict last, and before each stage the one that holds if the process dies."""
    yield Outcome(Verdict.NOT_RUN, "in eager PyTorch")
    try:
        reference = _stable_reference(make_problem(case, settings.least_layers))
    except Exception as error:
        yield Outcome(Verdict.NOT_RUN, _explain(error, settings.verbose))
        return
    if settings.eager_only:
        yield Outcome(Verdict.UNTRIED, reference.recipe)
        return
    problem = reference.problem
    try:
        yield Outcome(Verdict.CRASHED, "in the export")
        start = time.monotonic()
        # PyTorch prints the graph of a trace that fails.
        with redirect_stderr(sys.stderr if settings.verbose else io.StringIO()):
            exported = gradmesh.export_torch(copy.deepcopy(problem.model), padded(problem.example))
        seconds = time.monotonic() - start
        yield Outcome(Verdict.CRASHED, "in the job")
        got = train_in_gradmesh(exported, problem, reference.rate, settings.ranks, folder / "run")
        difference = largest_difference(problem.model, reference.trained, got)
    except (gradmesh.ExportError, gradmesh.BadInputError) as error:
        yield Outcome(Verdict.REFUSED, _explain(error, settings.verbose))
    except Exception as error:
        yield Outcome(Verdict.CRASHED, _explain(error, settings.verbose))
    else:
        facts = f"{reference.recipe}; exported in {seconds:.1f} s"
        if difference.size <= 1:
            yield Outcome(Verdict.RIGHT, f"within {difference.size:.0%} of the tolerance; {facts}")
        else:
            yield Outcome(Verdict.WRONG, f"{difference.place}; {facts}")


def warm_up(settings: Settings) -> None:
    """Loads what PyTorch and transformers load at first use, so that no trial pays for it."""
    problem = make_problem(Case("classification", "bert"), least_layers=1)
    train_in_pytorch(problem, rate=0)
    if not settings.eager_only:
        gradmesh.export_torch(problem.model, padded(problem.example))


def _stable_reference(problem: Problem) -> _Reference:
    copy.deepcopy(problem.model)(**padded(problem.example))
    for rate, smooths in _RECIPES:
        if smooths:
            _smooth_activations(problem.model)
        trained = train_in_pytorch(problem, rate)
        if not all(map(math.isfinite, trained.losses)):
            fault = f"the losses are {trained.losses}"
            continue
        again = _second_opinion(problem, rate)
        difference = largest_difference(problem.model, trained, again, _MARGIN)
        if difference.size <= 1:
            parameters = sum(each.numel() for each in problem.model.parameters())
            recipe = f"{parameters:,} parameters, rate {rate:g}"
            return _Reference(problem, rate, trained, recipe + ", smoothed" * smooths)
        fault = f"PyTorch disagrees with itself: {difference.place}"
    raise ArithmeticError(fault)


def _second_opinion(problem: Problem, rate: float) -> Trained:
    """Trains with another seed and other rounding."""
    try:
        trained = train_in_pytorch(problem, rate, torch.float64, seed=1)
        if all(map(math.isfinite, trained.losses)):
            return trained
    except (RuntimeError, TypeError, ValueError):
        pass
    # Some operators and models do not work in float64. Moving each weight by about its last bit
    # changes the rounding too.
    model = copy.deepcopy(problem.model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 1e-7 * torch.randn_like(parameter))
    return train_in_pytorch(replace(problem, model=model), rate, seed=1)


def _smooth_activations(model: nn.Module) -> None:
    """Replaces the activations whose gradient jumps, where rounding can pick the other side."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, _KINKED):
                setattr(parent, name, nn.Sigmoid() if type(child) is nn.Hardsigmoid else nn.SiLU())


def _explain(error: Exception, verbose: bool) -> str:
    """Returns the error in one line, with the place in the model's code unless it is gradmesh's."""
    if verbose:
        traceback.print_exception(error)
    text = " ".join(f"{type(error).__name__}: {error}".split())
    frames = traceback.extract_tb(error.__traceback__)
    in_model = [frame for frame in frames if "/transformers/models/" in frame.filename]
    if not isinstance(error, gradmesh.GradmeshError):
        frame = (in_model or frames)[-1]
        text = f"{Path(frame.filename).name}:{frame.lineno}: {text}"
    return re.sub(r"\S*/site-packages/", "", text)
