"""Writes pairs of Banking77's questions that have the same intent."""

import os
from pathlib import Path

import pandas as pd

EXAMPLES = Path(__file__).resolve().parents[1]
BANKING = Path(os.environ.get("GRADMESH_DATA") or EXAMPLES / "data") / "banking77"


def main() -> None:
    folder = EXAMPLES / "data/pairs"
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("train.csv", "test.csv"):
        rows = pd.read_csv(BANKING / name).sample(frac=1, random_state=0)
        intents = rows.groupby("category")
        pairs = pd.DataFrame({"a": rows.text, "b": intents.text.shift(-1)})
        pairs = pairs[intents.cumcount() % 2 == 0].dropna()
        pairs.to_csv(folder / name, index=False)
        print(f"Wrote {len(pairs)} pairs to {folder / name}")


if __name__ == "__main__":
    main()
