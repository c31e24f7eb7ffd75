"""Runs deployment tools, such as Helm, on the files of deploy/."""

import os
import shutil
import subprocess

import pytest
import yaml

from harness import DEADLINE_SECONDS, ROOT

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/gradmesh"
EVERYTHING = "--set=dataClaim=data,monitoring.operator=true,monitoring.dashboards=true"


def deploy_tool(name):
    path = shutil.which(name, path=os.environ.get("GRADMESH_DEPLOY_TOOLS"))
    if not path:
        pytest.skip(f"needs {name}, which ./dev test installs")
    return path


def output_of(tool, *arguments, **options):
    command = [deploy_tool(tool), *arguments]
    return subprocess.check_output(command, text=True, timeout=DEADLINE_SECONDS, **options)


def rendered(*options, values=None):
    """Returns the chart's objects by their kind and name."""
    command = ["template", "lab", CHART, "--values=-", *options]
    documents = yaml.safe_load_all(output_of("helm", *command, input=yaml.safe_dump(values or {})))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents if each}


def pod_of(chart, role):
    return chart["StatefulSet", f"lab-{role}"]["spec"]["template"]
