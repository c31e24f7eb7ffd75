"""The reference cases give Keras's recorded answers on every mesh, and are really spread."""

import numpy as np
import pytest

from comparisons import assert_close, assert_same_training, recorded_answers
from harness import CASE_NAMES, CASES
from jobs import BY_COLUMNS, BY_ROWS

MESHES = [(1, 1), (3, 1), (1, 2), (1, 3), (2, 2)]
TABLES = dict.fromkeys(["u/embeddings", "i/embeddings", "item_bias/embeddings"], BY_ROWS)
# The batches of an epoch, and the variables that the job's layout map splits.
EXPECTED = {
    "wide": ([32] * 3 + [1], {"feature/kernel": BY_ROWS}),
    "recommender": ([50] * 4 + [3], TABLES),
    "recommender-momentum": ([50] * 4 + [3], TABLES),
    "seq2seq": ([8] * 5 + [3], {"emb/embeddings": BY_ROWS, "project/kernel": BY_COLUMNS}),
    "conv": ([12] * 3 + [2], {"out/kernel": ["data", "model"]}),
    "two-heads": ([20] * 3 + [3], {"hidden/kernel": BY_COLUMNS}),
    "bilstm": (
        [16] * 3 + [5],
        {
            "hidden/kernel": BY_COLUMNS,
            "hidden_2/kernel": BY_ROWS,
            "rnn/forward/recurrent_kernel": ["data", "unsharded"],
            "rnn/backward/recurrent_kernel": ["data", "unsharded"],
        },
    ),
}


def shares(size, parts):
    return [len(part) for part in np.array_split(range(size), parts)]


def rows_of_an_epoch(batches, ranks):
    """Returns each rank's row count. A short batch is cut like a full one, rounding up."""
    ends = np.cumsum(shares(batches[0], ranks))
    return sum(np.diff(np.ceil(ends * rows / batches[0]), prepend=0) for rows in batches)


def shards(shape, dims, data, model):
    """Yields the (offset, shape) of each rank's shard."""
    for row, column in np.ndindex(data, model):
        places = {"unsharded": (0, 1), "data": (row, data), "model": (column, model)}
        ranges = []
        for size, axis in zip(shape, dims, strict=True):
            index, parts = places[axis]
            sizes = shares(size, parts)
            ranges.append((sum(sizes[:index]), sizes[index]))
        yield tuple(zip(*ranges, strict=True))


@pytest.mark.parametrize(("data", "model"), MESHES)
@pytest.mark.parametrize("case", CASE_NAMES)
def test_case_gives_the_recorded_answers(run, case, data, model):
    result = run(CASES / case / "job.yaml", "--mesh", f"data={data},model={model}")

    assert_same_training(result, recorded_answers(case))
    batches, layout = EXPECTED[case]
    epochs, ranks = len(result.losses) // len(batches), data * model
    assert result.rows_by_rank == list(epochs * rows_of_an_epoch(batches, ranks))
    for name, dims in layout.items():
        assert result.shards(name) == list(shards(result.weights[name].shape, dims, data, model))
    assert all(result.bytes_sent_by_rank) if ranks > 1 else result.bytes_sent_by_rank == [0]
    if ranks == 1:
        (path,) = (CASES / case).glob("eval.*")
        assert_close(run.evaluate(result, "--data", path, "--ranks", 2), result.evaluation)
