"""The manual says what the programs do."""

import os
import re
import shlex

import numpy as np
import pytest
import yaml

from gradmesh.v1 import job_pb2
from harness import GRADMESH, ROOT
from inputs import write_csv
from interface import DAEMONS, commands, flags_of, help_of, metric_names
from manual import (
    MANUAL,
    PAGES,
    anchors,
    blocks,
    code_spans,
    entries,
    links,
    undescribed_flags,
    undescribed_keys,
)
from outputs import Output


def test_every_key_of_a_job_is_described_under_the_key_that_holds_it():
    assert not undescribed_keys(job_pb2.JobSpec.DESCRIPTOR)


def test_every_flag_is_described_under_its_command():
    flags = {command: flags_of("gradmesh", command) for command in commands()}
    assert not undescribed_flags(flags | {daemon: flags_of(daemon) for daemon in DAEMONS})


def test_every_metric_and_command_is_described():
    listed = {word for entry in entries(ROOT / "docs/monitoring.md") for word in entry.first_cell}
    assert not [name for name in metric_names() if not {name, f"gradmesh_{name}"} & listed]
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


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page, page.read_text())
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_source_path_exists():
    """The changelog is left out, since it also names what has gone."""
    source = re.compile(
        r"(bench|client|cmake|common|coordinator|deploy|docs|proto|tests|worker)/\S*"
    )
    # `gradmesh init` writes folders with the names of two source folders.
    written_by_init = re.compile(r"(coordinator|worker)/(\w+\.toml)?")
    missing = [
        f"{page.name}: {path}"
        for page in PAGES
        for path in code_spans(page.read_text())
        if page.name != "CHANGELOG.md" and source.fullmatch(path)
        if not written_by_init.fullmatch(path) and not any(ROOT.glob(path))
    ]
    assert not missing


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
