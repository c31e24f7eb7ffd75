"""A module whose own loss or whose library counts on padded batches is trained on them."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gradmesh
from comparisons import assert_close, assert_same_training
from export_models import LENGTHS, MESH, ROWS, SMALL, VOCABULARY, Case, randomised, sentences

SLOWER = "groups of equal length"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def positions():
    return torch.stack([torch.randint(length, ()) for length in LENGTHS])


def test_question_answering_trains_on_padded_batches_unless_the_job_objects(run, tmp_path):
    settings = {"num_hidden_layers": 1, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    module = transformers.BertForQuestionAnswering(transformers.BertConfig(**SMALL | settings))
    answers = {"start_positions": positions(), "end_positions": positions()}
    case = Case(randomised(module), sentences() | answers)
    with pytest.warns(UserWarning, match="padding changes the module's loss"):
        case.export(tmp_path)
    job = case.job(3, learning_rate=0.1)

    padded = run(job, *MESH)
    unpadded = run(job, "--set=data.mask_padding=true", "--ranks=2")

    assert_same_training(padded, case.train_eagerly(3, learning_rate=0.1))
    alone = [case.loss(module, slice(row, row + 1)).item() for row in range(6)]
    assert_close(unpadded.losses[0], sum(alone) / 6)
    assert SLOWER in unpadded.stderr
    assert SLOWER not in padded.stderr
    trained = copy.deepcopy(module).eval()
    trained.load_state_dict({name: torch.tensor(x) for name, x in padded.weights.items()})
    for row, got in enumerate(run.predict(padded, "--data", case.data)):
        want = trained(**case.batch(slice(row, row + 1))).start_logits[0]
        assert_close(got["start_logits"], want.tolist())
    assert row == ROWS - 1


class Pointer(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.words = loss, nn.Embedding(VOCABULARY, 4)

    def forward(self, input_ids, attention_mask, labels):
        return self.loss(self.words(input_ids), attention_mask.unsqueeze(2), labels)


def hinge(pooled):
    """The margin is so low that the loss is zero whatever the padding does."""
    return F.relu((pooled @ pooled.T).max() - 1e6)


@pytest.mark.parametrize(
    ("loss", "is_ignored", "trains_on_padding"),
    [
        (lambda x, mask, y: F.cross_entropy(x[:, :, 0], y), False, True),
        (lambda x, mask, y: F.cross_entropy(x.mean(1), y), False, False),
        (lambda x, mask, y: (x * mask).square().sum() / mask.sum(), True, False),
        (lambda x, mask, y: hinge((x * mask).sum(1)), True, False),
        (lambda x, mask, y: hinge(x.sum(1)), False, False),
    ],
)
def test_a_custom_module_trains_on_padding_only_if_nothing_but_its_loss_sees_it(
    loss, is_ignored, trains_on_padding
):
    example = Case(None, sentences() | {"labels": positions() * 0}).batch(slice(1, 3))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph = gradmesh.export_torch(Pointer(loss), example).program.graph

    assert (graph.ignores_padding, graph.trains_on_padding) == (is_ignored, trains_on_padding)
    assert any("padding changes" in str(each.message) for each in caught) == trains_on_padding
