"""Turns a job's features into arrays, and its layers into a Keras graph."""

import re

import keras
import numpy as np
from keras import ops


class Network:
    def __init__(self, features, specs, columns):
        self._features = features
        self._inputs, self._tensors, self._layers, self._read = {}, {}, {}, set()
        self._arrays = self.arrays(columns)
        previous = None
        for spec in specs:
            self._apply(spec, spec.get("inputs") or [previous])
            previous = spec["name"]

    def arrays(self, columns):
        return {
            name: FEATURES[kind](rows, **options)
            for name, rows in columns.items()
            for kind, options in self._features[name].items()
        }

    def model(self, outputs):
        return keras.Model(self._inputs, {name: self._tensors[name] for name in outputs})

    def loose_ends(self):
        """Returns the shape of one row of each layer that no other reads."""
        names = [name for name in self._layers if name not in self._read]
        return {name: self._tensors[name].shape[1:] for name in names}

    def variables(self):
        """Returns the variables by gradmesh's names, which omit cells and wrapped layers."""
        return {
            re.sub(r"_inner|inner/|(lstm|gru)_cell/", "", variable.path): variable
            for layer in self._layers.values()
            for variable in layer.weights
        }

    def _apply(self, spec, sources):
        name = spec["name"]
        layer = self._layers[spec["reuse"]] if "reuse" in spec else _layer(spec)
        arguments = [self._tensor(source) for source in sources]
        states = [self._tensor(state) for state in spec.get("initial_state", [])]
        # Beside an initial state, Keras ignores the mask of a sequence unless it is handed over.
        mask = getattr(arguments[0], "_keras_mask", None)
        keywords = {"initial_state": states, "mask": mask} if states else {}
        if isinstance(layer, Attention):
            query, value, *key = arguments * 2 if len(arguments) == 1 else arguments
            result = layer(query, value, *key, use_causal_mask=layer.causal)
        else:
            result = layer(arguments if len(arguments) > 1 else arguments[0], **keywords)
        if not spec.get("trainable", True):
            # `trainable` is set last, to reach the inner layers that the first call creates.
            layer.trainable = False
        self._layers[name] = layer
        self._tensors[name], *states = keras.tree.flatten(result)
        sides = ["forward_", "backward_"] if isinstance(layer, keras.layers.Bidirectional) else [""]
        labels = [side + letter for side in sides for letter in "hc"[: len(states) // len(sides)]]
        for label, state in zip(labels, states, strict=True):
            self._tensors[f"{name}.{label}"] = state

    def _tensor(self, name):
        self._read.add(name)
        if name not in self._tensors:
            array = self._arrays[name]
            shape = array.shape[1:]
            # Lists of ids without a length are padded to the longest of each batch.
            if shape and self._features[name] == {"id": {}}:
                shape = (None, *shape[1:])
            self._inputs[name] = keras.Input(shape, dtype=array.dtype.name, name=name)
            self._tensors[name] = self._inputs[name]
        return self._tensors[name]


def slice_rows(columns, start, stop):
    return {name: values[start:stop] for name, values in columns.items()}


def _numbers(rows):
    array = np.array(rows, np.float32)
    return array[:, None] if array.ndim == 1 else array


def _ids(rows, length=None, pad_value=0):
    if np.ndim(rows[0]) == 0:
        return np.array(rows, np.int64)
    length = length or max(map(len, rows))
    return keras.utils.pad_sequences(rows, length, "int64", "post", "post", pad_value)


def _sparse(rows, size):
    array = np.zeros((len(rows), size), np.float32)
    for dense, row in zip(array, rows, strict=True):
        np.add.at(dense, row["indices"], row["values"])
    return array


FEATURES = {"number": _numbers, "id": _ids, "sparse": _sparse}


class Attention(keras.layers.MultiHeadAttention):
    def __init__(self, use_causal_mask=False, **options):
        super().__init__(**options)
        self.causal = use_causal_mask

    def __call__(self, *inputs, **keywords):
        # Keras erases the masks of its inputs, and so the layers that read them later lose them.
        masks = [(x, x._keras_mask) for x in inputs if hasattr(x, "_keras_mask")]
        output = super().__call__(*inputs, **keywords)
        for x, mask in masks:
            x._keras_mask = mask
        return output


class PositionEmbedding(keras.Layer):
    """Keras has no such layer of its own."""

    def __init__(self, sequence_length=None, **options):
        super().__init__(**options)
        self.sequence_length = sequence_length
        self.supports_masking = True

    def build(self, shape):
        rows = self.sequence_length or shape[1]
        self.embeddings = self.add_weight(shape=(rows, shape[2]), name="embeddings")

    def call(self, x):
        return ops.zeros_like(x) + self.embeddings[: x.shape[1]]

    def compute_output_shape(self, shape):
        return shape


class LayerNormalization(keras.layers.LayerNormalization):
    """On PyTorch, Keras can normalise only the last axes."""

    def call(self, x):
        axes = [axis % x.ndim for axis in keras.tree.flatten(self.axis)]
        last = list(range(-len(axes), 0))
        moved = ops.moveaxis(x, axes, last)
        y = ops.layer_normalization(moved, self.gamma, self.beta, last, self.epsilon)
        return ops.moveaxis(y, last, axes)


class PaddingLeftOut:
    """Average pooling as on TensorFlow. On PyTorch, Keras fills uneven padding with the edge."""

    def call(self, x):
        if self.padding == "valid":
            return super().call(x)
        windows = zip(x.shape[1:-1], self.pool_size, self.strides, strict=True)
        totals = [max(0, pool - 1 - (size - 1) % stride) for size, pool, stride in windows]
        padding = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
        sums, counts = (
            ops.average_pool(ops.pad(values, padding), self.pool_size, self.strides)
            for values in (x, ops.ones_like(x))
        )
        return sums / counts


class AveragePooling1D(PaddingLeftOut, keras.layers.AveragePooling1D):
    pass


class AveragePooling2D(PaddingLeftOut, keras.layers.AveragePooling2D):
    pass


LAYERS = {name.lower(): value for name, value in vars(keras.layers).items() if name[0].isupper()}
LAYERS |= {
    "multiheadattention": Attention,
    "positionembedding": PositionEmbedding,
    "layernormalization": LayerNormalization,
    "averagepooling1d": AveragePooling1D,
    "averagepooling2d": AveragePooling2D,
}


def _layer(spec):
    [kind] = spec.keys() - {"name", "inputs", "trainable", "initial_state"}
    options = {
        key: keras.regularizers.L1L2(**value)
        if isinstance(value, dict) and "regularizer" in key
        else value
        for key, value in spec[kind].items()
    }
    if kind in {"bidirectional", "time_distributed"}:
        [inner] = options.keys() - {"merge_mode"}
        options["layer"] = _layer({"name": "inner", inner: options.pop(inner)})
    return LAYERS[kind.replace("_", "")](name=spec["name"], **options)
