"""The gRPC channel under `Client`: retries, pagination, and status codes as exceptions."""

import time
from collections.abc import Iterator

import grpc
from google.protobuf.message import Message

from gradmesh.errors import AccessError, BadInputError, ClusterError, GradmeshError, LimitError
from gradmesh.settings import Settings
from gradmesh.socket_owner import may_call
from gradmesh.v1 import coordinator_pb2

_CALL_SECONDS = 30.0
_LONGEST_RESTART_SECONDS = 60.0
_RETRY_SECONDS = 0.2
_OPTIONS = {
    # The plan of a large model exceeds gRPC's default limit of 4 MiB.
    "grpc.max_receive_message_length": 64 << 20,
    "grpc.enable_http_proxy": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Keepalive pings end a stream whose server has frozen or vanished.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}
_Code = grpc.StatusCode
_OUTAGES = (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.DEADLINE_EXCEEDED)
_EXCEPTIONS: dict[grpc.StatusCode, type[GradmeshError]] = {
    _Code.INVALID_ARGUMENT: BadInputError,
    _Code.NOT_FOUND: BadInputError,
    _Code.FAILED_PRECONDITION: BadInputError,
    # The coordinator reports this code if a file changed while it was being uploaded.
    _Code.DATA_LOSS: BadInputError,
    _Code.PERMISSION_DENIED: AccessError,
    _Code.RESOURCE_EXHAUSTED: LimitError,
}


class Connection:
    """A channel to one coordinator, whose calls survive a restart of that coordinator.

    Calls are retried only once the coordinator has answered one. A call that fails raises a
    GradmeshError.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        options = list(_OPTIONS.items())
        if settings.ca is None:
            self._channel = grpc.insecure_channel(settings.address, options)
        else:
            credentials = grpc.ssl_channel_credentials(settings.ca)
            self._channel = grpc.secure_channel(settings.address, credentials, options)
        self._metadata = [("authorization", f"Bearer {settings.token}")] if settings.token else []
        # Before the first response, a failure more likely means a wrong address than a restart.
        self._has_answered = False

    def close(self) -> None:
        self._channel.close()

    def call[M: Message](
        self, method: str, request: Message, answer: type[M], *, idempotent: bool = True
    ) -> M:
        """Makes a unary call, and returns the response as a message of the type `answer`.

        Pass `idempotent=False` for a call that must not be repeated. That call is never retried,
        since it may have taken effect although its response was lost.
        """
        send = self._channel.unary_unary(
            _path(method), type(request).SerializeToString, answer.FromString
        )
        start = time.monotonic()
        while True:
            self._await_own_coordinator(start)
            try:
                response: M = send(
                    request,
                    timeout=_CALL_SECONDS,
                    metadata=self._metadata,
                    wait_for_ready=self._has_answered,
                )
            except grpc.RpcError as error:
                if not (idempotent and self._may_be_restarting(error, start)):
                    raise self._as_exception(error) from None
                time.sleep(_RETRY_SECONDS)
            else:
                self._has_answered = True
                return response

    def pages[M: (coordinator_pb2.ListJobsResponse, coordinator_pb2.ListWorkersResponse)](
        self,
        method: str,
        request: coordinator_pb2.ListJobsRequest | coordinator_pb2.ListWorkersRequest,
        answer: type[M],
    ) -> Iterator[M]:
        """Yields each page of a listing. Updates the page token of `request` in place."""
        while True:
            yield (page := self.call(method, request, answer))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def watch(self, job_id: int, seconds: float | None) -> Iterator[coordinator_pb2.Job]:
        """Yields the job each time it changes, until it ends or `seconds` have passed."""
        request = coordinator_pb2.WatchJobRequest(id=job_id)
        open_stream = self._channel.unary_stream(
            _path("WatchJob"), type(request).SerializeToString, coordinator_pb2.Job.FromString
        )
        deadline = None if seconds is None else time.monotonic() + seconds
        outage_start = None
        while deadline is None or time.monotonic() < deadline:
            if not self._await_own_coordinator(outage_start or time.monotonic(), deadline):
                return
            left = deadline and deadline - time.monotonic()
            stream = open_stream(request, timeout=left, metadata=self._metadata)
            try:
                for job in stream:
                    self._has_answered, outage_start = True, None
                    yield job
                return
            except grpc.RpcError as error:
                if deadline is not None and error.code() == _Code.DEADLINE_EXCEEDED:
                    return
                outage_start = outage_start or time.monotonic()
                if not self._may_be_restarting(error, outage_start):
                    raise self._as_exception(error) from None
                time.sleep(_RETRY_SECONDS)
            finally:
                stream.cancel()

    def _await_own_coordinator(self, since: float, deadline: float | None = None) -> bool:
        """Waits until no other Unix user could get a call. Returns False at the deadline."""
        while not may_call(self._settings):
            if not self._is_worth_waiting(since):
                raise ClusterError(
                    f"the coordinator at {self._settings.address} is unavailable: no program that "
                    "you can reach listens there"
                )
            if deadline is not None and time.monotonic() >= deadline:
                return False
            time.sleep(_RETRY_SECONDS)
        return True

    def _may_be_restarting(self, error: grpc.RpcError, since: float) -> bool:
        return error.code() in _OUTAGES and self._is_worth_waiting(since)

    def _is_worth_waiting(self, since: float) -> bool:
        return self._has_answered and time.monotonic() - since < _LONGEST_RESTART_SECONDS

    def _as_exception(self, error: grpc.RpcError) -> GradmeshError:
        """Converts a gRPC error to the exception that users see."""
        if kind := _EXCEPTIONS.get(error.code()):
            return kind(error.details())
        if error.code() == _Code.ABORTED:
            return ClusterError(error.details())
        coordinator = f"the coordinator at {self._settings.address}"
        if error.code() == _Code.UNAUTHENTICATED:
            if self._settings.token:
                return AccessError(f"{coordinator} refuses the token: {error.details()}")
            return AccessError(
                f"{coordinator} needs a token; give one in the argument token, in GRADMESH_TOKEN "
                "or through client.toml"
            )
        may_need_tls = self._settings.ca is None and not self._has_answered
        hint = "; if it uses TLS, pass its ca.pem as the argument ca" if may_need_tls else ""
        return ClusterError(f"{coordinator} is unavailable: {error.details()}{hint}")


def _path(method: str) -> str:
    return f"/gradmesh.v1.Coordinator/{method}"
