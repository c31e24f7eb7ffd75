"""Packs the installed wheel and the tests of the kit into one archive; see run_kit.py."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from deploy.wheel.bundle import Bundle

ROOT = Path(__file__).resolve().parents[2]
MOST_BYTES = 58 << 20
TEST_PROGRAMS = ["gpu_bench", "gpu_kernel_tests", "gpu_nccl_tests"]
SCRIPTS = ["gradmesh", "gradmesh-coordinator", "gradmesh-worker", *TEST_PROGRAMS]
# A GPU host has pyarrow, and the client's other dependencies since transformers needs them too.
DEPENDENCIES = ["grpcio", "protobuf"]
SOURCES = [
    *("bench", "examples", "pyproject.toml"),
    *("tests/cases", "tests/conftest.py", "tests/gpu", "tests/system"),
]
SCRIPT = """#!/usr/bin/env python3
import gradmesh_programs

gradmesh_programs.start("{}")
"""
# Most of the archive is machine code, for which xz has a filter.
XZ = ["xz", "--threads=0", "--block-size=150MiB", "--x86", "--lzma2=preset=6,dict=96MiB,nice=128"]


def fill_site(site: Path, wheel: Path, build: Path, environment: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    options = ["--no-deps", "--no-compile", f"--target={site}"]
    subprocess.run([*pip, *options, str(wheel), *DEPENDENCIES], check=True)
    bundle = Bundle(site / "gradmesh_programs", environment)
    for name in TEST_PROGRAMS:
        bundle.add_binary(build / "tests/gpu" / name, f"bin/{name}")
    bundle.add_licenses()
    # The scripts that pip writes name this host's Python.
    for name in SCRIPTS:
        (site / "bin" / name).write_text(SCRIPT.format(name))
        (site / "bin" / name).chmod(0o755)


def copy_sources(tree: Path) -> None:
    unwanted = shutil.ignore_patterns("__pycache__", "data", "runs", "*.cc", "*.h")
    for name in SOURCES:
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tree / name, ignore=unwanted)
        else:
            shutil.copy(ROOT / name, tree / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["wheel", "build", "environment", "kit"]:
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    kit = arguments.kit
    shutil.rmtree(kit, ignore_errors=True)
    kit.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        fill_site(tree / "site", arguments.wheel, arguments.build, arguments.environment)
        copy_sources(tree)
        shutil.make_archive(str(kit / "kit"), "tar", tree)
    subprocess.run([*XZ, kit / "kit.tar"], check=True)
    shutil.copy(ROOT / "tests/gpu/run_kit.py", kit / "run.py")
    size = sum(path.stat().st_size for path in kit.iterdir())
    print(f"{kit}: {size / 2**20:.1f} MiB")
    if size > MOST_BYTES:
        sys.exit(f"the kit may have only {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
