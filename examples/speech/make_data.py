"""Writes WAV files of a telephone's keypad tones, and a table of the keys that they stand for."""

from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

FOLDER = Path("examples/data/speech")
# Whisper takes 16 kHz, so these files are resampled.
RATE = 8000
# A key sounds the frequency of its row together with that of its column.
ROWS, COLUMNS = (697, 770, 852), (1209, 1336, 1477)
KEYS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def tone(key: int) -> np.ndarray:
    times = np.arange(RATE // 3) / RATE
    waves = [np.sin(2 * np.pi * hertz * times) for hertz in (ROWS[key // 3], COLUMNS[key % 3])]
    return np.concatenate([np.sum(waves, axis=0) / 4, np.zeros(RATE // 6)])


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    rows = []
    for number in range(48):
        keys = random.integers(len(KEYS), size=random.integers(2, 5))
        path = FOLDER / f"{number}.wav"
        soundfile.write(path, np.concatenate([tone(key) for key in keys]), RATE)
        rows.append({"audio": str(path), "text": " ".join(KEYS[key] for key in keys)})
    pd.DataFrame(rows).to_csv(FOLDER / "transcripts.csv", index=False)
    print(f"Wrote {len(rows)} sounds to {FOLDER}")


if __name__ == "__main__":
    main()
