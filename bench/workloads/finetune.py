"""XLM-RoBERTa base with random weights, as a classifier under Adam in float32."""

from pathlib import Path

import numpy as np
import torch

import gradmesh
from bench.encoders import SHAPES, encoder
from bench.workload import Problem, Size, log_uniform_ids, scattered
from bench.workloads.sequences import linear_flops

MODEL = "XLM-RoBERTa base"
BATCH_SIZE = 16
LENGTH = 64
RESERVED_IDS = 3
# The classes are imbalanced, so that even a few steps lower the loss.
CLASS_SHARES = [0.8, 0.1, 0.05, 0.03, 0.02]


def finetune(size: Size, directory: Path) -> Problem:
    words, width, layers, _ = SHAPES[MODEL]
    words, layers = size.scaled(words), size.scaled(layers)
    random = np.random.default_rng(0)
    labels = random.choice(len(CLASS_SHARES), size.steps * BATCH_SIZE, p=CLASS_SHARES)
    ids = log_uniform_ids(random, words - RESERVED_IDS, labels.size * LENGTH).reshape(-1, LENGTH)
    ids[:, 0] = scattered(labels, words - RESERVED_IDS)
    rows = {"input_ids": ids + RESERVED_IDS, "labels": labels}

    torch.manual_seed(0)
    dropout = 0.1 * size.has_dropout
    module = encoder(
        MODEL,
        vocab_size=words,
        num_hidden_layers=layers,
        num_labels=len(CLASS_SHARES),
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    module.config.to_json_file(directory / "config.json")
    example = {name: torch.tensor(column[:2]) for name, column in rows.items()}
    (directory / "exported").mkdir()
    job = {
        "data": {"features": dict.fromkeys(rows, "id")},
        "model": gradmesh.export_torch(module, example).save(directory / "exported"),
        "losses": {"output": "loss"},
        "optimizer": {"adam": {"learning_rate": 2e-5, "epsilon": 1e-7}},
        "train": {"batch_size": BATCH_SIZE},
    }
    # Four projections, the feed-forward layers, and the two products of attention.
    outputs = 4 * width + 8 * width + 2 * LENGTH
    return Problem(job, rows, layers * linear_flops(BATCH_SIZE * LENGTH, width, outputs))
