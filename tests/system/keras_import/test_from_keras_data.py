"""`from_keras` takes sparse matrices and PyDatasets, and builds a Sequential from its data."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gradmesh
from keras_originals import keras, layers, optimizers
from keras_training import (
    assert_job_trains_as_keras,
    untraced,  # noqa: F401
)
from python_client import home, staged  # noqa: F401

# isort: split
# This import comes last, since `keras_originals` must first choose the back end.
from gradmesh.keras_import.unbuilt import build_from_data

pytestmark = pytest.mark.usefixtures("home", "untraced")

ROWS, BATCH = 14, 6


class Batches(keras.utils.PyDataset):
    def __init__(self, *arrays, count=3):
        super().__init__()
        self.arrays, self.count = arrays, count

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, index):
        rows = slice(index * BATCH, (index + 1) * BATCH)
        return keras.tree.map_structure(lambda array: array[rows], self.arrays)


class Augmented(Batches):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng().normal(size=x.shape), y


@pytest.fixture
def random():
    keras.utils.set_random_seed(0)
    return np.random.default_rng(0)


@pytest.fixture
def _without_comparison(home, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GRADMESH", "absent")


def unbuilt(*stack):
    model = keras.Sequential([*stack, layers.Dense(2)])
    model.compile(optimizers.SGD(0.1), "mse")
    return model


def test_a_sequential_is_built_for_a_sparse_matrix(sandbox, random):
    x = random.normal(size=(ROWS, 9)) * (random.random((ROWS, 9)) < 0.3)
    x[0], x[:, -1] = 0, 0
    y = random.integers(2, size=(ROWS, 2))
    model = unbuilt(layers.Dense(3, "tanh"))
    tables = {
        "train": {"x": sparse.coo_matrix(x), "y": sparse.csr_array(y)},
        "eval": {"x": x, "y": y},
    }

    job = gradmesh.from_keras(model, data=tables | {"shuffle": False}, train={"batch_size": BATCH})

    assert job.sections["data"]["features"]["x"] == {"sparse": {"size": 9}}
    assert_job_trains_as_keras(sandbox, job, model, (x, y), BATCH)


def test_a_sparse_matrix_too_wide_to_be_dense_is_staged_as_it_is(tmp_path):
    x = sparse.csr_array(([True, True], ([0, 2], [4_000_000_000, 7])), (3, 2**32))
    job = gradmesh.Job(data={"train": {"x": x}, "features": {"x": "sparse"}})

    _, rows = staged(job, tmp_path)

    assert [row["x"]["indices"] for row in rows] == [[4_000_000_000], [], [7]]
    assert [row["x"]["values"] for row in rows] == [[1], [], [1]]


def test_a_dataset_gives_rows_sample_weights_and_the_batch_size(sandbox, random):
    a, b = keras.Input((3,), name="b"), keras.Input((4,), name="a")
    both = layers.Add()([layers.Dense(2)(a), layers.Dense(2)(b)])
    model = keras.Model([a, b], [layers.Dense(1, name="z")(both), layers.Dense(2, name="c")(both)])
    model.compile(optimizers.SGD(0.1), ["mse", "mae"])
    x = [random.normal(size=(ROWS, 3)), random.normal(size=(ROWS, 4))]
    y = [random.normal(size=ROWS), random.normal(size=(ROWS, 2))]
    weights = [random.random(ROWS), random.random(ROWS)]
    by_position = Batches(
        [keras.ops.array(x[0], "float32"), sparse.csr_array(x[1])], y, weights, count=4
    )
    by_key = Batches(
        {"a": sparse.csr_array(x[1]), "b": x[0]},
        *({"c": each[1], "z": each[0]} for each in (y, weights)),
    )

    job = gradmesh.from_keras(model, data={"train": by_position, "eval": by_key, "shuffle": False})

    assert_job_trains_as_keras(sandbox, job, model, (x, y, weights), BATCH, ["data=2"])


@pytest.mark.parametrize(
    ("data", "shape"),
    [
        ({"train": {"x": np.ones((5, 4, 3))}}, (4, 3)),
        ({"train": [pd.DataFrame({"x": [1.0, 2.0]})]}, (1,)),
        ({"train": {"x": [[[1, 2]], [[3, 4], [5, 6]]]}}, (None, 2)),
        ({"train": {"a": [[1, 2, 3]]}, "features": {"x": {"column": "a"}}}, (3,)),
        ({"train": "rows.csv", "features": {"x": {"columns": ["a", "b"]}}}, (2,)),
        ({"train": "rows.svm", "features": {"x": {"sparse": {"size": 7}}}}, (7,)),
        ({"train": Batches(np.ones((ROWS, 5)), np.ones(ROWS))}, (5,)),
    ],
)
def test_the_data_decides_the_shape_of_the_input(data, shape):
    model = unbuilt()
    build_from_data(model, data)
    assert model.input_shape == (None, *shape)


def test_text_builds_a_model_for_any_length():
    model = unbuilt(layers.Embedding(9, 2), layers.GRU(2))
    build_from_data(model, {"train": "rows.csv", "features": {"x": "text"}})
    assert model.input_shape == (None, None)


X, Y = np.ones((ROWS, 4)), np.ones((ROWS, 2))


@pytest.mark.usefixtures("_without_comparison")
@pytest.mark.parametrize(
    ("stack", "train", "words"),
    [
        ([], "rows.csv", "its data does not show the shape of a row"),
        ([layers.GRU(2)], {"x": X}, r"cannot be built for rows of the shape \[4\]"),
        ([], {"a": X}, "there is no column 'x'"),
        ([], Batches(X, Y, count=None), "data.train: the PyDataset is endless"),
        ([], Batches(X), r"batch 0: expected \(inputs, labels\)"),
        ([], Batches(X, {"a": Y, "b": Y}), "its labels have the keys"),
        ([keras.Input((5,))], {"x": sparse.csr_array(X)}, "takes 5 values in a row"),
        ([layers.Dropout(0.1)], {"x": sparse.csr_array(X)}, "which only a Dense layer can do"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_that_does_not_suit_the_model_is_refused(stack, train, words):
    with pytest.raises(gradmesh.GradmeshError, match=words):
        gradmesh.from_keras(unbuilt(*stack), data={"train": train})


@pytest.mark.usefixtures("_without_comparison")
@pytest.mark.filterwarnings("ignore:.*not run beside Keras")
def test_a_dataset_that_augments_its_rows_gives_a_warning():
    with pytest.warns(UserWarning, match="data.train: the PyDataset gives other rows each time"):
        gradmesh.from_keras(unbuilt(), data={"train": Augmented(X, Y)})
