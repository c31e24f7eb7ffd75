"""The client stages rows as Arrow, and gets those of files from the engine's reader."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from test_file_forms import NAMES, ROWS, TABLES, write

import gradmesh
from comparisons import assert_close, assert_same_training
from freeze import FINISHED, FROZEN, PAUSED
from harness import assert_mentions
from inputs import write_jsonl
from outputs import Output
from python_client import home, staged, tiny_tokenizer  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture(scope="module")
def tokens():
    return gradmesh.Tokens(tiny_tokenizer())


def mean_of(feature, features, **data):
    """A job whose first loss is the mean of a feature."""
    dense = {"units": 1, "kernel_initializer": "ones"}
    return gradmesh.Job(
        data={"features": features, **data},
        model={"layers": {"name": "out", "inputs": feature, "dense": dense}},
        losses={"output": "out"},
        optimizer="sgd",
        train={"batch_size": 1000, "steps": 1},
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_form_of_a_file_is_read_for_tokens_as_for_the_engine(tokens, tmp_path, ranks):
    names = write(tmp_path, TABLES)
    features = {"note": tokens, "unit_price": "number", "code": "category", "town": "category"}

    result = gradmesh.run(mean_of("unit_price", features, train=names), ranks=ranks)

    frame = pd.DataFrame(ROWS, columns=NAMES)
    assert_close(result.metrics[0]["loss"], frame["unit_price"].mean())
    assert result.vocabularies["code"][2:] == ["7", "007", "0070"]
    assert result.vocabularies["town"][2:] == ["Zürich", "Oslo", "São Paulo"]
    data = json.loads((result.directory / "model.json").read_text())["data"]
    ids = tokens.tokenizer(frame["note"].tolist())["input_ids"]
    assert data["features"]["input_ids"]["train_values"] == len(names) * sum(map(len, ids))


@pytest.mark.parametrize("ranks", [1, 2])
def test_bad_rows_keep_their_places_and_count_against_the_allowance(tokens, tmp_path, ranks):
    text = "Title\ntext;x;town\ngood;0,5;Łódź\na;b;c;d\n?;1;Łódź\nbad;many;Łódź\nfilm;1.250;Łódź\n"
    write(tmp_path, {"a.csv": text.encode("cp1250")})
    features = {"text": tokens, "x": "number", "town": "category"}
    # The tokenizer's ids have a 4 too.
    data = {"train": "a.csv", "encoding": "windows-1250", "missing_values": ["?", 4]}
    job = mean_of("x", features, **data)

    result = gradmesh.run(job.replace(data={"max_bad_rows": 3}), ranks=ranks)

    assert_close(result.metrics[0]["loss"], 1250.5 / 2)
    assert result.vocabularies["town"][2:] == ["Łódź"]
    warnings = "\n".join(result.status.warnings)
    assert_mentions(
        warnings, f"{tmp_path}/a.csv:4: found 4", 'a.csv:5: column "text"', "3 bad rows"
    )
    with pytest.raises(gradmesh.BadInputError, match=f'{tmp_path}/a.csv:6: column "x".*"many"'):
        gradmesh.check(job.replace(data={"max_bad_rows": 2}))


def test_cells_of_any_kind_pass_through_the_client_unchanged(tokens, tmp_path):
    # The kinds change from block to block, and within the last.
    codes = [1] * 12_000 + ["a", 2**53 + 1, 2**70, 2.5, True, None]
    columns = {
        "text": ["good"] * (len(codes) - 1) + [7],
        "code": codes,
        "tags": [["a", 1]] + [[]] * (len(codes) - 2) + [None],
        "vector": [{"indices": [1], "values": [0.5]}] * len(codes),
        "x": [1] * len(codes),
    }
    write_jsonl(tmp_path / "a.jsonl", columns)
    features = {"code": "category", "tags": "category", "vector": "sparse", "x": "number"}

    results = [
        gradmesh.run(mean_of("x", features | text, train=train))
        for train, text in [("a.jsonl", {}), ("a.jsonl", {"text": tokens}), (columns, {})]
    ]

    assert results[0].vocabularies["code"][2:] == [
        *("1", str(2**70), "2.5", str(2**53 + 1), "a", "true")
    ]
    assert [result.vocabularies for result in results] == [results[0].vocabularies] * 3
    summaries = [json.loads((r.directory / "model.json").read_text())["data"] for r in results]
    assert {each["features"]["vector"]["train_values"] for each in summaries} == {len(codes)}


def test_float64_and_int64_are_staged_exactly(tmp_path):
    table = {
        "x": np.array([1_700_000_000.123456, 0.1], ">f8"),
        "id": np.array([2**63 - 1, -(2**53) - 1]),
        "mixed": [2**53 + 1, 0.5],
    }
    features = {"x": "number", "id": "category", "mixed": "category"}

    _, rows = staged(mean_of("x", features, train=table), tmp_path)

    assert rows == [{name: cells[i] for name, cells in table.items()} for i in range(2)]
    assert rows[0]["mixed"] == 2**53 + 1


def test_without_the_program_only_tables_can_be_tokenised(tokens, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADMESH", str(tmp_path / "absent"))
    job = mean_of("input_ids", {"text": tokens}, train={"text": ["good"]})

    assert staged(job, tmp_path)[1] == [{"input_ids": [1, 4], "attention_mask": [1, 1]}]
    with pytest.raises(
        gradmesh.ClusterError, match=r"Tokens needs the gradmesh program.*DataFrame"
    ):
        staged(job.replace(data={"train": "a.csv"}), tmp_path)


def crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(FROZEN / "0.1.0", tmp_path / "stored")


def test_a_released_checkpoint_resumes_once_the_encoding_is_stated(released, run):
    options = ["--resume", "--set", "data.encoding=windows-1252"]

    resumed = run(released / "job.json", *options, out=released / f"storage/jobs/{PAUSED}")

    assert_same_training(resumed, Output(released / f"storage/jobs/{FINISHED}"))


def test_a_released_checkpoint_of_staged_json_resumes_from_the_same_table(released):
    folder = released / f"storage/jobs/{PAUSED}"
    (path,) = folder.glob("checkpoints/*/manifest.json")
    manifest = path.read_bytes().partition(b"\n")[2].removesuffix(b"}\n")
    manifest = manifest.replace(b"/mnt/rows.csv", b"/mnt/table-" + b"0" * 32 + b"/rows.jsonl")
    path.write_bytes(b'{"crc32c": "%08x", "manifest":\n%s}\n' % (crc32c(manifest), manifest))
    table = pd.read_csv(released / "rows.csv", float_precision="round_trip")

    def resume(rows):
        job = gradmesh.Job.from_file(released / "job.json")
        return gradmesh.run(
            job.replace(data={"train": rows, "eval": rows}), out=folder, resume=True
        )

    with pytest.raises(gradmesh.BadInputError, match="cannot resume"):
        resume(table.assign(y=table["y"] + 1))
    resume(table)

    assert_same_training(Output(folder), Output(released / f"storage/jobs/{FINISHED}"))
