"""A Program runs at sizes that its example does not have, and computes what the module does."""

import builtins
import math
from math import sqrt

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradmesh
from comparisons import assert_close, assert_same_training
from export_models import IGNORED, MESH, ROWS, VOCABULARY, Call, Case, random_ids, randomised, text
from harness import assert_mentions
from inputs import write_jsonl

SGD = {"learning_rate": 0.05, "momentum": 0.9}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_trains_as_in_pytorch(run, case):
    want = case.train_eagerly(3, **SGD)
    for mesh in ((), MESH):
        assert_same_training(run(case.job(3, **SGD), *mesh), want)


def export(case, example, folder):
    """Exports the case from an example that has other sizes than its data."""
    case.model = gradmesh.export_torch(case.module, example).save(folder)
    case.data = write_jsonl(folder / "rows.jsonl", case.columns)
    return case


class RealSizes(nn.Module):
    """Computes with the sizes of an image in each of Python's ways."""

    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, 4, 2, 2), nn.Parameter(torch.randn(1, 4, 3, 3))
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        assert x.shape[2:] == x[:, 0].shape[1:], f"{x.size(0):d} rows of {x.shape}"
        x = self.patches(x)
        if x.shape[2:] == self.positions.shape[2:]:
            x = x + self.positions
        else:
            x = x + F.interpolate(self.positions, x.shape[2:], mode="bicubic")
        tokens = x.flatten(2)
        count = tokens.shape[2]
        side = int(count**0.5)
        x = F.interpolate(tokens[..., : side * side].view(len(x), 4, side, side), scale_factor=1.3)
        x = x.reshape(int(x.shape[0]), 4, -1)[..., : math.ceil(count / 3)]
        scale = math.log(count, 3) / math.sqrt(x.shape[2]) + float(side) / sqrt(count)
        pooled = x.sum(2) * scale / (round(count * 0.37) + math.floor(math.log2(count)))
        return {"loss": self.head(pooled).square().mean()}


def test_real_valued_sizes_and_pythons_functions_follow_the_data(run, tmp_path):
    case = Case(RealSizes(), {"x": torch.randn(ROWS, 1, 11, 14)})
    export(case, torch.randn(2, 1, 6, 6), tmp_path)

    assert_trains_as_in_pytorch(run, case)
    assert (builtins.len.__module__, math.sqrt is sqrt) == ("builtins", True)
    assert not {"int", "float"} & globals().keys()


class NextToken(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix
        self.embedding, self.head = nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY)

    def forward(self, input_ids, labels):
        logits = self.head(self.mix(self.embedding(input_ids)))
        loss = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], ignore_index=IGNORED)
        return {"loss": loss, "logits": logits}


def in_chunks(x):
    """Sums over the earlier positions, first inside chunks of four and then across them."""
    length = x.shape[1]
    padding = (4 - length % 4) % 4
    chunks = F.pad(x, (0, 0, 0, padding)).view(len(x), -1, 4, 4).cumsum(2)
    totals = chunks[:, :, -1:]
    x = (chunks + totals.cumsum(1) - totals).flatten(1, 2).tanh()
    return x[:, :length] if padding > 0 else x


def in_a_loop(x):
    states = [torch.zeros_like(x[:, 0])]
    for position in range(x.shape[1]):
        states.append((x[:, position] + states[-1] / 2).tanh())
    return torch.stack(states[1:], 1)


def next_token(mix, folder):
    columns = {name: rows for name, rows in text().items() if name != "attention_mask"}
    example = {name: random_ids(2, 4) for name in columns}
    return export(Case(NextToken(mix), columns), example, folder)


def test_example_of_one_whole_chunk_trains_on_any_length(run, tmp_path):
    assert_trains_as_in_pytorch(run, next_token(in_chunks, tmp_path))


def test_loop_over_the_length_takes_rows_up_to_its_unrolled_length(run, tmp_path):
    case = next_token(in_a_loop, tmp_path)
    assert_trains_as_in_pytorch(run, case)

    write_jsonl(tmp_path / "rows.jsonl", {name: [random_ids(33)] for name in case.columns})
    line = f"the loop at test_export_sizes.py:{in_a_loop.__code__.co_firstlineno + 2},"
    assert_mentions(run.refused(case.job(1)), "shape[1] <= 32", line, "shape[1] = 33")


def test_loop_whose_result_depends_on_later_positions_keeps_its_length():
    module = Call(lambda _, x: in_a_loop(x)[:, -1])
    conditions = gradmesh.export_torch(module, torch.randn(2, 4, 3)).program.conditions
    assert [each.expression for each in conditions] == ["x.shape[1] == 4"]


def test_row_that_outgrows_a_table_of_positions_is_refused_before_the_first_step(run, tmp_path):
    def forward(self, x):
        return self.positions(torch.arange(x.shape[1]) + 2)[:, 0] * x

    module = Call(forward, positions=nn.Embedding(10, 1))
    case = Case(module, {"x": [torch.ones(n) for n in (3, 3, 8)]}, output="output").export(tmp_path)
    assert len(run(case.job(1)).losses) == 1

    write_jsonl(tmp_path / "rows.jsonl", {"x": [torch.ones(n) for n in (3, 3, 9)]})
    assert_mentions(run.refused(case.job(1)), "x.shape[1] <= 8", "10 rows of positions.weight")


def test_swin_of_two_stages_trains_at_another_size(run, tmp_path):
    sizes = {"patch_size": 2, "embed_dim": 4, "window_size": 2, "drop_path_rate": 0.0}
    config = transformers.SwinConfig(image_size=16, depths=[2, 1], num_heads=[1, 2], **sizes)
    columns = {"pixel_values": torch.randn(ROWS, 3, 24, 32), "labels": torch.randint(2, (ROWS,))}
    case = Case(randomised(transformers.SwinForImageClassification(config)), columns)
    example = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.arange(2)}

    assert_trains_as_in_pytorch(run, export(case, example, tmp_path))


def test_sizes_that_grow_from_layer_to_layer_are_fixed_at_the_examples():
    def forward(_, x):
        for window in range(3, 12):
            x = F.pad(x, (x.shape[1] % window, x.shape[1] // window))
        return x

    program = gradmesh.export_torch(Call(forward), torch.randn(2, 9)).program
    (feature,) = (value for value in program.graph.values if value.feature)
    assert [(size.symbol, size.size) for size in feature.shape] == [("B", 1), ("", 9)]


def off_diagonal(self, x):
    rows, y = len(x), self.layer(x)
    others = (y @ y.T).flatten()[1:].view(rows - 1, rows + 1)[:, :-1].reshape(rows, rows - 1)
    return others.logsumexp(1).mean()


def hardest_three(self, x):
    assert len(x) >= 3
    y = self.layer(x)
    return (y @ y.T).topk(3).values.mean()


@pytest.mark.parametrize(("forward", "rows"), [(off_diagonal, 2), (hardest_three, 4)])
def test_module_that_needs_several_rows_is_exported(run, tmp_path, forward, rows):
    case = Case(Call(forward, layer=nn.Linear(3, 3)), {"x": torch.randn(ROWS, 3)}, output="output")
    export(case, torch.randn(rows, 3), tmp_path)
    want = case.train_eagerly(3, **SGD)

    assert_close(run(case.job(3, **SGD)).losses, want.losses)


def test_result_that_rounding_decides_is_not_compared_but_the_others_are():
    def forward(self, x, sign):
        # The two forms are equal but for rounding, which the large factor then magnifies.
        y = x / 3 if torch.compiler.is_compiling() else x * (1 / 3) * 7 / 7
        return {"chaotic": (y * 1e7).sin(), "plain": x * sign}

    with pytest.warns(UserWarning, match=r"not compared.*rounding"):
        gradmesh.export_torch(Call(lambda self, x: forward(self, x, 1)), torch.rand(2, 30))
    wrong = Call(lambda self, x: forward(self, x, 1 + torch.compiler.is_compiling()))
    with pytest.raises(gradmesh.ExportError, match=r"differs from the module.*'plain'"):
        gradmesh.export_torch(wrong, torch.rand(2, 30))
