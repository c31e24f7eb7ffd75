"""Compares layers with Keras. A job holds many small models, each with its own loss."""

import numpy as np

from jobs import FROZEN, ID, NUMBER, layer, reuse
from keras_reference import ROWS, SPLIT, assert_layers_train_like_keras

ACTIVATIONS = [
    *("elu", "exponential", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "leaky_relu"),
    *("linear", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu", "sigmoid", "silu"),
    *("softmax", "softplus", "swish", "tanh"),
]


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
    features = {"flat": NUMBER, "steps": NUMBER, "few": {"sparse": {"size": 14}}}
    assert_layers_train_like_keras(run, features, columns, layers)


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
        layer("embedding", "keys", "ragged", **table, mask_zero=False),
        layer("embedding", "values", "ragged", **table, mask_zero=False),
        layer("dot", "over_the_list", "keys", "values", axes=1),
    ]
    features = {"one": ID, "ragged": ID, "cut": {"id": {"length": 2, "pad_value": 9}}}
    assert_layers_train_like_keras(run, features, columns, layers, eval={"batch_size": ROWS})


def test_merging_layers(run):
    random = np.random.default_rng(0)
    shapes = {"a": (4,), "b": (4,), "one": (1,), "p": (3, 4), "q": (3, 4), "r": (4, 2), "s": (3, 1)}
    columns = {f"{name}_x": random.normal(size=(ROWS, *shape)) for name, shape in shapes.items()}
    sources = [
        layer("dense", name, f"{name}_x", units=shape[-1], activation="tanh")
        for name, shape in shapes.items()
    ]
    merges = [
        layer("dot", "dot", "a", "b", axes=1),
        layer("dot", "cosine", "a", "b", axes=-1, normalize=True),
        layer("dot", "dot_of_last_axes", "p", "q", axes=2),
        layer("dot", "dot_of_middle_axes", "p", "s", axes=1),
        layer("dot", "cosine_of_two_axes", "p", "r", axes=[2, 1], normalize=True),
        layer("dot", "matrix_dot_vector", "p", "a", axes=[2, 1]),
        layer("dot", "vector_dot_matrix", "a", "r", axes=1),
        layer("add", "sum_of_three", "a", "b", "one"),
        layer("add", "sum_over_columns", "s", "p"),
        layer("add", "sum_over_steps", "p", "a"),
        layer("concatenate", "joined", "a", "one", "b_x"),
        layer("concatenate", "joined_columns", "p", "s"),
        layer("concatenate", "joined_steps", "p", "q", axis=1),
        layer("multiply", "product_of_three", "a", "b", "one"),
        layer("multiply", "product_over_columns", "s", "p"),
        layer("multiply", "product_over_steps", "p", "a"),
    ]
    assert_layers_train_like_keras(run, dict.fromkeys(columns, NUMBER), columns, sources + merges)


def test_reshaping_reuse_freezing_and_activity_penalties(run):
    random = np.random.default_rng(0)
    columns = {
        "x": random.normal(size=(ROWS, 4)),
        "steps": random.normal(size=(ROWS, 3, 4)),
        "id": random.integers(9, size=ROWS),
        "other_id": random.integers(9, size=ROWS),
    }
    both = {"l1": 0.02, "l2": 0.03}
    table = {"input_dim": 9, "output_dim": 4, "embeddings_regularizer": both}
    layers = [
        layer("dense", "grid", "steps", units=4, activation="tanh"),
        layer("flatten", "flat", "grid"),
        layer("reshape", "stated", "grid", target_shape=[2, 3, 2]),
        layer("reshape", "open", "grid", target_shape=[-1, 6]),
        layer("dense", "after_reshape", units=2),
        # A variable that is used many times is penalised once, but each of its outputs is.
        layer("dense", "shared", "x", units=4, kernel_regularizer=both, activity_regularizer=both),
        reuse("shared", "shared_twice", "shared"),
        reuse("shared_twice", "shared_over_steps", "steps"),
        layer("embedding", "table", "id", **table),
        reuse("table", "table_again", "other_id"),
        layer("multiply", "pair", "table", "table_again"),
        # Gradients pass through a frozen layer, and its weights are not penalised.
        layer("dense", "before_frozen", "x", units=4),
        layer("dense", "frozen", units=4, kernel_regularizer=both, activity_regularizer=both)
        | FROZEN,
        reuse("frozen", "frozen_again", "frozen"),
        layer("embedding", "frozen_table", "id", **table) | FROZEN,
        layer("dense", "after_frozen", units=2),
        layer("dense", "bare_l1", "x", units=3, activation="tanh", activity_regularizer="l1"),
        layer("dense", "bare_l2", "steps", units=3, activation="relu", activity_regularizer="l2"),
    ]
    features = {"x": NUMBER, "steps": NUMBER, "id": ID, "other_id": ID}
    assert_layers_train_like_keras(run, features, columns, layers, SPLIT)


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
    assert_layers_train_like_keras(run, dict.fromkeys(columns, NUMBER), columns, layers)
