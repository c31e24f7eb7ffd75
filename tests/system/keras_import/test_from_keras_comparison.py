"""Before it returns, `from_keras` runs the import beside Keras, and refuses a difference."""

import pytest

import gradmesh
from harness import assert_mentions
from keras_originals import keras, layers, losses, metrics
from keras_training import untraced  # noqa: F401
from python_client import home  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("home", "untraced"),
    pytest.mark.filterwarnings("error:.*not run beside Keras"),
    pytest.mark.filterwarnings("ignore:.*does not support masking"),
]

FLAT, IDS = (4,), (None,)


def model_of(function, shape, loss="mse", **compiling):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape)
    model = keras.Model(x, layers.Dense(3, name="out")(function(x)))
    model.compile("sgd", loss, **compiling)
    return model


def refusal(model):
    # gradmesh.from_keras would go on to trace the model. Keras's back end is chosen by now.
    from gradmesh import keras_import

    with pytest.raises(gradmesh.ExportError) as caught:
        keras_import.from_keras(model)
    return str(caught.value)


def masked(x):
    return layers.Embedding(9, 4, mask_zero=True)(x)


def attention(x):
    return layers.MultiHeadAttention(2, 2)(x, x)


def block(x):
    return layers.LayerNormalization()(layers.Add()([x, attention(x)]))


def one_block(x):
    return layers.GlobalAveragePooling1D()(block(masked(x)))


def two_blocks(x):
    return layers.GlobalAveragePooling1D()(block(block(masked(x))))


def maximum_of_attention(x):
    return layers.GlobalMaxPooling1D(name="top")(attention(masked(x)))


def hooked(change, layer):
    """Once the layer is built, PyTorch calls `change` with its keywords and its output."""

    def hook(_layer, _inputs, keywords, output):
        return change(keywords, output)

    def apply(x):
        y = layer(x)
        layer.register_forward_hook(hook, with_kwargs=True)
        return y

    return apply


def shifted(x):
    return hooked(lambda _, y: y + 0.02, layers.Dense(4))(x)


def doubled_in_training(x):
    layer = layers.BatchNormalization(momentum=1)
    return hooked(lambda keywords, y: 2 * y if keywords["training"] else y, layer)(x)


def doubled_if_long(x):
    layer = hooked(lambda _, y: 2 * y if y.shape[1] > 10 else y, layers.Embedding(9, 4))
    return layers.GlobalMaxPooling1D()(layer(x))


def other_mask(x):
    layer = layers.Embedding(9, 4, mask_zero=True)
    layer.compute_mask = lambda ids, mask=None: keras.ops.not_equal(ids, 1)
    return layers.GRU(4)(layer(x))


def bias_left_out(x):
    # A new bias is zero, so the model's present weights would not show this.
    layer = layers.Dense(4)
    return hooked(lambda _, y: y - layer.bias.value, layer)(x)


def added_loss(x):
    layer = layers.Dense(4)
    return hooked(lambda _, y: layer.add_loss(0.1 * y.abs().mean()), layer)(x)


@pytest.mark.parametrize(
    ("function", "shape", "words"),
    [
        (shifted, FLAT, 'in evaluation, on synthetic data (x [7, 4]), its output "out" differs'),
        (doubled_in_training, FLAT, "in training, on synthetic data (x [8, 4])"),
        (doubled_if_long, IDS, "in training, on synthetic data (x [8, 12])"),
        (other_mask, IDS, 'its output "out" differs'),
        (bias_left_out, FLAT, 'its output "out" differs'),
        (added_loss, FLAT, "its outputs or loss differ"),
        (two_blocks, IDS, "Keras erases the mask of its input"),
        (maximum_of_attention, IDS, '"top" (GlobalMaxPooling1D): it reads the masked steps'),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_difference_that_no_option_shows_is_refused(function, shape, words):
    assert_mentions(refusal(model_of(function, shape)), "synthetic data", words)


def test_a_metric_that_differs_is_named():
    metric = metrics.MeanAbsoluteError(name="error")
    metric.result = lambda: 7.0
    with pytest.raises(gradmesh.ExportError) as caught:
        gradmesh.from_keras(model_of(layers.Dense(2), FLAT, metrics=[metric]))
    assert_mentions(str(caught.value), 'the metric "error" of "out"', "but 7 in Keras")


def test_an_erased_mask_that_changes_no_result_needs_the_comparison(monkeypatch):
    model = model_of(one_block, IDS)
    gradmesh.from_keras(model)

    monkeypatch.setenv("GRADMESH", "absent")

    assert_mentions(refusal(model), "Keras erases the mask")


def test_probabilities_that_keras_clips_are_no_difference():
    model = keras.Sequential([keras.Input(FLAT), layers.Dense(3, "softmax")])
    model.compile("sgd", losses.CategoricalCrossentropy(label_smoothing=0.1))
    model.set_weights([30 * weight for weight in model.get_weights()])
    gradmesh.from_keras(model)


def test_the_model_stays_as_it_was():
    def stack(x):
        x = layers.Embedding(2000, 4, mask_zero=True, embeddings_regularizer="l2")(x)
        x = layers.MultiHeadAttention(1, 2, dropout=0.5)(x, x)
        x = layers.Bidirectional(layers.GRU(2, dropout=0.5))(x)
        x = layers.BatchNormalization(momentum=0.5)(x)
        return layers.Dropout(0.5)(x)

    def state():
        variables = [*model.variables, *metric.variables, *model.optimizer.variables]
        return [variable.numpy().tobytes() for variable in variables], model.get_config()

    metric = metrics.MeanAbsoluteError()
    metric.update_state([[1.0]], [[3.0]])
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = model_of(stack, IDS, metrics=[metric])
    finally:
        keras.config.set_dtype_policy("float32")
    before = state()

    gradmesh.from_keras(model)

    assert state() == before


def test_what_cannot_be_compared_is_imported_with_a_warning(monkeypatch):
    wide = model_of(layers.GlobalMaxPooling1D(), (1_000_000, 1))
    with pytest.warns(UserWarning, match="not run beside Keras: one row takes 1,000,010 values"):
        gradmesh.from_keras(wide)

    monkeypatch.setenv("GRADMESH", "absent")
    with pytest.warns(UserWarning, match="not run beside Keras: .* GRADMESH names absent"):
        job = gradmesh.from_keras(model_of(layers.Dense(2), FLAT))

    assert job.sections["losses"][0]["output"] == "out"
