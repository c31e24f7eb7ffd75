"""The dot product of a user's row and an item's row from two large tables, under Adagrad."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.workload import Size, Step, log_uniform_ids

TABLE_ROWS = {"user": 1_000_000, "item": 100_000}
WIDTH = 64
BATCH_SIZE = 4096
INITIAL_RANGE = 0.05
LEARNING_RATE = 0.05
EPSILON = 1e-7


class Recommender:
    def __init__(self, size: Size) -> None:
        random = np.random.default_rng(0)
        self._steps = size.steps
        self._rows = {name: max(1, round(rows * size.scale)) for name, rows in TABLE_ROWS.items()}
        self._ids = {
            name: log_uniform_ids(random, rows, size.steps * BATCH_SIZE)
            for name, rows in self._rows.items()
        }
        # A rating is the product of a hidden number for the user and one for the item.
        user, item = (
            random.normal(1, 0.5, self._rows[name])[ids] for name, ids in self._ids.items()
        )
        self._ratings = np.round(user * item, 3)

    def write_job(self, directory: Path) -> dict[str, Any]:
        path = directory / "ratings.csv"
        table = np.column_stack([*self._ids.values(), self._ratings])
        np.savetxt(path, table, fmt="%d,%d,%.3f", header="user,item,rating", comments="")
        uniform = {"random_uniform": {"minval": -INITIAL_RANGE, "maxval": INITIAL_RANGE}}
        embedding = {"output_dim": WIDTH, "embeddings_initializer": uniform}
        tables = [
            {"name": f"{name}s", "inputs": [name], "embedding": embedding | {"input_dim": rows}}
            for name, rows in self._rows.items()
        ]
        score = {"name": "score", "inputs": ["users", "items"], "dot": {"axes": 1}}
        adagrad = {
            "learning_rate": LEARNING_RATE,
            "initial_accumulator_value": 0,
            "epsilon": EPSILON,
        }
        return {
            "data": {
                "train": str(path),
                "features": {"user": {"id": {}}, "item": {"id": {}}, "rating": {"number": {}}},
            },
            "model": {"layers": [*tables, score]},
            "losses": [{"output": "score", "label": "rating", "loss": "mse"}],
            "optimizer": {"adagrad": adagrad},
            "train": {"batch_size": BATCH_SIZE, "steps": self._steps},
            "layout": {"map": [{"match": ".*/embeddings", "dims": ["model", "unsharded"]}]},
        }

    def peers(self) -> Mapping[str, Callable[[], Step]]:
        return {"PyTorch": self._with_sparse_gradients, "PyTorch by hand": self._by_hand}

    def _with_sparse_gradients(self) -> Step:
        """PyTorch's own Adagrad. Its fused form takes only dense gradients, and is far slower."""
        tables, ids, ratings = self._tensors()
        # Keras has epsilon under the root. Starting the accumulator from it is the same formula.
        optimizer = torch.optim.Adagrad(
            [table.requires_grad_() for table in tables],
            lr=LEARNING_RATE,
            initial_accumulator_value=EPSILON,
            eps=0,
        )

        def step(number: int) -> float:
            user, item = (
                torch.nn.functional.embedding(batches[number], table, sparse=True)
                for batches, table in zip(ids, tables, strict=True)
            )
            optimizer.zero_grad()
            loss = _backpropagate(user, item, ratings[number])
            optimizer.step()
            return loss

        return step

    def _by_hand(self) -> Step:
        """Updates the batch's distinct rows directly, which beats PyTorch's sparse tensors."""
        tables, ids, ratings = self._tensors()
        accumulators = [torch.full_like(table, EPSILON) for table in tables]

        def step(number: int) -> float:
            fetched, vectors = [], []
            for batches, table in zip(ids, tables, strict=True):
                distinct, positions = torch.unique(batches[number], return_inverse=True)
                rows = table.index_select(0, distinct).requires_grad_()
                fetched.append((distinct, rows))
                vectors.append(rows.index_select(0, positions))
            loss = _backpropagate(vectors[0], vectors[1], ratings[number])
            for table, accumulator, (distinct, rows) in zip(
                tables, accumulators, fetched, strict=True
            ):
                assert rows.grad is not None
                squares = accumulator.index_select(0, distinct).addcmul_(rows.grad, rows.grad)
                accumulator.index_copy_(0, distinct, squares)
                updated = rows.detach().addcdiv_(rows.grad, squares.sqrt_(), value=-LEARNING_RATE)
                table.index_copy_(0, distinct, updated)
            return loss

        return step

    def _tensors(self) -> tuple[list[torch.Tensor], list[torch.Tensor], torch.Tensor]:
        """New tables, and the ids and ratings with one row for each batch."""
        tables = [
            torch.empty(rows, WIDTH).uniform_(-INITIAL_RANGE, INITIAL_RANGE)
            for rows in self._rows.values()
        ]
        ids = [torch.from_numpy(each).view(-1, BATCH_SIZE) for each in self._ids.values()]
        return tables, ids, torch.from_numpy(self._ratings).float().view(-1, BATCH_SIZE)


def _backpropagate(user: torch.Tensor, item: torch.Tensor, ratings: torch.Tensor) -> float:
    loss = torch.nn.functional.mse_loss((user * item).sum(dim=1), ratings)
    torch.autograd.backward(loss)
    return loss.item()
