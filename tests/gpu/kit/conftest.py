"""The fixtures of the stages. Plain pytest runs a stage's file too, but writes no report."""

import os
from pathlib import Path

import pytest

from device import Device
from judge import Judge
from ledger_plugin import LedgerPlugin
from runner.ledger import Ledger


def pytest_configure(config):
    if folder := os.environ.get("GRADMESH_KIT_LEDGER"):
        only = os.environ["GRADMESH_KIT_ONLY"]
        config.pluginmanager.register(LedgerPlugin(Ledger(Path(folder)), only))


@pytest.fixture
def device(sandbox):
    """Starts jobs on the host's GPU, or on its CPU if it has none."""
    device = Device(sandbox)
    yield device
    device.abandon_jobs()


@pytest.fixture
def judge(request):
    """Compares results and notes figures. A failed comparison fails the test at its end."""
    return Judge(request.node.user_properties)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    faults = item.funcargs["judge"].faults if "judge" in item.funcargs else []
    try:
        result = yield
    except (Exception, pytest.fail.Exception) as error:
        for fault in faults:
            error.add_note(f"Before that, {fault}")
        raise
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    return result
