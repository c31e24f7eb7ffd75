"""A classifier with a bidirectional LSTM, and an LSTM encoder-decoder."""

from pathlib import Path
from typing import Any

import numpy as np

from bench.workload import Problem, Size, log_uniform_ids

LENGTH = 32
CROSSENTROPY = {"loss": "sparse_categorical_crossentropy", "from_logits": True}


def linear_flops(rows: int, inputs: int, outputs: int) -> int:
    """Returns a linear layer's FLOPs: one matrix product forward, and two backward."""
    return 2 * 3 * rows * inputs * outputs


def lstm_flops(batch_size: int, width: int, units: int) -> int:
    return linear_flops(batch_size * LENGTH, width + units, 4 * units)


def bilstm(size: Size, _: Path) -> Problem:
    words, width, classes, batch_size = size.scaled(20_000), 64, 3, 64
    random = np.random.default_rng(0)
    text = log_uniform_ids(random, words, size.steps * batch_size * LENGTH).reshape(-1, LENGTH)
    layers = [
        {"name": "words", "inputs": "text", "embedding": {"input_dim": words, "output_dim": width}},
        {"name": "reader", "bidirectional": {"lstm": {"units": width}}},
        {"name": "first", "dense": {"units": width, "activation": "relu"}},
        {"name": "second", "dense": {"units": width, "activation": "relu"}},
        {"name": "score", "dense": {"units": classes}},
    ]
    job = {
        "data": {"features": {"text": "id", "label": "id"}},
        "model": {"layers": layers},
        "losses": {"label": "label", **CROSSENTROPY},
        "optimizer": {"adam": {"learning_rate": 0.003, "epsilon": 1e-7}},
        "train": {"batch_size": batch_size},
    }
    rows = {"text": text, "label": text[:, -1] % classes}
    return Problem(job, rows, flops=2 * lstm_flops(batch_size, width, width))


def seq2seq(size: Size, _: Path) -> Problem:
    symbols, width, units, batch_size = 64, 128, 256, 128
    random = np.random.default_rng(0)
    source = log_uniform_ids(random, symbols, size.steps * batch_size * LENGTH).reshape(-1, LENGTH)
    target = source[:, ::-1].copy()
    previous = np.pad(target[:, :-1], [(0, 0), (1, 0)])

    def decoder(number: int) -> dict[str, Any]:
        return {
            "name": f"decoder_{number}",
            "lstm": {"units": units, "return_sequences": True},
            "initial_state": [f"encoder_{number}.h", f"encoder_{number}.c"],
        }

    encoder = {"units": units, "return_state": True}
    embedding = {"input_dim": symbols, "output_dim": width}
    layers = [
        {"name": "symbols", "inputs": "source", "embedding": embedding},
        {"name": "encoder_1", "lstm": encoder | {"return_sequences": True}},
        {"name": "encoder_2", "lstm": encoder},
        {"inputs": "previous", "reuse": "symbols"},
        decoder(1),
        decoder(2),
        {"name": "score", "dense": {"units": symbols}},
    ]
    rows = {"source": source, "previous": previous, "target": target}
    job = {
        "data": {"features": dict.fromkeys(rows, "id")},
        "model": {"layers": layers},
        "losses": {"label": "target", **CROSSENTROPY},
        "optimizer": {"rmsprop": {"learning_rate": 0.001, "rho": 0.9, "epsilon": 1e-7}},
        "train": {"batch_size": batch_size},
    }
    recurrent = sum(2 * lstm_flops(batch_size, each, units) for each in (width, units))
    return Problem(job, rows, recurrent + linear_flops(batch_size * LENGTH, units, symbols))
