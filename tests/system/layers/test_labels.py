"""Tests class weights, ignored and masked labels, the detection of logits, and the exact AUC."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gradmesh
from comparisons import assert_close
from harness import assert_mentions
from inputs import write_csv, write_jsonl
from jobs import ID, NUMBER, layer, loss, make_job
from rare_positives import rare_positives_job

SPARSE = "sparse_categorical_crossentropy"
LABEL = {"label": {}}
RANKS = pytest.mark.parametrize("ranks", ["--ranks=1", "--ranks=2"])
STILL = {"optimizer": {"sgd": {"learning_rate": 1e-12}}}
IDENTITY = {"kernel_initializer": "identity"}


def log_softmax(scores):
    return torch.tensor(scores, dtype=torch.float64).log_softmax(-1).numpy()


def weighted_job(folder, labels, weights, units=3, feature=LABEL):
    write_csv(folder / "rows.csv", {"x": [0] * len(labels), "y": labels})
    kind = SPARSE if units > 1 else "binary_crossentropy"
    return make_job(
        {"x": NUMBER, "y": feature},
        [layer("dense", "out", "x", units=units)],
        [loss(kind, "out", class_weight=weights)],
        data={"train": "rows.csv"},
    )


@RANKS
@pytest.mark.parametrize(
    ("labels", "weights", "units", "total"),
    [
        ([1, 1, 1, 2, 3, 3], {2: 10}, 3, 15),
        ([1, 1, 1, 2, 3, 3], {1: 2, 3: 10}, 4, 27),
        ([0.5, 0.5, 0.5, 2, 10, 10], {"0.50": 3, 10: 2}, 3, 14),
        ([-1, -1, -1, -1, 1, 1], {-1: 3}, 1, 14),
        (["c", "c", "c", "a", "b", "b"], {"c": 2, 0: 10}, 3, 18),
    ],
)
def test_class_weights_go_by_label(run, tmp_path, ranks, labels, weights, units, total):
    result = run(weighted_job(tmp_path, labels, weights, units), ranks)

    assert_close(result.losses, [np.log(max(units, 2)) * total / len(labels)])


def test_a_class_weight_for_no_label_is_refused(run, tmp_path):
    message = run.refused(weighted_job(tmp_path, [10, 20, 30], {1: 5}))

    assert_mentions(message, "class_weight", '"1"', "no training row")


@RANKS
def test_class_weights_go_by_the_words_of_a_category(run, tmp_path, ranks):
    def job(weights):
        return weighted_job(tmp_path, ["c", "c", "c", 3, "b", "b"], weights, 5, {"category": {}})

    assert_close(run(job({"b": 2, 3: 11}), ranks).losses, [np.log(5) * (3 + 11 + 2 * 2) / 6])
    assert_mentions(run.refused(job({1: 5})), '"1"', "not in the vocabulary")


def tagging_job(folder, y, feature=ID, kind=SPARSE, **options):
    """The scores at each position are the row of the identity matrix that `x` names."""
    x = [[0, 1, 2], [2, 1]]
    write_jsonl(folder / "train.jsonl", {"x": x, "y": y, "keep": [[0, 1, 1], [1, 0]]})
    return make_job(
        {"x": ID, "y": feature, "keep": ID},
        [layer("embedding", "out", "x", output_dim=3, embeddings_initializer="identity")],
        [loss(kind, "out", metrics=["accuracy"], **options)],
        data={"eval": "train.jsonl"},
        **STILL,
    )


@RANKS
@pytest.mark.parametrize(
    ("ignored", "feature", "options"),
    [
        (-100, ID, {"mask": "keep"}),
        (-100, ID, {"ignore_class": -100}),
        (255, ID, {"ignore_class": 255}),
        (-100, LABEL, {"ignore_class": -100}),
    ],
)
def test_an_ignored_label_is_not_checked_and_counts_nowhere(
    run, tmp_path, ranks, ignored, feature, options
):
    job = tagging_job(tmp_path, [[ignored, 1, 0], [2, ignored]], feature, **options)
    hit, miss, _ = -log_softmax([1, 0, 0])
    right = {"loss": (2 * hit + miss) / 3, "accuracy": 2 / 3}

    result = run(job, ranks)

    assert_close(result.losses, [right["loss"]])
    assert_close(result.evaluation, right)
    assert_close(run.evaluate(result, "--data", tmp_path / "train.jsonl"), right)


def classes_of(result):
    return json.loads((result.directory / "vocabularies.json").read_text())["y"]


@RANKS
@pytest.mark.parametrize("by_padding", [False, True])
def test_a_masked_label_in_a_list_is_no_class(run, tmp_path, ranks, by_padding):
    job = tagging_job(tmp_path, [["?", "b", "a"], ["c", None]], LABEL, mask="keep")
    if by_padding:
        job["data"]["features"] |= {
            "ids": ID | {"column": "keep"},
            "keep": {"mask": {"of": "ids", "by_value": True}},
        }
    hit, miss, _ = -log_softmax([1, 0, 0])
    right = {"loss": (2 * hit + miss) / 3, "accuracy": 2 / 3}

    result = run(job, ranks)

    assert classes_of(result) == ["a", "b", "c"]
    assert_close(result.evaluation, right)
    assert_close(run.evaluate(result, "--data", tmp_path / "train.jsonl"), right)


@RANKS
def test_a_single_masked_label_is_no_class(run, tmp_path, ranks):
    rows = {"x": [[1, 0]] * 4, "keep": [1, 0, 1, 1]}
    write_jsonl(tmp_path / "train.jsonl", rows | {"y": ["cat", "?", "dog", "dog"]})
    write_jsonl(tmp_path / "eval.jsonl", rows | {"y": ["cat", "new", "cat", "dog"]})
    write_jsonl(tmp_path / "bad.jsonl", rows | {"y": ["cat", None, None, "dog"]})
    job = make_job(
        {"x": NUMBER, "y": LABEL, "keep": NUMBER},
        [layer("dense", "out", "x", units=2, **IDENTITY)],
        [loss(SPARSE, "out", mask="keep")],
        data={"eval": "eval.jsonl"},
        **STILL,
    )
    cat, dog = -log_softmax([1, 0])

    result = run(job, ranks)

    assert classes_of(result) == ["cat", "dog"]
    assert_close(result.losses, [(cat + 2 * dog) / 3])
    assert_close(result.evaluation["loss"], (2 * cat + dog) / 3)
    job["data"]["eval"] = "bad.jsonl"
    assert_mentions(run.refused(job), "bad.jsonl:3", "a label")
    job["data"] |= {"eval": "train.jsonl", "sort_classes": True}
    job["model"]["layers"] = [layer("dense", "out", "x", units=3)]
    assert classes_of(run(job, ranks)) == ["?", "cat", "dog"]


def test_a_bad_label_that_counts_is_still_refused(run, tmp_path):
    for options in ({"mask": "keep"}, {"ignore_class": -100}):
        job = tagging_job(tmp_path, [[-100, 1, 0], [7, -100]], **options)
        assert_mentions(run(job, expect=2).stderr, "found 7", "from 0 to 2", "train.jsonl:2")
    job = tagging_job(tmp_path, [[-100, 1, 0], [2, -100]])
    assert_mentions(run.refused(job), "train.jsonl:1", "found -100", "ignore_class")
    hot = [[[-1] * 3, [0, 1, 0], [0, 3, 0]], [[0, 0, 1], [-1] * 3]]
    job = tagging_job(tmp_path, hot, NUMBER, "categorical_crossentropy", mask="keep")
    assert_mentions(run(job, expect=2).stderr, "found 3", "from 0 to 1")


def exported_files(module, example, folder):
    gradmesh.export_torch(module, example).save(folder / "exported")
    return {"program": "exported/model.gmp", "weights": "exported/weights.safetensors"}


def test_a_modules_labels_are_padded_with_the_index_that_it_ignores(run, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=12, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    model, rows = transformers.LlamaForCausalLM(config), [[3, 4], [5, 6, 7, 8]]
    ids = torch.tensor([[3, 4, 0, 0], rows[1]])
    example = {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}
    write_jsonl(tmp_path / "train.jsonl", dict.fromkeys(example, rows))
    files = exported_files(model, example, tmp_path)

    for feature, ranks in [(ID, 1), (ID, 2), ({"id": {"length": 6}}, 2)]:
        job = make_job(dict.fromkeys(example, feature), [], [{"output": "loss"}]) | {"model": files}
        result = run(job, f"--ranks={ranks}")

        assert_close(result.losses, [model(**example).loss.item()])
        assert "slower" not in result.stderr


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 6)

    def forward(self, before, text, category, number):
        scores = self.table(before).flatten(0, 1)
        labels = {"of_text": text, "of_category": category, "of_number": number}
        return {
            name: nn.functional.cross_entropy(scores, y.flatten()) for name, y in labels.items()
        }


@RANKS
def test_labels_of_any_feature_are_padded_with_the_ignored_index(run, tmp_path, ranks):
    torch.manual_seed(0)
    module = Decoder()
    ids = {
        "before": [[2, 4, 5], [2, 0, 0]],
        "text": [[4, 5, 4], [4, -100, -100]],
        "category": [[2, 2, 3], [2, -100, -100]],
        "number": [[1, 0, 5], [3, -100, -100]],
    }
    example = {name: torch.tensor(rows) for name, rows in ids.items()}
    cells = {"text": ["a b a", "a"], "category": [[*"ppq"], ["p"]], "number": [[1, 0, 5], [3]]}
    write_jsonl(tmp_path / "train.jsonl", cells)
    features = {
        "before": {"shifted": {"of": "text"}},
        "text": {"text": {}},
        "category": {"category": {}},
        "number": NUMBER,
    }
    losses = module(**example)
    job = make_job(features, [], [{"output": name} for name in losses])

    result = run(job | {"model": exported_files(module, example, tmp_path)}, ranks)

    assert_close(result.losses, [sum(losses.values()).item()])


@RANKS
def test_scores_are_taken_as_logits(run, tmp_path, ranks):
    x, y = [[3.0, -2.0], [-1.0, 4.0], [2.0, 5.0]], [0, 1, 0]
    rows = write_jsonl(tmp_path / "train.jsonl", {"x": x, "y": y})
    layers = [
        layer("dense", "classes", "x", units=2, **IDENTITY),
        layer("dense", "one", "x", units=1, kernel_initializer="ones"),
    ]
    losses = [loss(SPARSE, "classes"), loss("binary_crossentropy", "one")]
    of_classes, of_one = log_softmax(x), log_softmax([[0, sum(row)] for row in x])

    result = run(make_job({"x": NUMBER, "y": ID}, layers, losses, **STILL), ranks)

    assert_close(result.losses, [-(of_classes + of_one)[range(3), y].mean()])
    first = run.predict(result, "--data", rows)[0]
    assert_close(first["one"], np.exp(of_one[0, 1]))
    assert_close(first["classes"]["probabilities"]["0"], np.exp(of_classes[0, 0]))


class Outputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
        self.register_buffer("noise", torch.tensor([[0.9, 0.1], [0.2, 0.8]]))

    def forward(self, x):
        a, b = self.a(x), self.b(x)
        return {
            "mixed": (a.softmax(-1) + b.softmax(-1)) / 2,
            "noisy": a.softmax(-1) @ self.noise,
            "shifted": (a.tanh() + 1) / 2,
            "shares": nn.functional.normalize(a.square(), p=1),
            "logarithms": a.log_softmax(-1),
            "gated": a * b.sigmoid(),
            "stretched": 20 * a.sigmoid() - 10,
        }


def test_a_modules_outputs_are_told_apart_by_their_operators(run, tmp_path):
    torch.manual_seed(0)
    module, x, y = Outputs(), torch.randn(4, 2), torch.tensor([0, 1, 1, 0])
    write_jsonl(tmp_path / "train.jsonl", {"x": x, "y": y})
    files, outputs = exported_files(module, {"x": x}, tmp_path), module(x)
    logits = {name: outputs[name].log() for name in ("mixed", "noisy", "shifted", "shares")}
    logits |= {name: outputs[name] for name in ("logarithms", "gated")}
    right = sum(nn.functional.cross_entropy(each, y).item() for each in logits.values())

    def job(names):
        losses = [loss(SPARSE, name) for name in names]
        return make_job({"x": NUMBER, "y": ID}, [], losses) | {"model": files}

    assert_close(run(job(logits), "--ranks=2").losses, [right])
    assert_mentions(run(job(["stretched"]), expect=2).stderr, '"stretched"', "from_logits")


@pytest.mark.parametrize(
    ("ranks", "rows", "width", "center"),
    [
        (1, 5000, 1, -7),
        (3, 5000, 1, -7),
        pytest.param(2, 3000, 1600, -7, id="too many scores to keep"),
        pytest.param(2, 5000, 1, 25, id="every probability rounds to 1"),
    ],
)
def test_the_auc_is_exact_for_rare_positives(run, tmp_path, ranks, rows, width, center):
    job, right = rare_positives_job(tmp_path, rows, width, center)

    evaluation = run(job, f"--ranks={ranks}").evaluation

    assert_close(evaluation["auc"], right, 1e-5)
    assert evaluation["auc"] - evaluation["even"] > 0.05


def test_a_soft_label_counts_as_the_nearer_class(run, tmp_path):
    rows = write_jsonl(tmp_path / "train.jsonl", {"x": [-2, -1, 1, 2], "y": [0.1, 0.8, 0.2, 0.9]})
    job = make_job(
        {"x": NUMBER, "y": NUMBER},
        [layer("dense", "out", "x", units=1, kernel_initializer="ones")],
        [loss("binary_crossentropy", "out", metrics=["accuracy", "auc", "precision", "recall"])],
        data={"eval": rows},
        **STILL,
    )

    evaluation = run(job, "--ranks=2").evaluation

    del evaluation["loss"]
    assert_close(evaluation, {"accuracy": 0.5, "auc": 0.75, "precision": 0.5, "recall": 0.5})


@pytest.mark.parametrize(
    ("activation", "kind", "cause"),
    [("softmax", "binary_crossentropy", "single unit"), ("linear", "mse", "number feature")],
)
def test_a_job_that_can_learn_nothing_right_is_refused(run, tmp_path, activation, kind, cause):
    write_jsonl(tmp_path / "train.jsonl", {"x": [1, 2], "y": [5, 10]})
    layers = [layer("dense", "out", "x", units=1, activation=activation)]

    assert cause in run.refused(make_job({"x": NUMBER, "y": LABEL}, layers, [loss(kind, "out")]))
