"""Preprocessing, masks, noise, slices and arithmetic train as they do in Keras."""

import numpy as np
import pytest

import gradmesh
from comparisons import assert_close, assert_same_training
from jobs import BY_COLUMNS, BY_ROWS, split
from keras_originals import keras, layers, optimizers
from keras_training import (
    MESHES,
    assert_job_trains_as_keras,
    run_on,
    untraced,  # noqa: F401
    weights_of,
)
from outputs import Output
from python_client import home  # noqa: F401

# isort: split
# This import comes last, since `keras_originals` must first choose the back end.
from gradmesh.keras_import.operations import ALONG_AXES, COMPARISONS, ELEMENTWISE

pytestmark = [
    pytest.mark.usefixtures("home", "untraced"),
    pytest.mark.filterwarnings("error:.*not run beside Keras"),
    pytest.mark.filterwarnings("ignore:.*does not support masking"),
    pytest.mark.filterwarnings("ignore:Gradients do not exist"),
]

ops = keras.ops
# The last batch has fewer rows than the mesh has ranks.
ROWS, BATCH = 19, 8


@pytest.fixture
def random():
    keras.utils.set_random_seed(0)
    return np.random.default_rng(0)


def adapted(layer, rows):
    layer.adapt(rows)
    return layer


def preprocessed(x, age, ids, arrays):
    bounds = [-1.0, 0.0, 0.5]
    # These are the two steps of its `adapt` method, which itself imports TensorFlow.
    terciles = layers.Discretization(num_bins=3)
    terciles.update_state(arrays["age"])
    terciles.finalize_state()
    return [
        adapted(layers.Normalization(), arrays["x"])(x),
        adapted(layers.Normalization(axis=(1, 2), invert=True), arrays["x"])(x),
        adapted(layers.Normalization(axis=None), arrays["age"])(age)[:, None],
        layers.Normalization(1, mean=[1, 2, 3, 4], variance=[1, 4, 9, 2])(x),
        layers.TimeDistributed(layers.Normalization(mean=1, variance=4))(x),
        layers.Rescaling([0.5, 2, -1], offset=0.25)(x),
        layers.Discretization(bounds)(x) * 0.5,
        layers.Discretization(bounds, output_mode="one_hot")(x),
        layers.Discretization(bounds, output_mode="multi_hot")(x),
        layers.Discretization(bounds, output_mode="count")(x[:, 0]),
        layers.Embedding(3, 2)(terciles(age)),
        layers.Embedding(5, 2)(ids[:, 1]) * ops.cast(ids[:, :1] != 0, "float32"),
        layers.CategoryEncoding(5, "count")(ids),
        layers.CategoryEncoding(5, "one_hot")(ids[:, :1]),
    ]


def functions(a, b):
    """Applies each function to tensors of the shape [B, 4, 3]."""
    positive = ops.sigmoid(a) + 0.5
    binary = {"add", "subtract", "multiply", "divide", "mod", "power", "maximum", "minimum"}
    binary |= set(COMPARISONS) - {"logical_not"}
    unary = set(ELEMENTWISE) - binary - {"clip", "where"}
    results = [getattr(ops, name)(positive) for name in sorted(unary)]
    results += [getattr(ops, name)(positive, ops.exp(b)) for name in sorted(binary)]
    results += [getattr(ops, name)(a, axis=1) for name in ALONG_AXES]
    return [
        *(ops.cast(result, "float32") for result in results),
        *(
            1 - a,
            2 / positive,
            a**2,
            -abs(b),
            a * np.arange(12.0).reshape(4, 3) / 12,
            b - ops.array([1.0, 2, 3]),
        ),
        *(ops.clip(a, -0.5, 0.25), ops.where(a > b, a, 0.5), ops.where(b <= 0, 2.0, a)),
        a / ops.sum(positive, axis=(1, -1), keepdims=True),
    ]


def moved(a, b):
    image = a[..., None]
    return [
        *(a[:, 0, :], a[:, -1], a[..., 1:], a[:, ::2, None, -2], a[:, -3:3, :9], ops.flip(a, 1)),
        ops.squeeze(ops.expand_dims(a, (1, -1)), 1),
        ops.matmul(ops.transpose(a, (0, 2, 1)), ops.reshape(b, (-1, 4, 3))),
        layers.Permute((3, 1, 2))(layers.ZeroPadding2D(((1, 0), (2, 1)))(image)),
        layers.Cropping1D((0, 2))(layers.ZeroPadding1D(1)(a)),
        layers.LSTM(2)(layers.RepeatVector(3)(a[:, 1])),
        layers.Subtract()([a[:, 0, 0], b[:, 1, 1]]),
        layers.Average()([a, b, a[:, 0]]),
        layers.UnitNormalization((1, 2))(a),
        layers.ReLU(0.75, 0.1, 0.25)(a),
        layers.Softmax(axis=1)(layers.LeakyReLU()(b)),
    ]


def masked(steps, others):
    # Without a bias, a masked step would be 0, where Keras's UnitNormalization has no gradient.
    first = layers.Dense(3, bias_initializer="ones")(layers.Masking(-1.0)(steps))
    second = layers.Dense(3)(layers.Masking()(others))
    merged = [kind()([first, second]) for kind in (layers.Subtract, layers.Maximum)]
    merged.append(layers.Minimum()([second, layers.Dense(3)(steps), first]))
    both_ways = layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))
    return [
        *(layers.GlobalAveragePooling1D()(layers.UnitNormalization()(x)) for x in merged),
        layers.SimpleRNN(2, "relu")(both_ways(layers.Rescaling(2.0)(first))),
        layers.GRU(2)(first * 0.5),
    ]


def test_everyday_layers_and_operations(sandbox, random):
    arrays = {name: random.normal(size=(ROWS, 4, 3)) for name in ("x", "steps", "others")}
    arrays["steps"][:, 1:][random.random((ROWS, 3)) < 0.4] = -1
    arrays["others"][:, :3][random.random((ROWS, 3)) < 0.4] = 0
    arrays |= {"age": random.normal(40, 9, ROWS), "ids": random.integers(5, size=(ROWS, 3))}
    inputs = {
        name: keras.Input(rows.shape[1:], dtype="int32" if name == "ids" else None, name=name)
        for name, rows in arrays.items()
    }
    x = inputs["x"]
    a, b = layers.Dense(3)(x), layers.Dense(3, "tanh")(x)
    # The arithmetic between these two layers runs on shards.
    region = layers.Dense(2, name="down")(1 - layers.Dense(6, name="up")(x) * np.arange(6.0) / 6)
    groups = {
        "preprocessed": preprocessed(x, inputs["age"], inputs["ids"], arrays),
        "functions": functions(a, b),
        "moved": [*moved(a, b), region, ops.stop_gradient(layers.Dense(2)(x))],
        "masked": masked(inputs["steps"], inputs["others"]),
    }
    outputs = {
        name: layers.Dense(2, name=name)(layers.concatenate([layers.Flatten()(y) for y in group]))
        for name, group in groups.items()
    }
    outputs["tags"] = layers.Dense(1, name="tags")(layers.Masking(-1.0)(inputs["steps"]))
    model = keras.Model(inputs, outputs)
    model.compile(optimizers.SGD(0.003, weight_decay=1), dict.fromkeys(outputs, "mse"))
    labels = {name: random.normal(size=(ROWS, *y.shape[1:])) for name, y in outputs.items()}
    table = arrays | labels

    job = gradmesh.from_keras(
        model,
        data={"train": table, "eval": table, "shuffle": False},
        train={"batch_size": BATCH},
        layout=split({"up/kernel": BY_COLUMNS, "down/kernel": BY_ROWS}),
    )

    output = assert_job_trains_as_keras(sandbox, job, model, (arrays, labels), BATCH)
    assert output.uses["up/kernel"] == "TENSOR_PARALLEL"


def test_adapted_statistics_load_into_a_model_that_was_never_adapted(sandbox, random):
    def build():
        policy = {"dtype": "mixed_bfloat16"}
        stack = [layers.Normalization(name="n", **policy), layers.Dense(1, name="out", **policy)]
        return keras.Sequential([keras.Input((2,)), *stack])

    x = random.normal(5, 3, (ROWS, 2))
    model, fresh = build(), build()
    model.layers[0].adapt(x)
    model.compile(optimizers.SGD(0.0), "mse")
    job = gradmesh.from_keras(model, data={"train": {"x": x, "y": x[:, 0]}})

    gradmesh.load_keras_weights(fresh, run_on(sandbox, job, "data=1"))

    assert (fresh(x) == model(x)).all()


def masks_its_padding(x):
    # The padding of the input is 0, whose logarithm is not finite.
    steps = layers.Dense(2)(ops.log(x))
    reduced = [getattr(ops, name)(steps, axis=1) for name in ("sum", "mean", "max", "min")]
    weighted = ops.sum(ops.softmax(steps, axis=1) * ops.cumsum(steps, axis=1), axis=1)
    unit = layers.UnitNormalization(1)(steps)
    counts = layers.Discretization([1.0], output_mode="count")(x[..., 0])
    return [*reduced, weighted, steps[:, 0], unit[:, -1, :], counts]


def needs_equal_lengths(x):
    steps = layers.Dense(2)(x)
    changes = layers.GRU(2)(layers.ZeroPadding1D((0, 1))(steps[:, 1:] - steps[:, :-1]))
    return [changes, ops.std(steps, axis=1), steps[:, -2], ops.mean(steps[:, -4::2], axis=1)]


@pytest.mark.parametrize("function", [masks_its_padding, needs_equal_lengths])
def test_rows_of_any_length_give_what_keras_gives_for_each_alone(sandbox, random, function):
    x = keras.Input((None, 2))
    model = keras.Model(x, layers.Dense(1)(layers.concatenate(function(x))))
    model.compile(optimizers.SGD(0.01), "mse")
    rows = [random.uniform(0.5, 2, (length, 2)) for length in (3, 6, 2, 5, 3)]
    job = gradmesh.from_keras(model, data={"train": {"x": rows, "y": [1.0] * len(rows)}})
    initial, alone = model.get_weights(), []
    for row in rows:
        model.set_weights(initial)
        model.train_on_batch(row[None], np.ones(1))
        alone.append(weights_of(model))

    result = run_on(sandbox, job, "data=2")
    gradmesh.load_keras_weights(model, result)

    # A step of SGD on the whole batch is the mean of the steps on its rows.
    assert_close(weights_of(model), {k: np.mean([w[k] for w in alone], 0) for k in alone[0]})
    warnings = result.status.warnings
    assert any("equal length" in text for text in warnings) == (function is needs_equal_lengths)


def test_noise_has_the_variance_of_keras_in_training_only_and_on_any_mesh(sandbox):
    x = keras.Input((4, 100))
    variances = []
    for layer in (
        layers.GaussianNoise(0.5),
        layers.GaussianDropout(0.2),
        layers.SpatialDropout1D(0.2),
    ):
        noise = layer(x) - 2
        variances += [ops.mean(noise**2, axis=(1, 2)), ops.mean(ops.mean(noise, 1) ** 2, axis=1)]
    # One step with a loss of slope -1 copies the variances into this layer's kernel.
    probe = layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="probe")
    memory = layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3, name="memory")
    model = keras.Model(x, [probe(layers.concatenate([v[:, None] for v in variances])), memory(x)])
    model.compile(optimizers.SGD(1.0), ["mae", "mae"], metrics=[["mae"], []])
    table = {"x": np.full((63, 4, 100), 2.0), "probe": np.ones(63), "memory": np.ones((63, 3))}
    job = gradmesh.from_keras(model, data={"train": table, "eval": table}, train={"batch_size": 63})

    one, many = (Output(run_on(sandbox, job, mesh).directory) for mesh in MESHES)

    assert_same_training(many, one)
    # The mean over 4 steps has a quarter of the variance, unless they share their noise.
    expected = [0.25, 0.25 / 4, 1, 1 / 4, 1, 1]
    assert one.weights["probe/kernel"][:, 0] == pytest.approx(expected, rel=0.1)
    assert one.evaluation["probe_mae"] == 1


def test_recurrent_dropout_has_a_mask_for_each_gate_as_in_keras(sandbox, random):
    rate, units = 0.25, 12
    options = {"dropout": rate, "recurrent_dropout": rate}
    cells = {
        "lstm": layers.LSTM(units, name="lstm", **options),
        "gru": layers.GRU(units, name="gru", **options),
        "before": layers.GRU(units, reset_after=False, name="before", recurrent_dropout=rate),
        "simple": layers.SimpleRNN(units, name="simple", **options),
    }
    x = keras.Input((4, 10))
    steps = layers.Masking()(x)
    model = keras.Model(x, layers.concatenate([layer(steps) for layer in cells.values()]))
    model.compile(optimizers.SGD(1.0), "mae")
    table = {"x": random.normal(size=(1, 4, 10)) / 2, "y": np.full((1, 4 * units), 3.0)}
    table["x"][0, 1] = 0
    job = gradmesh.from_keras(model, data={"train": table, "eval": table})
    initial = job.sections["model"].weights
    trained = Output(run_on(sandbox, job, "data=1").directory).weights

    # A gate's row of a kernel has no gradient if it was dropped at every step. Keras is given the
    # masks that this shows.
    shares = []
    for name, layer in cells.items():
        masks = {}
        for kernel in ("kernel", "recurrent_kernel"):
            moves = trained[f"{name}/{kernel}"] != initial[f"{name}/{kernel}"]
            kept = moves.reshape(len(moves), -1, units).any(axis=2).T
            factors = [ops.convert_to_tensor(gate / (1 - rate), "float32") for gate in kept]
            masks[len(moves)] = factors[0] if name == "simple" else factors
        layer.cell._create_dropout_mask = lambda step, _, masks=masks: masks[step.shape[-1]]
        assert name == "simple" or (kept != kept[0]).any()
        shares += list(kept.mean(axis=1))

    assert np.mean(shares) == pytest.approx(1 - rate, abs=0.1)
    assert_job_trains_as_keras(sandbox, job, model, tuple(table.values()), 1, ["data=1"])
