"""A step that is packed and fused gives the numbers of `train.eager`, dropout masks included."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from comparisons import SPACING, assert_close, assert_same_training, distance
from export_models import (
    IGNORED,
    LENGTHS,
    PAD,
    ROWS,
    SMALL,
    VOCABULARY,
    Block,
    Case,
    dlrm,
    random_ids,
    randomised,
    sentences,
    text,
    xlm_roberta,
)

# From this many classes on, the output layer is fused with its loss.
WORDS = 1024
EAGER = "--set=train.eager=true"
PACKED = {"lowered.pack", "lowered.attention", "lowered.fused_rows"}
CHUNKED = {"lowered.linear_crossentropy"}


class Network(nn.Module):
    """Computes the loss `function(self, **inputs)`, with the given modules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        randomised(self)

    def forward(self, **inputs):
        return {"loss": self.function(self, **inputs)}


def answers():
    """Only every other token has a label, and the first row has none."""
    columns = text()
    labels = [ids.where(torch.arange(len(ids)) % 2 == 1, IGNORED) for ids in columns["labels"]]
    labels[0][:] = IGNORED
    return columns | {"labels": labels}


def pretrained(kind, columns, **settings):
    model = getattr(transformers, kind)
    return Case(randomised(model(model.config_class(**SMALL | settings))), columns)


def decoder():
    settings = {"num_key_value_heads": 2, "attention_dropout": 0.2, "tie_word_embeddings": True}
    return pretrained("LlamaForCausalLM", answers(), vocab_size=WORDS, **settings)


def gpt2_with_dropout():
    return pretrained(
        "GPT2LMHeadModel", answers(), num_hidden_layers=1, bos_token_id=0, eos_token_id=0
    )


def sliding_window():
    """The last token sees only some others, and is read by its index."""
    columns = sentences() | {"labels": torch.randint(3, [ROWS])}
    settings = {"sliding_window": 3, "num_key_value_heads": 1, "num_labels": 3}
    return pretrained("MistralForSequenceClassification", columns, **settings)


def holes_in_the_mask():
    case = xlm_roberta(hidden_dropout=0.2, attention_dropout=0.2)
    for mask in case.columns["attention_mask"]:
        mask[1::3] = 0
    return case


def shifted_logits():
    def loss(self, input_ids):
        x = self.embedding(input_ids)
        heads = self.mix(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        logits = self.head(x + mixed)[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), input_ids[:, 1:].flatten(), ignore_index=PAD)

    parts = {"mix": nn.Linear(8, 24), "head": nn.Linear(8, WORDS)}
    module = Network(loss, embedding=nn.Embedding(VOCABULARY, 8), **parts)
    return Case(module, {"input_ids": text()["input_ids"]})


def masked_mean():
    """PyTorch's own encoder puts the positions before the rows."""

    def loss(self, input_ids, target):
        is_real = input_ids != PAD
        x = self.layer(self.embedding(input_ids).transpose(0, 1), src_key_padding_mask=~is_real)
        mean = (x.transpose(0, 1) * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
        return F.mse_loss(mean, target)

    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.2)
    module = Network(loss, embedding=nn.Embedding(VOCABULARY, 8), layer=layer)
    return Case(module, {"input_ids": sentences()["input_ids"], "target": torch.randn(ROWS, 8)})


def translation():
    columns = sentences() | {"labels": [random_ids(2 + row % 4) for row in range(ROWS)]}
    sizes = {
        f"{side}coder_{name}": size
        for side in ("en", "de")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 12}.items()
    }
    return pretrained("BartForConditionalGeneration", columns, attention_dropout=0.2, **sizes)


def learned_bias():
    """The mask has a gradient, and the queries of a batch fill more than one block."""
    length = 420

    def loss(self, x):
        heads = self.mix(x).unflatten(2, (2, 3)).transpose(1, 2)
        bias = self.bias(x) - self.bias(x).mT
        rate = 0.2 * self.training
        mixed = F.scaled_dot_product_attention(heads, heads, heads, bias[:, None], rate)
        return mixed.square().mean((1, 2, 3))

    module = Network(loss, mix=nn.Linear(2, 6), bias=nn.Linear(2, 1))
    return Case(module, {"x": torch.randn(ROWS, length, 2)})


def many_chunks():
    """The losses are scaled after the cross-entropy, so its gradient is not known ahead."""

    def loss(self, x, labels):
        logits = self.head(self.first(x)).flatten(0, 1)
        losses = F.cross_entropy(logits, labels.flatten(), reduction="none")
        return losses.view_as(labels).mean(1).sqrt()

    module = Network(loss, first=nn.Linear(3, 4), head=nn.Linear(4, 16 * WORDS))
    return Case(module, {"x": torch.randn(ROWS, 50, 3), "labels": random_ids(ROWS, 50)})


def residual_network():
    def loss(self, images, labels):
        return F.cross_entropy(self.layers(images).view(len(images), -1), labels)

    layers = nn.Sequential(nn.Conv2d(3, 32, 3), Block(32, 33, 2), nn.Conv2d(33, 32, (1, 2)))
    columns = {"images": torch.randn(ROWS, 3, 6, 7), "labels": torch.randint(9, [ROWS])}
    return Case(Network(loss, layers=layers), columns)


def every_row_operator():
    def loss(self, x, flags):
        y = F.dropout(F.gelu(self.norm(self.first(x))), 0.3, self.training)
        a, b, c = y.chunk(3, dim=1)
        a = torch.where(flags > 0, F.silu(a), F.leaky_relu(b, 0.2)) / (2 + c.tanh())
        b = (1 - b.sigmoid()).sqrt() - 0.5 * c.abs().neg().exp() + (1 + a.square()).rsqrt()
        c = F.gelu(c, approximate="tanh").masked_fill(flags > 0, 0.5) ** 3
        stack = self.rms(torch.stack([a, b, c.relu()], 1))
        mixed = (stack @ stack.mT).flatten(1)[:, [1, 2, 5]] + stack.mean(1)[:, 1:]
        return F.binary_cross_entropy_with_logits(mixed, flags[:, :3].float())

    parts = {"first": nn.Linear(5, 12), "norm": nn.LayerNorm(12), "rms": nn.RMSNorm(4)}
    columns = {"x": torch.randn(ROWS, 5), "flags": torch.randint(2, [ROWS, 4])}
    return Case(Network(loss, **parts), columns)


# Each case has the operators that its step must run, and those that it must not. A fused node whose
# kernel declines would run the latter.
CASES = {
    decoder: (PACKED | CHUNKED, {"aten.pow.Tensor_Scalar", "aten.neg.default"}),
    gpt2_with_dropout: (PACKED, {"gradmesh.dropout", "aten.tanh.default"}),
    sliding_window: (PACKED | {"lowered.unpack"}, {"aten.pow.Tensor_Scalar"}),
    holes_in_the_mask: (PACKED, {"aten.layer_norm.default"}),
    shifted_logits: (PACKED - {"lowered.fused_rows"} | CHUNKED, set()),
    masked_mean: (PACKED, {"gradmesh.attention"}),
    translation: (PACKED, {"gradmesh.dropout"}),
    learned_bias: ({"lowered.attention"}, set()),
    many_chunks: (CHUNKED, set()),
    residual_network: ({"lowered.conv2d", "lowered.batch_norm"}, {"aten.relu.default"}),
    every_row_operator: ({"lowered.fused_rows"}, {"gradmesh.linear", "aten.matmul.default"}),
    dlrm: ({"lowered.fused_rows"}, {"aten.bmm.default", "aten.stack.default"}),
}


def job_of(make, directory):
    torch.manual_seed(0)
    return make().export(directory).job(steps=3, learning_rate=0.02)


def operators_of(result):
    events = json.loads((result.directory / "profile.json").read_text())["traceEvents"]
    return {event["name"] for event in events if event.get("cat") == "operator"}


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
    divided += ["--set=train.micro_batch_size=1"] * (make is not residual_network)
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
