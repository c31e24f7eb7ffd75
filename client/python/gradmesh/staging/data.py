"""Rewrites a job's `data` so that it names only files and features that the engine can read."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.job_file import as_list
from gradmesh.staging.cells import plain_column
from gradmesh.staging.files import open_files
from gradmesh.staging.folder import StagingFolder
from gradmesh.staging.inference import infer_features
from gradmesh.staging.source import Origin, Source
from gradmesh.staging.tables import Table
from gradmesh.staging.text import TextEncoder
from gradmesh.tokens import Tokens
from gradmesh.v1.program_pb2 import Value

# These would spoil the reading of a staged file.
_FOR_ALL_FORMATS = ("format", "encoding", "skip_lines")
_FILE_OPTIONS = (*_FOR_ALL_FORMATS, "delimiter", "columns", "quoted")
_ROWS_FILE = "rows.jsonl"


class StagedData:
    """Writes the tables, and the files whose text is tokenised, as JSON Lines.

    Attributes:
        section: The new `data`.
        origins: Where the rows of each staged file come from.
        encoders: One for each `Tokens`.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        inputs: dict[str, Value],
        losses: object,
        folder: StagingFolder,
    ) -> None:
        self.section = {key: value for key, value in data.items() if value is not None}
        self.origins: dict[str, Origin] = {}
        self.encoders: list[TextEncoder] = []
        splits = {split: _parts(data[split], split) for split in ("train", "eval") if split in data}
        stated = data.get("features") or {}
        if not isinstance(stated, Mapping):
            raise BadInputError("data.features: expected a mapping from names to features")

        features = {str(name): f for name, f in stated.items() if not isinstance(f, Tokens)}
        tokenised = self._add_encoders(stated, inputs, features)
        table = next((part for part in splits.get("train", []) if isinstance(part, Table)), None)
        features |= infer_features({*features, *tokenised}, inputs, losses, table)
        if not features and not tokenised:
            raise BadInputError("data.features: the job needs some, and none can be inferred")
        self.section["features"] = features | tokenised
        self._columns = _columns_of(features)
        if "eval_key" in self.section:
            self._columns.setdefault(str(self.section["eval_key"]), True)
        if self.section.get("max_bad_rows"):
            self._columns = dict.fromkeys(self._columns, True)
        if clash := self._columns.keys() & tokenised.keys():
            raise BadInputError(
                f"data.features: the column {min(clash)!r} has the name of a tokenizer's output; "
                "give the Tokens a prefix"
            )

        # A job has one format, so one that is stated cannot stay beside staged files.
        has_tables = any(isinstance(part, Table) for parts in splits.values() for part in parts)
        reads_files = bool(self.encoders) or (
            has_tables and any(option in self.section for option in _FOR_ALL_FORMATS)
        )
        for split, parts in splits.items():
            if reads_files:
                parts = [source for part in parts for source in _opened(part, split, data)]
            self.section[split] = [
                self._stage(part, folder) if isinstance(part, Source) else part for part in parts
            ]
        if reads_files:
            self.section = {k: v for k, v in self.section.items() if k not in _FILE_OPTIONS}

    def _add_encoders(
        self, stated: Mapping[str, Any], inputs: dict[str, Value], others: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the features that they give."""
        tokenised: dict[str, Any] = {}
        for name, entry in stated.items():
            if isinstance(entry, Tokens):
                self.encoders.append(TextEncoder(name, entry, inputs))
                features = self.encoders[-1].features()
                if clash := features.keys() & {*tokenised, *others}:
                    raise BadInputError(
                        f"data.features.{name}: there is already a feature named {min(clash)!r}; "
                        "give the Tokens a prefix"
                    )
                tokenised |= features
        return tokenised

    def _stage(self, source: Source, folder: StagingFolder) -> str:
        _, entry, _ = folder.add("table", partial(self._write, source))
        path = str(entry / _ROWS_FILE)
        self.origins.setdefault(path, source.origin)
        return path

    def _write(self, source: Source, directory: Path) -> None:
        texts = [column for encoder in self.encoders for column in encoder.columns]
        to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        last_line = 0
        with (directory / _ROWS_FILE).open("w", encoding="utf-8") as file:
            for block in source.blocks(dict.fromkeys([*self._columns, *texts])):
                columns = {
                    name: plain_column(block, name, source.origin, may_be_missing)
                    for name, may_be_missing in self._columns.items()
                }
                for encoder in self.encoders:
                    columns |= encoder.encode(block, source.origin)
                for line, *cells in zip(block.lines, *columns.values(), strict=True):
                    # Blank lines keep each row on the line that it came from, for messages.
                    gap, last_line = "\n" * (line - last_line - 1), line
                    file.write(gap + to_json(dict(zip(columns, cells, strict=True))) + "\n")


def _parts(value: object, split: str) -> list[str | Source]:
    """Paths are text by now, so anything else must be a table."""
    items = as_list(value)
    fields = [f"data.{split}" + (f"[{i}]" if len(items) > 1 else "") for i in range(len(items))]
    return [
        item if isinstance(item, str) else Table(item, field)
        for item, field in zip(items, fields, strict=True)
    ]


def _opened(part: str | Source, split: str, data: Mapping[str, Any]) -> list[Source]:
    return open_files(part, f"data.{split}", data) if isinstance(part, str) else [part]


def _columns_of(features: Mapping[str, Any]) -> dict[str, bool]:
    """The columns that the features read, and for each whether its cells may be missing."""
    columns: dict[str, bool] = {}
    for name, feature in sorted(features.items()):
        options = feature if isinstance(feature, Mapping) else {str(feature): None}
        if "mask" in options or "shifted" in options:
            continue
        number = options.get("number")
        fills = isinstance(number, Mapping) and "missing" in number
        takes_missing = fills or any(key in options for key in ("category", "text", "separator"))
        for column in map(str, as_list(options.get("columns")) or [options.get("column", name)]):
            columns[column] = columns.get(column, True) and takes_missing
    return columns
