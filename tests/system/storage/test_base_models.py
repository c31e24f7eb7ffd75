"""A job checks the weights that it starts from, and resumes without them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

import gradmesh
from gradmesh.v1.program_pb2 import Program
from harness import assert_mentions, wait_for
from inputs import write_csv
from jobs import NUMBER, layer, line_job, loss, make_job
from recovery import assert_same_bits, checkpoint_steps, with_steps


def word_job(rows, steps, **model):
    return make_job(
        {"word": {"category": {}}, "x": {"number": {"scale": "standard"}}, "y": {"label": {}}},
        [
            layer("embedding", "table", "word", output_dim=2),
            layer("concatenate", "both", "table", "x"),
            layer("dense", "out", "both", units=2, activation="softmax"),
        ],
        [loss("sparse_categorical_crossentropy", "out")],
        data={"train": rows, "shuffle": True},
        model=model,
        train={"batch_size": 2, "steps": steps},
        optimizer={"adam": {}},
    )


@pytest.fixture
def first_rows(tmp_path):
    return write_csv(tmp_path / "a.csv", {"word": "ppqr", "x": [1, 2, 3, 9], "y": "kkll"})


@pytest.fixture
def later_rows(tmp_path):
    """Learning from these rows would give other vocabularies and statistics."""
    return write_csv(tmp_path / "b.csv", {"word": "rrnp", "x": [5, 0, 7, 7], "y": "lklk"})


def test_a_run_resumes_once_its_base_model_is_deleted(run, first_rows, later_rows):
    base = run(word_job(first_rows, 2)).directory
    (base / "notes.txt").write_text("attached")
    (base / "classes.txt").write_text("l\nk\n")
    job = word_job(later_rows, 4, weights=base, attachments=[base / "notes.txt"])
    job["data"]["features"]["y"] = {"label": {"vocabulary": base / "classes.txt"}}
    want = run(job)
    out = run(with_steps(job, 2)).directory
    shutil.rmtree(base)

    mistyped = job | {"model": job["model"] | {"weights": base.with_name("other")}}
    assert_mentions(run.refused(mistyped, "--resume", out=out), "model.weights", "other")
    got = run(job, "--resume", out=out)

    assert_same_bits(got, want)
    for name in ("notes.txt", "vocabularies.json", "model.json"):
        assert (out / name).read_bytes() == (want.directory / name).read_bytes(), name


def test_a_run_resumes_once_its_exported_module_is_deleted(run, tmp_path):
    module = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
    job = line_job(tmp_path, 4) | {
        "model": gradmesh.export_torch(module, torch.ones(3, 1)).save(tmp_path / "base"),
        "losses": [{"label": "y", "loss": "mse"}],
    }
    job["data"]["features"] = {"input": NUMBER | {"column": "x"}, "y": NUMBER}
    job["eval"] = {"every_steps": 2}
    want = run(job)
    out = run(with_steps(job, 2)).directory
    shutil.rmtree(tmp_path / "base")

    assert_same_bits(run(job, "--resume", out=out), want)
    programs = [
        Program.FromString((folder / "program.gmp").read_bytes())
        for folder in (out, want.directory)
    ]
    assert programs[0] == programs[1]


def test_jobs_go_on_once_the_job_that_they_started_from_is_deleted(cluster, first_rows, later_rows):
    cluster.secure().start(workers=1)
    base = cluster.submit(word_job(first_rows, 2), "--wait")
    job = word_job(later_rows, 4, weights=cluster.output(base).directory)
    want = cluster.submit(job, "--wait")
    short = cluster.submit(with_steps(job, 2), "--wait")
    endless = cluster.submit(with_steps(job, 10**9))
    wait_for(lambda: cluster.output(endless).steps, "a step")
    cluster.cli("pause", endless)
    cluster.wait_for_state(endless, "PAUSED")
    cluster.cli("delete", base)
    shutil.rmtree(cluster.storage / "cache")

    cluster.cli("resume", endless)
    (paused_at,) = checkpoint_steps(cluster.output(endless))

    def goes_on():
        status = cluster.status(endless)
        assert "failure" not in status, status["failure"]
        return len(cluster.output(endless).steps) > paused_at

    wait_for(goes_on, "the paused job to go on")
    cluster.cancel(endless)
    resumed = cluster.cli("submit", "--resume", short, "--set", "train.steps=4", "--wait")
    assert_same_bits(cluster.output(int(resumed.stdout.split()[0])), cluster.output(want))


@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [(np.nan, "f4", "NaN"), (-np.inf, "f2", "an infinity"), (-1e39, "f8", "magnitude 1e+39")],
)
def test_weights_that_are_not_finite_are_bad_input(run, tmp_path, value, dtype, words):
    job = line_job(tmp_path, 1)
    path = job["model"]["weights"] = tmp_path / "weights.safetensors"
    tensors = {"line/kernel": [[1]], "line/bias": [value], "a/tensor/that/is/unused": [np.nan]}
    save_file({name: np.array(values, dtype) for name, values in tensors.items()}, path)

    refusal = run.refused(job)

    assert_mentions(refusal, "model.weights", str(path), '"line/bias"', words)
    assert "learning" not in refusal


def test_a_mask_may_hold_infinities(run, tmp_path):
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(1, 2)
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))

        def forward(self, x):
            return (super().forward(x) + self.mask).logsumexp(1, keepdim=True)

    section = gradmesh.export_torch(Masked(), torch.ones(3, 1)).save(tmp_path / "base")
    run.check(line_job(tmp_path, 1) | {"model": section, "losses": [{"label": "y", "loss": "mse"}]})


def test_weights_with_a_wrong_checksum_are_refused(run, tmp_path):
    job = line_job(tmp_path, 1)
    model = run(job | {"checkpoint": {"model_shard_bytes": 4}}).directory
    assert len(run.predict(model, "--input", "x=1")) == 1
    index = json.loads((model / "model.safetensors.index.json").read_text())
    shard = model / index["weight_map"]["line/kernel"]
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    job["model"]["weights"] = model

    refusals = [run.refused(job), run.cli("predict", model, "--input", "x=1", expect=2).stderr]

    for refusal in refusals:
        assert_mentions(refusal, str(shard), "checksum is wrong")
