"""Matrix factorization: the dot product of a user and an item embedding, under Adagrad."""

from pathlib import Path

import numpy as np

from bench.workload import Problem, Rows, Size, log_uniform_ids, row_sharded, updated_bytes

TABLE_ROWS = {"user": 1_000_000, "item": 100_000}
WIDTH = 64
BATCH_SIZE = 4096


def recommender(size: Size, _: Path) -> Problem:
    random = np.random.default_rng(0)
    sizes = {name: size.scaled(rows) for name, rows in TABLE_ROWS.items()}
    ids = {
        name: log_uniform_ids(random, rows, size.steps * BATCH_SIZE) for name, rows in sizes.items()
    }
    # A rating is the product of a hidden number for the user and one for the item.
    user, item = (random.normal(1, 0.5, sizes[name])[each] for name, each in ids.items())
    tables = [
        {"name": f"{name}s", "inputs": name, "embedding": {"input_dim": rows, "output_dim": WIDTH}}
        for name, rows in sizes.items()
    ]
    job = {
        "data": {"features": {"user": "id", "item": "id", "rating": "number"}},
        "model": {"layers": [*tables, {"inputs": ["users", "items"], "dot": {"axes": 1}}]},
        "losses": {"label": "rating", "loss": "mse"},
        "optimizer": {
            "adagrad": {"learning_rate": 0.05, "initial_accumulator_value": 0, "epsilon": 1e-7}
        },
        "train": {"batch_size": BATCH_SIZE},
        "layout": row_sharded(".*/embeddings"),
    }
    updated = sum(len(np.unique(each[:BATCH_SIZE])) for each in ids.values())
    columns: Rows = {**ids, "rating": (user * item).astype(np.float32)}
    return Problem(job, columns, table_bytes=updated_bytes(updated, WIDTH, state_tensors=1))
