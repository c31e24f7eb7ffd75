"""Tests the checkout's build for GPUs, and its machine code."""

import re
import subprocess

import pytest

from comparisons import assert_same_training, recorded_answers
from harness import CASES, ROOT

PROGRAMS = ROOT / "build/cuda/bin"


def cuobjdump(option):
    command = ["cuobjdump", option, PROGRAMS / "gradmesh-rank-cuda"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("rank", ["gradmesh-rank", "gradmesh-rank-cuda"])
def test_a_rank_loads_our_blas_and_then_the_libtorch_that_it_was_compiled_for(rank):
    loaded = subprocess.check_output(["ldd", PROGRAMS / rank], text=True)

    assert loaded.index("libgradmesh_blas") < loaded.index("libtorch_cpu")
    assert ("libtorch_cuda" in loaded) == rank.endswith("cuda")
    for name in ["libtorch_cpu.so", "libc10.so", "libgomp.so.1"]:
        assert "-packages/torch/lib/" in re.search(rf"{name} => (.*)", loaded)[1]


def test_it_trains_without_being_installed(run, sandbox):
    sandbox.programs = PROGRAMS

    result = run(CASES / "conv/job.yaml", "--ranks", 2)

    assert_same_training(result, recorded_answers("conv"))


def test_kernels_are_built_for_two_generations_and_for_later_ones():
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-elf"))) == {"sm_80", "sm_90"}
    assert "sm_90" in cuobjdump("--list-ptx")


def test_kernels_move_vectors_and_use_no_atomics():
    code = cuobjdump("--dump-ptx")

    assert re.search(r"ld\.global\S*\.v4\.", code)
    assert re.search(r"st\.global\S*\.v4\.", code)
    assert not re.search(r"^\s*(atom|red)\.", code, re.MULTILINE)
