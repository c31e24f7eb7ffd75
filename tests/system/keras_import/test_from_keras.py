"""A Keras model trains in gradmesh as it does in Keras, and gets the result back."""

import csv
import json

import numpy as np
import pytest
import yaml

import gradmesh
from comparisons import assert_close, assert_same_training, recorded_answers
from harness import CASE_NAMES, CASES
from keras_originals import ORIGINALS, keras, layers, losses, metrics, optimizers, regularizers
from keras_training import (
    assert_job_trains_as_keras,
    untraced,  # noqa: F401
)
from outputs import Output
from python_client import home  # noqa: F401

# Each model here must also pass the importer's own comparison with Keras.
pytestmark = [
    pytest.mark.usefixtures("home", "untraced"),
    pytest.mark.filterwarnings("error:.*not run beside Keras"),
]

ROWS, BATCH = 24, 8
schedules = optimizers.schedules


@pytest.fixture
def train(sandbox):
    def train(job, **layout):
        out = sandbox.new_path("out")
        return gradmesh.run(job, out=out, progress=False, **layout)

    return train


@pytest.fixture
def random():
    keras.utils.set_random_seed(0)
    return np.random.default_rng(0)


@pytest.fixture
def assert_trains_as_in_keras(sandbox):
    """Fits the model in Keras, and compares with the job that was made of it before."""

    def compare(model, x, y):
        labels = y if isinstance(y, dict) else {"y": y}
        table = (x if isinstance(x, dict) else {"x": x}) | labels
        data = {"train": table, "eval": table, "shuffle": False}
        job = gradmesh.from_keras(model, data=data, train={"batch_size": BATCH})
        assert_job_trains_as_keras(sandbox, job, model, (x, y), BATCH, meshes=["data=2"])
        return job

    return compare


def read_arrays(path, features):
    """Returns a case's data file as the arrays that Keras takes."""
    lines = path.read_text().splitlines()
    rows = list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))
    arrays = {}
    for name, feature in features.items():
        if "sparse" in feature:
            arrays[name] = np.zeros((len(rows), feature["sparse"]["size"]), np.float32)
            for dense, row in zip(arrays[name], rows, strict=True):
                np.add.at(dense, row[name]["indices"], row[name]["values"])
        elif "columns" in feature:
            arrays[name] = np.float32([[row[c] for c in feature["columns"]] for row in rows])
        elif "id" in feature and isinstance(rows[0][name], list):
            arrays[name] = keras.utils.pad_sequences([row[name] for row in rows], padding="post")
        else:
            arrays[name] = np.array([row[name] for row in rows], np.float32)
    return arrays


@pytest.mark.parametrize("case", CASE_NAMES)
def test_the_original_of_a_case_gives_the_recorded_answers(train, case):
    folder, recorded = CASES / case, recorded_answers(case)
    spec = yaml.safe_load((folder / "job.yaml").read_text())
    files = {split: folder / spec["data"][split] for split in ("train", "eval")}
    model, data, labels = ORIGINALS[case]()
    gradmesh.load_keras_weights(model, folder / "init.safetensors")
    job = gradmesh.from_keras(
        model,
        data=data | files | {"shuffle": False},
        losses=labels,
        train=spec["train"],
        layout=spec["layout"],
    )

    result = train(job, mesh="model=2")
    gradmesh.load_keras_weights(model, result.directory)

    assert_same_training(Output(result.directory), recorded)
    # Keras's own evaluation shows that each weight came back to its place.
    arrays = read_arrays(files["eval"], job.sections["data"]["features"])
    x = [arrays.get(tensor.name, arrays.get("x")) for tensor in model.inputs]
    y = [arrays[loss["label"]] for loss in job.sections["losses"]]
    x, y = (items if len(items) > 1 else items[0] for items in (x, y))
    got = model.evaluate(x, y, 1000, verbose=0, sample_weight=arrays.get("w"), return_dict=True)
    assert_close({name: got[name] for name in recorded.evaluation}, recorded.evaluation)


def test_a_sequential_model_needs_only_x_and_y(assert_trains_as_in_keras, random):
    l1l2 = regularizers.L1L2(0.01, 0.02)
    model = keras.Sequential(
        [
            keras.Input((9, 6, 2)),
            layers.Conv2D(4, (3, 2), strides=(2, 1), groups=2, activity_regularizer=l1l2),
            layers.BatchNormalization(gamma_regularizer="l1", epsilon=0.1),
            layers.LeakyReLU(0.2),
            layers.AveragePooling2D((2, 1)),
            layers.TimeDistributed(layers.Conv1D(3, 2, padding="causal", dilation_rate=2)),
            layers.TimeDistributed(keras.Sequential([layers.Flatten(), layers.Dense(4, "mish")])),
            layers.ReLU(max_value=6),
            layers.Dropout(0.0),
            layers.Reshape((4, 2)),
            layers.GlobalMaxPooling1D(),
            layers.Dense(4, layers.ELU()),
            layers.Identity(),
            layers.Softmax(),
        ]
    )
    rate = schedules.PolynomialDecay(0.1, 2, end_learning_rate=0.02, power=2, cycle=True)
    model.compile(
        optimizers.SGD(rate, clipvalue=0.2),
        losses.CategoricalCrossentropy(label_smoothing=0.1),
        metrics=["acc", metrics.TopKCategoricalAccuracy(2), metrics.AUC(50, "PR", name="auc")],
    )
    x, y = random.normal(size=(ROWS, 9, 6, 2)), np.eye(4)[random.integers(4, size=ROWS)]

    assert_trains_as_in_keras(model, x, y)


def test_shared_nested_and_frozen_layers(assert_trains_as_in_keras, random):
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    # Keras gives a column of single ids the missing axis.
    shop = keras.Input((1,), name="shop")
    tower = keras.Sequential(
        [layers.Dense(4, "tanh", name="hidden"), layers.Dense(4)], name="tower"
    )
    ends = {"p": keras.Input((4,), name="p"), "q": keras.Input((4,), name="q")}
    gated = layers.Dense(4, name="hidden")(ends["p"]) * keras.ops.sigmoid(ends["q"])
    gate = keras.Model(ends, [gated, layers.BatchNormalization()(ends["q"])], name="gate")
    gate.trainable = False
    mixed, normal = gate({"q": tower(b), "p": tower(a)}, training=False)
    table = layers.Embedding(5, 4, embeddings_regularizer="l2")(shop)
    stacked = layers.Concatenate(axis=1)([table, layers.Reshape((1, 4))(mixed + normal)])
    scores = layers.Dot(axes=2, normalize=True)([stacked, stacked])
    joined = keras.ops.concatenate([layers.Flatten()(scores), keras.activations.gelu(a)], axis=-1)
    size, sold = layers.Dense(2, name="size"), layers.Dense(1, "sigmoid", name="sold")
    model = keras.Model(
        {"a": a, "b": b, "shop": shop}, {"sold": sold(joined), "size": size(joined)}
    )
    size.bias.assign([1, 2])
    size.bias.trainable = False
    optimizer = optimizers.Adam(schedules.ExponentialDecay(0.05, 2, 0.5, True), weight_decay=0.3)
    optimizer.exclude_from_weight_decay([sold.kernel], ["^bias"])
    model.compile(
        optimizer,
        loss={"sold": "bce", "size": losses.Huber(delta=0.3, reduction="mean_with_sample_weight")},
        loss_weights={"sold": 2.0, "size": 0.5},
        metrics={
            "sold": [metrics.Precision(0.4, name="p"), metrics.binary_accuracy],
            "size": "mae",
        },
    )
    x = {name: random.normal(size=(ROWS, 3)) for name in "ab"}
    x["shop"] = random.integers(5, size=ROWS)
    y = {"sold": random.integers(2, size=ROWS), "size": random.normal(size=(ROWS, 2))}

    job = assert_trains_as_in_keras(model, x, y)

    assert {"tower_hidden/kernel", "gate_hidden/kernel"} <= job.sections["model"].weights.keys()


def test_a_saved_model_with_masks_states_and_attention(assert_trains_as_in_keras, random, tmp_path):
    words, notes = (keras.Input((None,), dtype="int32", name=name) for name in ("words", "notes"))
    memory = layers.Embedding(9, 4)(notes)
    both_ways = layers.Bidirectional(
        layers.GRU(3, return_state=True, reset_after=False, recurrent_regularizer="l2"), "ave"
    )
    summary, forward, backward = both_ways(memory)
    cell = layers.LSTM(3, return_sequences=True, go_backwards=True, activation="relu")
    memory = cell(memory, initial_state=[backward, forward + summary])
    x = layers.Embedding(9, 4, mask_zero=True)(words)
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True, kernel_regularizer="l1"))(x)
    x = layers.MultiHeadAttention(2, 3, kernel_regularizer="l2")(x, x, use_causal_mask=True)
    keys = layers.Dense(2)(memory)
    x = layers.MultiHeadAttention(2, 2, 3, output_shape=5)(query=x, key=keys, value=memory)
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    model = keras.Model([words, notes], layers.Dense(1)(x))
    model.compile(
        optimizers.SGD(schedules.PiecewiseConstantDecay([0], [0.1, 0.05])),
        losses.BinaryCrossentropy(from_logits=True),
        metrics=[metrics.BinaryAccuracy(threshold=0), metrics.AUC(from_logits=True, name="auc")],
    )
    model.save(tmp_path / "model.keras")
    x = {name: random.integers(1, 9, size=(ROWS, 5)) for name in ("words", "notes")}
    x["words"][np.arange(5) > random.integers(5, size=(ROWS, 1))] = 0

    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_trains_as_in_keras(loaded, x, random.integers(2, size=ROWS))


def test_labels_of_the_ignored_class_count_in_no_loss_or_metric(train, random):
    model = keras.Sequential([keras.Input((5, 2)), layers.Dense(3)])
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    model.compile(optimizers.SGD(0.0), loss, metrics=["accuracy"])
    x, y = random.normal(size=(BATCH, 5, 2)), random.integers(-1, 3, size=(BATCH, 5))
    is_right = model.predict(x, verbose=0).argmax(-1) == y
    right = {"loss": model.evaluate(x, y, verbose=0)[0], "accuracy": is_right[y >= 0].mean()}

    table = {"x": x, "y": y}
    job = gradmesh.from_keras(model, data={"train": table, "eval": table})

    for ranks in (1, 2):
        output = Output(train(job, ranks=ranks).directory)
        assert_close(output.evaluation, right)
        assert_close(output.losses, [right["loss"]])


def test_lists_of_any_length_give_what_keras_gives_for_each_alone(train, random):
    stack = [layers.Embedding(5, 3), layers.LSTM(3), layers.Dense(1, use_bias=False)]
    model = keras.Sequential([keras.Input((None,)), *stack])
    model.compile(optimizers.SGD(0.0), "mae")
    model.set_weights([random.normal(size=weight.shape) for weight in model.weights])
    # Id 0 is data here, since the embedding has no mask_zero.
    x = [[1], [2, 0, 3, 4, 1, 0], [0, 4], [3, 3, 0]]
    alone = [abs(model.predict(np.array([row]), verbose=0).item()) for row in x]

    table = {"x": x, "y": [0] * 4}
    job = gradmesh.from_keras(model, data={"train": table, "eval": table})

    for ranks in (1, 2):
        assert_close(train(job, ranks=ranks).evaluation, {"loss": np.mean(alone)})


def test_raw_scores_train_as_the_logits_that_they_are(train, random):
    x = keras.Input((3,), name="x")
    heads = [
        layers.Dense(1, name="binary")(x),
        layers.Dense(3, name="sparse")(x),
        layers.Dense(3, "log_softmax", name="logs")(x),
        layers.Flatten(name="moved")(layers.Dense(3, "softmax")(x)),
    ]
    model, sparse = keras.Model(x, heads), losses.SparseCategoricalCrossentropy
    model.compile("sgd", ["binary_crossentropy", sparse(), sparse(), sparse()])
    rows, classes = random.normal(size=(BATCH, 3)), random.integers(3, size=BATCH)
    labels = {"binary": classes % 2, "sparse": classes, "logs": classes, "moved": classes}

    with pytest.warns(UserWarning, match="reads them as logits") as warned:
        job = gradmesh.from_keras(model, data={"train": {"x": rows} | labels}, train={"steps": 3})

    assert sum("reads them as logits" in str(warning.message) for warning in warned) == 3
    on_logits = [losses.BinaryCrossentropy(from_logits=True), *[sparse(from_logits=True)] * 2]
    model.compile("sgd", [*on_logits, sparse()])
    right = model.fit(rows, list(labels.values()), epochs=3, verbose=0).history["loss"]
    for ranks in (1, 2):
        assert_close(Output(train(job, ranks=ranks).directory).losses, right)


def test_a_float16_loss_is_scaled_only_if_keras_scales_it(train):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, dtype="mixed_float16")])
    model.compile(optimizers.SGD(0.25), "mse", auto_scale_loss=False)
    model.set_weights([np.zeros((1, 1)), np.zeros(1)])
    # The gradient of -200 would overflow under the default scale, and the step would be skipped.
    job = gradmesh.from_keras(model, data={"train": {"x": [1.0, 1.0], "y": [100.0, 100.0]}})

    for ranks in (1, 2):
        gradmesh.load_keras_weights(model, train(job, ranks=ranks))
        assert [weight.item() for weight in model.get_weights()] == [50, 50]


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_a_mixed_policy_trains_in_that_precision(train, random, policy):
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(3, dtype=policy),
            layers.Activation("softmax", dtype="float32"),
        ]
    )
    optimizer, scale = optimizers.SGD(0.5), {"initial_scale": 128, "dynamic_growth_steps": 7}
    if policy == "mixed_float16":
        optimizer = optimizers.LossScaleOptimizer(optimizer, **scale)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    x = random.normal(size=(ROWS, 4))
    y = x[:, :3].argmax(1)
    before = model.evaluate(x, y, verbose=0)

    job = gradmesh.from_keras(model, data={"train": {"x": x, "y": y}}, train={"steps": 20})
    gradmesh.load_keras_weights(model, train(job, ranks=1))

    scaled = {"loss_scale": scale} if policy == "mixed_float16" else {}
    assert job.sections["train"] == {"precision": policy, "steps": 20} | scaled
    assert model.evaluate(x, y, verbose=0) < before / 2
