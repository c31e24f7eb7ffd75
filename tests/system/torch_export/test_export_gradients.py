"""Backward passes that a module writes in Python give the gradients that they give in PyTorch."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import gradmesh
from comparisons import DRIFT, assert_close, assert_same_training
from export_models import MESH, OVER_ALL, ROWS, Call, Case
from harness import assert_mentions

X = torch.ones(2, 3)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def with_backward(backward):
    """Returns an identity whose backward pass is `backward(gradient, x)`."""

    class Changed(Function):
        @staticmethod
        def forward(context, x):
            context.x = x
            return x.view_as(x)

        @staticmethod
        def backward(context, gradient):
            return backward(gradient, context.x)

    return Changed.apply


class Binarize(Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        gradient[context.saved_tensors[0].abs() > 0.4] = 0
        return gradient


class Affine(Function):
    """Has the newer style, a default, several outputs, and gradients that are sums over rows."""

    @staticmethod
    def forward(x, weight, bias, factor=3.0):
        y = x @ weight + bias
        return y, y.argmax(-1), y.exp()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs[:2], output[2])
        context.factor = inputs[3]
        context.mark_non_differentiable(output[1])

    @staticmethod
    def backward(context, of_y, _, of_exp):
        x, weight, exp = context.saved_tensors
        total = (of_y * context.factor + of_exp * exp / x.shape[1]).clamp(-0.02, 0.02)
        return total @ weight.T, x.flatten(0, 1).T @ total.flatten(0, 1), total, None


class Doubled(Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(context, gradient):
        return gradient / 4


REVERSED = with_backward(lambda gradient, x: -0.5 * gradient)
CLIPPED = with_backward(lambda gradient, x: gradient.clamp(-0.004, 0.004))
SHIFTED = with_backward(lambda gradient, x: gradient + 0.01 * x)


def assorted(self, x):
    hidden = checkpoint(self.second, self.first(x), use_reentrant=True)
    hidden.register_hook(lambda gradient: gradient / (gradient.norm(dim=-1, keepdim=True) + 0.5))
    y, chosen, exp = Affine.apply(hidden, Binarize.apply(self.weight) / 4, self.bias)
    y = REVERSED(y) + CLIPPED(exp) + CLIPPED(exp) + SHIFTED(y) + chosen.unsqueeze(-1)
    Doubled.apply(y)
    return (y + hidden).square() / 8


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    torch.manual_seed(0)
    parts = {"first": nn.Linear(3, 4), "second": nn.Linear(4, 4)}
    parts |= {"weight": nn.Parameter(torch.randn(4, 4) / 2), "bias": nn.Parameter(torch.zeros(4))}
    splits = {"GATHER": {"weight": OVER_ALL}}
    case = Case(Call(assorted, **parts), {"x": torch.randn(ROWS, 2, 3)}, splits, output="output")
    return case.export(tmp_path_factory.mktemp("gradients"))


@pytest.mark.parametrize(("options", "micro_batch"), [((), 4), (MESH, 6)])
def test_functions_and_hooks_train_as_in_pytorch(run, case, options, micro_batch):
    job = case.job(3, is_split=bool(options), learning_rate=0.1)
    job["train"]["micro_batch_size"] = micro_batch

    assert_same_training(run(job, *options), case.train_eagerly(3, learning_rate=0.1))
    assert not any(node.mixes_rows for node in case.exported.program.graph.nodes)


def test_functions_train_in_mixed_precision(run, case):
    job = case.job(1, learning_rate=0.1)
    job["train"]["precision"] = "mixed_bfloat16"

    result, want = run(job), case.train_eagerly(1, learning_rate=0.1)

    assert_close(result.weights, want.weights, DRIFT["mixed_bfloat16"])


def through(function):
    return Call(lambda self, x: function(self.layer(x)).square(), layer=nn.Linear(3, 3))


def test_a_linear_backward_pass_may_mix_rows(run, tmp_path):
    centred = with_backward(lambda gradient, x: gradient - gradient.sum(0) / (2 * x.shape[0]))
    module = through(lambda x: CLIPPED(centred(x)) + centred(x).sin())
    case = Case(module, {"x": torch.randn(ROWS, 3)}, output="output").export(tmp_path)
    job, want = case.job(3, learning_rate=0.1), case.train_eagerly(3, learning_rate=0.1)

    assert_same_training(run(job), want)
    assert_same_training(run(job, *MESH), want)
    nodes = case.exported.program.graph.nodes
    assert [node.op for node in nodes if node.mixes_rows] == ["gradmesh.custom_gradient"] * 2


def used_before_its_hook(x):
    y = x.exp()
    x.register_hook(abs)
    return x + y


def with_module_hook():
    layer = nn.Linear(3, 3)
    layer.register_full_backward_hook(lambda *_: None)
    return Call(lambda self, x: self.layer(x), layer=layer)


NOT_LINEAR = "backward pass of Changed, which is not linear in the gradient"


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (through(with_backward(lambda g, x: g / g.norm())), NOT_LINEAR),
        (through(with_backward(lambda g, x: g + g.mean(0) + 1)), NOT_LINEAR),
        (Call(lambda self, x: x * CLIPPED(self.w), w=nn.Parameter(X[0])), NOT_LINEAR),
        (through(with_backward(lambda g, x: torch.autograd.grad(x, x, g))), "uses autograd itself"),
        (through(with_backward(lambda g, x: nn.functional.dropout(g))), "of Changed, with dropout"),
        (through(used_before_its_hook), "registered before its tensor is used"),
        (with_module_hook(), "a module's backward hook"),
        (
            Call(
                lambda self, x: with_backward(lambda g, x: g + self.last.copy_(g[0]))(x * self.w),
                w=nn.Parameter(X[0]),
                last=torch.zeros(3),
            ),
            "stores its gradient",
        ),
    ],
)
def test_a_backward_pass_that_would_be_wrong_is_refused(module, message):
    with pytest.raises(gradmesh.ExportError, match=message):
        gradmesh.export_torch(module, X)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: setattr(graph.nodes[0], "op", "aten.from_file.default"), "aten.from_file"),
        (lambda graph: setattr(graph.nodes[0], "op", "gradmesh.lookup"), "gradmesh.lookup"),
        (lambda graph: setattr(graph.nodes[0].arguments[0], "value", 99), "reads a value"),
        (lambda graph: graph.outputs.clear(), "one output for each"),
        (lambda graph: graph.values[0].ClearField("feature"), "must start with"),
    ],
)
def test_a_damaged_backward_graph_is_refused(run, tmp_path, case, damage, message):
    program = type(case.exported.program)()
    program.CopyFrom(case.exported.program)
    damage(next(node.backward for node in program.graph.nodes if node.backward.nodes))
    (tmp_path / "model.gmp").write_bytes(program.SerializeToString())
    job = case.job(1)

    refusal = run.refused(job | {"model": job["model"] | {"program": tmp_path / "model.gmp"}})

    assert_mentions(refusal, "backward graph", message)
