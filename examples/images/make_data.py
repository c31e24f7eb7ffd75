"""Saves the digits that come with scikit-learn as PNG files, in a folder for each class."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

FOLDER = Path("examples/data/images")
DARKEST = 16


def main() -> None:
    digits = load_digits()
    numbers = np.arange(len(digits.target))
    splits = train_test_split(numbers, test_size=0.2, stratify=digits.target, random_state=0)
    for split, chosen in zip(("train", "test"), splits, strict=True):
        for number in chosen:
            folder = FOLDER / split / str(digits.target[number])
            folder.mkdir(parents=True, exist_ok=True)
            pixels = 255 - digits.images[number] * 255 / DARKEST
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        print(f"Wrote {len(chosen)} images to {FOLDER / split}")


if __name__ == "__main__":
    main()
