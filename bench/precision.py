"""Compares the time of a step in mixed precision with that in float32, on one rank of this CPU."""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import gradmesh
from bench.compare import with_range
from bench.encoders import encoder, encoder_job, synthetic_rows

PRECISIONS = ["float32", "mixed_bfloat16", "mixed_float16"]
WARM_UP_STEPS = 2


def layers_job(x: Any, layers: list[Any], steps: int) -> gradmesh.Job:
    """Returns a job that trains `layers` on the single batch `x` for `steps` steps."""
    return gradmesh.Job(
        data={
            "train": {"x": x, "y": np.linspace(0, 1, len(x))},
            "features": {"x": "id" if x.dtype.kind == "i" else "number"},
        },
        model={"layers": [layers[0] | {"inputs": "x"}, *layers[1:], {"dense": {"units": 1}}]},
        losses={"label": "y", "loss": "mse"},
        optimizer={"adam": {"learning_rate": 1e-4}},
        train={"batch_size": len(x), "steps": steps},
    )


def ids(*shape: int) -> Any:
    return np.random.default_rng(0).integers(1000, size=shape)


def dense(width: int, steps: int) -> gradmesh.Job:
    layers = [{"embedding": {"output_dim": width}}]
    hidden = [{"dense": {"units": width, "activation": "relu"}}] * 4
    return layers_job(ids(512), [*layers, *hidden], steps)


def lstm() -> gradmesh.Job:
    layers = [{"embedding": {"output_dim": 128}}, {"bidirectional": {"lstm": {"units": 256}}}]
    return layers_job(ids(64, 40), layers, steps=12)


def convolutions() -> gradmesh.Job:
    layer = {"conv2d": {"filters": 64, "kernel_size": 3, "padding": "same", "activation": "relu"}}
    images = ids(32, 32, 32, 3) / 1000
    return layers_job(images, [*[layer] * 4, {"global_average_pooling2d": {}}], steps=8)


def transformer() -> gradmesh.Job:
    return encoder_job(encoder("MiniLM-L6"), synthetic_rows("MiniLM-L6", 6 * 16, 32), batch_size=16)


JOBS: dict[str, Callable[[], gradmesh.Job]] = {
    "transformer": transformer,
    "lstm": lstm,
    "convolutions": convolutions,
    "dense": lambda: dense(1024, steps=12),
    "small-dense": lambda: dense(64, steps=500),
}


def step_seconds(job: gradmesh.Job, precision: str) -> float:
    # The loss scale is low enough never to overflow, since a skipped step would look fast.
    train = {"precision": precision, "loss_scale": {"initial_scale": 128}}
    job = job.replace(train=train, checkpoint={"enabled": False}, resources={"threads": 1})
    with TemporaryDirectory(prefix="gradmesh-bench-") as directory:
        steps = gradmesh.run(job, out=Path(directory, "out"), progress=False).metrics
    if any(step.get("skipped") for step in steps):
        raise SystemExit(f"a step overflowed in {precision}")
    return float(median(step["seconds"] for step in steps[WARM_UP_STEPS:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=JOBS, help="default: all")
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs in each precision (default: %(default)s)"
    )
    options = parser.parse_args()
    for name in options.jobs or JOBS:
        job = JOBS[name]()
        runs = [[step_seconds(job, each) for each in PRECISIONS] for _ in range(options.repeats)]
        print(f"{name}: float32 takes {with_range([1000 * run[0] for run in runs])} ms a step")
        for i, precision in enumerate(PRECISIONS[1:], 1):
            ratios = [run[i] / run[0] for run in runs]
            print(f"  {precision} takes {with_range(ratios)} times that", flush=True)


if __name__ == "__main__":
    main()
