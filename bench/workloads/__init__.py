"""The workloads, by name."""

from collections.abc import Callable

from bench.workload import Size, Workload
from bench.workloads.recommender import Recommender

WORKLOADS: dict[str, Callable[[Size], Workload]] = {"recommender": Recommender}
