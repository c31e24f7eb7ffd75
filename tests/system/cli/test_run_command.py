"""What `gradmesh run` shows, where it writes, and how it ends."""

import fcntl
import os
import pty
import re
import signal
import tempfile
import termios
from pathlib import Path

import pytest

from comparisons import assert_close
from harness import STACK_DUMP, assert_mentions, wait_for
from jobs import endless_job, line_job
from outputs import Output


def start_training(run, folder, *options):
    """Returns the process of a job on two ranks that has taken a step, and its output."""
    output = Output(folder / "out")
    process = run.start(endless_job(folder), "--ranks", 2, "--out", output.directory, *options)
    wait_for(lambda: process.returncode is not None or output.steps, "the first step")
    assert process.returncode is None, process.stderr
    return process, output


def test_result_and_plain_progress_without_a_terminal(run, tmp_path):
    result = run(line_job(tmp_path, steps=250))

    assert_close(result.weights, {"line/kernel": [[2]], "line/bias": [1]})
    assert_mentions(result.stdout, "rmse", str(result.model_path))
    assert_mentions(result.stderr, "loss", "rows/s")
    assert "\x1b" not in result.stderr
    assert "\r" not in result.stderr
    assert [step["step"] for step in result.steps] == list(range(1, 251))
    assert all(step.keys() == {"step", "epoch", "loss", "seconds"} for step in result.steps)
    assert [record["step"] for record in result.records if "eval" in record] == [100, 200, 250]
    assert result.status["state"] == "SUCCEEDED"
    assert not list(run.sandbox.temporary.iterdir())


def test_default_folders_are_numbered(run, tmp_path):
    for folder in ("runs/line", "runs/line-2"):
        process = run.start(line_job(tmp_path, steps=1))
        assert process.wait() == 0, process.stderr
        assert f"{folder}/model.safetensors" in process.stdout
        assert Output(tmp_path / folder).model_path.exists()


def test_progress_bar_on_a_terminal(run, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    fcntl.fcntl(screen, fcntl.F_SETFL, os.O_NONBLOCK)
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb") as writer:  # noqa: PTH123
        job = endless_job(tmp_path) | {"eval": {"every_steps": 10**9}}
        process = run.start(job, stderr=writer, env={"TERM": "xterm"})
        shown = bytearray()

        def redrawn_bars():
            assert process.returncode is None, shown
            shown.extend(reader.read() or b"")
            frames = re.findall(
                r"\r([^\r\n]*rows/s[^\r\n]*)(?=\r[^\n])", shown.decode(errors="ignore")
            )
            return len(frames) > 1 and frames

        frames = wait_for(redrawn_bars, "the bar to be drawn over itself")
        process.stop(signal.SIGINT)

    assert re.search(r"loss \d", frames[-1])
    assert re.search(r"\d\S* rows/s", frames[-1])
    assert re.search(r"\d\S* left", frames[-1])


@pytest.mark.parametrize("moment", ["starting", "training"])
def test_ctrl_c_ends_everything(run, sandbox, tmp_path, moment):
    if moment == "training":
        process, _ = start_training(run, tmp_path)
    else:
        process = run.start(endless_job(tmp_path), "--ranks", 2, "--out", "out")
        wait_for(lambda: len(sandbox.processes()) > 1, "a child process")

    os.killpg(process.pid, signal.SIGINT)

    assert process.wait() == 1
    assert not STACK_DUMP.search(process.stderr)
    sandbox.assert_no_process_left()
    assert not list(sandbox.temporary.iterdir())
    assert not Output(tmp_path / "out").model_path.exists()


def test_sigkill_leaves_no_process_and_no_file_of_openmp(run, sandbox, tmp_path):
    process, _ = start_training(run, tmp_path)
    ranks = sandbox.rank_pids()
    assert ranks.keys() == {0, 1}

    assert process.stop(signal.SIGKILL) == -signal.SIGKILL

    sandbox.assert_no_process_left()
    for pid in ranks.values():
        assert not list(Path("/dev/shm").glob(f"__KMP_*_{pid}_*"))


def test_killed_rank_is_named(run, sandbox, tmp_path):
    process, output = start_training(run, tmp_path, "--set", "recovery.max_retries=0")

    os.kill(sandbox.rank_pids()[1], signal.SIGKILL)

    assert process.wait() == 1
    assert_mentions(process.stderr.splitlines()[-1], "rank 1")
    assert not output.model_path.exists()


def test_no_program_unloads_its_libraries_under_running_threads(run, tmp_path):
    loader = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": tmp_path / "loader"}
    run(line_job(tmp_path, steps=1), env=loader)

    logs = [path.read_text() for path in tmp_path.glob("loader.*")]
    with_grpc = [log for log in logs if re.search(r"calling init: \S*libgrpc", log)]
    assert len(with_grpc) >= 5
    assert not [log for log in with_grpc if re.search(r"calling fini: \S*libcrypto", log)]


def test_output_that_cannot_be_written_is_a_failure(run, tmp_path):
    with Path("/dev/full").open("w") as full:
        job = run.sandbox.job_file(line_job(tmp_path, steps=1))
        assert "standard output" in run.cli("check", job, expect=1, stdout=full).stderr
        assert "standard output" in run.cli("--version", expect=1, stdout=full).stderr


def test_a_job_needs_no_home_and_no_plain_name_for_temporary_files(run, sandbox, tmp_path):
    sandbox.environment.pop("HOME", None)
    with tempfile.TemporaryDirectory(prefix="a,b") as temporary:
        result = run(line_job(tmp_path, 3), "--ranks", 2, env={"TMPDIR": temporary})

    assert len(result.steps) == 3
