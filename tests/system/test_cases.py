"""The reference cases give Keras's recorded answers on every mesh, and are really spread."""

import json
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from harness import CASES, MESHES, assert_same_training

# Three epochs of 4 * 50 + 3 rows, and of 3 * 32 + 1.
RECOMMENDER_ROWS = {
    "data=1": [609],
    "data=3": [210, 207, 192],
    "model=2": [306, 303],
    "data=2,model=2": [159, 159, 147, 144],
}
WIDE_ROWS = {
    "data=1": [291],
    "data=3": [102, 99, 90],
    "model=2": [147, 144],
    "data=2,model=2": [75, 72, 72, 72],
}
# The shape of each variable, and the rows of its first shard if the model axis halves it.
RECOMMENDER_VARIABLES = {
    "u/embeddings": ((101, 8), 51),
    "i/embeddings": ((37, 8), 19),
    "item_bias/embeddings": ((37, 1), 19),
}
WIDE_VARIABLES = {
    "feature/kernel": ((1003, 10), 502),
    "feature/bias": ((10,), None),
    "feature_2/kernel": ((10, 1), None),
    "feature_2/bias": ((1,), None),
}
EXPECTED = {
    "wide": (WIDE_ROWS, WIDE_VARIABLES),
    "recommender": (RECOMMENDER_ROWS, RECOMMENDER_VARIABLES),
    "recommender-momentum": (RECOMMENDER_ROWS, RECOMMENDER_VARIABLES),
}


def recorded_answers(case):
    answers = json.loads((CASES / case / "expected.json").read_text())
    weights = load_file(CASES / case / "expected.safetensors")
    return SimpleNamespace(losses=answers["loss"], evaluation=answers["eval"], weights=weights)


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("case", EXPECTED)
def test_case_gives_the_recorded_answers(run, case, mesh):
    result = run(CASES / case / "job.yaml", "--mesh", mesh)

    assert_same_training(result, recorded_answers(case))
    rows, variables = EXPECTED[case]
    assert result.rows_by_rank == rows[mesh]
    ranks = len(rows[mesh])
    for name, (shape, cut) in variables.items():
        if cut and "model=2" in mesh:
            halves = [((0, 0), (cut, shape[1])), ((cut, 0), (shape[0] - cut, shape[1]))]
            assert result.shards(name) == halves * (ranks // 2)
        else:
            assert result.shards(name) == [((0,) * len(shape), shape)] * ranks
    sent = [int(rank.get("bytes_sent", 0)) for rank in result.status["ranks"]]
    assert all(sent) if ranks > 1 else sent == [0]
