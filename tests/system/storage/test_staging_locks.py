"""The Python client's staged files on NFS, and its progress on a closed pipe."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys

import pytest

from gradmesh.staging.folder import ATTACHMENTS, StagingFolder
from harness import wait_for
from outputs import Output
from python_client import home, staged_entries  # noqa: F401
from recovery import checkpoint_steps

pytestmark = pytest.mark.usefixtures("home")

real_flock = fcntl.flock


def nfs_flock(file, how):
    """Acts as flock does between NFS hosts, as if each call came from a host of its own."""
    if stat.S_ISDIR(os.stat(file if isinstance(file, int) else file.fileno()).st_mode):  # noqa: PTH116
        return
    refused_mode = {fcntl.LOCK_EX: os.O_RDONLY, fcntl.LOCK_SH: os.O_WRONLY}.get(
        how & ~fcntl.LOCK_NB
    )
    if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == refused_mode:
        raise OSError(errno.EBADF, "the file is not open for this kind of lock")
    real_flock(file, how)


def no_flock(*_):
    raise OSError(errno.ENOLCK, "No locks available")


def write_rows(folder):
    (folder / "rows").write_text("rows")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(nfs_flock, nfs_flock), (no_flock, no_flock), (no_flock, nfs_flock), (nfs_flock, no_flock)],
)
def test_no_host_sweeps_the_files_that_another_uses(tmp_path, monkeypatch, ours, theirs):
    def run_on_another_host():
        with monkeypatch.context() as patch:
            patch.setattr(fcntl, "flock", theirs)
            with StagingFolder.private() as folder:
                folder.add("table", write_rows)

    def write_slowly(draft):
        write_rows(draft)
        run_on_another_host()

    monkeypatch.setattr(fcntl, "flock", ours)
    with StagingFolder.private() as folder:
        _, entry, _ = folder.add("table", write_slowly)
        folder.add(ATTACHMENTS, write_rows)
        run_on_another_host()
        assert (entry / "rows").read_text() == "rows"

    assert staged_entries(tmp_path) == [ATTACHMENTS]
    assert len(list(tmp_path.glob("user-cache/gradmesh/staged-locks/*"))) == 1


def test_a_script_whose_reader_has_gone_trains_on_and_saves(sandbox, tmp_path):
    code = "import gradmesh, python_client as p; gradmesh.run(p.line_in_memory(10**9), out='out')"
    reader, writer = os.pipe()
    script = sandbox.start(sys.executable, "-c", code, stdout=writer, stderr=subprocess.STDOUT)
    os.close(writer)
    os.close(reader)
    output = Output(tmp_path / "out")
    wait_for(lambda: script.returncode is not None or len(output.evals) > 2, "evaluations")
    assert script.returncode is None
    seen = len(output.steps)

    os.killpg(script.pid, signal.SIGINT)

    assert script.wait() == -signal.SIGINT
    assert checkpoint_steps(output)[-1] >= seen
