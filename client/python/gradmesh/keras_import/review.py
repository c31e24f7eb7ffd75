"""Collects what a job cannot do as Keras does, so that the user learns all of it at once."""

import warnings
from dataclasses import dataclass, field, replace

from gradmesh.errors import ExportError


@dataclass(frozen=True)
class Review:
    """The findings about a model. Those that `about` returns write to the same lists."""

    subject: str = "the model"
    refusals: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def about(self, subject: str) -> "Review":
        return replace(self, subject=subject)

    def refuse(self, reason: str) -> None:
        self.refusals.append(f"{self.subject}: {reason}")

    def warn(self, difference: str) -> None:
        """For the few places where gradmesh departs from Keras on purpose."""
        self.differences.append(f"{self.subject}: {difference}")

    def conclude(self) -> None:
        # A layer that is applied twice is reviewed twice.
        if self.refusals:
            lines = "".join(f"\n  - {refusal}" for refusal in dict.fromkeys(self.refusals))
            raise ExportError(f"gradmesh cannot train this model as Keras would:{lines}")
        for difference in dict.fromkeys(self.differences):
            warnings.warn(difference, stacklevel=3)
