"""A script that runs again resumes its run, unless it has changed the model."""

import json
import shutil

import pytest
import torch
import transformers
from torch import nn

import gradmesh
from comparisons import assert_close
from export_models import SMALL
from freeze import FROZEN
from gradmesh.v1.program_pb2 import Program
from python_client import home  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")
ROWS = {"input_ids": torch.tensor([[3, 4, 5], [6, 7, 8]]), "labels": torch.tensor([0, 1])}


def train(model, steps, ranks=1):
    job = gradmesh.Job(
        model=model,
        data={
            "train": {name: column.tolist() for name, column in ROWS.items()},
            "features": dict.fromkeys(ROWS, "id"),
        },
        losses={"output": "loss"},
        optimizer={"sgd": {}},
        train={"steps": steps},
    )
    return gradmesh.run(job, out="out", resume=True, ranks=ranks, progress=False).metrics


def test_a_new_export_resumes_the_run_of_a_program_of_version_1(run, tmp_path):
    def export(activation):
        module = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), activation, nn.Linear(4, 1))
        section = gradmesh.export_torch(module, torch.ones(3, 2)).save(tmp_path / "new")
        shutil.copy(section["program"], stored / "exported/model.gmp")

    stored = shutil.copytree(FROZEN / "0.1.0", tmp_path / "stored")
    job = stored / "exported.json"
    out = run(job, "--set=train.steps=8").directory

    export(nn.ReLU())
    assert "another Program" in run.refused(job, "--resume", out=out)
    export(nn.Tanh())
    want = json.loads((stored / "answers.json").read_text())["exported_losses"]
    assert_close(run(job, "--resume", out=out).losses, want)


def test_the_annotations_of_version_2_do_not_make_another_program(tmp_path):
    config = transformers.BertConfig(**SMALL, id2label={0: "no", 1: "yes"})
    exported = gradmesh.export_torch(transformers.BertForSequenceClassification(config), ROWS)
    exported.program.graph.nodes[0].keeps_precision = True
    old = Program.FromString(exported.program.SerializeToString())
    old.version = 1
    for messages, field in [
        ([old], "conditions"),
        ([old], "class_names"),
        ([old.graph], "ignores_padding"),
        (old.variables, "load_names"),
        (old.graph.values, "ignored_label"),
        (old.graph.nodes, "keeps_precision"),
    ]:
        for message in messages:
            message.ClearField(field)
    section = exported.save(tmp_path)
    (tmp_path / "old.gmp").write_bytes(old.SerializeToString(deterministic=True))

    assert train(section | {"program": "old.gmp"}, 1) == train(section, 2)[:1]


def test_a_resume_takes_a_new_head_but_no_other_pretrained_base():
    def export(folder):
        module = transformers.BertForSequenceClassification.from_pretrained(folder)
        # This call draws new rows into a tensor that was loaded.
        module.resize_token_embeddings(SMALL["vocab_size"] + 2, mean_resizing=False)
        return gradmesh.export_torch(module, ROWS)

    for folder in "ab":
        transformers.BertModel(transformers.BertConfig(**SMALL)).save_pretrained(folder)
    first = train(export("a"), 1)

    with pytest.raises(gradmesh.BadInputError, match="did not start from these weights"):
        train(export("b"), 2)
    assert train(export(shutil.move("a", "moved")), 2, ranks=2)[:1] == first
