"""Collects what a job cannot do as Keras does, so that the user learns all of it at once."""

import warnings
from dataclasses import dataclass, field, replace

from gradmesh.errors import ExportError


@dataclass(frozen=True)
class Review:
    """The findings about a model. Those that `about` returns write to the same lists."""

    subject: str = "the model"
    refusals: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def about(self, subject: str) -> "Review":
        return replace(self, subject=subject)

    def refuse(self, reason: str) -> None:
        self.refusals.append(f"{self.subject}: {reason}")

    def doubt(self, reason: str) -> None:
        """Refuses the model, unless a comparison with Keras shows that the reason has no effect."""
        self.doubts.append(f"{self.subject}: {reason}")

    def note(self, fact: str) -> None:
        """Warns the user of a model that is imported."""
        self.notes.append(f"{self.subject}: {fact}")

    def conclude(self) -> None:
        # A layer that is applied twice is reviewed twice.
        if reasons := dict.fromkeys(self.refusals + self.doubts):
            lines = "".join(f"\n  - {reason}" for reason in reasons)
            raise ExportError(f"gradmesh cannot train this model as Keras would:{lines}")
        for note in self.notes:
            warnings.warn(note, stacklevel=3)
