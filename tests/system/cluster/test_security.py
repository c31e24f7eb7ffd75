"""What one user of a cluster with accounts can and cannot do to another, and to its files."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from comparisons import assert_close
from harness import assert_mentions, wait_for
from inputs import write_csv
from jobs import endless_job, line_job

SECRET = "x,y\n31337,1\n"


@pytest.fixture
def team(cluster, tmp_path):
    """Returns the environments of ada and bob. Each has a home, inside a root that all may read."""
    for name in ("ada", "bob"):
        (tmp_path / "data/home" / name).mkdir(parents=True)
    roots = [f"--allow-root={tmp_path}/data", f"--allow-root={tmp_path}/data/home/{{user}}"]
    cluster.secure(*roots).start(workers=1, slots=2)
    return cluster.add_user("ada"), cluster.add_user("bob")


def uploads(cluster):
    return sorted(path.parent.name for path in cluster.storage.glob("uploads/*/*"))


def test_a_user_changes_only_their_own_jobs_and_reads_those_that_are_shared(
    cluster, team, tmp_path
):
    ada, bob = team
    job = line_job(tmp_path, 200, name="merger") | {"labels": {"target": "acme"}}
    job_id = cluster.submit(job, "--wait", env=ada)
    readings = [["logs"], ["logs", "--rank", 0], ["download"], ["watch"], ["submit", "--resume"]]
    readings.append(["checkpoints"])
    changes = ["cancel", "pause", "resume", "checkpoint", "share", "delete"]

    for command in readings:
        refusal = cluster.cli(*command, job_id, env=bob, expect=1).stderr
        assert "not shared with" in refusal
        assert "merger" not in refusal
    seen = cluster.cli("status", job_id, "--json", env=bob).stdout
    assert json.loads(seen)["owner"] == "ada"
    waited = cluster.cli("wait", job_id, env=bob)
    for shown in (
        seen,
        cluster.cli("jobs", "--json", env=bob).stdout,
        waited.stdout + waited.stderr,
    ):
        for word in ("merger", "target", "acme", "line.csv", "mse", str(cluster.storage)):
            assert word not in shown

    def found_by_label(user):
        listing = json.loads(cluster.cli("jobs", "--json", "--label=target", env=user).stdout)
        return [job["name"] for job in listing.get("jobs", [])]

    assert (found_by_label(ada), found_by_label(bob)) == (["merger"], [])
    warm = line_job(tmp_path, 1) | {"optimizer": {"sgd": {"learning_rate": 0}}}
    warm["model"]["weights"] = cluster.output(job_id).model_path
    warm = cluster.sandbox.job_file(warm)
    assert "not shared with" in cluster.cli("submit", warm, env=bob, expect=1).stderr

    cluster.cli("share", job_id, "bob", env=ada)

    assert found_by_label(bob) == ["merger"]
    resume = ["submit", "--resume", job_id]
    assert "a job file of your own" in cluster.cli(*resume, env=bob, expect=2).stderr
    cluster.cli(*resume, cluster.sandbox.job_file(line_job(tmp_path, 201)), "--wait", env=bob)
    assert "starting after step 200" in cluster.cli("logs", job_id + 1, "--rank", 0, env=bob).stdout
    cluster.cli("download", job_id, "--out", "fetched", env=bob)
    for name in ("model.safetensors", "model.json", "metrics.jsonl"):
        assert (tmp_path / "fetched" / name).read_bytes() == (
            cluster.output(job_id).directory / name
        ).read_bytes()
    assert (
        "not an empty folder"
        in cluster.cli("download", job_id, "--out", "fetched", env=bob, expect=2).stderr
    )
    assert_close(
        cluster.output(cluster.submit(warm, "--wait", env=bob)).weights,
        cluster.output(job_id).weights,
        0,
    )
    for command in changes:
        assert (
            "only ada and administrators" in cluster.cli(command, job_id, env=bob, expect=1).stderr
        )
    cluster.cli("share", job_id, env=ada)
    cluster.cli("logs", job_id, env=bob, expect=1)
    cluster.cli("delete", job_id)


def test_a_job_reads_only_its_roots_whatever_links_and_dots_say(cluster, team, tmp_path):
    ada, bob = team
    home = tmp_path / "data/home/ada"
    outside, of_bob = tmp_path / "outside.csv", tmp_path / "data/home/bob/rows.csv"
    for path in (outside, of_bob):
        path.write_text(SECRET)
    cluster.submit(line_job(tmp_path, 1), "--wait", env=bob)
    (upload,) = cluster.storage.glob("uploads/bob/*")
    targets = [
        outside,
        of_bob,
        upload,
        next(cluster.storage.glob("cache/bob/*/*")),
        cluster.output(1).directory / "job.log",
        cluster.secrets / "worker/token",
    ]
    job = line_job(home, 1)

    def outcome(section, key, path):
        changed = job | {section: job[section] | {key: path}}
        submit = cluster.start_cli("submit", cluster.sandbox.job_file(changed), "--wait", env=ada)
        assert submit.wait() != 0
        assert "31337" not in submit.stderr
        return submit.stderr

    for number, target in enumerate(targets):
        (link := home / f"link-{number}.csv").symlink_to(target)
        assert "leads outside the folders" in outcome("model", "attachments", link)
    assert "leads outside the folders" in outcome("data", "train", home / "link-0.csv")
    assert "no file matches" in outcome("data", "train", home / "link-*.csv")
    assert "no file matches" in outcome("data", "train", tmp_path / "data/*/bob/rows.csv")
    assert "may read only in" in outcome("data", "train", home / "../bob/rows.csv")
    assert "may read only in" in outcome("data", "train", upload)
    (home / "model.safetensors.index.json").write_text('{"weight_map": {"a": "link-1.csv"}}')
    assert "leads outside the folders" in outcome("model", "weights", home)

    (shared := home / "shared.csv").symlink_to(shutil.copy(outside, tmp_path / "data"))
    job["data"]["eval"] = shared
    cluster.submit(job, "--wait", env=ada)
    assert uploads(cluster) == ["bob"]


def test_files_are_uploaded_once_and_freed_with_their_last_job(cluster, team, tmp_path):
    ada, _ = team
    for part in "ab":
        write_csv(tmp_path / f"part-{part}.csv", {"x": [0.5] * 300_000, "y": [2] * 300_000})
    job = line_job(tmp_path, 3)
    job["data"]["train"] = tmp_path / "part-*.csv"
    job = cluster.sandbox.job_file(job)

    first, second = (cluster.cli("submit", job, "--wait", env=ada) for _ in range(2))

    assert (first.stderr.count("uploading"), second.stderr.count("uploading")) == (2, 0)
    assert "600,000 rows" in cluster.cli("logs", 2, env=ada).stdout
    write_csv(tmp_path / "part-b.csv", {"x": [1, "one"], "y": [2, 2]})
    assert (
        f"{tmp_path}/part-b.csv:3" in cluster.cli("submit", job, "--wait", env=ada, expect=2).stderr
    )
    for path in tmp_path.glob("*.csv"):
        path.unlink()
    cluster.cli("submit", "--resume", 2, "--set", "train.steps=5", "--wait", env=ada)
    left = []
    for job_id in (3, 1, 2, 4):
        cluster.cli("delete", job_id, env=ada)
        left.append(len(uploads(cluster)))
    assert left == [2, 2, 2, 0]
    assert list((cluster.storage / "jobs").iterdir()) == []
    cluster.coordinator.stop()
    cluster.start_coordinator()
    assert cluster.submit(line_job(tmp_path, 1), env=ada) == 5


def test_retention_deletes_jobs_that_have_ended(cluster, tmp_path):
    cluster.secure().start(workers=1, options=["--retention-days", 2 / 86400])
    running = cluster.submit(endless_job(tmp_path))
    cluster.wait_for_step(running)
    assert "cancel it first" in cluster.cli("delete", running, expect=1).stderr
    assert uploads(cluster) == ["admin"]

    cluster.cancel(running)

    wait_for(lambda: not cluster.output(running).directory.exists(), "the folder to go")
    assert uploads(cluster) == []
    assert "no job" in cluster.cli("status", running, expect=1).stderr


def test_tokens_are_kept_hashed_and_out_of_sight_and_end_at_once(cluster, team, sandbox, tmp_path):
    ada, _ = team
    tokens = {
        path.parent.name: path.read_text().strip() for path in cluster.secrets.glob("*/token")
    }
    worker = sandbox.start(
        "gradmesh-worker",
        "--coordinator",
        cluster.address,
        "--ca",
        cluster.secrets / "worker/ca.pem",
        "--slots",
        1,
        env={"GRADMESH_TOKEN": tokens["worker"]},
    )
    job_id = cluster.submit(endless_job(tmp_path), "--ranks", 3, env=ada)
    cluster.wait_for_step(job_id)
    waiting = cluster.start_cli("wait", job_id, env=ada)

    texts = [Path(f"/proc/{pid}/cmdline").read_text() for pid in sandbox.processes()]
    texts += [str(env) for pid, env in sandbox.processes().items() if pid != worker.pid]
    listing = cluster.cli("accounts", "--json").stdout
    ids = {
        account["name"]: account["tokens"][0]["id"] for account in json.loads(listing)["accounts"]
    }
    assert not re.search("[0-9a-f]{64}", listing)
    assert "no administrator" in cluster.cli("revoke", ids["admin"], expect=1).stderr
    assert "no administrator" in cluster.cli("account", "admin", "--role", "user", expect=1).stderr
    cluster.cli("revoke", ids["ada"])
    assert waiting.wait() == 1
    assert "revoked" in waiting.stderr
    cluster.cli("revoke", ids["worker"])
    for each in (worker, cluster.workers["worker-0"]):
        assert each.wait() == 1
        assert_mentions(each.stderr, "refuses this worker", "revoked")
    cluster.coordinator.stop()
    cluster.start_coordinator()
    assert "revoked" in cluster.cli("jobs", env=ada, expect=1).stderr

    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "token"]
    texts += [path.read_bytes().decode(errors="replace") for path in files]
    assert not any(token in text for token in tokens.values() for text in texts)
    for path in [
        cluster.secrets,
        *cluster.secrets.glob("*/token"),
        *cluster.secrets.glob("**/*key*"),
    ]:
        assert path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) == 0, path


def test_a_client_takes_flags_then_the_environment_then_its_file(cluster, team, sandbox, tmp_path):
    shutil.copytree(cluster.secrets / "ada", tmp_path / "config/gradmesh")
    bob, admin = (cluster.secrets / name / "token" for name in ("bob", "admin"))

    def complaint(*options, env=None):
        process = sandbox.start("gradmesh", "accounts", *options, env=env)
        process.wait()
        return process.stderr

    assert "the account ada" in complaint()
    assert "the account bob" in complaint(env={"GRADMESH_TOKEN": bob.read_text()})
    assert complaint("--token-file", admin, env={"GRADMESH_TOKEN": bob.read_text()}) == ""
    assert "unix:nowhere" in complaint(env={"GRADMESH_COORDINATOR": "unix:nowhere"})
    assert bob.read_text().strip() not in complaint("--token-file", bob.read_text().strip())
    assert bob.read_text().strip() not in complaint("--config", bob)
    (tmp_path / "plain.toml").write_text(f'coordinator = "{cluster.address}"\n')
    assert "--ca if it has TLS" in complaint("--config", "plain.toml")
    assert "only under TLS" in complaint("--config", "plain.toml", "--token-file", admin)
    (tmp_path / "typo.toml").write_text('cordinator = "a:1"\n')
    assert_mentions(complaint("--config", "typo.toml"), "typo.toml", '"cordinator"')
    assert sandbox.start("gradmesh", "init", "other", "--host=127.0.0.1", "--storage=s").wait() == 0
    (line,) = complaint("--ca", "other/admin/ca.pem").splitlines()
    assert "over TLS" in line
    assert sandbox.start("gradmesh", "init", "other", "--host=127.0.0.1", "--storage=s").wait() == 2


# No host has this address, so nothing could listen on it even if it were not refused.
@pytest.mark.parametrize(
    ("program", "option"),
    [
        ("coordinator", "--listen"),
        ("coordinator", "--metrics-listen"),
        ("worker", "--metrics-listen"),
    ],
)
def test_a_server_refuses_other_hosts_without_tls_unless_told(sandbox, program, option):
    local = {"--listen": "127.0.0.1:0", "--metrics-listen": "off", "--storage": "storage"}
    options = (local if program == "coordinator" else {"--coordinator": "unix:none"}) | {
        option: "192.0.2.1:7470"
    }
    words = [f"{name}={value}" for name, value in options.items()]

    refused = sandbox.start(f"gradmesh-{program}", *words)
    assert refused.wait() == 2
    assert_mentions(refused.stderr, "gradmesh init", "--insecure")
    told = sandbox.start(f"gradmesh-{program}", *words, "--insecure")
    assert told.wait() == 1
    assert "must be a HOST:PORT of this host" in told.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the privilege to act as another user")
def test_the_private_cluster_takes_no_calls_from_other_users(run, sandbox, tmp_path):
    sandbox.temporary.chmod(0o777)
    process = run.start(endless_job(tmp_path), "--out", "out", env={"GRADMESH_TOKEN": "unrelated"})
    wait_for(lambda: (tmp_path / "out/metrics.jsonl").exists(), "a step")
    sockets = [path for path in sandbox.temporary.glob("gradmesh-*/*") if path.is_socket()]
    knock = (
        "import os, socket, sys; s = socket.socket(socket.AF_UNIX); "
        "os.setuid(int(sys.argv[1])); s.connect(sys.argv[2])"
    )

    assert sorted(path.name for path in sockets) == ["coordinator.socket", "lease"]
    for path in sockets:
        own, other = (
            subprocess.run(
                [sys.executable, "-c", knock, user, path], capture_output=True, text=True
            )
            for user in ("0", "65534")
        )
        assert own.returncode == 0
        assert "PermissionError" in other.stderr
    process.stop()
