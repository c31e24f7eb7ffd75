"""What all cores of this machine can do at best."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bench.setups import CORES
from bench.workload import Problem


@dataclass(frozen=True)
class Machine:
    bytes_a_second: float
    operations_a_second: float

    def least_milliseconds(self, problem: Problem) -> float:
        moving = problem.table_bytes / self.bytes_a_second
        return 1000 * max(moving, problem.operations / self.operations_a_second)


def _best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=6))


def measure_machine() -> Machine:
    """Changes a gigabyte in place, and multiplies with the better of MKL and oneDNN."""
    torch.set_num_threads(CORES)
    values, side = torch.ones(250_000_000), 2048
    matrix = torch.rand(side, side)
    blocked = matrix.to_mkldnn()
    product = min(
        _best_seconds(lambda: matrix @ matrix),
        _best_seconds(lambda: torch.nn.functional.linear(blocked, blocked)),
    )
    return Machine(2 * values.nbytes / _best_seconds(values.neg_), 2 * side**3 / product)
