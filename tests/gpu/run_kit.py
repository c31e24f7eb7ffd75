"""Unpacks the kit.tar.xz that lies beside this file, and hands over to the runner inside it.

python3 .kit/run.py                        lists the stages
python3 .kit/run.py STAGE... --report DIR  runs them, or all of them for `all`
"""

import hashlib
import os
import runpy
import sys
import tarfile
import tempfile
from pathlib import Path


def private_folder() -> Path:
    """Returns a lasting temporary folder in which no other user can have put programs."""
    folder = Path(tempfile.gettempdir(), f"gradmesh-kit-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    if facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        sys.exit(f"{folder} is open to other users; remove it, or set TMPDIR")
    return folder


def unpacked(archive: Path) -> Path:
    """Returns the archive's folder, which gets its name only once it is whole."""
    with archive.open("rb") as file:
        folder = private_folder() / hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if folder.exists():
        return folder
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "kit")
        with tarfile.open(archive, "r|xz") as contents:
            contents.extractall(draft, filter="data")
        try:
            draft.rename(folder)
        except OSError:
            # Another command may have unpacked the same archive meanwhile.
            if not folder.exists():
                raise
    return folder


def main() -> None:
    archive = Path(__file__).with_name("kit.tar.xz")
    if not archive.exists():
        sys.exit(f"{archive} is missing; ./dev kit makes it, with a copy of this file beside it")
    sys.path.insert(0, str(unpacked(archive) / "tests/gpu/kit"))
    runpy.run_module("runner", run_name="__main__")


if __name__ == "__main__":
    main()
