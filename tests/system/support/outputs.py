"""Reads back what a job has written to its folder."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors.numpy import load_file


@dataclass
class Output:
    """A job's output folder. Records are read on each access, so the job may still be running."""

    directory: Path

    @property
    def records(self):
        path = self.directory / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def steps(self):
        return [record for record in self.records if "loss" in record]

    @property
    def losses(self):
        return [step["loss"] for step in self.steps]

    @property
    def evals(self):
        return [record["eval"] for record in self.records if "eval" in record]

    @property
    def evaluation(self):
        """The metrics of the last evaluation, or an empty dictionary if there was none."""
        return (self.evals or [{}])[-1]

    @property
    def model_path(self):
        return self.directory / "model.safetensors"

    @cached_property
    def weights(self):
        return load_file(self.model_path)

    @cached_property
    def status(self):
        """The v1.Job message. As in all proto JSON, 64-bit integers are strings."""
        return json.loads((self.directory / "status.json").read_text())

    @property
    def rows_by_rank(self):
        return [int(rank.get("rows", 0)) for rank in self.status["ranks"]]

    @property
    def bytes_sent_by_rank(self):
        return [int(rank.get("bytes_sent", 0)) for rank in self.status["ranks"]]

    @property
    def uses(self):
        """Maps each variable to its use in the plan: REPLICA, ROUTE, GATHER or TENSOR_PARALLEL."""
        return {variable["name"]: variable["use"] for variable in self.status["plan"]["variables"]}

    def shards(self, variable):
        """Returns the (offset, shape) of each rank's shard of the variable."""
        return [
            tuple(tuple(map(int, shard[key])) for key in ("offset", "shape"))
            for rank in self.status["ranks"]
            for shard in rank["shards"]
            if shard["variable"] == variable
        ]


@dataclass
class Result(Output):
    """A finished `gradmesh run`."""

    returncode: int
    stdout: str
    stderr: str
