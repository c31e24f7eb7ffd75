"""Tests the package as pip installs it from a fresh clone."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import DEADLINE_SECONDS, GRADMESH, ROOT, assert_mentions

USER = """
import sys
class WithoutExtras:
    def find_spec(self, name, *_):
        if name in ("torch", "keras", "pandas", "transformers"):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, WithoutExtras())
import gradmesh
job = gradmesh.Job(
    data={"train": {"x": [1.0], "y": [3.0]}, "features": {"x": "number"}},
    model={"layers": {"inputs": "x", "dense": {"units": 1, "kernel_initializer": "ones"}}},
    losses={"label": "y", "loss": "mse"},
    optimizer="sgd",
)
gradmesh.Client
print(gradmesh.__file__, gradmesh.run(job).metrics[0]["loss"], flush=True)
gradmesh.export_torch
"""


@pytest.fixture
def clone(tmp_path):
    built = shutil.ignore_patterns("v1", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "client/python", tmp_path / "clone/client/python", ignore=built)
    shutil.copytree(ROOT / "proto", tmp_path / "clone/proto")
    return tmp_path / "clone"


def install(clone, target):
    offline = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--no-compile"]
    return subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", target, "client/python"],
        cwd=clone,
        env=os.environ | {"PYTHONPATH": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE_SECONDS,
    )


def test_it_installs_and_trains_without_its_extras(clone, sandbox, tmp_path):
    site = tmp_path / "site"
    pip = install(clone, site)
    assert pip.returncode == 0, pip.stdout

    environment = {"PYTHONPATH": site, "GRADMESH": GRADMESH, "XDG_CACHE_HOME": tmp_path}
    user = sandbox.start(sys.executable, "-c", USER, env=environment)

    assert user.wait() == 1
    assert user.stdout.split() == [str(site / "gradmesh/__init__.py"), "4"], user.stderr
    assert_mentions(user.stderr, "ModuleNotFoundError", "needs the extra gradmesh[torch]")
    source = clone / "client/python"
    wanted = {path.relative_to(source) for path in source.glob("gradmesh/**/*.*")}
    installed = {path.relative_to(site) for path in site.glob("gradmesh/**/*.*")}
    assert {"py.typed", "operators.txtpb", "job_pb2.pyi"} <= {path.name for path in wanted}
    assert wanted <= installed


def test_a_protoc_that_is_too_new_for_the_declared_protobuf_is_refused(clone, tmp_path):
    project = clone / "client/python/pyproject.toml"
    project.write_text(project.read_text().replace('"protobuf>=6', '"protobuf>=5'))

    pip = install(clone, tmp_path / "site")

    assert pip.returncode != 0
    assert_mentions(pip.stdout, "this protoc writes code for protobuf 6.", "must run on 5.")
