"""The CUDA build: its machine code, and the cases on the CPU and on as many GPUs as there are."""

import os
import re
import shutil
import subprocess

import pytest

from harness import CASE_NAMES, CASES, GRADMESH, assert_same_training, recorded_answers


def gpu_count():
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    count = len(re.findall(r"^GPU \d+", listing, re.MULTILINE))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if visible is None else min(count, len(re.findall(r"[^,]+", visible)))


def cuobjdump(option):
    cache = (GRADMESH.parents[1] / "CMakeCache.txt").read_text()
    tool = re.search(r"^CMAKE_CUDA_COMPILER:\w+=(.*/)nvcc$", cache, re.MULTILINE)[1] + "cuobjdump"
    command = [tool, option, GRADMESH.with_name("gradmesh-rank")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_kernels_are_built_for_two_generations_and_for_later_ones():
    assert set(re.findall(r"sm_\d+", cuobjdump("--list-elf"))) == {"sm_80", "sm_90"}
    assert "sm_90" in cuobjdump("--list-ptx")


def test_kernels_move_vectors_and_use_no_atomics():
    code = cuobjdump("--dump-ptx")

    assert re.search(r"ld\.global\S*\.v4\.", code)
    assert re.search(r"st\.global\S*\.v4\.", code)
    assert not re.search(r"^\s*(atom|red)\.", code, re.MULTILINE)


@pytest.mark.parametrize("case", CASE_NAMES)
def test_case_on_the_cpu(run, case):
    result = run(CASES / case / "job.yaml", "--mesh", "model=2")

    assert_same_training(result, recorded_answers(case))


@pytest.mark.parametrize(("data", "model"), [(1, 1), (2, 1), (1, 2), (1, 3), (2, 2)])
@pytest.mark.parametrize("case", CASE_NAMES)
def test_case_on_gpus_twice_with_the_same_bits(run, sandbox, case, data, model):
    if gpu_count() < data * model:
        pytest.skip(f"needs {data * model} GPUs")
    del sandbox.environment["CUDA_VISIBLE_DEVICES"]
    sandbox.environment = os.environ | sandbox.environment
    options = ["--mesh", f"data={data},model={model}", "--set", "resources.device=cuda"]

    first, second = (run(CASES / case / "job.yaml", *options) for _ in range(2))

    assert_same_training(first, recorded_answers(case))
    assert first.model_path.read_bytes() == second.model_path.read_bytes()
