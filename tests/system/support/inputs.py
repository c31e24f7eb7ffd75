"""Writes the data files and weights that the tests' jobs read."""

import json

import numpy as np
from safetensors.numpy import save_file


def write_csv(path, columns, delimiter=",", header=True):
    """Writes {name: values} as a CSV file. Cells are never quoted."""
    rows = [list(columns)] * header + list(zip(*columns.values(), strict=True))
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    return path


def write_jsonl(path, columns):
    """Writes {name: values} as one JSON object per row. Values may be NumPy arrays."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    path.write_text("".join(json.dumps(row, default=lambda a: a.tolist()) + "\n" for row in rows))
    return path


def write_safetensors(path, tensors):
    save_file({name: np.array(t, np.float32, order="C") for name, t in tensors.items()}, path)
    return path
