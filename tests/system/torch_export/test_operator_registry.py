"""The operator registry agrees with PyTorch, and its sharding rules hold on real ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparisons import assert_same_training
from export_models import BY_INPUTS, BY_OUTPUTS, ROWS, Call, Case
from gradmesh.torch_export.registry import DEFINITIONS
from gradmesh.v1.operators_pb2 import ShardingRule

ATEN = {name[5:]: each for name, each in DEFINITIONS.items() if name.startswith("aten.")}


def overloads(name):
    packet = getattr(torch.ops.aten, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


@pytest.mark.parametrize("name", [name for name, each in ATEN.items() if each.arguments])
def test_named_arguments_are_those_of_pytorch(name):
    named = list(ATEN[name].arguments)
    schemas = [[each.name for each in op._schema.arguments] for op in overloads(name)]
    assert named in [schema[: len(named)] for schema in schemas]


def test_what_pytorch_calls_pointwise_works_on_shards():
    pointwise = {
        name for name in ATEN if any(torch.Tag.pointwise in op.tags for op in overloads(name))
    }
    assert "sqrt" in pointwise
    others = {name for name in pointwise if ATEN[name].sharding != ShardingRule.ELEMENTWISE}
    # These two also have overloads that reduce.
    assert others == {"max", "min"}


def test_elementwise_operators_stay_inside_a_tensor_parallel_region(run, tmp_path):
    def forward(self, x):
        h = self.up(x)
        positive = h.square() + 0.5
        unary = positive.sqrt() + positive.rsqrt() + positive.log() + positive.reciprocal()
        masked = torch.where((h > 0) & (h.floor() != 1), h.expm1().atan(), h.erfc())
        mixed = torch.lerp(h, unary, self.share).addcmul(masked, x[:, :1]).logaddexp(h)
        return self.down(mixed + F.mse_loss(h, masked, reduction="none"))

    torch.manual_seed(0)
    module = Call(forward, up=nn.Linear(3, 7), down=nn.Linear(7, 1), share=torch.rand(7))
    splits = {"TENSOR_PARALLEL": {r"up\.weight": BY_OUTPUTS, r"down\.weight": BY_INPUTS}}
    case = Case(module, {"x": torch.randn(ROWS, 3)}, splits, output="output").export(tmp_path)

    result = run(case.job(3, is_split=True, learning_rate=0.01), "--mesh", "model=2")

    assert result.uses["up.weight"] == result.uses["down.weight"] == "TENSOR_PARALLEL"
    assert_same_training(result, case.train_eagerly(3, learning_rate=0.01))


def test_a_weight_that_decides_the_mask_of_a_loss_is_not_tensor_parallel(run, tmp_path):
    def forward(self, x):
        return {"loss": self.layer(x).square(), "loss_mask": self.gate(x) > 0}

    torch.manual_seed(0)
    module = Call(forward, layer=nn.Linear(3, 4), gate=nn.Linear(3, 4))
    splits = {"GATHER": {r"gate\.weight": BY_OUTPUTS}}
    case = Case(module, {"x": torch.randn(ROWS, 3)}, splits).export(tmp_path)

    result = run(case.job(2, is_split=True, learning_rate=0.1), "--mesh", "model=2")

    assert result.uses["gate.weight"] == "GATHER"
    assert_same_training(result, run(case.job(2, learning_rate=0.1)))
