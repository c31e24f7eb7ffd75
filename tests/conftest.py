"""The fixtures of the system tests. Their classes are in tests/system/support."""

import gc
import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

pytest.register_assert_rewrite(
    "clusters", "comparisons", "harness", "recovery", "saboteur", "soak_storage"
)

from clusters import Cluster  # noqa: E402
from harness import Runner, Sandbox  # noqa: E402
from network import Network, why_unavailable  # noqa: E402
from object_store import ObjectStore, without_any_store  # noqa: E402

# A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


# No test may use the developer's own AWS account, or ask a cloud's metadata service for one.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= without_any_store()


def pytest_collection():
    # Test modules import PyTorch, Keras and Transformers, whose millions of objects never die.
    gc.disable()


def pytest_collection_finish():
    # Frozen objects are left out of every later pass of the garbage collector.
    gc.freeze()
    gc.enable()


@pytest.fixture
def sandbox(tmp_path):
    """Runs programs in `tmp_path`. A test fails if it leaves one of their processes behind."""
    # The path of a Unix socket is limited to 108 bytes, which `tmp_path` may exceed.
    with TemporaryDirectory() as temporary:
        sandbox = Sandbox(tmp_path, Path(temporary))
        yield sandbox
        sandbox.assert_no_process_left()


@pytest.fixture
def run(sandbox):
    """`run(job, *options)` gives a Result, and `run.refused(job, *options)` the message."""
    return Runner(sandbox)


@pytest.fixture
def cluster(sandbox):
    """Call `cluster.start(workers=2, slots=1)` first. Its daemons must stop cleanly at the end."""
    cluster = Cluster(sandbox)
    yield cluster
    cluster.stop()


@pytest.fixture
def network():
    if reason := why_unavailable():
        pytest.skip(reason)
    network = Network()
    yield network
    network.close()


@pytest.fixture(scope="session")
def object_store(tmp_path_factory):
    """A real S3 server on loopback, which the tests of one process share."""
    with ObjectStore(tmp_path_factory.mktemp("object-store")) as store:
        yield store


@pytest.fixture
def bucket(object_store, sandbox):
    """An empty Bucket, which the sandbox's programs can use."""
    sandbox.environment |= object_store.environment
    return object_store.new_bucket()
