"""`gradmesh check` explains a job without training it, and the planner keeps to memory limits."""

import json
import re

import pytest

from comparisons import assert_same_training
from harness import CASES, assert_mentions
from inputs import write_jsonl
from jobs import BY_ROWS, ID, NUMBER, layer, loss, make_job, split

SEQ2SEQ = CASES / "seq2seq/job.yaml"
GB = 10**9


def planned(run, job, *options):
    return json.loads(run.check(job, "--json", *options).stdout)


def by_name(items):
    return {item["name"]: item for item in items}


def memory(checked, part="total"):
    return [int(rank[part]) for rank in checked["estimate"]["ranks"]]


@pytest.fixture
def sized_job(tmp_path):
    """Makes an Adam job: an embedding table of `rows` by `width`, then `depth` square kernels."""
    write_jsonl(tmp_path / "train.jsonl", {"id": range(64), "y": range(64)})

    def sized_job(rows, width, depth=0):
        layers = [
            layer("embedding", "table", "id", input_dim=rows, output_dim=width),
            *(layer("dense", f"hidden_{i}", units=width, activation="tanh") for i in range(depth)),
            layer("dense", "score", units=1),
        ]
        features = {"id": ID, "y": NUMBER}
        return make_job(features, layers, [loss("mse", "score")], optimizer={"adam": {}})

    return sized_job


def test_summary_and_json_describe_the_plan_of_a_run(run, tmp_path):
    text = run.check(SEQ2SEQ, "--mesh", "model=2").stdout
    checked = planned(run, SEQ2SEQ, "--mesh", "model=2")
    assert not (tmp_path / "runs").exists()
    result = run(SEQ2SEQ, "--mesh", "model=2")

    layers = by_name(checked["layers"])
    assert layers["encode2"] == {"name": "encode2", "kind": "lstm", "output_shape": "[B, 10]"}
    assert re.fullmatch(r"\[B, .+, 23\]", layers["project"]["output_shape"])
    assert checked["plan"] == result.status["plan"]
    variables = by_name(checked["estimate"]["variables"])
    assert variables.keys() == result.weights.keys()
    for name, variable in variables.items():
        assert tuple(map(int, variable["shape"])) == result.weights[name].shape
        assert tuple(map(int, variable["shard"])) == result.shards(name)[0][1]

    for summary in layers.values():
        assert_mentions(text, *summary.values())
    for variable in checked["plan"]["variables"]:
        assert variable["reason"]
        assert_mentions(text, variable["name"], variable["reason"])
    parts = ["weights", "gradients", "optimizer state", "activations"]
    assert_mentions(text.lower(), "[12, 10]", *parts)


def test_printed_spec_has_the_defaults_and_is_the_same_job(run):
    spec = json.loads(run.check(SEQ2SEQ, "--print-spec", "--set", "seed=5").stdout)

    assert (spec["version"], int(spec["seed"])) == (1, 5)
    assert spec["optimizer"]["rmsprop"]["rho"] == 0.9
    assert json.loads(run.check(spec, "--print-spec").stdout) == spec
    assert_same_training(run(spec), run(SEQ2SEQ))


def test_table_of_100_gb_on_64_ranks(run, sized_job):
    checked = planned(run, sized_job(rows=250_000_000, width=100), "--ranks", 64)

    table = by_name(checked["estimate"]["variables"])["table/embeddings"]
    assert list(map(int, table["shard"])) == [250_000_000 // 64, 100]
    assert by_name(checked["plan"]["variables"])["table/embeddings"]["use"] == "ROUTE"
    assert memory(checked, "weights") == pytest.approx([100 * GB / 64] * 64, rel=0.01)
    assert memory(checked, "slots") == pytest.approx([200 * GB / 64] * 64, rel=0.01)
    assert 0 < int(checked["estimate"]["bytes_sent_per_step"]) < 10**6


def test_job_that_cannot_fit_is_refused_with_advice_that_works(run, sized_job):
    # The embedding table and its optimizer state take 12 GB.
    job = sized_job(rows=10_000_000, width=100) | {"resources": {"host_memory": "2GB"}}

    message = run.refused(job, "--ranks", 2)

    assert_mentions(run.check(job, "--ranks", 2, expect=2).stderr, "host_memory")
    advised = max(map(int, re.findall(r"(\d+) ranks", message)))
    assert max(memory(planned(run, job, "--ranks", advised))) <= 2 * GB


def test_planner_splits_kernels_only_to_fit_a_limit(run, sized_job):
    job = sized_job(rows=64, width=4096, depth=16)

    free = planned(run, job, "--mesh", "data=8")
    limited = planned(run, job, "--mesh", "data=8", "--set", "resources.host_memory=1GB")

    assert by_name(free["plan"]["variables"])["hidden_0/kernel"]["use"] == "REPLICA"
    assert max(memory(limited)) <= GB < min(memory(free, "weights"))


def test_planner_chooses_tensor_parallelism_where_it_sends_less(run, sized_job):
    job = sized_job(rows=64, width=4096, depth=2)

    chosen, replicated = planned(run, job, "--ranks", 2), planned(run, job, "--mesh", "data=2")

    assert by_name(chosen["plan"]["variables"])["hidden_0/kernel"]["use"] == "TENSOR_PARALLEL"
    sent = [int(each["estimate"]["bytes_sent_per_step"]) for each in (chosen, replicated)]
    assert sent[0] < sent[1] / 10


def test_map_that_names_model_gets_that_axis(run, sized_job):
    job = sized_job(rows=64, width=8) | {"layout": split({"table/embeddings": BY_ROWS})}
    mesh = planned(run, job, "--ranks", 4)["plan"]["mesh"]
    assert mesh["model"] > 1
    assert mesh["data"] * mesh["model"] == 4


def test_rule_that_matches_nothing_is_refused_with_the_nearest_name(run, sized_job):
    job = sized_job(rows=64, width=8) | {"layout": split({"table/embedding": BY_ROWS})}
    assert_mentions(run.check(job, expect=2).stderr, "layout.map", "table/embeddings")
