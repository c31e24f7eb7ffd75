"""The settings and the data that finetune.py and train_in_pytorch.py share."""

import argparse
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import torch

DATA = Path(os.environ.get("GRADMESH_DATA") or Path(__file__).resolve().parents[1] / "data")


@dataclass(frozen=True)
class Recipe:
    model: str
    precision: str
    learning_rate: float
    # The classifier head starts from random weights, so it gets a higher learning rate.
    head_rate: float
    batch_size: int
    max_length: int
    steps: int
    ranks: int
    out: str | None
    train: pd.DataFrame
    test: pd.DataFrame

    @classmethod
    def from_command_line(cls, description: str | None) -> "Recipe":
        parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        add = parser.add_argument
        add(
            "--model",
            default="sentence-transformers/all-MiniLM-L6-v2",
            help="a model on the Hugging Face hub, or a local folder",
        )
        add("--precision", default="float32", help="float32, mixed_bfloat16 or mixed_float16")
        add("--learning-rate", type=float, default=2e-4, help="the encoder's learning rate")
        add("--head-rate", type=float, default=5e-3, help="the classifier head's learning rate")
        add("--batch-size", type=int, default=32, help="the global batch size, over all ranks")
        add("--max-length", type=int, default=32, help="texts are truncated to this many tokens")
        add("--steps", type=int, help="the number of training steps; one epoch if not given")
        add(
            "--intents",
            type=int,
            default=77,
            help="the number of classes to keep; fewer give a quick trial",
        )
        add("--ranks", type=int, default=2, help="the number of gradmesh's training processes")
        add("--out", help="the folder for gradmesh's model")
        options = vars(parser.parse_args())

        paths = [DATA / "banking77" / name for name in ("train.csv", "test.csv")]
        if not all(path.exists() for path in paths):
            parser.error("the data is missing; run examples/get_data.py banking77")
        train, test = map(pd.read_csv, paths)
        kept = train.category.unique()[: options.pop("intents")]
        train, test = (rows[rows.category.isin(kept)] for rows in (train, test))
        options["steps"] = options["steps"] or math.ceil(len(train) / options["batch_size"])
        # The seed makes both programs initialize the classifier head alike.
        torch.manual_seed(0)
        return cls(**options, train=train, test=test)

    @property
    def warmup_steps(self) -> int:
        return self.steps // 10

    @property
    def intents(self) -> list[str]:
        return sorted(self.train.category.unique())

    @property
    def head(self) -> dict[str, Any]:
        """The arguments of `from_pretrained` that give the model its classes."""
        return {"id2label": dict(enumerate(self.intents))}

    def report(self, losses: Sequence[float | None], evaluation: Mapping[str, float]) -> None:
        finite = [loss for loss in losses if loss is not None]
        fifth = max(1, len(finite) // 5)
        print(f"mean loss of the first fifth of the steps: {fmean(finite[:fifth]):.3f}")
        print(f"mean loss of the last fifth: {fmean(finite[-fifth:]):.3f}")
        print(f"test accuracy: {evaluation['accuracy']:.4f}")
