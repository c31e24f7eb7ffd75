"""`Status` and `Result`, the Python views of the coordinator's `Job` message and a job's output."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.paths import AnyPath
from gradmesh.v1 import coordinator_pb2
from gradmesh.weights import INDEX, WHOLE, SavedWeights

METRICS_FILE = "metrics.jsonl"
_State = coordinator_pb2.Job.State


@dataclass(frozen=True)
class Status:
    """A snapshot of a job's state and progress. It does not update itself.

    Attributes:
        id: The job's id on its cluster.
        name: The job's `name`.
        owner: The account that submitted the job, or "anonymous" on a cluster without accounts.
        labels: The job's `labels`, by which `Client.jobs` can filter.
        priority: The job's priority in the queue.
        state: "queued", "preparing" (reading its data), "running", "paused", "succeeded", "failed"
            or "cancelled".
        reason: Why the job is in that state, such as what it is waiting for.
        step: The latest training step that was reported.
        total_steps: The number of steps in the whole job, or 0 until that is known.
        loss: The mean training loss of the latest steps, or None before the first step.
        evaluation: The metrics of the latest evaluation by name. Empty before the first one.
        warnings: The job's warnings so far.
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
        """Whether the job has succeeded, failed or been cancelled."""
        return self.state in ("succeeded", "failed", "cancelled")


def api_state(state: str) -> str:
    """Converts a value of `Status.state` to the name of the API's enum value."""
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
    """The output of a job that has succeeded: its trained weights and its metrics.

    Attributes:
        directory: The folder with the output: a `Path`, or an `S3Path` if it is in a bucket. If the
            model came from Hugging Face Transformers, `from_pretrained` can load such a `Path`.
        status: The job's final status.
    """

    directory: AnyPath
    status: Status

    @property
    def weights_path(self) -> AnyPath:
        """The safetensors file with the trained weights, or the index of a sharded model."""
        return self.directory / (INDEX if INDEX in self.status.details.model_files else WHOLE)

    def state_dict(self) -> dict[str, Any]:
        """Reads the trained weights as PyTorch tensors, for a module's `load_state_dict`."""
        return SavedWeights(self.weights_path).read_all("torch")

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl: a dict for each step and for each evaluation."""
        lines = (self.directory / METRICS_FILE).read_bytes().splitlines()
        return [json.loads(line) for line in lines]

    @property
    def evaluation(self) -> dict[str, float]:
        """The metrics of the last evaluation by name. Empty if the job had no evaluation."""
        evaluations = (record["eval"] for record in reversed(self.metrics) if "eval" in record)
        return self.status.evaluation or next(evaluations, {})

    @cached_property
    def vocabularies(self) -> dict[str, list[str]]:
        """The values of each `category` and `label` feature, as a list indexed by id."""
        return dict(json.loads((self.directory / "vocabularies.json").read_bytes()))
