"""Compares the numbers of a run with those of another, or with a case's recorded answers."""

import json
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file

from harness import CASES

TOLERANCE = 5e-5
# The distance between 1 and the next number of each type.
SPACING = {"mixed_bfloat16": 2**-7, "mixed_float16": 2**-10}
# Over a run, rounding also flips ReLUs and the choices of pooling. In `conv`, Keras's own mixed
# precision strays from its float32 by 1.2% and 0.7%.
DRIFT = {"mixed_bfloat16": 2**-5, "mixed_float16": 2**-6}


def recorded_answers(case):
    answers = json.loads((CASES / case / "expected.json").read_text())
    weights = load_file(CASES / case / "expected.safetensors")
    return SimpleNamespace(losses=answers["loss"], evaluation=answers["eval"], weights=weights)


def distance(got, want):
    """Returns the largest error: absolute below 1, relative above, infinite if not comparable."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if got.shape != want.shape or not (np.isfinite(got).all() and np.isfinite(want).all()):
        return np.inf
    return np.max(np.abs(got - want) / np.maximum(1, np.abs(want)), initial=0)


def assert_close(got, want, tolerance=TOLERANCE, what="value"):
    """Compares numbers, arrays, or dictionaries of them with the same keys."""
    if isinstance(want, dict):
        assert sorted(got) == sorted(want), what
        for name in want:
            assert_close(got[name], want[name], tolerance, f"{what} {name}")
    else:
        off = distance(got, want)
        assert off <= tolerance, f"{what} is off by {off:.1e}:\n got {got}\nwant {want}"


def assert_same_training(got, want):
    """Compares two objects that have `losses`, a last `evaluation` and `weights`."""
    assert_close(got.losses, want.losses, what="losses")
    assert_close(got.evaluation, want.evaluation, what="evaluation")
    assert_close(got.weights, want.weights, what="weights")
