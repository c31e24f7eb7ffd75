"""Stages a job's `data` section, so that it has only files and features that the engine reads.

In-memory tables become Arrow files, and each `Tokens` entry becomes columns of token ids.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.job_file import as_list
from gradmesh.media import media_columns
from gradmesh.staging.cells import plain_column
from gradmesh.staging.feature_inference import infer_features, infer_media_features
from gradmesh.staging.files import extract_files
from gradmesh.staging.folder import StagingFolder
from gradmesh.staging.media import file_column, with_saved_processor
from gradmesh.staging.model import inputs_of
from gradmesh.staging.rows_file import write_blocks
from gradmesh.staging.source import Block, Source
from gradmesh.staging.tables import Table
from gradmesh.staging.text import TextEncoder
from gradmesh.tokens import Tokens
from gradmesh.v1.program_pb2 import Value

# These options describe text files, so they are dropped once all files are staged as Arrow.
_FILE_OPTIONS = ("format", "skip_lines", "delimiter", "columns", "quoted")

type _Splits = dict[str, list[str | Source]]


class StagedData:
    """Stages the data on construction: in-memory tables, and data files if there are `Tokens`.

    Attributes:
        section: The rewritten `data` section.
        origins: Maps each staged file's path to the file or table that its rows came from.
        encoders: A `TextEncoder` for each `Tokens` entry.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        model: object,
        losses: object,
        folder: StagingFolder,
        program: str | os.PathLike[str] | None,
    ) -> None:
        self.section = {key: value for key, value in data.items() if value is not None}
        self.origins: dict[str, str] = {}
        self.encoders: list[TextEncoder] = []
        splits = {split: _parts(data[split], split) for split in ("train", "eval") if split in data}
        declared = data.get("features") or {}
        if not isinstance(declared, Mapping):
            raise BadInputError("data.features: expected a mapping from names to features")

        inputs = inputs_of(model)
        features = {
            str(name): with_saved_processor(name, feature, folder)
            for name, feature in declared.items()
            if not isinstance(feature, Tokens)
        }
        tokenized = self._add_encoders(declared, inputs, features)
        table = next((part for part in splits.get("train", []) if isinstance(part, Table)), None)
        if first := next(iter(splits.get("train", [])), None):
            features |= infer_media_features(features | tokenized, model, losses, table or first)
        features |= infer_features({*features, *tokenized}, inputs, losses, table)
        if not features and not tokenized:
            raise BadInputError(
                "data.features: no features are declared, and none can be inferred; say how to "
                'read each column, such as {"x": "number", "y": "label"}'
            )
        self.section["features"] = features | tokenized
        self._columns = _columns_of(features)
        self._media = media_columns(features)
        self._texts = [column for encoder in self.encoders for column in encoder.columns]
        if "eval_key" in self.section:
            self._columns.setdefault(str(self.section["eval_key"]), True)
        if clash := self._columns.keys() & tokenized.keys():
            raise BadInputError(
                f"data.features: the column {min(clash)!r} has the name of a tokenizer's output; "
                "give the Tokens a prefix"
            )

        with tempfile.TemporaryDirectory() as scratch:
            if self.encoders:
                splits = self._with_files_read(splits, features, Path(scratch), program)
                self.section = {k: v for k, v in self.section.items() if k not in _FILE_OPTIONS}
            for split, parts in splits.items():
                self.section[split] = [
                    self._stage(part, folder) if isinstance(part, Source) else part
                    for part in parts
                ]

    def _add_encoders(
        self, declared: Mapping[str, Any], inputs: dict[str, Value], others: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Creates an encoder for each `Tokens` entry, and returns their features."""
        tokenized: dict[str, Any] = {}
        for name, entry in declared.items():
            if isinstance(entry, Tokens):
                self.encoders.append(TextEncoder(name, entry, inputs))
                features = self.encoders[-1].features()
                if clash := features.keys() & {*tokenized, *others}:
                    raise BadInputError(
                        f"data.features.{name}: there is already a feature named {min(clash)!r}; "
                        "give the Tokens a prefix"
                    )
                tokenized |= features
        return tokenized

    def _with_files_read(
        self,
        splits: _Splits,
        features: Mapping[str, Any],
        scratch: Path,
        program: str | os.PathLike[str] | None,
    ) -> _Splits:
        """Replaces each path or glob pattern by a `Source` for each of its files."""
        paths = {
            s: [part for part in parts if isinstance(part, str)] for s, parts in splits.items()
        }
        if not any(paths.values()):
            return splits
        numbers = _number_columns(features)
        columns = {
            name: "number" if name in numbers else self._media.get(name, "category")
            for name in [*self._columns, *self._texts]
        }
        options = {k: v for k, v in self.section.items() if k not in ("eval_fraction", "eval_key")}
        files = extract_files(options | paths, columns, scratch, program)
        return {
            split: [
                source
                for part in parts
                for source in (
                    files[split, paths[split].index(part)] if isinstance(part, str) else [part]
                )
            ]
            for split, parts in splits.items()
        }

    def _stage(self, source: Source, folder: StagingFolder) -> str:
        """Writes a source's rows into the staging folder, and returns the file's path."""
        _, entry, _ = folder.add(
            "table", lambda draft: write_blocks(self._blocks(source), draft / source.staged_name)
        )
        path = str(entry / source.staged_name)
        self.origins.setdefault(path, source.name)
        return path

    def _blocks(self, source: Source) -> Iterator[Block]:
        """Yields the source's blocks with the columns that the engine will read."""
        for block in source.blocks(dict.fromkeys([*self._columns, *self._texts])):
            columns = {
                name: self._cells(block, name) if isinstance(source, Table) else block.columns[name]
                for name in self._columns
            }
            for encoder in self.encoders:
                columns |= encoder.encode(block)
            # If the job tolerates bad rows, they are passed on for the engine to count.
            if not self.section.get("max_bad_rows"):
                source.check(block)
            yield replace(
                block, columns=columns, token_columns=columns.keys() - self._columns.keys()
            )

    def _cells(self, block: Block, name: str) -> Any:
        """Returns a column of an in-memory table in a form that can be written as Arrow."""
        if name in self._media:
            return file_column(block, name, self._media[name])
        return plain_column(block, name, self._columns[name])


def _parts(value: object, split: str) -> list[str | Source]:
    """Lists the paths and tables of one split. All paths are already strings."""
    items = as_list(value)
    fields = [f"data.{split}" + (f"[{i}]" if len(items) > 1 else "") for i in range(len(items))]
    return [
        item if isinstance(item, str | Source) else Table(item, field)
        for item, field in zip(items, fields, strict=True)
    ]


def _readers(features: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields (column, feature) for each column that a feature reads, with shorthand expanded."""
    for name, feature in sorted(features.items()):
        options = feature if isinstance(feature, Mapping) else {str(feature): None}
        if "mask" not in options and "shifted" not in options:
            for column in as_list(options.get("columns")) or [options.get("column", name)]:
                yield str(column), options


def _columns_of(features: Mapping[str, Any]) -> dict[str, bool]:
    """Maps each column that the features read to whether it may have missing values."""
    columns: dict[str, bool] = {}
    for column, options in _readers(features):
        number = options.get("number")
        fills = isinstance(number, Mapping) and "missing" in number
        takes_missing = fills or any(key in options for key in ("category", "text", "separator"))
        columns[column] = columns.get(column, True) and takes_missing
    return columns


def _number_columns(features: Mapping[str, Any]) -> set[str]:
    """Returns the numeric columns, from which the engine detects a file's decimal mark."""
    return {
        column
        for column, options in _readers(features)
        if ("number" in options or "id" in options) and "separator" not in options
    }
