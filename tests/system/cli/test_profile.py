"""`--profile` writes a trace of every rank, and changes nothing else."""

import json
from collections import defaultdict

from harness import CASES, assert_mentions
from jobs import line_job


def events_of(result):
    return json.loads((result.directory / "profile.json").read_text())["traceEvents"]


def steps_in(events):
    return [event["name"] for event in events if event.get("cat") == "step"]


def test_it_shows_each_ranks_operators_exchanges_and_waits(run):
    job = [CASES / "recommender/job.yaml", "--mesh", "model=2", "--set", "train={steps: 40}"]
    plain, traced = run(*job), run(*job, "--profile")

    assert traced.losses == plain.losses
    assert not (plain.directory / "profile.json").exists()
    assert_mentions(traced.stdout, "profile.json")
    events = events_of(traced)
    ranks = {each["args"]["name"]: each["pid"] for each in events if each["name"] == "process_name"}
    assert sorted(ranks) == ["rank 0", "rank 1"]
    for pid in ranks.values():
        own = [event for event in events if event["pid"] == pid and event["ph"] == "X"]
        assert steps_in(own) == [f"step {step}" for step in range(21, 31)]
        names = {event["name"] for event in own}
        assert {"gradmesh.lookup", "all-to-all", "all-reduce", "wait for data", "update"} <= names
        assert {"aten", "backward"} <= {event["cat"] for event in own}
        assert_nested(own)


def assert_nested(events):
    """Perfetto drops an event that overlaps another of its thread only in part."""
    open_until = defaultdict(list)
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        begin, end = round(event["ts"], 3), round(event["ts"] + event["dur"], 3)
        ends = open_until[event["tid"]]
        while ends and ends[-1] <= begin:
            ends.pop()
        assert not ends or end <= ends[-1], event
        ends.append(end)


def test_a_short_job_is_traced_whole_and_names_stay_text(run, tmp_path):
    job = line_job(tmp_path, steps=3) | {"profile": {"steps": 5}}
    job["model"]["layers"][0]["name"] = job["losses"][0]["output"] = "línea"
    events = events_of(run(job))
    assert steps_in(events) == ["step 1", "step 2", "step 3"]
    assert any(event.get("args", {}).get("of") == "línea" for event in events)


def test_a_job_that_fails_later_leaves_its_profile(run, tmp_path):
    job = line_job(tmp_path, steps=100) | {"profile": {"steps": 2}}
    rates = {"piecewise_constant_decay": {"boundaries": [30], "values": [0.01, 1e30]}}
    failed = run(job | {"optimizer": {"sgd": {}, "schedule": rates}}, expect=1)
    assert_mentions(failed.stdout, "profile.json")
    assert steps_in(events_of(failed)) == ["step 21", "step 22"]
