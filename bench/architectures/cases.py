"""The cases of the sweep, and the file that keeps their verdicts."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path

from transformers.models.auto import modeling_auto

# Each task has its auto class, and the model types that transformers maps to it.
TASKS: dict[str, tuple[str, Iterable[str]]] = {
    "classification": (
        "AutoModelForSequenceClassification",
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (
        "AutoModelForSeq2SeqLM",
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
    "image": (
        "AutoModelForImageClassification",
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
}


class Verdict(StrEnum):
    # The losses, the evaluation and all weights agree with eager PyTorch.
    RIGHT = "right"
    # gradmesh raised ExportError or BadInputError.
    REFUSED = "refused"
    # gradmesh failed in any other way, or ran out of time or memory.
    CRASHED = "crashed"
    # gradmesh ran to the end, with other numbers.
    WRONG = "WRONG"
    # The tiny model fails in eager PyTorch, or does not repeat its own numbers there.
    NOT_RUN = "not run in eager"
    # The model runs in eager PyTorch, and gradmesh was not tried.
    UNTRIED = "runs in eager"


@dataclass(frozen=True)
class Case:
    task: str
    model_type: str


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str
    seconds: float = 0


def all_cases() -> list[Case]:
    return [Case(task, name) for task, (_, names) in TASKS.items() for name in sorted(names)]


def read_outcomes(path: Path) -> dict[Case, Outcome]:
    """Returns the latest outcome of each case in a JSON Lines file, which need not exist."""
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {
        Case(line["task"], line["model_type"]): Outcome(
            Verdict(line["verdict"]), line["reason"], line["seconds"]
        )
        for line in lines
    }


def append_outcome(path: Path, case: Case, outcome: Outcome) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(asdict(case) | asdict(outcome)) + "\n")
