"""The machine code of the build for GPUs."""

import re
import subprocess

from harness import ROOT


def cuobjdump(option):
    command = ["cuobjdump", option, ROOT / "build/cuda/bin/gradmesh-rank-cuda"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_kernels_are_built_for_two_generations_and_for_later_ones():
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-elf"))) == {"sm_80", "sm_90"}
    assert "sm_90" in cuobjdump("--list-ptx")


def test_kernels_move_vectors_and_use_no_atomics():
    code = cuobjdump("--dump-ptx")

    assert re.search(r"ld\.global\S*\.v4\.", code)
    assert re.search(r"st\.global\S*\.v4\.", code)
    assert not re.search(r"^\s*(atom|red)\.", code, re.MULTILINE)
