"""What a command accepts takes effect, and overwrites nothing that it should not."""

import json
import shutil

import numpy as np
import pytest
import torch

import gradmesh
from comparisons import assert_close
from freeze import FINISHED, FROZEN
from harness import assert_mentions
from inputs import write_csv, write_safetensors
from jobs import ID, NUMBER, constant, layer, line_job, loss, make_job
from outputs import Output
from recovery import checkpoint_folder, checkpoint_steps, with_steps

RANKS = pytest.mark.parametrize("ranks", [1, 2])


def overshooting_job(folder):
    """After step n the weight is 2 - 2 * 0.8**n, and the evaluation wants it to be 1."""
    return make_job(
        {"x": NUMBER, "y": NUMBER},
        [layer("dense", "out", "x", units=1, use_bias=False, kernel_initializer=constant(0))],
        [loss("mse", "out")],
        data={
            "train": write_csv(folder / "train.csv", {"x": [1, 1], "y": [2, 2]}),
            "eval": write_csv(folder / "eval.csv", {"x": [1], "y": [1]}),
        },
        train={"epochs": 12},
    )


@RANKS
def test_the_best_step_is_exported(run, sandbox, tmp_path, ranks):
    def exported(*settings, expect=0):
        sets = [f"--set={setting}" for setting in settings]
        result = run(overshooting_job(tmp_path), "--ranks", ranks, *sets)
        out = sandbox.new_path("best")
        done = run.cli("export", result.directory, "--step", "best", "--out", out, expect=expect)
        return done.stderr if expect else Output(out).weights["out/kernel"]

    best, unsaved = [[2 - 2 * 0.8**3]], "checkpoint.on_best=false"
    assert_close(exported(), best)
    assert_close(exported("train.early_stopping={patience: 20, min_delta: 0.2}"), best)
    assert_close(exported(unsaved, "train.early_stopping={patience: 20, restore_best: true}"), best)
    assert "on_best off" in exported(unsaved, expect=2)


def test_the_best_step_may_be_that_of_a_resumed_job(cluster, tmp_path):
    first = cluster.start(workers=1).submit(overshooting_job(tmp_path), "--wait")
    cluster.cli("submit", "--resume", first, "--set=train.epochs=14", "--wait")

    cluster.cli("export", first + 1, "--step", "best", "--out", "best")
    cluster.cli("download", first + 1, "--out", "last")

    assert_close(Output(tmp_path / "best").weights["out/kernel"], [[2 - 2 * 0.8**3]])
    assert_holds_none(tmp_path / "last", tmp_path.name)


@RANKS
@pytest.mark.parametrize("kind", ["layers", "program"])
def test_an_evaluation_takes_other_losses(run, tmp_path, ranks, kind):
    rows = write_csv(tmp_path / "rows.csv", {"input": [1, 2], "y": [0, 1], "w": [3, 1]})
    layers = [layer("dense", "output", "input", units=1, kernel_initializer=constant(2))]
    features = dict.fromkeys(["input", "y", "w"], NUMBER)
    job = make_job(features, layers, [loss("mse", "output")], data={"train": rows})
    if kind == "program":
        module = torch.nn.Linear(1, 1, bias=False)
        module.weight.data.fill_(2)
        job["model"] = gradmesh.export_torch(module, torch.ones(2, 1)).save(tmp_path / "model")
    model = run(job | {"optimizer": {"sgd": {"learning_rate": 0}}})

    changed = "--set=losses={label: y, loss: mae, sample_weight: w, weight: 2, metrics: [rmse]}"
    got = run.evaluate(model, "--data", rows, "--ranks", ranks, changed)

    assert_close(got, {"loss": 2 * (3 * 2 + 1 * 3) / 2, "rmse": np.sqrt((4 + 9) / 2)})


def test_a_setting_that_applying_would_ignore_is_refused(run, tmp_path):
    model = run(line_job(tmp_path, 1)).directory
    for command, setting, name in [
        ("eval", "eval.batch_size=2", "eval.batch_size"),
        ("eval", "train={epochs: 2}", "train.epochs"),
        ("eval", "optimizer.sgd.learning_rate=1", "learning_rate"),
        ("eval", "losses.0.class_weight={0: 2}", "class_weight"),
        ("predict", "losses.0.weight=2", "weight"),
        ("predict", "data.features.z={number: {}}", "features"),
    ]:
        refusal = run.cli(command, model, "--data", "line.csv", "--set", setting, expect=2).stderr

        assert_mentions(refusal, "no effect", name)


def test_a_request_id_is_for_one_job(cluster, tmp_path):
    cluster.start(workers=0)
    job, once = line_job(tmp_path, 1), ("--request-id", "once", "--upload")
    first = cluster.submit(job, *once)
    assert cluster.submit(dict(reversed(job.items())), *once) == first

    def refusal(*options):
        return cluster.cli(
            "submit", cluster.sandbox.job_file(job), *once, *options, expect=2
        ).stderr

    assert_mentions(refusal("--set=train.steps=2"), f"belongs to job {first}", "steps: 1 -> 2")
    write_csv(tmp_path / "line.csv", {"x": [1], "y": [1]})
    assert "in its files" in refusal()


@RANKS
def test_a_resume_takes_the_same_weights_or_none(run, tmp_path, ranks):
    def weights(name, slope):
        return write_safetensors(tmp_path / name, {"line/kernel": [[slope]], "line/bias": [0]})

    def job(steps, *paths):
        job = line_job(tmp_path, steps) | {"resources": {"ranks": ranks}}
        job["model"]["weights"] = paths
        return job

    out = run(job(1, weights("first", 1))).directory
    refusal = run.refused(job(2, weights("first", 5)), "--resume", out=out)
    assert_mentions(refusal, "model.weights", "did not start from these weights")

    run(job(2), "--resume", out=out)
    run(job(3, out), "--resume", out=out)
    resumed = run(job(4, weights("moved", 1)), "--resume", out=out)
    assert resumed.losses == run(job(4, tmp_path / "moved")).losses


def test_a_script_resumes_though_it_draws_its_module_anew(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def train(steps):
        job = gradmesh.Job(
            model=gradmesh.export_torch(torch.nn.Linear(1, 1), torch.ones(2, 1)),
            data={"train": {"input": [[1.0], [2.0]], "y": [1.0, 2.0]}},
            losses={"label": "y", "loss": "mse"},
            optimizer={"sgd": {}},
            train={"steps": steps},
        )
        program = sandbox.programs / "gradmesh"
        return gradmesh.run(job, out=tmp_path / "out", resume=True, program=program).metrics

    assert train(1) == train(2)[:1]


@RANKS
def test_a_resume_never_replaces_a_model_with_one_of_fewer_steps(run, tmp_path, ranks):
    job = line_job(tmp_path, 30) | {"checkpoint": {"every_steps": 10}}
    first = run(job, "--ranks", ranks)
    shutil.rmtree(checkpoint_folder(first, 30))
    model = first.model_path.read_bytes()

    for _ in range(2):
        refusal = run.refused(with_steps(job, 20), "--resume", out=first.directory)
        assert_mentions(refusal, "a model of 30 steps", "one of 20")
        (first.directory / "status.json").unlink(missing_ok=True)

    assert (first.model_path.read_bytes(), len(first.steps)) == (model, 30)
    assert checkpoint_steps(run(job, "--resume", out=first.directory)) == [10, 20, 30]


def test_a_resume_leaves_the_files_of_others_alone(run, tmp_path):
    job = line_job(tmp_path, 2)
    for name in ("metrics.jsonl", "job.log", "model.json", "checkpoints/step-1/state.pt"):
        out = run.sandbox.new_path("theirs")
        (out / name).parent.mkdir(parents=True)
        (out / name).write_text("theirs\n")

        assert name.partition("/")[0] in run.refused(job, "--resume", out=out)
        assert [path.read_text() for path in out.rglob("*") if path.is_file()] == ["theirs\n"]

    out = run(job).directory
    for folder in (out, tmp_path):
        (folder / "notes.txt").write_text(str(folder))
    job["model"]["attachments"] = "notes.txt"
    assert "notes.txt" in run.refused(job, "--resume", out=out)


def test_a_url_of_another_store_is_no_path(run, tmp_path, monkeypatch):
    job, url = line_job(tmp_path, 1), "gs://bucket/run"
    model, file = run(job).directory, run.sandbox.job_file(job)
    for arguments in [
        ("run", file, "--out", url),
        ("run", file, "--set", f"data.train={url}"),
        ("export", model, "--out", url),
        ("predict", model, "--data", url),
        ("init", "secrets", "--host", "localhost", "--storage", url),
    ]:
        assert_mentions(run.cli(*arguments, expect=2).stderr, '"gs"', "is a URL")
    init = ("init", "s3://bucket/secrets", "--host", "localhost", "--storage", tmp_path)
    assert_mentions(run.cli(*init, expect=2).stderr, "s3://bucket/secrets", "is a URL")

    monkeypatch.chdir(tmp_path)
    program = run.sandbox.programs / "gradmesh"
    with pytest.raises(gradmesh.BadInputError, match="is a URL"):
        gradmesh.run(file, out=url, program=program)
    with pytest.raises(gradmesh.BadInputError, match=r"model\.weights.*is a URL"):
        gradmesh.check(
            gradmesh.Job.from_file(file).replace(model={"weights": url}), program=program
        )
    assert not list(tmp_path.glob("*:"))


def assert_holds_none(folder, *secrets):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert not [secret for secret in secrets if secret.encode() in path.read_bytes()], path


@RANKS
def test_a_runs_folder_has_no_cell_and_no_path(run, tmp_path, ranks):
    (data := tmp_path / "private data").mkdir()
    train = {"x": [918273.5, -564738, "Ada Lovelace"], "town": list("aba"), "id": [0, 5, 1]}
    test = {"x": [1], "town": ["Atlantis"], "id": [4915112345678]}
    (data / "towns.txt").write_text("a\nb\n")
    layers = [layer("embedding", name + "s", name, output_dim=1) for name in ("town", "id")]
    layers.append(layer("add", "out", "towns", "ids"))
    job = make_job(
        {"x": NUMBER, "town": {"category": {"vocabulary": data / "towns.txt"}}, "id": ID},
        layers,
        [loss("mae", "out", "x")],
        data={
            "train": write_csv(data / "train.csv", train),
            "eval": write_csv(data / "test.csv", test),
            "max_bad_rows": 1,
        },
        model={"attachments": data / "towns.txt"},
    )

    result = run(job, "--ranks", ranks)
    assert_mentions(result.stderr, "Ada Lovelace", "4915112345678")
    run.refused(job, "--resume", "--set=data.max_bad_rows=0", out=result.directory)
    run(job, "--resume", "--set=train.epochs=2", out=result.directory)

    cells = ("918273", "564738", "Lovelace", "Atlantis", "4915112", "4.915")
    assert_holds_none(result.directory, tmp_path.name, "private data", '"/', *cells)
    job["data"] |= {"train": write_csv(data / "later.csv", test | {"id": [2]})}
    job["model"]["weights"] = result.directory
    assert run(job).weights["ids/embeddings"].shape == (6, 1)


def test_the_export_of_a_released_checkpoint_has_no_path(run, tmp_path):
    stored = FROZEN / "0.1.0"
    folder = stored / f"storage/jobs/{FINISHED}"
    (path,) = json.loads((folder / "model.json").read_text())["job"]["data"]["train"]

    run.cli("export", folder, "--out", "exported")

    assert_holds_none(tmp_path / "exported", path)
    rows = ("--data", stored / "rows.csv")
    assert run.predict(tmp_path / "exported", *rows) == run.predict(folder, *rows)
