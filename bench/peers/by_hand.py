"""Hand-optimized embedding updates, which avoid PyTorch's sparse tensors and its optimizers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.peers.case import Case, Step
from bench.peers.in_pytorch import BETA_1, BETA_2, adam, batches_of
from bench.peers.modules import WideHead, rating_loss, weights_of

FEATURES = ("user", "item")


def gradient_of(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad


def recommender_step(case: Case) -> Step:
    """Returns a step that applies Adagrad directly to the batch's distinct embedding rows."""
    weights, batches = weights_of(case), batches_of(case)
    tables = [weights[f"{name}s/embeddings"] for name in FEATURES]
    accumulators = [torch.full_like(table, case.settings["epsilon"]) for table in tables]
    rate = case.settings["learning_rate"]

    def step(number: int) -> float:
        fetched, vectors = [], []
        for name, table in zip(FEATURES, tables, strict=True):
            distinct, positions = torch.unique(batches[name][number], return_inverse=True)
            rows = table.index_select(0, distinct).requires_grad_()
            fetched.append((distinct, rows))
            vectors.append(rows.index_select(0, positions))
        loss = rating_loss(vectors[0], vectors[1], batches["rating"][number])
        torch.autograd.backward(loss)
        for table, accumulator, (distinct, rows) in zip(tables, accumulators, fetched, strict=True):
            gradient = gradient_of(rows)
            squares = accumulator.index_select(0, distinct).addcmul_(gradient, gradient)
            accumulator.index_copy_(0, distinct, squares)
            updated = rows.detach().addcdiv_(gradient, squares.sqrt_(), value=-rate)
            table.index_copy_(0, distinct, updated)
        return loss.item()

    return step


def wide_step(case: Case) -> Step:
    """Returns a step with hand-written Adam for the sparse layer's weight.

    An exact step is one pass over the whole weight, once compiled. A lazy step updates only the
    batch's rows.
    """
    weights, batches = weights_of(case), batches_of(case)
    head, kernel = WideHead(case, weights), weights["hidden/kernel"]
    update_head = adam(case, list(head.parameters()), [])
    state = [kernel, torch.zeros_like(kernel), torch.zeros_like(kernel)]
    l1, epsilon = case.l1, case.settings["epsilon"]
    all_gradients = torch.zeros_like(kernel) if l1 else torch.empty(0)

    def sweep(values: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, rate: Tensor) -> Any:
        penalty = l1 * values.abs().sum() if l1 else 0
        gradient = gradient + l1 * values.sign() if l1 else gradient
        mean.lerp_(gradient, 1 - BETA_1)
        square.mul_(BETA_2).addcmul_(gradient, gradient, value=1 - BETA_2)
        values.addcdiv_(mean * -rate, square.sqrt().add_(epsilon))
        return penalty

    update = torch.compile(sweep) if case.is_compiled else sweep

    def step(number: int) -> float:
        distinct, positions = torch.unique(batches["ids"][number], return_inverse=True)
        rows = kernel.index_select(0, distinct).requires_grad_()
        head.zero_grad()
        loss = head(functional.embedding_bag(positions, rows, mode="sum"), batches["click"][number])
        loss.backward()
        update_head(number)
        correction = math.sqrt(1 - BETA_2 ** (number + 1)) / (1 - BETA_1 ** (number + 1))
        rate = torch.tensor(case.settings["learning_rate"] * correction)
        if l1:
            all_gradients.index_copy_(0, distinct, gradient_of(rows))
            loss = loss + update(state[0], state[1], state[2], all_gradients, rate)
            all_gradients.index_fill_(0, distinct, 0)
        else:
            parts = [rows.detach(), *(moment.index_select(0, distinct) for moment in state[1:])]
            update(parts[0], parts[1], parts[2], gradient_of(rows), rate)
            for whole, part in zip(state, parts, strict=True):
                whole.index_copy_(0, distinct, part)
        return float(loss.detach())

    return step


def fused_adagrad_tables(starts: list[Tensor], learning_rate: float, epsilon: float) -> Any:
    """Returns FBGEMM's tables with these weights. Their backward pass updates them."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fused

    tables = fused.SplitTableBatchedEmbeddingBagsCodegen(
        [(*each.shape, fused.EmbeddingLocation.HOST, fused.ComputeDevice.CPU) for each in starts],
        optimizer=fused.OptimType.EXACT_ADAGRAD,
        learning_rate=learning_rate,
        eps=epsilon,
        bounds_check_mode=fused.BoundsCheckMode.NONE,
    )
    for table, start in zip(tables.split_embedding_weights(), starts, strict=True):
        table.copy_(start)
    return tables


def fused_tables_step(case: Case) -> Step:
    """Returns the recommender's step on FBGEMM."""
    weights, batches = weights_of(case), batches_of(case)
    starts = [weights[f"{name}s/embeddings"] for name in FEATURES]
    tables = fused_adagrad_tables(starts, case.settings["learning_rate"], epsilon=0)
    for (accumulator,) in tables.split_optimizer_states():
        accumulator.fill_(case.settings["epsilon"])
    ids = torch.cat([batches[name] for name in FEATURES], dim=1)
    offsets = torch.arange(ids.shape[1] + 1)

    def step(number: int) -> float:
        user, item = tables(ids[number], offsets).chunk(2, dim=1)
        loss = rating_loss(user, item, batches["rating"][number])
        torch.autograd.backward(loss)
        return loss.item()

    return step


STEPS: dict[str, Callable[[Case], Step]] = {
    "wide": wide_step,
    "wide-lazy": wide_step,
    "recommender": recommender_step,
}
