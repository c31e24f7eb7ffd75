"""Accounts and roots hold for s3:// URLs, and the daemons' AWS credentials stay with them."""

import json
import tomllib

import pytest

import gradmesh
from harness import assert_mentions
from jobs import line_job
from object_store import ACCESS_KEY, SECRET_KEY, Bucket, without_any_store

# Users have no credentials of their own.
NO_KEYS = without_any_store() | {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none"}


def reading(path, folder):
    job = line_job(folder, 2)
    return job | {"data": job["data"] | {"train": path, "eval": path}}


def everything_written(folder):
    """Returns the bytes of all files in a test's folder, which has the programs' output too."""
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_job_reads_only_its_owners_part_of_a_bucket(cluster, bucket, object_store, tmp_path):
    rows = line_job(tmp_path, 1)["data"]["train"]
    own = {}
    for name in ("ada", "adam"):
        bucket.write(f"home/{name}/rows.csv", rows)
        object_store.files.create_dir(f"{bucket.name}-{name}")
        own[name] = Bucket(object_store.files, f"{bucket.name}-{name}").write("rows.csv", rows)
    cluster.storage = bucket / "home/ada/storage"
    roots = [bucket / "home/{user}", f"s3://{bucket.name}-{{user}}"]
    cluster.secure(*(f"--allow-root={root}" for root in roots))
    config = tomllib.loads((cluster.secrets / "coordinator/coordinator.toml").read_text())
    assert (config["storage"], config["allow-root"]) == (cluster.storage, roots)
    # Only the config file names the storage and the database.
    cluster.coordinator = cluster.sandbox.start(
        "gradmesh-coordinator",
        *("--config", cluster.secrets / "coordinator/coordinator.toml", "--listen=127.0.0.1:0"),
        *("--metrics-listen=off", "--cache", tmp_path / "cache"),
    )
    cluster.address = cluster.coordinator.wait_for_log(r"listening on (\S+:\d+)\s")[1]
    assert (cluster.secrets / "coordinator/coordinator.db").exists()
    cluster.add_worker("node")
    ada = cluster.add_user("ada") | NO_KEYS

    job = reading(bucket / "home/ada/*.csv", tmp_path)
    job["data"]["eval"] = own["ada"]
    job_id = cluster.submit(job, "--wait", env=ada)
    for path in (
        bucket / "home/adam/rows.csv",
        bucket / "home/ada/../adam/rows.csv",
        bucket / "home/*/rows.csv",
        bucket / "home/ada/storage/storage.id",
        own["adam"],
    ):
        job_file = cluster.sandbox.job_file(reading(path, tmp_path))
        assert "may read only in" in cluster.cli("submit", job_file, env=ada, expect=1).stderr

    cluster.cli("export", job_id, "--out", "exported", env=ada)
    cluster.cli("status", job_id, "--json", env=ada)
    stored = bucket.download("home/ada/storage", tmp_path / "stored")
    model = (stored / f"jobs/{job_id}/model.safetensors").read_bytes()
    assert (tmp_path / "exported/model.safetensors").read_bytes() == model
    written = everything_written(tmp_path)
    assert ACCESS_KEY.encode() not in written
    assert SECRET_KEY.encode() not in written


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_keys_are_not_quoted(run, bucket, tmp_path, variable):
    url = bucket.write("rows.csv", line_job(tmp_path, 1)["data"]["train"])
    wrong = {variable: "WRONG" + run.sandbox.environment[variable]}

    process = run.start(reading(url, tmp_path), "--out", "out", env=wrong)

    assert process.wait() != 0
    assert_mentions(process.stderr, url, "credentials")
    written = everything_written(tmp_path)
    assert ACCESS_KEY.encode() not in written
    assert SECRET_KEY.encode() not in written


def test_a_job_file_cannot_get_at_a_daemons_environment(cluster, run, tmp_path):
    (keys := tmp_path / "home/.aws/credentials").parent.mkdir(parents=True)
    keys.write_text("[default]\n")
    cluster.sandbox.environment |= {"HOME": str(tmp_path / "home"), "DAEMONS_OWN": "/" + SECRET_KEY}
    cluster.secure("--allow-root=/").start(workers=0)

    def submit(path):
        (job_file := tmp_path / "job.json").write_text(json.dumps(reading(path, tmp_path)))
        client.submit(job_file)

    with gradmesh.Client(cluster.address, config=cluster.secrets / "admin/client.toml") as client:
        with pytest.raises(gradmesh.BadInputError, match="DAEMONS_OWN is not set"):
            submit("${DAEMONS_OWN}")
        with pytest.raises(gradmesh.BadInputError, match="holds a credential"):
            submit("${AWS_SECRET_ACCESS_KEY}")
    for path in (str(keys), "/proc/1/environ"):
        job_file = cluster.sandbox.job_file(reading(path, tmp_path))
        assert "may read only in" in cluster.cli("submit", job_file, expect=1).stderr
    assert "holds a credential" in run.cli("check", tmp_path / "job.json", expect=2).stderr
    assert SECRET_KEY.encode() not in everything_written(tmp_path)
