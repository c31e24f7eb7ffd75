"""A Keras model with custom code trains as in Keras, through the PyTorch exporter."""

import numpy as np
import pytest

import custom_keras_models as models
import gradmesh
from comparisons import assert_close, assert_same_training
from harness import assert_mentions
from keras_originals import keras, layers, optimizers
from outputs import Output
from python_client import home  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("home"),
    pytest.mark.filterwarnings("error:export_torch"),
    pytest.mark.filterwarnings("ignore:Gradients do not exist"),
]

# The last batch has fewer rows than the mesh has ranks.
ROWS, BATCH = 19, 8
MESH = {"data": 2, "model": 2}
ops = keras.ops


@pytest.fixture
def random():
    keras.utils.set_random_seed(0)
    return np.random.default_rng(0)


@pytest.fixture
def train(sandbox):
    def on_both_meshes(job):
        """Returns the result on the mesh, which must equal that on one rank."""
        alone = job.replace(layout=None)
        results = [
            gradmesh.run(each, out=sandbox.new_path("out"), progress=False)
            for each in (alone, job.replace(layout={"mesh": MESH}))
        ]
        assert_same_training(*(Output(result.directory) for result in results))
        return results[1]

    return on_both_meshes


def job_of(model, table, evaluation=None, **sections):
    data = {"train": table, "eval": evaluation or table, "shuffle": False}
    return gradmesh.from_keras(
        model, data=data, train={"batch_size": BATCH}, eval={"batch_size": ROWS}, **sections
    )


def weights_of(model):
    return {str(index): weight for index, weight in enumerate(model.get_weights())}


def assert_fits_alike(model, result, x, y, copy=None, **options):
    """Fits `model` in Keras, and compares with the result, which it loads into `copy` or back."""
    initial = model.get_weights()
    history = model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0, **options).history
    fitted = weights_of(model)
    model.set_weights(initial)
    gradmesh.load_keras_weights(copy or model, result)

    assert_close(weights_of(copy or model), fitted, what="weights")
    mean = np.average(Output(result.directory).losses, weights=[8, 8, 3])
    assert_close(mean, history["loss"][0], what="loss")


def operators_in(job):
    return [node.op for node in job.sections["model"].program.graph.nodes]


def mixes_rows(job):
    return any(node.mixes_rows for node in job.sections["model"].program.graph.nodes)


def test_a_transformer_with_masks_and_recurrent_layers(random, train):
    def sentences(length):
        ids = random.integers(1, 11, (ROWS, length))
        ids[np.arange(length) >= random.integers(2, length + 1, (ROWS, 1))] = 0
        return {"ids": ids, "y": random.integers(4, size=ids.shape)}

    model = models.tagger(words=11, classes=4)
    model.compile(optimizers.SGD(0.1, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    table, longer = sentences(6), sentences(9)
    rules = [
        {"match": "block/mlp/up/kernel", "dims": ["unsharded", "model"]},
        {"match": "block/mlp/down/kernel", "dims": ["model", "unsharded"]},
        {"match": "embed/words/embeddings", "dims": ["model", "unsharded"]},
    ]
    job = job_of(model, table, longer, layout={"map": rules})

    result = train(job)

    assert_fits_alike(model, result, table["ids"], table["y"])
    want = model.evaluate(longer["ids"], longer["y"], batch_size=ROWS, verbose=0, return_dict=True)
    assert_close(result.evaluation, want, what="evaluation")
    counts = {"linear": 3, "lookup": 2, "recurrent": 2, "batch_norm": 1, "by_mode": 0}
    assert {name: operators_in(job).count(f"gradmesh.{name}") for name in counts} == counts
    assert not mixes_rows(job)


def test_a_subclassed_model_with_custom_losses_loads_into_a_new_one(random, train):
    x = {"image": random.normal(size=(ROWS, 3, 3, 2)), "shop": random.integers(7, size=ROWS)}
    y = {"price": random.normal(size=(ROWS, 1)), "kind": random.integers(3, size=ROWS)}
    weights = random.uniform(size=ROWS)
    model = models.Shop()
    model.compile(
        optimizers.SGD(0.05, weight_decay=0.5, global_clipnorm=2),
        loss={"price": models.Pinball(reduction="sum"), "kind": models.focal},
        loss_weights={"price": 0.25, "kind": 2.0},
        metrics={"price": ["mae"], "kind": ["accuracy"]},
    )
    losses = [{"output": "price", "sample_weight": "w"}, {"output": "kind", "class_weight": {1: 3}}]
    job = job_of(model, x | y | {"w": weights}, losses=losses)
    copy = models.Shop()
    copy(x)

    result = train(job)

    # Keras's metrics need a label and weights for every output.
    y["spare"] = np.zeros((ROWS, 2))
    by_output = {"spare": weights, "price": weights, "kind": np.where(y["kind"] == 1, 3.0, 1.0)}
    assert_fits_alike(model, result, x, y, copy, sample_weight=by_output)
    model.set_weights(copy.get_weights())
    by_output["kind"] = np.ones(ROWS)
    want = model.evaluate(x, y, ROWS, verbose=0, sample_weight=by_output, return_dict=True)
    reported = {name: want[name] for name in ("loss", "price_mae", "kind_accuracy")}
    assert_close(result.evaluation, reported, what="evaluation")
    assert not mixes_rows(job)


def test_an_autoencoder_that_adds_its_losses_draws_alike_on_any_mesh(random, train):
    x = random.normal(size=(ROWS, 3, 3, 2))
    model = models.Autoencoder(18)
    model.compile(optimizers.SGD(0.1))
    job = job_of(model, {"x": x})
    seeds = [variable.numpy().tolist() for variable in model.variables if "seed" in variable.path]

    result = train(job)
    gradmesh.load_keras_weights(model, result)

    assert_close(result.evaluation["loss"], model.evaluate(x, batch_size=ROWS, verbose=0))
    assert {"gradmesh.dropout", "gradmesh.random"} <= set(operators_in(job))
    assert sorted(seeds) == [[1, 0], [2, 0], [3, 0]]
    assert not any("seed" in each.name for each in job.sections["model"].program.variables)
    assert not mixes_rows(job)


def test_a_compute_loss_that_mixes_rows_with_a_dataset_of_two_inputs(random, train):
    x = [random.normal(size=(ROWS, 3, 2)), random.normal(size=(ROWS, 2))]
    y, weights = random.normal(size=(ROWS, 2)), random.uniform(size=ROWS)

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            rows = slice(index * BATCH, (index + 1) * BATCH)
            return (x[0][rows], x[1][rows]), y[rows], weights[rows]

    model = models.Contrasted()
    model.compile(optimizers.SGD(0.1), "log_cosh")

    result = train(gradmesh.from_keras(model, data={"train": Batches(), "shuffle": False}))

    assert_fits_alike(model, result, x, y, sample_weight=weights)


def test_a_loss_that_is_a_mean_keeps_the_names_of_metrics_and_needs_no_rows(random, train):
    x, y = random.normal(size=(ROWS, 1)), random.normal(size=(ROWS, 1))
    np.savetxt("rows.csv", np.hstack([x, y]), delimiter=",", header="x,y", comments="")
    model = keras.Sequential([keras.Input((1,)), layers.Dense(3), layers.PReLU(), layers.Dense(1)])
    model.compile("adam", lambda y, p: 0.5 * ops.mean(ops.square(y - p)), metrics=["mae"])
    job = job_of(model, "rows.csv")

    result = train(job)

    assert_fits_alike(model, result, x, y)
    assert_close(result.evaluation, model.evaluate(x, y, ROWS, verbose=0, return_dict=True))
    assert not mixes_rows(job)


@pytest.mark.parametrize("largest", [1, 5], ids=["binary labels", "regression"])
def test_the_metrics_beside_a_traced_loss_take_the_output_as_it_is(random, sandbox, largest):
    x, y = random.normal(size=(ROWS, 2)), random.integers(largest + 1, size=(ROWS, 1))
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile("sgd", "log_cosh", metrics=["accuracy", "mae"])

    job = job_of(model, {"x": x, "y": y})
    result = gradmesh.run(job, out=sandbox.new_path("out"), progress=False)

    gradmesh.load_keras_weights(model, result)
    assert_close(result.evaluation, model.evaluate(x, y, ROWS, verbose=0, return_dict=True))


def test_recurrent_dropout_takes_any_length_and_a_float32_layer_keeps_its_precision():
    half = {"dtype": "mixed_bfloat16"}
    stack = [
        keras.Input((None, 2)),
        layers.Lambda(lambda x: 2 * x, **half),
        layers.GRU(2, return_sequences=True, dropout=0.2, recurrent_dropout=0.3, **half),
        layers.SimpleRNN(2, **half),
        layers.Dense(1, name="exact"),
    ]
    model = keras.Sequential(stack)
    model.compile("sgd", "mse")

    job = gradmesh.from_keras(model)

    program = job.sections["model"].program
    assert {"gradmesh.recurrent_with_dropout", "gradmesh.recurrent"} <= set(operators_in(job))
    assert [d.symbol for v in program.graph.values if v.feature for d in v.shape] == ["B", "T", ""]
    assert {node.scope for node in program.graph.nodes if node.keeps_precision} == {"exact"}
    assert job.sections["train"] == {"precision": "mixed_bfloat16"}
    assert not mixes_rows(job)


class Applied(layers.Layer):
    """Computes `function(self, x)`, and has a weight and a metric for that to use."""

    def __init__(self, function, **options):
        super().__init__(name="own")
        self.function, self.calls = function, 0
        self.scale = self.add_weight(shape=(), initializer="ones", **options)
        self.tracker = keras.metrics.Mean()

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.function(self, x) * self.scale


class OwnStep(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


def counted(layer, x):
    layer.calls += 1
    return x * layer.calls


def tracked(layer, x):
    layer.tracker.update_state(x)
    return x - layer.tracker.result()


def model_of(layer, kind=keras.Model, **compiling):
    x = keras.Input((2,))
    model = kind(x, layer(x))
    model.compile("sgd", "mse", **compiling)
    return model


def refusal(model):
    with pytest.raises(gradmesh.ExportError) as caught:
        gradmesh.from_keras(model)
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (
            lambda _, x: x + keras.random.normal((2,), seed=1),
            "it draws with a fixed seed",
        ),
        (lambda _, x: x * keras.random.gamma((2,), 1.0), f'"own" (Applied), at {__file__}:'),
        (lambda layer, x: x * layer.scale.assign(2.0), "both trained and assigned"),
        (counted, "changes Python's state"),
        (tracked, "depends on the state of a metric"),
    ],
)
def test_a_layer_that_a_trace_would_change_is_refused_and_keras_is_restored(function, words):
    model = model_of(Applied(function))
    before = layers.Dense.call, keras.src.backend.random.normal, model.layers[1].dtype_policy

    assert_mentions(refusal(model), words)

    assert (layers.Dense.call, keras.src.backend.random.normal) == before[:2]
    assert model.layers[1].dtype_policy is before[2]
    assert model.get_weights() == [1]


def test_a_train_step_a_constraint_and_a_custom_metric_are_refused():
    constrained = model_of(Applied(lambda _, x: x, constraint=keras.constraints.NonNeg()), OwnStep)
    assert_mentions(refusal(constrained), "overrides train_step", '"own/scale": constraint=NonNeg')
    measured = model_of(layers.PReLU(), metrics=[models.focal])
    assert_mentions(refusal(measured), "focal is not one of the supported metrics")


def test_a_subclassed_model_needs_rows_and_loads_only_when_built(tmp_path):
    model = models.Autoencoder(2)
    model.compile("sgd")
    assert_mentions(refusal(model), "are not known", "example={")
    with pytest.raises(gradmesh.ExportError, match="build it first"):
        gradmesh.load_keras_weights(model, tmp_path)


def test_another_back_end_is_told_what_to_set(monkeypatch):
    # No other back end is installed.
    model = model_of(layers.PReLU(name="odd"))
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    assert_mentions(refusal(model), "jax back end", "KERAS_BACKEND=torch", '"odd" (PReLU)')
