"""Compares `convention: torch` with PyTorch's own optimizers."""

import numpy as np
import pytest
import torch
from torch import optim

from comparisons import assert_close, distance
from harness import assert_mentions
from inputs import write_jsonl, write_safetensors
from jobs import BY_ROWS, ID, NUMBER, layer, line_job, loss, make_job, split

STEPS = 8
ROWS = 4
RATE_FACTOR = 0.8
# Each entry has our method and options, then PyTorch's. A large epsilon shows where it is added.
OPTIMIZERS = {
    "sgd": ("sgd", {}, optim.SGD, {}),
    "adagrad": ("adagrad", {}, optim.Adagrad, {}),
    "rmsprop": ("rmsprop", {}, optim.RMSprop, {}),
    "adam": ("adam", {}, optim.Adam, {}),
    "adamw": ("adamw", {}, optim.AdamW, {}),
    "adadelta": ("adadelta", {}, optim.Adadelta, {}),
} | {
    f"{method}_{'_'.join(options)}": (
        method,
        {"learning_rate": 0.05, "weight_decay": 0.3} | options,
        theirs,
        {"lr": 0.05, "weight_decay": 0.3}
        | {k.replace("epsilon", "eps"): v for k, v in options.items()},
    )
    for method, theirs, options in [
        ("sgd", optim.SGD, {"momentum": 0.8}),
        ("sgd", optim.SGD, {"momentum": 0.8, "nesterov": True}),
        ("adagrad", optim.Adagrad, {"epsilon": 0.1, "initial_accumulator_value": 0.01}),
        ("rmsprop", optim.RMSprop, {"epsilon": 0.1, "momentum": 0.7, "centered": True}),
        ("adam", optim.Adam, {"epsilon": 0.1, "amsgrad": True}),
        ("adamw", optim.AdamW, {"epsilon": 0.1}),
        ("adadelta", optim.Adadelta, {"epsilon": 0.1, "rho": 0.7}),
    ]
}


@pytest.mark.parametrize("clip", [None, 0.5])
def test_every_method_follows_pytorch_under_a_schedule(run, tmp_path, clip):
    random = np.random.default_rng(0)
    ids, y = random.integers(7, size=STEPS * ROWS), random.normal(size=STEPS * ROWS)
    first = {
        "table/embeddings": random.normal(size=(9, 5)),
        "out/kernel": random.normal(size=(5, 1)),
    }
    start = {f"{name}_{part}": values for name in OPTIMIZERS for part, values in first.items()}
    start["unused/kernel"] = np.ones((1, 1))
    write_jsonl(tmp_path / "train.jsonl", {"id": ids, "y": y})
    layers = [layer("dense", "unused", "y", units=1, use_bias=False)]
    for name in OPTIMIZERS:
        layers.append(layer("embedding", f"{name}_table", "id", input_dim=9, output_dim=5))
        layers.append(layer("dense", f"{name}_out", f"{name}_table", units=1, use_bias=False))
    job = make_job(
        {"id": ID, "y": NUMBER},
        layers,
        [loss("mse", f"{name}_out") for name in OPTIMIZERS],
        model={"weights": write_safetensors(tmp_path / "start.safetensors", start)},
        optimizer={
            "adamw": {},
            "convention": "torch",
            **({"global_clipnorm": clip} if clip else {}),
            "schedule": {"exponential_decay": {"decay_steps": 1, "decay_rate": RATE_FACTOR}},
            "groups": [
                {"match": f"{name}_(table|out)/.*", method: options}
                for name, (method, options, _, _) in OPTIMIZERS.items()
            ],
        },
        train={"batch_size": ROWS},
        layout=split({".*/embeddings": BY_ROWS}),
    )

    result = run(job, "--ranks", 2)

    weights = {
        name: torch.tensor(w, dtype=torch.float32, requires_grad=True) for name, w in start.items()
    }
    pairs = {name: [weights[f"{name}_{part}"] for part in first] for name in OPTIMIZERS}
    theirs = [make(pairs[name], **options) for name, (_, _, make, options) in OPTIMIZERS.items()]
    theirs.append(optim.AdamW([weights["unused/kernel"]]))
    for batch, labels in zip(ids.reshape(STEPS, -1), y.reshape(STEPS, -1, 1), strict=True):
        for table, kernel in pairs.values():
            (table[batch] @ kernel - torch.tensor(labels).float()).square().mean().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(weights.values(), clip)
        for optimizer in theirs:
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= RATE_FACTOR
    assert_close(result.weights, {name: w.detach() for name, w in weights.items()}, 2e-6)
    moved = [name for name in start if distance(result.weights[name], start[name]) > 2e-5]
    assert len(moved) == 2 * len(OPTIMIZERS)


def test_method_that_pytorch_lacks_is_refused(run, tmp_path):
    job = line_job(tmp_path, 1) | {"optimizer": {"lion": {}, "convention": "torch"}}
    assert_mentions(run.refused(job), "optimizer", "PyTorch has no lion")
