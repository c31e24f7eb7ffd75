"""Layers against Keras. A job holds many small models side by side, each with its own loss."""

import numpy as np
import pytest

from harness import write_jsonl
from jobs import ID, NUMBER, constant, layer, loss, make_job
from keras_reference import assert_trains_like_keras

ROWS = 56
TRAIN = {"batch_size": 16, "epochs": 2}
ACTIVATIONS = [
    *("elu", "exponential", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "leaky_relu"),
    *("linear", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu", "sigmoid", "silu"),
    *("softmax", "softplus", "swish", "tanh"),
]


def check_layers(run, features, columns, layers, outputs):
    """`outputs` maps the layers that get a loss to the shape of one of their rows."""
    random = np.random.default_rng(1)
    labels = {f"{name}_y": random.normal(size=(ROWS, *shape)) for name, shape in outputs.items()}
    losses = [loss("mse", name, f"{name}_y") for name in outputs]
    job = make_job(features | dict.fromkeys(labels, NUMBER), layers, losses, train=TRAIN)
    assert_trains_like_keras(run, job, columns | labels, "--ranks", 2)


def test_dense(run):
    random = np.random.default_rng(0)
    # Some rows are empty, and some name an index twice.
    indices = [random.integers(12, size=random.integers(6)) for _ in range(ROWS)]
    columns = {
        "flat": random.normal(size=(ROWS, 5)),
        "steps": random.normal(size=(ROWS, 3, 4)),
        "few": [{"indices": i, "values": random.normal(size=len(i))} for i in indices],
    }
    penalties = {"kernel_regularizer": {"l1": 0.02, "l2": 0.03}, "bias_regularizer": {"l2": 0.05}}
    layers = [
        layer("dense", "plain", "flat", units=3),
        layer("dense", "unbiased", "flat", units=3, use_bias=False),
        layer("dense", "penalised", "flat", units=3, activation="tanh", **penalties),
        layer("dense", "bare_l1", "flat", units=3, kernel_regularizer="l1"),
        layer("dense", "bare_l2", "flat", units=3, kernel_regularizer="l2"),
        layer("dense", "each_step", "steps", units=3),
        layer("dense", "sparse", "few", units=3, activation="tanh", **penalties),
        layer("dense", "sparse_unbiased", "few", units=3, use_bias=False),
    ]
    outputs = {spec["name"]: (3,) for spec in layers} | {"each_step": (3, 3)}
    features = {"flat": NUMBER, "steps": NUMBER, "few": {"sparse": {"size": 14}}}
    check_layers(run, features, columns, layers, outputs)


def test_embedding(run):
    random = np.random.default_rng(0)
    # Long lists are rare, so a rank must pad to a length that only another rank's row has.
    lengths = random.choice([0, 1, 2, 3, 6], size=ROWS, p=[0.1, 0.3, 0.3, 0.25, 0.05])
    lists = [random.integers(1, 8, size=length) for length in lengths]
    columns = {"one": random.integers(9, size=ROWS), "ragged": lists, "cut": lists}
    table = {"input_dim": 10, "output_dim": 3}
    layers = [
        layer("embedding", "single", "one", **table),
        layer(
            "embedding",
            "penalised",
            "one",
            **table,
            embeddings_regularizer={"l1": 0.02, "l2": 0.03},
        ),
        layer("embedding", "fixed_length", "cut", **table),
        layer("embedding", "keys", "ragged", **table),
        layer("embedding", "values", "ragged", **table),
        layer("dot", "over_the_list", "keys", "values", axes=1),
    ]
    outputs = {"single": (3,), "penalised": (3,), "fixed_length": (2, 3), "over_the_list": (3, 3)}
    features = {"one": ID, "ragged": ID, "cut": {"id": {"length": 2, "pad_value": 9}}}
    check_layers(run, features, columns, layers, outputs)


def test_merging_layers(run):
    random = np.random.default_rng(0)
    shapes = {"a": (4,), "b": (4,), "one": (1,), "p": (3, 4), "q": (3, 4), "r": (4, 2), "s": (3, 1)}
    columns = {f"{name}_x": random.normal(size=(ROWS, *shape)) for name, shape in shapes.items()}
    sources = [
        layer("dense", name, f"{name}_x", units=shape[-1], activation="tanh")
        for name, shape in shapes.items()
    ]
    merges = [
        (layer("dot", "dot", "a", "b", axes=1), (1,)),
        (layer("dot", "cosine", "a", "b", axes=-1, normalize=True), (1,)),
        (layer("dot", "dot_of_last_axes", "p", "q", axes=2), (3, 3)),
        (layer("dot", "dot_of_middle_axes", "p", "s", axes=1), (4, 1)),
        (layer("dot", "cosine_of_two_axes", "p", "r", axes=[2, 1], normalize=True), (3, 2)),
        (layer("dot", "matrix_dot_vector", "p", "a", axes=[2, 1]), (3,)),
        (layer("dot", "vector_dot_matrix", "a", "r", axes=1), (2,)),
        (layer("add", "sum_of_three", "a", "b", "one"), (4,)),
        (layer("add", "sum_over_columns", "s", "p"), (3, 4)),
        (layer("add", "sum_over_steps", "p", "a"), (3, 4)),
        (layer("concatenate", "joined", "a", "one", "b_x"), (9,)),
        (layer("concatenate", "joined_columns", "p", "s"), (3, 5)),
        (layer("concatenate", "joined_steps", "p", "q", axis=1), (6, 4)),
    ]
    layers = sources + [merge for merge, _ in merges]
    outputs = {merge["name"]: shape for merge, shape in merges}
    check_layers(run, dict.fromkeys(columns, NUMBER), columns, layers, outputs)


def test_activations(run):
    # The offsets reach the bends of relu6 and the hard activations, but would blow up exponential.
    random = np.random.default_rng(0)
    columns = {"x": random.normal(size=(ROWS, 3)), "offset": random.uniform(-8, 8, (ROWS, 4))}
    layers = []
    for name in ACTIVATIONS:
        layers.append(layer("dense", f"{name}_dense", "x", units=4, activation=name))
        if name != "exponential":
            layers.append(layer("add", f"{name}_shifted", f"{name}_dense", "offset"))
            layers.append(layer("activation", name, activation=name))
        else:
            layers.append(layer("activation", name, activation="tanh"))
    outputs = dict.fromkeys(ACTIVATIONS, (4,))
    check_layers(run, dict.fromkeys(columns, NUMBER), columns, layers, outputs)


def test_initializers_have_the_statistics_of_keras(run, tmp_path):
    fan_in, fan_out = 150, 250
    # How far each kind of draw reaches, in standard deviations, and its kurtosis.
    truncated_deviation = 0.87962566
    uniform, truncated, normal = (3**0.5, 1.8), (2 / truncated_deviation, 2.3655), (None, 3)
    variances = {"glorot": 2 / (fan_in + fan_out), "he": 2 / fan_in, "lecun": 1 / fan_in}
    cases = [
        ("random_uniform", 0, 0.05 / 3**0.5, uniform),
        ({"random_uniform": {"minval": 1, "maxval": 4}}, 2.5, 1.5 / 3**0.5, uniform),
        ("random_normal", 0, 0.05, normal),
        ({"random_normal": {"mean": -3, "stddev": 2}}, -3, 2, normal),
        ({"truncated_normal": {"mean": 1, "stddev": 2}}, 1, 2 * truncated_deviation, truncated),
        *((f"{name}_uniform", 0, var**0.5, uniform) for name, var in variances.items()),
        *((f"{name}_normal", 0, var**0.5, truncated) for name, var in variances.items()),
    ]
    write_jsonl(tmp_path / "train.jsonl", {"x": np.ones((1, fan_in)), "id": [fan_in - 1]})
    layers = [
        *(
            layer("dense", f"d{i}", "x", units=fan_out, kernel_initializer=case[0])
            for i, case in enumerate(cases)
        ),
        layer("dense", "default", "x", units=fan_out),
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
    job = make_job(
        {"x": NUMBER, "id": ID},
        layers,
        [{"output": spec["name"]} for spec in layers],
        optimizer={"sgd": {"learning_rate": 0}},
    )

    weights = run(job).weights

    assert set(weights["default/bias"]) == {0}
    assert set(weights["flat/kernel"].flat) == {1}
    assert set(weights["flat/bias"]) == {-2.5}
    drawn = {f"d{i}/kernel": case for i, case in enumerate(cases)}
    drawn["default/kernel"] = ("a kernel's default", 0, variances["glorot"] ** 0.5, uniform)
    drawn["table/embeddings"] = ("a table's default", 0, 0.05 / 3**0.5, uniform)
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
