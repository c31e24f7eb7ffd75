"""Exports a model once in each process, and trains it in PyTorch on the CPU for comparison."""

import torch
import transformers

from export_models import ROWS, SMALL, Case, randomised, sentences

STEPS = 6
SGD = {"learning_rate": 0.02, "momentum": 0.9}
_cases = {}

# The models are tiny, and other checks need the cores.
torch.set_num_threads(1)


def exported(make_case, folder):
    if make_case not in _cases:
        torch.manual_seed(0)
        _cases[make_case] = make_case().export(folder / "exported")
    return _cases[make_case]


def bert():
    """The heads have a width that the GPU's fused attention takes in every precision."""
    config = transformers.BertConfig(
        **SMALL | {"hidden_size": 32, "num_attention_heads": 2},
        num_labels=3,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    module = randomised(transformers.BertForSequenceClassification(config))
    return Case(module, sentences() | {"labels": torch.randint(3, [ROWS])})
