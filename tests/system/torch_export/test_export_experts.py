"""Mixtures of experts run as grouped products, and train as they do in PyTorch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.integrations.moe import use_experts_implementation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from comparisons import DRIFT, assert_close, assert_same_training
from export_models import MESH, OVER_ALL, ROWS, SMALL, Call, Case, randomised, text


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@use_experts_implementation(has_gate=False, has_bias=True)
class PlainExperts(nn.Module):
    """The ids from 3 up choose no expert."""

    def __init__(self, config):
        super().__init__()
        self.act_fn = torch.tanh
        shapes = {"up_proj": (3, 5, 6), "down_proj": (3, 6, 5)}
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.empty(shape)))
            setattr(self, f"{name}_bias", nn.Parameter(torch.empty(shape[:2])))

    def forward(self, hidden_states, top_k_index, top_k_weights):
        total = 0
        for n in range(3):
            hidden = F.linear(hidden_states, self.up_proj[n], self.up_proj_bias[n]).tanh()
            share = (top_k_weights * (top_k_index == n)).sum(1, keepdim=True)
            total = total + share * F.linear(hidden, self.down_proj[n], self.down_proj_bias[n])
        return total


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """The last of the five gated experts is never chosen."""

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(1).topk(2)
        y = self.gated(self.plain(tokens, chosen, weights) + tokens, chosen, weights)
        return (y - tokens).square()

    torch.manual_seed(0)
    config = SimpleNamespace(
        _experts_implementation="eager", num_local_experts=5, hidden_size=6, intermediate_size=7
    )
    parts = {"plain": PlainExperts(config), "gated": GptOssExperts(config)}
    module = randomised(Call(forward, router=nn.Linear(6, 4), **parts))
    splits = {"GATHER": {r"gated\.(gate_up|down)_proj": [*OVER_ALL, "unsharded"]}}
    case = Case(module, {"x": torch.randn(ROWS, 3, 6)}, splits, output="output")
    return case.export(tmp_path_factory.mktemp("experts"))


@pytest.mark.parametrize("options", [(), MESH])
def test_experts_of_each_layout_train_as_in_pytorch(run, layouts, options):
    result = run(layouts.job(3, is_split=bool(options), learning_rate=0.5), *options)

    assert_same_training(result, layouts.train_eagerly(3, learning_rate=0.5))
    nodes = layouts.exported.program.graph.nodes
    assert sum(node.op == "gradmesh.grouped_linear" for node in nodes) == 4
    assert not any(node.mixes_rows for node in nodes)


def test_experts_train_in_mixed_precision(run, layouts):
    job = layouts.job(3, learning_rate=0.5)
    job["train"]["precision"] = "mixed_bfloat16"

    result, want = run(job), layouts.train_eagerly(3, learning_rate=0.5)

    assert_close(result.losses, want.losses, DRIFT["mixed_bfloat16"])
    assert_close(result.weights, want.weights, DRIFT["mixed_bfloat16"])


def test_mixtral_trains_with_its_balancing_loss(run, tmp_path):
    config = transformers.MixtralConfig(
        **SMALL | {"num_hidden_layers": 1},
        num_key_value_heads=2,
        num_local_experts=4,
        output_router_logits=True,
        router_aux_loss_coef=0.5,
    )
    module = randomised(transformers.MixtralForCausalLM(config))
    case = Case(module, text()).export(tmp_path)
    job, want = case.job(3, learning_rate=0.1), case.train_eagerly(3, learning_rate=0.1)

    assert_same_training(run(job), want)
    assert_same_training(run(job, *MESH), want)
    assert_same_training(run(job, *MESH, "--set=train.micro_batch_size=1"), want)


def test_grouped_mm_trains_as_in_pytorch(run, tmp_path):
    def forward(self, x):
        ends = torch.stack([(x[:, 0] > 0).sum(), (x[:, 0] > -100).sum()]).int()
        return F.grouped_mm(self.layer(x), self.weight, offs=ends).square().contiguous()

    module = Call(forward, layer=nn.Linear(3, 4), weight=nn.Parameter(torch.randn(2, 4, 8)))
    case = Case(module, {"x": torch.randn(ROWS, 3)}, output="output").export(tmp_path)

    result = run(case.job(3, learning_rate=0.1))

    assert_same_training(result, case.train_eagerly(3, learning_rate=0.1))


def looping(self, x):
    """Skips the experts that got no token, as most hand-written mixtures of experts do."""
    shares, chosen = self.router.to(torch.float32)(x).softmax(1).topk(2)
    mask, total = F.one_hot(chosen, len(self.experts)).permute(2, 1, 0), torch.zeros_like(x)
    for number in (mask.sum((-1, -2)) > 0).nonzero():
        choice, token = torch.where(mask[number].squeeze(0))
        total.index_add_(0, token, self.experts[number](x[token]) * shares[token, choice, None])
    return (total - x).square()


def test_a_loop_over_the_chosen_experts_trains_as_in_pytorch(run, tmp_path):
    experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(5))
    module = Call(looping, router=nn.Linear(3, 5), experts=experts)
    case = Case(module, {"x": torch.randn(ROWS, 3)}, output="output").export(tmp_path)

    result = run(case.job(3, learning_rate=0.1), *MESH)

    assert_same_training(result, case.train_eagerly(3, learning_rate=0.1))
