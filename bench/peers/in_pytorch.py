"""The training step in stock PyTorch, alone or under DDP.

The optimizers are configured to follow Keras's formulas, which the gradmesh jobs use.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from bench.peers.case import Case, Step
from bench.peers.modules import MODULES

# An Update applies the gradients of the step with the given index, counted from 0.
type Update = Callable[[int], None]

BETA_1, BETA_2 = 0.9, 0.999


def adam(case: Case, dense: list[Tensor], sparse: list[Tensor]) -> Update:
    rate, epsilon = case.settings["learning_rate"], case.settings["epsilon"]
    fused = torch.optim.Adam(dense, rate, fused=True)
    lazy: Any = torch.optim.SparseAdam(sparse, rate, eps=epsilon) if sparse else None

    def update(number: int) -> None:
        # Keras adds epsilon before the second moment's bias correction, so it is rescaled here.
        fused.param_groups[0]["eps"] = epsilon / math.sqrt(1 - BETA_2 ** (number + 1))
        fused.step()
        if lazy:
            lazy.step()

    return update


def adagrad(case: Case, _: list[Tensor], sparse: list[Tensor]) -> Update:
    """Uses the unfused Adagrad. The fused one needs dense gradients, and is far slower."""
    # Keras has epsilon under the root. Starting the accumulator from it is the same formula.
    optimizer = torch.optim.Adagrad(
        sparse,
        case.settings["learning_rate"],
        initial_accumulator_value=case.settings["epsilon"],
        eps=0,
    )
    return lambda _: optimizer.step()


def rmsprop(case: Case, dense: list[Tensor], _: list[Tensor]) -> Update:
    """Uses the operations of torch.optim.RMSprop, but with epsilon under the square root."""
    rate, rho, epsilon = (case.settings[name] for name in ("learning_rate", "rho", "epsilon"))
    squares = [torch.zeros_like(weights) for weights in dense]

    def update(_: int) -> None:
        for weights, square in zip(dense, squares, strict=True):
            assert weights.grad is not None
            square.mul_(rho).addcmul_(weights.grad, weights.grad, value=1 - rho)
            weights.detach().addcdiv_(weights.grad, (square + epsilon).sqrt_(), value=-rate)

    return update


def batches_of(case: Case) -> dict[str, Tensor]:
    return {name: torch.from_numpy(column) for name, column in case.batches.items()}


def for_ranks(case: Case, module: nn.Module) -> Any:
    """Wraps the module in DDP and torch.compile, as far as the case asks for those."""
    forward: Any = module
    if case.ranks > 1:
        rendezvous = f"file://{case.directory}/rendezvous"
        distributed.init_process_group("gloo", rendezvous, rank=case.rank, world_size=case.ranks)
        forward = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    return torch.compile(forward) if case.is_compiled else forward


def step_of(case: Case) -> Step:
    module, batches = MODULES[case.workload](case), batches_of(case)
    sparse: list[Any] = [part.weight for part in module.modules() if getattr(part, "sparse", False)]
    dense: list[Tensor] = [
        weights
        for weights in module.parameters()
        if weights.requires_grad and not any(weights is each for each in sparse)
    ]
    methods = {"adam": adam, "adagrad": adagrad, "rmsprop": rmsprop}
    update = methods[case.method](case, dense, sparse)
    forward = for_ranks(case, module)

    def step(number: int) -> float:
        module.zero_grad()
        loss = forward(**{name: column[number] for name, column in batches.items()})
        loss.backward()
        update(number)
        return float(loss.detach())

    return step
