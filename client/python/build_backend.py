"""Builds the package with setuptools, after generating gradmesh/v1 from the repository's protos."""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from setuptools import build_meta

_HERE = Path(__file__).resolve().parent
_PROTO = _HERE / "../../proto"
_GENERATED = _HERE / "gradmesh/v1"


def build_wheel(*arguments: Any, **options: Any) -> str:
    _generate()
    return str(build_meta.build_wheel(*arguments, **options))


def build_editable(*arguments: Any, **options: Any) -> str:
    _generate()
    return str(build_meta.build_editable(*arguments, **options))


def build_sdist(*arguments: Any, **options: Any) -> str:
    _generate()
    return str(build_meta.build_sdist(*arguments, **options))


def _generate() -> None:
    protos = sorted(str(path.relative_to(_PROTO)) for path in _PROTO.glob("gradmesh/v1/*.proto"))
    if not protos:
        # A source archive has the generated code instead.
        if not _GENERATED.is_dir():
            sys.exit("the folder proto/ is missing; build from a whole checkout of gradmesh")
        return
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [f"--python_out={scratch}", f"--pyi_out={scratch}"]
        subprocess.run([*_protoc(), "-I.", *outputs, *protos], cwd=_PROTO, check=True)
        fresh = Path(scratch, "gradmesh/v1")
        _check_version((fresh / "job_pb2.py").read_text())
        shutil.copy(_PROTO / "operators.txtpb", fresh)
        shutil.copytree(fresh, _GENERATED, dirs_exist_ok=True)


def _protoc() -> list[str]:
    if importlib.util.find_spec("grpc_tools"):
        return [sys.executable, "-m", "grpc_tools.protoc"]
    # A build without isolation may have only the system's.
    if found := shutil.which("protoc"):
        return [found]
    sys.exit("building gradmesh needs protoc; install grpcio-tools, or let pip isolate the build")


def _check_version(code: str) -> None:
    """Generated code refuses to run on a protobuf that is older than its protoc."""
    project = tomllib.loads((_HERE / "pyproject.toml").read_text())["project"]
    oldest = _version(r"protobuf>=([\d.]+)", " ".join(project["dependencies"]))
    generated = _version(r"Protobuf Python Version: ([\d.]+)", code)
    if generated > oldest:
        sys.exit(
            f"this protoc writes code for protobuf {'.'.join(map(str, generated))}, but gradmesh "
            f"must run on {'.'.join(map(str, oldest))}; let pip isolate the build"
        )


def _version(pattern: str, text: str) -> tuple[int, ...]:
    match = re.search(pattern, text)
    return tuple(map(int, match[1].split("."))) if match else ()
