"""Uploads and downloads find damage, and leave nothing behind when they fail."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradmesh
from harness import assert_mentions
from inputs import write_csv, write_safetensors
from jobs import line_job


def stored(cluster, path):
    (found,) = cluster.storage.glob(f"uploads/*/{hashlib.sha256(path.read_bytes()).hexdigest()}")
    return found


def test_a_damaged_upload_is_not_trained_on_and_submitting_again_mends_it(cluster, tmp_path):
    cluster.start(workers=0)
    job = line_job(tmp_path, 2)
    rows = job["data"]["train"]
    weights = write_safetensors(tmp_path / "w", {"line/kernel": [[1]], "line/bias": [1]})
    tuning = job | {"model": job["model"] | {"weights": weights}}
    tuning["data"] = job["data"] | {"train": write_csv(tmp_path / "b.csv", {"x": [1], "y": [2]})}
    del tuning["data"]["eval"], tuning["eval"]
    jobs = {rows: cluster.submit(job, "--upload"), weights: cluster.submit(tuning, "--upload")}
    # Both copies can still be parsed.
    stored(cluster, rows).write_bytes(rows.read_bytes().removesuffix(b"2,5\n"))
    stored(cluster, weights).write_bytes(weights.read_bytes()[:-4] + bytes(4))
    cluster.add_worker("worker")

    for path, job_id in jobs.items():
        failure = cluster.cli("wait", job_id, expect=2).stderr
        assert_mentions(failure, f"copy of {path} is damaged", "submit the job again")

    cluster.submit(job, "--upload", "--wait")
    with gradmesh.Client(cluster.address) as client:
        client.wait(client.submit(gradmesh.Job(**tuning), upload=True))
    for path in jobs:
        assert stored(cluster, path).read_bytes() == path.read_bytes()


def test_a_cluster_on_s3_takes_uploads_and_gives_sharded_models(cluster, bucket, tmp_path):
    cluster.storage = bucket / "storage"
    cluster.start(workers=1, options=["--database", tmp_path / "db"])
    job = line_job(tmp_path, 2) | {"checkpoint": {"model_shard_bytes": 4}}
    job["data"]["eval"] = bucket.write("eval.csv", job["data"]["eval"])
    # This file takes several chunks, and two parts of a multipart upload.
    (tmp_path / "notes.bin").write_bytes(notes := os.urandom(9 << 20))
    job["model"]["attachments"] = [tmp_path / "notes.bin"]
    job_id = cluster.submit(job, "--wait")
    assert len(bucket.keys("storage/uploads")) == 2

    cluster.cli("download", job_id, "--out", tmp_path / "model")
    cluster.cli("download", job_id, "--out", bucket / "model")
    with gradmesh.Client(cluster.address) as client:
        client.download(job_id, tmp_path / "python")
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    shard = "model-00002-of-00002.safetensors"
    assert {shard, "model.safetensors.index.json"} <= files.keys()
    assert files["notes.bin"] == notes
    assert {path.name: path.read_bytes() for path in (tmp_path / "python").iterdir()} == files
    assert {key.removeprefix("model/"): bucket.read(key) for key in bucket.keys("model")} == files
    taken = cluster.cli("download", job_id, "--out", bucket / "model", expect=2)
    assert "not an empty folder" in taken.stderr

    job["model"] |= {"weights": bucket / "model", "attachments": []}
    job["optimizer"] = {"sgd": {"learning_rate": 0}}
    tuned = cluster.submit(job, "--wait")
    assert bucket.read(f"storage/jobs/{tuned}/{shard}") == files[shard]

    bucket.write(f"storage/jobs/{job_id}/{shard}", files[shard][:-4] + bytes(4))
    for out in (tmp_path / "damaged", bucket / "damaged"):
        failure = cluster.cli("download", job_id, "--out", out, expect=1).stderr
        assert_mentions(failure, shard, "checksum is wrong")
    bucket.write(f"storage/jobs/{job_id}/{shard}", files[shard][:-1])
    with (
        gradmesh.Client(cluster.address) as client,
        pytest.raises(gradmesh.ClusterError, match=f"{shard} is cut short"),
    ):
        client.download(job_id, tmp_path / "damaged")
    assert not [*tmp_path.glob("damaged*"), *tmp_path.glob(".download*"), *bucket.keys("damaged")]


def test_a_download_leaves_nothing_on_a_full_disk(cluster, tmp_path):
    cluster.start(workers=1)
    job = line_job(tmp_path, 1)
    (tmp_path / "notes.bin").write_bytes(bytes(2 << 20))
    job["model"]["attachments"] = [tmp_path / "notes.bin"]
    job_id = cluster.submit(job, "--wait")
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=1m none small && "$@"; ended=$?; ls -A small; exit $ended'
    as_root = ["--map-root-user"] if os.geteuid() else []
    cluster.shell = ["unshare", *as_root, "--mount", "sh", "-c", script, "sh"]

    failed = cluster.cli("download", job_id, "--out", "small/model", expect=1)

    assert_mentions(failed.stderr, "notes.bin", "No space left on device")
    assert failed.stdout == ""


def test_both_clients_upload_the_data_files_of_a_folder(cluster, tmp_path):
    cluster.start(workers=0)
    job = line_job(tmp_path, 1)
    job["data"] |= {"train": tmp_path / "rows", "eval": tmp_path / "days/day=*"}
    (tmp_path / "days/day=2").mkdir(parents=True)
    wanted = ["rows/a.csv", "rows/more/b.csv", "days/day=1/c.csv"]

    with gradmesh.Client(cluster.address) as client:
        for submit in (
            lambda: cluster.submit(job, "--upload"),
            lambda: client.submit(gradmesh.Job(**job), upload=True),
        ):
            before = set(cluster.storage.glob("uploads/*/*"))
            for name in [*wanted, "rows/_SUCCESS", "rows/.cache/d.csv"]:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{name} {len(before)}")
            submit()
            added = set(cluster.storage.glob("uploads/*/*")) - before
            assert added == {stored(cluster, tmp_path / name) for name in wanted}

        (tmp_path / "rows/unfetched.csv").symlink_to(tmp_path / "nowhere")
        refusal = cluster.cli("submit", cluster.sandbox.job_file(job), "--upload", expect=2)
        assert "unfetched.csv" in refusal.stderr
        with pytest.raises(gradmesh.BadInputError, match=r"unfetched\.csv"):
            client.submit(gradmesh.Job(**job), upload=True)


def test_a_large_upload_is_verified_and_kept_when_clients_offer_it_again(cluster, tmp_path):
    cluster.start(workers=0)
    job = line_job(tmp_path, 1)
    # The coordinator needs two calls to verify a file of this size.
    (large := tmp_path / "large.bin").touch()
    os.truncate(large, 130 << 20)
    job["model"]["attachments"] = [large]
    assert "uploading" in cluster.cli("submit", cluster.sandbox.job_file(job), "--upload").stderr
    inode = stored(cluster, large).stat().st_ino

    with gradmesh.Client(cluster.address) as client, ThreadPoolExecutor() as pool:
        others = [pool.submit(client.submit, gradmesh.Job(**job), upload=True) for _ in range(3)]
        again = cluster.cli("submit", cluster.sandbox.job_file(job), "--upload")

    assert again.stderr == ""
    assert stored(cluster, large).stat().st_ino == inode
    assert {int(again.stdout), *(other.result() for other in others)} == {2, 3, 4, 5}
