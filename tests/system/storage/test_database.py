"""The coordinator's database is on a full disk, lost, damaged or outdated, or lacks its storage."""

import json
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from harness import assert_mentions, wait_for
from jobs import endless_job, line_job

REBUILD = "--rebuild-database"


def refusal(cluster, *options, expect=1):
    """Returns the message of a coordinator that must not start."""
    secrets = cluster.secrets
    config = ("--config", secrets / "coordinator/coordinator.toml") if secrets else ()
    process = cluster.sandbox.start(
        "gradmesh-coordinator",
        *("--storage", cluster.storage, "--listen", "127.0.0.1:0", "--metrics-listen", "off"),
        *options,
        *config,
        shell=cluster.shell,
    )
    wait_for(lambda: process.returncode is not None or "listening" in process.stderr, "its start")
    assert process.stop() == expect, process.stderr
    return process.stderr


def listed(cluster):
    return {int(job["id"]): job for job in json.loads(cluster.cli("jobs", "--json").stdout)["jobs"]}


def states(cluster):
    return {job_id: job["state"] for job_id, job in listed(cluster).items()}


def contents(folder):
    """Returns all files but the empty ones, such as locks."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    return {path: path.read_bytes() for path in files}


@pytest.fixture
def small_disk(cluster, tmp_path):
    """Puts the storage on a tmpfs of 8 MiB, and returns the path at which the test reaches it."""
    as_root = ["--map-root-user"] if os.geteuid() else []
    if subprocess.run(["unshare", *as_root, "--mount", "true"]).returncode:
        pytest.skip("needs the privilege to make namespaces")
    cluster.storage.mkdir()
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo && exec cat'
    command = ["unshare", *as_root, "--mount", "sh", "-c", script, cluster.storage]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        as_user = ["--user", "--preserve-credentials"] if as_root else []
        cluster.shell = ["nsenter", f"--target={holder.pid}", "--mount", *as_user]
        yield Path(f"/proc/{holder.pid}/root{cluster.storage}")


def fill(path):
    with path.open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(65536))
    assert shutil.disk_usage(path).free == 0


def test_a_full_disk_confirms_only_what_is_stored_and_can_be_freed(cluster, small_disk, tmp_path):
    cluster.secure().start(workers=0)
    ann = cluster.add_user("ann")
    kept, cancelled, large = (cluster.submit(line_job(tmp_path, 1)) for _ in range(3))
    cluster.cancel(large)
    filler = small_disk / f"jobs/{large}/filler"
    fill(filler)

    # The last page of the write-ahead log is too small for any change.
    assert "No account has gained access" in cluster.cli("share", kept, "ann", expect=1).stderr
    cluster.cli("logs", kept, env=ann, expect=1)
    assert "not stored yet" in cluster.cli("pause", kept, expect=1).stderr
    refused = cluster.cli("submit", cluster.sandbox.job_file(line_job(tmp_path, 1)), expect=1)
    assert "is full" in refused.stderr
    cluster.cli("cancel", cancelled)

    cluster.coordinator.stop(signal.SIGKILL)
    fill(filler)
    cluster.start_coordinator()
    assert states(cluster) == {kept: "PAUSED", cancelled: "CANCELLED", large: "CANCELLED"}
    cluster.cli("logs", kept, env=ann, expect=1)

    fill(filler)
    cluster.cli("delete", large)
    assert not filler.parent.exists()
    cluster.cli("share", kept, "ann")
    cluster.cli("logs", kept, env=ann)


def test_a_start_that_fails_with_room_on_the_disk_keeps_the_ranks_drafts(cluster, tmp_path):
    cluster.start(workers=0).submit(line_job(tmp_path, 1))
    cluster.stop()
    # The next start must write the new paths, and the limit fails that write.
    cluster.storage = cluster.storage.rename(tmp_path / "moved")
    cluster.shell = ["prlimit", "--fsize=2000"]
    draft = cluster.output(1).directory / "attempts/2/model.safetensors.draft-0123456789abcdef"
    draft.parent.mkdir(parents=True)
    draft.touch()

    assert "coordinator.db" in refusal(cluster)

    assert draft.exists()


def lose_the_database(database):
    database.unlink()
    return "is missing or empty"


def lose_the_log(database):
    Path(f"{database}-wal").unlink()
    return "is missing or empty"


def cut_the_log(database):
    log = Path(f"{database}-wal")
    os.truncate(log, log.stat().st_size * 2 // 3)
    return "is older than the storage"


def zero_the_header(database):
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with database.open("r+b") as file:
        file.write(bytes(100))
    return "is damaged"


def change_a_record(database):
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    database.write_bytes(database.read_bytes().replace(b"vision", b"fusion"))
    return "is damaged"


def test_a_lost_or_damaged_database_is_noticed_and_rebuilt(cluster, tmp_path):
    cluster.secure().start(workers=0)
    ann = cluster.add_user("ann")
    job = line_job(tmp_path, 1)
    request = ("--request-id=once", "--label=team=vision", "--upload")
    shared = cluster.submit(job, *request, env=ann)
    revoked, cancelled, paused, deleted = (cluster.submit(job) for _ in range(4))
    cluster.cli("share", revoked, "ann")
    cluster.cli("share", shared, "bob")
    cluster.cli("pause", paused)
    cluster.cancel(cancelled)
    cluster.cancel(deleted)
    cluster.cli("delete", deleted)
    cluster.cli("share", revoked)
    before = listed(cluster)
    cluster.coordinator.stop(signal.SIGKILL)
    killed = shutil.copytree(cluster.storage, tmp_path / "killed")

    for harm in (lose_the_log, cut_the_log, zero_the_header, change_a_record, lose_the_database):
        cluster.stop()
        shutil.rmtree(cluster.storage)
        shutil.copytree(killed, cluster.storage)
        cause = harm(cluster.storage / "coordinator.db")
        found = contents(cluster.storage)
        assert_mentions(refusal(cluster), cause, REBUILD)
        assert contents(cluster.storage) == found

        cluster.start_coordinator(REBUILD)
        for job_id, rebuilt in listed(cluster).items():
            for field in ("owner", "state", "labels", "shared_with", "submit_time"):
                assert rebuilt.get(field) == before[job_id].get(field), (harm, job_id)
        assert listed(cluster).keys() == before.keys()

    assert cluster.submit(job, *request, env=ann) == shared
    assert cluster.submit(job) == deleted + 1
    cluster.cli("logs", revoked, env=ann, expect=1)


def test_a_job_of_which_only_a_damaged_copy_is_left_blocks_no_later_start(cluster, tmp_path):
    cluster.start(workers=0)
    kept, lost = (cluster.submit(line_job(tmp_path, 1)) for _ in range(2))
    cluster.stop()
    lose_the_database(cluster.storage / "coordinator.db")
    (cluster.storage / f"records/{lost}").write_bytes(bytes(100))
    shutil.rmtree(cluster.output(lost).directory)

    for options in ([REBUILD], []):
        cluster.start_coordinator(*options)
        assert list(states(cluster)) == [kept]
        cluster.stop()


def test_running_jobs_outlast_the_loss_of_the_database(cluster, sandbox, tmp_path):
    database = tmp_path / "outside.db"
    cluster.start(workers=1, options=["--database", database])
    running = cluster.submit(endless_job(tmp_path), "--upload")
    cluster.wait_for_step(running)
    ranks = sandbox.rank_pids()
    # The answer to this call shows that the storage has the job's latest record.
    cluster.cli("share", running)
    cluster.coordinator.stop(signal.SIGKILL)
    database.unlink()

    assert "is missing" in refusal(cluster, "--database", database)
    cluster.start_coordinator("--database", database, REBUILD)

    steps = len(cluster.output(running).steps)
    wait_for(lambda: len(cluster.output(running).steps) > steps, "more steps")
    assert sandbox.rank_pids() == ranks
    cluster.cancel(running)


def test_a_restored_backup_is_brought_up_to_date(cluster, tmp_path):
    cluster.secure().start(workers=0)
    ann = cluster.add_user("ann")
    job = line_job(tmp_path, 1)
    revoked, cancelled, deleted, damaged = (cluster.submit(job) for _ in range(4))
    for job_id in (revoked, damaged):
        cluster.cli("share", job_id, "ann")
    backup, database = tmp_path / "backup.db", cluster.storage / "coordinator.db"
    assert "administrators" in cluster.cli("backup", "--out", backup, env=ann, expect=1).stderr
    assert not list(tmp_path.glob("backup.db*"))
    cluster.cli("backup", "--out", backup)
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert "already there" in cluster.cli("backup", "--out", database, expect=2).stderr
    cluster.cli("share", revoked)
    for job_id in (cancelled, deleted):
        cluster.cancel(job_id)
    cluster.cli("delete", deleted)
    later = cluster.submit(job)
    cluster.stop()

    shutil.copy(backup, database)
    os.truncate(cluster.storage / f"records/{damaged}", 50)
    assert_mentions(refusal(cluster), "is older than the storage", REBUILD)
    cluster.start_coordinator(REBUILD)

    expected = {revoked: "QUEUED", cancelled: "CANCELLED", damaged: "PAUSED", later: "QUEUED"}
    assert states(cluster) == expected
    assert not any(each.get("shared_with") for each in listed(cluster).values())
    (kept,) = cluster.storage.glob("coordinator.db-rebuilds/*/old.db")
    assert kept.read_bytes() == backup.read_bytes()


def test_storage_that_is_not_mounted_or_not_the_databases_own(cluster, sandbox, tmp_path):
    cluster.start(workers=0)
    job_id = cluster.submit(line_job(tmp_path, 1))
    assert "another coordinator" in refusal(cluster, "--database", tmp_path / "second.db", REBUILD)
    cluster.stop()
    away = cluster.storage.rename(tmp_path / "away")
    cluster.storage.mkdir()
    (memo,) = (sandbox.directory / "state/gradmesh").iterdir()
    outside = shutil.copy(away / "coordinator.db", tmp_path / "outside.db")

    assert_mentions(refusal(cluster, REBUILD), "may not be mounted", f"on purpose, remove {memo}")
    remembered = memo.rename(tmp_path / "memo")
    assert_mentions(refusal(cluster, "--database", outside), "may not be mounted", str(outside))
    assert not list(cluster.storage.iterdir())

    cluster.start_coordinator()
    cluster.stop()
    assert "belongs to another storage" in refusal(cluster, "--database", outside)

    shutil.rmtree(cluster.storage)
    away.rename(cluster.storage)
    remembered.rename(memo)
    cluster.start_coordinator()
    assert states(cluster) == {job_id: "QUEUED"}


def test_a_storage_in_a_bucket(cluster, bucket, tmp_path):
    cluster.storage = bucket / "storage"
    assert "give --database a path on a local disk" in refusal(cluster, expect=2)
    options = ("--database", tmp_path / "db", "--allow-root", bucket / "data")
    cluster.start(workers=0, options=options)
    job = line_job(tmp_path, 1)
    job["data"] |= {"train": bucket / "data/rows.csv", "eval": bucket / "data/rows.csv"}
    queued, cancelled, deleted = (cluster.submit(job) for _ in range(3))
    for job_id in (cancelled, deleted):
        cluster.cancel(job_id)
    cluster.cli("delete", deleted)
    for database in ("db", "second.db"):
        assert "another coordinator" in refusal(cluster, "--database", tmp_path / database, REBUILD)

    cluster.coordinator.stop(signal.SIGKILL)
    (tmp_path / "db").unlink()
    cluster.start_coordinator(*options, REBUILD)

    assert states(cluster) == {queued: "QUEUED", cancelled: "CANCELLED"}
    assert cluster.submit(job) == deleted + 1
