"""Reads data files by running `gradmesh extract`, to tokenize them or to find the files they name.

The client has no parsers of its own, so a file is read the same way with and without `Tokens`.
"""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from gradmesh.errors import BadInputError, ClusterError
from gradmesh.executable import find_program, run_program
from gradmesh.progress import ProgressDisplay
from gradmesh.staging.job_text import job_text, without_job_file
from gradmesh.staging.rows_file import read_blocks
from gradmesh.staging.source import Block, Source

_BAD_INPUT = 2


class ExtractedFile(Source):
    """A data file whose cells `gradmesh extract` has written as Arrow."""

    def __init__(self, path: str, rows_file: Path) -> None:
        self.name = path
        # The staged file keeps the original's name, so that the engine's warnings identify it.
        self.staged_name = f"{path.rpartition('/')[2][-50:]}.arrow"
        self._rows_file = rows_file

    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        """Ignores `wanted`, since only those columns were extracted."""
        return read_blocks(self._rows_file)


def extract_files(
    data: Mapping[str, Any],
    columns: Mapping[str, str],
    scratch: Path,
    program: str | os.PathLike[str] | None,
) -> dict[tuple[str, int], list[Source]]:
    """Extracts columns from the files of a `data` section.

    Args:
        data: A `data` section that has only paths. Its features are ignored.
        columns: Maps each column to read to the kind of its feature.
        scratch: A folder that must outlive the returned sources.
        program: The `gradmesh` executable, as in `gradmesh.run`.

    Returns:
        The files that each path or pattern matches, keyed by its split and its index in the split.
    """
    try:
        command = find_program(program)
    except ClusterError as error:
        raise ClusterError(
            f"Tokens needs the gradmesh program to read files, but {error}. A table in memory, "
            "such as a DataFrame, needs no program"
        ) from None
    lines = _extract([*command, "extract"], data, columns, scratch)
    files: dict[tuple[str, int], list[Source]] = defaultdict(list)
    for entry in map(json.loads, lines):
        file = ExtractedFile(entry["path"], scratch / entry["rows_file"])
        files[entry["split"], entry["pattern"]].append(file)
    return files


def files_named_in(data: Mapping[str, Any], columns: Mapping[str, str]) -> list[str]:
    """Returns the images and sounds on this host that these columns of a section's files name.

    The arguments are as for `extract_files`.
    """
    command = [*find_program(None), "extract", "--files"]
    with tempfile.TemporaryDirectory() as scratch:
        return [json.loads(line) for line in _extract(command, data, columns, Path(scratch))]


def _extract(
    command: list[str], data: Mapping[str, Any], columns: Mapping[str, str], scratch: Path
) -> list[bytes]:
    """Runs the command on a job that reads these columns, and returns the lines that it prints."""
    features = {
        f"column_{index}": {kind: {}, "column": column}
        for index, (column, kind) in enumerate(columns.items())
    }
    job = scratch / "job.json"
    job.write_text(job_text({"data": {**data, "features": features}}), encoding="utf-8")
    lines: list[bytes] = []
    finished = run_program([*command, str(job)], lines.append, ProgressDisplay(False))
    if finished.exit_status != 0:
        cause = without_job_file(finished.error_message.removeprefix("gradmesh-prepare: "), job)
        raise (BadInputError if finished.exit_status == _BAD_INPUT else ClusterError)(cause)
    return lines
