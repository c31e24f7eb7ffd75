"""What release 0.1.0 stored keeps the defaults of that release, though its job file states none.

That release made the files in `stored_lists` with `run job.json --out run`, and its answers with
`predict`, `eval` and a run of nine steps. The job has padded lists, an AUC, scores with no
`from_logits`, class weights by position, and the categories 7 and 7.0.
"""

import json
import shutil

import pytest

from comparisons import assert_close
from harness import ROOT
from jobs import line_job


@pytest.fixture
def stored(sandbox):
    return shutil.copytree(ROOT / "tests/stored_lists", sandbox.directory / "stored")


def answer(stored, name):
    return json.loads((stored / "answers.json").read_text())[name]


def numbers_of(rows):
    return [[row["buys"], *map(row["rating"]["probabilities"].get, "123")] for row in rows]


def test_the_model_predicts_and_evaluates_the_same(run, stored):
    model, data = stored / "run", ["--data", stored / "rows.csv"]

    assert_close(numbers_of(run.predict(model, *data)), numbers_of(answer(stored, "predictions")))
    assert_close(run.evaluate(model, *data, "--ranks=2"), answer(stored, "evaluation"))


def test_the_unchanged_job_file_resumes_twice(run, stored):
    for steps, ranks in [(6, 2), (9, 1)]:
        options = ["--resume", f"--set=train.steps={steps}", f"--ranks={ranks}"]
        result = run(stored / "job.json", *options, out=stored / "run")

    assert_close(result.losses, answer(stored, "losses_of_9_steps"))
    assert_close(result.evaluation, answer(stored, "evaluation_after_9_steps"))


def test_a_key_that_was_stated_is_not_brought_back(run, tmp_path):
    job = line_job(tmp_path, 1)
    first = run(job, "--set=data.mask_padding=true")

    assert "mask_padding" in run.refused(job, "--resume", out=first.directory)
