"""CMake checks what a target links, but cannot see what its files include."""

import re
import subprocess
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import PurePath

import pytest

from harness import GRADMESH, ROOT

FOLDERS = ["common", "coordinator", "worker", "client/cli"]


def includes(folder):
    for path in (ROOT / folder).rglob("*"):
        if path.suffix in {".h", ".cc", ".cu", ".inc"}:
            for name in re.findall(r'^#include ["<](.+)[">]', path.read_text(), re.MULTILINE):
                yield str(path.relative_to(ROOT)), name


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_only_itself_and_common(folder):
    barred = tuple(f"{other}/" for other in {*FOLDERS, "tests", "bench"} - {folder, "common"})
    assert not [pair for pair in includes(folder) if pair[1].startswith(barred)]


@pytest.mark.parametrize(
    "parent", ["common", "common/compiler", "coordinator", "worker", "worker/rank", "client/cli"]
)
def test_the_parts_of_a_folder_include_each_other_in_no_cycle(parent):
    def part(path):
        return PurePath(path).relative_to(parent).parts[0].removesuffix(".cc").removesuffix(".h")

    needs = defaultdict(set)
    for path, name in includes(parent):
        if name.startswith(f"{parent}/") and part(name) != part(path):
            needs[part(path)].add(part(name))
    # The sorter raises an error that lists a cycle.
    assert len(list(TopologicalSorter(needs).static_order())) > 3


def test_inference_needs_no_trainer():
    assert not [pair for pair in includes("worker/rank/infer") if "rank/train/" in pair[1]]


@pytest.mark.parametrize(
    ("headers", "home"),
    [
        (("torch/", "ATen/", "c10/"), "worker/rank/"),
        (("arrow/", "parquet/"), "worker/data/formats/"),
    ],
)
def test_a_large_library_is_used_in_one_place(headers, home):
    users = {
        path for folder in FOLDERS for path, name in includes(folder) if name.startswith(headers)
    }
    assert users
    assert not [path for path in users if not path.startswith(home)]


@pytest.mark.parametrize(("library", "program"), [("torch", "rank"), ("arrow", "prepare")])
def test_only_one_program_loads_it(library, program):
    loaders = [
        path.name
        for path in GRADMESH.parent.iterdir()
        if f"lib{library}" in subprocess.check_output(["ldd", path], text=True)
    ]
    assert loaders == [f"gradmesh-{program}"]
