"""Trains a sentence encoder on pairs of questions, with the global batch as the negatives."""

import torch
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoTokenizer, BertModel

import gradmesh

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Pairs(BertModel):
    def forward(self, **x: torch.Tensor) -> torch.Tensor:
        sides = [(x[f"{side}_input_ids"], x[f"{side}_attention_mask"]) for side in "ab"]
        a, b = (
            normalize((BertModel.forward(self, i, m)[0] * m[..., None]).sum(1)) for i, m in sides
        )
        return cross_entropy(20 * a @ b.T, torch.arange(len(a)))


tokenizer = AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer(["Where is my card?", "Help"], padding=True, return_tensors="pt")
example = {f"{side}_{name}": x for side in "ab" for name, x in tokens.items()}
texts = {side: gradmesh.Tokens(tokenizer, max_length=32, prefix=f"{side}_") for side in "ab"}
data = {"train": "examples/data/pairs/train.csv", "eval": "examples/data/pairs/test.csv"}
job = gradmesh.Job(
    model=gradmesh.export_torch(Pairs.from_pretrained(NAME), example),
    data=data | {"features": texts},
)
job = job.replace(
    losses={"output": "output"}, optimizer={"convention": "torch", "adamw": {"learning_rate": 5e-5}}
)
print(gradmesh.run(job, ranks=2, out="runs/pairs").evaluation)
