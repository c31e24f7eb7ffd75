"""Files become the features that the job describes, whatever their format."""

import gzip
import json
import os

import numpy as np
import pytest

from comparisons import assert_close
from inputs import write_csv, write_jsonl, write_safetensors
from jobs import NUMBER, layer, line_job, loss, make_job


@pytest.fixture
def readout(run, tmp_path):
    """Returns the run of a job whose losses are the values of the feature "x", row by row."""

    def read(feature, **data):
        job = make_job(
            {"x": feature},
            [layer("dense", "same", "x", units=1, kernel_initializer="ones")],
            [{"output": "same"}],
            data=data,
            optimizer={"sgd": {"learning_rate": 0}},
            train={"batch_size": 1},
        )
        return run(job)

    return read


def compressed(path):
    target = path.with_name(path.name + ".gz")
    target.write_bytes(gzip.compress(path.read_bytes()))
    return target


def test_tables_give_the_same_model_in_every_format(run, tmp_path):
    random = np.random.default_rng(0)
    columns = {
        "town": random.choice(["Oslo", "São Paulo", "007", "7"], size=30).tolist(),
        "unused": ["?"] * 30,
        "a": random.normal(size=30).round(3),
        "b": random.integers(-3, 3, size=30),
        "y": random.normal(size=30),
    }

    def part(start, stop):
        return {name: values[start:stop] for name, values in columns.items()}

    # Written out of order, for a glob must be read in sorted order.
    for start in (20, 0, 10):
        write_csv(tmp_path / f"part-{start:02}.csv", part(start, start + 10))
    quoted = {name: [f'"{value}"' for value in values] for name, values in columns.items()}
    spreadsheet = write_csv(tmp_path / "excel.csv", quoted | {"unused": ['"a;\n""b"""'] * 30}, ";")
    spreadsheet.write_text(spreadsheet.read_text(), encoding="utf-8-sig", newline="\r\n")
    sources = [
        {"train": write_csv(tmp_path / "rows.tsv", columns, "\t")},
        {
            "train": write_csv(tmp_path / "rows.dat", columns, "::", header=False),
            "columns": list(columns),
        },
        {
            "train": write_csv(tmp_path / "rows.txt", columns, "<>"),
            "format": "csv",
            "delimiter": "<>",
        },
        {"train": write_jsonl(tmp_path / "rows.jsonl", columns)},
        {"train": spreadsheet},
        {"train": "part-*.csv"},
        {
            "train": [
                compressed(write_jsonl(tmp_path / "start.jsonl", part(0, 13))),
                compressed(write_csv(tmp_path / "end.csv", part(13, 30))),
            ]
        },
    ]

    def train(source):
        job = make_job(
            {
                "place": {"category": {}, "column": "town"},
                "x": NUMBER | {"columns": ["a", "b"]},
                "y": NUMBER,
            },
            [
                layer("embedding", "places", "place", output_dim=2),
                layer("concatenate", "joined", "places", "x"),
                layer("dense", "score", units=1),
            ],
            [loss("mse", "score")],
            data=source,
            train={"batch_size": 8},
        )
        result = run(job)
        return result.losses, result.model_path.read_bytes()

    from_csv = train({"train": write_csv(tmp_path / "rows.csv", columns)})
    for source in sources:
        assert train(source) == from_csv, source


def test_libsvm_counts_indices_from_one_and_json_from_zero(run, tmp_path):
    (tmp_path / "rows.libsvm").write_text("+1 1:0.5 3:2\n-1\n2.5 2:-1 3:1e-1 # a comment\n")
    vectors = [
        {"indices": [0, 2], "values": [0.5, 2]},
        {"indices": [], "values": []},
        {"indices": [1, 2], "values": [-1, 0.1]},
    ]
    write_jsonl(tmp_path / "rows.jsonl", {"features": vectors, "label": [1, -1, 2.5]})
    write_safetensors(tmp_path / "w.safetensors", {"w/kernel": [[1], [10], [100]]})

    for file in ("rows.libsvm", "rows.jsonl"):
        job = make_job(
            {"features": {"sparse": {}}, "label": NUMBER},
            [layer("dense", "w", "features", units=1, use_bias=False)],
            [loss("mse", "w", "label")],
            data={"train": file},
            model={"weights": "w.safetensors"},
            optimizer={"sgd": {"learning_rate": 0}},
            train={"batch_size": 1},
        )
        assert_close(run(job).losses, [199.5**2, 1, 2.5**2], what=file)


def ids_of(run, feature, train, held_out):
    """The ids of the training values, the mean id of the others, and the vocabulary."""
    folder = run.sandbox.directory
    write_csv(folder / "train.csv", {"x": train})
    write_csv(folder / "eval.csv", {"x": held_out})
    write_safetensors(folder / "ids.safetensors", {"id/embeddings": np.arange(20)[:, None]})
    job = make_job(
        {"x": feature},
        [layer("embedding", "id", "x", input_dim=20, output_dim=1)],
        [{"output": "id"}],
        data={"train": "train.csv", "eval": "eval.csv"},
        model={"weights": "ids.safetensors"},
        optimizer={"sgd": {"learning_rate": 0}},
        train={"batch_size": 1},
    )
    result = run(job)
    vocabularies = json.loads((result.directory / "vocabularies.json").read_text())
    return result.losses, result.evaluation["loss"], vocabularies["x"]


def test_vocabulary_is_ordered_by_falling_count_and_then_by_bytes(run):
    train = ["b", "7", "é", "a", "007", "b", "Z", "7.0", "b", "é"]

    ids, unseen, vocabulary = ids_of(run, {"category": {}}, train, ["new", "07"])

    assert vocabulary[2:] == ["b", "7", "é", "007", "Z", "a"]
    assert ids == [2, 3, 4, 7, 5, 2, 6, 3, 2, 4]
    assert unseen == 1


def test_values_under_min_count_in_training_rows_are_unseen(run):
    feature = {"category": {"min_count": 2}}

    ids, held_out, vocabulary = ids_of(run, feature, ["b", "rare", "a", "a", "b"], ["rare"] * 3)

    assert vocabulary[2:] == ["a", "b"]
    assert ids == [3, 1, 2, 2, 3]
    assert held_out == 1


@pytest.mark.parametrize(
    ("train", "want"),
    [
        (["pear", "10", "apple", "9", "pear"], [3, 0, 2, 1, 3]),
        ([10, -1, 9, "+9", 2.5], [3, 0, 2, 2, 1]),
    ],
    ids=["text by bytes", "numbers by value"],
)
def test_labels_are_numbered_in_sorted_order(run, train, want):
    ids, held_out, _ = ids_of(run, {"label": {}}, train, train[:1])

    assert ids == want
    assert held_out == want[0]


def test_eval_fraction_holds_rows_out_of_training(readout, tmp_path):
    rows = set(range(400))
    write_csv(tmp_path / "train.csv", {"x": sorted(rows)})

    result = readout(NUMBER, train="train.csv", eval_fraction=0.25)

    held_out = rows - set(result.losses)
    assert len(result.losses) + len(held_out) == len(rows)
    assert len(held_out) == pytest.approx(100, abs=30)
    assert_close(result.evaluation, {"loss": np.mean(list(held_out))})
    assert min(held_out) < 50 < 350 < max(held_out), "they should come from all over the file"


def test_cache_is_reused_until_the_contents_change(readout, tmp_path):
    path = write_csv(tmp_path / "train.csv", {"x": [1, 2, 3]})

    def cached_files():
        files = (file for file in tmp_path.glob("cache/*/*") if file.name != "used")
        return {file: file.stat().st_mtime_ns for file in files}

    assert readout(NUMBER, train=path).losses == [1, 2, 3]
    cached = cached_files()
    assert cached
    assert readout(NUMBER, train=path).losses == [1, 2, 3]
    assert cached_files() == cached

    # Neither the size nor the time gives this change away.
    before = path.stat()
    write_csv(path, {"x": [1, 5, 3]})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert readout(NUMBER, train=path).losses == [1, 5, 3]


def test_a_glob_for_training_leaves_out_the_file_for_evaluation(run, tmp_path):
    job = line_job(tmp_path, 1)
    write_csv(tmp_path / "later.csv", {"x": [9], "y": [9]})
    job["data"] |= {"train": "*.csv", "eval": "later.csv"}
    job["train"] = {"epochs": 1}

    assert run(job).rows_by_rank == [4]
