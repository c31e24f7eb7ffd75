"""The timed workloads. Each has a full size for a GPU, and a small size for testing the code."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import gradmesh
from bench.steps.modules import Clicks, ResNet, Tabular, Tagger
from bench.workload import log_uniform_ids

MOMENTUM = 0.9


@dataclass(frozen=True)
class Scale:
    is_full: bool

    def pick[T](self, full: T, small: T) -> T:
        return full if self.is_full else small

    @property
    def batches(self) -> int:
        return self.pick(10, 2)

    @property
    def steps(self) -> int:
        return self.pick(200, 12)


@dataclass(frozen=True)
class Training:
    """A model with its data and optimizer. Both systems cycle through the same unpadded batches."""

    description: str
    module: nn.Module
    rows: dict[str, Tensor]
    batch_size: int
    precision: str
    # This is adamw, adagrad, or sgd with momentum, each with PyTorch's defaults.
    method: str
    learning_rate: float

    def job(self, steps: int, directory: Path) -> dict[str, Any]:
        """Writes the exported module and the data into `directory`, and returns the job."""
        example = {name: column[:2].clone() for name, column in self.rows.items()}
        model = gradmesh.export_torch(self.module, example).save(directory / "exported")
        arrays = {name: column.numpy() for name, column in self.rows.items()}
        np.savez(directory / "rows.npz", allow_pickle=False, **arrays)
        features = {n: "number" if c.is_floating_point() else "id" for n, c in self.rows.items()}
        options = {"learning_rate": self.learning_rate}
        options |= {"momentum": MOMENTUM} if self.method == "sgd" else {}
        return {
            "data": {"train": str(directory / "rows.npz"), "shuffle": False, "features": features},
            "model": model,
            "losses": {"output": "loss"},
            "optimizer": {"convention": "torch", self.method: options},
            "train": {"batch_size": self.batch_size, "steps": steps, "precision": self.precision},
            "checkpoint": {"enabled": False},
        }


def decoder(scale: Scale) -> Training:
    layers, batch, length = scale.pick((6, 8, 512), (1, 2, 8))
    words, width, inner = scale.pick((49_152, 576, 1536), (64, 36, 48))
    library: Any = transformers
    config = library.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    ids = torch.randint(words, [scale.batches * batch, length])
    return Training(
        f"a Llama of {layers} layers, width {width} and {words} words; {batch} x {length} tokens",
        library.LlamaForCausalLM(config),
        {"input_ids": ids, "labels": ids},
        *(batch, "mixed_bfloat16", "adamw", 3e-4),
    )


def encoder(scale: Scale) -> Training:
    layers, batch, length = scale.pick((6, 64, 128), (1, 4, 8))
    words, width = scale.pick((30_522, 384), (64, 48))
    library: Any = transformers
    config = library.BertConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=12,
        num_labels=77,
    )
    count = scale.batches * batch
    return Training(
        f"a BERT of {layers} layers and width {width}, with dropout; {batch} x {length} tokens",
        library.BertForSequenceClassification(config),
        # Only a few of the classes occur, which the model learns within a few steps.
        {"input_ids": torch.randint(words, [count, length]), "labels": torch.randint(8, [count])},
        *(batch, "mixed_bfloat16", "adamw", 3e-4),
    )


def images(scale: Scale) -> Training:
    widths = scale.pick([64, 64, 128, 128, 256, 256, 512, 512], [8, 16])
    batch, side = scale.pick((128, 64), (4, 16))
    count = scale.batches * batch
    return Training(
        f"a ResNet-{2 + 2 * len(widths)}; {batch} images of {side} x {side}",
        ResNet(widths, classes=100),
        {"images": torch.randn(count, 3, side, side), "labels": torch.randint(100, [count])},
        *(batch, "mixed_bfloat16", "sgd", 0.01),
    )


def tagger(scale: Scale) -> Training:
    width, batch, length = scale.pick((512, 128, 64), (16, 4, 8))
    words = torch.randint(1000, [scale.batches * batch, length])
    return Training(
        f"a GRU of width {width}; {batch} x {length} tokens",
        Tagger(1000, width, tags=16),
        {"words": words, "labels": words % 16},
        *(batch, "mixed_bfloat16", "adamw", 1e-3),
    )


def clicks(scale: Scale) -> Training:
    tables, most_rows, batch = scale.pick((26, 300_000, 2048), (3, 300, 16))
    sizes = np.geomspace(40, most_rows, tables).round().astype(int).tolist()
    random, count = np.random.default_rng(0), scale.batches * batch
    numbers = torch.randn(count, 13)
    ids = {
        f"id_{i}": torch.from_numpy(log_uniform_ids(random, rows, count))
        for i, rows in enumerate(sizes)
    }
    return Training(
        f"a DLRM with {tables} tables of 40 to {most_rows} rows; {batch} rows",
        Clicks(13, sizes, width=32),
        {"numbers": numbers, "clicked": (numbers[:, :1] > 1).float(), **ids},
        *(batch, "float32", "adagrad", 0.01),
    )


def tabular(scale: Scale) -> Training:
    numbers = torch.randn(scale.batches * 256, 40)
    return Training(
        "three blocks of Linear 64, LayerNorm, GELU and dropout; 256 rows of 40 numbers",
        Tabular(40, [64] * 3),
        {"numbers": numbers, "targets": numbers[:, :1] - numbers[:, 1:2]},
        *(256, "float32", "adamw", 1e-3),
    )


WORKLOADS: dict[str, Callable[[Scale], Training]] = {
    make.__name__: make for make in (decoder, encoder, images, tagger, clicks, tabular)
}
