"""Each kind of feature gives what the manual says, in training and afterwards."""

import csv
import json

import numpy as np
import pytest

from comparisons import assert_close
from harness import assert_mentions
from inputs import write_csv, write_jsonl
from jobs import ID, NUMBER, layer, make_job
from probe import Probe

UNSEEN, START, END = 1, 2, 3


def words_of(probe, name, path, owner=None):
    words = probe.vocabularies[owner or name]
    return [[words[id_] for id_ in np.atleast_1d(ids)] for ids in probe.column(name, path)]


def test_numbers_are_scaled_by_the_statistics_of_training(run, tmp_path):
    # As float32, these times would all be the same.
    columns = {"time": [1e12 + 1, 1e12 + 2, 1e12 + 6], "size": [10, 30, 20], "same": [5, 5, 5]}
    write_csv(tmp_path / "train.csv", columns)
    later = write_csv(tmp_path / "later.csv", {"time": [1e12 + 10], "size": [0], "same": [7]})
    features = {
        "standard": {"number": {"scale": "standard"}, "columns": list(columns)},
        "size": {"number": {"scale": "min_max"}},
    }

    (row,) = Probe(run, features, train="train.csv", eval=later).read(later)

    want = [7 / np.std([1, 2, 6]), -20 / np.std([10, 30, 20]), 2]
    assert_close(row, {"standard": want, "size": -0.5})


def test_lists_have_statistics_for_each_position_unless_they_vary(run, tmp_path):
    lists = {
        "fixed": [[0, 10], [2, 30]],
        "varying": [[0], [2, 4]],
        "steps": [[[0, 1]], [[2, 5]] * 2],
    }
    path = write_jsonl(tmp_path / "train.jsonl", lists)

    rows = Probe(run, {name: {"number": {"scale": "min_max"}} for name in lists}).read(path)

    assert rows[1] == {"fixed": [1, 1], "varying": [0.5, 1], "steps": [[1, 1], [1, 1]]}


def test_missing_values_follow_the_stated_rule(run, tmp_path):
    cells = {"x": [1, "", "NA", 3, "nan", -999], "w": ["NA", "", "a", "?", "a", "a"]}
    path = write_csv(tmp_path / "train.csv", cells | {"unused": range(6)})
    same = {"x": [1, None, "n/a", 3, float("nan"), -999.0], "w": ["NA", None, "a", "?", "a", "a"]}
    features = {
        "mean": {"number": {"missing": "mean"}, "column": "x"},
        "fixed": {"number": {"missing": -1, "scale": "min_max"}, "column": "x"},
        "w": {"category": {}},
    }
    probe = Probe(run, features, train=path, missing_values=["?", -999])

    rows = probe.read(path)

    assert [row["mean"] for row in rows] == [1, 2, 2, 3, 2, 2]
    assert [row["fixed"] for row in rows] == [0, -1, -1, 1, -1, -1]
    assert [row["w"] for row in rows] == [3, UNSEEN, 2, UNSEEN, 2, 2]
    assert probe.read(write_jsonl(tmp_path / "same.jsonl", same)) == rows
    refused = run.refused(Probe.job(tmp_path, {"x": NUMBER, "w": features["w"]}, train=path))
    assert_mentions(refused, "train.csv:3", '"x"', "no value", "missing")


def test_a_missing_value_is_known_in_any_form_and_within_lists(run, tmp_path):
    filled = {"number": {"missing": 5}}
    features = {"x": filled, "xs": filled | {"separator": " "}, "code": {"category": {}}}
    rows = ["x;xs;code", "-999,90;1 -999,9;01", "2,5;? 2;true", "3;1,0 4;1", "4;1,0;01"]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    np.savez(
        tmp_path / "a.npz",
        x=np.float32([-999.9, 2.5]),
        xs=np.float32([[1, -999.9], [-999.9, 2]]),
        code=["01", "true"],
    )
    probe = Probe(run, features, train="a.csv", missing_values=["?", -999.9, 1])

    assert probe.vocabularies["code"][2:] == ["01", "true"]
    want = [{"x": 5, "xs": [5, 5], "code": 2}, {"x": 2.5, "xs": [5, 2], "code": 3}]
    assert probe.read("a.npz") == want
    # A whole cell that is missing is an empty list.
    want += [{"x": 3, "xs": [5, 4], "code": UNSEEN}, {"x": 4, "xs": [], "code": 2}]
    assert probe.read("a.csv") == want


def test_numbers_are_one_class_only_if_they_cannot_be_different_codes(run, tmp_path):
    cells = ["1.10", "+1", "1.1", "01", "1.0", "1e0", "-0", "0", "1"]
    path = write_csv(tmp_path / "a.csv", {"y": cells})

    probe = Probe(run, {"y": {"label": {}}}, train=path)

    assert probe.vocabularies["y"] == ["-0", "01", "+1", "1e0", "1.1", "1.10"]
    assert probe.column("y", path) == [5, 2, 4, 1, 2, 3, 0, 0, 2]


def test_a_printed_list_may_have_its_separator_within_quotes(run, tmp_path):
    tags = [["Smith, J.", "it's", "both ' and \""], ["a\\b"], []]
    rows = [[str(each)] for each in tags] + [[json.dumps(each)] for each in tags]
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["tags"], *rows])

    probe = Probe(run, {"tags": {"category": {}, "separator": ","}}, train="a.csv")

    assert words_of(probe, "tags", "a.csv") == tags * 2


def test_vocabularies_can_be_limited_given_hashed_and_shared(run, tmp_path):
    path = write_csv(tmp_path / "a.csv", {"x": ["abc", "a", "b", "b"], "y": ["c", "a", "a", "a"]})
    (tmp_path / "words.txt").write_text("\ufeffz\r\n\r\nb\r\nabc")
    features = {
        "limited": {"category": {"max_size": 2}, "column": "x"},
        "given": {"category": {"vocabulary": "words.txt"}, "column": "x"},
        "hashed": {"category": {"buckets": 251}, "column": "x"},
        "x": {"category": {}},
        "y": {"category": {"vocabulary_of": "x"}},
    }
    probe = Probe(run, features, train=path)
    (tmp_path / "words.txt").unlink()

    rows = probe.read(path)

    got = {name: [row[name] for row in rows] for name in features}
    # The published XXH64 of "abc" and of "a".
    assert got.pop("hashed")[:2] == [2 + 0x44BC2CF5AD770999 % 251, 2 + 0xD24EC4F1A98C6E5B % 251]
    assert got == {
        "limited": [UNSEEN, 3, 2, 2],
        "given": [4, UNSEEN, 3, 3],
        "x": [4, 2, 3, 3],
        "y": [5, 2, 2, 2],
    }


def test_lists_of_categories_come_from_lists_or_from_text(run, tmp_path):
    lists = write_jsonl(tmp_path / "a.jsonl", {"tags": [None, "b", ["a", "b", "c"], [], ["b", 7]]})
    cells = ["b", "a | b|c", '""', "\"['b'| '7']\""]
    texts = write_csv(tmp_path / "a.csv", {"tags": cells, "n": ["1 2  3"] * 4})
    features = {"tags": {"category": {}}, "cut": {"category": {"length": 2}, "column": "tags"}}
    split = {"tags": {"category": {}, "separator": "|"}, "n": ID | {"separator": " "}}

    rows = Probe(run, features, train=lists).read(lists)
    from_text = Probe(run, split, train=texts).read(texts)

    assert [row["tags"] for row in rows] == [[UNSEEN], [2], [4, 2, 5], [], [2, 3]]
    assert [row["cut"] for row in rows] == [[UNSEEN, 0], [2, 0], [4, 2], [0, 0], [2, 3]]
    assert [row["tags"] for row in from_text] == [row["tags"] for row in rows[1:]]
    assert from_text[0]["n"] == [1, 2, 3]


SENTENCES = {
    "My CARD hasn\u2019t come, after 2.5 weeks! \u20ac5 \U0001f44d": [
        *("my", "card", "hasn't", "come", "after", "2.5", "weeks", "\u20ac", "5", "\U0001f44d")
    ],
    "Где моя Жизнь?": ["где", "моя", "жизнь"],
    "我的信用卡在哪里。": ["我的", "信用卡", "在", "哪里"],
    "ฉันชอบกินข้าว": ["ฉัน", "ชอบ", "กิน", "ข้าว"],
    "मेरा कार्ड कहाँ है?": ["मेरा", "कार्ड", "कहाँ", "है"],
    "CAFE\u0301": ["caf\u00e9"],
}


def test_text_is_split_in_any_script(run, tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", {"text": list(SENTENCES)})
    family = "\U0001f468\u200d\U0001f469\u200d\U0001f467"
    other = write_jsonl(tmp_path / "other.jsonl", {"text": [f"A\u00a0b, {family}\tकि"]})
    features = {
        "text": {"text": {}},
        "pieces": {"text": {"split": "whitespace"}, "column": "text"},
        "letters": {"text": {"split": "characters", "lowercase": True}, "column": "text"},
    }

    probe = Probe(run, features, train=[path, other])

    assert words_of(probe, "text", path) == list(SENTENCES.values())
    assert words_of(probe, "pieces", other) == [["A", "b,", family, "कि"]]
    assert words_of(probe, "letters", other) == [[*"a\u00a0b, ", family, "\t", "कि"]]


def test_text_gets_a_start_an_end_a_shifted_copy_and_a_mask(run, tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", {"text": ["a a a b b c", "", "b <end>"]})
    options = {"split": "whitespace", "vocabulary_of": "text"}
    features = {
        "text": {"text": {"split": "whitespace", "end": True, "length": 4}},
        "before": {"shifted": {"of": "text"}},
        "real": {"mask": {"of": "text"}},
        "cut": {
            "text": options | {"start": True, "max_length": 6, "reverse": True},
            "column": "text",
        },
    }

    probe = Probe(run, features)

    a, b, word = 4, 5, 6
    assert probe.vocabularies == {"text": ["", "", "<start>", "<end>", "a", "b", "<end>"]}
    assert [[row[name] for name in features] for row in probe.read(path)] == [
        [[a, a, a, END], [START, a, a, a], [1, 1, 1, 1], [START, b, b, a, a, a]],
        [[END, 0, 0, 0], [START, 0, 0, 0], [1, 0, 0, 0], [START]],
        [[b, word, END, 0], [START, b, word, 0], [1, 1, 1, 0], [START, word, b]],
    ]


def test_a_mask_follows_lengths_unless_it_is_to_follow_values(run, tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", {"ids": [[5, 0, 7], [3]]})
    features = {
        "ids": {"id": {"length": 3}},
        "lengths": {"mask": {"of": "ids"}},
        "values": {"mask": {"of": "ids", "by_value": True}},
    }

    rows = Probe(run, features).read(path)

    assert [(row["lengths"], row["values"]) for row in rows] == [
        ([1, 1, 1], [1, 0, 1]),
        ([1, 0, 0], [1, 0, 0]),
    ]


def test_a_mask_of_ids_that_may_come_padded_must_say_so(run, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", {"ids": [[5, 6, 7], [3, 0, 0]]})

    def job(**options):
        features = {"ids": {"id": {}}, "real": {"mask": {"of": "ids", **options}}}
        layers = [layer("dense", "count", "real", units=1, kernel_initializer="ones")]
        return make_job(features, layers, [{"output": "count"}])

    assert_mentions(run.refused(job()), "data.features.real", "end in 0", "by_value")
    assert [run(job(by_value=each)).losses for each in (True, False)] == [[2], [3]]


def test_bad_rows_are_left_out_counted_and_shown_up_to_the_allowance(run, tmp_path):
    good = [f"{i},w{i % 3}\n" for i in range(40)]
    bad = ["x,only-here\n", "1\n", "1,2,3\n"]
    (tmp_path / "good.csv").write_text("".join(["x,w\n", *good]))
    (tmp_path / "bad.csv").write_text("".join(["x,w\n", bad[0], *good[:9], *bad[1:], *good[9:]]))
    features = {"x": {"number": {"scale": "standard"}}, "w": {"category": {}}}

    clean = Probe(run, features, train="good.csv", eval_fraction=0.3)
    mended = Probe(run, features, train="bad.csv", eval_fraction=0.3, max_bad_rows=3)
    message = run.refused(Probe.job(tmp_path, features, train="bad.csv", max_bad_rows=2))

    assert mended.result.records[-1] == clean.result.records[-1]
    assert mended.vocabularies == clean.vocabularies
    assert_mentions(mended.result.stderr, "3 bad rows", 'bad.csv:2: column "x"', "bad.csv:13")
    assert_mentions(message, "bad.csv:13", "3 fields", "max_bad_rows")
    rows = clean.read("good.csv")
    assert_mentions(mended.refusal("bad.csv"), "bad.csv:2")
    skipped = mended.read("bad.csv", options=["--set", "data.max_bad_rows=3", "--ranks", 2])
    assert skipped == [None, *rows[:9], None, None, *rows[9:]]


def test_rows_with_one_key_are_held_out_together(run, tmp_path):
    users = np.random.default_rng(0).integers(100, size=1000)
    write_csv(tmp_path / "a.csv", {"user": users})
    write_jsonl(tmp_path / "b.jsonl", {"user": users[::-1]})
    features = {"user": {"category": {}}}

    first, second = (
        Probe(run, features, train=name, eval_fraction=0.3, eval_key="user")
        for name in ("a.csv", "b.jsonl")
    )

    trained = first.vocabularies["user"][2:]
    assert len(trained) == pytest.approx(70, abs=15)
    assert first.result.evaluation["loss"] == UNSEEN
    assert second.vocabularies == first.vocabularies
    assert_mentions(first.result.stderr, "not in the vocabulary", '"user"')


def test_no_class_is_held_out_whole(run, tmp_path):
    path = write_csv(tmp_path / "a.csv", {"y": [*range(100), *[0] * 100]})

    probe = Probe(run, {"y": {"label": {}}}, train=path, eval_fraction=0.5)

    assert probe.vocabularies["y"] == list(map(str, range(100)))
    assert probe.result.evaluation["loss"] == 0


def test_threads_change_nothing(run, tmp_path):
    random = np.random.default_rng(0)
    cells = {"x": random.normal(size=200_000), "w": random.zipf(1.3, size=200_000)}
    path = write_csv(tmp_path / "a.csv", cells)
    features = {"x": {"number": {"scale": "standard"}}, "w": {"category": {"max_size": 200}}}
    job = run.sandbox.job_file(Probe.job(tmp_path, features, train=path, eval_fraction=0.1))

    def prepared(threads):
        cache = tmp_path / f"cache-{threads}"
        run.cli(
            "check", job, "--set", f"resources.threads={threads}", env={"GRADMESH_CACHE": cache}
        )
        return {f.name: f.read_bytes() for f in cache.glob("*/*") if f.suffix not in ("", ".pb")}

    alone = prepared(1)
    assert len(json.loads(alone["vocabularies.json"])["w"]) == 202
    assert prepared(7) == alone


@pytest.mark.parametrize(
    ("feature", "parts"),
    [
        ({"number": {"missing": "median"}}, ['"median"', "mean or a number"]),
        ({"category": {"buckets": 9, "min_count": 2}}, ["keep one"]),
        ({"category": {"vocabulary_of": "y"}}, ['"y"', "a category or a text"]),
        ({"shifted": {"of": "y"}}, ['"y"', "text feature"]),
        ({"mask": {"of": "z"}}, ['no feature named "z"']),
        ({"mask": {"of": "y"}}, ['"y" holds no lists']),
        ({"text": {"end": True, "length": 1}}, ["no room"]),
        ({"category": {"vocabulary": "twice.txt"}}, ["twice.txt:3", "line 1"]),
    ],
)
def test_a_feature_that_cannot_be_is_refused(run, tmp_path, feature, parts):
    write_jsonl(tmp_path / "train.jsonl", {"x": [1], "y": [1]})
    (tmp_path / "twice.txt").write_text("a\nb\na\n")

    message = run.refused(Probe.job(tmp_path, {"x": feature, "y": NUMBER}))

    assert_mentions(message, "data.features.x", *parts)
