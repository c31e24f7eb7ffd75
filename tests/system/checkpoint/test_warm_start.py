"""A job that starts from a model loads rows and columns by their words, not by their positions."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import gradmesh
from comparisons import assert_close
from harness import assert_mentions
from inputs import write_csv, write_jsonl
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, layer, loss, make_job, reuse, split

SPARSE = "sparse_categorical_crossentropy"
STILL = {"sgd": {"learning_rate": 0}}
ANEW = {"from_model": False}
CATEGORY = {"category": {}}
FIRST = {"a": list("ppqr"), "b": list("ssst"), "y": list("klmm")}
LATER = {"a": list("rrnp"), "b": list("ttsn"), "y": list("mmjk")}


def words_of(result, feature):
    return json.loads((result.directory / "vocabularies.json").read_text())[feature]


def by_key(former, former_words, fresh, words, axis=0):
    """`fresh`, with the former values at the words that the former model has too."""
    want = np.moveaxis(fresh.copy(), axis, 0)
    for position, word in enumerate(words):
        if word in former_words:
            source = former_words.index(word) if word else position
            want[position] = np.take(former, source, axis)
    return np.moveaxis(want, 0, axis)


@pytest.fixture(autouse=True)
def files(tmp_path):
    write_csv(tmp_path / "first.csv", FIRST)
    write_csv(tmp_path / "later.csv", LATER)


def classifier(features, inputs, train, **sections):
    return make_job(
        features,
        [
            layer("embedding", "one", inputs[0], output_dim=2),
            layer("embedding", "two", inputs[1], output_dim=2),
            layer("add", "sum", "one", "two"),
            layer("dense", "head", units=3, activation="softmax", bias_initializer="random_normal"),
            layer("embedding", "votes", inputs[0], output_dim=3),
        ],
        [loss(SPARSE, "head"), loss(SPARSE, "votes", from_logits=True)],
        data={"train": train},
        **sections,
    )


LAYOUT = split({"one/.*": BY_ROWS, "two/.*": BY_COLUMNS, "head/kernel": BY_COLUMNS})
WAYS = {
    "anew": ({"a": CATEGORY | ANEW, "b": {"category": {"min_count": 2}} | ANEW}, "ab", "ab"),
    "renamed and listed": (
        {"c": CATEGORY | {"column": "a"}, "b": {"category": {"vocabulary": "words.txt"}}},
        "cb",
        "cb",
    ),
    "shared": ({"a": CATEGORY, "b": {"category": {"vocabulary_of": "a"}}}, "ab", "aa"),
}


@pytest.mark.parametrize("way", WAYS)
def test_tables_and_heads_move_by_key_on_any_mesh(run, tmp_path, way):
    (tmp_path / "words.txt").write_text("t\nn\ns\n")
    features, inputs, owners = WAYS[way]
    first = run(classifier({"a": CATEGORY, "b": CATEGORY, "y": {"label": {}}}, "ab", "first.csv"))
    features = features | {"y": {"label": {}} | ANEW}
    job = classifier(features, inputs, "later.csv", optimizer=STILL, seed=5)
    fresh = run(job)
    job["model"]["weights"] = first.directory

    def moved(name, values, feature, former_feature, axis=0):
        former_words = words_of(first, former_feature)
        return by_key(values, former_words, fresh.weights[name], words_of(fresh, feature), axis)

    old = first.weights
    want = {
        "one/embeddings": moved("one/embeddings", old["one/embeddings"], owners[0], "a"),
        "two/embeddings": moved("two/embeddings", old["two/embeddings"], owners[1], "b"),
        "head/kernel": moved("head/kernel", old["head/kernel"], "y", "y", axis=1),
        "head/bias": moved("head/bias", old["head/bias"], "y", "y"),
    }
    # Both axes move, and the class j is new.
    votes = moved("votes/embeddings", old["votes/embeddings"][:, [1, 0, 2]], owners[0], "a")
    votes[:, 0] = fresh.weights["votes/embeddings"][:, 0]
    want["votes/embeddings"] = votes
    assert_close(run(job).weights, want, 0)
    assert_close(run(job | {"layout": LAYOUT}, "--mesh=model=2").weights, want, 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_decoder_finds_its_words_and_a_binary_head_its_classes(run, tmp_path, ranks):
    def job(train, flag, **options):
        return make_job(
            {
                "text": {"text": {"end": True}} | options,
                "before": {"shifted": {"of": "text"}},
                "flag": {"label": flag},
                "n": ID,
            },
            [
                layer("embedding", "words", "before", output_dim=2),
                layer("dense", "next", units=8),
                layer("embedding", "numbers", "n", output_dim=2),
                layer("dense", "p", units=1, activation="sigmoid"),
            ],
            [
                loss(SPARSE, "next", "text", from_logits=True),
                loss("binary_crossentropy", "p", "flag"),
            ],
            data={"train": train},
        )

    write_csv(tmp_path / "a.csv", {"text": ["p p q", "r"], "flag": ["no", "yes"], "n": [0, 1]})
    write_csv(tmp_path / "b.csv", {"text": ["r r n", "r p n"], "flag": ["no", "no"], "n": [0, 3]})
    (tmp_path / "flags.txt").write_text("yes\nno\n")
    first = run(job("a.csv", {}))
    later = job("b.csv", {"vocabulary": "flags.txt"}, **ANEW) | {"optimizer": STILL}
    later["model"]["weights"] = first.directory

    second = run(later, "--ranks", ranks)

    old, new = first.weights, second.weights
    assert words_of(second, "text")[4:] == ["r", "n", "p"]
    now, before = [0, 1, 2, 3, 4, 6], [0, 1, 2, 3, 6, 4]
    assert_close(new["words/embeddings"][now], old["words/embeddings"][before], 0)
    assert_close(new["next/kernel"][:, now], old["next/kernel"][:, before], 0)
    assert_close(new["next/bias"][[*now, 5]], [*old["next/bias"][before], 0], 0)
    assert new["numbers/embeddings"].shape == (4, 2)
    assert_close(new["numbers/embeddings"][:2], old["numbers/embeddings"], 0)
    chances = [
        run.predict(result, "--input=text=p", "--input=n=1")[0]["p"]["probabilities"]
        for result in (first, second)
    ]
    assert_close(*chances)


def test_hashed_words_keep_their_rows_unless_the_buckets_differ(run):
    def job(options, weights=None):
        return make_job(
            {"a": {"category": options}, "b": {"category": {"vocabulary_of": "a"}}},
            [layer("embedding", "one", "a", output_dim=1), reuse("one", "two", "b")],
            [{"output": "one"}, {"output": "two"}],
            data={"train": "first.csv"},
            model={"weights": weights} if weights else {},
            optimizer=STILL,
            seed=1 if weights else 0,
        )

    hashed = run(job({"buckets": 1000}))
    named = run(job({}, hashed.directory))
    hashed_again = run(job({"buckets": 500}, named.directory))

    assert_close([named.losses, hashed_again.losses], [hashed.losses] * 2, 1e-7)
    message = run.refused(job({"buckets": 500}, hashed.directory))
    assert_mentions(message, '"one/embeddings"', "500 buckets", "1000")


@pytest.mark.parametrize("ranks", [1, 2])
def test_plain_ids_get_the_rows_of_the_words_that_spell_them(run, tmp_path, ranks):
    write_csv(tmp_path / "users.csv", {"user": [12, 12, 7], "name": list("ppq")})

    def job(feature, **sections):
        table = layer("embedding", "one", "user", output_dim=1)
        data = {"train": "users.csv"}
        return make_job({"user": feature}, [table], [{"output": "one"}], data=data, **sections)

    def as_ids(former):
        return job(ID, model={"weights": former.directory}, optimizer=STILL, seed=1)

    words = run(job(CATEGORY))
    hashed = run(job({"category": {"buckets": 5}}, optimizer=STILL))
    names = run(job(CATEGORY | {"column": "name"}))

    table = run(as_ids(words), "--ranks", ranks).weights["one/embeddings"]

    assert_close(table[[12, 7]], words.weights["one/embeddings"][[2, 3]], 0)
    assert_close(run(as_ids(hashed), "--ranks", ranks).losses, hashed.losses)
    assert_mentions(run.refused(as_ids(names)), '"one/embeddings"', "plain ids", '"q"')


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, a, y):
        return {"loss": nn.functional.cross_entropy(self.head(self.table(a)), y)}


def test_the_variables_of_an_exported_module_move_by_key(run, tmp_path):
    ids = torch.zeros(2, dtype=torch.int64)
    model = gradmesh.export_torch(Classifier(), {"a": ids, "y": ids.clone()}).save(tmp_path / "m")
    features = {"a": CATEGORY | ANEW, "y": {"label": {}} | ANEW}
    job = make_job(features, [], [{"output": "loss"}], data={"train": "first.csv"})
    first = run(job | {"model": model})
    job["data"]["train"] = "later.csv"
    job |= {"model": model | {"weights": first.directory}, "optimizer": STILL}

    alone = run(job)
    spread = run(job | {"layout": split({"table.weight": BY_ROWS})}, "--mesh=model=2")

    old, new = first.weights, alone.weights
    assert_close(spread.weights, new, 0)
    assert_close(new["table.weight"][[0, 1, 2, 4]], old["table.weight"][[0, 1, 4, 2]], 0)
    assert not np.isin(new["table.weight"][3], old["table.weight"]).any()
    for name in ("head.weight", "head.bias"):
        assert_close(new[name][1:], old[name][[0, 2]], 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_outside_their_folder_fit_only_the_same_vocabularies(run, tmp_path, ranks):
    features = {"a": CATEGORY, "b": CATEGORY, "y": {"label": {}}}
    first = run(classifier(features, "ab", "first.csv"))
    (tmp_path / "latest.safetensors").symlink_to(first.model_path)
    sections = {"model": {"weights": "latest.safetensors"}, "optimizer": STILL}

    same = run(classifier(features, "ab", "first.csv", **sections), "--ranks", ranks)
    message = run.refused(classifier(features, "ab", "later.csv", **sections), "--ranks", ranks)

    assert_close(same.weights, first.weights, 0)
    assert_mentions(message, "latest.safetensors", "other vocabularies", "model's folder")


def dense_job(feature, train, **sections):
    layers, losses = [layer("dense", "out", "x", units=1)], [{"output": "out"}]
    return make_job({"x": feature}, layers, losses, data={"train": train}, **sections)


def test_inputs_that_would_meet_the_weights_of_others_are_refused(run, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", {"p": [1], "q": [2], "x": [{"indices": [1], "values": [1]}]})
    changes = {
        "was column 2": [NUMBER | {"columns": list(order)} for order in ("pq", "qp")],
        "counts indices from 1": [{"sparse": {"first_index": 1}}, {"sparse": {}}],
    }
    for cause, (before, now) in changes.items():
        model = {"weights": run(dense_job(before, "a.jsonl")).directory}

        assert cause in run.refused(dense_job(now, "a.jsonl", model=model))
        run(dense_job(before, "a.jsonl", model=model))
        run(dense_job(now, "a.jsonl", model=model), "--set=data.inputs_by_position=true")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_table_of_positions_grows_for_longer_rows(run, tmp_path, ranks):
    def job(rows, **sections):
        write_jsonl(tmp_path / "train.jsonl", {"x": rows})
        layers = [
            layer("embedding", "words", "x", output_dim=2),
            layer("position_embedding", "places", "words"),
        ]
        return make_job({"x": ID}, layers, [{"output": "places"}], **sections)

    first = run(job([[1, 1], [1, 1, 1]]))
    later = job([[1] * 5, [1]], model={"weights": first.directory}, optimizer=STILL)

    places = run(later, "--ranks", ranks).weights["places/embeddings"]

    assert places.shape == (5, 2)
    assert_close(places[:3], first.weights["places/embeddings"], 0)
