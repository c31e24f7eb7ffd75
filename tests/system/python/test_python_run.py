"""Tests `gradmesh.run` and `gradmesh.check`, from a script and from a notebook."""

import json
import os
import signal

import numpy as np
import pytest
from jupyter_client.manager import KernelManager

import gradmesh
from comparisons import assert_close, assert_same_training
from harness import assert_mentions, wait_for
from jobs import line_job
from outputs import Output
from python_client import home, line_in_memory, staged_entries, start_python  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")

ENDLESS = """
import gradmesh
from python_client import line_in_memory
gradmesh.run(line_in_memory(10**9), out="out")
"""


def test_a_job_in_memory_trains_as_its_file_does(run, tmp_path, capsys):
    want = run(line_job(tmp_path, 5))

    result = gradmesh.run(line_in_memory(5), mesh={"data": 2})

    assert result.directory == tmp_path / "runs/line"
    assert_same_training(Output(result.directory), want)
    assert result.weights_path == Output(result.directory).model_path
    assert result.metrics == Output(result.directory).records
    assert_close(result.evaluation, want.evaluation)
    assert (result.status.state, result.status.step) == ("succeeded", 5)
    assert len(result.status.details.ranks) == 2
    assert_mentions(capsys.readouterr().err, "5/5", "evaluation after step 5: loss")
    assert staged_entries(tmp_path) == []


def test_a_file_keeps_its_own_paths_when_a_table_replaces_some(tmp_path, monkeypatch, capsys):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/test.csv").write_text("no,007\n1,5\n")
    (tmp_path / "project/job.yaml").write_text("""
        data:
          train: ${NOT_SET}/train.csv
          eval: ${NOT_SET:-.}/test.csv
          features: {no: number, y: {number: , column: 007}}
        model: {layers: [{inputs: no, dense: {units: 1, kernel_initializer: ones}}]}
        losses: {label: y, loss: mse}
        optimizer: {sgd: {learning_rate: 1e-30}}
    """)
    job = gradmesh.Job.from_file("project/job.yaml")

    result = gradmesh.run(job.replace(data={"train": {"no": [2], "007": [5]}}), progress=False)

    assert result.metrics[0]["loss"] == 9
    assert result.evaluation == {"loss": 16}
    assert capsys.readouterr().err == ""
    with pytest.raises(gradmesh.BadInputError, match=r"project/job.yaml:3: .*NOT_SET is not set"):
        gradmesh.run(job)


def test_replace_merges_one_level_and_leaves_the_job_alone():
    job = gradmesh.Job(seed=1, name="a", train={"epochs": 2, "early_stopping": {"patience": 3}})

    changed = job.replace(seed=None, train={"epochs": None, "early_stopping": {"mode": "max"}})

    assert changed.sections == {"name": "a", "train": {"early_stopping": {"mode": "max"}}}
    assert job.sections["train"] == {"epochs": 2, "early_stopping": {"patience": 3}}


def test_check_plans_without_training(tmp_path):
    status = gradmesh.check(line_in_memory(), ranks=64)

    assert [layer.output_shape for layer in status.details.layers] == ["[B, 1]"]
    assert [variable.name for variable in status.details.plan.variables] == [
        "line/kernel",
        "line/bias",
    ]
    assert not (tmp_path / "runs").exists()
    assert staged_entries(tmp_path) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"epoch": 1}}, r'^train.epoch: unknown key "epoch"'),
        ({"train": {"steps": object()}}, r"^train.steps: expected .* but found object"),
        (
            {"data": {"eval": {"x": ["1", "2", "many"], "y": [1, 2, 3]}}},
            r'data.eval: row 2: column "x": found "many"',
        ),
        ({"model": object()}, r"^model: .*export_torch"),
    ],
)
def test_bad_input_names_a_place_that_the_user_knows(changes, message, tmp_path):
    with pytest.raises(gradmesh.BadInputError, match=message):
        gradmesh.run(line_in_memory().replace(**changes))
    assert staged_entries(tmp_path) == []


def test_a_job_that_diverges_fails():
    with pytest.raises(gradmesh.JobFailedError, match="loss"):
        gradmesh.run(line_in_memory(50).replace(optimizer={"sgd": {"learning_rate": 1e10}}))


def test_a_missing_program_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADMESH", "nowhere/gradmesh")
    with pytest.raises(gradmesh.ClusterError, match="GRADMESH names nowhere/gradmesh"):
        gradmesh.run(line_in_memory())

    (tmp_path / "broken").write_bytes(b"\0")
    (tmp_path / "broken").chmod(0o755)
    with pytest.raises(gradmesh.ClusterError, match=r"cannot start \./broken"):
        gradmesh.run(line_in_memory(), program="./broken")


def test_a_name_stays_text(tmp_path, capsys):
    name = "\x1b[2J $(x) \N{ROCKET}"

    result = gradmesh.run(line_in_memory().replace(name=name, seed=np.int64(3)), out="--out $(x)")

    assert result.status.name == name
    assert result.directory == tmp_path / "--out $(x)"
    assert_mentions(capsys.readouterr().err, "\\x1b[2J $(x) \N{ROCKET}")


def test_ctrl_c_saves_a_checkpoint_from_which_the_job_resumes(sandbox, tmp_path):
    script = start_python(sandbox, ENDLESS)
    wait_for(lambda: Output(tmp_path / "out").steps, "the first step")
    # Another run ends meanwhile, and must not delete the staged rows that both use.
    gradmesh.check(line_in_memory())
    assert staged_entries(tmp_path) == ["table"]

    os.killpg(script.pid, signal.SIGINT)

    assert script.wait() == -signal.SIGINT
    assert_mentions(script.stderr, "KeyboardInterrupt: interrupted", "goes on from step")
    before = Output(tmp_path / "out").steps
    result = gradmesh.run(line_in_memory(len(before) + 3), out="out", resume=True)
    assert Output(result.directory).steps[:-3] == before


def test_a_job_ends_with_a_python_that_is_killed(sandbox, tmp_path):
    script = start_python(sandbox, ENDLESS)
    wait_for(lambda: Output(tmp_path / "out").steps, "the first step")

    script.stop(signal.SIGKILL)

    sandbox.assert_no_process_left()
    assert list(tmp_path.glob("out/checkpoints/step-*/manifest.json"))
    gradmesh.check(line_in_memory().replace(data={"train": {"x": [1], "y": [1]}, "eval": None}))
    assert staged_entries(tmp_path) == []


class Notebook:
    def __init__(self, sandbox):
        address = str(sandbox.temporary / "kernel")
        self.kernel = KernelManager(transport="ipc", ip=address, connection_file=address + ".json")
        self.kernel.start_kernel(env=sandbox.environment | {"IPYTHONDIR": address + ".ipython"})
        self.client = self.kernel.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def execute(self, code, interrupt_at=None):
        """Returns the cell's reply and the text of what it showed."""
        shown = []

        def note(message):
            nonlocal interrupt_at
            if message["msg_type"] in ("stream", "display_data", "execute_result"):
                shown.append(json.dumps(message["content"]))
                if interrupt_at and interrupt_at in shown[-1]:
                    interrupt_at = None
                    self.kernel.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=note, timeout=120)
        return reply["content"], "".join(shown)

    def close(self):
        self.client.stop_channels()
        self.kernel.shutdown_kernel()


def test_a_notebook_shows_progress_and_survives_an_interrupt(sandbox):
    notebook = Notebook(sandbox)
    try:
        interrupted, _ = notebook.execute(ENDLESS, interrupt_at="evaluation after step")
        finished, shown = notebook.execute("gradmesh.run(line_in_memory(7)).evaluation")
    finally:
        notebook.close()

    assert interrupted["ename"] == "KeyboardInterrupt"
    assert "goes on from step" in interrupted["evalue"]
    assert finished["status"] == "ok"
    assert_mentions(shown, "7/7", "'rmse':")
    assert "Warning" not in shown
