"""Compares the metrics of a job's ordinary losses with scikit-learn's."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from comparisons import assert_close
from harness import assert_mentions
from inputs import write_jsonl
from jobs import BY_COLUMNS, ID, NUMBER, constant, layer, loss, make_job, split

# On four ranks, the last batch of an evaluation leaves some ranks without rows.
ROWS, BATCH, CLASSES = 42, 10, 6
AVERAGES = ["macro", "weighted", "micro"]


def f1s(*averages):
    """Returns each average of F1 without and with sample weights."""
    return [
        {"f1": {"average": average}, "name": f"{average}_{weighted}", "weighted": weighted}
        for average in averages
        for weighted in (False, True)
    ]


@pytest.fixture
def columns(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(ROWS, 4))
    noisy = x + random.normal(size=x.shape)
    columns = {
        "x": x,
        "w": random.choice([0, 0.5, 1, 3], ROWS),
        # No label is of the last two classes, or has the last tag.
        "kind": np.where(random.random(ROWS) < 0.2, -100, noisy.argmax(1)),
        "bit": (noisy[:, 0] > 0.5).astype(int),
        "tags": (noisy > [0, 1, -1, 9]).astype(int),
        "price": 1000 + 50 * noisy[:, :2],
    }
    write_jsonl(tmp_path / "train.jsonl", columns)
    return columns


def job_of(heads, losses, **sections):
    features = dict.fromkeys(["x", "w", "bit", "tags"], NUMBER)
    features |= {"kind": ID, "price": {"number": {"scale": "standard"}}}
    return make_job(features, heads, losses, data={"eval": "train.jsonl"}, **sections)


@pytest.mark.parametrize("mesh", ["data=1", "data=2,model=2"])
def test_metrics_match_scikit_learn(run, columns, mesh):
    units = {"kind": CLASSES, "pair": 2, "bit": 1, "tags": 4, "price": 2}
    heads = [layer("dense", f"{name}_out", "x", units=count) for name, count in units.items()]
    # From equal weights, the two classes without labels sink together, and are never predicted.
    heads[0]["dense"]["kernel_initializer"] = constant(0)
    weighted_auc = {"auc": {}, "weighted": True}
    f2 = {"f1": {"beta": 2, "threshold": 0.3, "average": "macro"}, "name": "f2"}
    sparse, binary = "sparse_categorical_crossentropy", "binary_crossentropy"
    chosen = {
        "kind": (sparse, "kind", ["f1", "crossentropy", *f1s(*AVERAGES)]),
        "pair": (sparse, "bit", ["f1", "precision", "recall", "auc", *f1s("binary", "macro")]),
        "bit": (binary, "bit", ["f1", weighted_auc, *f1s("binary", *AVERAGES)]),
        "tags": (binary, "tags", ["f1", f2, *f1s(*AVERAGES)]),
        "price": ("mse", "price", ["mse", "mape", "msle", {"r2": {}, "weighted": True}]),
    }
    losses = [
        loss(kind, f"{name}_out", label, metrics=listed, sample_weight="w")
        for name, (kind, label, listed) in chosen.items()
    ]
    losses[0]["ignore_class"] = -100
    layout = split({"kind_out/kernel": BY_COLUMNS}) if "model" in mesh else {}

    result = run(job_of(heads, losses, train={"batch_size": BATCH}, layout=layout), "--mesh", mesh)

    out = {
        name: columns["x"] @ result.weights[f"{name}_out/kernel"]
        + result.weights[f"{name}_out/bias"]
        for name in units
    }
    w, bit, tags, price = (columns[name] for name in ("w", "bit", "tags", "price"))
    kept = columns["kind"] >= 0
    kinds = columns["kind"][kept]
    assert len({*kinds, *out["kind"].argmax(1)[kept]}) < CLASSES
    pairs = {
        "kind": (kinds, out["kind"].argmax(1)[kept], w[kept], ["macro", *AVERAGES]),
        "pair": (bit, out["pair"].argmax(1), w, ["binary", "binary", "macro"]),
        "bit": (bit, out["bit"][:, 0] > 0, w, ["binary", "binary", *AVERAGES]),
        "tags": (tags, out["tags"] > 0, w, ["macro", *AVERAGES]),
    }
    want = {}
    for name, (truth, guess, weights, (default, *averages)) in pairs.items():
        want[f"{name}_out_f1"] = metrics.f1_score(truth, guess, average=default, zero_division=0)
        for average in averages:
            for weighted in (False, True):
                want[f"{name}_out_{average}_{weighted}"] = metrics.f1_score(
                    truth,
                    guess,
                    average=average,
                    sample_weight=weights if weighted else None,
                    zero_division=0,
                )
    prices = out["price"] * price.std(0) + price.mean(0)
    want |= {
        "kind_out_crossentropy": metrics.log_loss(
            kinds, softmax(out["kind"], 1)[kept], labels=range(CLASSES)
        ),
        "pair_out_precision": metrics.precision_score(bit, out["pair"].argmax(1)),
        "pair_out_recall": metrics.recall_score(bit, out["pair"].argmax(1)),
        "pair_out_auc": metrics.roc_auc_score(bit, softmax(out["pair"], 1)[:, 1]),
        "bit_out_auc": metrics.roc_auc_score(bit, out["bit"], sample_weight=w),
        "tags_out_f2": metrics.fbeta_score(
            tags, expit(out["tags"]) > 0.3, beta=2, average="macro", zero_division=0
        ),
        "price_out_mse": metrics.mean_squared_error(price, prices),
        "price_out_mape": 100 * metrics.mean_absolute_percentage_error(price, prices),
        "price_out_msle": metrics.mean_squared_log_error(price, prices),
        "price_out_r2": metrics.r2_score(price, prices, sample_weight=w),
    }
    assert_close({name: x for name, x in result.evaluation.items() if name != "loss"}, want)


def test_the_auc_of_a_softmax_ranks_its_probabilities(run, columns):
    entry = loss("categorical_crossentropy", "out", "tags", metrics=["auc"], from_logits=True)

    result = run(job_of([layer("dense", "out", "x", units=4)], [entry]))

    logits = columns["x"] @ result.weights["out/kernel"] + result.weights["out/bias"]
    want = metrics.roc_auc_score(columns["tags"], softmax(logits, 1), average="micro")
    assert_close(result.evaluation["auc"], want)


@pytest.mark.usefixtures("columns")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"metrics": [{"f1": {"average": "binary"}}]}, ["two classes", '"macro"']),
        ({"metrics": ["precision"]}, ["precision does not fit", "two classes"]),
        ({"metrics": ["f1"], "loss": "mse", "label": "tags"}, ["needs a cross-entropy"]),
        ({"metrics": ["f1"], "prediction": "out"}, ["prediction", "itself the loss"]),
    ],
)
def test_a_metric_that_does_not_fit_is_refused(run, options, words):
    entry = loss("sparse_categorical_crossentropy", "out", "bit") | options

    assert_mentions(run.refused(job_of([layer("dense", "out", "x", units=4)], [entry])), *words)
