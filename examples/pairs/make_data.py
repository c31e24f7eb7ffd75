"""Writes pairs of Banking77's training questions that have the same intent."""

from pathlib import Path

import pandas as pd

from examples.finetune.recipe import DATA

PAIRS = Path("examples/data/pairs.csv")


def main() -> None:
    rows = pd.read_csv(DATA / "banking77/train.csv").sample(frac=1, random_state=0)
    intents = rows.groupby("category")
    pairs = pd.DataFrame({"a": rows.text, "b": intents.text.shift(-1)})
    pairs = pairs[intents.cumcount() % 2 == 0].dropna()
    PAIRS.parent.mkdir(exist_ok=True)
    pairs.to_csv(PAIRS, index=False)
    print(f"Wrote {len(pairs)} pairs to {PAIRS}")


if __name__ == "__main__":
    main()
