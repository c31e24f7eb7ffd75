"""Writes the 8 x 8 digit images that come with scikit-learn as JSON Lines."""

import argparse
import json
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

DARKEST = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[1] / "data/digits"
    parser.add_argument("folder", nargs="?", type=Path, default=default)
    folder = parser.parse_args().folder

    images, digits = load_digits(return_X_y=True)
    lines = [
        json.dumps({"pixels": (image / DARKEST).tolist(), "digit": int(digit)}) + "\n"
        for image, digit in zip(images, digits, strict=True)
    ]
    train, held_out = train_test_split(lines, test_size=0.2, stratify=digits, random_state=0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(train))
    (folder / "held_out.jsonl").write_text("".join(held_out))
    print(f"Wrote {len(train)} images to train on and {len(held_out)} held out to {folder}")


if __name__ == "__main__":
    main()
