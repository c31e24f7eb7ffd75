"""Expressions over the names of variables see every name, and must match one."""

import pytest
import torch
from torch import nn

import gradmesh
from comparisons import assert_close
from harness import assert_mentions
from inputs import write_jsonl
from jobs import BY_ROWS, FROZEN, NUMBER, line_job, loss, make_job, split


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tied_variable_matches_by_its_second_name(run, tmp_path, ranks):
    module = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(5)))
    module[1].weight, module[3].weight = module[0].weight, module[2].weight
    # With inputs of zero there is no gradient, so only the decay moves a weight.
    write_jsonl(tmp_path / "train.jsonl", {"input": [[0, 0]] * 2, "y": [[0, 0]] * 2})
    decay = {"learning_rate": 0.5, "weight_decay": 1, "exclude_from_weight_decay": ["^1"]}
    job = make_job({"input": NUMBER, "y": NUMBER}, [], [loss("mse", "output")]) | {
        "model": gradmesh.export_torch(module, torch.ones(2, 2)).save(tmp_path / "model"),
        "optimizer": {"sgd": decay, "groups": [{"match": "3.weight"} | FROZEN]},
        "layout": split({"1.weight": BY_ROWS}),
    }

    result = run(job, "--mesh", f"model={ranks}")

    want = dict(module.state_dict())
    assert_close(result.weights, want | {"4.weight": want["4.weight"] / 2}, 1e-7)
    assert [shape for _, shape in result.shards("0.weight")] == [(2 // ranks, 2)] * ranks


def test_an_exclusion_that_matches_nothing_is_refused_with_the_nearest_name(run, tmp_path):
    sgd = {"sgd": {"weight_decay": 0.1, "exclude_from_weight_decay": ["kernel", "line/bais"]}}
    for field, optimizer in {
        "optimizer.sgd": sgd,
        "optimizer.groups[0].sgd": {"adam": {}, "groups": [{"match": ".*"} | sgd]},
    }.items():
        message = run.refused(line_job(tmp_path, 1) | {"optimizer": optimizer})

        assert_mentions(message, f"{field}.exclude_from_weight_decay[1]", 'mean "line/bias"')
