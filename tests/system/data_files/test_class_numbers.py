"""Labels get the numbers that the model has for them, and the saved model knows their names."""

import json

import numpy as np
import pytest
import torch
import transformers
import yaml
from torch import nn

import gradmesh
from comparisons import assert_close
from harness import assert_mentions
from inputs import write_csv, write_jsonl, write_safetensors
from jobs import NUMBER, layer, loss, make_job

LABEL = {"label": {}}
SPARSE = "sparse_categorical_crossentropy"
STILL = {"sgd": {"learning_rate": 0}}
BIAS = [0.0, 1.0, 3.0, 0.5]


def crossentropy(logits, classes):
    logits = torch.tensor(logits).expand(len(classes), -1)
    return nn.functional.cross_entropy(logits, torch.tensor(classes)).item()


def read_json(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("ranks", [1, 2])
def test_whole_numbers_that_fit_the_head_are_class_numbers(run, tmp_path, ranks):
    write_csv(tmp_path / "train.csv", {"x": [0] * 4, "y": [1, "2.0", 3, 3], "yes": [1] * 4})
    write_csv(tmp_path / "eval.csv", {"x": [0], "y": [2], "yes": [0]})
    biases = {"four/bias": BIAS, "three/bias": BIAS[:3], "one/bias": [2]}
    job = make_job(
        {"x": NUMBER, "y": LABEL, "z": LABEL | {"column": "y"}, "yes": LABEL},
        [
            layer("dense", "four", "x", units=4),
            layer("activation", "soft", "four", activation="softmax"),
            layer("dense", "three", "x", units=3, activation="softmax"),
            layer("dense", "one", "x", units=1, activation="sigmoid"),
        ],
        [
            loss(SPARSE, "soft"),
            loss(SPARSE, "three", "z"),
            loss("binary_crossentropy", "one", "yes"),
        ],
        data={"train": "train.csv", "eval": "eval.csv"},
        model={"weights": write_safetensors(tmp_path / "w.safetensors", biases), "strict": False},
        optimizer=STILL,
    )

    result = run(job, "--ranks", ranks)

    trained = crossentropy(BIAS, [1, 2, 3, 3]) + crossentropy(BIAS[:3], [0, 1, 2, 2])
    assert_close(result.losses, [trained + crossentropy([0.0, 2.0], [1])])
    held_out = crossentropy(BIAS, [2]) + crossentropy(BIAS[:3], [1]) + crossentropy([0.0, 2.0], [0])
    assert_close(result.evaluation["loss"], held_out)
    (row,) = run.predict(result, "--input=x=0")
    assert list(row["soft"]["probabilities"]) == ["2.0", "1", "3", "0"]
    assert (row["three"]["class"], row["one"]["class"]) == ("3", "1")


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor(BIAS))

    def forward(self, x):
        return {"logits": x + self.bias}


NAMES = ["spam", "ham", "news", "ads"]
PLACEHOLDERS = [f"LABEL_{number}" for number in range(4)]


@pytest.mark.parametrize(
    ("before", "labels", "classes", "after"),
    [
        (NAMES, ["ads", "ham"], [3, 1], NAMES),
        (NAMES, ["HAM", "bills"], [1, 0], ["bills", "HAM", "news", "ads"]),
        (NAMES, ["b", "a"], [1, 0], ["a", "b", "LABEL_2", "LABEL_3"]),
        (NAMES, [3, 1], [3, 1], NAMES),
        (["1", "2", "3", "4"], [3, 1], [2, 0], ["1", "2", "3", "4"]),
        (PLACEHOLDERS, [4, 1, 2, 3], [3, 0, 1, 2], ["1", "2", "3", "4"]),
    ],
    ids=["some", "some new", "others", "numbers", "numerals", "too large"],
)
def test_an_attached_config_numbers_the_classes_and_gets_their_names(
    run, tmp_path, before, labels, classes, after
):
    model = gradmesh.export_torch(Scores(), {"x": torch.zeros(2, 1)}).save(tmp_path / "exported")
    config = {"model_type": "bert", "id2label": dict(enumerate(before))}
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_jsonl(tmp_path / "train.jsonl", {"x": [0] * len(labels), "y": labels})
    losses = [loss(SPARSE, "logits", from_logits=True)]
    job = make_job({"x": NUMBER, "y": LABEL}, [], losses, optimizer=STILL)

    result = run(job | {"model": model | {"attachments": ["config.json"]}})
    run.cli("export", result.directory, "--out", "again")

    assert_close(result.losses, [crossentropy(BIAS, classes)])
    for folder in (result.directory, tmp_path / "again"):
        assert read_json(folder, "config.json") == {
            "model_type": "bert",
            "id2label": {str(number): name for number, name in enumerate(after)},
            "label2id": {name: number for number, name in enumerate(after)},
        }


@pytest.mark.parametrize(("ranks", "own_loss"), [(1, False), (2, True)])
def test_a_classifier_of_transformers_keeps_its_numbering(run, tmp_path, ranks, own_loss):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        **sizes,
        vocab_size=12,
        num_hidden_layers=1,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.5,
        id2label=dict(enumerate(NAMES)),
    )
    module = transformers.BertForSequenceClassification(config)
    batch = {"input_ids": torch.tensor([[3, 5], [4, 4]]), "labels": torch.tensor([2, 0])}
    example = batch if own_loss else {"input_ids": batch["input_ids"]}
    exported = gradmesh.export_torch(module, example)
    write_jsonl(
        tmp_path / "train.jsonl",
        {"input_ids": batch["input_ids"].tolist(), "labels": ["news", "spam"]},
    )
    losses = [
        {"output": "loss"} if own_loss else loss(SPARSE, "logits", "labels", from_logits=True)
    ]
    job = make_job({"input_ids": {"id": {}}, "labels": LABEL}, [], losses)

    result = run(job | {"model": exported.save(tmp_path / "exported")}, "--ranks", ranks)

    assert list(exported.program.class_names) == NAMES
    assert_close(result.losses, [module(**batch).loss.item()])
    saved = transformers.AutoConfig.from_pretrained(result.directory)
    assert (saved.id2label, saved.label2id["news"]) == (dict(enumerate(NAMES)), 2)


class Tagger(Scores):
    def forward(self, x, tags):
        logits = x.unsqueeze(-1) + self.bias
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), tags.flatten())}


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_label_that_a_module_ignores_is_no_class(run, tmp_path, ranks):
    example = {"x": torch.zeros(2, 3), "tags": torch.zeros(2, 3, dtype=torch.int64)}
    exported = gradmesh.export_torch(Tagger(), example)
    tags = next(value for value in exported.program.graph.values if value.feature == "tags")
    tags.ignored_label = -100
    write_jsonl(tmp_path / "train.jsonl", {"x": [[0] * 3, [0]], "tags": [[3, -100, 1], [2]]})
    job = make_job({"x": NUMBER, "tags": LABEL}, [], [{"output": "loss"}], optimizer=STILL)

    result = run(job | {"model": exported.save(tmp_path / "exported")}, "--ranks", ranks)

    assert_close(result.losses, [crossentropy(BIAS, [3, 1, 2])])
    assert read_json(result.directory, "vocabularies.json")["tags"] == ["0", "1", "2", "3"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_ignore_class_is_no_class_of_a_label(run, tmp_path, ranks):
    write_csv(tmp_path / "train.csv", {"x": [0] * 4, "y": ["b", 255, "a", "255.0"]})
    weights = write_safetensors(tmp_path / "w.safetensors", {"p/bias": BIAS[:2]})
    job = make_job(
        {"x": NUMBER, "y": LABEL},
        [layer("dense", name, "x", units=2, activation="softmax") for name in "pq"],
        [loss(SPARSE, "p", ignore_class=255)],
        data={"train": "train.csv"},
        model={"weights": weights, "strict": False},
        optimizer=STILL,
    )

    result = run(job, "--ranks", ranks)

    assert read_json(result.directory, "vocabularies.json")["y"] == ["a", "b"]
    assert_close(result.losses, [crossentropy(BIAS[:2], [1, 0])])
    assert_close(run.evaluate(result, "--data", "train.csv")["loss"], result.losses[0])
    job["losses"].append(loss(SPARSE, "q"))
    assert_mentions(run.refused(job), "losses[1]", "another ignore_class")


def test_new_takes_the_model_from_the_training_files(run, tmp_path):
    x = np.arange(12) / 2
    write_csv(tmp_path / "train.csv", {"x": x, "y": ["a", "7", "7.0"] * 4})
    write_csv(tmp_path / "eval.csv", {"x": ["", 1, 2], "y": ["a", "", "c"]})

    held_out = ("--set", "data.eval=eval.csv")
    alone, beside, globbed = (
        yaml.safe_load(run.cli("new", *arguments, "--label=y", "--out=-").stdout)
        for arguments in (["train.csv"], ["train.csv", *held_out], ["*.csv", *held_out])
    )

    assert beside["model"] == alone["model"] == globbed["model"]
    assert beside["model"]["layers"][-1]["dense"]["units"] == 1
    assert beside["data"]["max_bad_rows"] == 1
    assert beside["data"]["features"]["numbers"]["number"]["missing"] == "mean"
