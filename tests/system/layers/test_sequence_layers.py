"""Compares recurrent layers, attention and the propagation of masks with Keras."""

import numpy as np
import pytest

from comparisons import assert_close
from inputs import write_jsonl, write_safetensors
from jobs import FROZEN, ID, NUMBER, layer, loss, make_job, reuse
from keras_reference import ROWS, SPLIT, Reference, assert_layers_train_like_keras

# Flattening is how these tests see what a layer gives at masked steps.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

STEPS, WIDTH = 5, 4
PENALTIES = {"kernel_regularizer": {"l1": 0.01}, "bias_regularizer": {"l2": 0.03}}
SEQUENCES = {"return_sequences": True}


def check(run, layers, mesh="data=2", empty_rows=True):
    """`layers` may read these, each of which has variables, so that gradients must reach it.

    plain: no mask. holes, other_holes: masked anywhere. ragged: padded to the batch's longest row.
    """
    random = np.random.default_rng(0)
    holes = random.integers(1, 8, (2, ROWS, STEPS)) * (random.random((2, ROWS, STEPS)) < 0.6)
    if empty_rows:
        holes[:, 3::20] = 0
    else:
        holes[:, :, 2] = random.integers(1, 8, (2, ROWS))
    lengths = random.choice([1, 2, 3, 6], ROWS, p=[0.3, 0.35, 0.3, 0.05])
    columns = {
        "plain_x": random.normal(size=(ROWS, STEPS, 3)),
        "holes_x": holes[0],
        "other_holes_x": holes[1],
        "ragged_x": [random.integers(1, 8, length) for length in lengths],
    }
    fixed = {"id": {"length": STEPS}}
    features = {"plain_x": NUMBER, "holes_x": fixed, "other_holes_x": fixed, "ragged_x": ID}
    table = {"input_dim": 8, "output_dim": WIDTH, "mask_zero": True}
    sources = [
        layer("dense", "plain", "plain_x", units=WIDTH),
        *(layer("embedding", n, f"{n}_x", **table) for n in ("holes", "other_holes", "ragged")),
    ]
    # Gradients deep inside these layers are small.
    faster = {"sgd": {"learning_rate": 0.1, "momentum": 0.9}}
    assert_layers_train_like_keras(run, features, columns, sources + layers, mesh, optimizer=faster)


def unmasked(spec):
    return [spec, layer("flatten", f"{spec['name']}_flat")]


def from_state(spec, *states):
    return spec | {"initial_state": list(states)}


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("mesh", ["data=1", SPLIT])
def test_recurrent(run, cell, mesh):
    def rnn(name, source, **options):
        return layer(cell, name, source, units=3, **options)

    letters = "hc" if cell == "lstm" else "h"
    states = [f"encoder.{letter}" for letter in letters]
    layers = [
        rnn("last", "plain"),
        rnn("all", "plain", **SEQUENCES, **PENALTIES, recurrent_regularizer={"l2": 0.02}),
        rnn("backwards", "plain", **SEQUENCES, go_backwards=True),
        rnn("unbiased", "holes", use_bias=False),
        rnn("relu", "plain", activation="relu", recurrent_activation="hard_sigmoid"),
        rnn("linear", "holes", activation="linear", recurrent_activation="tanh"),
        rnn("padded", "ragged"),
        rnn("padded_backwards", "ragged", go_backwards=True),
        rnn("masked", "holes", **SEQUENCES),
        *unmasked(rnn("repeating", "holes", **SEQUENCES)),
        *unmasked(rnn("repeating_backwards", "holes", **SEQUENCES, go_backwards=True)),
        rnn("frozen", "holes", **SEQUENCES) | FROZEN,
        rnn("stacked", "frozen"),
        rnn("encoder", "other_holes", return_state=True),
        from_state(rnn("decoder", "plain"), *states),
        # Before its first real step a row gives zeros, though its state is not zero.
        *unmasked(from_state(rnn("late", "holes", **SEQUENCES, return_state=True), *states)),
        layer("concatenate", "late_states", "last", *(f"late.{letter}" for letter in letters)),
        from_state(reuse("encoder", "encoder_again", "ragged"), *states),
        layer("activation", "its_state", f"encoder_again.{letters[-1]}", activation="linear"),
    ]
    if cell == "gru":
        before = {"reset_after": False}
        layers += [
            rnn("reset_before", "plain", **before, **SEQUENCES),
            from_state(rnn("reset_before_masked", "holes", **before, use_bias=False), *states),
        ]
    else:
        # With gates that have no bound, a GRU diverges in Keras too.
        layers += [
            rnn("swapped", "plain", activation="sigmoid", recurrent_activation="relu"),
            rnn("open_gates", "holes", activation="hard_sigmoid", recurrent_activation="linear"),
        ]
    check(run, layers, mesh)


def test_bidirectional(run):
    def both(name, source, cell, merge_mode="concat", **options):
        inner = {cell: {"units": 3, **options}}
        return layer("bidirectional", name, source, merge_mode=merge_mode, **inner)

    lstm_states = [f"pair.{way}_{letter}" for way in ("forward", "backward") for letter in "hc"]
    gru_states = ["gru_pair.forward_h", "gru_pair.backward_h"]
    layers = [
        both("joined", "plain", "lstm", **SEQUENCES, **PENALTIES),
        both("summed", "ragged", "gru", "sum"),
        both("multiplied", "plain", "gru", "mul", **SEQUENCES, reset_after=False),
        both("averaged", "holes", "lstm", "ave", **SEQUENCES, use_bias=False),
        *unmasked(both("zero_at_holes", "holes", "gru", **SEQUENCES)),
        both("frozen", "plain", "gru") | FROZEN,
        both("pair", "other_holes", "lstm", return_state=True),
        both("gru_pair", "holes", "gru", **SEQUENCES, return_state=True),
        from_state(both("resumed", "holes", "lstm"), *lstm_states),
        from_state(both("gru_resumed", "plain", "gru", **SEQUENCES), *gru_states),
        layer("concatenate", "states", *lstm_states, *gru_states),
    ]
    check(run, layers, SPLIT)


def test_masks_through_other_layers(run):
    layers = [
        layer("dense", "dense", "holes", units=2, activation="tanh", activity_regularizer="l2"),
        layer("activation", "activation", activation="relu"),
        layer("dropout", "dropout", rate=0),
        layer("layer_normalization", "normalised", "holes"),
        layer("time_distributed", "each_step", "holes", dense={"units": 2}),
        layer("add", "sum", "holes", "other_holes"),
        layer("add", "sum_with_unmasked", "holes", "plain"),
        layer("multiply", "product", "holes", "other_holes"),
        *unmasked(layer("multiply", "product_at_holes", "holes", "other_holes")),
        layer("multiply", "product_with_unmasked", "holes", "plain"),
        layer("concatenate", "wider", "holes", "other_holes"),
        layer("concatenate", "wider_with_unmasked", "holes", "plain"),
        layer("concatenate", "longer", "holes", "plain", "other_holes", axis=1),
        layer("global_average_pooling1d", "mean", "holes"),
        layer("global_average_pooling1d", "ragged_mean", "ragged", keepdims=True),
        layer("global_max_pooling1d", "largest", "holes"),
        layer("conv1d", "convolved", "holes", filters=2, kernel_size=2, padding="same"),
    ]
    # Keras's mean of a row that is all padding is NaN.
    check(run, layers, empty_rows=False)


def test_time_distributed(run):
    def each(name, source, **inner):
        return layer("time_distributed", name, source, **inner)

    random = np.random.default_rng(0)
    columns = {
        "x": random.normal(size=(ROWS, 3, 4, 4, 2)),
        "letters": random.integers(4, size=(ROWS, 3, 4)),
    }
    table = {"input_dim": 4, "output_dim": 3}
    layers = [
        each("frames", "x", conv2d={"filters": 3, "kernel_size": 2, "padding": "same"}),
        each("pooled", "frames", max_pooling2d={}),
        each("flat", "pooled", flatten={}),
        each("dense", "flat", dense={"units": 4, "activation": "tanh", **PENALTIES}),
        each("normalised", "dense", layer_normalization={"axis": 1}),
        each("frozen", "flat", dense={"units": 2}) | FROZEN,
        each("means", "frames", global_average_pooling2d={}),
        each("table", "letters", embedding=table),
        each("convolved", "table", conv1d={"filters": 2, "kernel_size": 3}),
        each("both_ways", "table", bidirectional={"gru": {"units": 2}}),
        layer("embedding", "masked", "letters", **table, mask_zero=True),
        *unmasked(each("words", "masked", lstm={"units": 3})),
    ]
    features = {"x": NUMBER, "letters": {"id": {"length": 3}}}
    assert_layers_train_like_keras(run, features, columns, layers)


@pytest.mark.parametrize("mesh", ["data=1", SPLIT])
def test_attention(run, mesh):
    def attention(name, *inputs, **options):
        return layer("multi_head_attention", name, *inputs, num_heads=3, key_dim=2, **options)

    causal = {"use_causal_mask": True}
    layers = [
        attention("own", "plain", **PENALTIES),
        attention("causal", "plain", **causal, use_bias=False),
        attention("sized", "plain", value_dim=5, output_shape=3),
        attention("masked", "holes"),
        attention("masked_causal", "holes", **causal),
        attention("cross", "plain", "ragged"),
        attention("cross_causal", "plain", "ragged", **causal),
        attention("masked_query", "holes", "plain"),
        attention("both_masked", "holes", "ragged"),
        attention("own_key", "plain", "holes", "other_holes"),
        attention("narrow_key", "plain", "holes", "plain_x"),
        attention("frozen", "plain") | FROZEN,
        layer("position_embedding", "positions", "plain"),
        layer("position_embedding", "masked_positions", "holes", sequence_length=9),
        # This transformer block gets rows whose length changes from batch to batch.
        layer("position_embedding", "where", "ragged", sequence_length=7),
        layer("add", "placed", "ragged", "where"),
        attention("mixed", "placed", **causal),
        layer("add", "residual", "placed", "mixed"),
        layer("layer_normalization", "normalised"),
        layer("global_average_pooling1d", "summary"),
    ]
    # Keras's back ends disagree about a query that may look at no key.
    check(run, layers, mesh, empty_rows=False)


def test_recurrent_dropout_has_one_mask_for_all_steps(run, tmp_path):
    random = np.random.default_rng(0)
    rate, width = 0.25, 200
    columns = {"x": random.uniform(0.05, 0.1, (1, STEPS, width)), "y": [[3, -3]]}

    def job(**options):
        layers = [layer("lstm", "rnn", "x", units=2, **options)]
        data = {"eval": write_jsonl(tmp_path / "train.jsonl", columns)}
        features = dict.fromkeys(columns, NUMBER)
        return make_job(features, layers, [loss("mse", "rnn")], data=data, train={"batch_size": 1})

    reference = Reference(job(), columns)
    initial = reference.weights()
    weights = write_safetensors(tmp_path / "initial.safetensors", initial)

    result = run(job(dropout=rate), "--set", f"model.weights={weights}")

    # The kernel's row for an input that was dropped at every step has no gradient.
    kept = (result.weights["rnn/kernel"] != initial["rnn/kernel"]).any(axis=1)
    assert kept.mean() == pytest.approx(1 - rate, abs=0.12)
    dropped = columns | {"x": columns["x"] * kept / (1 - rate)}
    assert_close(result.losses, reference.train(dropped))
    assert_close(result.weights, reference.weights())
    assert_close(result.evaluation, reference.evaluate(columns))


def test_attention_dropout_drops_and_rescales_scores(run, tmp_path):
    # Each query has two keys with the score 1/2 and the value 1, so without dropout it gives 1.
    rate, rows, queries = 0.2, 40, 100
    ones = np.ones((rows, queries, 1))
    data = {"eval": write_jsonl(tmp_path / "train.jsonl", {"q": ones, "v": ones[:, :2]})}
    options = {"num_heads": 1, "key_dim": 1, "kernel_initializer": "ones", "dropout": rate}
    job = make_job(
        {"q": NUMBER, "v": NUMBER},
        [layer("multi_head_attention", "attention", "q", "v", **options)],
        [loss("mse", "attention", "q")],
        data=data,
        optimizer={"sgd": {"learning_rate": 0}},
        train={"batch_size": rows},
    )

    result = run(job)

    # The loss is the variance of the mean of two rescaled draws, within five standard errors.
    assert result.losses == pytest.approx([rate / (1 - rate) / 2], abs=0.015)
    assert_close(result.evaluation, {"loss": 0})
