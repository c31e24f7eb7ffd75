"""CMake checks what a target links, but cannot see what its files include."""

import re

import pytest

from harness import ROOT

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


def test_only_ranks_use_libtorch():
    users = {
        path
        for folder in FOLDERS
        for path, name in includes(folder)
        if name.startswith(("torch/", "ATen/", "c10/"))
    }
    assert users
    assert not [path for path in users if not path.startswith("worker/rank/")]
