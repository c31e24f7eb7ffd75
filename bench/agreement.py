"""Checks on a small problem that each peer computes gradmesh's losses, before anything is timed."""

from pathlib import Path

import numpy as np

from bench.setups import BenchmarkError, own_setup, peer_setup, write_initial_weights, write_problem
from bench.workload import Peer, Size, Workload

SMALL = Size(steps=5, scale=0.02, has_dropout=False)
TOLERANCE = 2e-4


def check_agreement(name: str, workload: Workload, folder: Path) -> float:
    """Returns the largest relative difference in any loss. Raises BenchmarkError if too large."""
    write_problem(workload, SMALL, folder)
    write_initial_weights(folder)
    ours = np.array(own_setup(folder, ranks=1, threads=1).run().losses)
    largest = 0.0
    # A compiled peer runs the same code as the plain one, if there is such.
    plain = {peer for peer in workload.peers if not peer.is_compiled}
    for peer in [p for p in workload.peers if p in plain or Peer(p.system) not in plain]:
        theirs = np.array(peer_setup(name, folder, peer, threads=1).run().losses)
        difference = float(np.max(np.abs(theirs / ours - 1)))
        if not difference <= TOLERANCE:
            raise BenchmarkError(f"{peer.system} has the losses {theirs}, but gradmesh {ours}")
        largest = max(largest, difference)
    return largest
