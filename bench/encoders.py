"""Text classifiers in the sizes of well-known encoders, with random weights and synthetic data."""

from typing import Any

import numpy as np
import torch
from transformers import XLMRobertaConfig, XLMRobertaForSequenceClassification

import gradmesh

CLASSES = 77
# Each shape is the vocabulary size, the hidden size, and the numbers of layers and of heads.
SHAPES = {
    "MiniLM-L6": (30_522, 384, 6, 12),
    "XLM-RoBERTa base": (250_002, 768, 12, 12),
    "XLM-RoBERTa large": (250_002, 1024, 24, 16),
}


def encoder(name: str, **changes: Any) -> Any:
    words, width, layers, heads = SHAPES[name]
    config = XLMRobertaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=514,
        type_vocab_size=1,
    )
    config.update({"num_labels": CLASSES} | changes)
    model: Any = XLMRobertaForSequenceClassification
    return model(config)


def synthetic_rows(name: str, count: int, length: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    return {
        "input_ids": random.integers(3, SHAPES[name][0], size=(count, length)),
        "attention_mask": np.ones((count, length), np.int64),
        "labels": random.integers(CLASSES, size=count),
    }


def encoder_job(module: Any, rows: dict[str, Any], batch_size: int, **export: Any) -> gradmesh.Job:
    """Returns a job that trains `module` on `rows` for one epoch with AdamW."""
    example = {name: torch.tensor(column[:2]) for name, column in rows.items()}
    return gradmesh.Job(
        model=gradmesh.export_torch(module, example, **export),
        data={"train": rows},
        losses={"output": "loss"},
        optimizer={"adamw": {"learning_rate": 1e-5}, "convention": "torch"},
        train={"batch_size": batch_size},
    )
