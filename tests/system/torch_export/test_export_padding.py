"""The exporter finds the label that a loss ignores, and whether padding changes the results."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradmesh
from comparisons import assert_close
from export_models import SMALL, VOCABULARY, Call, random_ids
from gradmesh.torch_export.comparison import probes
from inputs import write_jsonl
from jobs import make_job


class Tagger(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.table = nn.Embedding(VOCABULARY, VOCABULARY)
        self.norm = nn.BatchNorm1d(VOCABULARY)
        self.zero = nn.Parameter(torch.zeros(1))

    def forward(self, ids, labels):
        return self.function(self, self.table(ids), ids, labels)


def exported(function, ids=None):
    ids = random_ids(2, 5) if ids is None else ids
    return gradmesh.export_torch(Tagger(function), (ids, ids)).program.graph


def ignored_labels(graph):
    return {v.feature: v.ignored_label for v in graph.values if v.HasField("ignored_label")}


def entropy(x, labels, **options):
    return F.cross_entropy(x.flatten(0, 1), labels.flatten(), **options)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda _, x, ids, y: entropy(x, y), {"labels": -100}),
        (lambda _, x, ids, y: entropy(x, y, ignore_index=0, reduction="none"), {"labels": 0}),
        (lambda _, x, ids, y: F.nll_loss(x.mT, y.int().long(), ignore_index=-1), {"labels": -1}),
        (lambda _, x, ids, y: entropy(x, F.pad(y, (0, 1), value=-100)[:, 1:]), {"labels": -100}),
        (lambda _, x, ids, y: entropy(x, y.masked_fill(ids == 0, -100)), {"labels": -100}),
        (lambda _, x, ids, y: entropy(x[:, :-1], ids[:, 1:], ignore_index=1), {"ids": 1}),
        # The table has no row -100.
        (lambda _, x, ids, y: entropy(x[:, :-1], ids[:, 1:]), {}),
        (lambda _, x, ids, y: entropy(x, y) + entropy(-x, y, ignore_index=3), {}),
    ],
)
def test_ignored_label_is_found_where_it_can_pad(function, expected):
    assert ignored_labels(exported(function)) == expected


def masked_mean(x, ids):
    mask = (ids != 0).unsqueeze(2)
    return (x * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda _, x, ids, y: masked_mean(x, ids), True),
        (lambda _, x, ids, y: x.cumsum(1), True),
        (lambda _, x, ids, y: entropy(x.cumsum(1), y), True),
        (lambda _, x, ids, y: {"x": x.flatten(0, 1), "x_mask": ids.flatten() != 0}, True),
        (lambda _, x, ids, y: x.mean(1), False),
        (lambda _, x, ids, y: x[:, -1], False),
        (lambda _, x, ids, y: x[:, :4].sum(1), False),
        (lambda _, x, ids, y: (x * (ids != 0).unsqueeze(2))[:, -48:].sum(1), False),
        (lambda _, x, ids, y: x.flip(1).cumsum(1).flip(1), False),
        (lambda _, x, ids, y: entropy(x[:, :-1], ids[:, 1:]), False),
        (lambda self, x, ids, y: masked_mean(x, ids) + self.zero * x.mean(1), False),
        (lambda self, x, ids, y: masked_mean(self.norm(x.mT).mT, ids), False),
    ],
)
def test_effect_of_padding_is_measured_even_on_an_example_of_zeros(function, expected):
    graph = exported(function, torch.zeros(2, 5, dtype=torch.int64))
    assert (graph.HasField("ignores_padding"), graph.ignores_padding) == (True, expected)


@pytest.mark.parametrize("extreme", [torch.amax, torch.amin])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_extreme_sees_padding_whatever_the_sign_of_the_example(extreme, sign):
    module = Call(lambda _, x: extreme(x, 1))
    assert not gradmesh.export_torch(
        module, sign * torch.rand(2, 4, 2)
    ).program.graph.ignores_padding


def test_a_float_mask_and_a_wide_slice_of_features_are_no_effect_of_padding():
    class Pooling(nn.Module):
        def forward(self, x, valid):
            shares = (x.mean(2) + (1 - valid) * -1e4).softmax(1)
            return (x * shares.unsqueeze(2)).sum(1)[:, -(2**14) :]

    example = torch.rand(2, 3, 2**14 + 1), torch.ones(2, 3)
    assert gradmesh.export_torch(Pooling(), example).program.graph.ignores_padding


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_pad_value_that_the_module_does_not_mask_has_no_effect(run, tmp_path, ranks):
    module = Call(lambda self, x: self.bag(x).square(), bag=nn.EmbeddingBag(4, 1, padding_idx=0))
    rows = [[2], [3, 2, 3], [3, 3]]
    right = torch.cat([module(torch.tensor([row])) for row in rows]).mean().item()
    write_jsonl(tmp_path / "train.jsonl", {"x": rows})
    model = gradmesh.export_torch(module, torch.tensor([[2, 3]] * 2)).save(tmp_path / "exported")

    for pad_value in (0, 1):
        job = make_job({"x": {"id": {"pad_value": pad_value}}}, [], [{"output": "output"}])
        result = run(job | {"model": model}, f"--ranks={ranks}")

        assert_close(result.losses, [right])
        assert ("groups of equal length" in result.stderr) == (pad_value != 0)


def test_padding_that_cannot_be_measured_is_trusted_only_in_a_stock_model(monkeypatch):
    class LastPosition(transformers.BertModel):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask).last_hidden_state[:, -1]

    monkeypatch.setattr(probes, "MOST_WEIGHTS", 1)
    config = transformers.BertConfig(**SMALL | {"num_hidden_layers": 1})
    example = {"input_ids": random_ids(2, 5), "attention_mask": torch.ones(2, 5, dtype=torch.long)}

    with pytest.warns(UserWarning, match="padding was not measured"):
        stock, own = (
            gradmesh.export_torch(model(config), example).program.graph
            for model in (transformers.BertModel, LastPosition)
        )

    assert not stock.HasField("ignores_padding")
    assert (stock.trains_on_padding, own.trains_on_padding) == (True, False)
    assert (own.HasField("ignores_padding"), own.ignores_padding) == (True, False)


def test_effect_of_padding_is_left_open_without_an_open_length():
    graph = gradmesh.export_torch(nn.Linear(3, 2), torch.ones(2, 3)).program.graph
    assert not graph.HasField("ignores_padding")


@pytest.mark.parametrize(
    ("architecture", "inputs", "expected"),
    [
        ("BertForMaskedLM", ["input_ids", "attention_mask", "labels"], True),
        ("BertForMaskedLM", ["input_ids", "labels"], False),
        ("LlamaForCausalLM", ["input_ids", "labels"], True),
    ],
)
def test_transformers_ignore_padding_if_it_is_masked_or_comes_later(architecture, inputs, expected):
    model = getattr(transformers, architecture)
    module = model(model.config_class(**SMALL | {"num_hidden_layers": 1}))
    ids = random_ids(2, 5)
    example = {name: torch.ones_like(ids) if "mask" in name else ids for name in inputs}

    program = gradmesh.export_torch(module, example).program

    assert ignored_labels(program.graph) == {"labels": -100}
    assert program.graph.ignores_padding == expected
    assert program.graph.trains_on_padding != expected
    needing_zeros = {value.feature for value in program.graph.values if value.needs_zero_padding}
    assert needing_zeros == {"attention_mask"} & {*inputs}
    assert all("<= 16" in condition.expression for condition in program.conditions)
