"""Exported models on the strict device, which throws and asserts where CUDA's kernels do."""

import json

import pytest
import torch
import torch.nn.functional as F
from test_gpu_path import device_counts
from torch import nn

from comparisons import assert_close
from export_models import IGNORED, ROWS, Call, Case, assert_gradients
from harness import assert_mentions

RATE = 1024
LINE, IMAGE, VOLUME = (2, 11), (3, 7, 9), (2, 5, 6, 7)


def resized(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


def padded(mode, *padding):
    return lambda x: F.pad(x, padding, mode)


def repeating(x):
    """An index for the last axis of `x` in which each position occurs several times."""
    return (torch.arange(x.shape[-1]) % 4).expand_as(x)


def pixel_loss(reduction, weighted=False, **options):
    def compute(x):
        labels = torch.arange(63).view(7, 9) % 4
        labels = labels.masked_fill(labels == 3, IGNORED).expand(x.shape[0], -1, -1)
        weight = torch.arange(1.0, 4.0) if weighted else None
        return F.cross_entropy(x, labels, weight, reduction=reduction, **options)

    return compute


def fractional(x):
    samples = x.new_full([x.shape[0], 3, 2], 0.3)
    return F.fractional_max_pool2d(x, 3, (4, 5), _random_samples=samples)


def ctc(x):
    ones = torch.ones(x.shape[0], dtype=torch.int64)
    scores = x.permute(2, 0, 1).log_softmax(2)
    return F.ctc_loss(scores, torch.stack([ones, ones], 1), 9 * ones, 2 * ones, reduction="none")


# For each name, the shape of one row and what is done to the rows.
OPERATORS = {
    "adaptive_avg_1d": (LINE, nn.AdaptiveAvgPool1d(4)),
    "adaptive_avg_2d": (IMAGE, nn.AdaptiveAvgPool2d((3, 13))),
    "adaptive_avg_3d": (VOLUME, nn.AdaptiveAvgPool3d((2, 4, 3))),
    "adaptive_max_1d": (LINE, nn.AdaptiveMaxPool1d(4)),
    "adaptive_max_2d": (IMAGE, nn.AdaptiveMaxPool2d((3, 13))),
    "avg_3d": (VOLUME, nn.AvgPool3d(2)),
    "avg_3d_padded": (VOLUME, nn.AvgPool3d((3, 3, 2), (1, 2, 2), (1, 1, 0), ceil_mode=True)),
    "avg_3d_real_cells": (VOLUME, nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "avg_3d_divisor": (VOLUME, nn.AvgPool3d(2, 3, 1, divisor_override=5)),
    "max_3d": (VOLUME, nn.MaxPool3d((3, 2, 3), (1, 2, 1), 1, (1, 2, 1), ceil_mode=True)),
    "linear": (LINE, resized("linear", scale_factor=2.3)),
    "linear_to_one": (LINE, resized("linear", size=1, align_corners=True)),
    "bilinear": (IMAGE, resized("bilinear", scale_factor=(1.7, 0.6))),
    "bilinear_corners": (IMAGE, resized("bilinear", size=(12, 9), align_corners=True)),
    "bilinear_same_size": (IMAGE, resized("bilinear", scale_factor=1.05)),
    "bicubic": (IMAGE, resized("bicubic", size=(16, 4))),
    "bicubic_corners": (IMAGE, resized("bicubic", scale_factor=2, align_corners=True)),
    "bicubic_float64": (IMAGE, lambda x: resized("bicubic", size=10)(x.double()).float()),
    "reflect_1d": (LINE, padded("reflect", 10, 3)),
    "reflect_1d_cropped": (LINE, padded("reflect", -2, 4)),
    "reflect_2d": (IMAGE, padded("reflect", 1, 2, 3, 0)),
    "reflect_2d_overlapping": ((2, 3, 3), padded("reflect", 1, 1, 1, 1)),
    "reflect_2d_cropped": (IMAGE, padded("reflect", -2, 3, 1, -1)),
    "reflect_3d": (VOLUME, padded("reflect", 1, 2, 3, 0, 0, 4)),
    "replicate_1d": (LINE, padded("replicate", 15, 2)),
    "replicate_2d": (IMAGE, padded("replicate", 1, -2, -1, 3)),
    "replicate_3d": (VOLUME, padded("replicate", 1, 2, 3, 0, 0, 4)),
    "pixel_losses": (IMAGE, pixel_loss("none", weighted=True)),
    "pixel_loss_sum": (IMAGE, lambda x: pixel_loss("sum")(x) / 100),
    "pixel_loss_mean": (IMAGE, pixel_loss("mean", label_smoothing=0.1)),
    "pixel_loss_weighted": (IMAGE, pixel_loss("mean", weighted=True)),
    "cumprod": (LINE, lambda x: x.cumprod(2)),
    "cumprod_one_line": (LINE, lambda x: x.sum(0)[:1].tanh().cumprod(-1)),
    "logcumsumexp_one_line": (LINE, lambda x: x.sum(0)[0].logcumsumexp(0)),
    "trilinear": (VOLUME, resized("trilinear", size=(7, 4, 9))),
    "adaptive_max_3d": (VOLUME, nn.AdaptiveMaxPool3d((2, 4, 3))),
    "fractional_max": (IMAGE, fractional),
    # These run on the host.
    "antialiased": (IMAGE, resized("bicubic", size=(4, 5), antialias=True)),
    "grid": (IMAGE, lambda x: F.grid_sample(x, x[:, :2].movedim(1, 3), align_corners=True)),
    "ctc": (LINE, ctc),
    "median": (LINE, lambda x: x.median(2).values),
    "histogram": (LINE, lambda x: x * x.detach().histc(11, -2, 2) / 10),
    "index_reduce": (LINE, lambda x: x.index_reduce(2, torch.arange(11) % 4, x.sin(), "mean")),
    "scatter_reduce_product": (LINE, lambda x: x.scatter_reduce(2, repeating(x), x.cos(), "prod")),
    # These two have no gradient of their own.
    "scatter_product": (
        LINE,
        lambda x: x * x.detach().scatter(2, repeating(x)[..., :9], x.detach(), reduce="multiply"),
    ),
    "scatter_sum": (
        LINE,
        lambda x: x * x.detach().scatter(2, repeating(x), x.detach(), reduce="add"),
    ),
    # LibTorch's own kernels serve for the rest.
    "nearest": (IMAGE, resized("nearest", scale_factor=2)),
    "scatter_reduce_max": (LINE, lambda x: x.scatter_reduce(2, repeating(x), x.cos(), "amax")),
    "unpool": (IMAGE, lambda x: F.max_unpool1d(*F.max_pool1d(x[:, 0], 3, return_indices=True), 3)),
    "sort": (LINE, lambda x: x.sort().values.cumsum(2)),
    "cumsum": (LINE, lambda x: x.cumsum(2)),
    "cummax": (LINE, lambda x: x.cummax(2).values),
    "topk": (LINE, lambda x: x.topk(3).values),
    "scatter_add": (LINE, lambda x: x.scatter_add(2, repeating(x), x)),
    "unfold": (LINE, lambda x: x.unfold(2, 4, 2)),
    "repeat_interleave": (LINE, lambda x: x.repeat_interleave(3, 2)),
}


class EveryOperator(nn.Module):
    """Each operator has a parameter of its own, so that a wrong gradient names it."""

    def __init__(self):
        super().__init__()
        self.inputs = nn.ParameterDict(
            {name: torch.randn(shape) for name, (shape, _) in OPERATORS.items()}
        )

    def forward(self, x):
        terms = []
        for name, (shape, operator) in OPERATORS.items():
            rows = x.view(-1, *[1] * len(shape)) * self.inputs[name]
            terms.append(operator(rows).sin().mean())
        return {"loss": torch.stack(terms).sum()}


@pytest.fixture(scope="module")
def every_operator(tmp_path_factory):
    torch.manual_seed(0)
    case = Case(EveryOperator(), {"x": torch.rand(ROWS, 1) + 0.5})
    return case.export(tmp_path_factory.mktemp("model"))


@pytest.mark.filterwarnings("ignore:The reduce argument of torch.scatter")
@pytest.mark.parametrize("settings", [{}, {"deterministic": False}])
def test_gradients_are_those_of_a_cpu(run, sandbox, every_operator, settings):
    sandbox.use_gpu_doubles(1)
    job = every_operator.job(1, learning_rate=RATE)
    del job["data"]["eval"], job["eval"]
    job["train"] |= settings
    want = every_operator.train_eagerly(1, learning_rate=RATE)

    result = run(job)

    assert_close(result.losses, want.losses, 1e-5)
    assert_gradients(result, every_operator, want, RATE)
    assert (device_counts(result)[0]["unrepeatable_kernels"] > 0) == bool(settings)


def test_applying_a_model_is_as_deterministic_as_its_training(run, sandbox, cluster, tmp_path):
    module = Call(lambda m, x: x * m.scale.weight[0].cumprod(0).sum(), scale=nn.Linear(3, 1))
    case = Case(module, {"x": torch.rand(ROWS, 1)}, output="output").export(tmp_path)
    folder = run(case.job(1), "--set", "train.deterministic=false").directory
    sandbox.use_gpu_doubles(1)
    cluster.start(workers=1)

    def unrepeatable_kernels(job_id):
        cluster.cli("eval", folder, "--data", case.data, "--on-cluster")
        return device_counts(cluster.output(job_id))[0]["unrepeatable_kernels"]

    assert unrepeatable_kernels(1) > 0
    manifest = json.loads((folder / "model.json").read_text())
    del manifest["job"]["train"]["deterministic"]
    (folder / "model.json").write_text(json.dumps(manifest | {"version": 1}))
    assert unrepeatable_kernels(2) == 0


@pytest.mark.parametrize(
    ("deterministic", "is_masked", "uses_cudnn"),
    [(True, False, False), (False, True, False), (False, False, True)],
)
def test_attention_is_cudnns_only_without_determinism_and_without_a_mask(
    run, sandbox, tmp_path, deterministic, is_masked, uses_cudnn
):
    def attend(module, x):
        heads = module.project(x).unsqueeze(1)
        mask = (x[:, None, :, :1] > 0) if is_masked else None
        return F.scaled_dot_product_attention(heads, heads, heads, mask).square().mean()

    module = Call(attend, project=nn.Linear(3, 8))
    case = Case(module, {"x": torch.randn(ROWS, 4, 3)}, output="output").export(tmp_path)
    sandbox.use_gpu_doubles(1)

    result = run(case.job(2, learning_rate=0.1), f"--set=train.deterministic={deterministic}")

    assert_close(result.losses, case.train_eagerly(2, learning_rate=0.1).losses, 1e-5)
    assert (device_counts(result)[0]["unrepeatable_kernels"] > 0) == uses_cudnn


class TwoTypesOfRecurrence(nn.Module):
    """No trained kernel leads to the GRUs, so mixed precision leaves them in float32."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.lstm = nn.LSTM(3, 3, batch_first=True)
        self.fixed_in = nn.Buffer(torch.randn(9, 3), persistent=False)
        self.fixed_recurrent = nn.Buffer(torch.randn(9, 3), persistent=False)

    def gru(self, x):
        weights = [self.fixed_in, self.fixed_recurrent]
        first = x.new_zeros(1, x.shape[0], 3)
        return torch.gru(x * self.scale, first, weights, False, 1, 0.0, True, False, True)[0]

    def forward(self, x):
        return (self.lstm(self.gru(x))[0] + self.gru(x.flip(1))).square().mean()


@pytest.mark.parametrize("tf32", [False, True])
def test_each_recurrent_layer_gets_the_arithmetic_of_its_type(run, sandbox, tmp_path, tf32):
    """The strict device checks cuDNN's setting in both passes of each layer."""
    torch.manual_seed(0)
    case = Case(TwoTypesOfRecurrence(), {"x": torch.randn(ROWS, 4, 3)}, output="output")
    job = case.export(tmp_path).job(2, learning_rate=0.1)
    job["train"] |= {"precision": "mixed_bfloat16", "tf32": tf32}
    sandbox.use_gpu_doubles(1)

    result = run(job)

    assert_close(result.losses, case.train_eagerly(2, learning_rate=0.1).losses, 2**-8)


class Classifier(nn.Linear):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(super().forward(x), labels)}


@pytest.fixture(scope="module")
def bad_label(tmp_path_factory):
    labels = torch.zeros(ROWS, dtype=torch.int64)
    labels[7] = 3
    case = Case(Classifier(2, 3), {"x": torch.ones(ROWS, 2), "labels": labels})
    return case.export(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("call", ["operator", "cublas", "launch", "event", "communicator", "free"])
def test_a_device_side_assert_is_the_jobs_fault(cluster, sandbox, bad_label, call):
    sandbox.use_gpu_doubles(2)
    ranks = 2 if call == "communicator" else 1
    sandbox.environment["CUDA_DOUBLE_FAILS_AT"] = call
    cluster.start(workers=1, slots=2)

    job_id = cluster.submit(bad_label.job(5), "--ranks", ranks)

    job = cluster.wait_for_state(job_id, "FAILED")
    assert_mentions(job["failure"]["message"], "device-side assert", "a label", "device=cpu")
    assert job["failure"]["bad_input"]
    assert not job.get("restarts")
