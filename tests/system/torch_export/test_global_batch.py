"""A model that mixes the rows of a batch trains as in PyTorch, on any mesh and in micro-batches."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparisons import DRIFT, assert_close, assert_same_training
from export_models import (
    BY_INPUTS,
    BY_OUTPUTS,
    LENGTHS,
    MESH,
    OVER_ALL,
    ROWS,
    VOCABULARY,
    Call,
    Case,
    random_ids,
    randomised,
)
from harness import assert_mentions

CLASSES = 3
STEPS = 4
RATE = 0.1
ONE_ROW_AT_A_TIME = "--set=train.micro_batch_size=1"
RECOMPUTE = "--set=train.recompute=true"
SPLITS = {
    "TENSOR_PARALLEL": {r"wide\.weight": BY_OUTPUTS, r"narrow\.weight": BY_INPUTS},
    "ROUTE": {r"(words|tags)\.weight": OVER_ALL},
    "GATHER": {r"(query|metric)\.weight": OVER_ALL},
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(VOCABULARY, 6), nn.Embedding(CLASSES * 2, 6)
        self.wide, self.narrow = nn.Linear(6, 8), nn.Linear(8, 6)
        self.query, self.metric = nn.Linear(6, 6), nn.Linear(6, 6)
        self.head = nn.Linear(6, CLASSES)


class ManyLosses(Encoder):
    """The rows meet at three depths, and `metric` and `tags` serve only the global batch."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.zeros(()))
        self.centre = nn.Buffer(torch.zeros(6))
        self.shares = nn.Buffer(torch.tensor([1.0, 4.0, 2.0]))

    def forward(self, ids, labels):
        x = self.words(ids).sum(1)
        mean = x.mean(0)
        x = self.narrow(self.wide(x - mean + self.centre).tanh())
        if self.training:
            self.centre.copy_(0.5 * self.centre + 0.5 * mean.detach())
        queries, logits = self.query(x), self.head(x)

        scores = queries @ x.T * self.temperature.exp()
        negatives = F.cross_entropy(scores, torch.arange(x.shape[0]))

        distances = self.metric(x[:, None] - x[None]).square().sum(2)
        same = labels[:, None] == labels[None]
        hardest = (distances * same).amax(1) - distances.masked_fill(same, 9).amin(1)
        triplet = F.relu(hardest + 1).mean()

        pairs = self.tags(labels[:, None] + labels[None]).mul(x).sin().mean()
        weighted = F.cross_entropy(logits, labels, self.shares, label_smoothing=0.1)
        mask = ids[:, :1] > 10
        ratio = (queries.square() * mask).sum() / mask.sum().clamp(min=1)
        spread = (x.T @ x).square().mean() / x.detach().abs().max()
        means = F.mse_loss(queries, x) + F.cross_entropy(-logits, labels, ignore_index=1)
        loss = negatives + 0.3 * triplet + pairs + weighted + 0.2 * ratio + 0.01 * spread + means
        return {"loss": loss, "centred": logits}


class Noisy(Encoder):
    """Dropout, attention and a batch norm act on pairs of rows."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)

    def forward(self, ids, labels):
        x = self.narrow(self.wide(F.dropout(self.words(ids), 0.2, self.training).sum(1)).tanh())
        rows = self.query(x)[None, None]
        rate = 0.3 * self.training
        x = x + F.scaled_dot_product_attention(rows, rows, rows, dropout_p=rate)[0, 0]
        pairs = F.dropout(self.metric(x[:, None] * x[None]), 0.3, self.training)
        if self.norm is not None:
            pairs = self.norm(pairs.flatten(0, 1)).view_as(pairs)
        logits = self.head(pairs.tanh().mean(1) + self.tags(labels))
        return {"loss": F.cross_entropy(logits, labels, reduction="sum").sqrt()}


def labelled(module):
    columns = {"ids": random_ids(ROWS, 3), "labels": torch.arange(ROWS) % CLASSES}
    return Case(randomised(module), columns, SPLITS)


@pytest.fixture(scope="module")
def many_losses(tmp_path_factory):
    torch.manual_seed(0)
    case = labelled(ManyLosses()).export(tmp_path_factory.mktemp("exported"))
    return case, case.train_eagerly(STEPS, learning_rate=RATE)


# The third batch has 3 rows, so one of four ranks has none. The evaluation has several
# micro-batches in every case.
@pytest.mark.parametrize(
    "options",
    [(), MESH, (*MESH, ONE_ROW_AT_A_TIME, RECOMPUTE), ("--set=train.micro_batch_size=4",)],
    ids=["one rank", "mesh", "mesh in micro-batches", "one rank in micro-batches"],
)
def test_losses_over_the_batch_train_as_in_pytorch(run, many_losses, options):
    case, want = many_losses
    is_split = MESH[0] in options

    result = run(case.job(STEPS, is_split=is_split, learning_rate=RATE), *options)

    assert_same_training(result, want)
    assert not is_split or set(result.uses.values()) == {"REPLICA", *SPLITS}


def test_exchanges_keep_their_tensors_on_the_device(run, sandbox, many_losses):
    case, want = many_losses
    sandbox.use_gpu_doubles(2)

    result = run(case.job(STEPS, learning_rate=RATE), "--ranks=2", "--set=resources.device=cuda")

    assert_same_training(result, want)


def test_a_prediction_does_not_depend_on_other_rows(run, many_losses):
    case, _ = many_losses
    trained = run(case.job(1, learning_rate=1e-12))
    module = ManyLosses().eval()
    module.load_state_dict({name: torch.tensor(x) for name, x in trained.weights.items()})

    rows = run.predict(trained, "--data", case.data, "--ranks=2")

    alone = [module(**case.batch(slice(n, n + 1)))["centred"][0].tolist() for n in range(ROWS)]
    assert_close([row["centred"] for row in rows], alone)


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_follows_float32(run, many_losses, precision):
    case, want = many_losses
    job = case.job(STEPS, is_split=True, learning_rate=RATE)
    job["train"] |= {"precision": precision}
    options = []
    if precision == "mixed_float16":
        job["train"] |= {"loss_scale": {"initial_scale": 128}}
        options = [ONE_ROW_AT_A_TIME]

    result = run(job, *MESH, *options)

    assert_close(result.losses, want.losses, DRIFT[precision])
    assert_close(result.weights, want.weights, DRIFT[precision])


@pytest.mark.parametrize("has_norm", [True, False])
def test_dropout_and_statistics_of_global_values_are_those_of_one_rank(run, tmp_path, has_norm):
    module = Noisy()
    module.norm = module.norm if has_norm else None
    case = labelled(module)
    case.export(tmp_path)

    alone = run(case.job(STEPS, learning_rate=RATE))
    job = case.job(STEPS, is_split=True, learning_rate=RATE)
    spread = run(job, *MESH, RECOMPUTE, *([] if has_norm else [ONE_ROW_AT_A_TIME]))

    assert_same_training(spread, alone)


class Branching(Encoder):
    """The rows meet inside branches, and a branch, a check and a number follow from the scores."""

    def forward(self, ids, labels):
        x = self.words(ids).sum(1)
        if ids[0, 0] > 20:
            x = x + self.narrow(self.wide(x - x.mean(0)).tanh())
        scores = self.query(x) @ x.T
        if scores.abs().max() > 1e6:
            raise ValueError("the scores have diverged")
        if scores[0].sum() > 0:
            scores = scores + (self.tags(labels[:, None] + labels[None]) * self.metric(x)).sum(2)
        else:
            scores = scores * scores.abs().max().item() * 0.3
        return {"loss": F.cross_entropy(self.head(scores.softmax(1) @ x), labels)}


def test_branches_around_exchanges_train_as_in_pytorch(run, tmp_path):
    case = labelled(Branching())
    case.columns["ids"][[0, 6, 12], 0] = torch.tensor([26, 9, 22])
    job = case.export(tmp_path).job(STEPS, is_split=True, learning_rate=RATE)

    result = run(job, *MESH, ONE_ROW_AT_A_TIME, RECOMPUTE)

    assert_same_training(result, case.train_eagerly(STEPS, learning_rate=RATE))


class Drawing(Encoder):
    """Draws shuffle, perturb and select the rows of the global batch, and skip an exchange."""

    def forward(self, ids, labels):
        x, share = self.words(ids).sum(1), torch.rand([])
        x = share * x + (1 - share) * x[torch.randperm(len(x))]
        if torch.rand([]) < 0.6:
            x = x + self.narrow(self.wide(x - x.mean(0)).tanh())
        scores = self.query(x) @ x.T + self.tags(labels)[:, :1]
        scores = F.dropout(scores + 0.1 * torch.randn_like(scores), 0.3, self.training)
        chosen = self.metric(x[torch.rand(len(x)) < 0.7])
        return {"loss": F.cross_entropy(scores, torch.arange(len(x))) + 0.05 * chosen.sin().sum()}


def test_draws_for_the_global_batch_repeat_on_any_mesh_and_after_resuming(run, tmp_path):
    case = labelled(Drawing()).export(tmp_path)
    options, folder = (*MESH, ONE_ROW_AT_A_TIME, RECOMPUTE), tmp_path / "resumed"
    job, half = (case.job(n, is_split=True, learning_rate=RATE) for n in (STEPS, STEPS // 2))

    spread = run(job, *options)
    run(half, *options, out=folder)
    resumed = run(job, *options, "--resume", out=folder)

    assert_same_training(spread, run(case.job(STEPS, learning_rate=RATE)))
    for name, weight in spread.weights.items():
        assert resumed.weights[name].tobytes() == weight.tobytes(), name


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient.clamp(-0.01, 0.01)


@pytest.mark.parametrize("is_also_local", [False, True])
def test_micro_batches_never_clip_a_gradient_in_parts(run, tmp_path, is_also_local):
    def forward(self, x):
        y = ClippedGradient.apply(self.layer(x))
        return (y @ y.T).logsumexp(1) + (y if is_also_local else x).sin().sum(1)

    module = Call(forward, layer=nn.Linear(3, 3))
    case = Case(module, {"x": torch.randn(ROWS, 3)}, output="output").export(tmp_path)
    job, want = case.job(2, learning_rate=1), case.train_eagerly(2, learning_rate=1)

    assert_same_training(run(job, "--ranks=2"), want)
    if is_also_local:
        assert_mentions(run(job, ONE_ROW_AT_A_TIME, expect=2).stderr, "not linear", "in parts")
    else:
        assert_same_training(run(job, ONE_ROW_AT_A_TIME), want)


class Routed(nn.Module):
    """A language model's head with two labels, and the sums of a router's balancing loss."""

    def __init__(self, classes):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.output = nn.Buffer(torch.randn(4, classes))

    def forward(self, x, labels):
        x = (x * self.scale).flatten(0, 1)
        logits, labels = x @ self.output, labels.flatten()
        chosen = torch.zeros(4).scatter_add(0, x.argmax(1), x[:, 0].abs())
        balance = (chosen * x.softmax(1).mean(0)).sum() / labels.ge(0).any()
        first = F.cross_entropy(logits, labels, reduction="sum") / (labels > 3).sum()
        second = F.cross_entropy(-logits, labels, self.output[0].abs())
        return {"loss": first + second + 0.01 * balance + logits.square().mean().sqrt()}


def test_sums_over_the_rows_move_no_rows(run, tmp_path):
    length, classes = 256, 500
    columns = {"x": torch.randn(ROWS, length, 4), "labels": torch.randint(classes, (ROWS, length))}
    case = Case(Routed(classes), columns).export(tmp_path)

    result = run(case.job(1, ROWS, learning_rate=RATE), "--ranks=2")

    assert_same_training(result, case.train_eagerly(1, ROWS, learning_rate=RATE))
    # The labels of one rank are the smallest value with rows.
    assert max(result.bytes_sent_by_rank) < ROWS // 2 * length * 4


def test_the_planner_counts_global_values_at_the_global_batch_size(run, tmp_path):
    rows = 2048
    module = Call(lambda self, x: (self.layer(x) @ x.T).logsumexp(1), layer=nn.Linear(2, 2))
    case = Case(module, {"x": torch.zeros(rows, 2)}, output="output").export(tmp_path)
    job = case.job(1, rows, learning_rate=RATE)

    checked = json.loads(run.check(job, "--json", "--ranks=4", ONE_ROW_AT_A_TIME).stdout)

    scores = 4 * rows * rows
    assert scores <= int(checked["estimate"]["ranks"][0]["activations"]) <= 4 * scores
    assert int(checked["estimate"]["bytes_sent_per_step"]) >= 2 * rows * 2 * 4 * 3 / 4


def ragged(module):
    return Case(module, {"x": [torch.randn(length, 2) for length in LENGTHS]}, output="output")


def test_rows_that_run_by_length_meet_in_their_own_order(run, tmp_path):
    def compare(self, pooled, mean):
        return self.head(pooled - pooled.roll(1, 0) * mean).square().cumsum(0)[:, 0]

    def forward(self, x):
        y = self.layer(x)
        return compare(self, y.mean(1), y.mean())

    module = Call(forward, layer=nn.Linear(2, 3), head=nn.Linear(3, 1))
    case = ragged(module).export(tmp_path)

    def without_padding(module, rows):
        ys = [module.layer(x) for x in case.columns["x"][rows]]
        return compare(module, torch.stack([y.mean(0) for y in ys]), torch.cat(ys).mean()).mean()

    case.loss = without_padding

    result = run(case.job(3, learning_rate=RATE), "--ranks=3")

    assert "groups of equal length" in result.stderr
    assert_same_training(result, case.train_eagerly(3, learning_rate=RATE))


@pytest.mark.parametrize(
    "mix", [lambda y: y.softmax(0).mean(1), lambda y: y.mean(1) / y.numel()], ids=["rows", "count"]
)
def test_rows_that_run_by_length_cannot_meet_at_that_length(run, tmp_path, mix):
    parts = {"layer": nn.Linear(2, 1), "mix": Call(lambda _, y: mix(y))}
    case = ragged(Call(lambda self, x: self.mix(self.layer(x)), **parts)).export(tmp_path)

    message = run.refused(case.job(1, learning_rate=RATE))

    assert_mentions(message, "differ in length", '"mix"', "data.mask_padding")
