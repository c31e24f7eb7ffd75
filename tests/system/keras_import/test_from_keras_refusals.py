"""What gradmesh cannot do as Keras does is named, and never left out in silence."""

import numpy as np
import pytest

import gradmesh
from harness import assert_mentions
from keras_originals import keras, layers, losses, metrics, optimizers, regularizers
from keras_training import untraced  # noqa: F401
from python_client import home  # noqa: F401

schedules = optimizers.schedules
FLAT, STEPS, IMAGE = (4,), (5, 4), (6, 6, 6)


class Doubled(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


class OwnStep(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


class OwnSchedule(schedules.ExponentialDecay):
    def __call__(self, step):
        return 0.1


class OwnLoss(losses.MeanSquaredError):
    def call(self, y_true, y_pred):
        return y_pred


def relu(x):
    return x


def refusal(model):
    # gradmesh.from_keras would go on to trace the model. Keras's back end is chosen by now.
    from gradmesh import keras_import

    with pytest.raises(gradmesh.ExportError) as caught:
        keras_import.from_keras(model)
    return str(caught.value)


def model_of(function, shape=FLAT, **compiling):
    x = keras.Input(shape)
    model = keras.Model(x, function(x))
    model.compile(**{"optimizer": "sgd", "loss": "mse"} | compiling)
    return model


def masked(x):
    return layers.Embedding(5, 4, mask_zero=True)(x)


def attention(x, **arguments):
    return layers.MultiHeadAttention(1, 2)(x, x, **arguments)


def attention_twice(x):
    layer = layers.MultiHeadAttention(1, 2)
    return layer(x, layer(x, x), use_causal_mask=True)


def attention_with_lora(x):
    layer = layers.MultiHeadAttention(1, 2)
    y = layer(x, x)
    layer.query_dense.enable_lora(1)
    return y


def dense_in_and_out_of_wrapper(x):
    layer = layers.Dense(4)
    return layers.TimeDistributed(layer)(layer(x))


def state_and_mask(x):
    return layers.GRU(4)(masked(x), initial_state=layers.Dense(4)(x))


# The input's shape, what to apply to it, and the words of the refusal.
LAYERS = [
    (FLAT, layers.PReLU(name="odd"), 'layer "odd" (PReLU): gradmesh has no such layer'),
    (STEPS, layers.AlphaDropout(0.1), "(AlphaDropout): gradmesh has no such"),
    (FLAT, layers.Lambda(lambda x: x), "(Lambda): gradmesh has no such layer"),
    (FLAT, keras.Sequential([layers.PReLU(name="odd")], name="in"), 'layer "in_odd" (PReLU)'),
    (FLAT, keras.ops.sort, "(Sort): gradmesh has no such operation"),
    (FLAT, Doubled(2), "overrides call of Keras's Dense"),
    (FLAT, layers.Dense(2, relu), "activation=relu is not one of"),
    (FLAT, layers.Dense(2, "softsign"), "activation=softsign"),
    (FLAT, layers.Dense(2, keras.ops.gelu), "activation=gelu"),
    (FLAT, keras.ops.gelu, "approximate=True"),
    (FLAT, layers.Dense(2, kernel_constraint="non_neg"), "kernel_constraint=NonNeg"),
    (FLAT, layers.Dense(2, bias_regularizer=keras.ops.sum), "bias_regularizer=sum"),
    (FLAT, layers.Dense(2, kernel_regularizer=regularizers.OrthogonalRegularizer()), "Orthogonal"),
    (FLAT, layers.Dense(2, lora_rank=1), "lora_rank=1"),
    (FLAT, layers.Dense(2, dtype="float64"), "dtype='float64'"),
    (FLAT, lambda x: layers.Dense(2)(layers.Dense(2, dtype="mixed_bfloat16")(x)), "one precision"),
    (FLAT, layers.Dense(2, layers.LeakyReLU()), "negative_slope=0.3"),
    (FLAT, lambda x: keras.activations.relu(x, max_value=2), "max_value=2"),
    (FLAT, layers.ReLU(activity_regularizer="l1"), "activity_regularizer"),
    (FLAT, layers.Dropout(0.1, noise_shape=(1, 4)), "noise_shape=[1, 4]"),
    (FLAT, layers.BatchNormalization(renorm=True), "renorm=True"),
    (FLAT, lambda x: keras.ops.concatenate([x, np.ones((1, 4))], 1), "a constant as an input"),
    (FLAT, lambda x: x * keras.Variable(2.0), "it reads a variable"),
    (FLAT, lambda x: x * np.ones((2, 4)), "a value for each row of a batch"),
    (FLAT, lambda x: keras.ops.where(x > 0, x, -np.inf), "must be finite"),
    (FLAT, lambda x: x - keras.ops.mean(x, 0, keepdims=True), "axis=[0] includes the rows"),
    (FLAT, lambda x: keras.ops.max(x, 1, initial=0), "initial=0"),
    (FLAT, lambda x: x[1:, 0], "must keep all the rows"),
    (FLAT, lambda x: keras.ops.reshape(x, (-1, 2)), "use a Reshape layer"),
    (FLAT, lambda x: (x > 0) + (x > 1), "it computes in bool"),
    (FLAT, layers.Discretization(num_bins=3), "call its adapt method"),
    (STEPS, layers.Rescaling(np.arange(5.0)[:, None]), "only along the last axis"),
    (STEPS, layers.TimeDistributed(layers.Masking()), "masks are not supported for this"),
    (FLAT, lambda x: layers.Embedding(3, 2)(x * 2), "read an input of the model"),
    (FLAT, lambda x: keras.ops.relu(masked(x)), "drops the mask"),
    (FLAT, lambda x: layers.Softmax()(masked(x)), "applies the mask"),
    (FLAT, state_and_mask, "beside an initial_state, Keras ignores the mask"),
    (FLAT, layers.Dense(1, "softmax"), "a softmax over one unit"),
    (STEPS, layers.AveragePooling1D(3, padding="same"), "Keras repeats the edge"),
    ((None, 4), layers.AveragePooling1D(5, 2, "same"), "as uneven padding"),
    (FLAT, lambda x: layers.GRU(2)(masked(x), mask=x > 1), "its mask argument"),
    (FLAT, lambda x: layers.GRU(2)(masked(x), mask=x != 1), "its mask argument"),
    (STEPS, layers.TimeDistributed(layers.Embedding(3, 2, mask_zero=True)), "masks are not"),
    (STEPS, lambda x: x + layers.GlobalMaxPooling1D()(x), "same number of dimensions"),
    (STEPS, layers.Softmax(axis=[1, 2]), "axis=[1, 2]"),
    (STEPS, layers.LSTM(2, zero_output_for_mask=True), "zero_output_for_mask=True"),
    (STEPS, layers.GRU(2, activation="elu"), "activation='elu' is not supported; use tanh or"),
    (STEPS, layers.GRU(2, activity_regularizer="l2"), "activity_regularizer"),
    (STEPS, layers.Bidirectional(layers.RNN(layers.GRUCell(2))), "but has RNN and RNN"),
    (STEPS, layers.Bidirectional(layers.GRU(2), merge_mode=None), "merge_mode=None"),
    (
        STEPS,
        layers.Bidirectional(layers.GRU(2), backward_layer=layers.GRU(3, go_backwards=True)),
        "differs from the forward one in units",
    ),
    (STEPS, layers.TimeDistributed(layers.BatchNormalization()), "inside TimeDistributed"),
    (STEPS, layers.TimeDistributed(layers.Dense(2, activity_regularizer="l1")), "activity_regul"),
    (STEPS, dense_in_and_out_of_wrapper, "called in the same way"),
    (STEPS, attention_with_lora, 'its variable "lora_kernel_a"'),
    (STEPS, attention_twice, "called in the same way"),
    (STEPS, lambda x: attention(x, return_attention_scores=True), "return_attention_scores=True"),
    (STEPS, lambda x: attention(x, attention_mask=np.ones((5, 5), bool)), "its attention_mask"),
    (STEPS, lambda x: layers.MultiHeadAttention(1, 2, use_gate=True)(x, x), "use_gate=True"),
    (IMAGE, attention, "[rows, steps, features]"),
    (IMAGE, layers.Conv2D(2, 2, data_format="channels_first"), "data_format='channels_first'"),
]


@pytest.mark.parametrize(("shape", "function", "words"), LAYERS, ids=[case[2] for case in LAYERS])
def test_a_layer_is_refused(shape, function, words):
    assert_mentions(refusal(model_of(function, shape)), words)


def rate(schedule):
    return {"optimizer": optimizers.SGD(schedule)}


LOGITS = {"loss": losses.BinaryCrossentropy(from_logits=True)}
COMPILING = [
    ({"loss": None}, "must be compiled"),
    ({"loss": "hinge"}, "hinge is not one of the supported losses"),
    ({"loss": lambda y, p: p}, "<lambda> is not one of"),
    ({"loss": OwnLoss()}, "overrides call"),
    ({"loss": ["mse", "mae"]}, "and only one"),
    ({"loss": {"other": "mse"}}, "cannot match its losses"),
    ({"loss": losses.MeanSquaredError(reduction=None)}, "reduction=None"),
    ({"loss": losses.SparseCategoricalCrossentropy(axis=0)}, "axis=0"),
    ({"metrics": ["hinge"]}, 'the metric "hinge" of "out"'),
    ({"metrics": ["bce"]}, "needs the loss binary_crossentropy"),
    ({"loss": "bce", "metrics": [metrics.Recall([0.2, 0.4])]}, "thresholds=[0.2, 0.4]"),
    ({"loss": "bce", "metrics": [metrics.Precision(top_k=1)]}, "top_k=1"),
    ({"loss": "bce", "metrics": [metrics.AUC(thresholds=[0.3])]}, "thresholds=[0.3]"),
    ({"loss": "bce", "metrics": [metrics.AUC(from_logits=True)]}, "from_logits=True"),
    (LOGITS | {"metrics": [metrics.BinaryAccuracy()]}, "cuts the logits at 0.5"),
    (LOGITS | {"metrics": [metrics.AUC()]}, "needs that too"),
    (LOGITS | {"metrics": [metrics.Recall()]}, "needs probabilities"),
    ({"optimizer": "nadam"}, "the optimizer Nadam"),
    ({"optimizer": optimizers.Adam(use_ema=True)}, "use_ema=True"),
    ({"optimizer": optimizers.Lion(gradient_accumulation_steps=2)}, "accumulation_steps=2"),
    ({"optimizer": optimizers.Ftrl(loss_scale_factor=8)}, "loss_scale_factor=8"),
    (rate(lambda: 0.1), "the learning rate <lambda>"),
    (rate(OwnSchedule(0.1, 2, 0.5)), "overrides __call__"),
    (rate(schedules.CosineDecayRestarts(0.1, 5)), "CosineDecayRestarts"),
    (rate(schedules.CosineDecay(0.1, 5, warmup_target=1, warmup_steps=2)), "starts at 0"),
    (rate(schedules.ExponentialDecay(0.1, 2.5, 0.5)), "decay_steps=2.5"),
]


@pytest.mark.parametrize(("compiling", "words"), COMPILING, ids=[case[1] for case in COMPILING])
def test_an_argument_of_compile_is_refused(compiling, words):
    assert_mentions(refusal(model_of(layers.Dense(3, name="out"), **compiling)), words)


def test_a_metric_in_which_keras_counts_masked_steps_is_refused():
    model = model_of(masked, metrics=[metrics.RootMeanSquaredError()])
    assert_mentions(refusal(model), "Keras includes masked steps", "move it from compile")


def test_one_error_lists_all_refusals():
    stack = [
        keras.Input(STEPS, batch_size=2),
        layers.AlphaDropout(0.1, name="noise"),
        layers.LSTM(2, stateful=True, zero_output_for_mask=True, name="memory"),
        layers.Dense(1, name="out"),
    ]
    model = keras.Sequential(stack)
    model.compile(optimizers.Adam(use_ema=True), "log_cosh")

    assert refusal(model).splitlines() == [
        "gradmesh cannot train this model as Keras would:",
        '  - layer "noise" (AlphaDropout): gradmesh has no such layer',
        '  - layer "memory" (LSTM): stateful=True is not supported',
        '  - layer "memory" (LSTM): zero_output_for_mask=True is not supported',
        '  - the loss of "out": log_cosh is not one of the supported losses',
        "  - the optimizer Adam: use_ema=True is not supported",
    ]


@pytest.mark.usefixtures("home", "untraced")
def test_an_optimizer_that_has_stepped_is_refused_until_replaced():
    model = model_of(layers.Dense(1, name="out"))
    model.train_on_batch(np.ones((2, 4)), np.ones(2))
    assert_mentions(refusal(model), "at step 1", "compile the model with a new one")

    model.compile("sgd", "mse")

    assert (
        gradmesh.from_keras(model).sections["model"].weights["out/bias"] == model.get_weights()[1]
    ).all()


def test_a_model_that_is_more_or_less_than_its_layers_is_refused():
    x = keras.Input(FLAT)
    assert_mentions(refusal(keras.Sequential([layers.Dense(1)])), "starts with a keras.Input")
    assert_mentions(refusal("model.keras"), "found a str")
    assert_mentions(refusal(OwnStep(x, layers.Dense(1)(x))), "overrides train_step", "compiled")
    patched = model_of(layers.Dense(1))
    patched.compute_loss = lambda *_, **__: 0
    assert_mentions(refusal(patched), "overrides compute_loss")
    two = model_of(lambda x: [layers.Dense(1)(x), layers.Dense(1, name="b")(x)], loss=["mse", None])
    assert_mentions(refusal(two), 'output "b": it needs a loss')
