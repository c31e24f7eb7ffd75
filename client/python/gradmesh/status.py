"""What the client tells of a job."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.v1 import coordinator_pb2

METRICS_FILE = "metrics.jsonl"
_State = coordinator_pb2.Job.State


@dataclass(frozen=True)
class Status:
    """A job at one moment.

    Attributes:
        owner: The account that submitted it; "anonymous" on a cluster without accounts.
        state: "queued", "preparing", "running", "paused", "succeeded", "failed" or "cancelled".
        reason: Why the job is in that state.
        loss: The mean over the latest steps; None before the first.
        evaluation: The metrics of the latest evaluation; empty if there was none.
        details: The whole `Job` message of coordinator.proto, with the plan and the checkpoints.
    """

    id: int
    name: str
    owner: str
    labels: dict[str, str]
    priority: int
    state: str
    reason: str
    step: int
    total_steps: int
    loss: float | None
    evaluation: dict[str, float]
    warnings: list[str]
    details: coordinator_pb2.Job = field(repr=False)

    @property
    def has_ended(self) -> bool:
        return self.state in ("succeeded", "failed", "cancelled")


def api_state(state: str) -> str:
    """The API's name for a `Status.state`."""
    states = [name.lower() for name, number in _State.items() if number]
    if state not in states:
        raise BadInputError(f"unknown state {state!r}; the states are {', '.join(states)}")
    return state.upper()


def status_of(job: coordinator_pb2.Job) -> Status:
    progress = job.progress
    metrics = progress.evaluations[-1].metrics if progress.evaluations else ()
    return Status(
        id=job.id,
        name=job.name,
        owner=job.owner,
        labels=dict(job.labels),
        priority=job.priority,
        state=_State.Name(job.state).lower(),
        reason=job.reason,
        step=progress.last_step.step,
        total_steps=progress.total_steps,
        loss=progress.loss if progress.HasField("last_step") else None,
        evaluation={entry.name: entry.value for entry in metrics},
        warnings=list(job.warnings),
        details=job,
    )


@dataclass(frozen=True)
class Result:
    """A job that has succeeded, and the folder on this host that has its model and metrics."""

    directory: Path
    status: Status

    @property
    def weights_path(self) -> Path:
        return self.directory / "model.safetensors"

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl: one for each step and each evaluation."""
        with (self.directory / METRICS_FILE).open("rb") as lines:
            return [json.loads(line) for line in lines]

    @property
    def evaluation(self) -> dict[str, float]:
        """The metrics of the last evaluation; empty if there was none."""
        evaluations = (record["eval"] for record in reversed(self.metrics) if "eval" in record)
        return self.status.evaluation or next(evaluations, {})

    @cached_property
    def vocabularies(self) -> dict[str, list[str]]:
        """For each `category` and `label` feature, its words by id."""
        return dict(json.loads((self.directory / "vocabularies.json").read_bytes()))
