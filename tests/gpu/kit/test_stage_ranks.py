"""Several ranks train over NCCL. Each has its own GPU if there are enough, and else they share."""

import re

import pytest

from comparisons import recorded_answers
from device import GPUS
from export_models import llama
from exported import SGD, STEPS, exported
from harness import CASES
from interruptions import judge_kill_and_resume


def judge_spread(judge, result, ranks, uses):
    """The job must really have used its ranks, in the ways that the check is about."""
    judge.expect(len(result.rows_by_rank) == ranks, f"it ran on {len(result.rows_by_rank)} ranks")
    judge.expect(all(result.bytes_sent_by_rank), f"ranks sent {result.bytes_sent_by_rank} bytes")
    judge.expect(set(uses) <= set(result.uses.values()), f"its plan has only {result.uses}")
    if GPUS:
        gpus = [rank["gpu"] for rank in result.status["ranks"]]
        judge.note(f"the ranks ran on {', '.join(gpus)}")
        is_apart = len({gpu.partition("#")[0] for gpu in gpus}) == ranks
        judge.expect(is_apart or ranks > GPUS, f"ranks shared {gpus} without need")


def judge_case(device, judge, case, use, data, model):
    first, second = device.twice(CASES / case / "job.yaml", data=data, model=model)

    judge.same_training(first, recorded_answers(case))
    judge.same_bits(second, first)
    judge_spread(judge, first, data * model, [use])


def run_communicator_suite(device, ranks):
    output = device.run_gpu_program("gpu_nccl_tests", ranks, env={"NCCL_DEBUG": "INFO"})

    assert f"ran on {ranks} ranks" in output


def test_the_communicator_suite_on_two_ranks(device):
    run_communicator_suite(device, 2)


@pytest.mark.parametrize(
    ("case", "use", "data", "model"),
    [
        pytest.param("two-heads", "REPLICA", 2, 1, id="all-reduce and batch statistics"),
        pytest.param("recommender", "ROUTE", 1, 2, id="split tables"),
        pytest.param("bilstm", "TENSOR_PARALLEL", 1, 2, id="tensor parallelism"),
    ],
)
def test_two_ranks_twice(device, judge, case, use, data, model):
    judge_case(device, judge, case, use, data, model)


def test_the_doctor_times_two_ranks(device, judge):
    doctor = device.cli("doctor", "--ranks=2", ranks=2)

    judge.note(doctor.stdout)
    assert re.search(r"ok +all-reduce .* among 2 ranks", doctor.stdout)
    if GPUS:
        assert re.search(r"P2P|SHM|NET/", doctor.stdout), "the doctor names no transport of NCCL"


def test_a_split_llama_twice_beside_pytorch(device, judge, tmp_path):
    case = exported(llama, tmp_path)

    first, second = device.twice(case.job(STEPS, is_split=True, **SGD), model=2)

    judge.same_training(first, case.train_eagerly(STEPS, **SGD))
    judge.same_bits(second, first)
    judge_spread(judge, first, 2, case.splits)


def test_a_kill_and_a_resume_on_two_ranks(device, judge):
    judge_kill_and_resume(device, judge, model=2)


def test_the_communicator_suite_on_three_ranks_or_all_gpus(device):
    run_communicator_suite(device, max(3, GPUS))


@pytest.mark.parametrize(
    ("case", "use", "data", "model"),
    [
        pytest.param("wide", "ROUTE", 1, 3, id="three, with uneven and empty shares"),
        pytest.param("conv", "GATHER", 2, 2, id="four, on two axes"),
    ],
)
def test_more_ranks_twice(device, judge, case, use, data, model):
    judge_case(device, judge, case, use, data, model)
