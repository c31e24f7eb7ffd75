"""Reads and follows a job's logs for `Client.logs`.

Logs are append-only. A job has one history, and each rank has one log for each attempt.
"""

import time
from collections.abc import Callable, Generator, Iterator
from functools import partial

from gradmesh.remote_files import POLL_SECONDS
from gradmesh.v1.coordinator_pb2 import ReadLogResponse


def history_lines(read: Callable[[int], ReadLogResponse], follow: bool) -> Iterator[str]:
    """Yields the lines of the job's history. `read(offset)` fetches the next piece."""
    yield from _lines(read, lambda answer: answer.job_has_ended or not follow)


def rank_lines(read: Callable[[int, int], ReadLogResponse], follow: bool) -> Iterator[str]:
    """Yields a rank's output from the latest attempt on, and with `follow` from later ones too.

    `read(attempt, offset)` fetches a piece of a log. Attempt 0 stands for the latest attempt.
    """
    answer = read(0, 0)
    attempt = max(answer.latest_attempt, 1)
    while not answer.latest_attempt:
        if answer.job_has_ended or not follow:
            return
        time.sleep(POLL_SECONDS)
        answer = read(0, 0)

    def is_whole(answer: ReadLogResponse) -> bool:
        return answer.latest_attempt > attempt or answer.job_has_ended or not follow

    while True:
        answer = yield from _lines(partial(read, attempt), is_whole)
        if answer.latest_attempt <= attempt or not follow:
            return
        attempt += 1


def _lines(
    read: Callable[[int], ReadLogResponse], is_whole: Callable[[ReadLogResponse], bool]
) -> Generator[str, None, ReadLogResponse]:
    """Yields one log's lines until it is drained and `is_whole`. Returns the last response."""
    offset, unfinished = 0, b""
    while (answer := read(offset)).text or not is_whole(answer):
        if not answer.text:
            time.sleep(POLL_SECONDS)
        offset += len(answer.text)
        *lines, unfinished = (unfinished + answer.text).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
    if unfinished:
        yield unfinished.decode(errors="replace")
    return answer
