"""Writes a synthetic click log as JSON Lines. A few features are common, and most are very rare."""

import argparse
import json
from pathlib import Path

import numpy as np

DRAWS_PER_ROW = 30
# Only this many of the most common features affect the label.
INFORMATIVE_FEATURES = 300
HELD_OUT_SHARE = 0.2
# Multiplying by this prime scatters the common features over the whole input.
SCATTER = 2_654_435_761


def make_lines(rows: int, size: int) -> list[str]:
    """Returns the rows as JSON. The half with the highest noisy sum of effects are clicks."""
    random = np.random.default_rng(0)
    effects = np.zeros(size)
    effects[:INFORMATIVE_FEATURES] = random.normal(size=INFORMATIVE_FEATURES)
    features = [np.unique(row) for row in random.zipf(1.1, (rows, DRAWS_PER_ROW)) % size]
    scores = np.array([effects[row].sum() for row in features]) + random.normal(size=rows)
    clicks, weights = scores > np.median(scores), random.integers(1, 4, size=rows)
    records = (
        {
            "features": {"indices": (row * SCATTER % size).tolist(), "values": [1] * len(row)},
            "click": int(click),
            "weight": int(weight),
        }
        for row, click, weight in zip(features, clicks, weights, strict=True)
    )
    return [json.dumps(record) + "\n" for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[1] / "data/wide"
    parser.add_argument("folder", nargs="?", type=Path, default=default)
    parser.add_argument(
        "--rows",
        type=int,
        default=51_200,
        help="the number of rows, held-out ones included (default: %(default)s)",
    )
    parser.add_argument(
        "--size",
        type=int,
        default=5_138_741,
        help="the number of sparse features (default: %(default)s)",
    )
    options = parser.parse_args()
    if options.size < INFORMATIVE_FEATURES:
        parser.error(f"--size must be at least {INFORMATIVE_FEATURES}")

    lines, folder = make_lines(options.rows, options.size), options.folder
    held_out = int(HELD_OUT_SHARE * len(lines))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(lines[held_out:]))
    (folder / "held_out.jsonl").write_text("".join(lines[:held_out]))
    print(f"Wrote {len(lines) - held_out} rows to train on and {held_out} held out to {folder}")


if __name__ == "__main__":
    main()
