"""Metrics beside a loss that an exported module computes itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn

from comparisons import assert_close
from export_models import IGNORED, MESH, ROWS, VOCABULARY, Case, llama, random_ids, sentences
from harness import assert_mentions

TAGS = 4


def trained(case, result):
    """Returns the batch of all rows, and the module's outputs for it with the job's weights."""
    case.module.load_state_dict({name: torch.tensor(x) for name, x in result.weights.items()})
    batch = case.batch(slice(ROWS))
    with torch.no_grad():
        return batch, case.module.eval()(**batch)


def of_classes(logits, labels, prefix=""):
    """Returns the three metrics of a classifier, over the labels that are not ignored."""
    kept = labels != IGNORED
    logits, labels = logits[kept], labels[kept]
    return {
        f"{prefix}perplexity": F.cross_entropy(logits, labels).exp().item(),
        f"{prefix}accuracy": metrics.accuracy_score(labels, logits.argmax(1)),
        f"{prefix}f1": metrics.f1_score(labels, logits.argmax(1), average="macro"),
    }


def without_loss(evaluation):
    return {name: value for name, value in evaluation.items() if name != "loss"}


THREE = ["perplexity", "accuracy", "f1"]


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    torch.manual_seed(0)
    case = llama()
    del case.module.model.layers[1:]
    case.module.config.num_hidden_layers = 1
    # The labels leave out a prompt of one token beside the first.
    case.columns["labels"] = [
        torch.where(torch.arange(len(ids)) == 2, IGNORED, ids) for ids in case.columns["labels"]
    ]
    return case.export(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("mesh", [(), MESH], ids=["one rank", "mesh"])
def test_a_causal_model_needs_only_the_names_of_its_metrics(run, language_model, mesh):
    case = language_model
    job = case.job(6, is_split=bool(mesh), learning_rate=0.5)
    job["losses"][0]["metrics"] = THREE
    job["eval"] = {"batch_size": 6, "every_steps": 2}
    job["train"]["early_stopping"] = {"monitor": "f1", "patience": 9, "restore_best": True}

    result = run(job, *mesh)

    batch, outputs = trained(case, result)
    want = of_classes(outputs["logits"][:, :-1], batch["labels"][:, 1:])
    assert want["f1"] > 0
    assert_close(max(each["f1"] for each in result.evals), want["f1"])
    if mesh:
        assert_close(without_loss(run.evaluate(result, "--data", case.data, *mesh)), want)
        return
    # Naming the label and the prediction keeps the module's shift.
    named = "--set=losses={output: loss, label: labels, prediction: logits, metrics: [perplexity]}"
    got = run.evaluate(result, "--data", case.data, named)
    assert_close(got, {"loss": np.log(want["perplexity"]), "perplexity": want["perplexity"]})


class Heads(nn.Module):
    """Returns losses in the forms that people write, and their predictions."""

    def __init__(self, scalar):
        super().__init__()
        self.scalar = scalar
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.dropout = nn.Dropout(0.5)
        self.head = nn.Linear(8, TAGS)
        self.class_weights = nn.Buffer(torch.tensor([1.0, 3, 0.5, 2]))

    def forward(self, input_ids, attention_mask, labels, first, second, bits, score):
        words = self.head(self.dropout(self.embedding(input_ids)))
        pooled = words[:, 0]
        outputs = {"words": words, "pooled": pooled}
        by_word = F.cross_entropy(words.transpose(1, 2), input_ids % TAGS, reduction="none")
        if self.scalar:
            weighted = F.cross_entropy(words.flatten(0, 1), labels.flatten(), self.class_weights)
            masked = by_word * attention_mask
            odd = input_ids % 2 == 1
            halves = torch.where(odd, masked, 0).sum() + masked.masked_fill(odd, 0).sum() / 2
            return outputs | {
                "weighted": weighted + 0.01 * pooled.mean(0).square().sum(),
                "ratio": halves / attention_mask.sum(),
                "two": F.cross_entropy(pooled, first)
                + F.nll_loss(pooled.log_softmax(1), second, reduction="none").mean(0),
            }
        return outputs | {
            "smoothed": F.cross_entropy(words.transpose(1, 2), labels, label_smoothing=0.1),
            "each": by_word,
            "each_mask": attention_mask.bool() & (input_ids > 9),
            "multi": F.binary_cross_entropy_with_logits(pooled.flatten(), bits.flatten())
            + F.mse_loss(score, pooled[:, 0]),
            "by_hand": -pooled.log_softmax(1).gather(1, first[:, None]).mean(),
        }


def heads(directory, scalar):
    torch.manual_seed(0)
    columns = sentences()
    columns["labels"] = [random_ids(len(ids)) % TAGS for ids in columns["input_ids"]]
    columns["labels"][0][1] = IGNORED
    columns |= {"first": torch.randint(TAGS, [ROWS]), "second": torch.randint(TAGS, [ROWS])}
    columns |= {"bits": torch.randint(2, [ROWS, TAGS]).float(), "score": torch.randn(ROWS)}
    return Case(Heads(scalar), columns).export(directory)


@pytest.fixture(scope="module")
def means(tmp_path_factory):
    return heads(tmp_path_factory.mktemp("means"), scalar=False)


@pytest.fixture(scope="module")
def scalars(tmp_path_factory):
    return heads(tmp_path_factory.mktemp("scalars"), scalar=True)


@pytest.mark.parametrize("mesh", [(), MESH], ids=["one rank", "mesh"])
def test_metrics_follow_each_form_of_loss(run, means, mesh):
    job = means.job(3, learning_rate=0.1)
    job["eval"]["batch_size"] = 6
    job["losses"] = [
        {"output": "smoothed", "metrics": THREE},
        {"output": "each", "metrics": THREE},
        {"output": "multi", "metrics": ["f1", "auc"]},
        {"output": "multi", "label": "score", "metrics": ["mae"]},
        {"output": "by_hand", "label": "first", "prediction": "pooled", "metrics": THREE},
    ]

    result = run(job, *mesh)

    batch, outputs = trained(means, result)
    words, pooled, bits = outputs["words"], outputs["pooled"], batch["bits"]
    want = of_classes(words, batch["labels"], "smoothed_")
    want |= of_classes(
        words, torch.where(outputs["each_mask"], batch["input_ids"] % TAGS, IGNORED), "each_"
    )
    want |= of_classes(pooled, batch["first"], "by_hand_")
    want |= {
        "multi_f1": metrics.f1_score(bits, pooled > 0, average="macro"),
        "multi_auc": metrics.roc_auc_score(bits, pooled, average="micro"),
        "multi_mae": metrics.mean_absolute_error(batch["score"], pooled[:, 0]),
    }
    assert_close(without_loss(result.evaluation), want)


@pytest.mark.parametrize("mesh", [(), MESH], ids=["one rank", "mesh"])
def test_metrics_look_through_the_arithmetic_of_a_scalar_loss(run, scalars, mesh):
    job = scalars.job(3, learning_rate=0.1)
    job["eval"]["batch_size"] = 6
    job["losses"] = [
        {"output": "weighted", "metrics": THREE},
        {"output": "ratio", "metrics": THREE},
        {"output": "two", "label": "second", "metrics": THREE},
    ]

    result = run(job, *mesh)

    batch, outputs = trained(scalars, result)
    tags = torch.where(batch["attention_mask"] == 1, batch["input_ids"] % TAGS, IGNORED)
    want = of_classes(outputs["words"], batch["labels"], "weighted_")
    want |= of_classes(outputs["words"], tags, "ratio_")
    want |= of_classes(outputs["pooled"], batch["second"], "two_")
    assert_close(without_loss(result.evaluation), want)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"output": "two"}, ["2 loss functions", 'with "first"', 'with "second"', '"prediction"']),
        ({"output": "pooled"}, ["does not come from a cross-entropy", '"prediction"', '"loss"']),
        ({"output": "two", "prediction": "poled"}, ['no output named "poled"', '"pooled"']),
        ({"output": "ratio", "metrics": ["mae"]}, ["mae does not fit the loss cross_entropy"]),
    ],
    ids=["two losses", "no loss", "no such output", "unfit metric"],
)
def test_metrics_that_cannot_be_placed_are_refused(run, scalars, entry, words):
    job = scalars.job(1, learning_rate=0.1) | {"losses": [{"metrics": ["accuracy"]} | entry]}

    assert_mentions(run.refused(job), *words)


class Selected(nn.Module):
    """Returns losses over the positions that a mask selects, and over the steps of each row."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, TAGS)

    def forward(self, input_ids, attention_mask, start):
        words = self.embedding(input_ids)
        kept = attention_mask.bool() & (input_ids % 3 > 0)
        steps = words[..., 0].masked_fill(attention_mask == 0, -1e4)
        # A router's balancing loss is a product of two means over the global batch.
        shares = words[:, 0].softmax(1).mean(0)
        return {
            "words": words,
            "kept": kept,
            "steps": steps,
            "selected": F.cross_entropy(words[kept], (input_ids % TAGS)[kept]),
            "answer": F.cross_entropy(steps, start.clamp(0, 9), ignore_index=9)
            + shares.square().sum(),
        }


def test_metrics_follow_selected_positions_and_classes_that_are_steps(run, tmp_path):
    torch.manual_seed(0)
    columns = sentences()
    columns["start"] = torch.stack([torch.randint(len(ids), []) for ids in columns["input_ids"]])
    case = Case(Selected(), columns).export(tmp_path)
    job = case.job(1, learning_rate=0.1)
    job["eval"]["batch_size"] = 6
    job["losses"] = [
        {"output": "selected", "metrics": THREE},
        {"output": "answer", "metrics": ["perplexity", "accuracy"]},
    ]

    result = run(job, *MESH)

    batch, outputs = trained(case, result)
    tags = torch.where(outputs["kept"], batch["input_ids"] % TAGS, IGNORED)
    want = of_classes(outputs["words"], tags, "selected_")
    want |= of_classes(outputs["steps"], batch["start"], "answer_")
    del want["answer_f1"]
    assert_close(without_loss(result.evaluation), want)
