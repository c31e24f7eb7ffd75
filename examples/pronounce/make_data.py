"""Turns CMUdict into lists of ids, as JSON Lines. Stress marks are dropped."""

import argparse
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

DATA = Path(__file__).resolve().parents[1] / "data"
# Starts the decoder's input and ends its output. Id 0 pads.
BOUNDARY = 1
HOLD_OUT_ONE_IN = 20


def read_entries(dictionary: Path) -> Iterator[tuple[str, list[str]]]:
    """A line is like `read(2) R IY1 D # comment`."""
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

    entries = list(read_entries(options.dictionary))
    # Letters are lower case and phones upper case, so the two never share an id.
    symbols = sorted({symbol for word, phones in entries for symbol in (*word, *phones)})
    ids = {symbol: number for number, symbol in enumerate(symbols, BOUNDARY + 1)}
    train: list[str] = []
    held_out: list[str] = []
    for word, phones in entries:
        spoken = [ids[phone] for phone in phones]
        row = {
            "word": word,
            # Backwards, so that the encoder reads last what the decoder needs first.
            "letters": [ids[letter] for letter in reversed(word)],
            "previous_phones": [BOUNDARY, *spoken],
            "phones": [*spoken, BOUNDARY],
        }
        # By word, so that all the pronunciations of one fall on the same side.
        lines = train if zlib.crc32(word.encode()) % HOLD_OUT_ONE_IN else held_out
        lines.append(json.dumps(row) + "\n")

    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(train))
    (folder / "held_out.jsonl").write_text("".join(held_out))
    print(f"Wrote {len(train)} entries to train on and {len(held_out)} held out to {folder}")


if __name__ == "__main__":
    main()
