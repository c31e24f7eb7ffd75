"""The models of tests/cases in plain Keras, each with the sections that Keras does not hold."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
from keras import layers, losses, metrics, optimizers, regularizers


def rmse():
    return metrics.RootMeanSquaredError(name="rmse")


def wide():
    l1 = regularizers.L1(1e-4)
    model = keras.Sequential(
        [
            keras.Input((1003,)),
            layers.Dense(10, "relu", kernel_regularizer=l1, bias_regularizer=l1, name="feature"),
            layers.Dense(1, "sigmoid", kernel_regularizer=l1, name="feature_2"),
        ]
    )
    model.compile(optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    features = {"x": {"sparse": {}}}
    return model, {"features": features}, [{"sample_weight": "w"}]


def recommender(optimizer=None):
    user = keras.Input((), dtype="int32", name="user")
    item = keras.Input((), dtype="int32", name="item")
    tastes = layers.Embedding(101, 8, name="u")(user)
    traits = layers.Embedding(37, 8, name="i")(item)
    bias = layers.Embedding(37, 1, name="item_bias")(item)
    model = keras.Model([user, item], layers.Dot(axes=1)([tastes, traits]) + bias)
    model.compile(optimizer or optimizers.Adagrad(0.3), "mse", metrics=[rmse(), "mae"])
    return model, {}, [{"label": "rating"}]


def recommender_momentum():
    return recommender(optimizers.SGD(0.1, momentum=0.9, nesterov=True))


def seq2seq():
    source = keras.Input((None,), dtype="int32", name="source")
    target = keras.Input((None,), dtype="int32", name="target_in")
    embedding = layers.Embedding(23, 10, mask_zero=True, name="emb")
    x = layers.LSTM(10, return_sequences=True, name="encode")(embedding(source))
    _, *state = layers.LSTM(10, return_state=True, name="encode2")(x)
    y = layers.LSTM(10, return_sequences=True, name="decode")(
        embedding(target), initial_state=state, mask=embedding.compute_mask(target)
    )
    y = layers.LSTM(10, return_sequences=True, name="decode2")(y)
    y = layers.TimeDistributed(layers.Dense(23, "softmax"), name="project")(y)
    model = keras.Model([source, target], y)
    model.compile(optimizers.RMSprop(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, {}, [{"label": "target_out"}]


def conv():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            layers.Conv2D(5, 3, padding="same", activation="relu", name="conv"),
            layers.MaxPooling2D(2),
            layers.Flatten(),
            layers.LayerNormalization(name="norm"),
            layers.Dense(3, name="out"),
        ]
    )
    model.compile(
        optimizers.SGD(0.03, momentum=0.9, clipnorm=1.0),
        losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model, {}, []


def two_heads():
    x = keras.Input((5,), name="x")
    shop = keras.Input((), dtype="int32", name="shop")
    y = layers.concatenate([x, layers.Embedding(13, 3, name="shops")(shop)])
    y = layers.Dense(11, use_bias=False, kernel_regularizer="l2", name="hidden")(y)
    y = layers.ReLU()(layers.BatchNormalization(momentum=0.9, name="norm")(y))
    heads = [layers.Dense(1, name="cost")(y), layers.Dense(1, "sigmoid", name="sells")(y)]
    model = keras.Model([x, shop], heads)
    rate = optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.02, warmup_steps=3)
    model.compile(
        optimizers.AdamW(rate, weight_decay=0.1, global_clipnorm=0.5),
        loss={"cost": losses.Huber(), "sells": "binary_crossentropy"},
        loss_weights={"cost": 0.5, "sells": 1.0},
        metrics={"cost": [rmse()], "sells": ["accuracy"]},
    )
    features = {"x": {"columns": list("abcde")}}
    return model, {"features": features}, [{"label": "price"}, {"label": "sold"}]


def bilstm():
    model = keras.Sequential(
        [
            keras.Input((None,), name="words"),
            layers.Embedding(211, 8, name="emb"),
            layers.Bidirectional(layers.LSTM(7), name="rnn"),
            layers.Dense(9, "relu", name="hidden"),
            layers.Dense(9, "relu", name="hidden_2"),
            layers.Dense(3, "softmax", name="out"),
        ]
    )
    model.compile(optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    # The answers were recorded on padded batches.
    return model, {"mask_padding": False}, []


# Each function returns the model, additions to `data`, and the `losses` that name columns.
ORIGINALS = {
    "bilstm": bilstm,
    "conv": conv,
    "recommender": recommender,
    "recommender-momentum": recommender_momentum,
    "seq2seq": seq2seq,
    "two-heads": two_heads,
    "wide": wide,
}
