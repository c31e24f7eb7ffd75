"""A step that is packed and fused gives the numbers of `train.eager`, dropout masks included."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparisons import SPACING, assert_close, assert_same_training, distance
from compiled_models import (
    WORDS,
    Network,
    decoder,
    detached_branch,
    every_row_operator,
    gpt2_with_dropout,
    holes_in_the_mask,
    learned_bias,
    many_chunks,
    masked_mean,
    padded_ahead,
    residual_network,
    shared_norm,
    shifted_logits,
    sliding_window,
    translation,
)
from export_models import LENGTHS, ROWS, VOCABULARY, Case, dlrm, sentences

EAGER = "--set=train.eager=true"
PACKED = {"lowered.pack", "lowered.attention", "lowered.fused_rows"}
CHUNKED = {"lowered.linear_crossentropy"}


# Each case has the operators that its step must run, and those that it must not. A fused node whose
# kernel declines would run the latter.
CASES = {
    decoder: (PACKED | CHUNKED, {"aten.pow.Tensor_Scalar", "aten.neg.default"}),
    gpt2_with_dropout: (PACKED, {"gradmesh.dropout", "aten.tanh.default"}),
    sliding_window: (PACKED | {"lowered.unpack"}, {"aten.pow.Tensor_Scalar"}),
    holes_in_the_mask: (PACKED, {"aten.layer_norm.default"}),
    padded_ahead: (PACKED, {"aten.layer_norm.default"}),
    shifted_logits: (PACKED - {"lowered.fused_rows"} | CHUNKED, set()),
    masked_mean: (PACKED, {"gradmesh.attention"}),
    translation: (PACKED, {"gradmesh.dropout"}),
    learned_bias: ({"lowered.attention"}, set()),
    many_chunks: (CHUNKED, set()),
    residual_network: ({"lowered.conv2d", "lowered.batch_norm"}, {"aten.relu.default"}),
    shared_norm: ({"lowered.batch_norm"}, set()),
    detached_branch: ({"lowered.fused_rows"}, {"aten.div.Tensor"}),
    every_row_operator: ({"lowered.fused_rows"}, {"gradmesh.linear", "aten.matmul.default"}),
    dlrm: ({"lowered.fused_rows"}, {"aten.bmm.default", "aten.stack.default"}),
}


def job_of(make, directory):
    torch.manual_seed(0)
    return make().export(directory).job(steps=3, learning_rate=0.02)


def operators_of(result):
    """Returns the operators of the profiled step, without those of the evaluation after it."""
    events = json.loads((result.directory / "profile.json").read_text())["traceEvents"]
    end = min(event["ts"] for event in events if event["name"] == "update")
    return {e["name"] for e in events if e.get("cat") == "operator" and e["ts"] < end}


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_a_compiled_step_trains_as_an_eager_one(run, sandbox, tmp_path, make):
    job = job_of(make, tmp_path)
    eager = run(job, EAGER)
    compiled = run(job, "--set=profile.steps=1")

    assert_same_training(compiled, eager)
    wanted, unwanted = CASES[make]
    assert wanted <= operators_of(compiled)
    assert not unwanted & operators_of(compiled)

    # The last batch leaves a rank without rows.
    divided = ["--mesh=data=4", "--set=train.recompute=true"]
    divided += ["--set=train.micro_batch_size=1"] * ("lowered.batch_norm" not in wanted)
    assert_same_training(run(job, *divided), eager)

    sandbox.use_gpu_doubles(1)
    assert_same_training(run(job, "--set=resources.device=cuda"), eager)


def test_an_eager_step_fuses_nothing(run, tmp_path):
    operators = operators_of(run(job_of(decoder, tmp_path), EAGER, "--set=profile.steps=1"))

    assert "gradmesh.attention" in operators
    assert not [name for name in operators if name.startswith("lowered.")]


def test_padding_that_reaches_the_loss_is_computed(run, tmp_path):
    def loss(self, input_ids):
        x = self.first(self.embedding(input_ids))
        heads = x[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads)[:, 0, 0].square().sum(1)

    module = Network(loss, embedding=nn.Embedding(VOCABULARY, 4), first=nn.Linear(4, 4))
    case = Case(module, {"input_ids": sentences()["input_ids"]}, sees_padding=True).export(tmp_path)

    assert_same_training(
        run(case.job(steps=3, learning_rate=0.02)), case.train_eagerly(3, learning_rate=0.02)
    )


def test_nodes_that_turn_out_to_mix_positions_run_one_by_one(run, tmp_path):
    def loss(self, input_ids):
        x = self.embedding(input_ids).tanh()
        return (x.reshape(len(x), 2, -1).sigmoid().transpose(1, 2) * x).sum(2)

    module = Network(loss, embedding=nn.Embedding(VOCABULARY, 2))
    case = Case(module, {"input_ids": sentences()["input_ids"]}, sees_padding=True).export(tmp_path)
    result = run(case.job(steps=3, learning_rate=0.02), "--set=profile.steps=1")

    assert {"lowered.fused_rows", "aten.sigmoid.default"} <= operators_of(result)
    assert_same_training(result, case.train_eagerly(3, learning_rate=0.02))


@pytest.mark.parametrize("precision", SPACING)
def test_a_compiled_step_in_16_bits_is_as_near_to_float32_as_an_eager_one(run, tmp_path, precision):
    job = job_of(decoder, tmp_path)
    exact = run(job, EAGER)
    options = [f"--set=train.precision={precision}"]
    options += ["--set=train.loss_scale.initial_scale=64"] * (precision == "mixed_float16")
    eager, compiled = run(job, EAGER, *options), run(job, *options)

    assert_close(compiled.losses, eager.losses, SPACING[precision])
    for name, want in exact.weights.items():
        assert 0 < distance(compiled.weights[name], want) <= 3 * distance(eager.weights[name], want)


def test_a_job_reports_its_tokens_and_its_share_of_the_peak(run, tmp_path):
    result = run(job_of(decoder, tmp_path))
    progress = result.status["progress"]
    last = progress["last_step"]

    assert int(last["tokens"]) == sum(LENGTHS[-3:]) + 3
    tokens_in_a_row = progress["tokens_per_second"] / progress["rows_per_second"]
    assert tokens_in_a_row == pytest.approx(sum(LENGTHS) / ROWS + 1)
    assert 0 < progress["share_of_peak"] < 1
    assert "tokens/s" in result.stderr


def test_the_estimate_has_all_logits_only_where_they_exist(run, tmp_path):
    job = job_of(many_chunks, tmp_path) | {"train": {"batch_size": ROWS, "steps": 1}}
    logits = ROWS * 50 * 16 * WORDS * 4

    def activations(*options):
        return int(run(job, *options).status["estimate"]["ranks"][0]["activations"])

    assert activations() < logits / 2 < logits < activations(EAGER)


def test_a_gpu_s_large_batches_are_read_on_several_threads(run, sandbox, tmp_path):
    ids = np.random.default_rng(0).integers(50, size=(3, 8192))
    np.savez(tmp_path / "rows.npz", a=ids[0], b=ids[1], y=np.float32(ids[2] / 50))
    tables = [{"name": f"{name}s", "inputs": name, "embedding": {"output_dim": 2}} for name in "ab"]
    job = {
        "data": {
            "train": str(tmp_path / "rows.npz"),
            "features": {"a": "id", "b": "id", "y": "number"},
        },
        "model": {"layers": [*tables, {"inputs": ["as", "bs"], "dot": {"axes": 1}}]},
        "losses": {"label": "y", "loss": "mse"},
        "optimizer": "adagrad",
        "train": {"batch_size": 4096},
        "resources": {"threads": 3},
    }
    on_cpu = run(job)
    sandbox.use_gpu_doubles(1)

    assert_same_training(run(job, "--set=resources.device=cuda"), on_cpu)
