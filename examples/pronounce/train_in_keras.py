"""Trains the recipe of job.yaml in Keras, and prints its token accuracy on the held-out words."""

import argparse
import csv
import os
import random
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

os.environ.setdefault("KERAS_BACKEND", "torch")
import keras

FOLDER = Path(__file__).resolve().parent
JOB = yaml.safe_load((FOLDER / "job.yaml").read_text())
BATCH_SIZE = JOB["train"]["batch_size"]
START, END = 2, 3
SYMBOLS: dict[str, int] = {}

type Row = dict[str, list[int]]
type Ids = NDArray[np.int32]
type Batch = tuple[tuple[Ids, Ids], Ids]


def build_model() -> Any:
    layers = {layer["name"]: layer for layer in JOB["model"]["layers"]}

    def lstm(name: str) -> Any:
        return keras.layers.LSTM(**layers[name]["lstm"])

    letters, previous_phones = (keras.Input([None], dtype="int32") for _ in range(2))
    symbols = keras.layers.Embedding(**layers["symbols"]["embedding"])
    encoded, *state_1 = lstm("encoder_1")(symbols(letters))
    _, *state_2 = lstm("encoder_2")(encoded)
    decoded = lstm("decoder_1")(symbols(previous_phones), initial_state=state_1)
    decoded = lstm("decoder_2")(decoded, initial_state=state_2)
    phone = keras.layers.Dense(**layers["sound"]["dense"])(decoded)
    return keras.Model((letters, previous_phones), phone)


def build_optimizer() -> Any:
    options = JOB["optimizer"]
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, warmup_target=options["adam"]["learning_rate"], **options["schedule"]["cosine_decay"]
    )
    return keras.optimizers.Adam(schedule, global_clipnorm=options["global_clipnorm"])


def ids_of(symbols: Sequence[str]) -> list[int]:
    return [SYMBOLS.setdefault(symbol, END + 1 + len(SYMBOLS)) for symbol in symbols]


def read_rows(part: str) -> list[Row]:
    _, *entries = csv.reader((FOLDER / JOB["data"][part]).read_text().splitlines())
    return [
        {
            "letters": ids_of(word[::-1]),
            "previous_phones": [START, *ids_of(phones.split())],
            "phones": [*ids_of(phones.split()), END],
        }
        for word, phones in entries
    ]


def padded(rows: Sequence[Row]) -> Batch:
    letters, previous_phones, phones = (
        keras.utils.pad_sequences([row[name] for row in rows], padding="post")
        for name in ("letters", "previous_phones", "phones")
    )
    return (letters, previous_phones), phones


def shuffled_batches(rows: list[Row]) -> Iterator[Batch]:
    while True:
        random.shuffle(rows)
        yield from map(padded, batched(rows, BATCH_SIZE))


def token_accuracy(model: Any, rows: list[Row]) -> float:
    right = [
        (model.predict_on_batch(inputs).argmax(-1) == phones)[phones != 0]
        for inputs, phones in map(padded, batched(rows, BATCH_SIZE))
    ]
    return float(np.concatenate(right).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=JOB["train"]["steps"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    keras.utils.set_random_seed(options.seed)
    model = build_model()
    model.compile(build_optimizer(), JOB["losses"][0]["loss"])
    batches = shuffled_batches(read_rows("train"))
    model.fit(batches, steps_per_epoch=options.steps, shuffle=False, verbose=2)
    print(f"accuracy {token_accuracy(model, read_rows('eval')):.4f}")


if __name__ == "__main__":
    main()
