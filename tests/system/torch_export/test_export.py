"""Tests what the exporter makes of a module's variables, modes and outputs, and what it refuses."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradmesh
from comparisons import assert_close, assert_same_training
from export_models import (
    BY_OUTPUTS,
    PAD,
    ROWS,
    SMALL,
    VOCABULARY,
    Call,
    Case,
    assert_gradients,
    gpt2,
    random_ids,
    randomised,
    sentences,
)
from gradmesh.v1.program_pb2 import FLOAT32, INT64, Value
from harness import assert_mentions

RATE = 1024
X = torch.ones(2, 3)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def tied():
    module = gpt2().module
    return module, gradmesh.export_torch(
        module, dict.fromkeys(["input_ids", "labels"], random_ids(1, 6))
    )


def operators(module, example=X):
    return [node.op for node in gradmesh.export_torch(module, example).program.graph.nodes]


class Assorted(nn.Module):
    """Uses operators that the common models do not, each in a way that reaches the gradients."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, 6, padding_idx=PAD)
        self.frozen = nn.Linear(6, 6, bias=False).requires_grad_(False)
        self.gate = nn.Linear(6, 6)
        self.unused = nn.Linear(2, 2)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
        self.lstm = nn.LSTMCell(6, 6)
        self.gru = nn.GRUCell(6, 6, bias=False)
        self.register_buffer("shift", torch.linspace(-1, 1, 6))
        self.register_buffer("unsaved", torch.linspace(2, 3, 6), persistent=False)
        self.constant = torch.linspace(1, 2, 6)

    def forward(self, input_ids):
        x = self.frozen(self.table(input_ids)) * self.constant + self.shift / self.unsaved
        with torch.no_grad():
            gate = self.gate(x).sigmoid()
        x = F.dropout(self.gate(x) * gate, 0.5, training=False)
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        x = self.encoder(x, src_key_padding_mask=input_ids == PAD)
        x = x + self.gru(x[:, -1], self.lstm(x[:, 0])[1]).unsqueeze(1)
        # The example is shorter than this, and the first batch is longer.
        x = x[:, :8]
        length = x.shape[1]
        x = x * (torch.arange(length) < (length + 3) // 2)[:, None] / (2 * length % 7)
        first, second = x.chunk(2, dim=-1)
        mixed = torch.add(first.clamp(max=0.1), second, alpha=3) * torch.tensor([1.0, -2.0, 3.0])
        return mixed.square().sum(dim=(1, 2), dtype=torch.float64)


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    torch.manual_seed(0)
    module, columns = randomised(Assorted()), {"input_ids": sentences()["input_ids"]}
    case = Case(module, columns, output="output", sees_padding=True)
    return case.export(tmp_path_factory.mktemp("assorted"))


def test_assorted_operators_give_pytorchs_gradients_on_two_ranks(run, assorted):
    job = assorted.job(1, learning_rate=RATE)
    del job["data"]["eval"], job["eval"]
    want = assorted.train_eagerly(1, learning_rate=RATE)

    result = run(job, "--ranks", 2)

    assert_close(result.losses, want.losses, 1e-5)
    assert_gradients(result, assorted, want, RATE)
    assert sorted(result.weights) == sorted(assorted.module.state_dict())


def test_modes_and_changing_buffers_are_pytorchs(run, tmp_path):
    def forward(self, x):
        if self.training:
            self.steps.data.add_(1)
            self.decay = self.decay * 0.5
        y = self.frozen_norm(self.norm(self.layer(x))) * self.decay
        return (y + x).square().mean() if self.training else (y / self.steps).abs().mean()

    module = Call(
        forward,
        layer=nn.Linear(3, 3, bias=False),
        norm=nn.BatchNorm1d(3, momentum=0.3),
        frozen_norm=nn.BatchNorm1d(3).eval(),
        steps=torch.tensor(0),
        decay=torch.tensor([4.0, 3.0, 2.0]),
    )
    case = Case(randomised(module), {"x": torch.randn(ROWS, 3)}, output="output").export(tmp_path)

    result = run(case.job(3, learning_rate=0.05), "--ranks", 2)

    assert_same_training(result, case.train_eagerly(3, learning_rate=0.05))
    assert (result.weights["steps"], result.weights["frozen_norm.num_batches_tracked"]) == (3, 0)


def test_what_gets_no_gradient_is_not_decayed(run, tmp_path):
    def forward(self, x):
        with torch.no_grad():
            x = self.backbone(x)
        return self.head(x).square()

    module = Call(forward, backbone=nn.Linear(3, 3), head=nn.Linear(3, 1))
    case = Case(module, {"x": torch.randn(ROWS, 3)}, output="output").export(tmp_path)

    result = run(case.job(2) | {"optimizer": {"convention": "torch", "adamw": {}}})

    moved = {n for n, w in module.state_dict().items() if (w.numpy() != result.weights[n]).any()}
    assert moved == {"head.weight", "head.bias"}


@pytest.mark.parametrize("mesh", ["data=1", "model=2"])
def test_label_beyond_the_classes_of_a_models_own_loss_is_named(run, tmp_path, mesh):
    module = Call(
        lambda self, x: F.cross_entropy(self.head(x.float()), x[:, 0]), head=nn.Linear(2, 5)
    )
    x = torch.arange(ROWS).remainder(6).expand(2, -1).T
    splits = {"TENSOR_PARALLEL": {r"head\.weight": BY_OUTPUTS}}
    case = Case(module, {"x": x}, splits, output="output").export(tmp_path)

    result = run(case.job(1, is_split=True), "--mesh", mesh, expect=2)

    assert "found the label 5, but the classes are from 0 to 4" in result.stderr


def test_masked_loss_may_be_infinite(run, tmp_path):
    def forward(self, x):
        return {"loss": self.layer(x) - x.log(), "loss_mask": x > 0}

    module = Call(forward, layer=nn.Linear(2, 2))
    x = torch.tensor([[0.0, 3.0]]).repeat(ROWS, 1)

    result = run(Case(module, {"x": x}).export(tmp_path).job(1))

    assert_close(result.losses, [module(x)["loss"][0, 1].item()])


def test_rotary_angles_stay_in_float32_under_mixed_precision(run, tmp_path):
    def forward(self, x):
        return self.layer(x) * 0 + (x @ self.frequencies[None, :]).cos()

    module = Call(forward, layer=nn.Linear(1, 1), frequencies=torch.tensor([1.0, 0.3]))
    case = Case(module, {"x": torch.full([ROWS, 1], 1001.0)}, output="output").export(tmp_path)

    result = run(case.job(1), "--set", "train.precision=mixed_bfloat16")

    assert_close(result.losses, [case.loss(module, slice(1)).item()])


def test_channel_dropout_drops_whole_channels(run, tmp_path):
    module = Call(lambda self, x: self.drop(x * self.w).sum((1, 2, 3)), drop=nn.Dropout2d(0.5))
    module.w = nn.Parameter(torch.zeros(16, 2, 2))
    case = Case(module, {"x": torch.ones(ROWS, 16, 2, 2)}, output="output").export(tmp_path)

    channels = run(case.job(1, 1, learning_rate=1)).weights["w"].reshape(16, 4)

    assert {tuple(channel) for channel in channels.tolist()} == {(0,) * 4, (-2,) * 4}


def test_tied_parameters_are_one_variable(tied):
    module, exported = tied
    assert module.lm_head.weight is module.transformer.wte.weight

    names = [name for name, _ in module.named_parameters()]
    assert [variable.name for variable in exported.program.variables] == names
    assert [v.variable for v in exported.program.graph.values if v.variable] == names
    assert list(exported.weights) == names
    assert exported.program.variables[0].aliases == ["lm_head.weight"]
    assert module.config.use_cache


def test_values_record_their_shapes_and_rows(tied):
    graph = tied[1].program.graph

    def describe(value):
        shape = [dim.symbol or dim.size for dim in value.shape]
        return shape, value.row_dimension if value.HasField("row_dimension") else None

    def result(scope, op):
        (node,) = [node for node in graph.nodes if (node.scope, node.op) == (scope, op)]
        return describe(graph.values[node.results[0]])

    (ids,) = [value for value in graph.values if value.feature == "input_ids"]
    assert (describe(ids), ids.type, ids.shape[0].size) == ((["B", "T"], 0), INT64, 1)
    assert result("transformer.wpe", "gradmesh.lookup") == ([1, "T", 16], None)
    assert result("transformer.h.1.mlp.c_fc", "gradmesh.linear") == (["B*T", 64], 0)
    assert result("lm_head", "gradmesh.linear") == (["B", "T", VOCABULARY], 0)
    for name in ("loss", "loss_mask"):
        assert describe(graph.values[graph.outputs[name]]) == (["B*T"], 0)
    sizes = [node for node in graph.nodes if node.op == "aten.sym_size.int"]
    assert {graph.values[node.results[0]].form for node in sizes} == {Value.SCALAR}
    assert {graph.values[node.arguments[0].value].feature for node in sizes} == {"input_ids"}


def test_rows_that_are_not_outermost_are_marked(assorted):
    values = assorted.exported.program.graph.values
    interleaved = {value.shape[0].symbol for value in values if value.has_interleaved_rows}
    assert interleaved == {"B*T"}


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("BertForMaskedLM", {}),
        ("DistilBertForTokenClassification", {"hidden_dim": 8}),
        (
            "T5ForConditionalGeneration",
            {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        ),
    ],
)
def test_other_transformers_export_with_their_rows_apart(architecture, sizes):
    model = getattr(transformers, architecture)
    module = model(model.config_class(**SMALL | {"num_hidden_layers": 1} | sizes))
    example = dict.fromkeys(["input_ids", "attention_mask", "labels"], random_ids(2, 5))

    graph = gradmesh.export_torch(module, transformers.BatchEncoding(example)).program.graph

    assert {"logits", "loss", "loss_mask"} <= set(graph.outputs)
    assert [node.scope for node in graph.nodes if node.mixes_rows] == []


def test_nested_outputs_are_named_by_their_path():
    module = Call(lambda _, x: {"sum": x + 1, "absent": None, "parts": (x * 2, x * 3, object())})
    outputs = gradmesh.export_torch(module, {"x": X}).program.graph.outputs
    assert sorted(outputs) == ["parts.0", "parts.1", "sum"]


def test_export_leaves_each_modules_mode_as_it_was():
    module = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5).eval())
    assert operators(module) == ["gradmesh.linear"]
    assert [part.training for part in module] == [True, False]


def test_frozen_part_in_evaluation_mode_drops_nothing():
    teacher = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)).requires_grad_(False).eval()
    assert operators(nn.Sequential(teacher, nn.Linear(3, 3))) == ["gradmesh.linear"] * 2


def test_equal_calls_of_dropout_stay_apart():
    module = Call(lambda self, x: self.drop(x) + self.drop(x), drop=nn.Dropout(0.5))
    assert operators(module) == ["gradmesh.dropout", "gradmesh.dropout", "aten.add.Tensor"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_any_float_type_gives_a_float32_program_and_no_copy(tmp_path, dtype):
    module = nn.Sequential(nn.Linear(3, 3), nn.LSTM(3, 2, batch_first=True)).to(dtype)
    example = torch.ones(2, 4, 3, dtype=dtype)
    before = module(example)[0]

    exported = gradmesh.export_torch(module, example)

    assert {variable.type for variable in exported.program.variables} == {FLOAT32}
    assert exported.weights["0.weight"].data_ptr() == module[0].weight.data_ptr()
    saved = safetensors.torch.load_file(*exported.save(tmp_path)["weights"])
    torch.testing.assert_close(saved, dict(module.state_dict()), rtol=0, atol=0)
    assert torch.equal(module(example)[0], before)


def test_only_what_pretrained_files_lack_is_written(tmp_path):
    pretrained = tmp_path / "model.safetensors"
    safetensors.torch.save_file(
        nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 9)).state_dict(), pretrained
    )
    module = nn.Sequential(nn.Linear(3, 3, device="meta"), nn.Linear(3, 2))

    own, other = gradmesh.export_torch(module, X, pretrained).save(tmp_path / "out")["weights"]

    assert (sorted(safetensors.torch.load_file(own)), other) == (
        ["1.bias", "1.weight"],
        str(pretrained),
    )
    with pytest.raises(gradmesh.ExportError, match=r"meta device.*: '1.weight', '1.bias'$"):
        gradmesh.export_torch(module.to("meta"), X, weights=tmp_path)


def test_pickled_weights_are_refused(tmp_path):
    module = nn.Linear(3, 3)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(gradmesh.ExportError, match=r"has neither model\.safetensors nor"):
        gradmesh.export_torch(module, X, weights=tmp_path)
    with pytest.raises(gradmesh.ExportError, match=r"bin cannot be read as safetensors"):
        gradmesh.export_torch(module, X, weights=tmp_path / "pytorch_model.bin")


def test_all_refused_operators_are_named_with_their_modules():
    module = nn.Sequential()
    noise = Call(lambda _, x: x + torch.poisson(x))
    module.add_module("order", Call(lambda _, x: x.frexp().mantissa))
    module.add_module("head", nn.Sequential(nn.ReLU(inplace=True), noise))
    module.add_module("ids", Call(lambda _, x: x.long()))
    module.add_module("bag", nn.EmbeddingBag(5, 3, max_norm=1))

    with pytest.raises(gradmesh.ExportError) as refusal:
        gradmesh.export_torch(module, X)

    assert str(refusal.value) == (
        "these operators are not allowed: aten.embedding_renorm.default for `max_norm`, which "
        "rewrites the table; leave that out, and scale the vectors that the layer returns, as with "
        "`y.renorm(2, 0, max_norm)` for a matrix (in 'bag'), "
        "aten.frexp.Tensor (in 'order'), aten.poisson.default (in 'head.1')"
    )


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (nn.Linear(3, 3), {"input": torch.tensor(1.0)}, "'input' must be a tensor with one or"),
        (nn.Bilinear(3, 3, 1), (X, torch.ones(4, 3)), "agree"),
        (nn.Linear(3, 3), (X, X), r"2 example inputs, but `forward` names \['input'\]"),
        (nn.Linear(3, 3), {"inputs": X}, "cannot be traced.*'inputs'"),
        (nn.LazyLinear(3), X, "'weight' has no shape yet"),
        (Call(lambda _, x: x.view(2, 3)), X, "of rows, but needs 2 at .*test_export.py"),
        (Call(lambda _, x: sum(x[n] for n in range(len(x)))), X, "number of rows, but needs 2"),
        (Call(lambda _, x: x if x.shape[0] > 4 else -x), X, "rows, B, but needs B <= 4"),
        (Call(lambda _, x: x if x.shape[0] == 4 else -x), X, r"rows, B, but needs Ne\(B, 4\)"),
        (Call(lambda _, x: x.to(torch.uint16)), X, "the type torch.uint16"),
        (Call(lambda self, x: setattr(self.last, "data", x), last=X[0]), X, "must keep the shape"),
        (Call(lambda _, x: torch.autograd.grad(x.sum(), x)), X, "cannot call autograd"),
        (Call(lambda _, x: None), X, "must return a tensor"),
        (Call(lambda self, x: x if self.training else x[:, 0]), X, "'output' is .* in evaluation"),
        (Call(lambda self, x: (x * self.z).abs(), z=X[0] * 1j), X, "'z' is complex; store"),
    ],
)
def test_what_cannot_be_exported_is_explained(module, example, message):
    with pytest.raises(gradmesh.ExportError, match=message):
        gradmesh.export_torch(module, example)


def test_constant_that_is_too_large_is_named():
    module = Call(lambda self, x: x + self.table[0])
    module.register_buffer("table", torch.ones(2**21, 3), persistent=False)
    with pytest.raises(gradmesh.ExportError, match="constant 'table'; register"):
        gradmesh.export_torch(module, X)


def job_with_program(case, path, content):
    job = case.job(1)
    path.write_bytes(content)
    return job | {"model": job["model"] | {"program": path}}


def test_forbidden_operator_in_a_program_file_is_refused(run, tmp_path, assorted):
    content = assorted.exported.program.SerializeToString()
    # The new name has the same length, so that the file stays well formed.
    content = content.replace(b"aten.sigmoid.default", b"aten.poisson.default")

    message = run.refused(job_with_program(assorted, tmp_path / "model.gmp", content))

    assert_mentions(message, "not allowed: aten.poisson.default", "model.gmp")


@pytest.mark.parametrize("content", [b"", b"not a program\xff" * 9], ids=["empty", "garbage"])
def test_file_that_is_no_program_is_refused(run, tmp_path, assorted, content):
    assert "model.gmp" in run.refused(job_with_program(assorted, tmp_path / "model.gmp", content))


def test_importing_the_client_does_not_import_torch():
    code = "import sys, gradmesh; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
