"""Follows the recipe of finetune.py in plain PyTorch, in float32 and in one process."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import pandas as pd
import torch
import transformers

from examples.finetune.recipe import Recipe


def main() -> None:
    recipe = Recipe.from_command_line(__doc__)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(recipe.model)
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(recipe.model, **recipe.head)
    numbers = {intent: number for number, intent in enumerate(recipe.intents)}

    def batches(rows: pd.DataFrame) -> Iterator[Any]:
        for first in range(0, len(rows), recipe.batch_size):
            part = rows.iloc[first : first + recipe.batch_size]
            options = {"truncation": True, "max_length": recipe.max_length, "padding": True}
            batch = tokenizer(list(part.text), return_tensors="pt", **options)
            batch["labels"] = torch.tensor([numbers[intent] for intent in part.category])
            yield batch

    def epochs() -> Iterator[Any]:
        for epoch in range(recipe.steps):
            yield from batches(recipe.train.sample(frac=1, random_state=epoch))

    encoder = {"params": model.base_model.parameters(), "lr": recipe.learning_rate}
    head = {"params": model.classifier.parameters(), "lr": recipe.head_rate}
    optimizer = torch.optim.AdamW([encoder, head])
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, recipe.warmup_steps, recipe.steps
    )
    model.train()
    losses = []
    for batch in islice(epochs(), recipe.steps):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    model.eval()
    with torch.no_grad():
        right = [model(**each).logits.argmax(1) == each["labels"] for each in batches(recipe.test)]
    recipe.report(losses, {"accuracy": torch.cat(right).float().mean().item()})


if __name__ == "__main__":
    main()
