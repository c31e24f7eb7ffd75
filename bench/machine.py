"""Measures this machine's roofline: its memory bandwidth and its matrix-multiply throughput."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bench.setups import CORES
from bench.workload import Problem


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops_per_second: float

    def roofline_milliseconds(self, problem: Problem) -> float:
        """Returns the roofline's lower bound on the time of a step."""
        moving = problem.table_bytes / self.bytes_per_second
        return 1000 * max(moving, problem.flops / self.flops_per_second)


def _best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=6))


def measure_machine() -> Machine:
    """Times an in-place pass over 1 GB, and a matrix product in the faster of MKL and oneDNN."""
    torch.set_num_threads(CORES)
    values, side = torch.ones(250_000_000), 2048
    matrix = torch.rand(side, side)
    blocked = matrix.to_mkldnn()
    product = min(
        _best_seconds(lambda: matrix @ matrix),
        _best_seconds(lambda: torch.nn.functional.linear(blocked, blocked)),
    )
    return Machine(2 * values.nbytes / _best_seconds(values.neg_), 2 * side**3 / product)
