"""Settings for the PyTorch and Keras references that run in the tests' own process."""

import sys


def pytest_collection_finish():
    # The reference models are tiny, so more threads would only spin on the cores that ranks need.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
