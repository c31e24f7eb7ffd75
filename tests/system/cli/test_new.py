"""`gradmesh new` writes a job that trains as it stands, and learns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from harness import assert_mentions
from inputs import write_csv, write_jsonl

ROWS = 1500


def drafted(run, *arguments):
    run.cli("new", *arguments)
    path = run.sandbox.directory / "job.yaml"
    return path, yaml.safe_load(path.read_text())


def test_a_messy_table_of_prices(run, tmp_path):
    random = np.random.default_rng(0)
    area, town = random.uniform(30, 200, ROWS), random.integers(3, size=ROWS)
    has_garden = random.random(ROWS) < 0.5
    price = 3000 * area + 100_000 * town + 80_000 * has_garden
    columns = {
        "": range(ROWS),
        "Listing ID": random.permutation(ROWS) + 10_000,
        "Area (m²)": [
            "?" if i % 50 == 0 else f"{a:.1f}".replace(".", ",") for i, a in enumerate(area)
        ],
        "zip": [f"0{t}150" for t in town],
        "null": ["x"] * ROWS,
        "a: #b": [
            f"flat {i} with {'garden' if g else 'balcony'}" for i, g in enumerate(has_garden)
        ],
        "Price": ["" if i == 7 else round(p) for i, p in enumerate(price)],
    }
    path = write_csv(tmp_path / "flats.csv", columns, ";")
    path.write_text("Flats for sale\n" + path.read_text(), encoding="cp1252")

    job, spec = drafted(run, "flats.csv", "--label", "Price", "--set", "data.encoding=cp1252")
    result = run(job)

    kinds = {f.get("column", name): next(iter(f)) for name, f in spec["data"]["features"].items()}
    assert kinds == {"zip": "category", "a: #b": "text", "numbers": "number", "Price": "number"}
    assert_mentions(job.read_text(), '"Listing ID" is left out', "1 row with no label")
    assert result.evaluation["rmse"] < 0.25 * price.std()
    first = run.predict(result, "--data", path)[1]["Price"]
    assert first == pytest.approx(price[1], rel=0.15)


def test_lists_and_classes(run, tmp_path):
    random = np.random.default_rng(0)
    kind = random.integers(3, size=ROWS)
    columns = {
        "tags": [[f"t{k}", "x"][: i % 3] for i, k in enumerate(kind)],
        "point": np.eye(3)[kind] + random.normal(0, 0.3, (ROWS, 3)),
        "series": [random.random(1 + i % 2) for i in range(ROWS)],
        "flag": (kind == 1).tolist(),
        "y": kind,
    }
    write_jsonl(tmp_path / "a.jsonl", columns)

    job, spec = drafted(run, "a.jsonl", "--label", "y")

    assert set(spec["data"]["features"]) == set(columns)
    assert run(job, "--set", "train.epochs=5").evaluation["accuracy"] > 0.95
    as_amount = run.cli("new", "a.jsonl", "--label", "y", "--task", "regress", "--out", "-").stdout
    assert yaml.safe_load(as_amount)["losses"][0]["loss"] == "mse"


def test_columns_that_no_feature_reads_are_left_out(run, tmp_path):
    rows = range(20)
    columns = {
        "empty": [[] for _ in rows],
        "nested": [[[1, 2]] * (1 + i % 2) for i in rows],
        "uneven": [[[1, 2], [3]] for _ in rows],
        "objects": [[{"a": i}] for i in rows],
        "__index_level_0__": [i * i for i in rows],
        "huge": [1e20 * (1 + i) for i in rows],
        "ratio": [float("inf") if i == 3 else i / 7 for i in rows],
        "y": [i % 2 for i in rows],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")

    job, spec = drafted(run, "a.parquet", "--label", "y")

    assert spec["data"]["features"]["numbers"]["columns"] == ["huge", "ratio"]
    assert set(spec["data"]["features"]) == {"numbers", "y"}
    assert np.isfinite(run(job, "--set", "train.epochs=1").losses).all()


def test_a_sign_for_a_missing_number_counts_in_the_label_too(run, tmp_path):
    cells = {"x": ["-", *["1,5", "2,5"] * 10], "y": ["a", *"ab" * 9, "-", "-"]}
    titles = ["2.0", *(f"title {i}" for i in range(20))]
    write_csv(tmp_path / "a.csv", cells | {"title": titles}, ";")

    job, spec = drafted(run, "a.csv", "--label", "y")
    result = run(job, "--set", "train.epochs=1")

    assert (spec["data"]["decimal"], spec["data"]["max_bad_rows"]) == (",", 2)
    assert spec["data"]["features"]["numbers"]["columns"] == "x"
    assert set(run.predict(result, "--input=x=2", "--input=title=a")[0]["y"]["probabilities"]) == {
        *"ab"
    }


def test_libsvm_that_counts_from_zero(run, tmp_path):
    (tmp_path / "a.libsvm").write_text("1 0:1\n-1 2:1\n" * 5)

    job, _ = drafted(run, "a.libsvm", "--label", "label")

    rows = run.predict(run(job), "--data", "a.libsvm")
    assert [row["label"]["class"] for row in rows] == ["1", "-1"] * 5


def test_a_tiny_file_in_another_folder(run, tmp_path):
    write_csv(
        tmp_path / "a.txt", {"x": [1, 2, 3, 4], "y": ["no", "no", "yes", "yes"]}, header=False
    )
    (tmp_path / "jobs").mkdir()

    run.cli("new", "a.txt", "--label", "y", "--columns", "x,y", "--out", "jobs/a.yaml")

    rows = run.predict(run(tmp_path / "jobs/a.yaml"), "--data", "a.txt")
    assert [row["y"]["class"] for row in rows] == ["no", "no", "yes", "yes"]


def test_what_cannot_be_drafted_is_refused_and_nothing_is_overwritten(run, tmp_path):
    write_csv(tmp_path / "a.csv", {"name": [f"n{i}" for i in range(200)], "y": [0, 1] * 100})
    write_csv(tmp_path / "b.csv", {"x": [1, 2], "y": [3, 3]})
    write_csv(tmp_path / "c.csv", {"x": [1, 2], "y": [3, 4]}, header=False)
    (tmp_path / "taken.yaml").write_text("mine")

    for arguments, parts in {
        "a.csv --label z": ['no column "z"', "name, y"],
        "a.csv --label y": ['"name" is left out'],
        "a.csv --label name": ["200 values", "too many"],
        "b.csv --label y": ["1 value"],
        "c.csv --label y": ["--columns"],
        "d.csv --label y": ["d.csv", "No such file"],
        "a.csv --label y --set train.epochs=1": ["--set"],
        "a.csv --label y --out taken.yaml": ["already there"],
    }.items():
        assert_mentions(run.cli("new", *arguments.split(), expect=2).stderr, *parts)
    assert (tmp_path / "taken.yaml").read_text() == "mine"
    assert not (tmp_path / "job.yaml").exists()
