"""Weights from several files, and files that travel with the model."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from comparisons import assert_close
from harness import assert_mentions
from inputs import write_safetensors
from jobs import BY_COLUMNS, layer, line_job, loss, split

RANDOM = np.random.default_rng(0)
SAVED = {
    name: RANDOM.normal(size=shape).astype(np.float32)
    for name, shape in {"a/kernel": (1, 5), "a/bias": 5, "b/kernel": (5, 1), "b/bias": 1}.items()
}


def still_job(folder, weights):
    """Returns a job that ends with the weights that it has loaded."""
    layers = [layer("dense", "a", "x", units=5), layer("dense", "b", "a", units=1)]
    return line_job(folder, 1) | {
        "model": {"layers": layers, "weights": weights},
        "losses": [loss("mse", "b")],
        "optimizer": {"sgd": {"learning_rate": 0}},
        "layout": split({"a/kernel": BY_COLUMNS}),
    }


def write_sharded(folder):
    folder.mkdir()
    files = {name: f"model-{name[0]}.safetensors" for name in SAVED}
    for file in set(files.values()):
        write_safetensors(folder / file, {n: w for n, w in SAVED.items() if files[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("below", ["", "model.safetensors.index.json"], ids=["folder", "index"])
def test_sharded_weights_load_and_the_first_file_counts(run, tmp_path, below):
    head = write_safetensors(tmp_path / "head.safetensors", {"b/bias": [7]})
    job = still_job(tmp_path, [head, write_sharded(tmp_path / "pretrained") / below])

    result = run(job, "--ranks", 2)

    assert_close(result.weights, SAVED | {"b/bias": [7]}, 0)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (None, "pickled weights are never read"),
        ("[1]", '"weight_map"'),
        ('{"weight_map": {"a/bias": "../head.safetensors"}}', "a file beside the index"),
        ('{"weight_map": {"a/bias": "gone.safetensors"}}', "gone.safetensors"),
    ],
)
def test_folder_with_no_usable_weights_is_refused(run, tmp_path, index, message):
    folder = tmp_path / "pretrained"
    folder.mkdir()
    (folder / "pytorch_model.bin").write_bytes(b"PK")
    if index:
        (folder / "model.safetensors.index.json").write_text(index)
    assert_mentions(run.refused(still_job(tmp_path, folder)), "model.weights", message)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_are_refused_only_if_the_model_needs_them(run, tmp_path, dtype):
    plain = write_safetensors(tmp_path / "plain.safetensors", SAVED)
    quantised = tmp_path / "quantised.safetensors"
    save_file({"a/bias": torch.ones(5).to(dtype)}, quantised)

    assert_mentions(run.refused(still_job(tmp_path, [quantised, plain])), "a/bias", "quantised")
    assert_close(run(still_job(tmp_path, [plain, quantised])).weights, SAVED, 0)


def test_attachments_are_in_the_model_and_in_its_checkpoints(run, sandbox, tmp_path):
    (words := tmp_path / "words.txt").write_bytes(b"\xffany bytes")
    job = line_job(tmp_path, 2)
    job["model"]["attachments"] = words

    result = run(job, "--ranks", 2)
    words.unlink()
    export = sandbox.start("gradmesh", "export", result.directory, "--out", tmp_path / "exported")

    assert export.wait() == 0, export.stderr
    for folder in (result.directory, tmp_path / "exported"):
        assert (folder / "words.txt").read_bytes() == b"\xffany bytes"

    words.write_text("the user's own")
    export = sandbox.start("gradmesh", "export", result.directory, "--out", tmp_path)
    assert export.wait() == 2
    assert "already has words.txt" in export.stderr
    assert "already has words.txt" in run.refused(job, out=tmp_path)
    assert words.read_text() == "the user's own"


@pytest.mark.parametrize(
    ("names", "message"),
    [(["model.json"], "is taken"), (["a/x", "b/x"], "is taken"), (["gone.txt"], "gone.txt")],
)
def test_attachment_that_cannot_be_kept_is_refused(run, tmp_path, names, message):
    job = line_job(tmp_path, 1)
    job["model"]["attachments"] = names
    assert_mentions(run.refused(job), "model.attachments", message)
