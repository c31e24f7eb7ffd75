"""Data files that the client must read itself, because it tokenises their text."""

import codecs
import csv
import glob
import gzip
import importlib
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import batched, chain
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from gradmesh.errors import BadInputError
from gradmesh.job_file import as_list
from gradmesh.staging.source import BLOCK_ROWS, Block, Origin, Source
from gradmesh.staging.tables import cells_of

type _Row = tuple[int, Mapping[str, Any]]

_FORMATS = {"ndjson": "jsonl", "json": "jsonl", "svm": "libsvm"} | {
    name: name for name in ("csv", "tsv", "jsonl", "libsvm", "parquet")
}
_DELIMITERS = (",", "\t", ";", "|", "::")
# Stands for a delimiter of several characters, which the csv module does not take.
_SEPARATOR = "\x1f"
_LONGEST_CELL = 64_000_000
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_files(pattern: str, field: str, data: Mapping[str, Any]) -> list[Source]:
    """`pattern` is absolute, unless it starts with a variable that is not set."""
    paths = [pattern] if Path(pattern).is_file() else sorted(glob.glob(pattern))  # noqa: PTH207
    if not paths:
        unset = "; its environment variable is not set" if pattern.startswith("${") else ""
        raise BadInputError(f"{field}: no file matches {pattern}{unset}")
    sources: list[Source] = []
    for path in paths:
        suffix = Path(path.removesuffix(".gz").removesuffix(".zst")).suffix[1:].lower()
        kind = data.get("format") or _FORMATS.get(suffix)
        if kind not in (None, "csv", "tsv", "jsonl", "parquet"):
            raise BadInputError(
                f"{field}: the client reads csv, tsv, jsonl and parquet, but {path} is {kind!r}"
            )
        sources.append(_ParquetFile(path) if kind == "parquet" else _TextFile(path, kind, data))
    return sources


class _ParquetFile(Source):
    def __init__(self, path: str) -> None:
        self.origin = Origin(path, has_lines=False)

    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        path = self.origin.name
        arrow, parquet = _import_arrow("pyarrow", path), _import_arrow("pyarrow.parquet", path)
        line = 1
        try:
            with parquet.ParquetFile(path) as file:
                self.origin.require(wanted, file.schema_arrow.names)
                for batch in file.iter_batches(BLOCK_ROWS, columns=list(wanted)):
                    cells = {name: cells_of(batch[name]) for name in wanted}
                    yield Block(range(line, line + len(batch)), cells)
                    line += len(batch)
        except (OSError, arrow.ArrowException) as error:
            raise BadInputError(f"cannot read {path}: {error}") from None


class _TextFile(Source):
    def __init__(self, path: str, kind: str | None, data: Mapping[str, Any]) -> None:
        self.origin = Origin(path, has_lines=True)
        self._kind = kind
        self._delimiter = data.get("delimiter") or ("\t" if kind == "tsv" else None)
        self._names = [str(name) for name in as_list(data.get("columns"))]
        self._encoding = data.get("encoding")
        self._skip_lines = int(data.get("skip_lines", 0))
        self._is_quoted = str(data.get("quoted", True)).lower() not in ("false", "no", "off")

    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        for rows in batched(self._rows(wanted), BLOCK_ROWS):
            cells = {name: [row.get(name) for _, row in rows] for name in wanted}
            yield Block([line for line, _ in rows], cells)

    def _rows(self, wanted: Collection[str]) -> Iterator[_Row]:
        first = next((line for line in self._lines() if line.strip()), None)
        if first is None:
            raise BadInputError(f"{self.origin.name}: the file is empty")
        if self._kind == "jsonl" or (self._kind is None and first.lstrip().startswith("{")):
            return self._json_rows(wanted)
        unquoted = "".join(first.split('"')[::2])
        return self._csv_rows(wanted, self._delimiter or max(_DELIMITERS, key=unquoted.count))

    def _json_rows(self, wanted: Collection[str]) -> Iterator[_Row]:
        keys: dict[str, Any] = {}
        rows = (
            (n, self._object(n, text)) for n, text in enumerate(self._lines(), 1) if text.strip()
        )
        # An absent key is a missing value, unless it is absent from all the first rows.
        first_rows = next(batched(rows, BLOCK_ROWS))
        for _, row in first_rows:
            keys |= row
        self.origin.require(wanted, list(keys))
        return chain(first_rows, rows)

    def _object(self, line: int, text: str) -> dict[str, Any]:
        try:
            row = json.loads(text)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise BadInputError(f"{self.origin.place(line)}: expected one valid JSON object")
        return row

    def _csv_rows(self, wanted: Collection[str], delimiter: str) -> Iterator[_Row]:
        records = self._csv_records(delimiter)
        names = _as_wanted(self._names or next(records, (0, []))[1], wanted)
        self.origin.require(wanted, names)
        for line, cells in records:
            if len(cells) != len(names):
                raise BadInputError(
                    f"{self.origin.place(line)}: found {len(cells)} fields, but there are "
                    f"{len(names)} columns; fields are separated by {delimiter!r}, and quoted if "
                    "they contain it"
                )
            yield line, {name: cell or None for name, cell in zip(names, cells, strict=True)}

    def _csv_records(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        separator = delimiter if len(delimiter) == 1 else _SEPARATOR
        lines = (line.replace(delimiter, separator) for line in self._lines())
        quoting: Any = csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE
        reader = csv.reader(
            lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
        )
        line = 1
        try:
            for record in reader:
                cells = [cell.replace(separator, delimiter).strip(" \t\r\n") for cell in record]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise BadInputError(
                f"{self.origin.place(line)}: {error}; a field with a quote in it must be quoted, "
                "with that quote written twice"
            ) from None

    def _lines(self) -> Iterable[str]:
        encoding = self._encoding or "utf-8"
        try:
            with _open(self.origin.name) as file:
                if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                    encoding = "utf-16"
            with io.TextIOWrapper(_open(self.origin.name), encoding, "surrogateescape") as text:
                for number, line in enumerate(text, 1):
                    if not line.isascii() and _UNDECODED.search(line):
                        raise BadInputError(
                            f"{self.origin.place(number)}: this is not {encoding.upper()} text; "
                            "see data.encoding"
                        )
                    yield line.removeprefix("\ufeff") if number > self._skip_lines else "\n"
        except (OSError, EOFError, LookupError, UnicodeError, zlib.error) as error:
            raise BadInputError(f"cannot read {self.origin.name}: {error}") from None


def _as_wanted(names: list[str], wanted: Collection[str]) -> list[str]:
    """As in the engine, letter case, spaces, "_" and "-" count only to tell columns apart."""

    def loose(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    absent = {loose(name): name for name in wanted if name not in names}
    return [name if name in wanted else absent.get(loose(name), name) for name in names]


def _open(path: str) -> IO[bytes] | gzip.GzipFile:
    if path.endswith(".zst"):
        return io.BufferedReader(_import_arrow("pyarrow", path).input_stream(path, "zstd"))
    return gzip.open(path) if path.endswith(".gz") else Path(path).open("rb")


def _import_arrow(module: str, path: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        error.add_note(f"reading {path} needs the extra gradmesh[arrow]")
        raise
