"""A module's random numbers have PyTorch's distributions, and are the same on any mesh."""

from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.distributions import Beta, Categorical, Dirichlet, Exponential, Gamma, Laplace, Normal

import gradmesh
from comparisons import assert_close, assert_same_training
from export_models import BY_INPUTS, BY_OUTPUTS, MESH, ROWS, Call, Case
from inputs import write_jsonl

SAMPLES = 4000
WEIGHTS = torch.tensor([1.0, 0.0, 5.0, 2.0, 0.5])
SEED = 7


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def ones(value=1.0):
    return torch.full((SAMPLES,), value)


def weights():
    return WEIGHTS.expand(SAMPLES, -1)


DRAWS = {
    "rand": lambda: torch.rand(SAMPLES),
    "two_draws": lambda: torch.randn(SAMPLES) - torch.randn_like(ones()),
    "uniform": lambda: ones().uniform_(-3, 2),
    "normal": lambda: torch.normal(ones(2.0), ones(3.0)),
    "normal_in_place": lambda: ones().normal_(-1, 0.5),
    "normal_of_size": lambda: torch.normal(4, 2, (SAMPLES,)),
    "randint": lambda: torch.randint(-2, 5, (SAMPLES,)),
    "low_bits": lambda: torch.randint_like(ones(), 2**40, dtype=torch.int64) % 64,
    "random": lambda: ones().random_(3, 9),
    "randperm": lambda: torch.randperm(SAMPLES) - torch.arange(SAMPLES),
    "bernoulli": lambda: torch.bernoulli(ones(0.2)) + 2 * ones().bernoulli_(0.7),
    "one_class": lambda: torch.multinomial(weights(), 1)[:, 0],
    "third_class": lambda: torch.multinomial(weights(), 3)[:, 2],
    "with_replacement": lambda: torch.multinomial(WEIGHTS, SAMPLES, replacement=True),
    "exponential": lambda: ones().exponential_(3),
    "geometric": lambda: ones().geometric_(0.3),
    "cauchy": lambda: ones().cauchy_(1, 2),
    "log_normal": lambda: ones().log_normal_(1, 0.5),
    "gumbel": lambda: F.gumbel_softmax(weights(), tau=2)[:, 2],
    "rrelu": lambda: F.rrelu(ones(-1.0), 0.1, 0.6, training=True),
    "alpha_dropout": lambda: F.alpha_dropout(ones(), 0.3, training=True).round(decimals=3),
    "laplace": lambda: Laplace(ones(), ones(2.0)).rsample(),
    "small_gamma": lambda: Gamma(ones(0.3), ones(2.0)).rsample(),
    "large_gamma": lambda: Gamma(ones(9.0), ones()).rsample(),
    "beta": lambda: Beta(ones(0.5), ones(2.0)).sample(),
}


def test_draws_have_the_distributions_of_pytorch(run, tmp_path):
    def forward(self, x):
        for name, draw in DRAWS.items():
            getattr(self, name).copy_(draw())
        return self.layer(x)

    module = Call(forward, layer=nn.Linear(1, 1), **{name: ones() for name in DRAWS})
    case = Case(module, {"x": torch.randn(ROWS, 1)}, output="output").export(tmp_path)

    drawn = run(case.job(1, learning_rate=0.1)).weights

    for name, draw in DRAWS.items():
        assert stats.ks_2samp(drawn[name], draw().float(), method="asymp").pvalue > 1e-4, name
    assert sorted(drawn["randperm"] + np.arange(SAMPLES)) == list(range(SAMPLES))
    for name in ("one_class", "third_class", "with_replacement"):
        assert set(drawn[name]) == {0, 2, 3, 4}


def random_bits(key, index):
    """This is RandomBits of common/base/random.h."""
    bits = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB % 2**64
    return bits ^ (bits >> 31)


def engine_uniform(step, node, shape):
    key = SEED
    for index in (*b"dropout", 256, step, node):
        key = random_bits(key, index)
    numbers = [((random_bits(key, n) >> 41) + 0.5) / 2**23 for n in range(np.prod(shape))]
    return torch.tensor(numbers).view(shape)


class Noisy(nn.Module):
    """Draws for each element, for each row, with the rows second, and for the whole batch."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 8), nn.Linear(8, 3)
        self.rand = torch.rand

    def forward(self, x):
        if not self.training:
            return (self.down(self.up(x)) - x).square()
        rows = x.shape[0]
        hidden = self.up(x) * self.rand((rows, 8)) + self.rand((8, rows)).T
        kept = (self.rand((rows, 1)) + 0.7).floor()
        return (self.down(hidden * kept) * self.rand((3,)) - x).square()


@pytest.mark.parametrize(("options", "micro_batch"), [((), 4), (MESH, 6)])
def test_training_is_that_of_pytorch_with_the_keyed_numbers(run, tmp_path, options, micro_batch):
    splits = {"TENSOR_PARALLEL": {r"up\.weight": BY_OUTPUTS, r"down\.weight": BY_INPUTS}}
    case = Case(Noisy(), {"x": torch.randn(ROWS, 3)}, splits, output="output").export(tmp_path)
    job = case.job(3, is_split=bool(options), learning_rate=0.1) | {"seed": SEED}
    job["train"]["micro_batch_size"] = micro_batch

    result = run(job, *options)

    graph = case.exported.program.graph
    nodes = [n for n, node in enumerate(graph.nodes) if node.op == "gradmesh.random"]
    places = ((step, node) for step in count(1) for node in nodes)
    case.module.rand = lambda shape: engine_uniform(*next(places), shape)
    assert_same_training(result, case.train_eagerly(3, learning_rate=0.1))
    assert not options or result.uses["up.weight"] == "TENSOR_PARALLEL"


def test_layers_that_draw_keep_rows_apart_and_train_alike_on_any_mesh(run, tmp_path):
    from timm.layers import drop_path
    from torchvision.ops import stochastic_depth

    def forward(self, x):
        y = self.layers(x.unsqueeze(2)).squeeze(2)
        y = y + stochastic_depth(y, 0.3, "row", self.training) + drop_path(y, 0.3, self.training)
        y = y + stochastic_depth(y, 0.3, "batch", self.training)
        scale = F.softplus(y) + 0.1
        y = Normal(y, scale).rsample() + Exponential(scale).rsample()
        y = y + Gamma(scale, 1.0).rsample() + Dirichlet(scale).rsample()
        chosen = Categorical(y.softmax(1)).sample()
        return y.gather(1, chosen[:, None]) * F.gumbel_softmax(y, hard=True) - x

    layers = nn.Sequential(nn.Conv1d(3, 3, 1), nn.RReLU(inplace=True), nn.FeatureAlphaDropout(0.2))
    case = Case(Call(forward, layers=layers), {"x": torch.randn(ROWS, 3)}, output="output")
    job = case.export(tmp_path).job(3, learning_rate=0.01)

    assert not any(node.mixes_rows for node in case.exported.program.graph.nodes)
    assert_same_training(run(job, *MESH), run(job))


def test_mixup_draws_one_permutation_of_the_global_batch(run, tmp_path):
    def forward(self, x):
        share = Beta(2.0, 2.0).sample()
        mixed = share * x + (1 - share) * x[torch.randperm(x.shape[0])]
        return (self.layer(mixed) - x).square()

    module = Call(forward, layer=nn.Linear(3, 3))
    case = Case(module, {"x": torch.randn(ROWS, 3)}, output="output").export(tmp_path)
    job = case.job(3, learning_rate=0.1)

    assert_same_training(run(job, *MESH), run(job))


def test_the_gradient_of_a_gamma_sample_is_that_of_its_mean_on_average(run, tmp_path):
    def forward(self, x):
        return torch._standard_gamma(self.alpha.expand(x.shape[0], 1000)) + x

    module = Call(forward, alpha=nn.Parameter(torch.tensor([2.0])))
    case = Case(module, {"x": torch.zeros(ROWS, 1)}, output="output").export(tmp_path)

    assert_close(run(case.job(1, learning_rate=1)).weights["alpha"], [1.0], 0.02)


def test_predictions_have_fresh_noise_for_each_row_and_the_same_on_any_mesh(run, tmp_path):
    module = Call(lambda self, x: self.layer(x) + torch.randn_like(x), layer=nn.Linear(1, 1))
    case = Case(module, {"x": torch.zeros(ROWS, 1)}, output="output").export(tmp_path)
    job = case.job(1, learning_rate=0.1)
    job["eval"]["batch_size"] = 4
    trained = run(job)
    data = write_jsonl(tmp_path / "zeros.jsonl", {"x": torch.zeros(10, 1)})

    alone, spread = (run.predict(trained, "--data", data, "--ranks", n) for n in (1, 2))

    assert alone == spread
    assert len({str(row) for row in alone}) == 10


def test_noise_does_not_make_padding_matter():
    module = Call(lambda _, x: x + torch.randn_like(x))
    assert gradmesh.export_torch(module, torch.ones(2, 5, 3)).program.graph.ignores_padding


def drawn_once(self, x):
    if not hasattr(self, "projection"):
        self.projection = torch.randn(3, 3)
    return x @ self.projection


def seeded(self, x):
    torch.default_generator.manual_seed(3)
    return x + torch.rand(3)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (drawn_once, "differs from the module.*projection"),
        (seeded, "differs from the module"),
        (lambda _, x: x + torch.rand(3, generator=torch.Generator()), "generator"),
        (lambda _, x: torch.rand_like(x) * (1 + torch.compiler.is_exporting()), "differs from"),
    ],
)
def test_draws_that_a_program_would_not_repeat_are_refused(forward, message):
    with pytest.raises(gradmesh.ExportError, match=message):
        gradmesh.export_torch(Call(forward), torch.ones(2, 3))
