"""Padding up to a batch's longest row has no effect: each row gives what it would give alone."""

import numpy as np
import pytest
import torch
from torch import nn

import gradmesh
from comparisons import assert_close, assert_same_training
from harness import assert_mentions
from inputs import write_jsonl, write_safetensors
from jobs import BY_COLUMNS, BY_ROWS, ID, NUMBER, constant, layer, loss, make_job, split
from keras_reference.model import Network

LENGTHS = [9, 5, 6, 7, 8, 5, 11, 10]
SEQUENCES = {"return_sequences": True}
SLOWER = "groups of equal length"
EMBEDDING = layer("embedding", "words", "x", input_dim=6, output_dim=2)


def averaged(spec):
    return [spec, layer("global_average_pooling1d", f"{spec['name']}_mean", spec["name"])]


def windows(kind, size_key, **options):
    return [
        each
        for padding in ["valid", "same", "causal"][: 3 if kind == "conv1d" else 2]
        for size, strides in [(3, 1), (2, 2), (4, 3), (5, 2)]
        for each in averaged(
            layer(kind, f"{kind}_{padding}_{size}", "words", padding=padding, strides=strides)
            | {kind: {size_key: size, "padding": padding, "strides": strides, **options}}
        )
    ]


MASKED = [
    EMBEDDING,
    layer("global_average_pooling1d", "mean", "words"),
    layer("global_max_pooling1d", "largest", "words"),
    layer("dense", "tags", "words", units=1),
    layer("gru", "last", "words", units=2),
    layer("lstm", "backwards", "words", units=2, go_backwards=True),
    layer("bidirectional", "both", "words", lstm={"units": 1, **SEQUENCES}),
    layer("multi_head_attention", "attended", "words", num_heads=1, key_dim=2),
    layer("multi_head_attention", "causal", "words", num_heads=1, key_dim=2, use_causal_mask=True),
    layer("dot", "gram", "words", "words", axes=1),
    layer("conv1d", "first", "words", filters=2, kernel_size=2, dilation_rate=2),
    layer("max_pooling1d", "halved", "first"),
    layer("gru", "stacked", "halved", units=2),
    *windows("conv1d", "kernel_size", filters=2),
    *windows("max_pooling1d", "pool_size"),
    *windows("average_pooling1d", "pool_size"),
]
GROUPED = [
    EMBEDDING,
    layer("dense", "tags", "words", units=1),
    layer("gru", "reversed", "words", units=2, go_backwards=True, **SEQUENCES),
    layer("concatenate", "twice", "words", "words", axis=1),
    layer("gru", "over_both", "twice", units=2),
]


def train_rows_alone_in_keras(layers, rows):
    """Returns the labels, the first weights, their loss, and the weights after a step of SGD."""
    network = Network({"x": ID}, layers, {"x": rows})
    model, variables = network.model(network.loose_ends()), network.variables()
    random = np.random.default_rng(1)
    for variable in variables.values():
        variable.assign(random.normal(size=variable.shape) / 2)
    first = {name: variable.numpy() for name, variable in variables.items()}
    alone = [model({"x": row[None]}) for row in rows]
    labels, total = {}, 0
    for name in network.loose_ends():
        outputs = [each[name][0] for each in alone]
        labels[f"{name}_y"] = [random.normal(size=output.shape) for output in outputs]
        pairs = zip(outputs, labels[f"{name}_y"], strict=True)
        total += torch.cat([(a - torch.tensor(b)).flatten() for a, b in pairs]).square().mean()
    total.backward()
    after = {name: first[name] - 0.1 * each.value.grad.numpy() for name, each in variables.items()}
    return labels, first, total.item(), after


@pytest.mark.parametrize(("layers", "is_grouped"), [(MASKED, False), (GROUPED, True)])
def test_layers_train_as_keras_does_on_each_row_alone(run, tmp_path, layers, is_grouped):
    rows = [np.random.default_rng(n).integers(6, size=length) for n, length in enumerate(LENGTHS)]
    labels, first, right_loss, after = train_rows_alone_in_keras(layers, rows)
    write_jsonl(tmp_path / "train.jsonl", {"x": rows} | labels)
    job = make_job(
        {"x": ID} | dict.fromkeys(labels, NUMBER),
        layers,
        [loss("mse", name.removesuffix("_y"), name) for name in labels],
        model={"weights": write_safetensors(tmp_path / "first.safetensors", first)},
    )

    for options in (["--ranks=1"], ["--ranks=2", "--set=train.micro_batch_size=3"]):
        result = run(job, *options)

        assert_close(result.losses, [right_loss])
        assert_close(result.weights, after)
        assert (SLOWER in result.stderr) == is_grouped


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_evaluation_reports_what_predict_delivers(run, tmp_path, ranks):
    """Some rows are empty or shorter than the windows, which Keras cannot take alone."""
    random = np.random.default_rng(0)
    lengths = [0, 1, 2, 3, 12, 4, 7, 0]
    x, y = [random.normal(size=(n, 2)) for n in lengths], random.normal(size=len(lengths))
    rows = write_jsonl(tmp_path / "train.jsonl", {"x": x, "y": y})
    bias = {"bias_initializer": constant(0.5)}
    layers = [
        layer("conv1d", "conv", "x", filters=3, kernel_size=3, **bias),
        layer("average_pooling1d", "pool", "conv"),
        layer("global_max_pooling1d", "largest", "pool"),
        layer("lstm", "last", "x", units=3, **bias),
        layer("concatenate", "both", "largest", "last"),
        layer("dense", "out", "both", units=1),
    ]
    losses = [loss("mse", "out", metrics=["mae"])]
    job = make_job({"x": NUMBER, "y": NUMBER}, layers, losses, data={"eval": rows})

    result = run(job, f"--ranks={ranks}")

    errors = [row["out"] for row in run.predict(result, "--data", rows)] - y
    right = {"loss": np.mean(errors**2), "mae": np.mean(np.abs(errors))}
    assert_close(result.evaluation, right)
    assert_close(run.evaluate(result, "--data", rows, f"--ranks={ranks}"), right)


@pytest.mark.parametrize("ranks", [1, 2])
def test_batch_statistics_and_activity_penalties_leave_it_out(run, tmp_path, ranks):
    x = [[[1.0]], [[2.0], [3.0], [6.0]]]
    write_jsonl(tmp_path / "train.jsonl", {"x": x})
    one = {"kernel_initializer": "ones", "bias_initializer": "ones"}
    layers = [
        layer("dense", "more", "x", units=1, activity_regularizer={"l1": 1}, **one),
        layer("batch_normalization", "norm", "more", momentum=0),
    ]

    result = run(make_job({"x": NUMBER}, layers, [{"output": "norm"}]), f"--ranks={ranks}")

    assert_close(result.losses, [(2 + 3 + 4 + 7) / 2])
    assert_close(result.weights["norm/moving_mean"], [4])
    assert_close(result.weights["norm/moving_variance"], [3.5])


@pytest.mark.parametrize(
    ("feature", "embedding", "data", "right"),
    [
        pytest.param({}, {}, {}, 1, id="by default, and id 0 in the data counts"),
        pytest.param({"pad_value": 2}, {"mask_zero": True}, {}, 1.25, id="mask_zero: true"),
        pytest.param({}, {"mask_zero": False}, {}, 2 / 3, id="mask_zero: false"),
        pytest.param({}, {}, {"mask_padding": False}, 2 / 3, id="mask_padding: false"),
        pytest.param({"length": 4}, {}, {}, 0.5, id="a fixed length"),
    ],
)
def test_what_a_job_states_decides_what_counts(run, tmp_path, feature, embedding, data, right):
    write_jsonl(tmp_path / "train.jsonl", {"x": [[1], [0, 1, 2]]})
    table = write_safetensors(tmp_path / "table.safetensors", {"e/embeddings": [[0], [1], [2]]})
    layers = averaged(layer("embedding", "e", "x", output_dim=1, **embedding))
    job = make_job(
        {"x": {"id": feature}}, layers, [{"output": "e_mean"}], data=data, model={"weights": table}
    )

    assert_close(run(job, "--ranks=2").losses, [right])


class MeanOverTime(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.steps, self.norm = nn.Linear(1, 2), norm

    def forward(self, x):
        steps = self.steps(x).tanh()
        centered = steps - steps.mean(1, keepdim=True)
        return {"row": self.norm(steps.mean(1)).sum(1), "step": centered.square().flatten()}


def exported_job(module, folder, rows):
    gradmesh.export_torch(module, {"x": torch.ones(2, 3, 1)}).save(folder / "exported")
    write_jsonl(folder / "train.jsonl", {"x": rows})
    files = {"program": "exported/model.gmp", "weights": "exported/weights.safetensors"}
    return make_job({"x": NUMBER}, [], [{"output": "row"}, {"output": "step"}]) | {"model": files}


def test_a_module_that_sees_padding_trains_on_rows_of_equal_length(run, tmp_path):
    torch.manual_seed(0)
    module, rows = MeanOverTime(nn.Identity()), [torch.randn(n, 1) for n in LENGTHS]
    job = exported_job(module, tmp_path, rows)
    alone = [module(row[None]) for row in rows]
    right = sum(torch.cat([each[name] for each in alone]).mean() for name in ("row", "step"))
    right.backward()
    after = {name: (p - 0.1 * p.grad).detach() for name, p in module.named_parameters()}

    for ranks in (1, 2):
        result = run(job, f"--ranks={ranks}")

        assert_close(result.losses, [right.item()])
        assert_close(result.weights, after)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_groups_of_equal_length_are_spread_over_any_mesh(run, sandbox, tmp_path, device):
    """The last batch has one row, and the others have more lengths than the mesh has ranks."""
    random = np.random.default_rng(0)
    x = [random.integers(6, size=n) for n in [*LENGTHS, 4, 4, 4, 4, 4, 1, 2, 3, 12]]
    rows = write_jsonl(tmp_path / "train.jsonl", {"x": x, "y": random.normal(size=len(x))})
    layers = [
        EMBEDDING,
        layer("concatenate", "twice", "words", "words", axis=1),
        layer("dense", "wide", "twice", units=4, activation="tanh"),
        layer("dropout", "drop", "wide", rate=0.3),
        layer("dense", "narrow", "drop", units=2),
        layer("gru", "last", "narrow", units=2),
        layer("dense", "out", "last", units=1),
    ]
    job = make_job(
        {"x": ID, "y": NUMBER},
        layers,
        [loss("mse", "out", metrics=["mae"])],
        data={"eval": rows},
        train={"batch_size": 8, "epochs": 2},
    )
    everywhere = ["data+model", "unsharded"]
    layout = split(
        {"wide/kernel": BY_COLUMNS, "narrow/kernel": BY_ROWS}
        | {"words/embeddings": everywhere, "out/kernel": everywhere}
    )
    alone = run(job)
    if device == "cuda":
        sandbox.use_gpu_doubles(4)

    spread = run(
        job | {"layout": layout}, "--mesh=data=2,model=2", f"--set=resources.device={device}"
    )

    assert SLOWER in spread.stderr
    assert set(spread.uses.values()) == {"REPLICA", "ROUTE", "GATHER", "TENSOR_PARALLEL"}
    assert_same_training(spread, alone)


def test_each_rank_takes_rows_though_no_two_are_equally_long(run, tmp_path):
    rows = [torch.ones(length, 1) for length in range(1, 7)]
    job = exported_job(MeanOverTime(nn.Identity()), tmp_path, rows)

    result = run(job, "--mesh=data=3", "--set=train.batch_size=6")

    assert result.rows_by_rank == [2, 2, 2]


class LastLength(MeanOverTime):
    def __init__(self):
        super().__init__(nn.Identity())
        self.register_buffer("length", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.length.copy_(torch.ones(x.shape[1]).sum())
        return super().forward(x)


def test_a_buffer_sees_the_longest_row_on_any_mesh(run, tmp_path):
    job = exported_job(LastLength(), tmp_path, [torch.ones(length, 1) for length in LENGTHS])

    assert run(job, "--mesh=data=3").weights["length"] == max(LENGTHS)


def test_one_that_also_needs_whole_batches_is_refused(run, tmp_path):
    job = exported_job(MeanOverTime(nn.BatchNorm1d(2)), tmp_path, [[[1]], [[1], [2]]])

    assert_mentions(run.refused(job), "differ in length", '"norm"', "data.mask_padding")


def test_a_model_of_equally_long_rows_does_not_pad_shorter_ones(run, tmp_path):
    others = {"y": [0, 0], "ragged": [[1], [1, 1]]}
    write_jsonl(tmp_path / "train.jsonl", {"x": [[0, 1, 2], [2, 2, 1]]} | others)
    later = write_jsonl(tmp_path / "later.jsonl", {"x": [[2], [1, 2, 2, 2]]} | others)
    table = write_safetensors(tmp_path / "table.safetensors", {"e/embeddings": [[0], [1], [2]]})
    layers = averaged(layer("embedding", "e", "x", output_dim=1))
    job = make_job(
        {"x": ID, "y": NUMBER, "ragged": ID},
        layers,
        [loss("mae", "e_mean")],
        model={"weights": table},
        optimizer={"sgd": {"learning_rate": 1e-12}},
    )

    result = run(job)

    assert_close([row["e_mean"] for row in run.predict(result, "--data", later)], [2, 1.75])
    assert_close(run.evaluate(result, "--data", later, "--ranks=2"), {"loss": 1.875})


def test_a_table_of_positions_has_room_for_a_strided_row(run, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", {"x": [[1] * 8, [1] * 3]})
    layers = [
        EMBEDDING,
        layer("max_pooling1d", "halved", "words"),
        layer("position_embedding", "places", "halved"),
    ]

    result = run(make_job({"x": ID}, layers, [{"output": "places"}]))

    assert result.weights["places/embeddings"].shape == (4, 2)


def test_a_gpu_masks_padding_and_labels_as_a_cpu_does(run, sandbox, tmp_path):
    random = np.random.default_rng(0)
    x, y = [random.integers(6, size=n) for n in LENGTHS], [0, 1, 1, -100, 0, 1, 0, 1]
    rows = write_jsonl(tmp_path / "train.jsonl", {"x": x, "y": y, "keep": np.greater(y, -1) * 1})
    layers = [
        EMBEDDING,
        layer("conv1d", "conv", "words", filters=2, kernel_size=3, strides=2, padding="same"),
        layer("global_max_pooling1d", "largest", "conv"),
        layer("dense", "out", "largest", units=1),
    ]
    losses = [loss("binary_crossentropy", "out", mask="keep", metrics=["auc"])]
    job = make_job(dict.fromkeys(["x", "y", "keep"], ID), layers, losses, data={"eval": rows})
    on_cpu = run(job)

    sandbox.use_gpu_doubles(2)
    on_gpus = run(job, "--ranks=2", "--set=resources.device=cuda")

    assert_same_training(on_gpus, on_cpu)
