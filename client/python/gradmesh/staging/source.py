"""The interface through which staging reads rows, from in-memory tables and files alike."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradmesh.errors import BadInputError


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a source, stored by column."""

    # Each row is identified by the line on which it starts, or else by its index.
    lines: Sequence[int]
    # Each column is a list, a NumPy array or an Arrow array.
    columns: dict[str, Any]
    # Maps the position of each bad row in the block to the row's first error.
    row_errors: dict[int, str] = field(default_factory=dict)
    # This metadata is what the engine detected in the file, such as its decimal mark.
    file_metadata: Mapping[bytes, bytes] | None = None
    # These columns hold token ids, to which `data.missing_values` does not apply.
    token_columns: Collection[str] = ()

    def reject(self, row: int, column: str, cause: object) -> None:
        """Marks a row as bad. Only the row's first error is kept."""
        self.row_errors.setdefault(row, f'column "{column}": {cause}')


class Source(ABC):
    """A table or a file whose rows can be read in blocks."""

    # Errors use this name: a file's path, or a table's field in the job, such as "data.train".
    name: str
    # The staged file gets this name.
    staged_name: str

    @abstractmethod
    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        """Yields all rows in order, with the columns in `wanted`."""

    def check(self, block: Block) -> None:
        """Raises BadInputError for the block's first bad row, in the engine's format."""
        if block.row_errors:
            row = min(block.row_errors)
            has_lines = (block.file_metadata or {}).get(b"has_lines") == b"1"
            place = f"{self.name}:{'' if has_lines else ' row '}{block.lines[row]}"
            raise BadInputError(f"{place}: {block.row_errors[row]}")
