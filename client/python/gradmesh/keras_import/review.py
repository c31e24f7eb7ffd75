"""Collects the importer's errors and warnings, so that the user sees all of them at once."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradmesh.errors import ExportError


@dataclass(frozen=True)
class Review:
    """The problems found in a model so far. Each message starts with `subject`."""

    subject: str = "the model"
    refusals: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def about(self, subject: str) -> "Review":
        """Returns a Review with another subject that appends to the same lists."""
        return replace(self, subject=subject)

    def refuse(self, reason: str) -> None:
        """Records an error, which `conclude` will raise."""
        self.refusals.append(f"{self.subject}: {reason}")

    def doubt(self, reason: str) -> None:
        """Records an error that is withdrawn if the comparison with Keras finds no difference."""
        self.doubts.append(f"{self.subject}: {reason}")

    def note(self, fact: str) -> None:
        """Records a warning, which `conclude` emits if there are no errors."""
        self.notes.append(f"{self.subject}: {fact}")

    def conclude(self, error: type[ExportError] = ExportError) -> None:
        """Raises one `error` that lists all errors, or else emits the warnings."""
        # Duplicates are dropped, since a shared layer is reviewed once for each use.
        if reasons := dict.fromkeys(self.refusals + self.doubts):
            lines = "".join(f"\n  - {reason}" for reason in reasons)
            raise error(f"gradmesh cannot train this model as Keras would:{lines}")
        for note in self.notes:
            warnings.warn(note, skip_file_prefixes=(str(Path(__file__).parents[1]),))
