"""Decomposed and primitive operators train as in PyTorch, and their row rules hold."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn

import gradmesh
from comparisons import assert_close
from export_models import MESH, ROWS, Call, Case, assert_gradients
from gradmesh.torch_export.comparison.evaluator import evaluate

RATE = 1024
EVERYWHERE = pytest.mark.parametrize("mesh", [(), MESH], ids=["one_rank", "mesh"])


def rows(x):
    return x.shape[0]


def ids(x, count):
    return (x.abs() * 7).long() % count


def definite(x):
    return x @ x.mT + torch.eye(x.shape[-2])


def image(x):
    return x.unsqueeze(1)


def volume(x):
    return x.view(rows(x), 1, 2, 2, 6)


def written(x):
    y = x.tanh() / 2
    y.arcsin_()[:, 0].multiply_(2)
    y.diagonal(0, 1, 2).add_(x[:, :, 0])
    return y * torch.div(x.detach(), 2, out=torch.empty_like(x))


def rotated(x):
    pairs = torch.view_as_complex(x.view(rows(x), 4, 3, 2))
    return torch.view_as_real(pairs * torch.polar(x[..., :3].abs(), x[..., 3:]).conj() * 2j)


def overlapping(x):
    steps_first = x.permute(2, 0, 1).contiguous().transpose(0, 1)
    row, step, feature = steps_first.stride()
    return steps_first.as_strided((rows(x), 2, 4, 4), (row, 2 * step, step, feature))


def siamese(x):
    first, second = torch.cat([x, x.flip(1)]).softmax(1).split(rows(x))
    return first * second


FIRST = torch.tensor([2, 0])
# Each takes [B, 4, 6], and gives its rows first.
SEPARATE = {
    "composite": lambda x: torch.hstack([x.arctan(), x.fliplr()]).nanmean(2, keepdim=True),
    "by_reference": lambda x: x.rot90(1, (1, 2)).renorm(2, 0, 3.0),
    "written": written,
    "order": lambda x: x.sort(1).values.take_along_dim(x.argsort(2), 2) * x.median(1, True)[0],
    "quantile": lambda x: x.quantile(0.3, 2) * x.kthvalue(2).values,
    "search": lambda x: (
        x * (torch.searchsorted(x.cumsum(2).sort()[0], x) + torch.isin(ids(x, 4), FIRST))
    ),
    "indexed": lambda x: x.index_add(1, FIRST, x[:, :2]).index_fill(2, FIRST, 1.0),
    "scattered": lambda x: x.scatter_reduce(2, ids(x, 3), x.sin(), "mean"),
    "grid": lambda x: F.grid_sample(
        image(x), F.affine_grid(x[:, :2, :3], [rows(x), 1, 3, 3], False), align_corners=False
    ),
    "patches": lambda x: F.fold(F.unfold(image(x), 2).sin(), (4, 6), 2),
    "unpooled": lambda x: F.max_unpool2d(*F.max_pool2d(image(x), 2, return_indices=True), 2),
    "resampled": lambda x: F.interpolate(volume(x), (3, 2, 4), mode="trilinear"),
    "antialiased": lambda x: F.interpolate(image(x), (3, 4), mode="bilinear", antialias=True),
    "fourier": lambda x: (
        torch.fft.irfft(torch.fft.rfft(x, 8) ** 2) + torch.fft.fft2(x).real[..., :1]
    ),
    "spectrogram": lambda x: torch.stft(
        x.flatten(1), 8, 4, window=torch.hann_window(8), return_complex=True
    ).abs(),
    "rotated": rotated,
    "solved": lambda x: linalg.solve_triangular(linalg.cholesky(definite(x)), x, upper=False),
    "inverted": lambda x: (
        linalg.solve(definite(x), torch.eye(4)) * definite(x).logdet()[:, None, None]
    ),
    "distances": lambda x: torch.cdist(x[:, 0], torch.eye(6)),
    "special": lambda x: torch.special.log_ndtr(x) * (ids(x, 3).to(torch.uint8) << 2),
    "strided": overlapping,
    "siamese": siamese,
    "flat_index": lambda x: x.flatten(0, 1)[torch.arange(rows(x)) * 4 + ids(x[:, 0, 0], 4)],
    "einsum": lambda x: torch.einsum("aij,kj", x, torch.eye(6).flip(0)),
    "triplet": lambda x: F.triplet_margin_loss(*x.unbind(1)[:3], reduction="none"),
    "margin": lambda x: F.multilabel_margin_loss(x[:, 0], ids(x[:, 1], 5) - 1, reduction="none"),
    "gaussian": lambda x: F.gaussian_nll_loss(x, x.flip(1), x.relu(), True, 0.5, "none"),
    "bilinear": lambda x: F.bilinear(x[:, 0], x[:, 1], torch.arange(72.0).cos().view(2, 6, 6)),
}


def partners(x):
    views = torch.cat([x[:, 0], x[:, 1]])
    scores = views @ views.T
    return scores.diag(rows(x)) + scores.diagonal(-rows(x)).sin()


MIXING = {
    "partners": partners,
    "numbered": lambda x: x[:, 0, :1] * F.one_hot(torch.arange(rows(x)), 2 * rows(x)),
    "ramp": lambda x: x * torch.linspace(-1, 2, rows(x))[:, None, None],
    "triangle": lambda x: x * x[torch.tril_indices(rows(x), rows(x))[1]].cumsum(0).mean(),
    "pairs": lambda x: x * torch.combinations(x[:, 0, 0]).diff().sum(),
    "neighbour": lambda x: x[torch.arange(rows(x)) + -ids(x[:, 0, 0], 2)],
    "counted": lambda x: x * x.detach().histc(6, -2, 2) / 20,
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x.flip(2)),
    "covariance": lambda x: x @ x[:, 0].T.cov().fill_diagonal_(0),
    "uneven_bags": lambda x: F.embedding_bag(
        ids(x, 4).flatten(), x.sum(0), torch.arange(rows(x)) ** 2 // 2, mode="mean", padding_idx=1
    ),
    "by_frequency": lambda x: F.embedding(ids(x, 4), x.sum(0), scale_grad_by_freq=True),
}


class Total(nn.Module):
    """Each function has a parameter of its own, so that a wrong gradient names it."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.scales = nn.ParameterDict({name: torch.rand(4, 6) + 0.5 for name in functions})

    def forward(self, x):
        total = 0
        for name, function in self.functions.items():
            y = function(x * self.scales[name]).reshape(rows(x), -1)
            total = total + (y.sin() * torch.arange(y.shape[1]).cos()).sum(1)
        return total


def exported(functions, directory):
    torch.manual_seed(0)
    return Case(Total(functions), {"x": torch.randn(ROWS, 4, 6)}, output="output").export(directory)


@pytest.fixture(scope="module")
def separate(tmp_path_factory):
    return exported(SEPARATE, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def mixing(tmp_path_factory):
    return exported(MIXING, tmp_path_factory.mktemp("model"))


def assert_one_step(run, case, mesh):
    want = case.train_eagerly(1, learning_rate=RATE)
    job = case.job(1, learning_rate=RATE)
    del job["data"]["eval"], job["eval"]

    result = run(job, *mesh)

    assert_close(result.losses, want.losses, 1e-5)
    assert_gradients(result, case, want, RATE)


@EVERYWHERE
def test_operators_that_keep_rows_apart(run, separate, mesh):
    assert [node.op for node in separate.exported.program.graph.nodes if node.mixes_rows] == []
    assert_one_step(run, separate, mesh)


@EVERYWHERE
def test_operators_that_mix_rows(run, mixing, mesh):
    assert_one_step(run, mixing, mesh)


ONE = torch.tensor([0])
# Each takes three dimensions. The rows must stay apart exactly if they are in one of those listed.
RULES = {
    "sort": (lambda x: x.sort(1).values, {0, 2}),
    "median": (lambda x: x.median(0).values, {1, 2}),
    "quantile": (lambda x: x.quantile(torch.tensor([0.2, 0.7]), 1), {0, 2}),
    "searched_in": (lambda x: torch.searchsorted(x.sort().values, x.contiguous() / 2), {0, 1}),
    "searched_for": (lambda x: torch.searchsorted(torch.arange(3.0), x.contiguous()), {0, 1, 2}),
    "test_elements": (lambda x: torch.isin(ids(x, 50), ids(x * 2, 50)), set()),
    "index_add": (lambda x: x.index_add(1, ONE, x.amax(1, True)), {0, 2}),
    "index": (lambda x: torch.ones(4, 4).index_fill(0, ids(x, 4).flatten(), 2.0), set()),
    "fft": (lambda x: torch.fft.fft2(x).real, {0}),
    "svdvals": (linalg.svdvals, {0}),
    "solve": (lambda x: linalg.solve(definite(x), x[None].expand(2, -1, -1, -1)), {0}),
    "cdist": (lambda x: torch.cdist(x, x.new_ones(3, x.shape[2])), {0, 1}),
    "cdist_second": (lambda x: torch.cdist(x.new_ones(3, x.shape[2]), x), {0, 1}),
    "diag_embed": (lambda x: x.diag_embed(0, 0, 2), {0, 1}),
    "grid_sample": (
        lambda x: F.grid_sample(image(x), torch.stack([x, x], 3), "nearest", align_corners=True),
        {0},
    ),
    "unfold": (lambda x: F.unfold(image(x), 1), {0}),
    "joined": (lambda x: torch.cat([x, x.sin()], 1).chunk(2, 1)[1], {0, 1, 2}),
}


@pytest.mark.parametrize("dimension", [0, 1, 2])
def test_a_part_of_the_rows_gives_that_part_of_the_result(dimension):
    def forward(_, x):
        x = x.view(rows(x), 4, 4).movedim(0, dimension)
        return {name: function(x) for name, (function, _) in RULES.items()}

    x = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))
    program = gradmesh.export_torch(Call(forward), x[:3]).program
    graph, mixed = program.graph, set()
    for node in graph.nodes:
        items = [item for each in node.arguments for item in each.list.items or [each]]
        if node.mixes_rows or any(item.HasField("value") and item.value in mixed for item in items):
            mixed.update(node.results)
    apart = {name for name, value in graph.outputs.items() if value not in mixed}
    assert apart == {name for name, (_, kept) in RULES.items() if dimension in kept}

    whole, part = (evaluate(program, {}, {"x": each}, False).outputs for each in (x, x[2:4]))
    for name in apart:
        want = whole[name].narrow(graph.values[graph.outputs[name]].row_dimension, 2, 2)
        torch.testing.assert_close(part[name], want, msg=name)


def test_a_comparison_in_a_decomposition_becomes_a_condition():
    module = Call(lambda _, x: x.tensor_split(3, 1)[0].sum(1, True))
    program = gradmesh.export_torch(module, torch.ones(2, 7)).program
    assert any("x.shape[1]%3" in each.expression for each in program.conditions)


def test_linear_maps_inside_a_decomposition_are_kept_whole():
    program = gradmesh.export_torch(nn.RNNCell(3, 4), torch.ones(2, 3)).program
    assert [node.op for node in program.graph.nodes].count("gradmesh.linear") == 2
