"""Copies the few libraries that ./standalone needs out of a conda environment."""

import json
import shutil
import sys
from pathlib import Path

PACKAGES = {"libabseil", "libhwy", "gtest", "gmock", "libstdcxx", "libgcc"}
# The host's compiler brings the rest of its own runtime.
COMPILER_RUNTIME = ("lib/libstdc++.so.", "lib/libgcc_s.so.")
MOST_BYTES = 50_000_000


def files_of(prefix):
    for record in (prefix / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        if package["name"] in PACKAGES:
            is_runtime = package["name"] in {"libstdcxx", "libgcc"}
            wanted = COMPILER_RUNTIME if is_runtime else ("include/", "lib/")
            yield from (name for name in package["files"] if name.startswith(wanted))


def main(prefix, kit):
    shutil.rmtree(kit, ignore_errors=True)
    size = 0
    for name in files_of(prefix):
        (kit / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(prefix / name, kit / name, follow_symlinks=False)
        size += (kit / name).lstat().st_size
    print(f"{kit}: {size / 1e6:.0f} MB")
    if size > MOST_BYTES:
        sys.exit(f"the kit is larger than {MOST_BYTES / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
