"""Copies programs and the conda libraries that they link into one relocatable folder.

make_wheel.py uses this to fill the wheel's `gradmesh_programs` package.
"""

import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

# These libraries are not bundled, since they come from PyTorch's wheel. OpenMP is among them
# because our kernels and oneDNN must share one thread pool with LibTorch.
_FROM_PYTORCH = ("libc10", "libgomp", "libtorch")


def _patchelf(path: Path, *options: str) -> str:
    return subprocess.check_output(["patchelf", *options, path], text=True)


def _private(library: str) -> str:
    return "libgradmesh_" + library.removeprefix("lib")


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
        subprocess.run([self._tool("strip"), "--strip-unneeded", target], check=True)
        # Unlike RUNPATH, RPATH takes precedence over a user's LD_LIBRARY_PATH.
        _patchelf(target, "--force-rpath", "--set-rpath", "$ORIGIN/../lib")
        for name in _patchelf(source, "--print-needed").split():
            library = self._environment / "lib" / name
            if library.exists() and not name.startswith(_FROM_PYTORCH):
                self.add_binary(library, f"lib/{name}")

    def add_file(self, source: Path, place: str) -> None:
        """Copies a file, and blanks out the conda environment's path wherever the file embeds it.

        Libraries look for plug-ins under that path, which anyone might be able to create on another
        host. The replacement has the same length, so that offsets in a binary stay valid.
        """
        path = bytes(self._environment)
        target = self._folder / place
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes().replace(path, b"/dev/null".ljust(len(path), b"/")))
        self._origins.add(source.resolve())

    def make_private(self, names: Sequence[str]) -> None:
        """Renames these libraries and their symbols, so that a process can also load the host's.

        With a new name alone, the host's library would still bind its own calls to our symbols.
        """
        lib = self._folder / "lib"
        nm = [self._tool("nm"), "--dynamic", "--defined-only", "--extern-only"]
        listing = subprocess.check_output([*nm, *(lib / name for name in names)], text=True)
        # Absolute symbols are version names, and are not renamed.
        symbols = sorted(set(re.findall(r"^[0-9a-f]+ [^A] (\w+)", listing, re.MULTILINE)))
        with tempfile.NamedTemporaryFile("w") as renames:
            renames.writelines(f"{symbol} gradmesh_{symbol}\n" for symbol in symbols)
            renames.flush()
            for path in self._binaries():
                needed = set(_patchelf(path, "--print-needed").split()).intersection(names)
                for name in sorted(needed):
                    _patchelf(path, "--replace-needed", name, _private(name))
                if needed or path.name in names:
                    _patchelf(path, "--rename-dynamic-symbols", renames.name)
        for name in names:
            _patchelf(lib / name, "--set-soname", _private(name))
            (lib / name).rename(lib / _private(name))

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
        readelf = [self._tool("readelf"), "--version-info"]
        needs = subprocess.check_output([*readelf, *self._binaries()], text=True)
        return max((int(a), int(b)) for a, b in re.findall(r"Name: GLIBC_(\d+)\.(\d+)", needs))

    def _binaries(self) -> list[Path]:
        return [*self._folder.glob("bin/*"), *self._folder.glob("lib/*")]

    def _tool(self, name: str) -> str:
        return str(self._environment / f"bin/x86_64-conda-linux-gnu-{name}")
