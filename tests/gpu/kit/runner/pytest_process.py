"""One pytest process of a stage, with all that descends from it."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from . import host
from .ledger import Ledger
from .stages import KIT, Stage


class PytestProcess:
    def __init__(self, stage: Stage, ledger: Ledger, check_seconds: float, only: str) -> None:
        # The temporary folder's path must stay short, because jobs put their sockets below it.
        self.temporary = Path(mkdtemp(prefix="", dir=ledger.folder))
        self.output = self.temporary / "pytest.out"
        self._marker = uuid.uuid4().hex
        command = [sys.executable, "-m", "pytest", str(stage.file), "-p", "no:cacheprovider"]
        command += ["--tb=short", f"--basetemp={self.temporary}.checks"]
        # Python shows where it is waiting just before a hung check is ended.
        command += ["-o", f"faulthandler_timeout={0.95 * check_seconds}"]
        environment = host.environment() | {
            "GRADMESH_KIT_PROCESS": self._marker,
            "GRADMESH_KIT_LEDGER": str(ledger.folder),
            "GRADMESH_KIT_ONLY": only,
            # The runner's limit comes first, so that it finds a hung job's processes still there.
            "GRADMESH_TEST_DEADLINE": str(round(2 * check_seconds)),
            "TMPDIR": str(self.temporary),
        }
        with self.output.open("w") as output:
            self.child = subprocess.Popen(
                command,
                cwd=KIT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def pids(self) -> list[int]:
        """Finds this process and its descendants by the marker that they inherit."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._marker.encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def end(self) -> None:
        self.child.kill()
        # A process that is stuck in the GPU's driver may never go.
        deadline = time.monotonic() + 10
        while (pids := self.pids()) and time.monotonic() < deadline:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(1)
