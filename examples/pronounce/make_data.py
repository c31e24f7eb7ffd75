"""Turns CMUdict into two tables of words and their phones. Stress marks are dropped."""

import argparse
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

DATA = Path(__file__).resolve().parents[1] / "data"
HOLD_OUT_ONE_IN = 20


def read_entries(dictionary: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields each word with its phones, from lines such as `read(2) R IY1 D # comment`."""
    for line in dictionary.read_text().splitlines():
        word, *phones = re.sub(r"#.*|\(\d+\)", "", line).split()
        yield word, [phone.rstrip("012") for phone in phones]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    downloaded = Path(os.environ.get("GRADMESH_DATA") or DATA, "cmudict/cmudict.dict")
    parser.add_argument("folder", nargs="?", type=Path, default=DATA / "pronounce")
    parser.add_argument("--dictionary", type=Path, default=downloaded)
    options = parser.parse_args()
    if not options.dictionary.exists():
        parser.error(f"there is no {options.dictionary}; run `get_data.py cmudict` first")

    train: list[str] = []
    held_out: list[str] = []
    for word, phones in read_entries(options.dictionary):
        # The split is by word, so that all pronunciations of a word fall on the same side.
        lines = train if zlib.crc32(word.encode()) % HOLD_OUT_ONE_IN else held_out
        lines.append(f"{word},{' '.join(phones)}\n")

    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in (("train.csv", train), ("held_out.csv", held_out)):
        (folder / name).write_text("".join(["word,phones\n", *lines]))
    print(f"Wrote {len(train)} entries to train on and {len(held_out)} held out to {folder}")


if __name__ == "__main__":
    main()
