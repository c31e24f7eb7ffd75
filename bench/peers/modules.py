"""The workloads as PyTorch modules that take a batch and return its loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.peers.case import Case

type Weights = dict[str, Tensor]


def weights_of(case: Case) -> Weights:
    """Returns copies of the weights, so that PyTorch allocates them aligned and on huge pages."""
    arrays = case.weights()
    return {name: torch.from_numpy(arrays.pop(name)).clone() for name in list(arrays)}


def linear(weights: Weights, name: str) -> nn.Linear:
    inputs, outputs = weights[f"{name}/kernel"].shape
    layer = nn.Linear(inputs, outputs)
    layer.load_state_dict({"weight": weights[f"{name}/kernel"].T, "bias": weights[f"{name}/bias"]})
    return layer


def table(weights: Weights, name: str, sparse: bool = False) -> nn.Embedding:
    rows = weights[f"{name}/embeddings"]
    return nn.Embedding(len(rows), rows.shape[1], sparse=sparse, _weight=rows)


def lstm(weights: Weights, parts: dict[str, str], **options: Any) -> nn.LSTM:
    """Builds an LSTM. `parts` maps PyTorch's suffixes, such as "l0", to gradmesh's layer names."""
    width, gates = weights[f"{parts['l0']}/kernel"].shape
    layer = nn.LSTM(width, gates // 4, batch_first=True, **options)
    state = {}
    for suffix, name in parts.items():
        state[f"weight_ih_{suffix}"] = weights[f"{name}/kernel"].T
        state[f"weight_hh_{suffix}"] = weights[f"{name}/recurrent_kernel"].T
        state[f"bias_ih_{suffix}"] = weights[f"{name}/bias"]
        state[f"bias_hh_{suffix}"] = torch.zeros(gates)
        getattr(layer, f"bias_hh_{suffix}").requires_grad_(False)  # Keras has one bias.
    layer.load_state_dict(state)
    return layer


class WideHead(nn.Module):
    """The layers of the wide model that follow its sparse matrix product."""

    def __init__(self, case: Case, weights: Weights) -> None:
        super().__init__()
        self.bias = nn.Parameter(weights["hidden/bias"])
        self.dropout = nn.Dropout(case.option("dropout", "rate"))
        self.score = linear(weights, "score")

    def forward(self, sums: Tensor, click: Tensor) -> Tensor:
        logits = self.score(self.dropout((sums + self.bias).relu()))
        return functional.binary_cross_entropy_with_logits(logits[:, 0], click)


class Wide(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        weights, self.l1 = weights_of(case), case.l1
        kernel = weights["hidden/kernel"]
        self.bags = nn.EmbeddingBag(
            len(kernel), kernel.shape[1], mode="sum", sparse=self.l1 == 0, _weight=kernel
        )
        self.head = WideHead(case, weights)

    def forward(self, ids: Tensor, click: Tensor) -> Any:
        loss = self.head(self.bags(ids), click)
        return loss + self.l1 * self.bags.weight.abs().sum() if self.l1 else loss


def rating_loss(user: Tensor, item: Tensor, rating: Tensor) -> Tensor:
    return functional.mse_loss((user * item).sum(dim=1), rating)


class Recommender(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        weights = weights_of(case)
        self.users, self.items = (table(weights, name, sparse=True) for name in ("users", "items"))

    def forward(self, user: Tensor, item: Tensor, rating: Tensor) -> Tensor:
        return rating_loss(self.users(user), self.items(item), rating)


class Bilstm(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        weights = weights_of(case)
        self.words = table(weights, "words")
        directions = {"l0": "reader/forward", "l0_reverse": "reader/backward"}
        self.reader = lstm(weights, directions, bidirectional=True)
        first, second, score = (linear(weights, name) for name in ("first", "second", "score"))
        self.head = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), score)

    def forward(self, text: Tensor, label: Tensor) -> Tensor:
        _, (last, _) = self.reader(self.words(text))
        return functional.cross_entropy(self.head(torch.cat([last[0], last[1]], 1)), label)


class Seq2seq(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        weights = weights_of(case)
        self.symbols = table(weights, "symbols")
        self.encoder, self.decoder = (
            lstm(weights, {"l0": f"{name}_1", "l1": f"{name}_2"}, num_layers=2)
            for name in ("encoder", "decoder")
        )
        self.score = linear(weights, "score")

    def forward(self, source: Tensor, previous: Tensor, target: Tensor) -> Tensor:
        _, state = self.encoder(self.symbols(source))
        outputs, _ = self.decoder(self.symbols(previous), state)
        return functional.cross_entropy(self.score(outputs).flatten(0, 1), target.flatten())


class Finetune(nn.Module):
    def __init__(self, case: Case) -> None:
        import transformers

        super().__init__()
        config = transformers.XLMRobertaConfig.from_json_file(case.directory / "config.json")
        kind: Any = transformers.XLMRobertaForSequenceClassification
        self.model = kind.from_pretrained(None, config=config, state_dict=weights_of(case)).train()

    def forward(self, input_ids: Tensor, labels: Tensor) -> Any:
        return self.model(input_ids=input_ids, labels=labels).loss


MODULES: dict[str, Callable[[Case], nn.Module]] = {
    "wide": Wide,
    "wide-lazy": Wide,
    "recommender": Recommender,
    "bilstm": Bilstm,
    "seq2seq": Seq2seq,
    "finetune": Finetune,
}
