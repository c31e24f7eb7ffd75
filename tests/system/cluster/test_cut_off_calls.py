"""A stopping coordinator cancels the calls that reach it, and commands take that for an outage."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import grpc
import pytest

from jobs import endless_job, line_job


class Relay(grpc.GenericRpcHandler):
    """Passes calls on to a coordinator, except for every second one, which it cancels."""

    def __init__(self, cluster, channel):
        self._cluster, self._channel = cluster, channel
        self._server = grpc.server(ThreadPoolExecutor(), handlers=[self])
        self._address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def cli(self, *arguments, cancels_first=False, expect=0):
        self._calls, self._cancelled = count(cancels_first), 0
        process = self._cluster.cli(*arguments, "--coordinator", self._address, expect=expect)
        assert self._cancelled > 0
        return process

    def service(self, details):
        def relay(request, context):
            if next(self._calls) % 2:
                self._cancelled += 1
                context.abort(grpc.StatusCode.CANCELLED, "CANCELLED")
            yield from self._channel.unary_stream(details.method)(request)

        return grpc.unary_stream_rpc_method_handler(relay)


@pytest.fixture
def relay(cluster):
    with grpc.insecure_channel(cluster.start(workers=1).address) as channel:
        relay = Relay(cluster, channel)
        yield relay
        relay.stop()


def test_commands_that_wait_repeat_a_call_that_is_cut_off(cluster, relay, tmp_path):
    job_id = cluster.submit(line_job(tmp_path, 3))
    output = cluster.output(job_id)

    assert "model.safetensors" in relay.cli("wait", job_id).stdout
    assert relay.cli("logs", job_id, "-f").stdout == (output.directory / "job.log").read_text()
    relay.cli("download", job_id, "--out", "got")
    assert (tmp_path / "got/model.safetensors").read_bytes() == output.model_path.read_bytes()
    failure = relay.cli("status", job_id, cancels_first=True, expect=1).stderr
    assert "the coordinator is unavailable" in failure

    endless = cluster.submit(endless_job(tmp_path))
    cluster.wait_for_step(endless)
    assert "checkpoints/step-" in relay.cli("checkpoint", endless).stdout
