"""Trains a sentence encoder on pairs of questions, with the global batch as the negatives."""

import torch
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoTokenizer, BertModel

from gradmesh import Job, Tokens, export_torch, run


class Pairs(BertModel):
    def forward(self, **x: torch.Tensor) -> torch.Tensor:
        encode = super().forward
        sides = [(x[f"{side}_input_ids"], x[f"{side}_attention_mask"]) for side in "ab"]
        a, b = (normalize((encode(ids, mask)[0] * mask[..., None]).sum(1)) for ids, mask in sides)
        return cross_entropy(20 * a @ b.T, torch.arange(len(a)))


tokenizer = AutoTokenizer.from_pretrained(name := "sentence-transformers/all-MiniLM-L6-v2")
tokens = tokenizer(["Where is my card?", "Help"], padding=True, return_tensors="pt")
example = {f"{side}_{key}": x for side in "ab" for key, x in tokens.items()}
model = export_torch(Pairs.from_pretrained(name), example)
texts = {side: Tokens(tokenizer, max_length=32, prefix=f"{side}_") for side in "ab"}
data = {"train": "examples/data/pairs.csv", "features": texts}
adamw = {"convention": "torch", "adamw": {"learning_rate": 1e-4}}
job = Job(model=model, data=data, losses={"output": "output"}, optimizer=adamw)
run(job, ranks=2, out="runs/pairs")
