"""The command and the Python client take s3:// URLs and sharded models wherever they take paths."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import gradmesh
from comparisons import assert_close
from harness import assert_mentions
from jobs import line_job
from object_store import SECRET_KEY, without_any_store
from python_client import home, tiny_tokenizer  # noqa: F401

SHARDED = "--set=checkpoint.model_shard_bytes=1"


def test_every_command_reads_and_writes_a_bucket(run, bucket, tmp_path):
    rows = bucket.write("data/line.csv", line_job(tmp_path, 1)["data"]["train"])
    run.cli("new", rows, "--label", "y", "--task", "regress", "--out", bucket / "new.yaml")
    assert rows.encode() in bucket.read("new.yaml")
    job = line_job(tmp_path, 20)
    job["data"] |= {"train": "../data/*.csv", "eval": "${DATA}/line.csv"}
    file = bucket.write("jobs/line.json", json.dumps(job).encode())
    model, exported = bucket / "run", bucket / "exported"

    run.cli("run", file, "--out", model, SHARDED, env={"DATA": bucket / "data"})

    listed = json.loads(run.cli("checkpoints", model, "--json").stdout)
    assert [each["step"] for each in listed["checkpoints"]] == [20]
    assert "index.json" in run.cli("export", model, "--out", exported).stdout
    printed = run.cli("predict", model, "--data", rows).stdout
    assert len(printed.splitlines()) == 4
    for out in (bucket / "predicted.jsonl", tmp_path / "predicted.jsonl"):
        assert run.cli("predict", exported, "--data", rows, "--out", out).stdout == ""
        assert "already" in run.cli("predict", model, "--data", rows, "--out", out, expect=2).stderr
    assert bucket.read("predicted.jsonl").decode() == out.read_text() == printed
    run.cli("predict", model, "--input", "x=text", "--out", "failed.jsonl", expect=2)
    assert not list(tmp_path.glob("failed*"))
    status = json.loads(bucket.read("run/status.json"))
    last = {
        each["name"]: each["value"] for each in status["progress"]["evaluations"][-1]["metrics"]
    }
    assert_close(run.evaluate(exported, "--data", rows), last)


def test_a_wrong_url_or_setting_is_named_without_secrets(run, bucket, tmp_path):
    job = run.sandbox.job_file(line_job(tmp_path, 1))
    wrong_key = {"AWS_SECRET_ACCESS_KEY": "wrong-" + SECRET_KEY}
    no_store = without_any_store() | {"AWS_MAX_ATTEMPTS": 1}
    for url, env, status, cause in [
        ("s3://no-such-bucket/x", {}, 2, "no such bucket"),
        (bucket / "x", wrong_key, 2, "refuses access"),
        (bucket / "x", no_store, 1, "does not answer"),
        (f"s3://key:{SECRET_KEY}@bucket/x", {}, 2, "AWS_*"),
        (f"https://store/x?signature={SECRET_KEY}", {}, 2, '"https"'),
        ("s3:/bucket/x", {}, 2, "one slash"),
    ]:
        for arguments in [
            ("run", job, "--out", url),
            ("check", job, f"--set=data.train={url}"),
            ("predict", url, "--input", "x=1"),
            ("checkpoints", url),
        ]:
            message = run.cli(*arguments, env=env, expect=status).stderr
            assert cause in message, arguments
            assert SECRET_KEY not in message
    missing = bucket / "missing.csv"
    assert missing in run.refused(job, f"--set=data.train={missing}", out=bucket / "run")
    assert bucket.keys() == []


def test_python_refuses_a_wrong_url_without_quoting_it(home):  # noqa: F811
    for url, cause in [(Path("s3://bucket/x"), "one slash"), ("s3://a:secret@b/x", "AWS_*")]:
        with pytest.raises(gradmesh.BadInputError) as refusal:
            gradmesh.run(gradmesh.Job(), out=url)
        assert cause in str(refusal.value)
        assert "secret" not in str(refusal.value)


def test_python_fine_tunes_a_sharded_model_in_a_bucket(bucket, home):  # noqa: F811
    tokenizer, kind = tiny_tokenizer(), transformers.BertForSequenceClassification
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    base = kind(config)
    base.save_pretrained(home / "base", max_shard_size=1000)
    for file in (home / "base").iterdir():
        bucket.write(f"base/{file.name}", file)
    example = tokenizer(["a good film", "bad"], padding=True, return_tensors="pt")
    model = gradmesh.export_torch(kind(config), example, weights=bucket / "base")
    assert not model.weights
    job = gradmesh.Job(
        model=model,
        data={
            "train": bucket.write("rows.csv", b"text,mood\na good film,up\nbad,down\n"),
            "features": {"text": gradmesh.Tokens(tokenizer), "mood": "label"},
        },
        losses={
            "output": "logits",
            "label": "mood",
            "loss": "sparse_categorical_crossentropy",
            "from_logits": True,
        },
        optimizer={"sgd": {"learning_rate": 1e-3}},
        train={"batch_size": 2, "steps": 1},
        checkpoint={"model_shard_bytes": 1000},
    )

    result = gradmesh.run(job, out=bucket / "run")

    assert result.weights_path == bucket / "run/model.safetensors.index.json"
    assert [record["step"] for record in result.metrics] == [1]
    assert_mentions(result.vocabularies["mood"], "up", "down")
    trained = result.state_dict()
    assert_close(trained, dict(base.state_dict()), tolerance=5e-3)
    assert not torch.equal(trained["classifier.weight"], base.classifier.weight)
    folder = bucket.download("run", home / "tuned")
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    for loaded in (kind.from_pretrained(folder), gradmesh.Result(folder, result.status)):
        assert_close(dict(loaded.state_dict()), trained, tolerance=0)


def test_a_cluster_in_a_bucket_takes_a_job_file_from_there(bucket, cluster, home):  # noqa: F811
    job = line_job(home, 3)
    bucket.write("jobs/line.csv", job["data"]["train"])
    job["data"] |= {"train": "line.csv", "eval": str(job["data"]["eval"])}
    file = bucket.write("jobs/line.json", json.dumps(job).encode())
    cluster.storage = bucket / "storage"
    cluster.start(workers=1, options=["--database", home / "db"])

    with gradmesh.Client(cluster.address) as client:
        job_id = client.submit(file)
        assert client.wait(job_id).details.spec.data.train == [bucket / "jobs/line.csv"]

    listed = json.loads(cluster.cli("checkpoints", job_id, "--json").stdout)
    assert [each["step"] for each in listed["checkpoints"]] == [3]
