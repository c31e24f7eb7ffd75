"""The workloads in Keras on TensorFlow, with a whole training step as one tf.function."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from bench.peers.case import Case, Step

type Batch = dict[str, Any]


class Parts:
    """Makes layers that start from gradmesh's weights of the same names."""

    def __init__(self, case: Case) -> None:
        self._weights = case.weights()

    def start(self, name: str) -> Any:
        return lambda shape, dtype: self._weights.pop(name)

    def table(self, name: str, **options: Any) -> Any:
        return layers.Embedding(*self._weights[name].shape, self.start(name), **options)

    def dense(self, name: str, activation: str | None = None) -> Any:
        starts = {
            f"{kind}_initializer": self.start(f"{name}/{kind}") for kind in ("kernel", "bias")
        }
        return layers.Dense(len(self._weights[f"{name}/bias"]), activation, **starts)

    def lstm(self, name: str, **options: Any) -> Any:
        return layers.LSTM(
            len(self._weights[f"{name}/recurrent_kernel"]),
            kernel_initializer=self.start(f"{name}/kernel"),
            recurrent_initializer=self.start(f"{name}/recurrent_kernel"),
            bias_initializer=self.start(f"{name}/bias"),
            unit_forget_bias=False,
            **options,
        )


class Bias(layers.Layer):  # type: ignore[misc]
    def __init__(self, start: Any) -> None:
        super().__init__()
        self._start = start

    def build(self, shape: tuple[int, ...]) -> None:
        self.bias = self.add_weight(shape[-1:], self._start)

    def call(self, x: Any) -> Any:
        return x + self.bias


def wide(case: Case, parts: Parts, batch: Batch) -> Any:
    kernel = parts.table("hidden/kernel", embeddings_regularizer=keras.regularizers.L1(case.l1))
    hidden = ops.relu(Bias(parts.start("hidden/bias"))(ops.sum(kernel(batch["ids"]), axis=1)))
    logits = parts.dense("score")(layers.Dropout(case.option("dropout", "rate"))(hidden))
    return ops.binary_crossentropy(batch["click"], logits[:, 0], from_logits=True)


def recommender(_: Case, parts: Parts, batch: Batch) -> Any:
    user, item = (parts.table(f"{name}s/embeddings")(batch[name]) for name in ("user", "item"))
    return ops.square(ops.sum(user * item, axis=1) - batch["rating"])


def bilstm(_: Case, parts: Parts, batch: Batch) -> Any:
    words = parts.table("words/embeddings")(batch["text"])
    forward = parts.lstm("reader/forward")(words)
    x = ops.concatenate([forward, parts.lstm("reader/backward", go_backwards=True)(words)], -1)
    logits = parts.dense("score")(parts.dense("second", "relu")(parts.dense("first", "relu")(x)))
    return ops.sparse_categorical_crossentropy(batch["label"], logits, from_logits=True)


def seq2seq(_: Case, parts: Parts, batch: Batch) -> Any:
    symbols = parts.table("symbols/embeddings")
    read, written = symbols(batch["source"]), symbols(batch["previous"])
    for number in (1, 2):
        encoder = parts.lstm(f"encoder_{number}", return_sequences=number == 1, return_state=True)
        read, *state = encoder(read)
        written = parts.lstm(f"decoder_{number}", return_sequences=True)(written, state)
    logits = parts.dense("score")(written)
    return ops.sparse_categorical_crossentropy(batch["target"], logits, from_logits=True)


LOSSES: dict[str, Callable[[Case, Parts, Batch], Any]] = {
    each.__name__: each for each in (wide, recommender, bilstm, seq2seq)
}


def summed(gradient: Any, is_compiled: bool) -> Any:
    """Sums the sparse gradients of repeated ids, which Keras would square one by one."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    if is_compiled:
        return tf.convert_to_tensor(gradient)
    ids, positions = tf.unique(gradient.indices)
    rows = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(ids))
    return tf.IndexedSlices(rows, ids, gradient.dense_shape)


def keras_step(case: Case) -> Step:
    inputs = {
        name: keras.Input(batch_shape=column.shape[1:], dtype=column.dtype.name)
        for name, column in case.batches.items()
    }
    model = keras.Model(inputs, LOSSES[case.workload](case, Parts(case), inputs))
    optimizer = keras.optimizers.get({"class_name": case.method, "config": case.settings})
    optimizer.build(model.trainable_weights)

    def train(batch: Batch) -> Any:
        with tf.GradientTape() as tape:
            loss = ops.mean(model(batch, training=True)) + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(
            [summed(each, case.is_compiled) for each in gradients], model.trainable_weights
        )
        return loss

    graph = tf.function(train, jit_compile=case.is_compiled)
    return lambda number: float(graph({name: each[number] for name, each in case.batches.items()}))
