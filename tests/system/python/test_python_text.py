"""Tests text that the client tokenises, and models that are in memory."""

import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import gradmesh
from comparisons import assert_close
from outputs import Output
from python_client import home, staged, staged_entries, tiny_tokenizer  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")

TEXTS = ["a very good film", "bad", 'fine, "fine"\nfilm', "a very very very very poor film"]
TABLE = {"text": TEXTS, "mood": ["up", "down", "up", "down"]}


def text_job(train, tokens, **features):
    return gradmesh.Job(
        data={"train": train, "features": {"text": tokens, "mood": "label"} | features},
        model={"program": "model.gmp"},
    )


def write_zstd(path, text):
    with pa.output_stream(path, compression="zstd") as file:
        file.write(text.encode())


FRAME = pd.DataFrame(TABLE)
WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path, index=False, encoding="utf-8-sig"),
    "a.tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t", lineterminator="\r\n"),
    "semicolons": lambda path: FRAME.to_csv(path, index=False, sep=";"),
    "a.jsonl.gz": lambda path: path.write_bytes(
        gzip.compress(FRAME.to_json(orient="records", lines=True).encode())
    ),
    "a.csv.zst": lambda path: write_zstd(path, FRAME.to_csv(index=False)),
    "a.parquet": lambda path: pa.parquet.write_table(pa.table(TABLE), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_tokenised_as_the_tokenizer_would(name, tmp_path):
    tokenizer = tiny_tokenizer()
    WRITERS[name](tmp_path / name)

    sections, rows = staged(text_job(name, gradmesh.Tokens(tokenizer, max_length=6)), tmp_path)

    want = tokenizer(TEXTS, truncation=True, max_length=6)
    assert pd.DataFrame(rows).to_dict("list") == {**want, "mood": TABLE["mood"]}
    assert sections["data"]["features"] == {
        "mood": "label",
        "input_ids": {"id": {"pad_value": 3}},
        "attention_mask": {"id": {"pad_value": 0}},
    }


class SumOfIds(torch.nn.Module):
    def forward(self, input_ids):
        return input_ids.sum(1).float()


def test_an_example_of_one_token_does_not_cut_all_text_to_that(tmp_path):
    job = gradmesh.Job(
        data={"train": TABLE, "features": {"text": gradmesh.Tokens(tiny_tokenizer())}},
        model=gradmesh.export_torch(SumOfIds(), torch.ones(2, 1, dtype=torch.long)),
    )

    with pytest.raises(gradmesh.BadInputError, match="example of at least two tokens"):
        staged(job, tmp_path)


def test_a_pair_of_texts_and_a_second_entry(tmp_path):
    names = ["input_ids", "token_type_ids"]
    tokenizer = tiny_tokenizer(model_input_names=names, model_max_length=4)
    table = {"a": ["good"], "b": ["bad film"], "mood": ["up"]}
    pair = gradmesh.Tokens(tokenizer, column="a", pair="b")

    _, rows = staged(text_job(table, pair, b=gradmesh.Tokens(tokenizer, prefix="b_")), tmp_path)

    assert rows == [
        {
            "mood": "up",
            "input_ids": [1, 4, 2, 6],
            "token_type_ids": [0, 0, 1, 1],
            "b_input_ids": [1, 6, 8],
            "b_token_type_ids": [0, 0, 0],
        }
    ]
    with pytest.raises(gradmesh.BadInputError, match=r"data.features.b: .*'input_ids'.*prefix"):
        staged(text_job(table, pair, b=gradmesh.Tokens(tokenizer)), tmp_path)
    other = gradmesh.Tokens(tiny_tokenizer(), prefix="b_")
    with pytest.raises(gradmesh.BadInputError, match="one tokenizer only"):
        staged(text_job(table, pair, b=other), tmp_path)


@pytest.mark.parametrize(
    ("options", "max_length", "message"),
    [
        ({"pad_token": None}, None, "no pad token"),
        ({"padding_side": "left"}, None, "pads on the left"),
        ({}, 1, "leaves no room for text"),
    ],
)
def test_a_tokenizer_that_cannot_work_is_refused(options, max_length, message):
    with pytest.raises(gradmesh.BadInputError, match=message):
        gradmesh.Tokens(tiny_tokenizer(**options), max_length=max_length)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", b'text,mood\n"a\nb",up\n\n,up\n', 'a.csv:5: column "text": found no value'),
        ("a.csv", b"text,mood\na,b,up\n", "a.csv:2: found 3 fields"),
        ("a.csv", b'mood,text\nup,"a\nup,b\n', "a.csv:2: .*quote"),
        ("a.csv", b"text,mood\n\xff,up\n", "a.csv:2: this is not UTF-8"),
        ("a.csv", b"words,mood\na,up\n", 'a.csv:1: there is no column "text"'),
        ("a.csv", b"\n", "a.csv: the file is empty"),
        ("a.jsonl", b'{"text": [5], "mood": "up"}\n', r'a.jsonl:1: column "text": found \[5'),
        ("a.jsonl", b'{"text": "a", "mood": "up"}\n[\n', "a.jsonl:2: .*one valid JSON"),
        ("a.csv.gz", b"\x1f\x8btext", "a.csv.gz:1: cannot read"),
        ("a.parquet", b"text", "a.parquet: cannot read"),
        ("b.csv", b"", r"^data.train\[0\]: no file matches .*a\.\*"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(name, contents, message, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(gradmesh.BadInputError, match=message):
        staged(text_job("a.*", gradmesh.Tokens(tiny_tokenizer())), tmp_path)


class Classifier(torch.nn.Module):
    """The result depends on both the pad id and the mask."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(11, 4)
        self.head = torch.nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask, scale):
        steps = self.embedding(input_ids) * (1 + attention_mask.unsqueeze(-1))
        return self.head(steps.sum(1) * scale)


def test_a_model_trains_on_what_its_tokenizer_gives_and_is_saved_with_it(tmp_path):
    from transformers import AutoTokenizer

    torch.manual_seed(0)
    tokenizer, model = tiny_tokenizer(), Classifier()
    batch = {**tokenizer(TEXTS, padding=True, return_tensors="pt"), "scale": torch.ones(4, 1) / 8}
    table = pd.DataFrame(TABLE | {"scale": 1 / 8})
    table.to_csv("test.csv", index=False)
    job = gradmesh.Job(
        model=gradmesh.export_torch(model, batch),
        data={
            "train": table,
            "eval": "test.csv",
            "features": {"text": gradmesh.Tokens(tokenizer)},
            # The module must see the padding, so that the pad id shows in its result.
            "mask_padding": False,
        },
        losses={"label": "mood", "loss": "sparse_categorical_crossentropy", "from_logits": True},
        optimizer={"sgd": {"learning_rate": 0.1}},
    )

    result = gradmesh.run(job)

    labels = torch.tensor([result.vocabularies["mood"].index(mood) for mood in TABLE["mood"]])
    before = torch.nn.functional.cross_entropy(model(**batch), labels)
    before.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    after = torch.nn.functional.cross_entropy(model(**batch), labels)
    assert_close(result.metrics[0]["loss"], before.item())
    assert_close(result.evaluation["loss"], after.item())
    assert_close(Output(result.directory).weights, dict(model.state_dict()))
    assert AutoTokenizer.from_pretrained(result.directory)(TEXTS) == tokenizer(TEXTS)
    assert json.loads((result.directory / "tokenizer.json").read_text())["padding"] is None
    assert staged_entries(tmp_path) == ["attachments"]

    (tmp_path / "test.csv").write_text('text,mood,scale\n"a\nb",up,1\nbad,sideways,1\n')
    with pytest.raises(gradmesh.BadInputError, match=r'test.csv:4: column "mood": .*"sideways"'):
        gradmesh.check(job)
