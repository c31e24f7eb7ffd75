"""A loss of `x[mask]` trains as in PyTorch, and no rank needs the rows of another."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparisons import assert_same_training
from export_models import LENGTHS, MESH, VOCABULARY, Case, random_ids, randomised

CLASSES = 5


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss
        self.words, self.head = nn.Embedding(VOCABULARY, 6), nn.Linear(6, CLASSES)
        self.shares = nn.Buffer(torch.rand(CLASSES) + 0.5)

    def forward(self, ids, labels):
        mask = labels >= 0
        # The positions that do not count have no valid label, and no valid logits either.
        poison = torch.where(mask, 0, torch.nan)[..., None]
        return {"loss": self.loss(self, self.head(self.words(ids)) + poison, labels, mask)}


def of_classes(_, logits, labels, mask):
    return F.cross_entropy(logits[mask].float().view(-1, CLASSES), labels[mask])


def of_numbers(_, logits, labels, mask):
    return F.mse_loss(logits[mask], logits.detach().cos()[mask])


def of_many(self, logits, labels, mask):
    keep, first = mask.view(-1), logits[..., 0]
    return (
        F.cross_entropy(
            logits.view(-1, CLASSES)[keep], labels.view(-1)[keep], self.shares, label_smoothing=0.1
        )
        + F.binary_cross_entropy_with_logits(first[mask], (labels > 1)[mask].float())
        + logits[mask].mean()
        + 0.1 * first.masked_select(mask).sum()
    )


@pytest.mark.parametrize("loss", [of_classes, of_numbers, of_many])
def test_a_loss_of_selected_positions_gathers_nothing(run, tmp_path, loss):
    torch.manual_seed(0)
    labels = [torch.randint(-1, CLASSES, [length + 1]) for length in LENGTHS]
    for row in labels:
        row[0] = 1
    ids = [random_ids(len(row)) for row in labels]
    case = Case(randomised(Tagger(loss)), {"ids": ids, "labels": labels}).export(tmp_path)
    job, want = case.job(3, learning_rate=0.1), case.train_eagerly(3, learning_rate=0.1)

    mixing = {node.op for node in case.exported.program.graph.nodes if node.mixes_rows}
    assert mixing == ({"aten.sum.default"} if loss is of_many else set())
    assert_same_training(run(job), want)
    assert_same_training(run(job, *MESH, "--set=train.micro_batch_size=1"), want)
