"""Builds the full wheel, by adding the programs of a CUDA build to the Python client's wheel."""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from deploy.wheel.bundle import Bundle

# PyPI has the same limit on a file's size.
MOST_BYTES = 100_000_000
_OPEN_MPI_PROGRAMS = ["mpirun", "prted", "prterun"]
_OPEN_MPI_FILES = [
    "etc/openmpi-mca-params.conf",
    "share/openmpi/help-*.txt",
    "share/pmix/help-*.txt",
    "share/prte/help-*.txt",
]
# The rank loads oneDNN by name, so no program lists it.
_LOADED_LIBRARIES = ["libdnnl.so.3"]
# Open MPI links these libraries, though gradmesh uses none of the transports that call them. They
# are renamed so that NCCL loads the host's copies: ours have no drivers, and would find no RDMA
# device.
_RDMA_LIBRARIES = ["libefa.so.1", "libfabric.so.1", "libibverbs.so.1", "librdmacm.so.1"]
_SCRIPTS = """[console_scripts]
gradmesh = gradmesh_programs:cli
gradmesh-coordinator = gradmesh_programs:coordinator
gradmesh-worker = gradmesh_programs:worker
"""


def add_programs(package: Path, installed: Path, environment: Path) -> Bundle:
    bundle = Bundle(package, environment)
    for path in [*installed.glob("bin/*"), *installed.glob("lib/*")]:
        bundle.add_binary(path, str(path.relative_to(installed)))
    for name in _OPEN_MPI_PROGRAMS:
        bundle.add_binary(environment / "bin" / name, f"bin/{name}")
    for name in _LOADED_LIBRARIES:
        bundle.add_binary(environment / "lib" / name, f"lib/{name}")
    for pattern in _OPEN_MPI_FILES:
        for path in environment.glob(pattern):
            bundle.add_file(path, str(path.relative_to(environment)))
    bundle.make_private(_RDMA_LIBRARIES)
    bundle.add_licenses()
    shutil.copytree(installed / "share", package / "share", dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_name("launcher.py"), package / "__init__.py")
    return bundle


def replace_once(path: Path, old: str, new: str) -> None:
    text = path.read_text()
    if old not in text:
        sys.exit(f"the client's {path.name} has no {old!r}")
    path.write_text(text.replace(old, new, 1))


def make_wheel(client: Path, build: Path, environment: Path, scratch: Path) -> Path:
    tree, installed = scratch / "tree", scratch / "installed"
    shutil.unpack_archive(client, tree, "zip")
    cmake = environment / "bin/cmake"
    subprocess.run(
        [cmake, "--install", build, "--prefix", installed], check=True, stdout=subprocess.DEVNULL
    )
    package = tree / "gradmesh_programs"
    major, minor = add_programs(package, installed, environment).oldest_glibc()

    torch = importlib.metadata.version("torch").partition("+")[0]
    (package / "torch-version").write_text(torch + "\n")
    (info,) = tree.glob("*.dist-info")
    (info / "entry_points.txt").write_text(_SCRIPTS)
    (info / "top_level.txt").write_text("gradmesh\ngradmesh_programs\n")
    metadata = info / "METADATA"
    # This wheel depends on PyTorch anyway, so the `torch` extra becomes a plain requirement.
    metadata.write_text(metadata.read_text().replace('; extra == "torch"', ""))
    replace_once(metadata, "Requires-Dist:", f"Requires-Dist: torch=={torch}\nRequires-Dist:")
    replace_once(metadata, "Summary: The Python client", "Summary: The programs and the client")
    replace_once(info / "WHEEL", "Root-Is-Purelib: true", "Root-Is-Purelib: false")
    replace_once(info / "WHEEL", "none-any", f"none-manylinux_{major}_{minor}_x86_64")
    pack = [sys.executable, "-m", "wheel", "pack", "--dest-dir", str(scratch), str(tree)]
    subprocess.run(pack, check=True, stdout=subprocess.DEVNULL)
    (wheel,) = scratch.glob("*.whl")
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", type=Path, help="the client's wheel")
    parser.add_argument("build", type=Path, help="CMake's folder")
    parser.add_argument("environment", type=Path, help="the conda environment of that build")
    parser.add_argument("out", type=Path, help="the folder that gets the wheel")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        wheel = make_wheel(arguments.client, arguments.build, arguments.environment, Path(scratch))
        size = wheel.stat().st_size
        if size > MOST_BYTES:
            sys.exit(f"the wheel has {size:,} bytes, and may have only {MOST_BYTES:,}")
        arguments.out.mkdir(parents=True, exist_ok=True)
        print(f"{shutil.copy(wheel, arguments.out)}: {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
