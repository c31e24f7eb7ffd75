"""Keeps PyTorch, Keras and transformers cheap in the process that runs the tests."""

import gc
import sys

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Those libraries create about a million lasting objects when they are imported, and each full
    # garbage collection would visit them all. Tracing a module would trigger several of those.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_collection_finish():
    # The reference models are tiny, so more threads would only spin on the cores that ranks need.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
