"""The manual says what the programs do."""

import os
import re
import shlex

import numpy as np
import pytest
import yaml

from gradmesh.v1 import job_pb2
from harness import GRADMESH, ROOT, Output, write_csv
from interface import commands, flags_of, help_of, metric_names

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"])
MANUAL = "\n".join(page.read_text() for page in PAGES)


def blocks(text, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def fields_under(message, seen):
    if message not in seen and not message.GetOptions().map_entry:
        seen.add(message)
        for field in message.fields:
            yield field
            if field.message_type:
                yield from fields_under(field.message_type, seen)


def test_every_key_of_a_job_is_described():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))
    fields = fields_under(job_pb2.JobSpec.DESCRIPTOR, set())
    assert not sorted(field.full_name for field in fields if field.name not in words)


def test_every_metric_and_command_is_described():
    monitoring = (ROOT / "docs/monitoring.md").read_text()
    assert not [name for name in metric_names() if f"`{name}`" not in monitoring]
    assert not [name for name in commands() if not re.search(rf"(`|gradmesh ){name}\b", MANUAL)]


def test_every_command_has_an_example():
    assert {"run", "submit", "init", "revoke"} <= set(commands())
    for command in commands():
        assert f"Example: gradmesh {command}" in help_of("gradmesh", command)


def test_every_command_line_has_only_flags_that_exist():
    text = "\n".join(blocks(MANUAL, "sh|console")).replace("\\\n", "")
    lines = re.findall(r"^(?:\$ )?(gradmesh(?:-\w+)? .*)", text, re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        program, *words = shlex.split(line, comments=True)
        command = words[:1] if program == "gradmesh" and words[0][0] != "-" else []
        assert set(command) <= set(commands()), line
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert flags <= set(flags_of(program, *command)), line


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"


@pytest.mark.parametrize("snippet", blocks(MANUAL, "yaml"), ids=lambda text: text.split(":")[0])
def test_a_snippet_is_a_part_of_a_valid_job(run, snippet):
    part = yaml.safe_load(snippet)
    job = yaml.safe_load(blocks((ROOT / "README.md").read_text(), "yaml")[0])
    job["data"]["features"] |= part.pop("features", {})
    job["model"] |= part.pop("model", {})
    run.check(job | part, "--print-spec")


def test_the_commands_of_the_readme_work(sandbox):
    readme = (ROOT / "README.md").read_text()
    random = np.random.default_rng(0)
    size, user, film = random.integers(20, 99, size=(3, 200))
    write_csv(sandbox.directory / "flats.csv", {"size": size, "price": size * 3.5})
    write_csv(sandbox.directory / "new.csv", {"size": [50, 70]})
    write_csv(sandbox.directory / "ratings.csv", {"user": user, "film": film, "rating": user % 5})
    first, second = (b for b in blocks(readme, "sh") if "gradmesh run job.yaml" in b)

    def follow(script):
        path = {"PATH": f"{GRADMESH.parent}:{os.defpath}"}
        shell = sandbox.start("/bin/sh", "-ec", script, env=path)
        assert shell.wait() == 0, shell.stderr
        return shell.stdout

    assert follow(first).count('{"price": ') == 2
    (sandbox.directory / "job.yaml").write_text(blocks(readme, "yaml")[0])
    follow(second)
    one, other = (Output(sandbox.directory / "runs" / name) for name in ("films", "films-2"))
    assert one.losses == pytest.approx(other.losses, rel=1e-4)
