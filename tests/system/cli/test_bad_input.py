"""Bad input gets exit status 2 and one line: the file, the place, what was found, what is right."""

import re

import numpy as np
import pytest
from safetensors.numpy import save

from harness import assert_mentions

JOB = """\
data:
  train: train.csv
  eval: eval.csv
  features:
    item: {id: {}}
    price: {number: {}}
    kind: {label: {}}
model:
  layers:
    - {name: items, inputs: [item], embedding: {input_dim: 5, output_dim: 4}}
    - {name: prices, inputs: [price], dense: {units: 4, activation: tanh}}
    - {name: sum, inputs: [items, prices], add: {}}
    - {name: kinds, dense: {units: 3, activation: softmax}}
losses:
  - {output: kinds, label: kind, loss: sparse_categorical_crossentropy}
optimizer:
  sgd: {learning_rate: 0.1}
train: {batch_size: 2}
layout:
  mesh: {data: 1}
  map:
    - {match: items/embeddings, dims: [model, unsharded]}
"""
HEADER = "item,price,kind\n"
ROWS = HEADER + "0,1.5,cat\n4,2.5,dog\n2,0.5,eel\n"
SHAPES = {
    "items/embeddings": (5, 4),
    "prices/kernel": (1, 4),
    "prices/bias": (4,),
    "kinds/kernel": (4, 3),
    "kinds/bias": (3,),
}


@pytest.fixture
def job(tmp_path):
    for name, text in {"job.yaml": JOB, "train.csv": ROWS, "eval.csv": ROWS}.items():
        (tmp_path / name).write_text(text)
    return tmp_path / "job.yaml"


def table(arguments, cases):
    """Parametrizes a test by {name: (*inputs, parts of the message)}."""
    return pytest.mark.parametrize((*arguments, "parts"), cases.values(), ids=list(cases))


def weights_file(shapes):
    return save({name: np.full(shape, 0.25, np.float32) for name, shape in shapes.items()})


# The text to replace, its replacement, and the line that the message must name.
EDITS = {
    "not YAML": ("{batch_size: 2}", "{batch_size: 2]", 18, ["not valid YAML"]),
    "unknown key": ("learning_rate", "learning_rat", 17, ['"learning_rat"', '"learning_rate"']),
    "repeated key": ("eval: eval.csv", "train: eval.csv", 3, ["already given", "job.yaml:2"]),
    "missing key": ("units: 4, ", "", 11, ["units", "needed"]),
    "unknown layer": ("add: {}", "ad: {}", 12, ['"ad"', '"add"']),
    "unknown activation": ("tanh", "tahn", 11, ['"tahn"', '"tanh"']),
    "text for a number": ("batch_size: 2", "batch_size: two", 18, ["batch_size", '"two"']),
    "out of range": ("0.1", "-0.1", 17, ["-0.1", "at least 0"]),
    "explicit zero": ("units: 4", "units: 0", 11, ["found 0", "at least 1"]),
    "unknown input": ("[items, prices]", "[items, pricez]", 12, ['"pricez"', "did you mean"]),
    "shapes": (
        "units: 4",
        "units: 3",
        12,
        ['layer "sum"', '"items"', "[B, 4]", '"prices"', "[B, 3]"],
    ),
    "too few classes": ("units: 3", "units: 2", 15, ['"kind" has 3 classes', "only 2"]),
    "label would broadcast": ("sparse_categorical_crossentropy", "mse", 15, ["[B]", "[B, 3]"]),
    "logits after softmax": (
        "label: kind,",
        "label: kind, from_logits: true,",
        15,
        ["from_logits", "softmax"],
    ),
    "empty mesh": ("data: 1", "data: 0", 20, ["data=0", "at least 1"]),
    "unknown axis": ("[model, ", "[modle, ", 22, ['"modle"', '"model"']),
    "axis used twice": ("unsharded", "model", 22, ["model"]),
    "too few dims": (", unsharded]", "]", 22, ["items/embeddings", "[5, 4]"]),
    "regex": ("items/embeddings", '"*/embeddings"', 22, ['"*/embeddings"', "regular expression"]),
    "rule matches nothing": ("items/embeddings", "items", 22, ['"items"', "items/embeddings"]),
    "missing file": ("eval.csv", "evil.csv", 3, ["evil.csv", "No such file"]),
    "empty glob": ("train.csv", "part-*.csv", 2, ["no file matches", "part-*.csv"]),
    "unset variable": ("train.csv", "${NOT_SET}/train.csv", 2, ["NOT_SET", "not set"]),
}


@table(["old", "new", "line"], EDITS)
def test_bad_job_file(run, job, old, new, line, parts):
    assert JOB.count(old) == 1
    job.write_text(JOB.replace(old, new))

    assert_mentions(run.refused(job), f"job.yaml:{line}:", *parts)


OPTIONS = {
    "names for a header": ("--set data.columns=[item,price,kind]", ["train.csv:1", "a header"]),
    "unquoted comma": ("--set data.delimiter=,", ["--set", "quote it"]),
    "unknown key": ("--set train.epoch=1", ["--set", '"epoch"', '"epochs"']),
    "bad value": ("--set train.epochs=many", ["--set", "train.epochs", '"many"']),
    "no value": ("--set train.epochs", ["--set", "train.epochs", "="]),
    "no such item": ("--set model.layers.9.name=x", ["--set", '"9"', "4 items"]),
    "unknown axis": ("--mesh date=2", ["--mesh", "date", "data"]),
    "mesh and ranks": ("--mesh data=2,model=2 --ranks 3", ["data=2,model=2", "4 ranks", "3"]),
    "no ranks": ("--ranks 0", ["--ranks", "0"]),
}


@table(["options"], OPTIONS)
def test_bad_option(run, job, options, parts):
    assert_mentions(run.refused(job, *options.split()), *parts)


GOOD_JSON = '{"item": 0, "price": 1, "kind": "cat"}\n'
DATA = {
    "missing column": (
        "train.csv",
        ROWS.replace("price", "prize"),
        ["train.csv:1", '"price"', '"prize"'],
    ),
    "text for a number": (
        "train.csv",
        ROWS + "1,12 EUR,cat\n",
        ["train.csv:5", '"price"', '"12 EUR"', "number"],
    ),
    "not finite": ("eval.csv", ROWS + "1,nan,cat\n", ["eval.csv:5", '"price"', '"nan"', "finite"]),
    "empty cell": ("train.csv", ROWS + "1,,cat\n", ["train.csv:5", '"price"', "no value"]),
    "fraction for an id": (
        "train.csv",
        ROWS + "1.5,1,cat\n",
        ["train.csv:5", '"1.5"', "whole number"],
    ),
    "after a quoted line end": (
        "train.csv",
        ROWS + '1,1,"c\nat"\n\n1,1\n',
        ["train.csv:8", "2 fields", "has 3"],
    ),
    "stray quotes": ("train.csv", ROWS + '1,1,"cat\n1,1,"dog" too\n', ["train.csv:5", "line 6"]),
    "unseen label": ("eval.csv", ROWS + "1,1,cot\n", ["eval.csv:5", '"cot"', '"cat"']),
    "no rows": ("train.csv", HEADER, ["train.csv", "no rows"]),
    "broken JSON": ("train.jsonl", GOOD_JSON + '{"item": 1,\n', ["train.jsonl:2", "JSON"]),
    "missing JSON key": (
        "eval.jsonl",
        GOOD_JSON + '{"item": 1, "kind": "cat"}\n',
        ["eval.jsonl:2", '"price"'],
    ),
}


@table(["file", "text"], DATA)
def test_bad_data(run, job, file, text, parts):
    job.with_name(file).write_text(text)

    assert_mentions(run.refused(job, "--set", f"data.{file.split('.')[0]}={file}"), *parts)


ALL_BUT_BIAS = {name: shape for name, shape in SHAPES.items() if name != "kinds/bias"}
WEIGHTS = {
    "absent": (None, ["No such file"]),
    "another format": (b"PK\x03\x04 an archive", ["not a safetensors file"]),
    "cut short": (weights_file(SHAPES)[:-4], ["cut short"]),
    "missing variable": (weights_file(ALL_BUT_BIAS), ["kinds/bias", "strict"]),
    "transposed": (
        weights_file(SHAPES | {"kinds/kernel": (3, 4)}),
        ["kinds/kernel", "[3, 4]", "[4, 3]"],
    ),
}


@table(["contents"], WEIGHTS)
def test_bad_weights(run, job, contents, parts):
    if contents:
        job.with_name("start.safetensors").write_bytes(contents)

    message = run.refused(job, "--set", "model.weights=start.safetensors")

    assert_mentions(message, "start.safetensors", *parts)


def test_missing_job_file(run, tmp_path):
    assert_mentions(run.refused(tmp_path / "absent.yaml"), "absent.yaml", "No such file")


def test_what_is_merely_suspect_trains_with_a_warning(run, job):
    job.with_name("start.safetensors").write_bytes(weights_file(ALL_BUT_BIAS))
    job.write_text(JOB.replace("losses:", "    - {name: spare, dense: {units: 1}}\nlosses:"))
    settings = [
        "model.weights=start.safetensors",
        "model.strict=false",
        "optimizer.sgd.learning_rate=0",
    ]

    result = run(job, *(f"--set={setting}" for setting in settings))

    assert_mentions(result.stderr, "kinds/bias", '"spare" reaches no loss')
    assert set(result.weights["kinds/kernel"].flat) == {0.25}
    assert set(result.weights["kinds/bias"]) == {0}


def test_an_earlier_run_is_never_overwritten(run, job):
    out = run(job).directory

    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    before = contents()
    assert_mentions(run.refused(job, "--set", "seed=1", out=out), str(out))
    assert contents() == before


@pytest.mark.parametrize("ranks", [1, 2])
def test_loss_that_is_not_finite_stops_the_job_at_that_step(run, job, ranks):
    # Only the last row overflows: the second of step 3, which on two ranks is not rank 0's.
    job.with_name("train.csv").write_text(ROWS + "1,1,cat\n1,1,dog\n1,3e38,cat\n")
    settings = ["data.shuffle=false", "losses={output: prices, label: price, loss: mse}"]
    job.write_text(JOB.replace("units: 4, activation: tanh", "units: 1"))

    result = run(job, "--mesh", f"data={ranks}", *(f"--set={s}" for s in settings), expect=1)

    assert re.search(r"\bstep 3\b", result.stderr.splitlines()[-1])
    assert not result.model_path.exists()
    assert [step["step"] for step in result.steps] == [1, 2]
