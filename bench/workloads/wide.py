"""A dense layer behind a million sparse inputs, under Adam."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from bench.workload import Problem, Rows, Size, log_uniform_ids, row_sharded, updated_bytes

INPUTS = 1_000_000
UNITS = 100
BATCH_SIZE = 1024
IDS_IN_A_ROW = 40
# On a CPU, gradmesh updates the untouched rows of an embedding table once in this many steps.
STEPS_IN_A_SWEEP = 16


def wide(size: Size, directory: Path, is_lazy: bool = False) -> Problem:
    random = np.random.default_rng(0)
    inputs, count = size.scaled(INPUTS), size.steps * BATCH_SIZE
    ids = log_uniform_ids(random, inputs, count * IDS_IN_A_ROW).reshape(count, -1)
    evidence = random.normal(size=inputs)[ids].sum(axis=1)
    clicks = (evidence > np.median(evidence)).astype(np.float32)

    offsets = np.arange(count + 1) * IDS_IN_A_ROW
    entries = {"indices": ids.ravel(), "values": np.ones(ids.size, np.float32)}
    lists = [pa.ListArray.from_arrays(offsets, each) for each in entries.values()]
    table = pa.table({"ids": pa.StructArray.from_arrays(lists, list(entries)), "click": clicks})
    parquet.write_table(table, directory / "rows.parquet")

    hidden = {"units": UNITS, "activation": "relu"}
    job = {
        "data": {
            "train": str(directory / "rows.parquet"),
            "features": {"ids": {"sparse": {"size": inputs}}, "click": "number"},
        },
        "model": {
            "layers": [
                {
                    "name": "hidden",
                    "inputs": "ids",
                    "dense": hidden | ({} if is_lazy else {"kernel_regularizer": {"l1": 1e-7}}),
                },
                {"dropout": {"rate": 0.2 * size.has_dropout}},
                {"name": "score", "dense": {"units": 1}},
            ]
        },
        "losses": {"label": "click", "loss": "binary_crossentropy", "from_logits": True},
        "optimizer": {
            "adam": {"learning_rate": 0.003, "epsilon": 1e-7},
            "sparse_updates": "lazy" if is_lazy else "exact",
        },
        "train": {"batch_size": BATCH_SIZE},
        "layout": row_sharded("hidden/kernel"),
    }
    updated = len(np.unique(ids[:BATCH_SIZE])) + (0 if is_lazy else inputs / STEPS_IN_A_SWEEP)
    rows: Rows = {"ids": ids, "click": clicks}
    return Problem(job, rows, table_bytes=updated_bytes(updated, UNITS, state_tensors=2))
