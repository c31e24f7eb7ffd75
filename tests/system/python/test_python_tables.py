"""Tests DataFrames, Arrow tables and arrays as a job's data."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gradmesh
from comparisons import assert_same_training
from inputs import write_jsonl
from outputs import Output
from python_client import home, line_in_memory, staged  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")

COLUMNS = {
    "image": [[[0.5, 1.0], [2.0, 3.0]], [[4.0, 5.0], [6.0, -7.0]], [[0.0, 0.0], [1.0, 1.0]]],
    "words": [[1, 2, 3], [4], [2, 2]],
    "town": ['Zürich, "CH"\n', None, "\N{ROCKET}"],
    "flag": [True, False, True],
    "y": ["b", "a", "b"],
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
FEATURES = {"image": "number", "words": "id", "town": "category", "flag": "number"}
IMAGES = np.array(COLUMNS["image"], np.float32)
RAGGED = [np.array(row) for row in COLUMNS["words"]]
TABLES = {
    "lists": lambda: COLUMNS | {"unused": object()},
    "numpy": lambda: {
        "image": IMAGES,
        "words": RAGGED,
        "town": np.ma.array([town or "" for town in COLUMNS["town"]], mask=[0, 1, 0]),
        "flag": np.array(COLUMNS["flag"]),
        "y": np.array(COLUMNS["y"], "S"),
    },
    "pandas": lambda: pd.DataFrame(
        COLUMNS | {"image": list(IMAGES), "words": RAGGED}, index=[9, 0, 4]
    ).astype({"y": "category", "flag": "boolean"}),
    "pandas-on-arrow": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow": lambda: pa.concat_tables([pa.table(COLUMNS)[:1], pa.table(COLUMNS)[1:]]),
    "arrow-tensors": lambda: pa.record_batch(
        COLUMNS
        | {
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(
                IMAGES.transpose(0, 2, 1).copy().transpose(0, 2, 1)
            )
        }
    ),
}


def job_on(table, features=FEATURES):
    return gradmesh.Job(
        data={"train": table, "features": features},
        model={
            "layers": [
                {"name": "i", "inputs": "image", "flatten": {}},
                {"inputs": "words", "embedding": {"output_dim": 2, "mask_zero": True}},
                {"name": "w", "global_average_pooling1d": {}},
                {"name": "t", "inputs": "town", "embedding": {"output_dim": 2}},
                {"inputs": ["i", "w", "t", "flag"], "concatenate": {}},
                {"dense": {"units": 2, "activation": "softmax"}},
            ]
        },
        losses={"label": "y", "loss": "sparse_categorical_crossentropy"},
        optimizer="sgd",
        train={"epochs": 2},
    )


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_gives_the_same_rows(kind, tmp_path):
    sections, rows = staged(job_on(TABLES[kind]()), tmp_path)

    assert rows == ROWS
    assert sections["data"]["features"] == FEATURES | {"y": "label"}


def test_a_table_trains_as_a_file_of_its_rows_does(tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", COLUMNS)
    want = gradmesh.run(job_on(file, FEATURES | {"y": "label"}))

    got = gradmesh.run(job_on(TABLES["pandas"]()))

    assert_same_training(Output(got.directory), Output(want.directory))
    assert got.vocabularies["y"] == ["a", "b"]


def test_the_engine_gets_every_bit_of_a_float(tmp_path):
    bits = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32)
    floats = bits.view(np.float32)[np.isfinite(bits.view(np.float32))]
    table = {"x": floats, "y": np.zeros(len(floats))}

    gradmesh.check(line_in_memory().replace(data={"train": table, "eval": None}))

    prepared = {file.read_bytes() for file in tmp_path.glob("cache/*/train-*.values")}
    assert prepared == {floats.tobytes(), np.zeros_like(floats).tobytes()}


def test_a_table_goes_with_files_of_a_stated_format(tmp_path):
    (tmp_path / "points").write_text("1::3\n2::5\n")
    options = {"eval": "points", "format": "csv", "delimiter": "::", "columns": ["x", "y"]}
    in_memory = {"eval": {"x": [1, 2], "y": [3, 5]}}

    got, want = (gradmesh.run(line_in_memory().replace(data=d)) for d in (options, in_memory))

    assert got.evaluation == want.evaluation


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (np.array([1.0, 2.0]), "number"),
        ([1, 2.5], "number"),
        (np.array([1, 2], np.uint8), "id"),
        ([[1], [2, 3]], "id"),
        (pd.Series(["b", "a"]), "label"),
    ],
)
def test_a_label_is_inferred_from_its_column(labels, kind, tmp_path):
    table = {"x": [1, 2], "y": labels, "w": [1, 2]}
    job = line_in_memory().replace(data={"train": table, "eval": None})

    sections, _ = staged(job.replace(losses={"sample_weight": "w"}), tmp_path)

    assert sections["data"]["features"] == {"x": "number", "y": kind, "w": "number"}


def test_features_choose_their_columns(tmp_path):
    days = [datetime.date(2020, 1, 2), None]
    table = pd.DataFrame({0: [1, 2], 1: [3, 4], "day": days, "y": [0, 1], "unused": np.nan})
    features = {"x": {"number": {}, "columns": [0, 1]}, "d": {"category": {}, "column": "day"}}

    _, rows = staged(job_on(table, features), tmp_path)

    assert rows == [
        {"0": 1, "1": 3, "day": "2020-01-02", "y": 0},
        {"0": 2, "1": 4, "day": None, "y": 1},
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"x": np.r_[np.zeros(2000), np.nan], "y": np.zeros(2001)}, 'row 2000: column "x".*nan'),
        ({"x": [[1.0], [2.0, None]], "y": [1, 2]}, 'row 1: column "x": found no value'),
        ({"x": np.array([[1], [np.inf]]), "y": [1, 2]}, 'row 1: column "x": found inf'),
        (
            pd.DataFrame({"x": 1, "y": pd.array([1, None], "Int64")}),
            'row 1: column "y": found <NA>',
        ),
        (pa.table({"x": [None, 1], "y": [1, 2]}), 'row 0: column "x": found no value'),
        ({"x": np.array([1j]), "y": [1]}, 'row 0: column "x": found .*1j'),
        ({"x": ["\ud800"], "y": [1]}, 'row 0: column "x": .*not UTF-8'),
        ({"x": [1, 2], "y": [1]}, 'column "x" has 2 rows, but "y" has 1'),
        ({"x": "12", "y": [1, 2]}, 'column "x": expected an array or a list'),
        ({"X": [1], "y": [1]}, "there is no column 'x'; there are 'X', 'y'"),
        (pd.DataFrame([[1, 2, 3]], columns=["x", "x", "y"]), "several columns are named 'x'"),
        ({"x": [], "y": []}, "the table has no rows"),
        (np.zeros((2, 2)), "expected a path, a mapping of columns"),
    ],
)
def test_a_bad_table_is_refused_with_the_place(table, message, tmp_path):
    with pytest.raises(gradmesh.BadInputError, match=f"^data.train: {message}"):
        staged(line_in_memory().replace(data={"train": table}), tmp_path)
    assert list(tmp_path.glob("staging/*")) == []
