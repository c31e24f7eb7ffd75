"""Packed sequences, plain RNNs, CTC, bags with offsets and the forms of normalization."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from comparisons import assert_same_training
from export_models import (
    IGNORED,
    LENGTHS,
    MESH,
    OVER_ALL,
    PAD,
    ROWS,
    VOCABULARY,
    Call,
    Case,
    randomised,
    sentences,
)
from harness import assert_mentions
from inputs import write_jsonl

EVERYWHERE = pytest.mark.parametrize("mesh", [(), MESH], ids=["one_rank", "mesh"])
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def assert_trains(run, case, mesh):
    result = run(case.job(3, is_split=bool(mesh), learning_rate=0.1), *mesh)
    assert_same_training(result, case.train_eagerly(3, learning_rate=0.1))


def needs_other_rows(case, output="loss"):
    graph = case.exported.program.graph
    needed = {graph.outputs[output]}
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results):
            if node.mixes_rows:
                return True
            items = [item for each in node.arguments for item in each.list.items or [each]]
            needed.update(item.value for item in items if item.HasField("value"))
    return False


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 4)
        self.bag = nn.EmbeddingBag(VOCABULARY, 3, padding_idx=PAD)
        self.lstm = nn.LSTM(4, 5, bidirectional=True, proj_size=3)
        self.gru = nn.GRU(6, 4, num_layers=2, bidirectional=True)
        self.rnn = nn.RNN(8, 4, nonlinearity="relu")
        self.plain = nn.RNN(4, 3, bias=False, batch_first=True)
        self.classes = nn.Linear(3, 6)
        self.last = nn.Linear(8, 1)

    def forward(self, input_ids, attention_mask, labels):
        rows, length = input_ids.shape
        lengths = attention_mask.sum(1)
        bags = self.bag(input_ids.flatten(), torch.arange(0, rows * length, length))
        ids = pack_padded_sequence(input_ids, lengths.cpu().tolist(), True, enforce_sorted=False)
        x = PackedSequence(self.embedding(ids.data), *ids[1:])
        x, (_, memory) = self.lstm(x, (torch.stack([bags, -bags]), torch.ones(2, rows, 5)))
        x, hidden = self.gru(x)
        x, lengths = pad_packed_sequence(self.rnn(x)[0], True, total_length=length)
        scores = self.classes(self.plain(x)[0]).log_softmax(2).transpose(0, 1)
        is_label = labels != IGNORED
        loss = F.ctc_loss(scores, labels.masked_select(is_label), lengths, is_label.sum(1))
        state = torch.cat([hidden[-2], hidden[-1]], 1)
        return {"loss": loss + self.last(state).square().mean() + memory.sum(0).sin().mean()}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    torch.manual_seed(0)
    labels = [torch.randint(1, 6, [(length + 1) // 2]) for length in LENGTHS]
    splits = {"ROUTE": {r"(embedding|bag)\.weight": OVER_ALL}}
    case = Case(randomised(Reader()), sentences() | {"labels": labels}, splits, sees_padding=True)
    return case.export(tmp_path_factory.mktemp("model"))


@EVERYWHERE
def test_sequences_keep_their_rows_apart(run, reader, mesh):
    assert not needs_other_rows(reader)
    assert_trains(run, reader, mesh)


def test_a_ctc_target_that_is_no_class_is_bad_input(run, reader, tmp_path):
    labels = [each + 5 for each in reader.columns["labels"]]
    job = reader.job(1)
    job["data"]["train"] = write_jsonl(tmp_path / "bad.jsonl", reader.columns | {"labels": labels})
    assert_mentions(run(job, expect=2).stderr, "each target of ctc_loss")


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 3)
        self.gru = nn.GRU(3, VOCABULARY)

    def forward(self, input_ids, attention_mask):
        x, labels = (
            pack_padded_sequence(each, attention_mask.sum(1), True, enforce_sorted=False)
            for each in (self.embedding(input_ids), input_ids)
        )
        scores, _ = self.gru(x._replace(data=x.data * 2))
        return {"loss": F.cross_entropy(scores.data, labels.data)}


def test_the_packed_elements_themselves_can_be_used(run, tmp_path):
    torch.manual_seed(0)
    case = Case(Captioner(), sentences(), sees_padding=True).export(tmp_path)
    assert_trains(run, case, ("--ranks", 2))


class Pooled(nn.Module):
    """The mean depends on how many steps are unpacked, and the sum does not."""

    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.gru = nn.GRU(2, 3)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.pool(pad_packed_sequence(self.gru(packed)[0])[0], 0).square().mean()


@pytest.mark.parametrize("pool", [torch.sum, torch.mean])
def test_more_steps_than_the_longest_row_has_are_harmless_or_refused(run, tmp_path, pool):
    torch.manual_seed(0)
    columns = {"x": torch.randn(ROWS, 9, 2), "lengths": torch.tensor(LENGTHS)}
    case = Case(Pooled(pool), columns, output="output").export(tmp_path)

    if pool is torch.sum:
        assert not needs_other_rows(case, "output")
        assert_trains(run, case, ("--ranks", 2))
    else:
        assert_mentions(run(case.job(3), expect=2).stderr, "pad_packed_sequence", "total_length")


def chain(**layers):
    def forward(self, x):
        for name in layers:
            x = self.get_submodule(name)(x).sin()
        return x.square().mean()

    torch.manual_seed(0)
    return Case(Call(forward, **layers), {"x": torch.randn(ROWS, 3, 4)}, output="output")


@pytest.fixture(scope="module")
def parametrized(tmp_path_factory):
    with pytest.warns(FutureWarning), torch.no_grad():
        hooked = nn.utils.weight_norm(nn.Linear(4, 4))
    case = chain(
        spectral=parametrizations.spectral_norm(nn.Conv1d(3, 3, 1), n_power_iterations=2),
        hooked_spectral=nn.utils.spectral_norm(nn.Linear(4, 4)),
        weight=parametrizations.weight_norm(nn.Conv1d(3, 3, 1), dim=None),
        hooked_weight=hooked,
    )
    return case.export(tmp_path_factory.mktemp("model"))


@EVERYWHERE
def test_a_power_iteration_runs_once_a_step(run, parametrized, mesh):
    job = parametrized.job(3, learning_rate=0.1)
    job["train"]["micro_batch_size"] = 1
    assert_same_training(run(job, *mesh), parametrized.train_eagerly(3, learning_rate=0.1))


def test_a_frozen_teacher_follows_its_student_by_assignments_to_data(run, tmp_path):
    def forward(self, x):
        if self.training:
            for new, old in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
                old.data = 0.9 * old.data + 0.1 * new.data
        return (self.student(x) - self.teacher(x)).square().mean()

    torch.manual_seed(0)
    module = Call(forward, student=nn.Linear(3, 2), teacher=nn.Linear(3, 2).requires_grad_(False))
    case = Case(module, {"x": torch.randn(ROWS, 3)}, output="output").export(tmp_path)
    assert_trains(run, case, MESH)


@pytest.fixture(scope="module")
def normalized(tmp_path_factory):
    case = chain(
        untracked=nn.BatchNorm1d(3, track_running_stats=False),
        cumulative=nn.BatchNorm1d(3, momentum=None),
        instance=nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    )
    return case.export(tmp_path_factory.mktemp("model"))


@EVERYWHERE
def test_other_statistics_cover_the_global_batch(run, normalized, mesh):
    assert_trains(run, normalized, mesh)
