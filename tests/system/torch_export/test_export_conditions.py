"""A Program keeps what its trace assumed about lengths, and a job checks that against its data."""

import json
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradmesh
from comparisons import assert_close
from export_models import Call
from harness import assert_mentions
from inputs import write_jsonl


def conditions(function, length=6):
    program = gradmesh.export_torch(Call(lambda _, x: function(x)), torch.ones(2, length)).program
    return [condition.expression for condition in program.conditions]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * 2 if x.shape[1] > 8 else x, ["x.shape[1] <= 8"]),
        (lambda x: x if x.shape[1] % 2 else -x, ["x.shape[1]%2 == 0"]),
        (lambda x: x if x.shape[1] == 9 else -x, ["x.shape[1] != 9"]),
        (lambda x: -x if x.shape[1] == 1 else x, ["x.shape[1] != 1"]),
        (lambda x: x * (x.shape[1] > 4), ["x.shape[1] > 4"]),
        (lambda x: math.prod(x[:, i] for i in range(x.shape[1])), ["x.shape[1] == 6"]),
        (lambda x: x if x.shape[1] / 4 > 1 else -x, ["truediv(x.shape[1], 4) > 1.0"]),
        (lambda x: x * math.sin(x.shape[1]), ["x.shape[1] == 6"]),
        (lambda x: x[:, :4].sum(1) / x[:, :4].shape[1], ["x.shape[1] >= 4"]),
        (lambda x: x + torch.arange(50.0)[: x.shape[1]], ["x.shape[1] <= 50"]),
        (lambda x: x.squeeze().softmax(-1), ["x.shape[1] > 1"]),
        # The second branch follows from the slice, so PyTorch itself has no guard for it.
        (lambda x: x[:, :4].sum(1) * (2 if x.shape[1] > 2 else 3), ["x.shape[1] > 2"]),
        # No comparison would show the effect of these branches.
        (lambda x: x if x.shape[1] > 3 else x.clamp(max=1e9), ["x.shape[1] > 3"]),
        (lambda x: x.detach() if x.shape[1] > 8 else x, ["x.shape[1] <= 8"]),
        # PyTorch's own functions need these.
        (lambda x: x.topk(3).values, ["x.shape[1] >= 3"]),
        (lambda x: F.conv1d(x[:, None], torch.ones(2, 1, 4)), ["x.shape[1] >= 4"]),
        (lambda x: F.pad(x, (2, 2), "reflect"), ["x.shape[1] > 2"]),
        (lambda x: torch.cat([x, torch.zeros(len(x), 90 - x.shape[1])], 1), ["x.shape[1] <= 90"]),
        # The following traces are right for every length.
        (lambda x: x[:, -8:] if x.shape[1] > 8 else x, []),
        (lambda x: x[:, -4:] if x.shape[1] > 4 else x, []),
        (lambda x: x[torch.arange(x.shape[0]), :8].sum(1), []),
        (lambda x: x.sum(1) / math.sqrt(int(x.shape[1])), []),
        (lambda x: x[:, :4].sum(1) + x[:, None, :8].sum((1, 2)) + x[:, 2:].sum(1), []),
        (lambda x: x[:, 1:, None] * torch.full([x.shape[1] - 1] * 2, 2.0).triu(), []),
        (lambda x: x.cumsum(1) if x.shape[1] > 1 else x, []),
        (lambda x: F.conv1d(x[:, None], torch.ones(2, 1, 3), padding=1).mT.reshape(-1, 2), []),
    ],
)
def test_conditions_are_those_that_the_result_depends_on(function, expected):
    assert conditions(function) == expected


def test_a_condition_publishes_neither_source_nor_values():
    def place(function):
        module = Call(lambda _, x: function(x))
        return gradmesh.export_torch(module, torch.ones(2, 6)).program.conditions[0].place

    assert re.fullmatch(r"test_export_conditions\.py:\d+", place(lambda x: x * (x.shape[1] > 4)))
    assert place(lambda x: x.squeeze().softmax(-1)) == "what it computes at a length of 1"


def test_branch_for_a_single_row_is_refused_unless_it_changes_nothing():
    with pytest.raises(gradmesh.ExportError, match=r"any number of rows.*B > 1 at test_export_c"):
        conditions(lambda x: x * 2 if x.shape[0] > 1 else x)
    assert conditions(lambda x: x * 1 if x.shape[0] > 1 else x) == []


class Recent(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))

    def forward(self, x):
        if x.shape[1] > 4:
            x = x[:, -4:] * 2
        return (x * self.w).sum(1)


def job_for(module, example, folder, **columns):
    return {
        "data": {
            "train": write_jsonl(folder / "rows.jsonl", columns),
            "features": {name: {"number": {}} for name in columns},
        },
        "model": gradmesh.export_torch(module, example).save(folder),
        "losses": [{"output": "output"}],
        "optimizer": {"sgd": {"learning_rate": 1e-12}},
        "train": {"steps": 1},
    }


@pytest.mark.parametrize("ranks", [1, 2])
def test_data_that_takes_the_examples_branch_trains_and_other_data_is_refused(run, tmp_path, ranks):
    long = [1, 2, 3, 4, 5, 6]
    job = job_for(Recent(), torch.ones(2, 5), tmp_path, x=[long, long])
    assert_close(run(job, "--ranks", ranks).losses, [2 * (3 + 4 + 5 + 6)])

    job = job_for(Recent(), torch.ones(2, 3), tmp_path, x=[long, long])
    message = run.refused(job, "--ranks", ranks)
    assert_mentions(message, "x.shape[1] <= 4", "x.shape[1] = 6")
    assert f"test_export_conditions.py:{Recent.forward.__code__.co_firstlineno + 1}," in message
    assert str(tmp_path.parent) not in message.partition("because")[2]


def test_example_that_is_shorter_than_a_window_trains_on_longer_rows(run, tmp_path):
    module = Call(lambda self, x: self.w((x[:, -4:] if x.shape[1] > 4 else x).sum(1, True)))
    module.w = nn.PReLU()
    job = job_for(module, torch.ones(2, 3), tmp_path, x=[[1, 2, 3, 4, 5, 6], [1, 1]])
    assert_close(run(job, "--ranks", 2).losses, [(3 + 4 + 5 + 6 + 1 + 1) / 2])


def test_short_row_is_refused_since_it_may_run_without_a_longer_one(run, tmp_path):
    job = job_for(Recent(), torch.ones(2, 5), tmp_path, x=[[1] * 7, [1] * 3])
    assert_mentions(run.refused(job), "x.shape[1] > 4", "lengths are from 3 to 7")


def test_size_that_tracing_has_fixed_is_refused_with_its_line(run, tmp_path):
    module = Call(lambda _, x: x.sum(1) / math.factorial(x.shape[1]))
    job = job_for(module, torch.ones(2, 4), tmp_path, x=[[1] * 9] * 2)
    assert_mentions(
        run.refused(job), "x.shape[1] == 4", "test_export_conditions.py:", "x.shape[1] = 9"
    )


def test_condition_on_two_lengths_is_checked_for_each_pair(run, tmp_path):
    class Pair(Recent):
        def forward(self, x, y):
            return (x.sum(1) if x.shape[1] >= y.shape[1] else y.sum(1)) * self.w

    example = torch.ones(2, 5), torch.ones(2, 3)
    equal = job_for(Pair(), example, tmp_path, x=[[1], [1, 2, 4]], y=[[9], [9, 9, 9]])
    assert_close(run(equal).losses, [(1 + 7) / 2])

    crossing = job_for(Pair(), example, tmp_path, x=[[1, 1], [1] * 4], y=[[1] * 3, [1]])
    assert_mentions(run.refused(crossing), "x.shape[1] = 2", "y.shape[1] = 3")


def test_prediction_and_evaluation_check_the_conditions_too(run, tmp_path):
    trained = run(job_for(Recent(), torch.ones(2, 3), tmp_path, x=[[1, 2], [1, 2, 3]])).directory
    fitting = write_jsonl(tmp_path / "fitting.jsonl", {"x": [[1, 2, 3, 4]]})
    long = write_jsonl(tmp_path / "long.jsonl", {"x": [[1, 2, 3, 4, 5, 6]]})

    assert json.loads(run.cli("predict", trained, "--data", fitting).stdout) == {"output": 10}
    for command in ("predict", "eval"):
        assert "x.shape[1] <= 4" in run.cli(command, trained, "--data", long, expect=2).stderr


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("(x.shape[1] < 2 or x.shape[1] > 2) and B >= 1", "x.shape[1] = 2"),
        ("B > 1", "B = 1"),
        ("z.shape[1] > 1", "no size of an input"),
        ("x.shape[1] >", "x.shape[1] = 3"),
    ],
)
def test_conditions_of_any_program_file_are_checked(run, tmp_path, expression, complaint):
    job = job_for(Recent(), torch.ones(2, 3), tmp_path, x=[[1], [1, 2, 3]])
    path = tmp_path / "model.gmp"
    program = gradmesh.v1.program_pb2.Program.FromString(path.read_bytes())
    program.conditions.add(expression=expression, place="here")
    path.write_bytes(program.SerializeToString())

    assert complaint in run.refused(job)


def test_job_resumes_after_the_line_of_a_condition_has_moved(run, tmp_path):
    job = job_for(Recent(), torch.ones(2, 3), tmp_path, x=[[1, 2, 3]])
    folder = run(job).directory
    path = tmp_path / "model.gmp"
    program = gradmesh.v1.program_pb2.Program.FromString(path.read_bytes())
    program.conditions[0].place = "elsewhere"
    path.write_bytes(program.SerializeToString(deterministic=True))

    resumed = run(job | {"train": {"steps": 2}}, "--resume", out=folder)

    assert_close(resumed.losses, [6, 6])


def test_lengths_that_a_loss_needs_equal_are_checked():
    module = type("Tagger", (nn.Module,), {"forward": lambda _, x, y: F.cross_entropy(x, y)})()
    example = {"x": torch.randn(2, 3, 4, 5), "y": torch.ones(2, 4, 5, dtype=torch.int64)}
    found = {each.expression for each in gradmesh.export_torch(module, example).program.conditions}
    assert found >= {"x.shape[2] == y.shape[1]", "x.shape[3] == y.shape[2]"}


def test_pooling_takes_sizes_that_its_windows_do_not_fit():
    module = nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(2))
    program = gradmesh.export_torch(module, torch.ones(2, 1, 8, 8)).program
    assert [c.expression for c in program.conditions if "%" in c.expression] == []
