"""The exporter finds the operators that mix rows, and all are right on any part of a batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradmesh
from comparisons import assert_close, assert_same_training
from export_models import MESH, ROWS, VOCABULARY, Call, Case, assert_gradients, random_ids
from gradmesh.torch_export.conversion.operators import ALLOWED
from gradmesh.torch_export.conversion.row_rules import RULES
from inputs import write_jsonl

SHAPE = (4, 6)
RATE = 1024


def rows(x):
    return x.shape[0]


def numbers(x):
    return torch.arange(rows(x))


def best(x):
    return x[:, :, 0].argmax(1)


def written(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def written_through_views(x):
    y = x * 2
    earlier = y[:, 1]
    y.permute(2, 0, 1)[1:3].mul_(x[:, :, 0])
    y.view(rows(x), -1)[:, 7] += 1
    y.transpose(1, 2).unsqueeze_(1).clamp_(max=1.5)
    return y + earlier.unsqueeze(1)


# Each takes [B, 4, 6], and gives its rows first.
SEPARATE = {
    "reductions": lambda x: x.sum(1) + x.mean(-2) + x.amax(1) + x.std(1) + x.logsumexp(1),
    "reduction before the rows": lambda x: (
        x.transpose(0, 1).sum(0) + x.permute(1, 2, 0).max(0)[0].T
    ),
    "softmax and scans": lambda x: x.softmax(1) + x.cumsum(2) + x.flip(1) + x.roll(1, 2),
    "parts": lambda x: torch.cat([x[:, 1:], *x.chunk(2, 1), F.pad(x, (0, 0, 1, 1))], 1),
    "stack before the rows": lambda x: torch.stack(x.unbind(1)).movedim(1, 0),
    "merged with the rows": lambda x: x.reshape(-1, 6).softmax(1).view(rows(x), 24),
    "interleaved": lambda x: x.transpose(0, 1).reshape(-1, 6).tanh().view(4, -1, 6).transpose(0, 1),
    "repeated": lambda x: x.repeat(2, 1, 1).view(2, -1, 24).sum(0),
    "each repeated": lambda x: x.repeat_interleave(3, dim=0).view(-1, 3, 24),
    "own row": lambda x: x[numbers(x), best(x)],
    "own row, not first": lambda x: x.permute(1, 2, 0)[best(x), :, numbers(x)],
    "write to own row": lambda x: written(x, (numbers(x), best(x)), x[:, 0] * 2),
    "write by mask": lambda x: written(x, x > 0.5, 0),
    "write through views": written_through_views,
    "gather": lambda x: x.gather(1, best(x).view(-1, 1, 1).expand(-1, 1, 6)),
    "scatter": lambda x: x[:, 0].scatter(1, best(x)[:, None], x[:, 1, :1]),
    "table": lambda x: torch.eye(4)[best(x)] + torch.eye(4).index_select(0, best(x)) * x[:, :, 1],
    "one hot": lambda x: F.one_hot(best(x), 6) * x[:, 0],
    "top": lambda x: x.topk(2).values,
    "products": lambda x: x @ x.mT + torch.einsum("bij,bkj->bik", x, x),
    "vectors": lambda x: x @ torch.ones(6) + (torch.ones(4) @ x)[:, :4],
    "rows as columns": lambda x: (torch.ones(3, 6) @ x[:, 0].T).T,
    "tensordot": lambda x: torch.tensordot(torch.ones(2, 4), x, ([1], [1])).transpose(0, 1),
    "made for each row": lambda x: x + torch.ones(rows(x), 1, 1) + torch.eye(4, 6).expand_as(x),
    "squeezed": lambda x: x[:, :1].squeeze()[:, 2],
    "norms": lambda x: F.layer_norm(x, [6]) + F.group_norm(x, 2) + F.instance_norm(x),
    "unit length": lambda x: F.normalize(x, dim=2) * x.norm(dim=1, keepdim=True),
    "windows": lambda x: F.conv1d(x, torch.ones(2, 4, 3)) + F.max_pool1d(x, 3, 1)[:, :2],
    "resized": lambda x: F.interpolate(x.unsqueeze(1), scale_factor=2, mode="bilinear"),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "grouped heads": lambda x: F.scaled_dot_product_attention(
        x.view(-1, 4, 3, 2), *[x[:, :2].reshape(-1, 2, 3, 2)] * 2, enable_gqa=True
    ),
    "losses": lambda x: F.cross_entropy(x[:, 0], best(x), reduction="none", label_smoothing=0.1),
}

MIXING = {
    "mean": lambda x: x - x.mean(0),
    "mean of all": lambda x: x / x.std(),
    "largest": lambda x: x - x.max(),
    "transposed sum": lambda x: x.transpose(0, 2).sum(-1),
    "softmax": lambda x: x.softmax(0),
    "cumsum": lambda x: x.cumsum(0),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "flat roll": lambda x: x.roll(1),
    "slice": lambda x: x[1:],
    "select": lambda x: x[0],
    "index": lambda x: x[best(x) % 2],
    "index_select": lambda x: x.index_select(0, best(x) % 2),
    "gather": lambda x: x.gather(0, (x > 0).long()),
    "write to a row": lambda x: written(x, 0, 1),
    "write by index": lambda x: written(x, best(x) % 2, 1),
    "scatter to one row": lambda x: x[:, 0].scatter(1, torch.zeros(1, 1, dtype=torch.int64), 1),
    "cat": lambda x: torch.cat([x, torch.ones(1, *SHAPE)]),
    "pad": lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    "pairs": lambda x: x[:, 0] @ x[:, 1].T,
    "broadcast pairs": lambda x: x[:, None] - x[None],
    "contraction": lambda x: x[:, 0].T @ x[:, 1],
    "einsum": lambda x: torch.einsum("bij,bik->jk", x, x),
    "torn": lambda x: x.reshape(4, -1, 6),
    "torn when interleaved": lambda x: x.transpose(0, 1).reshape(rows(x), 24),
    "two orders": lambda x: x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1),
    "two views": lambda x: torch.stack([x, x.cos()]).flatten(0, 1).tanh().cumsum(0),
    "repeated columns": lambda x: x[:, 0].T.repeat(2, 3).cumsum(1),
    "number of rows": lambda x: x / rows(x),
    "number of elements": lambda x: x / x.numel(),
    "filled with the number": lambda x: torch.full([rows(x)], rows(x)),
    "position": lambda x: x + numbers(x)[:, None, None],
    "position as a label": lambda x: F.embedding(numbers(x), torch.ones(9, 2)),
    "position in a table": lambda x: torch.ones(9, 2)[numbers(x)],
    "position in another dimension": lambda x: x[numbers(x), numbers(x)],
    "shifted position": lambda x: x[numbers(x) - 1],
    "position among merged rows": lambda x: x.flatten(0, 1)[numbers(x)],
    "eye": lambda x: torch.eye(rows(x)),
    "triangle": lambda x: x[:, 0].tril(),
    "rows as channels": lambda x: F.max_pool2d(x.transpose(0, 1), 3, 1, 1),
    "rows as steps": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3),
    "interleaved dropout": lambda x: F.dropout(x.permute(2, 0, 1).flatten(0, 1)),
    "weighted mean": lambda x: F.cross_entropy(x[:, 0], best(x), weight=torch.arange(6.0)),
}


class Each(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(SHAPE) + 0.5)
        self.parts = nn.ModuleDict(
            {name: Call(lambda _, x, f=f: f(x)) for name, f in functions.items()}
        )

    def forward(self, x):
        # Each gets a tensor of its own, so that no two share a node.
        x = x * self.scale
        return {name: part(x + n / 64) for n, (name, part) in enumerate(self.parts.items())}


class Total(Each):
    def forward(self, x):
        flat = [y.reshape(rows(x), -1) for y in super().forward(x).values()]
        return sum((y.sin() * torch.arange(y.shape[1]).cos()).sum(1) for y in flat)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_every_allowed_operator_has_a_rule():
    assert ALLOWED - RULES.keys() == set()


def test_what_mixes_rows_is_marked():
    graph = gradmesh.export_torch(Each(MIXING), torch.ones(3, *SHAPE)).program.graph
    marked = {node.scope.removeprefix("parts.") for node in graph.nodes if node.mixes_rows}
    assert marked == MIXING.keys()


def test_what_keeps_rows_apart_is_right_on_single_rows(run, tmp_path):
    case = Case(Total(SEPARATE), {"x": torch.randn(ROWS, *SHAPE)}, output="output").export(tmp_path)
    assert [(n.scope, n.op) for n in case.exported.program.graph.nodes if n.mixes_rows] == []
    want = case.train_eagerly(1, 3, learning_rate=RATE)

    # One rank has two rows, and the other has one.
    result = run(case.job(1, 3, learning_rate=RATE), "--ranks", 2)

    assert_close(result.losses, want.losses, 1e-5)
    assert_gradients(result, case, want, RATE)


def test_what_mixes_rows_is_right_on_any_part_of_the_batch(run, tmp_path):
    class Sum(Each):
        def forward(self, x):
            flat = [y.flatten() for y in super().forward(x).values()]
            return sum((y.sin() * torch.arange(y.shape[0]).cos()).mean() for y in flat)

    functions = {name: each for name, each in MIXING.items() if "dropout" not in name}
    case = Case(Sum(functions), {"x": torch.randn(4, *SHAPE)}, output="output")
    # With the usual example of two rows, x[1:] would fix the batch size.
    case.model = gradmesh.export_torch(case.module, torch.randn(3, *SHAPE)).save(tmp_path)
    case.data = write_jsonl(tmp_path / "rows.jsonl", case.columns)
    want = case.train_eagerly(1, 4, learning_rate=RATE)
    job = case.job(1, 4, learning_rate=RATE)
    del job["data"]["eval"], job["eval"]

    for options in (["--ranks=2"], ["--ranks=3", "--set=train.micro_batch_size=1"]):
        result = run(job, *options)

        assert_close(result.losses, want.losses, 1e-5)
        assert_gradients(result, case, want, RATE)


def test_means_are_taken_over_the_global_batch(run, tmp_path):
    def losses(self, x):
        y = self.layer(x.view(-1, 24))
        loss = F.mse_loss(y, x[:, 0]) + 0.3 * y[:, 0].abs().mean() - F.l1_loss(y, x[:, 1]) / 4
        loss += F.kl_div(y.log_softmax(1), x[:, 2].softmax(1), reduction="batchmean")
        loss = self.layer.weight.square().sum() / 10 + loss
        return {"loss": loss, "unused": y.std(0)}

    module = Call(losses, layer=nn.Linear(24, 6))
    case = Case(module, {"x": torch.randn(ROWS, *SHAPE)}).export(tmp_path)

    result = run(case.job(3, learning_rate=0.1), "--ranks", 2)

    assert_same_training(result, case.train_eagerly(3, learning_rate=0.1))


def test_a_ratio_of_sums_and_statistics_of_no_rows_are_right_on_any_mesh(run, tmp_path):
    def ratio(self, x):
        y, mask = x @ self.norm(self.layer(self.prototypes)).T, x[:, :, :1] > 0
        return (y.square() * mask).sum() / mask.sum()

    parts = {"layer": nn.Linear(3, 6, bias=False), "norm": nn.BatchNorm1d(6)}
    module = Call(ratio, prototypes=torch.randn(10, 3), **parts)
    case = Case(module, {"x": torch.randn(ROWS, *SHAPE)}, output="output").export(tmp_path)
    job = case.job(4, learning_rate=0.002)

    assert_same_training(run(job, *MESH), case.train_eagerly(4, learning_rate=0.002))


def test_a_rank_with_no_rows_adds_nothing_even_if_it_divides_by_zero(run, tmp_path):
    def losses(self, x):
        y = self.words(x) + 0 * self.places(torch.arange(x.shape[1]))
        y = self.norm((y / y.norm(dim=-1, keepdim=True)).flatten(0, 1))
        return self.head(y).square().mean()

    tables = {"words": nn.Embedding(VOCABULARY, 4), "places": nn.Embedding(3, 4)}
    module = Call(losses, norm=nn.BatchNorm1d(4), head=nn.Linear(4, 1), **tables)
    case = Case(module, {"x": random_ids(ROWS, 3)}, output="output").export(tmp_path)

    result = run(case.job(3, learning_rate=0.1), *MESH)

    assert_same_training(result, case.train_eagerly(3, learning_rate=0.1))
