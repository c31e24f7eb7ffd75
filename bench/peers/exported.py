"""The training step of the workloads that are one PyTorch module, which gradmesh has exported."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.peers.by_hand import fused_adagrad_tables
from bench.peers.case import Case, Step
from bench.peers.in_pytorch import batches_of, for_ranks
from bench.peers.modules import weights_of
from bench.steps.batches import IGNORED, Batch, to_longest
from bench.steps.modules import build
from bench.steps.optimizers import optimizer_for, set_sparse_gradients
from bench.workload import UNPADDED

type Forward = Callable[..., Any]


def unpadded(batch: Batch) -> Batch:
    """Joins a batch's texts into one row, and asks only for the logits that have a label.

    Transformers documents both: it tells the texts apart by their `position_ids`, as with
    DataCollatorWithFlattening, and `logits_to_keep` may list positions.
    """
    is_real = batch["attention_mask"].bool()
    following = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)[is_real]
    kept = (following != IGNORED).nonzero()[:, 0]
    return {
        "input_ids": batch["input_ids"][is_real][None],
        "position_ids": (is_real.cumsum(1) - 1)[is_real][None],
        "logits_to_keep": kept,
        "labels": following[kept][None],
        "shift_labels": following[kept][None],
    }


def with_fused_tables(case: Case, module: Any, batches: list[Batch]) -> Forward:
    """Moves a DLRM's tables to FBGEMM, and joins each batch's ids as FBGEMM takes them."""
    starts = [table.weight.detach() for table in module.tables]
    del module.tables
    # This is the epsilon of torch.optim.Adagrad.
    tables = fused_adagrad_tables(starts, case.settings["learning_rate"], epsilon=1e-10)
    for batch in batches:
        batch["ids"] = torch.cat([batch.pop(f"id_{i}") for i in range(len(starts))])
    offsets = torch.arange(len(batches[0]["ids"]) + 1)
    loss_of = torch.compile(module.loss_of) if case.is_compiled else module.loss_of

    def forward(numbers: Tensor, clicked: Tensor, ids: Tensor) -> Any:
        dense = module.bottom(numbers)
        vectors = torch.cat([dense, tables(ids, offsets)], dim=1).view(
            len(dense), -1, dense.shape[1]
        )
        return loss_of(dense, vectors, clicked)

    return forward


def exported_step(system: str, case: Case) -> Step:
    module = build(*json.loads((case.directory / "model.json").read_text())).train()
    module.load_state_dict(weights_of(case))
    module.to(memory_format=torch.channels_last)
    # Adagrad is the only one of the optimizers that takes sparse gradients.
    set_sparse_gradients(module, case.method == "adagrad")
    columns = batches_of(case)
    batches = [
        to_longest(dict(zip(columns, parts, strict=True)))
        for parts in zip(*columns.values(), strict=True)
    ]
    for batch in batches:
        if "images" in batch:
            batch["images"] = batch["images"].contiguous(memory_format=torch.channels_last)
    if system == UNPADDED:
        batches = [unpadded(batch) for batch in batches]
    forward = (
        with_fused_tables(case, module, batches) if system == "FBGEMM" else for_ranks(case, module)
    )
    optimizer, _ = optimizer_for(module, case.method, case.settings)
    is_mixed = case.job["train"]["precision"] == "mixed_bfloat16"

    def step(number: int) -> float:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            loss = forward(**batches[number % len(batches)])["loss"]
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step
