"""Workloads that are one PyTorch module, which gradmesh exports and PyTorch runs as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor, nn

import gradmesh
from bench.steps.batches import IGNORED, LENGTHS, padded_batches
from bench.steps.modules import build
from bench.workload import log_uniform_ids

MOMENTUM = 0.9
LENGTH_SIGMA = 0.55
LONGEST_TEXT = 512


@dataclass(frozen=True)
class Scale:
    batches: int
    # A small model only tests the code.
    is_full: bool = True
    # A GPU gets this many times the rows of a CPU's batch.
    batch_factor: int = 1
    dropout: float = 0.1
    # Texts either have log-normal lengths, or all have the median length.
    is_uneven: bool = True

    def pick[T](self, full: T, small: T) -> T:
        return full if self.is_full else small

    def batch_size(self, full: int, small: int) -> int:
        return self.pick(full * self.batch_factor, small)

    def lengths(self, median: int, batch_size: int) -> Tensor:
        spread = torch.randn(self.batches * batch_size) * LENGTH_SIGMA * self.is_uneven
        return (median * spread.exp()).round().clamp(2, LONGEST_TEXT).long()


@dataclass(frozen=True)
class Training:
    """A model with its data and optimizer. Both systems take the same batches in the same order."""

    description: str
    # These are the arguments of `modules.build`.
    model: tuple[str, dict[str, Any]]
    # Texts are padded, and the column LENGTHS says where each one ends.
    rows: dict[str, Tensor]
    batch_size: int
    # This is adamw, adagrad, or sgd with momentum, each with PyTorch's defaults.
    method: str
    learning_rate: float

    @property
    def options(self) -> dict[str, float]:
        momentum = {"momentum": MOMENTUM} if self.method == "sgd" else {}
        return {"learning_rate": self.learning_rate, **momentum}

    def module(self) -> nn.Module:
        torch.manual_seed(0)
        module: nn.Module = build(*self.model)
        return module

    def job(self, steps: int, precision: str, directory: Path) -> dict[str, Any]:
        """Writes the exported module and the data into `directory`, and returns the job."""
        first = padded_batches(self.rows, self.batch_size)[0]
        example = {name: column[:2].clone() for name, column in first.items()}
        model = gradmesh.export_torch(self.module(), example).save(directory / "exported")
        features = {n: "number" if c.is_floating_point() else "id" for n, c in example.items()}
        return {
            "data": {"train": str(self._write(directory)), "shuffle": False, "features": features},
            "model": model,
            "losses": {"output": "loss"},
            "optimizer": {"convention": "torch", self.method: self.options},
            "train": {"batch_size": self.batch_size, "steps": steps, "precision": precision},
            "checkpoint": {"enabled": False},
        }

    def _write(self, directory: Path) -> Path:
        arrays = {name: column.numpy() for name, column in self.rows.items()}
        lengths = arrays.pop(LENGTHS, None)
        if lengths is None:
            np.savez(directory / "rows.npz", allow_pickle=False, **arrays)
            return directory / "rows.npz"
        unpadded = {
            name: [row[:n] for row, n in zip(column, lengths, strict=True)]
            if column.ndim > 1
            else column
            for name, column in arrays.items()
        }
        parquet.write_table(pa.table(unpadded), directory / "rows.parquet")
        return directory / "rows.parquet"


def _texts(words: int, lengths: Tensor) -> dict[str, Tensor]:
    is_real = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.from_numpy(log_uniform_ids(np.random.default_rng(0), words, is_real.numel()))
    ids = ids.view(is_real.shape) * is_real
    return {"input_ids": ids, "attention_mask": is_real.long(), LENGTHS: lengths}


def decoder(scale: Scale) -> Training:
    layers, median, words, width, inner = scale.pick((6, 80, 49_152, 576, 1536), (1, 8, 64, 36, 48))
    batch = scale.batch_size(8, 2)
    config = {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "use_cache": False,
    }
    rows = _texts(words, scale.lengths(median, batch))
    is_answer = torch.arange(rows["input_ids"].shape[1]) >= rows[LENGTHS][:, None] // 2
    rows["labels"] = rows["input_ids"].where(is_answer & rows["attention_mask"].bool(), IGNORED)
    return Training(
        f"a Llama of {layers} layers, width {width} and {words} words; {batch} texts",
        *(("LlamaForCausalLM", config), rows, batch, "adamw", 1e-3),
    )


def encoder(scale: Scale) -> Training:
    layers, median, words, width = scale.pick((6, 14, 30_522, 384), (1, 6, 64, 48))
    batch = scale.batch_size(32, 4)
    config = {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 12,
        "num_labels": 77,
        "hidden_dropout_prob": scale.dropout,
        "attention_probs_dropout_prob": scale.dropout,
    }
    rows = _texts(words, scale.lengths(median, batch))
    # Only a few of the classes occur, which the model learns within a few steps.
    rows["labels"] = torch.randint(8, [scale.batches * batch])
    return Training(
        f"a BERT of {layers} layers and width {width}, with dropout; {batch} sentences",
        *(("BertForSequenceClassification", config), rows, batch, "adamw", 3e-4),
    )


def images(scale: Scale) -> Training:
    widths = scale.pick([64, 64, 128, 128, 256, 256, 512, 512], [8, 16])
    batch, side = scale.batch_size(32, 4), scale.pick(64, 16)
    count = scale.batches * batch
    return Training(
        f"a ResNet-{2 + 2 * len(widths)}; {batch} images of {side} x {side}",
        ("ResNet", {"widths": widths, "classes": 100}),
        {"images": torch.randn(count, 3, side, side), "labels": torch.randint(8, [count])},
        *(batch, "sgd", 0.01),
    )


def tagger(scale: Scale) -> Training:
    width, length = scale.pick((512, 64), (16, 8))
    batch = scale.batch_size(32, 4)
    words = torch.randint(1000, [scale.batches * batch, length])
    return Training(
        f"a GRU of width {width}; {batch} x {length} tokens",
        ("Tagger", {"words": 1000, "width": width, "tags": 16}),
        {"words": words, "labels": words % 16},
        *(batch, "adamw", 1e-3),
    )


def clicks(scale: Scale) -> Training:
    tables, most_rows = scale.pick((26, 300_000), (3, 300))
    batch = scale.batch_size(2048, 16)
    sizes = np.geomspace(40, most_rows, tables).round().astype(int).tolist()
    random, count = np.random.default_rng(0), scale.batches * batch
    numbers = torch.randn(count, 13)
    ids = {
        f"id_{i}": torch.from_numpy(log_uniform_ids(random, rows, count))
        for i, rows in enumerate(sizes)
    }
    return Training(
        f"a DLRM with {tables} tables of 40 to {most_rows} rows; {batch} rows",
        ("Clicks", {"columns": 13, "table_rows": sizes, "width": 32}),
        {"numbers": numbers, "clicked": (numbers[:, :1] > 1).float(), **ids},
        *(batch, "adagrad", 0.01),
    )


def tabular(scale: Scale) -> Training:
    batch = scale.batch_size(256, 256)
    numbers = torch.randn(scale.batches * batch, 40)
    return Training(
        f"three blocks of Linear 64, LayerNorm, GELU and dropout; {batch} rows of 40 numbers",
        ("Tabular", {"columns": 40, "widths": [64] * 3, "dropout": scale.dropout}),
        {"numbers": numbers, "targets": numbers[:, :1] - numbers[:, 1:2]},
        *(batch, "adamw", 1e-3),
    )


WORKLOADS: dict[str, Callable[[Scale], Training]] = {
    make.__name__: make for make in (decoder, encoder, images, tagger, clicks, tabular)
}
