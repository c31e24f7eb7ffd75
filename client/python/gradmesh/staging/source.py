"""What tables in memory and files have in common: rows, which come in blocks of columns."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradmesh.errors import BadInputError


@dataclass(frozen=True)
class Block:
    # For each row, the line on which it starts, or else its number.
    lines: Sequence[int]
    # Each is a list, or an array of NumPy or Arrow.
    columns: dict[str, Any]
    # The first fault of each bad row, by its position in the block.
    faults: dict[int, str] = field(default_factory=dict)
    # What the engine has found out about the file, such as its decimal mark.
    file_facts: Mapping[bytes, bytes] | None = None
    # The columns that hold a tokenizer's ids, to which `data.missing_values` does not apply.
    token_columns: Collection[str] = ()

    def reject(self, row: int, column: str, cause: object) -> None:
        self.faults.setdefault(row, f'column "{column}": {cause}')


class Source(ABC):
    # A file's path, or a table's field, such as "data.train".
    name: str
    # The name under which its rows are staged.
    staged_name: str

    @abstractmethod
    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        """Yields these columns of all rows."""

    def check(self, block: Block) -> None:
        """Raises the first fault of a block, in the form that the engine would give it."""
        if block.faults:
            row = min(block.faults)
            has_lines = (block.file_facts or {}).get(b"has_lines") == b"1"
            place = f"{self.name}:{'' if has_lines else ' row '}{block.lines[row]}"
            raise BadInputError(f"{place}: {block.faults[row]}")
