"""An export keeps the modes, the precision and the wide types that the module has."""

import json

import pytest
import torch
import transformers
from torch import nn

import gradmesh
from comparisons import assert_close, assert_same_training
from export_models import ROWS, SMALL, Call, Case, random_ids, randomised
from harness import GRADMESH

EPOCH = 1_700_000_001


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def partly_in_evaluation(tmp_path_factory):
    torch.manual_seed(0)

    def forward(self, x):
        return self.head(self.drop(self.recurrent(self.block(x)[:, None])[0])).square()

    module = Call(
        forward,
        block=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)).eval(),
        recurrent=nn.GRU(4, 4, num_layers=2, dropout=0.5, batch_first=True).eval(),
        drop=nn.Dropout(0.5).eval(),
        head=nn.Linear(4, 1),
    )
    case = Case(randomised(module), {"x": torch.randn(ROWS, 3)}, output="output")
    return case.export(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_parts_in_evaluation_mode_stay_so_and_their_weights_train(run, partly_in_evaluation, ranks):
    result = run(partly_in_evaluation.job(3, learning_rate=0.5), "--ranks", ranks)

    assert_same_training(result, partly_in_evaluation.train_eagerly(3, learning_rate=0.5))
    before = partly_in_evaluation.module.block[0].weight.detach().numpy()
    assert (result.weights["block.0.weight"] != before).all()


def test_pretrained_part_trains_as_it_was_loaded_but_not_if_its_own_model_trains(tmp_path):
    def dropping(module):
        nodes = gradmesh.export_torch(module, random_ids(2, 1)).program.graph.nodes
        return {node.scope for node in nodes if node.op == "gradmesh.dropout"}

    config = transformers.BertConfig(**SMALL | {"num_hidden_layers": 0})
    transformers.BertModel(config).save_pretrained(tmp_path)
    loaded = transformers.BertModel.from_pretrained(tmp_path)
    assert dropping(Call(lambda self, x: self.bert(x)[0], bert=loaded)) == {
        "bert.embeddings.dropout"
    }

    piece = transformers.BertModel.from_pretrained(tmp_path).embeddings
    assert dropping(Call(lambda self, x: self.piece(x), piece=piece)) == {"piece.dropout"}

    piece.train().dropout.eval()
    assert dropping(Call(lambda self, x: self.piece(x), piece=piece)) == set()

    built = transformers.BertModel(transformers.BertConfig(**SMALL | {"num_hidden_layers": 0}))
    assert dropping(Call(lambda self, x: self.bert(x)[0], bert=built.eval())) == set()

    classifier = transformers.BertForSequenceClassification(config)
    classifier.bert.eval()
    assert dropping(classifier) == {"dropout"}


@pytest.mark.parametrize("take", [lambda layers: layers, lambda layers: layers[:1]])
def test_loaded_layers_train_with_dropout_in_a_new_module(tmp_path, take):
    transformers.BertModel(transformers.BertConfig(**SMALL)).save_pretrained(tmp_path)
    layers = take(transformers.BertModel.from_pretrained(tmp_path).encoder.layer)
    module = Call(lambda self, x: self.layers[0](x), layers=layers)

    graph = gradmesh.export_torch(module, torch.ones(2, 1, SMALL["hidden_size"])).program.graph

    assert "layers.0.output.dropout" in {n.scope for n in graph.nodes if n.op == "gradmesh.dropout"}


@pytest.fixture(scope="module")
def without_autocast(tmp_path_factory):
    torch.manual_seed(0)

    def forward(self, x):
        rounded = self.outside(x)
        with torch.autocast("cpu", enabled=False):
            exact = self.norm(self.inside(x) + rounded.float() * 0)
        return exact[:, 0] * 1000 + rounded[:, 0]

    layers = {name: nn.Linear(3, 3, bias=False) for name in ("inside", "outside")}
    module = Call(forward, norm=nn.LayerNorm(3), **layers)
    for layer in layers.values():
        nn.init.eye_(layer.weight)
    x = torch.tensor([1001.0, 1000.0, 1003.0]).repeat(ROWS, 1)
    return Case(module, {"x": x}, output="output").export(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_region_with_autocast_off_stays_float32(run, without_autocast, ranks):
    module, x = without_autocast.module, without_autocast.columns["x"]

    result = run(without_autocast.job(1), "--set=train.precision=mixed_bfloat16", "--ranks", ranks)

    with torch.autocast("cpu", torch.bfloat16):
        assert_close(result.losses, [module(x).mean().item()])


class Gaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)
        self.register_buffer("origin", torch.tensor(EPOCH + 0.5, dtype=torch.float64))

    def forward(self, times, seconds):
        gaps = [times[:, 1] - times[:, 0], times[:, 0] - self.origin, seconds - EPOCH]
        y = self.layer(torch.stack([gap.float() for gap in gaps], 1))
        return {"loss": y.square().mean(), "next": seconds + 1, "later": times[:, 0] + 0.25}


@pytest.fixture(scope="module")
def timestamps(tmp_path_factory):
    torch.manual_seed(0)
    times = EPOCH + 3 * torch.rand(ROWS, 2, dtype=torch.float64)
    seconds = EPOCH + torch.randint(3, [ROWS])
    case = Case(Gaps(), {"times": times, "seconds": seconds})
    return case.export(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_timestamps_keep_their_differences_in_training_and_prediction(run, timestamps, ranks):
    times, seconds = timestamps.columns.values()
    job = timestamps.job(3, learning_rate=0.05)
    job["data"]["features"]["seconds"] = {"number": {}}

    result = run(job, "--ranks", ranks)

    assert_same_training(result, timestamps.train_eagerly(3, learning_rate=0.05))
    assert result.weights["origin"] == EPOCH + 0.5
    lines = run.cli("predict", result.directory, "--data", timestamps.data).stdout.splitlines()
    assert list(map(json.loads, lines)) == [
        {"later": time + 0.25, "next": second + 1}
        for time, second in zip(times[:, 0].tolist(), seconds.tolist(), strict=True)
    ]


def test_whole_number_that_cannot_be_read_exactly_is_refused(run, tmp_path):
    columns = {"times": torch.ones(ROWS, 2).double(), "seconds": torch.full([ROWS], 2**60 + 1)}
    job = Case(Gaps(), columns).export(tmp_path).job(1)
    job["data"]["features"]["seconds"] = {"number": {}}
    assert "exactly only below 2^53" in run.refused(job)


@pytest.fixture(scope="module")
def in_float64(tmp_path_factory):
    torch.manual_seed(0)

    def forward(self, x):
        gap = self.difference(x.type_as(self.head.weight))
        y = self.norm(gap + self.table(gap[:, 0].long().abs()))
        logits = self.head(self.lstm(y[:, None])[0][:, 0])
        return nn.functional.cross_entropy(logits, (gap[:, 0] > 0).long())

    module = Call(
        forward,
        difference=nn.Linear(2, 1, bias=False).requires_grad_(False),
        table=nn.Embedding(4, 3),
        norm=nn.BatchNorm1d(3),
        lstm=nn.LSTM(3, 3, batch_first=True),
        head=nn.Linear(3, 2),
    ).double()
    module.difference.weight.copy_(torch.tensor([1, -1]))
    x = EPOCH + 3 * torch.rand(ROWS, 2, dtype=torch.float64)
    return Case(module, {"x": x}, output="output").export(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_float64_module_computes_in_float64(run, in_float64, ranks):
    result = run(in_float64.job(3, learning_rate=0.1), "--ranks", ranks)

    assert_same_training(result, in_float64.train_eagerly(3, learning_rate=0.1))


@pytest.mark.parametrize("ranks", [1, 2])
def test_float64_batch_norm_tells_timestamps_apart(run, tmp_path, ranks):
    module = Call(
        lambda self, x: self.head(self.norm(x)).square().mean(),
        norm=nn.BatchNorm1d(2, momentum=1.0),
        head=nn.Linear(2, 1),
    ).double()
    x = EPOCH + 60 * torch.rand(ROWS, 2, dtype=torch.float64)
    case = Case(module, {"x": x}, output="output").export(tmp_path)

    result = run(case.job(3, learning_rate=0.1), "--ranks", ranks)

    want = case.train_eagerly(3, learning_rate=0.1)
    assert_same_training(result, want)
    mean = "norm.running_mean"
    assert_close(result.weights[mean] - EPOCH, want.weights[mean] - EPOCH)


def test_float64_table_in_memory_feeds_a_float32_module(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADMESH_CACHE", str(tmp_path / "cache"))
    module = Call(
        lambda self, x: self.gru(x.diff(dim=1))[0].square(), gru=nn.GRU(1, 2, 1, True, True)
    )
    x = EPOCH + 3 * torch.rand(4, 3, 1, dtype=torch.float64)
    job = gradmesh.Job(
        model=gradmesh.export_torch(module, x),
        data={"train": {"x": x.numpy()}},
        losses={"output": "output"},
        optimizer="sgd",
        train={"steps": 1},
    )

    result = gradmesh.run(job, out=tmp_path / "run", progress=False, program=GRADMESH)

    assert_close(result.metrics[0]["loss"], module((x - EPOCH).float()).mean().item())
