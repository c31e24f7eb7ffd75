"""The job that `from_keras` writes, the user's changes to it, and loading weights."""

import numpy as np
import pytest

import gradmesh
from harness import assert_mentions
from inputs import write_safetensors
from jobs import ID, NUMBER
from keras_originals import keras, layers, metrics, optimizers
from keras_training import untraced  # noqa: F401
from python_client import home  # noqa: F401

pytestmark = pytest.mark.usefixtures("home", "untraced")


class Narrow(layers.Dense):
    def __init__(self, **options):
        super().__init__(2, **options)


def line(optimizer="sgd"):
    model = keras.Sequential([keras.Input((3,)), Narrow(name="a"), layers.Dense(1, name="b")])
    model.compile(optimizer, "mse")
    return model


def test_features_and_labels_follow_the_inputs_and_outputs():
    numbers, ids = keras.Input((3,)), keras.Input((2,))
    table = layers.Flatten()(layers.Embedding(5, 2)(ids))
    # A layer with a feature's name would hide that feature from later layers.
    outputs = [layers.Dense(2, "softmax", name="x0")(table), layers.Dense(1, name="b")(numbers)]
    model = keras.Model([numbers, ids], outputs)
    model.compile("sgd", ["sparse_categorical_crossentropy", "mae"], loss_weights=[3, 4])

    job = gradmesh.from_keras(model).sections

    assert job["data"]["features"] == {"x0": NUMBER, "x1": ID, "x0_2": ID, "b": NUMBER}
    terms = [(loss["output"], loss["label"], loss["weight"]) for loss in job["losses"]]
    assert terms == [("x0_2", "x0_2", 3), ("b", "b", 4)]


@pytest.mark.filterwarnings("ignore:.*not run beside Keras")
def test_a_sparse_input_is_a_sparse_feature_of_its_size(monkeypatch):
    # The PyTorch back end cannot run such a model, but it can build one as the others do.
    monkeypatch.setattr("keras.src.backend.SUPPORTS_SPARSE_TENSORS", True)
    x = keras.Input((1000,), sparse=True, name="words")
    model = keras.Model(x, layers.Dense(1)(x))
    model.compile("sgd", "mse")

    assert gradmesh.from_keras(model).sections["data"]["features"]["words"] == {
        "sparse": {"size": 1000}
    }


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Adadelta", {"rho": 0.8, "epsilon": 0.1}),
        ("Adagrad", {"initial_accumulator_value": 0.3}),
        ("Adam", {"amsgrad": True, "beta_1": 0.5}),
        ("AdamW", {"weight_decay": 0.2, "beta_2": 0.5}),
        ("Ftrl", {"l1_regularization_strength": 0.1, "learning_rate_power": -0.3, "beta": 0.2}),
        ("Lamb", {"beta_1": 0.7}),
        ("Lion", {"beta_2": 0.7}),
        ("RMSprop", {"centered": True, "momentum": 0.4}),
    ],
)
def test_each_optimizer_keeps_its_options(kind, options):
    job = gradmesh.from_keras(line(getattr(optimizers, kind)(0.003, **options)))

    [(method, got)] = job.sections["optimizer"].items()
    assert method == kind.lower()
    assert got.items() >= (options | {"learning_rate": 0.003}).items()


def test_keras_s_defaults_are_stated_where_those_of_a_job_differ():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, "sigmoid")])
    model.compile("sgd", "binary_crossentropy", metrics=[metrics.AUC()])

    [loss] = gradmesh.from_keras(model).sections["losses"]

    assert loss["from_logits"] is False
    assert loss["metrics"][0]["auc"] == {"num_thresholds": 200, "curve": "ROC"}


def test_sections_are_merged_into_those_of_the_model():
    model = line(optimizers.SGD(0.1, momentum=0.5, clipnorm=2))
    model.layers[0].bias.trainable = False
    group = {"match": ".*/bias", "adam": {}}

    job = gradmesh.from_keras(
        model,
        data={"train": "rows.csv", "features": {"x": {"columns": list("pqr")}, "size": ID}},
        losses=[{"output": "b", "label": "size", "sample_weight": "w"}],
        optimizer={"sgd": {"learning_rate": 0.2}, "clipvalue": 1, "groups": [group]},
    ).sections

    features = {"x": NUMBER | {"columns": list("pqr")}, "size": ID, "w": NUMBER}
    assert job["data"] == {"train": "rows.csv", "features": features}
    assert job["losses"][0]["loss"] == {"mse": {}}
    assert job["optimizer"] == {
        "sgd": {"learning_rate": 0.2, "momentum": 0.5, "nesterov": False, "weight_decay": 0},
        "clipvalue": 1,
        "groups": [{"match": "^a/bias$", "trainable": False}, group],
    }
    assert gradmesh.from_keras(line(), optimizer={"lion": {}}).sections["optimizer"] == {"lion": {}}


def test_losses_that_do_not_fit_the_model_are_refused():
    with pytest.raises(ValueError, match=r"losses\[1\] fits none of the model's outputs, \['b'\]"):
        gradmesh.from_keras(line(), losses=[{}, {}])
    with pytest.raises(TypeError, match="must be a list"):
        gradmesh.from_keras(line(), losses="mse")


def test_the_job_keeps_the_weights_of_its_import():
    model = line()
    job = gradmesh.from_keras(model)

    model.layers[1].bias.assign([5])

    assert job.sections["model"].weights["b/bias"] == [0]


def test_weights_that_do_not_fit_are_all_named_and_none_is_loaded(tmp_path):
    model = line()
    tensors = {"a/kernel": np.ones((3, 2)), "a/bias": np.ones(2), "b/kernel": np.ones((7, 1))}
    path = write_safetensors(tmp_path / "model.safetensors", tensors)

    with pytest.raises(ValueError, match="is missing") as caught:
        gradmesh.load_keras_weights(model, tmp_path)

    assert_mentions(str(caught.value), str(path), '"b/kernel" has the shape (7, 1)', '"b/bias" is')
    assert not model.layers[0].bias.numpy().any()


def test_a_source_that_holds_no_weights_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        gradmesh.load_keras_weights(line(), tmp_path)
    (tmp_path / "notes.txt").write_text("these are not weights")
    with pytest.raises(ValueError, match=r"notes\.txt is not a safetensors file"):
        gradmesh.load_keras_weights(line(), tmp_path / "notes.txt")
