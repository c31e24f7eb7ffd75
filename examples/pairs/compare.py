"""Follows the recipe of train.py in plain PyTorch, and scores both encoders on Banking77."""

from typing import Any

import pandas as pd
import torch
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoTokenizer, BertModel

from examples.finetune.recipe import DATA
from examples.pairs.make_data import PAIRS

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32


def embed(model: BertModel, tokenizer: Any, texts: pd.Series) -> torch.Tensor:
    x = tokenizer(list(texts), truncation=True, max_length=32, padding=True, return_tensors="pt")
    return normalize((model(**x)[0] * x["attention_mask"][..., None]).sum(1))


def batches(rows: pd.DataFrame) -> list[pd.DataFrame]:
    return [rows.iloc[first : first + BATCH_SIZE] for first in range(0, len(rows), BATCH_SIZE)]


@torch.no_grad()
def score(model: BertModel, tokenizer: Any) -> float:
    """Returns the share of test questions whose nearest other one has the same intent."""
    rows = pd.read_csv(DATA / "banking77/test.csv")
    vectors = torch.cat([embed(model.eval(), tokenizer, part.text) for part in batches(rows)])
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).argmax(1).numpy()
    return float((rows.category.to_numpy()[nearest] == rows.category).mean())


def main() -> None:
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), BertModel.from_pretrained(NAME)
    print(f"before training: {score(model, tokenizer):.1%}")
    print(f"gradmesh: {score(BertModel.from_pretrained('runs/pairs'), tokenizer):.1%}")
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)
    for pairs in batches(pd.read_csv(PAIRS).sample(frac=1, random_state=0)):
        a, b = (embed(model, tokenizer, pairs[side]) for side in "ab")
        torch.autograd.backward(cross_entropy(20 * a @ b.T, torch.arange(len(a))))
        optimizer.step()
        optimizer.zero_grad()
    print(f"PyTorch: {score(model, tokenizer):.1%}")


if __name__ == "__main__":
    main()
