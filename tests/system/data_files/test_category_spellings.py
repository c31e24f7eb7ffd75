"""The ways to write one whole number are one category."""

import json

import numpy as np
import pytest

from harness import assert_mentions
from inputs import write_csv, write_jsonl
from probe import Probe

UNSEEN = 1
CATEGORY = {"category": {}}
LONG = "12345678901234567891"


@pytest.mark.parametrize("ranks", [1, 2])
def test_zeros_after_the_point_do_not_count_but_codes_stay_apart(run, tmp_path, ranks):
    cells = ["7.0", "7.00", "7", "007", "1.1", "1.10", "v7.0", f"{LONG}.0", LONG[:-1] + "2"]
    write_csv(tmp_path / "train.csv", {"x": cells})
    write_csv(tmp_path / "new.csv", {"x": ["7", "7.000", LONG, "v7", "07"]})
    write_jsonl(tmp_path / "new.jsonl", {"x": [7, 7.0, "7.0"]})
    (tmp_path / "words.txt").write_text("a\n7.0\n")
    features = {
        "x": CATEGORY,
        "listed": {"category": {"vocabulary": "words.txt"}, "column": "x"},
        "hashed": {"category": {"buckets": 250}, "column": "x"},
    }

    probe = Probe(run, features, "--ranks", ranks, train="train.csv")
    rows = probe.read("new.csv", "new.jsonl")

    words = ["7", "007", "1.1", "1.10", LONG, LONG[:-1] + "2", "v7.0"]
    assert probe.vocabularies["x"][2:] == words
    assert [row["x"] for row in rows] == [2, 2, 6, UNSEEN, UNSEEN, 2, 2, 2]
    sevens = [row for row in rows if row["x"] == 2]
    assert sevens == [{"x": 2, "listed": 3, "hashed": sevens[0]["hashed"]}] * 5


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_number_is_one_category_in_any_notation_and_precision(run, tmp_path, ranks):
    numbers = [0.0001, 0.1, 100000]
    write_csv(tmp_path / "train.csv", {"x": ["0.0001", "0.1", "100000", "1E5"]})
    write_csv(tmp_path / "from-r.csv", {"x": ["1e-04", "0.1", "1e+05"]})
    for kind in ("float32", "float64"):
        np.savez(tmp_path / f"{kind}.npz", x=np.array(numbers, kind))

    probe = Probe(run, {"x": CATEGORY}, "--ranks", ranks, train="train.csv")

    assert probe.vocabularies["x"][2:] == ["0.0001", "0.1", "100000", "1E5"]
    assert probe.column("x", "from-r.csv", "float32.npz", "float64.npz") == [2, 3, 4] * 3


def test_zeros_after_a_decimal_comma_do_not_count(run, tmp_path):
    write_csv(tmp_path / "a.csv", {"x": ["7,0", "7", "7.000", "7,5"], "y": list("abab")}, ";")

    probe = Probe(run, {"x": CATEGORY}, train="a.csv", decimal=",")

    assert probe.vocabularies["x"][2:] == ["7", "7,5", "7.000"]


def test_a_job_can_go_by_spelling(run, tmp_path):
    write_csv(tmp_path / "train.csv", {"x": ["7", "7", "7.0", "8"]})
    write_csv(tmp_path / "new.csv", {"x": ["7", "7.0", "8.0"]})
    features = {"x": CATEGORY, "hashed": {"category": {"buckets": 9}, "column": "x"}}

    probe = Probe(run, features, train="train.csv", categories_by_spelling=True)

    assert probe.column("x", "new.csv") == [2, 3, UNSEEN]
    later = Probe.job(tmp_path, features, train="train.csv")
    later["model"]["weights"] = probe.result.directory
    assert_mentions(run.refused(later), "train.csv:4", "data.categories_by_spelling")
    # The users of version 1 had no choice, so its models find a word in another spelling.
    manifest = probe.result.directory / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 1}))
    assert probe.column("x", "new.csv") == [2, 3, 4]


def test_rows_with_one_key_in_two_spellings_are_held_out_together(run, tmp_path):
    write_csv(tmp_path / "a.csv", {"x": [*range(40), *(f"{key}.0" for key in range(40))]})

    probe = Probe(run, {"x": CATEGORY}, train="a.csv", eval_fraction=0.5, eval_key="x")

    data = json.loads((probe.result.directory / "model.json").read_text())["data"]
    assert int(data["train_rows"]) == 2 * len(probe.vocabularies["x"][2:])
