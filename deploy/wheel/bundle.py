"""Copies programs, with the libraries that they take from a conda environment, into one folder."""

import json
import re
import shutil
import subprocess
from pathlib import Path

# These come from PyTorch's wheel, though the environment has libraries of the same names. OpenMP is
# among them because our kernels and oneDNN must share one pool of threads with LibTorch.
_FROM_PYTORCH = ("libc10", "libgomp", "libtorch")


class Bundle:
    """A folder with bin/, lib/ and licenses/ that works wherever it is moved."""

    def __init__(self, folder: Path, environment: Path) -> None:
        self._folder = folder
        self._environment = environment
        self._origins: set[Path] = set()

    def add_binary(self, source: Path, place: str) -> None:
        """Copies a program or a library to `place` in the bundle, and its libraries to lib/."""
        target = self._folder / place
        if target.exists():
            return
        self.add_file(source, place)
        target.chmod(0o755)
        strip = self._environment / "bin/x86_64-conda-linux-gnu-strip"
        subprocess.run([strip, "--strip-unneeded", target], check=True)
        # Unlike RUNPATH, RPATH comes before a user's LD_LIBRARY_PATH.
        subprocess.run(
            ["patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", target], check=True
        )
        needed = subprocess.check_output(["patchelf", "--print-needed", source], text=True)
        for name in needed.split():
            library = self._environment / "lib" / name
            if library.exists() and not name.startswith(_FROM_PYTORCH):
                self.add_binary(library, f"lib/{name}")

    def add_file(self, source: Path, place: str) -> None:
        """Copies a file without the environment's path, in which libraries look for plug-ins.

        On another host, anyone might be able to make that path. Its replacement has the same
        length, so that nothing moves within a binary.
        """
        path = bytes(self._environment)
        target = self._folder / place
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes().replace(path, b"/dev/null".ljust(len(path), b"/")))
        self._origins.add(source.resolve())

    def add_licenses(self) -> None:
        """Copies the licenses of the conda packages from which files have been added."""
        for record in (self._environment / "conda-meta").glob("*.json"):
            package = json.loads(record.read_text())
            if self._origins.isdisjoint(self._environment / name for name in package["files"]):
                continue
            folder = self._folder / "licenses" / f"{package['name']}-{package['version']}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "SPDX").write_text(package["license"] + "\n")
            info = Path(package["extracted_package_dir"], "info")
            if not info.is_dir():
                raise SystemExit(f"{info} is gone; delete {self._environment} and try again")
            if (info / "licenses").is_dir():
                shutil.copytree(info / "licenses", folder, dirs_exist_ok=True)

    def oldest_glibc(self) -> tuple[int, int]:
        """Returns the first version of glibc that has every symbol that the bundle uses."""
        readelf = self._environment / "bin/x86_64-conda-linux-gnu-readelf"
        binaries = [*self._folder.glob("bin/*"), *self._folder.glob("lib/*")]
        needs = subprocess.check_output([readelf, "--version-info", *binaries], text=True)
        return max((int(a), int(b)) for a, b in re.findall(r"Name: GLIBC_(\d+)\.(\d+)", needs))
