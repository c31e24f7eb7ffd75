"""The examples reach the quality that they promise, and their data arrives intact or not at all."""

import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import transformers

from examples import get_data
from harness import ROOT
from inputs import write_csv
from python_client import home  # noqa: F401
from scripts import output_of

EXAMPLES = ROOT / "examples"


def real_data(name):
    """Returns the folder of a data set that get_data.py has downloaded, or skips the test."""
    root = os.environ.get("GRADMESH_DATA")
    folder = Path(root or "", name).resolve()
    if not root or not all((folder / p.name).exists() for p in get_data.DATA_SETS[name].parts):
        pytest.skip(f"GRADMESH_DATA does not name a folder with {name}; see examples/README.md")
    return folder


def train_on_two_workers(cluster, example, data_set):
    env = {"GRADMESH_DATA": real_data(data_set).parent}
    cluster.start(workers=2, slots=1)
    job_id = cluster.submit(EXAMPLES / example / "job.yaml", env=env)
    job = cluster.wait_for_state(job_id, "SUCCEEDED")
    assert sorted(job["workers"]) == ["worker-0", "worker-1"]
    output = cluster.output(job_id)
    output.status = job
    return output


def assert_halved_by_rows(output, variable):
    rows, width = output.weights[variable].shape
    first = (rows + 1) // 2
    assert output.shards(variable) == [
        ((0, 0), (first, width)),
        ((first, 0), (rows - first, width)),
    ]


def copy_with_data(example, directory, *options):
    """Copies the examples' layout, so that the job finds its data by its own paths."""
    folder = shutil.copytree(EXAMPLES / example, directory / example)
    output_of(folder / "make_data.py", *options)
    return folder


def test_digits(run, tmp_path):
    result = run(copy_with_data("digits", tmp_path) / "job.yaml")

    assert len(result.rows_by_rank) == 2
    assert result.evaluation["accuracy"] >= 0.95


def test_wide_at_a_small_size(run, tmp_path):
    size = 20_001
    folder = copy_with_data("wide", tmp_path, "--size", size)

    result = run(folder / "job.yaml", "--set", f"data.features.features.sparse.size={size}")

    assert_halved_by_rows(result, "hidden/kernel")
    assert result.evaluation["auc"] >= 0.9


def test_pronounce_learns_a_toy_language_in_gradmesh_and_in_keras(run, tmp_path):
    # Each letter is its own phone, and each word is listed twice.
    words = ["".join(word) for length in (2, 3) for word in product("abcdefgh", repeat=length)]
    lines = [f"{w}{mark} {'1 '.join(w.upper())} # note\n" for w in words for mark in ("", "(2)")]
    (tmp_path / "toy.dict").write_text("".join(lines))
    folder = copy_with_data("pronounce", tmp_path, "--dictionary", tmp_path / "toy.dict")
    train, held_out = (
        {line.split(",")[0] for line in path.read_text().splitlines()[1:]}
        for path in (tmp_path / "data/pronounce").iterdir()
    )
    assert sorted([*train, *held_out]) == sorted(words)
    steps = 150

    result = run(folder / "job.yaml", "--set", f"train.steps={steps}")
    printed = output_of(folder / "train_in_keras.py", "--steps", steps)

    assert len(result.rows_by_rank) == 2
    # A decoder that ignores the letters gets about a third right.
    assert result.evaluation["accuracy"] >= 0.8
    assert float(printed.split()[-1]) >= 0.8
    unseen = tmp_path / "data/pronounce/held_out.csv"
    said = [row["sound"] for row in run.predict(result, "--data", unseen, "--generate")]
    right = [line.split(",")[1] for line in unseen.read_text().splitlines()[1:]]
    share = sum(map(str.__eq__, said, right)) / len(right)
    assert share >= 0.5
    assert run.evaluate(result, "--data", unseen, "--generate")["exact_match"] == share


@pytest.mark.usefixtures("home")
def test_finetune_learns_toy_intents_in_gradmesh_and_in_pytorch(tmp_path, monkeypatch):
    intents = ["card", "fee", "pin"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "my", "the", "a", *intents]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path / "pretrained")
    # With the usual small weights, so narrow a model stays long on a plateau, in PyTorch too.
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.BertConfig(
        vocab_size=len(words), num_attention_heads=2, initializer_range=0.2, **sizes
    )
    transformers.set_seed(0)
    transformers.BertModel(config).save_pretrained(tmp_path / "pretrained")
    rows = list(product(["my", "the my", "a", "a a the"], intents))
    (tmp_path / "banking77").mkdir()
    for name in ("train.csv", "test.csv"):
        columns = {"text": map(" ".join, rows), "category": [intent for _, intent in rows]}
        write_csv(tmp_path / "banking77" / name, columns)
    options = ["--model", tmp_path / "pretrained", "--steps", "80", "--learning-rate", "5e-3"]
    options += ["--precision", "mixed_bfloat16", "--out", tmp_path / "out"]
    monkeypatch.setenv("GRADMESH_DATA", str(tmp_path))
    # The recipe reads that variable when it is imported.
    monkeypatch.delitem(sys.modules, "examples.finetune.recipe", raising=False)

    # One program runs as the README says, and the other here, which spares a second set of imports.
    command = [sys.executable, "-m", "examples.finetune.finetune", *options]
    assert "test accuracy: 1.0000" in subprocess.check_output(command, cwd=ROOT, text=True)
    assert "test accuracy: 1.0000" in output_of(EXAMPLES / "finetune/train_in_pytorch.py", *options)

    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    assert [each["label"] for each in classify(["the fee", "a pin"])] == ["fee", "pin"]


def test_films(cluster):
    output = train_on_two_workers(cluster, "films", "movietweetings")
    assert_halved_by_rows(output, "users/embeddings")
    assert_halved_by_rows(output, "films/embeddings")
    assert output.evaluation["rmse"] <= 1.62


def test_census(cluster):
    output = train_on_two_workers(cluster, "census", "a9a")
    assert_halved_by_rows(output, "hidden/kernel")
    assert output.evaluation["accuracy"] >= 0.845


def test_intents(run):
    folder = real_data("banking77")

    result = run(EXAMPLES / "intents/job.yaml", env={"GRADMESH_DATA": folder.parent})

    assert len(result.rows_by_rank) == 2
    assert result.evaluation["accuracy"] >= 0.80
    (row,) = run.predict(result, "--input", "text=How do I change my PIN?")
    assert row["intent"]["class"] == "change_pin"


@pytest.mark.parametrize(
    ("name", "arguments", "metric", "bounds"),
    [
        # The trivial answers get 0.013, 0.764 and 1.88.
        ("banking77", "train.csv --label category --set data.eval=test.csv", "accuracy", (0.7, 1)),
        ("a9a", "train.libsvm --label label --set data.eval=test.libsvm", "accuracy", (0.84, 1)),
        ("movietweetings", "ratings.dat --label c --columns a,b,c,d", "rmse", (1, 1.65)),
    ],
)
def test_a_new_job_beats_the_trivial_answer(run, tmp_path, name, arguments, metric, bounds):
    for file in real_data(name).iterdir():
        (tmp_path / file.name).symlink_to(file)

    run.cli("new", *arguments.split())

    assert bounds[0] <= run(tmp_path / "job.yaml").evaluation[metric] <= bounds[1]


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Runs get_data.py on a data set whose origin is a local file. Returns the files it leaves."""

    def download(data_set):
        local = replace(data_set, url=(tmp_path / "origin").as_uri())
        monkeypatch.setattr(get_data, "DATA_SETS", {"local": local})
        monkeypatch.setattr(sys, "argv", ["get_data.py", "local"])
        monkeypatch.setenv("GRADMESH_DATA", str(tmp_path / "data"))
        get_data.main()
        return {path.name: path.read_bytes() for path in (tmp_path / "data/local").iterdir()}

    return download


FILES = {"head": b"a\nb \n", "tail": b"c\r\nd"}
TOY = get_data.DataSet(
    url="",
    parts=[
        get_data.Part(name, lines, hashlib.sha256(FILES[name]).hexdigest())
        for name, lines in [("head", slice(2)), ("tail", slice(2, None))]
    ],
)


def test_download_is_cut_repaired_and_not_repeated(download, tmp_path):
    (tmp_path / "origin").write_bytes(b"".join(FILES.values()))
    assert download(TOY) == FILES
    (tmp_path / "data/local/tail").write_bytes(b"damaged")
    assert download(TOY) == FILES
    (tmp_path / "origin").unlink()
    assert download(TOY) == FILES


@pytest.mark.parametrize(
    ("content", "message"),
    [(FILES["head"] + b"altered", "tail does not have the SHA-256"), (None, "No such file")],
)
def test_failed_download_writes_nothing(download, tmp_path, content, message):
    if content:
        (tmp_path / "origin").write_bytes(content)
    with pytest.raises(SystemExit, match=f"cannot get local from file:.*{message}"):
        download(TOY)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("name", list(get_data.DATA_SETS))
def test_checksums_and_cuts_fit_the_real_data(download, tmp_path, name):
    data_set = get_data.DATA_SETS[name]
    files = {part.name: (real_data(name) / part.name).read_bytes() for part in data_set.parts}
    for part in data_set.parts:
        origin = tmp_path / f"origin{part.suffix}"
        origin.parent.mkdir(exist_ok=True)
        with origin.open("ab") as file:
            file.write(files[part.name])
    assert download(data_set) == files
