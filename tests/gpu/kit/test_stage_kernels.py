"""Runs the C++ suites on one GPU, each kernel test in its own process as CUDA errors persist."""

import re
import subprocess
from contextlib import suppress

import pytest

from harness import GRADMESH


def kernel_tests():
    """Returns the tests' names, or else a pattern for all, so that the program reports why."""
    names = []
    with suppress(OSError, subprocess.SubprocessError):
        command = [GRADMESH.with_name("gpu_kernel_tests"), "--gtest_list_tests"]
        listing = subprocess.check_output(command, text=True, timeout=30)
        for suite, tests in re.findall(r"^(\S+\.).*\n((?:  .*\n)+)", listing, re.MULTILINE):
            names += [suite + line.split()[0] for line in tests.splitlines()]
    return names or ["*"]


@pytest.mark.parametrize("name", kernel_tests())
def test_kernels(device, name):
    output = device.run_gpu_program("gpu_kernel_tests", f"--gtest_filter={name}")

    if skipped := re.search(r": Skipped\n(.*)", output):
        pytest.skip(skipped[1])
    assert re.search(r"\[  PASSED  \] [1-9]", output), output


def test_the_communicator_suite_on_one_rank(device):
    output = device.run_gpu_program("gpu_nccl_tests", 1, env={"NCCL_DEBUG": "INFO"})

    assert "ran on 1 ranks" in output
