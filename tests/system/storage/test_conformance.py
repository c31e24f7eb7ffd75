"""Runs the storage suite of tests/conformance on a real S3 server. CTest runs it on disks."""

from collections import Counter

from faulty_proxy import FAULTS, FaultyProxy
from harness import DOUBLES

OPERATIONS = [
    *("GET", "HEAD", "PUT", "DELETE", "GET list-type", "GET uploads", "POST uploads"),
    *("PUT uploadId partNumber", "POST uploadId", "DELETE uploadId"),
]


def assert_suite_passes(sandbox, object_store, bucket, env=None, but=""):
    suite = sandbox.start(
        DOUBLES / "storage_tests",
        f"--gtest_filter=*/S3-{but}",
        env={
            "GRADMESH_TEST_BUCKET": bucket / "suite",
            "GRADMESH_TEST_UPLOADS": object_store.unfinished_uploads,
        }
        | (env or {}),
    )
    assert suite.wait() == 0, suite.stdout + suite.stderr
    assert "[       OK ] Each/StoreTest" in suite.stdout
    return suite.stdout


def test_s3_keeps_the_contract_of_a_file_system(sandbox, object_store, bucket):
    assert_suite_passes(sandbox, object_store, bucket)


def test_s3_keeps_that_contract_when_requests_fail(sandbox, object_store, bucket):
    outage = sandbox.directory / "outage"
    requests = Counter()
    after_outage = []

    def choose(request):
        if outage.exists():
            after_outage[:] = FAULTS
            return "reset"
        if request.is_retry:
            return None
        if after_outage:
            return after_outage.pop()
        # Each operation meets each fault in turn. Its later requests mostly pass, to save time.
        number = requests[request.operation]
        requests[request.operation] += 1
        return FAULTS[number % len(FAULTS)] if number < 30 or number % 7 == 0 else None

    with FaultyProxy(object_store.address) as proxy:
        proxy.choose = choose
        env = {"AWS_ENDPOINT_URL": proxy.endpoint, "GRADMESH_TEST_OUTAGE": outage}
        # The longest listing would take more requests than all other tests together.
        report = assert_suite_passes(sandbox, object_store, bucket, env, but="*BeyondOnePage*")

    assert "SKIPPED" not in report
    assert set(proxy.struck) == {(operation, fault) for operation in OPERATIONS for fault in FAULTS}
