"""Under tensor parallelism only activations move, and the numbers are those of one rank."""

import numpy as np
import pytest

from comparisons import assert_same_training
from inputs import write_jsonl
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, layer, loss, make_job, split

STEPS = 3
CLASSES = 1001
SCORE = layer("dense", "score", units=1)
BY_HEADS = ["unsharded", "model", "unsharded"]
# The layers, the loss and the split kernels. No split divides evenly over three ranks.
PATTERNS = {
    "columns then rows": (
        [
            layer("dense", "up", units=1000, activation="tanh"),
            layer("dense", "down", units=512),
            SCORE,
        ],
        loss("mse", "score", metrics=["rmse"]),
        {"up/kernel": BY_COLUMNS, "down/kernel": BY_ROWS},
    ),
    "softmax": (
        [layer("dense", "classes", units=CLASSES, activation="softmax")],
        loss("sparse_categorical_crossentropy", "classes", "class", metrics=["perplexity"]),
        {"classes/kernel": BY_COLUMNS},
    ),
    "attention": (
        [
            layer("multi_head_attention", "mix", num_heads=4, key_dim=256, use_causal_mask=True),
            SCORE,
        ],
        loss("mse", "score", metrics=["rmse"]),
        {f"mix/{name}/kernel": BY_HEADS for name in ("query", "key", "value")}
        | {"mix/attention_output/kernel": ["model", "unsharded", "unsharded"]},
    ),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_no_kernel_moves(run, tmp_path, pattern):
    layers, objective, kernels = PATTERNS[pattern]
    random = np.random.default_rng(0)
    lengths = [3, 1, 2, 3]
    columns = {
        "ids": [random.integers(1, 7, size=length) for length in lengths],
        "class": [random.integers(CLASSES, size=length) for length in lengths],
        "y": [random.normal(size=length) for length in lengths],
    }
    write_jsonl(tmp_path / "train.jsonl", columns)
    # The table shows whether the gradient of the pattern's input is right.
    table = {"output_dim": 512, "mask_zero": True, "embeddings_initializer": "he_normal"}
    job = make_job(
        {"ids": ID, "class": ID, "y": NUMBER},
        [layer("embedding", "table", "ids", **table), *layers],
        [objective],
        data={"eval": "train.jsonl"},
        optimizer={"sgd": {"learning_rate": 0.005}},
        train={"steps": STEPS},
        layout=split(kernels),
    )

    result = run(job, "--mesh", "model=3")

    assert {result.uses[name] for name in kernels} == {"TENSOR_PARALLEL"}
    # To gather even one kernel, each rank would send at least a quarter of it.
    kernel_bytes = min(result.weights[name].nbytes for name in kernels)
    assert all(0 < sent / STEPS < kernel_bytes / 10 for sent in result.bytes_sent_by_rank)
    assert_same_training(result, run(job))
