"""A large model is written as Hugging Face's shards with an index."""

import json

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from recovery import sturdy_job, with_steps

INDEX = "model.safetensors.index.json"
# The embedding table alone has 1,600 bytes, and the hidden layer's kernel 1,024.
SMALL_SHARDS = ("--set", "checkpoint.model_shard_bytes=1100")


def weights_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("model*.safetensors*")}


def load_shards(folder):
    index = json.loads((folder / INDEX).read_text())
    tensors = {name: load_file(folder / file)[name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    return tensors


def test_shards_hold_the_model_and_replace_an_earlier_one(run, tmp_path):
    job = sturdy_job(tmp_path, steps=6)
    whole = run(job)
    out = run(with_steps(job, 3)).directory

    run(job, "--resume", *SMALL_SHARDS, out=out)

    names = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert sorted(weights_files(out)) == [*names, INDEX]
    np.testing.assert_equal(load_shards(out), whole.weights)
    run.cli("export", out, "--out", tmp_path / "exported")
    assert weights_files(tmp_path / "exported") == weights_files(out)
    rows = ("--data", job["data"]["train"])
    assert run.predict(out, *rows) == run.predict(whole, *rows)

    run(with_steps(job, 9), "--resume", out=out)
    assert list(weights_files(out)) == ["model.safetensors"]


def test_a_damaged_model_is_refused_but_an_edited_one_is_not(run, tmp_path):
    job = sturdy_job(tmp_path, steps=1)
    trained = run(job)
    predict = ("predict", trained.directory, "--data", job["data"]["train"])
    with safe_open(trained.model_path, "np") as file:
        metadata = file.metadata()
    edited = trained.weights | {"out/bias": np.float32([7]), "out/kernel": np.zeros((16, 1), "f")}

    trained.model_path.write_bytes(trained.model_path.read_bytes()[:-64] + bytes(64))
    assert "checksum" in run.cli(*predict, expect=2).stderr

    save_file(edited, trained.model_path, metadata)
    assert json.loads(run.cli(*predict).stdout.splitlines()[0]) == {"out": 7}
