"""Compares convolution, pooling and normalisation with Keras."""

import numpy as np
import pytest

from inputs import write_jsonl
from jobs import FROZEN, ID, NUMBER, layer, make_job, reuse
from keras_reference import ROWS, SPLIT, assert_layers_train_like_keras

SAME = {"padding": "same"}


def check(run, layers, mesh):
    """`layers` may read these, each of which has variables, so that gradients must reach it.

    vector: [B, 4]. line: [B, 7, 4]. image: [B, 5, 6, 4]. ragged and masked: [B, 3 to 8, 4].
    """
    random = np.random.default_rng(0)
    shapes = {"vector": (3,), "line": (7, 3), "image": (5, 6, 3)}
    columns = {f"{name}_x": random.normal(size=(ROWS, *shape)) for name, shape in shapes.items()}
    features = dict.fromkeys(columns, NUMBER) | {"ids": ID}
    lengths = random.choice([3, 4, 5, 8], ROWS, p=[0.5, 0.3, 0.15, 0.05])
    columns["ids"] = [random.integers(1, 9, length) for length in lengths]
    table = {"input_dim": 9, "output_dim": 4}
    sources = [
        *(layer("dense", name, f"{name}_x", units=4, activation="tanh") for name in shapes),
        layer("embedding", "ragged", "ids", **table, mask_zero=False),
        layer("embedding", "masked", "ids", **table, mask_zero=True),
    ]
    read = {name for spec in layers for name in spec["inputs"]}
    layers = [source for source in sources if source["name"] in read] + layers
    # Unmasked padding counts as data, so both must evaluate in the same batches.
    assert_layers_train_like_keras(run, features, columns, layers, mesh, eval={"batch_size": ROWS})


@pytest.mark.parametrize("mesh", ["data=1", SPLIT])
def test_convolution(run, mesh):
    penalties = {
        "kernel_regularizer": {"l1": 0.01},
        "bias_regularizer": {"l2": 0.03},
        "activity_regularizer": {"l1": 0.001, "l2": 0.002},
    }
    causal = {"padding": "causal"}
    for_both = {
        "valid": {"kernel_size": 3, "activation": "relu", **penalties},
        "pointwise": {"kernel_size": 1, "use_bias": False},
        "odd": {"kernel_size": 3, **SAME},
        "even": {"kernel_size": 2, **SAME},
        "strided": {"kernel_size": 2, "strides": 2},
        "strided_same": {"kernel_size": 3, "strides": 2, **SAME},
        "skipping": {"kernel_size": 2, "strides": 4, **SAME},
        "dilated": {"kernel_size": 2, "dilation_rate": 3},
        "dilated_same": {"kernel_size": 2, "dilation_rate": 3, **SAME},
        "grouped": {"kernel_size": 2, "groups": 2},
        "depthwise": {"kernel_size": 3, "groups": 4, "filters": 8, **SAME},
    }
    for_lines = for_both | {
        "causal": {"kernel_size": 3, **causal},
        "causal_dilated": {"kernel_size": 3, "dilation_rate": 2, **causal},
        "causal_strided": {"kernel_size": 4, "strides": 2, **causal},
    }
    for_images = for_both | {
        "oblong": {"kernel_size": [2, 3], "strides": [3, 1], **SAME},
        "oblong_dilated": {"kernel_size": [3, 2], "dilation_rate": [1, 2]},
    }
    layers = [
        layer(kind, f"{source}_{name}", source, **{"filters": 6} | options)
        for kind, source, cases in [("conv1d", "line", for_lines), ("conv2d", "image", for_images)]
        for name, options in cases.items()
    ]
    layers += [
        layer("conv1d", "any_length", "ragged", filters=3, kernel_size=3, strides=2, **SAME),
        layer("global_max_pooling1d", "its_largest"),
    ]
    check(run, layers, mesh)


def test_pooling(run):
    for_both = {
        "plain": {"pool_size": 2},
        "overlapping": {"pool_size": 3, "strides": 1},
        "skipping": {"pool_size": 2, "strides": 3},
        "same": {"pool_size": 2, **SAME},
        "same_odd": {"pool_size": 3, "strides": 2, **SAME},
        "same_even": {"pool_size": 4, "strides": 1, **SAME},
    }
    for_images = for_both | {"oblong": {"pool_size": [2, 4], "strides": [1, 3], **SAME}}
    layers = [layer("max_pooling1d", "bare_line", "line"), layer("max_pooling2d", "bare", "image")]
    for method in ("max", "average"):
        for axes, source, cases in [(1, "line", for_both), (2, "image", for_images)]:
            kind = f"{method}_pooling{axes}d"
            layers += [layer(kind, f"{kind}_{name}", source, **cases[name]) for name in cases]
            layers += [
                layer(f"global_{kind}", f"{kind}_global", source),
                layer(f"global_{kind}", f"{kind}_kept", source, keepdims=True),
            ]
        layers += [
            layer(f"{method}_pooling1d", f"{method}_any_length", "ragged", pool_size=3, **SAME),
            layer("global_average_pooling1d", f"{method}_mean"),
        ]
    check(run, layers, "data=2")


@pytest.mark.parametrize("mesh", ["data=3", SPLIT])
def test_normalization(run, mesh):
    penalties = {"beta_regularizer": {"l1": 0.02}, "gamma_regularizer": {"l2": 0.03}}
    cases = {
        "vector": ("vector", {}),
        "line": ("line", {"epsilon": 0.1, **penalties}),
        "image": ("image", {}),
        "steps": ("line", {"axis": 1}),
        "columns": ("image", {"axis": -2}),
        "uncentred": ("vector", {"center": False}),
        "unscaled": ("line", {"scale": False}),
        "bare": ("vector", {"center": False, "scale": False}),
    }
    layers = [
        layer(f"{kind}_normalization", f"{kind}_{name}", source, **options)
        for kind in ("batch", "layer")
        for name, (source, options) in cases.items()
    ]
    layers += [
        layer("layer_normalization", "last_axes", "image", axis=[2, 3]),
        layer("layer_normalization", "axes_apart", "image", axis=[1, 3]),
        layer("layer_normalization", "frozen_layer", "line") | FROZEN,
        # A frozen batch normalisation uses its moving statistics in training too, and keeps them.
        layer("batch_normalization", "frozen_batch", "line") | FROZEN,
        layer("batch_normalization", "quick", "vector", momentum=0.6),
        layer("activation", "between", activation="tanh"),
        reuse("quick", "quick_again", "between"),
        layer("batch_normalization", "without_padding", "masked", momentum=0.5),
        layer("global_average_pooling1d", "masked_mean"),
        layer("batch_normalization", "with_padding", "ragged", momentum=0.5),
        layer("global_average_pooling1d", "ragged_mean"),
    ]
    check(run, layers, mesh)


def test_a_batch_of_rows_shorter_than_the_window_is_padded_to_it(run, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", {"x": [[[1], [2], [3], [4]], [[5]]]})
    sums = layer("conv1d", "sums", "x", filters=1, kernel_size=3, kernel_initializer="ones")
    job = make_job(
        {"x": NUMBER}, [sums], [{"output": "sums"}], optimizer={"sgd": {"learning_rate": 0}}
    )

    result = run(job, "--set", "train={batch_size: 1}", "--set", "data.shuffle=false")

    assert result.losses == [(6 + 9) / 2, 5]
