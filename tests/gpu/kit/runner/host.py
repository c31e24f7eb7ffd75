"""Builds the environment of the kit's programs, and describes the host for the report."""

import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from .stages import KIT

PACKAGES = [
    "torch",
    "nvidia-cudnn-cu13",
    "nvidia-nccl-cu13",
    "transformers",
    "numpy",
    "pyarrow",
    "pytest",
]
GPU_FIELDS = "name,memory.total,compute_cap,mig.mode.current,compute_mode,driver_version"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def environment() -> dict[str, str]:
    """Programs find the kit's gradmesh and this Python's packages, and no checkout's."""
    path = [Path(sys.executable).parent, KIT / "site/bin", os.environ.get("PATH", os.defpath)]
    return os.environ | {
        "PATH": os.pathsep.join(map(str, path)),
        "PYTHONPATH": str(KIT / "site"),
        # PYTHONOPTIMIZE would strip the helpers' assertions.
        "PYTHONOPTIMIZE": "",
        "PYTHONUNBUFFERED": "1",
        "GRADMESH": str(KIT / "site/bin/gradmesh"),
        "HF_HUB_OFFLINE": "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def _answer(*command: str | Path) -> str:
    try:
        done = subprocess.run(
            command, env=environment(), capture_output=True, text=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown ({error})"
    return "; ".join((done.stdout + done.stderr).strip().splitlines()[-16:])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _field(path: str, name: str) -> str:
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), "unknown")


def facts() -> dict[str, str]:
    return {
        "Kit": KIT.name,
        "Host": f"{platform.node()}, {platform.platform()}",
        "Processor": f"{cores()} cores of {_field('/proc/cpuinfo', 'model name')}",
        "Memory": _field("/proc/meminfo", "MemTotal"),
        "GPUs and driver": _answer("nvidia-smi", f"--query-gpu={GPU_FIELDS}", "--format=csv"),
        "gradmesh": _answer(KIT / "site/bin/gradmesh", "--version"),
        "Python": platform.python_version(),
    } | {package: _version(package) for package in PACKAGES}
