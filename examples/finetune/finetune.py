"""Fine-tunes a pretrained encoder to classify the intent of banking questions (Banking77)."""

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gradmesh
from examples.finetune.recipe import Recipe


def main() -> None:
    recipe = Recipe.from_command_line(__doc__)
    tokenizer = AutoTokenizer.from_pretrained(recipe.model)
    model = AutoModelForSequenceClassification.from_pretrained(recipe.model, **recipe.head)
    example = tokenizer(["Where is my card?", "Help"], padding=True, return_tensors="pt")
    text = gradmesh.Tokens(tokenizer, max_length=recipe.max_length)
    job = gradmesh.Job(
        name="finetune",
        model=gradmesh.export_torch(model, example),
        data={
            "train": recipe.train,
            "eval": recipe.test,
            "features": {"text": text, "category": "label"},
        },
        losses={
            "output": "logits",
            "label": "category",
            "loss": "sparse_categorical_crossentropy",
            "from_logits": True,
            "metrics": "accuracy",
        },
        optimizer={
            "convention": "torch",
            "adamw": {"learning_rate": recipe.learning_rate},
            "groups": {"match": r"classifier\..*", "adamw": {"learning_rate": recipe.head_rate}},
            "global_clipnorm": 1,
            "schedule": {
                "cosine_decay": {
                    "warmup_steps": recipe.warmup_steps,
                    "decay_steps": recipe.steps - recipe.warmup_steps,
                }
            },
        },
        train={
            "batch_size": recipe.batch_size,
            "steps": recipe.steps,
            "precision": recipe.precision,
        },
        eval={"every_steps": recipe.steps},
    )
    del model
    result = gradmesh.run(job, ranks=recipe.ranks, out=recipe.out)

    recipe.report([step["loss"] for step in result.metrics if "loss" in step], result.evaluation)
    print(f"from_pretrained loads the model and its tokenizer from {result.directory}")


if __name__ == "__main__":
    main()
