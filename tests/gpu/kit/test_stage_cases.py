"""The reference cases give Keras's recorded answers on one rank, and repeat bit for bit."""

import pytest

from comparisons import recorded_answers
from harness import CASE_NAMES, CASES


@pytest.mark.parametrize("case", CASE_NAMES)
def test_case_twice(device, judge, case):
    first, second = device.twice(CASES / case / "job.yaml")

    judge.same_training(first, recorded_answers(case))
    judge.same_bits(second, first)
