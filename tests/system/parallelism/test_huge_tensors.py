"""Tensors beyond 2 GiB and 2^31 elements. These need 16 GB of memory and 20 GB of disk."""

import re
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from comparisons import assert_close
from harness import wait_for
from inputs import write_jsonl
from jobs import BY_ROWS, ID, NUMBER, constant, layer, loss, make_job, split
from outputs import Output

pytestmark = pytest.mark.slow

WIDTH = 64
ROWS = 2**31 // WIDTH + 1000


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path / "out")


def table_job(folder, rows, steps):
    """With constant initial weights, the losses do not depend on the size of the table."""
    path = write_jsonl(folder / f"{rows}.jsonl", {"id": [0, rows // 2, rows - 1], "y": [1, 2, 3]})
    start = constant(0.1)
    layers = [
        layer(
            "embedding",
            "table",
            "id",
            input_dim=rows,
            output_dim=WIDTH,
            embeddings_initializer=start,
        ),
        layer("dense", "out", "table", units=1, kernel_initializer=start),
    ]
    return make_job(
        {"id": ID, "y": NUMBER},
        layers,
        [loss("mse", "out")],
        data={"train": path},
        train={"batch_size": 3, "steps": steps},
        layout=split({"table/embeddings": BY_ROWS}),
    )


def test_a_table_of_over_two_billion_elements_trains_saves_and_loads(run, sandbox, tmp_path, out):
    small = run(table_job(tmp_path, 9, 2))
    first = run(table_job(tmp_path, ROWS, 2), "--mesh", "model=2", out=out)
    with safe_open(first.model_path, "numpy") as model:
        last_row = model.get_slice("table/embeddings")[ROWS - 1 :]
    assert_close(last_row, small.weights["table/embeddings"][-1:])
    assert all(
        int(rank["peak_memory_bytes"]) < 0.6 * ROWS * WIDTH * 4 for rank in first.status["ranks"]
    )
    first.model_path.unlink()

    job = table_job(tmp_path, ROWS, 10**9)
    process = run.start(job, "--mesh", "model=3", "--resume", "--out", out)
    wait_for(lambda: process.returncode is not None or len(Output(out).steps) >= 6, "more steps")

    ranks = sandbox.rank_pids()
    assert len(ranks) == 3, process.stderr
    for pid in ranks.values():
        read = int(re.search(r"rchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])
        assert ROWS * WIDTH * 4 / 3 < read < ROWS * WIDTH * 4 / 3 * 1.02
    process.stop(9)
    sandbox.assert_no_process_left()
    assert_close(Output(out).losses[:6], run(table_job(tmp_path, 9, 6)).losses)


def test_a_gradient_of_over_two_gibibytes_is_summed(run, tmp_path, out):
    side = 23_200
    write_jsonl(
        tmp_path / "train.jsonl", {"x": [[1.0] * side, [3.0] * side], "y": [[1.0] * side] * 2}
    )
    dense = layer("dense", "big", "x", units=side, use_bias=False, kernel_initializer="zeros")
    job = make_job(
        {"x": NUMBER, "y": NUMBER},
        [dense],
        [loss("mse", "big")],
        checkpoint={"enabled": False},
        layout=split({"big/kernel": ["unsharded", "unsharded"]}),
    )

    result = run(job, "--mesh", "data=2", out=out)

    assert min(result.bytes_sent_by_rank) > 2**31
    with safe_open(result.model_path, "numpy") as model:
        corners = [model.get_slice("big/kernel")[row : row + 1][0, -1] for row in (0, side - 1)]
    assert_close([corner * side for corner in corners], [0.4, 0.4])
