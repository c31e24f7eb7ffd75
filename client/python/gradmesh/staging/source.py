"""What tables in memory and files have in common: rows, which come in blocks of columns."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gradmesh.errors import BadInputError

BLOCK_ROWS = 1024
_MOST_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Origin:
    """Names the place of a row in the user's terms. A table's row N counts as its line N + 1."""

    name: str
    has_lines: bool

    def place(self, line: int) -> str:
        return f"{self.name}:{line}" if self.has_lines else f"{self.name}: row {line - 1}"

    def error(self, line: int, column: str, cause: object) -> BadInputError:
        return BadInputError(f'{self.place(line)}: column "{column}": {cause}')

    def require(self, wanted: Collection[str], present: Sequence[str]) -> None:
        for name in wanted:
            if present.count(name) > 1:
                raise BadInputError(f"{self.name}: several columns are named {name!r}")
            if name not in present:
                shown = ", ".join(map(repr, present[:_MOST_NAMES_SHOWN])) or "none"
                more = " and more" if len(present) > _MOST_NAMES_SHOWN else ""
                raise BadInputError(
                    f"{self.name}: there is no column {name!r}; there are {shown}{more}"
                )


@dataclass(frozen=True)
class Block:
    # For each row, the line on which it starts. They rise.
    lines: Sequence[int]
    # Each is a list or a NumPy array.
    columns: dict[str, Any]


class Source(ABC):
    origin: Origin

    @abstractmethod
    def blocks(self, wanted: Collection[str]) -> Iterator[Block]:
        """Yields these columns of all rows."""
