"""Starts gradmesh's programs with the libraries of the PyTorch that this Python would import.

In the wheel, this file is the package `gradmesh_programs`. A fixed run path would not do, because
PyTorch may be in another folder of packages, as in an environment that also sees the system's.
"""

import importlib.util
import os
import sys
from pathlib import Path
from typing import NoReturn

_HERE = Path(__file__).resolve().parent


def cli() -> NoReturn:
    start("gradmesh")


def coordinator() -> NoReturn:
    start("gradmesh-coordinator")


def worker() -> NoReturn:
    start("gradmesh-worker")


def start(name: str) -> NoReturn:
    """Replaces this process with a program of the wheel, which gets the same arguments."""
    torch = _find_torch(name)
    libraries = [str(path) for path in [torch / "lib", *sorted(torch.parent.glob("nvidia/*/lib"))]]
    if inherited := os.environ.get("LD_LIBRARY_PATH"):
        libraries.append(inherited)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(libraries)
    # Open MPI finds its files by these variables, which the host may have set for another copy.
    os.environ.update(dict.fromkeys(["OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX"], str(_HERE)))
    os.environ.pop("OMPI_PRTERUN", None)
    # The wheel has no plug-ins for PMIx, which would say so in the log of every job.
    os.environ["PMIX_MCA_pcompress_base_silence_warning"] = "1"  # noqa: SIM112
    program = str(_HERE / "bin" / name)
    os.execv(program, [program, *sys.argv[1:]])


def _find_torch(name: str) -> Path:
    """Returns the folder of the installed PyTorch, or exits if it is not the linked version.

    LibTorch has no stable binary interface, so no other version will do.
    """
    wanted = (_HERE / "torch-version").read_text().strip()
    spec = importlib.util.find_spec("torch")
    found = "none"
    if spec is not None and spec.origin is not None:
        folder = Path(spec.origin).parent
        for record in folder.parent.glob("torch-*.dist-info"):
            found = record.stem.removeprefix("torch-")
            if found.partition("+")[0] == wanted:
                return folder
    sys.exit(
        f"{name}: this gradmesh needs PyTorch {wanted}, but {sys.executable} has {found}; "
        f"run: pip install torch=={wanted}"
    )


if __name__ == "__main__":
    cli()
