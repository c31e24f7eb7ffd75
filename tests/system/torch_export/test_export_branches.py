"""Modules whose branches, checks and sizes depend on the contents of tensors."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradmesh
from comparisons import assert_close, assert_same_training
from export_models import BY_INPUTS, BY_OUTPUTS, MESH, ROWS, SMALL, Call, Case, randomised, text
from gradmesh.torch_export.comparison.evaluator import evaluate
from harness import assert_mentions

SGD = {"learning_rate": 0.05, "momentum": 0.5}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def layers(count):
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(count))


def count_ops(exported):
    return Counter(node.op for node in exported.program.graph.nodes)


def branching(module, x):
    """The batches of the data take each of the three sides."""
    y = module.layers[0](x)
    if x[0, 0] > 1:
        y = module.layers[1](y).tanh()
    elif x[0, 0].item() < -1:
        y = y.sin()
    else:
        y = y + module.layers[2](y)
    for column in range(2):
        if x[:, column + 1].sum() > 0:
            y = y * 0.5
    return y.square().mean(1)


def selecting(module, x):
    """One expert gets no rows in the last batch, which has only three."""
    scores, mixed = module.layers[0](x), torch.zeros_like(x)
    chosen = x.argmax(1)
    for number, expert in enumerate(module.layers[1:]):
        (rows,) = torch.where(chosen == number)
        if len(rows) > 0:
            mixed = mixed.index_add(0, rows, expert(x[rows]))
    kept = x[:, 0] >= x[:, 0].median()
    width = (x > 0).sum(1).max()
    return (
        F.cross_entropy((scores + mixed)[kept], chosen[kept])
        + scores.masked_select(scores > 0).sum() / max(1, kept.sum().item())
        + scores[:, :width].square().mean() / chosen.unique().numel()
    )


@pytest.mark.parametrize("function", [branching, selecting])
def test_branches_and_sizes_that_follow_the_data_train_as_in_pytorch(run, tmp_path, function):
    x = torch.randn(ROWS, 4)
    x[[0, 6, 12], 0] = torch.tensor([2.0, -2, 0])
    case = Case(Call(function, layers=layers(4)), {"x": x}, output="output").export(tmp_path)
    want = case.train_eagerly(4, learning_rate=0.05)
    in_parts = case.job(4, learning_rate=0.05)
    in_parts["train"]["micro_batch_size"] = 1

    assert_same_training(run(case.job(4, learning_rate=0.05)), want)
    assert_same_training(run(in_parts, *MESH), want)


def test_long_rope_takes_the_factors_for_the_length_of_each_batch(run, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [4.0, 9.0]}
    config = transformers.Phi3Config(
        **SMALL, eos_token_id=2, original_max_position_embeddings=6, rope_parameters=rope
    )
    case = Case(randomised(transformers.Phi3ForCausalLM(config)), text()).export(tmp_path)
    want = case.train_eagerly(3, **SGD)

    assert count_ops(case.exported)["gradmesh.choose"] > 0
    for mesh in ((), MESH):
        assert_same_training(run(case.job(3, **SGD), *mesh), want)


class DroppedLayers(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.up, self.down = layers(6), layers(6)

    def forward(self, x, kept=None):
        for number, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            if self.training and (torch.rand([]) < self.rate if kept is None else not kept[number]):
                continue
            x = x + down(up(x).tanh())
        return x.square().mean(1)


def test_layer_drop_skips_the_same_layers_on_any_mesh(run, tmp_path):
    splits = {"TENSOR_PARALLEL": {r"up\.\d\.weight": BY_OUTPUTS, r"down\.\d\.weight": BY_INPUTS}}
    case = Case(DroppedLayers(0.5), {"x": torch.randn(ROWS, 4)}, splits, "output").export(tmp_path)
    in_parts = case.job(5, is_split=True, **SGD)
    in_parts["train"] |= {"micro_batch_size": 1, "recompute": True}

    first = run(case.job(1, learning_rate=0.05))
    kept = [
        not np.array_equal(first.weights[f"down.{n}.bias"], layer.bias.detach())
        for n, layer in enumerate(case.module.down)
    ]
    eager = copy.deepcopy(case.module)
    loss = eager(case.columns["x"][:6], kept).mean()
    loss.backward()
    torch.optim.SGD(eager.parameters(), 0.05).step()

    assert 0 < sum(kept) < 6
    assert count_ops(case.exported)["gradmesh.choose"] == 6
    assert_close(first.losses, [loss.item()], 1e-5)
    for name, weight in eager.state_dict().items():
        assert_close(first.weights[name], weight.numpy(), 1e-5)
    assert_same_training(run(in_parts, *MESH), run(case.job(5, **SGD)))


def test_a_branch_that_no_draw_can_take_leaves_nothing():
    ops = count_ops(gradmesh.export_torch(DroppedLayers(0.0), torch.randn(2, 4)))

    assert ops.keys().isdisjoint({"gradmesh.choose", "gradmesh.random", "gradmesh.by_mode"})


class Checking(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, labels):
        if x.isnan().any() and x.sum() != 0:
            print("This is only a warning.")
        if (labels > 2).any():
            raise ValueError(f"there is no class {labels[labels > 2].tolist()}")
        assert x.max() < 100, "scale the inputs"
        assert (x > -100).all()
        logits = self.linear(x)
        return {"loss": F.cross_entropy(logits, labels.clamp(max=2)), "logits": logits}


def test_a_check_of_values_stops_the_job_that_fails_it(run, tmp_path, capsys):
    columns = {"x": torch.randn(ROWS, 4), "labels": torch.randint(3, (ROWS,))}
    case = Case(Checking(), columns).export(tmp_path)

    assert capsys.readouterr().out == ""
    assert not any(node.mixes_rows for node in case.exported.program.graph.nodes)
    assert_same_training(run(case.job(2, **SGD), *MESH), case.train_eagerly(2, **SGD))

    columns["x"][10, 2] = 150
    failed = run(case.export(tmp_path).job(2, **SGD), *MESH, expect=2)
    assert_mentions(failed.stderr, "check at test_export_branches.py:", "scale the inputs")


def halve_until_small(_, x):
    while x.norm() > 1:
        x = x / 2
    return x


def retry(_, x):
    for _ in range(3):
        if x.max() < 2:
            return x
        x = x / 2
    raise ValueError("too large")


def normalize_in_vain(module, x):
    is_large, normalized = bool(x.max() > 5), module.norm(x)
    return -x if is_large else normalized


def entangled(_, x):
    first, second = bool(x[0, 0] > 0), bool(x[0, 1] > 0)
    return x.sin() if first and second else x.cos()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (halve_until_small, r"branches\.py:\d+: it loops for as long as"),
        (entangled, r"branches\.py:\d+, and what the two sides do depends on its other branches"),
        (retry, r"branches\.py:\d+, and what the two sides do depends on its other branches"),
        (normalize_in_vain, "the batch norm 'norm' runs on both sides of a branch"),
        (lambda _, x: x * {"4": 1, "8": 2}[f"{x.shape[1]}"], "KeyError"),
        (lambda _, x: x[:, :1] if x.sum() > 0 else x, r"the shape or the type .*branches\.py:\d+"),
        (lambda _, x: [x, -x][x.sum().long() % 2], r"branches\.py:\d+: it needs a Python integer"),
    ],
)
def test_what_stays_refused_gets_one_message_and_no_graph(function, message, capfd):
    with pytest.raises(gradmesh.ExportError, match=message):
        gradmesh.export_torch(
            Call(function, norm=nn.BatchNorm1d(4, affine=False)), torch.randn(2, 4)
        )

    assert capfd.readouterr() == ("", "")


class GrowingTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x):
        if x.shape[1] > len(self.table):
            self.table = nn.Parameter(torch.arange(x.shape[1]).sin(), requires_grad=False)
        return x * self.table[: x.shape[1]]


def test_a_table_that_grows_for_long_rows_keeps_its_values_for_short_ones():
    program = gradmesh.export_torch(GrowingTable(), torch.randn(2, 4)).program

    assert [each.expression for each in program.conditions] == ["x.shape[1] <= 8"]
    with pytest.raises(gradmesh.ExportError, match="replaces the parameter 'table'"):
        gradmesh.export_torch(GrowingTable(), torch.randn(2, 9))


def exit_early(_, x):
    for _ in range(3):
        if x.max() < 2:
            break
        x = x / 2
    return x


def is_large(x):
    return bool(x.max() > 5)


def check_in_training_only(module, x):
    if is_large(x / 10):
        raise ValueError("far too large")
    if is_large(x):
        if module.training:
            raise ValueError("too large")
        x = x.clamp(max=5)
    return x.sin()


@pytest.mark.parametrize("function", [exit_early, check_in_training_only])
def test_every_side_that_pytorch_takes_is_in_the_program(function):
    module = Call(function).eval()
    program = gradmesh.export_torch(module, torch.rand(2, 4)).program

    for largest in (1.0, 3, 6, 12, 24):
        x = torch.tensor([[0.5, largest, -1, 0]])
        got = evaluate(program, {}, {"x": x}, training=False).outputs["output"]
        torch.testing.assert_close(got, module(x))


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        (lambda _, x: -x if x.max() > 5 and x.shape[1] > 4 else x + 1, "x.shape[1] > 4"),
        (lambda _, x: x.clamp(max=10.0 if x.shape[1] > 4 else 20.0), "x.shape[1] > 4"),
        (lambda _, x: x.clamp(-6, 6) if x.shape[1] > 1 else x * 1, "x.shape[1] > 1"),
    ],
)
def test_a_branch_on_a_length_that_only_rare_values_show_stays_a_condition(function, condition):
    program = gradmesh.export_torch(Call(function), torch.rand(2, 8)).program

    assert [each.expression for each in program.conditions] == [condition]
