"""Makes the PyTorch modules of `bench.steps` workloads of `python -m bench`."""

import json
from collections.abc import Callable
from pathlib import Path

import torch

from bench.steps.workloads import Scale, Training
from bench.workload import Problem, Size

# A workload takes its batches twice, or more often if it would need more than these.
MOST_BATCHES = 200


def exported(
    make: Callable[[Scale], Training], precision: str = "float32", is_uneven: bool = True
) -> Callable[[Size, Path], Problem]:
    def problem(size: Size, directory: Path) -> Problem:
        torch.manual_seed(0)
        training = make(
            Scale(
                batches=min(size.steps // 2, MOST_BATCHES),
                is_full=size.scale >= 1,
                dropout=0.1 * size.has_dropout,
                is_uneven=is_uneven,
            )
        )
        (directory / "model.json").write_text(json.dumps(training.model))
        # Two systems round to 16 bits in other places, so their losses are compared in float32.
        job = training.job(size.steps, precision if size.has_dropout else "float32", directory)
        return Problem(job, {name: column.numpy() for name, column in training.rows.items()})

    return problem
