"""The sweep over architectures gives true verdicts, and survives the trials that it runs."""

import copy
import os
import signal
import time
from dataclasses import replace

import pytest

from bench.architectures.cases import Case, Outcome, Verdict, append_outcome, read_outcomes
from bench.architectures.processes import Limits, run_trials
from bench.architectures.tiny_model import make_problem
from bench.architectures.training import largest_difference, train_in_pytorch
from bench.architectures.trial import Settings, try_case
from python_client import home  # noqa: F401


def test_a_model_that_gradmesh_trains_is_right(home):  # noqa: F811
    settings = Settings(eager_only=False, ranks=2, least_layers=1, verbose=False)

    *_, outcome = try_case(settings, Case("image", "resnet"), home)

    assert outcome.verdict == Verdict.RIGHT, outcome.reason


def test_the_comparison_notices_a_loss_or_a_weight_that_is_off():
    problem = make_problem(Case("causal", "gemma2"), least_layers=1)
    want = train_in_pytorch(problem, rate=0.05)
    untrained, name = problem.model, "model.layers.1.mlp.up_proj.weight"
    moved = copy.deepcopy(want.state)
    moved[name] += 0.02 * (moved[name] - untrained.state_dict()[name])

    assert untrained.config.layer_types == ["sliding_attention", "full_attention"]
    assert largest_difference(untrained, want, train_in_pytorch(problem, rate=0.05)).size == 0
    for wrong, place in [
        (replace(want, state=moved), name),
        (replace(want, losses=[*want.losses[:3], want.losses[3] * 1.0002]), "the evaluation"),
        (replace(want, losses=[float("nan")] * 4), "step 1"),
    ]:
        difference = largest_difference(untrained, want, wrong)
        assert difference.size > 1
        assert place in difference.place


def misbehave(case, folder):
    yield Outcome(Verdict.CRASHED, "in the job")
    match case.model_type:
        case "hangs":
            time.sleep(600)
        case "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        case "grows":
            with pytest.raises(MemoryError):
                bytearray(2**31)
    yield Outcome(Verdict.RIGHT, "done")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_trials_are_held_to_their_limits_and_recorded(tmp_path):
    results = tmp_path / "results.jsonl"
    for names, seconds in ((["dies", "grows"], 600), (["hangs"], 2)):
        cases = [Case("causal", name) for name in names]
        for case, outcome in run_trials(misbehave, cases, Limits(2, seconds, gibibytes=1)):
            append_outcome(results, case, outcome)

    reasons = {case.model_type: each.reason for case, each in read_outcomes(results).items()}
    assert reasons.pop("hangs").startswith("over the limit of 2 s")
    assert reasons == {"dies": "the process died with status -9, in the job", "grows": "done"}
