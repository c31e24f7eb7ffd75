"""The models of `workloads`. Each returns its own loss. Peers import this without gradmesh."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

type Loss = dict[str, Tensor]


def _normalised_convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        is_wider = outputs > inputs
        self.path = nn.Sequential(
            _normalised_convolution(inputs, outputs, 3, 2 if is_wider else 1),
            nn.ReLU(inplace=True),
            _normalised_convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = (
            _normalised_convolution(inputs, outputs, 1, 2) if is_wider else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.path(x) + self.shortcut(x), inplace=True)


class ResNet(nn.Module):
    """A ResNet with one block for each width, which halves the image where the width grows."""

    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _normalised_convolution(3, widths[0], 7, 2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, padding=1),
            *(_Residual(*pair) for pair in pairwise([widths[0], *widths])),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(widths[-1], classes),
        )

    def forward(self, images: Tensor, labels: Tensor) -> Loss:
        return {"loss": functional.cross_entropy(self.layers(images), labels)}


class Tabular(nn.Module):
    def __init__(self, columns: int, widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        blocks = [
            nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b), nn.GELU(), nn.Dropout(dropout))
            for a, b in pairwise([columns, *widths])
        ]
        self.layers = nn.Sequential(*blocks, nn.Linear(widths[-1], 1))

    def forward(self, numbers: Tensor, targets: Tensor) -> Loss:
        return {"loss": functional.mse_loss(self.layers(numbers), targets)}


class Tagger(nn.Module):
    def __init__(self, words: int, width: int, tags: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, tags)

    def forward(self, words: Tensor, labels: Tensor) -> Loss:
        logits = self.head(self.gru(self.embedding(words))[0])
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Clicks(nn.Module):
    """A DLRM. Each embedding table has its own input, the form that suits gradmesh best."""

    def __init__(self, columns: int, table_rows: Sequence[int], width: int) -> None:
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(columns, 128), nn.ReLU(), nn.Linear(128, width))
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for rows in table_rows)
        for weights in self.tables.parameters():
            nn.init.normal_(weights, std=0.05)
        count = len(table_rows) + 1
        left, right = torch.triu_indices(count, count, offset=1)
        self.pairs = nn.Buffer(left * count + right, persistent=False)
        self.top = nn.Sequential(nn.Linear(width + len(left), 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, numbers: Tensor, clicked: Tensor, **ids: Tensor) -> Loss:
        dense = self.bottom(numbers)
        rows = [table(ids[f"id_{i}"]) for i, table in enumerate(self.tables)]
        return self.loss_of(dense, torch.stack([dense, *rows], dim=1), clicked)

    def loss_of(self, dense: Tensor, vectors: Tensor, clicked: Tensor) -> Loss:
        dots = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logits = self.top(torch.cat([dense, dots], dim=1))
        return {"loss": functional.binary_cross_entropy_with_logits(logits, clicked)}


def build(kind: str, settings: dict[str, Any]) -> Any:
    """Builds a class of this module from its arguments, or one of Transformers from its config."""
    if kind in globals():
        return globals()[kind](**settings)
    import transformers

    model = getattr(transformers, kind)
    return model(model.config_class(**settings))
