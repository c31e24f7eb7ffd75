"""Real jobs wait for each other, pass each other and make room, and lose nothing by it."""

import json
import re

from harness import assert_mentions, wait_for
from jobs import endless_job, line_job
from recovery import Training, history, sturdy_job


def assert_no_step_was_repeated(output):
    events = re.findall(r"checkpoint of step (\d+)| at step (\d+) of ", history(output))
    starts = [int(start) for _, start in events if start]
    for log in output.directory.glob("attempts/*/rank-0.log"):
        assert "finished" in log.read_text(), log
    assert starts[0] == 0 < starts[1]


def test_a_higher_priority_preempts_through_a_checkpoint(cluster, tmp_path):
    cluster.start(workers=2, slots=1)
    low = Training(cluster, sturdy_job(tmp_path, checkpoint={"every_steps": 10**9}))
    low.await_steps(20)

    urgent = cluster.submit(line_job(tmp_path, 5), "--ranks", 2, "--set", "resources.priority=1")

    assert "evaluation" in cluster.cli("wait", urgent).stdout
    low.await_ranks(2)
    assert low.status["restarts_by_cause"] == {"preempted": 1}
    assert low.status.get("restarts", 0) == 0
    assert f"preempted by job {urgent}, which has a higher priority" in history(low.output)
    low.assert_ends_as_if_undisturbed()
    assert_no_step_was_repeated(low.output)


def test_of_two_large_jobs_one_gets_all_its_slots_and_small_ones_do_not_starve_the_other(
    cluster, tmp_path
):
    cluster.start(workers=3, slots=1)
    first = cluster.submit(endless_job(tmp_path), "--ranks", 2)
    cluster.wait_for_step(first)
    second = cluster.submit(line_job(tmp_path, 5), "--ranks", 3)
    cluster.wait_for_reason(second, "first in line: the job needs 3 slots, but only 1 is free")
    wait_for(
        lambda: sum(w.get("free_slots", 0) for w in cluster.listed_workers().values()) == 1,
        "the slot that it cannot use to be free",
    )

    small, third = (cluster.submit(endless_job(tmp_path)) for _ in range(2))
    cluster.wait_for_step(small)
    cluster.wait_for_reason(third, f"behind job {second}")
    cluster.cancel(first)

    assert len(cluster.wait_for_state(second, "SUCCEEDED")["workers"]) == 3
    assert f"preempted by job {second}, which it had overtaken" in history(cluster.output(small))
    cluster.wait_for_step(third)
    assert cluster.wait_for_state(small, "RUNNING")["checkpoints"]


def test_a_quota_holds_back_only_its_user(cluster, tmp_path):
    cluster.secure().start(workers=1, slots=3)
    ada, bob = cluster.add_user("ada", "--quota", 1), cluster.add_user("bob")
    job = cluster.sandbox.job_file(endless_job(tmp_path))

    running, waiting = (cluster.submit(job, env=ada) for _ in range(2))
    cluster.wait_for_step(running)
    cluster.submit(line_job(tmp_path, 5), "--wait", env=bob)

    cluster.wait_for_reason(waiting, "its owner holds 1 of a quota of 1")
    assert (
        "the quota of ada is 1"
        in cluster.cli("submit", job, "--ranks", 2, env=ada, expect=1).stderr
    )
    refusal = cluster.cli("submit", job, "--set", "resources.priority=1", env=ada, expect=1).stderr
    assert_mentions(refusal, "resources.priority", "at most 0")
    cluster.cli("account", "ada", "--quota", 2)
    cluster.wait_for_step(waiting)


def test_a_drained_worker_hands_its_job_on_and_stays_drained(cluster, tmp_path):
    cluster.start(workers=2, slots=1)
    training = Training(cluster, sturdy_job(tmp_path, resources={"ranks": 1}))
    training.await_steps(20)
    (name,) = training.status["workers"]
    logs = cluster.start_cli("logs", training.id, "-f", "--rank", 0)
    wait_for(lambda: "attempts/2" in logs.stdout, "the log to be followed")

    assert "runs nothing" in cluster.cli("drain", name).stdout

    training.await_ranks(1)
    assert training.status["workers"] != [name]
    assert training.status["restarts_by_cause"] == {"drained": 1}
    cluster.coordinator.stop()
    cluster.start_coordinator()
    assert (
        wait_for(lambda: cluster.listed_workers().get(name), name)["why_unavailable"]
        == "is drained"
    )
    cluster.cli("drain", name, "--undo")
    assert cluster.listed_workers()[name]["why_unavailable"] == ""
    assert "nobody" in cluster.cli("drain", "nobody", expect=1).stderr
    training.assert_ends_as_if_undisturbed()
    assert logs.wait() == 0
    attempts = sorted(training.output.directory.glob("attempts/[23]/rank-0.log"))
    assert logs.stdout == "".join(path.read_text() for path in attempts)


def test_a_job_whose_time_is_up_leaves_a_checkpoint(cluster, tmp_path):
    cluster.start(workers=1)
    job = endless_job(tmp_path) | {"checkpoint": {"on_best": False}}
    job_id = cluster.submit(job, "--set", "resources.max_seconds=5")

    assert "resources.max_seconds" in cluster.cli("wait", job_id, expect=1).stderr

    (checkpoint,) = cluster.status(job_id)["checkpoints"]
    assert int(checkpoint["step"]) == len(cluster.output(job_id).steps)


def test_jobs_are_found_by_label_and_state(cluster, tmp_path):
    cluster.start(workers=0)
    job = line_job(tmp_path, 1, name="a\x1b[2Jb") | {"labels": {"team": "ads\n' OR 1=1"}}
    ids = [cluster.submit(job, *more) for more in ([], ["--label=team=maps"], ["--label=try=2"])]
    cluster.cancel(ids[2])

    def found(*options):
        listing = json.loads(cluster.cli("jobs", "--json", *options).stdout)
        return [int(job["id"]) for job in listing.get("jobs", [])]

    assert found("--label", "team=ads\n' OR 1=1") == [ids[2], ids[0]]
    assert found("--label", "try") == found("--state", "cancelled") == [ids[2]]
    assert found("--label", "team", "--state", "queued") == [ids[1], ids[0]]
    assert found("--owner", "ada") == []
    table = cluster.cli("jobs").stdout
    assert len(table.splitlines()) == 4
    assert "\x1b" not in table + cluster.cli("status", ids[0]).stdout
    assert "cancelled" in cluster.cli("jobs", "--state", "canceled", expect=2).stderr
    assert len({cluster.submit(job, "--request-id", "once") for _ in range(2)}) == 1


def test_watch_draws_the_loss_and_each_ranks_time(cluster, tmp_path):
    cluster.start(workers=2, slots=1)
    training = Training(cluster, sturdy_job(tmp_path))
    training.await_steps(600)

    picture = cluster.cli("watch", training.id, "--once").stdout

    print(picture)
    curve = [line.partition(" |")[2] for line in picture.splitlines() if " |" in line]
    # The loss falls from the top left to the bottom.
    assert curve[0][:5].strip()
    assert not curve[0][-40:].strip()
    assert curve[-1][-50:].strip()
    assert not curve[-1][:3].strip()
    assert re.search(r"RANK +DATA d +COMPUTE # +EXCHANGE x +UPDATE u", picture)
    assert re.findall(r"^(\d) .* MB +d*#+x+u*$", picture, re.MULTILINE) == ["0", "1"]
