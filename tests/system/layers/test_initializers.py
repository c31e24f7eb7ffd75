"""Initializers draw other numbers than Keras's, so they are compared by their properties."""

import numpy as np
import pytest

from comparisons import assert_close
from inputs import write_jsonl
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, constant, layer, make_job, split


def scaling(scale, mode, distribution):
    return {"variance_scaling": {"scale": scale, "mode": mode, "distribution": distribution}}


def initial_weights(run, features, layers, *options, **sections):
    losses = [{"output": spec["name"]} for spec in layers]
    job = make_job(features, layers, losses, optimizer={"sgd": {"learning_rate": 0}}, **sections)
    return run(job, *options).weights


def test_initializers_have_the_statistics_of_keras(run, tmp_path):
    fan_in, fan_out = 150, 250
    # Each distribution has its largest draw, in standard deviations, and its kurtosis.
    truncated_deviation = 0.87962566
    uniform, truncated, normal = (3**0.5, 1.8), (2 / truncated_deviation, 2.3655), (None, 3)
    variances = {"glorot": 2 / (fan_in + fan_out), "he": 2 / fan_in, "lecun": 1 / fan_in}
    cases = [
        (None, 0, variances["glorot"] ** 0.5, uniform),
        ("random_uniform", 0, 0.05 / 3**0.5, uniform),
        ({"random_uniform": {"minval": 1, "maxval": 4}}, 2.5, 1.5 / 3**0.5, uniform),
        ("random_normal", 0, 0.05, normal),
        ({"random_normal": {"mean": -3, "stddev": 2}}, -3, 2, normal),
        ({"truncated_normal": {"mean": 1, "stddev": 2}}, 1, 2 * truncated_deviation, truncated),
        ("variance_scaling", 0, fan_in**-0.5, truncated),
        (scaling(2, "fan_out", "untruncated_normal"), 0, (2 / fan_out) ** 0.5, normal),
        (scaling(3, "fan_avg", "uniform"), 0, (3 * variances["glorot"]) ** 0.5, uniform),
        *((f"{name}_uniform", 0, var**0.5, uniform) for name, var in variances.items()),
        *((f"{name}_normal", 0, var**0.5, truncated) for name, var in variances.items()),
    ]
    write_jsonl(tmp_path / "train.jsonl", {"x": np.ones((1, fan_in)), "id": [fan_in - 1]})
    layers = [
        *(
            layer("dense", f"d{i}", "x", units=fan_out, kernel_initializer=case[0])
            for i, case in enumerate(cases)
        ),
        layer("embedding", "table", "id", output_dim=fan_out),
        layer(
            "dense",
            "flat",
            "x",
            units=1,
            kernel_initializer="ones",
            bias_initializer=constant(-2.5),
        ),
    ]

    weights = initial_weights(run, {"x": NUMBER, "id": ID}, layers)

    assert set(weights["d0/bias"]) == {0}
    assert set(weights["flat/kernel"].flat) == {1}
    assert set(weights["flat/bias"]) == {-2.5}
    drawn = {f"d{i}/kernel": case for i, case in enumerate(cases)} | {"table/embeddings": cases[1]}
    scores = []
    for name, (initializer, mean, deviation, (reach, kurtosis)) in drawn.items():
        assert weights[name].shape == (fan_in, fan_out)
        z = (weights[name].astype(np.float64).ravel() - mean) / deviation
        # Each bound is about five standard errors.
        assert z.mean() == pytest.approx(0, abs=0.026), initializer
        assert z.std() == pytest.approx(1, abs=0.02), initializer
        assert np.mean(z**4) / z.var() ** 2 == pytest.approx(kurtosis, abs=0.13), initializer
        if reach:
            assert 0.99 * reach < abs(z).max() < 1.0001 * reach, initializer
        scores.append(z)
    assert abs(np.corrcoef(scores) - np.eye(len(scores))).max() < 0.026, "variables share draws"


def test_matrices_and_the_defaults_of_layers(run, tmp_path):
    shapes = {"x": (1, 30), "steps": (1, 2, 30), "image": (1, 3, 5, 30)}
    write_jsonl(tmp_path / "train.jsonl", {name: np.ones(shape) for name, shape in shapes.items()})
    gain = {"gain": 2.5}
    starts = {"beta": 2, "gamma": 3, "moving_mean": 4, "moving_variance": 5}
    given = {f"{name}_initializer": constant(value) for name, value in starts.items()}
    layers = [
        layer("dense", "tall", "x", units=7, kernel_initializer="orthogonal"),
        layer("dense", "wide", "x", units=45, kernel_initializer={"orthogonal": gain}),
        layer("dense", "eye", "x", units=7, kernel_initializer="identity"),
        layer("dense", "scaled_eye", "x", units=45, kernel_initializer={"identity": gain}),
        layer(
            "conv2d", "filters", "image", filters=8, kernel_size=2, kernel_initializer="orthogonal"
        ),
        layer("conv2d", "conv", "image", filters=20, kernel_size=[3, 5]),
        layer("lstm", "lstm", "steps", units=25),
        layer("lstm", "forgetful", "steps", units=3, unit_forget_bias=False),
        layer(
            "lstm",
            "given",
            "steps",
            units=3,
            bias_initializer=constant(2),
            recurrent_initializer="ones",
        ),
        layer("bidirectional", "both", "steps", gru={"units": 25}),
        layer("multi_head_attention", "attention", "steps", num_heads=4, key_dim=20),
        layer("position_embedding", "positions", "steps", sequence_length=70),
        layer("position_embedding", "flat_positions", "steps", initializer="ones"),
        layer("batch_normalization", "batch", "x", momentum=1),
        layer("batch_normalization", "given_batch", "x", momentum=1, **given),
        layer("layer_normalization", "norm", "x"),
    ]
    layout = split(
        {
            "(tall|scaled_eye)/kernel": BY_ROWS,
            "(wide|eye)/kernel|lstm/recurrent_kernel": BY_COLUMNS,
            "lstm/bias": ["model"],
        }
    )

    weights = initial_weights(
        run, dict.fromkeys(shapes, NUMBER), layers, "--mesh", "model=3", layout=layout
    )

    forward, backward = (weights[f"both/{way}/recurrent_kernel"] for way in ("forward", "backward"))
    assert not np.allclose(forward, backward)
    orthonormal_rows = [
        weights["tall/kernel"].T,
        weights["wide/kernel"] / 2.5,
        weights["filters/kernel"].reshape(-1, 8).T,
        weights["lstm/recurrent_kernel"],
        forward,
        backward,
    ]
    for matrix in orthonormal_rows:
        assert_close(matrix @ matrix.T, np.eye(len(matrix)))
        assert np.all(matrix != 0)
    exact = {
        "eye/kernel": np.eye(30, 7),
        "scaled_eye/kernel": 2.5 * np.eye(30, 45),
        "lstm/bias": np.repeat([0, 1, 0, 0], 25),
        "forgetful/bias": np.zeros(12),
        "given/bias": np.repeat([2, 1, 2, 2], 3),
        "given/recurrent_kernel": np.ones((3, 12)),
        "both/forward/bias": np.zeros((2, 75)),
        "flat_positions/embeddings": np.ones((2, 30)),
        "norm/beta": np.zeros(30),
        "norm/gamma": np.ones(30),
    }
    for (name, value), default in zip(starts.items(), [0, 1, 0, 1], strict=True):
        exact |= {f"batch/{name}": np.full(30, default), f"given_batch/{name}": np.full(30, value)}
    assert_close({name: weights[name] for name in exact}, exact, tolerance=0)
    # Glorot's limit shows the fans. Of 2000 draws or more, the largest comes within 1% of it.
    fans = {
        "conv/kernel": 15 * (30 + 20),
        "lstm/kernel": 30 + 100,
        "both/backward/kernel": 30 + 75,
        "attention/query/kernel": 30 + 4 * 20,
        "attention/attention_output/kernel": 4 * 20 + 30,
        "positions/embeddings": 70 + 30,
    }
    reaches = {name: abs(weights[name]).max() / (6 / fan) ** 0.5 for name, fan in fans.items()}
    assert reaches == pytest.approx(dict.fromkeys(fans, 0.995), abs=0.0051)
