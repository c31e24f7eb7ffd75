"""Models exported from PyTorch compute in gradmesh what they compute in eager PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import gradmesh
from gradmesh.v1.program_pb2 import INT64, Value
from harness import assert_close, write_jsonl

VOCABULARY = 41
PAD = 1
# One step of plain SGD reveals the gradient. A large rate lifts it above the weights' rounding.
RATE = 1024
# Other rows and another length than the examples that are traced.
LENGTHS = [9, 4, 7, 2, 9]


def randomised(module):
    """Biases of 0, scales of 1 and tiny weights would let mistakes pass."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module


def random_ids(*shape):
    return torch.randint(PAD + 1, VOCABULARY, shape)


class NextToken(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        logits = self.model(input_ids=ids, use_cache=False).logits
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=16, n_embd=16, n_layer=2, n_head=2
    )
    config.update({"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0})
    return randomised(NextToken(transformers.GPT2LMHeadModel(config)))


def xlm_roberta(hidden_dropout=0.0, attention_dropout=0.0):
    config = transformers.XLMRobertaConfig(
        vocab_size=VOCABULARY,
        max_position_embeddings=16,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_labels=3,
        pad_token_id=PAD,
        hidden_dropout_prob=hidden_dropout,
        attention_probs_dropout_prob=attention_dropout,
    )
    return randomised(transformers.XLMRobertaForSequenceClassification(config))


class Assorted(nn.Module):
    """What the two transformers do not use, each in a way that reaches the gradients."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, 6, padding_idx=PAD)
        self.frozen = nn.Linear(6, 6, bias=False).requires_grad_(False)
        self.gate = nn.Linear(6, 6)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("shift", torch.linspace(-1, 1, 6))
        self.constant = torch.linspace(1, 2, 6)

    def forward(self, ids):
        x = self.frozen(self.table(ids)) * self.constant + self.shift
        with torch.no_grad():
            gate = self.gate(x).sigmoid()
        x = F.dropout(self.gate(x) * gate, 0.5, training=False)
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        length = ids.shape[1]
        x = x * (torch.arange(length) < (length + 3) // 2)[:, None] / (2 * length % 7)
        first, second = x.chunk(2, dim=-1)
        mixed = torch.add(first.clamp(max=0.1), second, alpha=3) * torch.tensor([1.0, -2.0, 3.0])
        return mixed.square().sum(dim=(1, 2), dtype=torch.float64)


def export_job(directory, module, example, rows, loss=None, rate=RATE):
    """Exports the module, and returns a job that takes one step on all of `rows`."""
    gradmesh.export_torch(module, example).save(directory)
    pad_values = {"ids": PAD, "input_ids": PAD}
    data = write_jsonl(directory / "rows.jsonl", rows)
    return {
        "data": {
            "train": data,
            "features": {name: {"id": {"pad_value": pad_values.get(name, 0)}} for name in rows},
        },
        "model": {"program": directory / "model.gmp", "weights": directory / "weights.safetensors"},
        "losses": [loss or {"output": "output"}],
        "optimizer": {"sgd": {"learning_rate": rate}},
        "train": {"batch_size": len(LENGTHS), "steps": 1},
    }


def sequence_job(directory, module):
    """Returns the job, and PyTorch's loss for its batch."""
    rows = [random_ids(length) for length in LENGTHS]
    job = export_job(directory, module, {"ids": random_ids(3, 6)}, {"ids": rows})
    return job, module(pad_sequence(rows, batch_first=True, padding_value=PAD)).mean()


def classifier_job(directory, module, rate=RATE):
    """Returns the job, and PyTorch's loss for its batch, in the module's present mode."""
    ids, labels = [random_ids(length) for length in LENGTHS], torch.tensor([2, 0, 1, 1, 0])
    rows = {"input_ids": ids, "attention_mask": list(map(torch.ones_like, ids)), "label": labels}
    example = {"input_ids": random_ids(3, 6), "attention_mask": torch.ones(3, 6, dtype=torch.int64)}
    loss = {"label": "label", "loss": "sparse_categorical_crossentropy", "from_logits": True}
    job = export_job(directory, module, example, rows, loss | {"output": "logits"}, rate)
    padded = pad_sequence(ids, batch_first=True, padding_value=PAD)
    return job, module(input_ids=padded, attention_mask=(padded != PAD).long(), labels=labels).loss


@pytest.mark.parametrize(
    ("make_module", "make_job"),
    [(gpt2, sequence_job), (xlm_roberta, classifier_job), (Assorted, sequence_job)],
)
def test_loss_and_gradients_are_pytorchs(run, tmp_path, make_module, make_job):
    module = randomised(make_module())
    job, loss = make_job(tmp_path, module)
    loss.backward()

    result = run(job)

    assert_close(result.losses, [loss.item()], 1e-5)
    for name, parameter in module.named_parameters():
        got = (parameter.detach().numpy() - result.weights[name]) / RATE
        want = np.zeros_like(got) if parameter.grad is None else parameter.grad.numpy()
        # The floor is for gradients that are zero but for rounding, such as a key's bias has.
        tolerance = 1e-4 * np.abs(want).max() + 1e-8
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("where", ["hidden_dropout", "attention_dropout"])
def test_dropout_acts_in_training_only(run, tmp_path, where):
    job, loss = classifier_job(tmp_path, xlm_roberta(**{where: 0.5}).eval(), rate=0)
    job["data"]["eval"] = job["data"]["train"]

    result = run(job)

    assert_close(result.evaluation["loss"], loss.item(), 1e-5)
    assert abs(result.losses[0] - loss.item()) > 1e-3


def test_tied_parameters_are_one_variable():
    module = gpt2()
    assert module.model.lm_head.weight is module.model.transformer.wte.weight

    exported = gradmesh.export_torch(module, {"ids": random_ids(1, 6)})

    names = [name for name, _ in module.named_parameters()]
    assert [variable.name for variable in exported.program.variables] == names
    assert [v.variable for v in exported.program.graph.values if v.variable] == names
    assert list(exported.weights) == names


def test_values_record_their_shapes_and_rows():
    graph = gradmesh.export_torch(gpt2(), {"ids": random_ids(3, 6)}).program.graph

    def describe(value):
        shape = [dim.symbol or dim.size for dim in value.shape]
        return shape, value.row_dimension if value.HasField("row_dimension") else None

    def result(scope, op):
        (node,) = [node for node in graph.nodes if (node.scope, node.op) == (scope, op)]
        return describe(graph.values[node.results[0]])

    (ids,) = [value for value in graph.values if value.feature == "ids"]
    assert (describe(ids), ids.type, ids.shape[0].size) == ((["B", "T"], 0), INT64, 1)
    assert result("model.transformer.wpe", "gradmesh.lookup") == ([1, "T", 16], None)
    assert result("model.transformer.h.1.mlp.c_fc", "gradmesh.linear") == (["B*T", 64], 0)
    assert result("model.lm_head", "gradmesh.linear") == (["B", "T", VOCABULARY], 0)
    assert describe(graph.values[graph.outputs["output"]]) == (["B", "T - 1"], 0)
    sizes = [graph.values[n.results[0]] for n in graph.nodes if n.op == "aten.sym_size.int"]
    assert {size.form for size in sizes} == {Value.SCALAR}


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, input):
        return self.function(input)


def test_nested_outputs_are_named_by_their_path():
    module = Call(lambda x: {"sum": x + 1, "absent": None, "parts": (x * 2, x * 3)})
    outputs = gradmesh.export_torch(module, {"input": torch.ones(2, 3)}).program.graph.outputs
    assert sorted(outputs) == ["parts.0", "parts.1", "sum"]


def test_export_leaves_each_modules_mode_as_it_was():
    module = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5).eval())
    nodes = gradmesh.export_torch(module, {"input": torch.ones(2, 3)}).program.graph.nodes
    assert [node.op for node in nodes] == ["gradmesh.linear", "gradmesh.dropout"]
    assert [part.training for part in module] == [True, False]


def test_all_refused_operators_are_named_with_their_modules():
    module = nn.Sequential()
    module.add_module("noise", Call(lambda x: x + torch.randn_like(x)))
    module.add_module("order", Call(lambda x: x.sort().values))
    module.add_module("head", nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)))

    with pytest.raises(gradmesh.ExportError) as refusal:
        gradmesh.export_torch(module, {"input": torch.ones(2, 3)})

    assert str(refusal.value) == (
        "these operators are not allowed: aten.randn_like.default (in 'noise'), "
        "aten.relu_.default (in 'head.1'), aten.sort.default (in 'order')"
    )


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (
            nn.Linear(3, 3).double(),
            {"input": torch.ones(2, 3).double()},
            "'weight' is torch.float64",
        ),
        (nn.Linear(3, 3), {"input": torch.tensor(1.0)}, "'input' must be a tensor with one or"),
        (nn.Bilinear(3, 3, 1), {"input1": torch.ones(2, 3), "input2": torch.ones(4, 3)}, "agree"),
        (Call(lambda x: x.view(2, 3)), {"input": torch.ones(2, 3)}, "any number of rows"),
    ],
)
def test_what_cannot_be_exported_is_explained(module, example, message):
    with pytest.raises(gradmesh.ExportError, match=message):
        gradmesh.export_torch(module, example)


def test_forbidden_operator_in_a_program_file_is_refused(run, tmp_path):
    job, _ = sequence_job(tmp_path, Assorted())
    path = job["model"]["program"]
    # Of the same length, so that the file stays well formed.
    path.write_bytes(path.read_bytes().replace(b"aten.sigmoid.default", b"aten.poisson.default"))

    message = run.refused(job)

    assert "not allowed: aten.poisson.default" in message
    assert "model.gmp" in message


@pytest.mark.parametrize("content", [b"", b"not a program\xff" * 9], ids=["empty", "garbage"])
def test_file_that_is_no_program_is_refused(run, tmp_path, content):
    job, _ = sequence_job(tmp_path, Assorted())
    job["model"]["program"].write_bytes(content)
    assert "model.gmp" in run.refused(job)


def test_exported_program_is_refused_on_several_ranks(run, tmp_path):
    job, _ = sequence_job(tmp_path, Assorted())
    assert "one rank" in run.refused(job, "--ranks", 2)


def test_importing_the_client_does_not_import_torch():
    code = "import sys, gradmesh; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
