"""Keras's training step, spelled out because `fit` has no groups of variables."""

import numpy as np
import torch

from .model import Network, slice_rows
from .objective import Objective
from .optimizers import GroupedOptimizer

# The random weights have these bounds. Embeddings are about as large as a model's other inputs.
BOUNDS = {"moving_variance": (0.5, 1.5), "embeddings": (-1.5, 1.5)}


class Reference:
    def __init__(self, job, columns):
        self._train = job["train"]
        self._objectives = [Objective(spec) for spec in job["losses"]]
        self._network = Network(job["data"]["features"], job["model"]["layers"], columns)
        self._model = self._network.model(objective.output for objective in self._objectives)
        self._variables = self._network.variables()
        random = np.random.default_rng(0)
        for name, variable in self._variables.items():
            bounds = BOUNDS.get(name.rpartition("/")[2], (-0.5, 0.5))
            variable.assign(random.uniform(*bounds, variable.shape))
        self._optimizer = GroupedOptimizer(job["optimizer"], self._variables)
        self.trainable = self._optimizer.trainable

    def weights(self):
        return {name: variable.numpy().copy() for name, variable in self._variables.items()}

    def train(self, columns):
        """Returns the loss of each step."""
        size = self._train["batch_size"]
        starts = [*range(0, len(next(iter(columns.values()))), size)] * self._train.get("epochs", 1)
        return [self._step(slice_rows(columns, start, start + size)) for start in starts]

    @torch.no_grad()
    def evaluate(self, columns):
        """Uses one batch, as gradmesh reports the whole set's objective and no mean of batches."""
        arrays = self._network.arrays(columns)
        outputs, loss = self._forward(arrays, training=False)
        record = {"loss": loss.item()}
        for objective in self._objectives:
            prefix = f"{objective.output}_" if len(self._objectives) > 1 else ""
            for name, value in objective.metrics(arrays, outputs[objective.output]).items():
                record[prefix + name] = value
        return record

    def _step(self, columns):
        _, loss = self._forward(self._network.arrays(columns), training=True)
        gradients = torch.autograd.grad(loss, [v.value for v in self.trainable.values()])
        with torch.no_grad():
            self._optimizer.apply(gradients)
        return loss.item()

    def _forward(self, arrays, training):
        outputs = self._model({name: arrays[name] for name in self._model.input}, training=training)
        losses = [o.loss(arrays, outputs[o.output], training) for o in self._objectives]
        return outputs, sum(losses + self._model.losses)
