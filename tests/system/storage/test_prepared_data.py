"""Damaged prepared data is made again, and data and its cache may lie in a bucket."""

import gzip
import os

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from harness import assert_mentions
from inputs import write_csv
from jobs import NUMBER, layer, loss, make_job
from outputs import Output
from probe import Probe
from recovery import Training, history, sturdy_job


def zero(path):
    """Overwrites the second half of a file in place."""
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.seek(size // 2)
        file.write(bytes(size - size // 2))


def test_preparing_finds_damage_to_any_file_of_an_entry(run, tmp_path):
    path = write_csv(tmp_path / "a.csv", {"x": ["a", "b", "c"]})
    job = Probe.job(tmp_path, {"x": {"category": {}}}, train=path)

    def entry_after_check():
        run.check(job)
        (entry,) = tmp_path.glob("cache/*")
        files = (file for file in entry.iterdir() if file.suffix not in ("", ".pb"))
        return entry, {file.name: file.read_bytes() for file in files}

    entry, want = entry_after_check()
    for damage, name in [
        (zero, "train-*.values"),
        (zero, "vocabularies.json"),
        (zero, "manifest.pb"),
        (os.remove, "train-*.values"),
    ]:
        damage(next(entry.glob(name)))
        damaged = entry
        entry, got = entry_after_check()
        assert entry != damaged
        assert got == want


def test_a_job_whose_data_is_damaged_ends_as_if_undisturbed(cluster, tmp_path):
    cluster.start()
    training = Training(cluster, sturdy_job(tmp_path)).await_checkpoint()

    for damage, found in [(zero, "does not match its checksum"), (os.remove, "is missing")]:
        damage(next(cluster.storage.glob("cache/*/train-*.values")))
        cluster.cli("pause", training.id)
        cluster.cli("resume", training.id)
        assert_mentions(training.await_warning(found), "the prepared data is damaged")
        training.await_ranks(2)

    assert training.status["restarts"] == 2
    training.assert_ends_as_if_undisturbed()


def test_a_folder_stands_for_its_files_on_a_disk_and_in_a_bucket(run, bucket, tmp_path):
    folder = tmp_path / "rows"
    for name in ("b/_temporary", "empty"):
        (folder / name).mkdir(parents=True)
    (folder / "a.csv.gz").write_bytes(gzip.compress(b"x\n1\n"))
    parquet.write_table(pa.table({"x": [2]}), folder / "b/part.parquet")
    np.savez(folder / "c.npz", x=[3])
    for name in ("held-out.csv", ".a.csv.crc", "_SUCCESS", "_plot.png", "b/_temporary/part.csv"):
        write_csv(folder / name, {"x": [9]})
    for path in filter(os.path.isfile, folder.rglob("*")):
        bucket.write(str(path.relative_to(tmp_path)), path)

    for rows in (str(folder), bucket / "rows"):
        job = Probe.job(tmp_path, {"x": NUMBER}, train=rows, eval=f"{rows}/held-*", shuffle=False)
        result = run(job | {"train": {"batch_size": 1, "epochs": 1}})
        assert (result.losses, result.evaluation["loss"]) == ([1, 2, 3], 9)

    message = run.refused(Probe.job(tmp_path, {"x": NUMBER}, train=folder / "empty"))
    assert_mentions(message, "rows/empty has no files")


def test_a_cluster_keeps_its_cache_in_the_bucket(cluster, bucket, tmp_path):
    rows = bucket.write("rows.csv", b"x\nb\nc\n")
    words = bucket.write("words", b"a\nb\nc\n")
    job = Probe.job(tmp_path, {"x": {"category": {"vocabulary": words}}}, train=rows)
    dead = f"storage/cache/{'0' * 32}-{'1' * 16}"
    cluster.storage = bucket / "storage"
    cluster.start(workers=1, options=["--database", tmp_path / "db"])
    bucket.write(f"{dead}/used", b"1000")

    def train():
        job_id = cluster.submit(job, "--wait")
        got = Output(bucket.download(f"storage/jobs/{job_id}", tmp_path / f"got-{job_id}"))
        assert got.losses == [3.5], history(got)
        (values,) = (key for key in bucket.keys("storage/cache") if "/train-" in key)
        return values

    first = train()
    assert bucket.keys(dead) == []
    assert train() == first
    bucket.write(first, bytes(16))
    assert train() != first


def test_columns_that_do_not_fit_leave_the_disk_as_it_was(sandbox, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.ones((1000, 1000)))
    job = Probe.job(tmp_path, {"x": NUMBER}, train=tmp_path / "a.npz")
    (tmp_path / "cache").mkdir()
    script = 'mount -t tmpfs -o size=2m none cache && { "$@"; find cache -type f; }'
    as_root = ["--map-root-user"] if os.geteuid() else []

    process = sandbox.start(
        *("gradmesh", "check", sandbox.job_file(job | {"recovery": {"max_retries": 0}})),
        shell=("unshare", *as_root, "--mount", "sh", "-c", script, "sh"),
    )

    assert process.wait() == 0, process.stderr
    # A write that has failed is reported in other words than this check of the room.
    assert_mentions(process.stderr, f"more in {tmp_path}/cache", "No space left")
    assert process.stdout == ""


def test_one_very_long_row_is_named_as_the_reason_that_a_job_does_not_fit(run, tmp_path):
    texts = ["a b c"] * 50 + ["a " * 200_000]
    job = make_job(
        {"text": {"text": {}}, "y": NUMBER},
        [
            layer("embedding", "words", "text", output_dim=4096),
            layer("global_average_pooling1d", "mean", "words"),
            layer("dense", "out", "mean", units=1),
        ],
        [loss("mse", "out")],
        data={"train": write_csv(tmp_path / "a.csv", {"text": texts, "y": [0] * 51})},
        train={"batch_size": 1, "steps": 1},
        resources={"device_memory": "1GB"},
    )

    message = run.refused(job)

    assert_mentions(message, 'row of "text" has 200', "data.features.text.text.max_length")
    assert_mentions(message, "a.csv:52")
    assert "smaller batch" not in message
    run.check(job, "--set", "data.features.text.text.max_length=100")
