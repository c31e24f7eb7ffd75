"""An HTTP proxy on loopback that makes a healthy S3 server fail in the ways that S3 documents."""

import socket
import struct
import threading
from collections import Counter
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import NamedTuple
from urllib.parse import parse_qs

ERRORS = {"slow_down": (503, "SlowDown"), "internal_error": (500, "InternalError")}
# A lost answer is that of a request which has taken effect.
FAULTS = ["lost_answer", "cut_body", "reset", *ERRORS]
# These parameters tell S3's operations apart.
SUBRESOURCES = ["uploads", "uploadId", "partNumber", "list-type"]


class Request(NamedTuple):
    # The operation is, for example, "PUT" or "PUT uploadId partNumber".
    operation: str
    target: str
    is_retry: bool


class FaultyProxy(ThreadingTCPServer):
    """Asks `choose(request)` for one of FAULTS, or None, before it passes on each Request.

    `struck` counts each pair of an operation and a fault.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream = upstream
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.struck = Counter()
        self._lock = threading.Lock()
        self.mend()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def mend(self):
        self.choose = lambda request: None

    def strikes(self):
        with self._lock:
            return self.struck.total()

    def fault_for(self, request):
        with self._lock:
            if fault := self.choose(request):
                self.struck[request.operation, fault] += 1
            return fault


class _Connection(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        upstream = HTTPConnection(self.server.upstream)
        # The client may be killed at any time.
        with closing(upstream), suppress(OSError, HTTPException):
            while (line := self.rfile.readline()) and self._serve(line, upstream):
                pass

    def _serve(self, line, upstream):
        """Answers one request, and returns whether the connection stays open."""
        method, target, _ = line.decode().split()
        headers = {}
        while header := self.rfile.readline().decode().strip():
            name, _, value = header.partition(":")
            headers[name.lower()] = value.strip()
        if headers.pop("expect", None):
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = int(headers.get("content-length", 0))
        if len(body := self.rfile.read(length)) < length or "host" not in headers:
            return False

        query = parse_qs(target.partition("?")[2], keep_blank_values=True)
        operation = " ".join([method, *(name for name in SUBRESOURCES if name in query)])
        is_retry = "attempt=1;" not in headers.get("amz-sdk-request", "") + ";"
        fault = self.server.fault_for(Request(operation, target, is_retry))
        if fault == "reset":
            return self._reset()
        if fault in ERRORS:
            status, code = ERRORS[fault]
            text = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            self.wfile.write(_answer(status, [], b"" if method == "HEAD" else text))
            return True

        # The signature covers the Host header, which is therefore passed on as it is.
        upstream.request(method, target, body or None, headers)
        response = upstream.getresponse()
        contents = response.read()
        answer = _answer(response.status, response.getheaders(), contents)
        if fault == "cut_body" and contents:
            self.wfile.write(answer[: -(len(contents) + 1) // 2])
            return False
        if fault:
            return self._reset()
        self.wfile.write(answer)
        return True

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        return False


def _answer(status, headers, contents):
    # The answer to HEAD has a length of its own, and no contents.
    fields = {"content-length": len(contents)} | {name.lower(): value for name, value in headers}
    fields.pop("transfer-encoding", None)
    lines = [f"HTTP/1.1 {status} ", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + contents
