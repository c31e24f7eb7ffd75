"""The cache of prepared data never holds a wrong entry, and does not grow for ever."""

import json
import os
import signal
import time

import pytest

from harness import assert_mentions, wait_for
from inputs import write_csv
from jobs import NUMBER, line_job
from probe import Probe

DAY = 24 * 3600


def job_of(folder, values, name="a.csv"):
    return Probe.job(folder, {"x": NUMBER}, train=write_csv(folder / name, {"x": values}))


def entries(folder):
    return sorted((folder / "cache").glob("*"))


def age(entry, seconds):
    (entry / "used").write_text(f"{int(time.time()) - seconds:020}")


@pytest.fixture
def slow_job(tmp_path):
    """Returns a job whose text takes seconds to split."""
    (tmp_path / "slow.csv").write_text("x,text\n" + f"3,{'some words here ' * 20}\n" * 150_000)
    features = {"x": NUMBER, "text": {"text": {"max_length": 1}}}
    job = Probe.job(tmp_path, features, train="slow.csv")
    return job | {"losses": job["losses"][:1], "resources": {"threads": 1}}


def await_draft(folder):
    return wait_for(lambda: list(folder.glob("cache/*/*.offsets")), "a draft")[0].parent


def test_jobs_that_prepare_at_once_leave_one_whole_entry(run, slow_job, tmp_path):
    first = run.start(slow_job, "--out", "first", "--json")
    await_draft(tmp_path)
    second = run.start(slow_job, "--out", "second")

    assert (first.wait(), second.wait()) == (0, 0)

    assert len(entries(tmp_path)) == 1
    assert run(slow_job).losses == [3]
    news = map(json.loads, first.stdout.splitlines())
    readings = [job.get("progress", {}).get("reading") for job in news]
    assert any(0 < each["share"] < 1 and each["rows"] > 0 for each in filter(None, readings))


def test_a_crash_in_the_middle_leaves_nothing_that_is_read(run, sandbox, slow_job, tmp_path):
    process = run.start(slow_job, "--out", "killed")
    draft = await_draft(tmp_path)

    for pid in sandbox.processes():
        os.kill(pid, signal.SIGKILL)
    process.wait()

    assert entries(tmp_path) == [draft]
    assert not (draft / "manifest.pb").exists()
    assert run(slow_job).losses == [3]
    (entry,) = entries(tmp_path)
    assert entry != draft


def test_a_file_that_changes_while_it_is_read_is_not_kept(run, slow_job, tmp_path):
    process = run.start(slow_job, "--out", "changed")
    await_draft(tmp_path)

    with (tmp_path / "slow.csv").open("a") as file:
        file.write("4,more\n")

    assert process.wait() == 2
    assert_mentions(process.stderr, "changed while it was being read")
    assert entries(tmp_path) == []


def test_a_damaged_entry_is_made_again(run, tmp_path):
    job = job_of(tmp_path, [1, 2])
    run.check(job)
    (values,) = tmp_path.glob("cache/*/train-*.values")
    values.write_bytes(values.read_bytes()[:4])

    assert run(job).losses == [1.5]


def test_a_changed_vocabulary_file_is_noticed(run, tmp_path):
    path = write_csv(tmp_path / "a.csv", {"x": ["b"]})
    job = Probe.job(tmp_path, {"x": {"category": {"vocabulary": "words"}}}, train=path)
    (tmp_path / "words").write_text("a\nb\n")
    first = run(job)
    (tmp_path / "words").write_text("b\na\n")

    assert (first.losses, run(job).losses) == ([3], [2])
    message = run.refused(job, "--resume", "--set", "train.steps=2", out=first.directory)
    assert_mentions(message, "cannot resume", "vocabularies")


def test_old_entries_are_evicted_and_then_the_least_recently_used(run, tmp_path):
    made = {}
    for name in ("ancient", "older", "old", "reused", "fresh"):
        run.check(job_of(tmp_path, range(100_000), f"{name}.csv"))
        (made[name],) = set(entries(tmp_path)) - set(made.values())
    made["dead"] = tmp_path / "cache" / f"{'0' * 32}-{'1' * 16}"
    made["foreign"] = tmp_path / "cache/notes"
    for name in ("dead", "foreign"):
        made[name].mkdir()
    for name, days in {
        "ancient": 31,
        "reused": 4,
        "older": 3,
        "old": 2,
        "dead": 1,
        "foreign": 99,
    }.items():
        age(made[name], days * DAY)

    def left_after_reuse(limit):
        job = run.sandbox.job_file(job_of(tmp_path, range(100_000), "reused.csv"))
        run.cli("check", job, env={"GRADMESH_CACHE_LIMIT": limit})
        return {name for name, entry in made.items() if entry.exists()}

    # Each entry has 400 kB.
    assert left_after_reuse("1GB") == {"older", "old", "reused", "fresh", "foreign"}
    assert left_after_reuse("1300kB") == {"old", "reused", "fresh", "foreign"}
    assert left_after_reuse("1") == {"reused", "fresh", "foreign"}


def test_the_data_of_a_running_job_is_not_evicted(cluster, tmp_path):
    cluster.start(workers=2, options=["--cache", tmp_path / "cache", "--cache-limit", 1])
    endless = cluster.submit(job_of(tmp_path, [1]), "--set", f"train.steps={10**9}")
    cluster.wait_for_step(endless)
    (entry,) = entries(tmp_path)
    age(entry, DAY)

    cluster.submit(job_of(tmp_path, [2], "b.csv"), "--wait")
    assert entry.exists()
    cluster.cancel(endless)
    cluster.submit(job_of(tmp_path, [3], "c.csv"), "--wait")
    assert not entry.exists()


def test_other_users_cannot_read_the_default_cache(run, tmp_path):
    cache = tmp_path / "home/gradmesh/data"
    cache.mkdir(mode=0o755, parents=True)

    run(line_job(tmp_path, 1), env={"GRADMESH_CACHE": "", "XDG_CACHE_HOME": str(tmp_path / "home")})

    assert any(cache.iterdir())
    assert cache.stat().st_mode & 0o777 == 0o700
