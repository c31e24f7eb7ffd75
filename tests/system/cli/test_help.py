"""The command line explains itself: in its help, after a mistake, and in what it shows of a job."""

import json
import re
import subprocess

import pytest

from harness import CASES, GRADMESH, assert_mentions
from jobs import endless_job

FILLER = {"a", "an", "and", "as", "by", "for", "in", "is", "its", "of", "or", "s", "such", "the"}


def gradmesh(*words):
    return subprocess.run([GRADMESH, *words], capture_output=True, text=True, check=False)


def listed_commands():
    """Returns {command: its summary} from the top-level help."""
    return dict(re.findall(r"^  ([a-z]+)  +(.*)", gradmesh("--help").stdout, re.MULTILINE))


def arguments_in(page):
    """Returns {flag or positional argument: its help} from the --help of one command."""
    entries = {}
    for line in page[re.search(r"^[A-Z ]+:$", page, re.MULTILINE).start() :].splitlines():
        if entry := re.match(r" {2,10}(?:-\w, +)?([-\w]+)", line):
            name = entry[1]
            entries[name] = ""
        # The help starts in column 30, on the next line if the flag itself reaches that far.
        if line[:30].isspace() or (entry and line[28:30] == "  "):
            entries[name] += " " + line[30:]
    return entries


def explains(name, text):
    """Returns whether `text` has at least three words of substance that `name` lacks."""
    said, named = (set(re.findall(r"[a-z]+", each.lower())) for each in (text, name))
    return len(said - named - FILLER) >= 3


def test_every_command_and_flag_has_help_that_says_more_than_its_name():
    commands = listed_commands()
    assert {"run", "submit", "revoke"} <= commands.keys()
    helps = dict(commands)
    for command in commands:
        page = gradmesh(command, "--help").stdout
        helps |= {f"{command} {name}": text for name, text in arguments_in(page).items()}

    assert {"run job", "run --ranks", "logs --follow", "jobs --coordinator"} <= helps.keys()
    assert not {name: text for name, text in helps.items() if not explains(name, text)}
    assert "world size" in " ".join(helps["run --ranks"].split())


def test_the_top_level_help_says_where_to_start():
    start = gradmesh("--help").stdout.partition("Where to start:")[2]
    assert re.findall(r"^  gradmesh (\w+)", start, re.MULTILINE) == [
        "demo",
        "new",
        "run",
        "predict",
    ]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("train", ["run", "submit"]),
        ("fit job.yaml --ranks 2", ["run", "submit"]),
        ("ls", ["jobs"]),
        ("ps", ["jobs"]),
        ("sumbit job.yaml", ["submit"]),
        ("show status 7", ["status"]),
        ("help", ["--help"]),
        ("qqqqqqqqqq", []),
    ],
)
def test_an_unknown_command_is_named_with_the_likely_one(line, meant):
    result = gradmesh(*line.split())

    assert (result.returncode, result.stdout) == (2, "")
    assert_mentions(result.stderr, f'there is no command "{line.split()[0]}"', "gradmesh --help")
    assert re.findall(r'"(.*?)"', result.stderr.partition("did you mean")[2]) == meant


def test_a_hint_names_no_hidden_command_and_escapes_what_was_typed():
    message = gradmesh("extrac\x1b").stderr
    assert "extract" not in message
    assert r'"extrac\x1b"' in message


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("", ["give a command", "gradmesh demo"]),
        ("run", ["job is required", "gradmesh run --help"]),
        ("run job.yaml --rank 2", ["gradmesh run: The", "--rank", "gradmesh run --help"]),
        ("--json jobs", ['"--json"', "flags go after the command"]),
    ],
)
def test_any_other_mistake_points_to_the_right_help(line, parts):
    result = gradmesh(*line.split())
    assert result.returncode == 2
    assert_mentions(result.stderr, *parts)


def test_the_plan_is_shown_in_the_words_of_pytorch(run):
    rules = [{"match": "project/kernel", "dims": ["data", "unsharded"]}]
    options = [
        "--mesh=data=2",
        f"--set=layout.map={json.dumps(rules)}",
        "--set=train.recompute=true",
    ]

    text = run.check(CASES / "seq2seq/job.yaml", *options).stdout

    assert re.search(r"^project/kernel .* fully sharded \(FSDP\) ", text, re.MULTILINE)
    assert re.search(r"^project/bias .* data parallel \(DDP\) ", text, re.MULTILINE)
    assert re.search(r"^\S+/embeddings .* embedding table ", text, re.MULTILINE)
    assert_mentions(text, "OPTIMIZER STATE", "activation checkpointing")
    assert "slots" not in text.lower()


def test_a_healthy_first_run_shows_no_attempt_number_and_no_restart(cluster, tmp_path):
    cluster.start(workers=1)
    job_id = cluster.submit(endless_job(tmp_path))
    cluster.wait_for_step(job_id)

    for command in (["status"], ["watch", "--once"], ["logs"]):
        shown = cluster.cli(*command, job_id).stdout.replace(str(tmp_path), "")
        assert "running" in shown
        assert not re.search(r"attempt \d|restart", shown), shown
    # The folders keep their numbers: the first prepared the data.
    assert (cluster.output(job_id).directory / "attempts/2/rank-0.log").exists()


def test_a_restart_is_counted_with_its_cause(cluster, tmp_path):
    cluster.start(workers=1)
    job_id = cluster.submit(endless_job(tmp_path))
    cluster.wait_for_step(job_id)

    cluster.cli("drain", "worker-0")
    cluster.wait_for_state(job_id, "QUEUED")

    assert re.search(r"\nrestarts +1 \(drained: 1\)\n", cluster.cli("status", job_id).stdout)
    assert "is queued, after 1 restart\n" in cluster.cli("watch", job_id, "--once").stdout
