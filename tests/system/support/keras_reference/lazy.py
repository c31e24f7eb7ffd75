"""Emulates lazy updates, which Keras lacks, by showing its optimizers only a batch's rows."""

import keras
import numpy as np
import torch

from .optimizers import make_optimizer


@torch.no_grad()
def fit_table(table, batches, spec, penalty, lazy):
    """Returns the losses and the embedding table after fitting its rows to labels under mse."""
    wholes = [variable.numpy().copy() for variable in _optimizer(table, spec)[1]]
    table, losses = wholes[0], []
    for step, (ids, labels) in enumerate(batches):
        errors = table[ids] - labels
        gradient = penalty["l1"] * np.sign(table) + 2 * penalty["l2"] * table
        np.add.at(gradient, ids, 2 * errors / errors.size)
        rows = np.unique(ids) if lazy else np.arange(len(table))
        losses.append(np.mean(errors**2) + float(keras.regularizers.L1L2(**penalty)(table[rows])))

        optimizer, parts = _optimizer(table[rows], spec)
        optimizer.iterations.assign(step)
        for part, whole in zip(parts, wholes, strict=True):
            part.assign(whole[rows])
        optimizer.apply([keras.ops.convert_to_tensor(gradient[rows])])
        for part, whole in zip(parts, wholes, strict=True):
            whole[rows] = part.numpy()
    return np.array(losses), table


def _optimizer(rows, spec):
    """Returns an optimizer of these rows, and a list of their variable and its optimizer state."""
    variable = keras.Variable(rows.copy())
    optimizer = make_optimizer(spec, {"embeddings": variable})
    return optimizer, [variable, *(v for v in optimizer.variables if v.shape == variable.shape)]
