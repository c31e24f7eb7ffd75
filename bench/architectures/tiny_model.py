"""Builds the tiny model of a case, with random weights, and the rows that it trains on."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from bench.architectures.cases import TASKS, Case
from bench.architectures.extra_settings import extra_settings, with_extra_inputs
from bench.architectures.tiny_config import EOS, IMAGE_SIDE, VOCABULARY, tiny_config

CLASSES = 3
IGNORED = -100
MOST_WEIGHTS = 20_000_000
# Each list has the lengths of one batch's rows. Two ranks get rows with different longest lengths,
# one batch needs no padding, and most batches are longer than a sliding window.
EXAMPLE_LENGTHS = [5, 4]
STEP_LENGTHS = [[8, 2, 9, 5, 3, 6], [3, 6, 5, 10, 13, 8], [7, 7, 7, 7, 7, 7]]
EVALUATION_LENGTHS = [4, 11, 6, 3, 8, 2]

type Row = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    example: list[Row]
    steps: list[list[Row]]
    evaluation: list[Row]


def make_problem(case: Case, least_layers: int) -> Problem:
    torch.manual_seed(0)
    model = _build(case, least_layers)
    make_row = _row_maker(case, model)

    def rows(lengths: list[int], is_example: bool = False) -> list[Row]:
        made = [make_row(length, is_example) for length in lengths]
        return [with_extra_inputs(case, row) for row in made]

    example = rows(EXAMPLE_LENGTHS, is_example=True)
    return Problem(model, example, list(map(rows, STEP_LENGTHS)), rows(EVALUATION_LENGTHS))


def padded(rows: list[Row]) -> Row:
    """Makes a batch of rows, as a data loader's collator does."""

    def column(name: str) -> torch.Tensor:
        cells = [row[name] for row in rows]
        if cells[0].ndim == 0:
            return torch.stack(cells)
        return nn.utils.rnn.pad_sequence(cells, True, IGNORED if name == "labels" else 0)

    return {name: column(name) for name in rows[0]}


def _build(case: Case, least_layers: int) -> Any:
    config_class = transformers.CONFIG_MAPPING[case.model_type]
    # An auto class reads this list if it has several classes for a model type.
    settings: dict[str, Any] = {"architectures": []}
    if case.task in ("classification", "image"):
        settings["num_labels"] = CLASSES
    elif case.task == "causal" and hasattr(config_class, "is_decoder"):
        settings["is_decoder"] = True
    config = tiny_config(config_class, settings | extra_settings(case), least_layers)
    auto_class = getattr(transformers, TASKS[case.task][0])
    # A size that the rules have missed could ask for gigabytes.
    with torch.device("meta"):
        outline = auto_class.from_config(copy.deepcopy(config))
    sizes = {name: x.numel() for name, x in (*outline.named_parameters(), *outline.named_buffers())}
    if sum(sizes.values()) > MOST_WEIGHTS:
        largest = max(sizes, key=lambda name: sizes[name])
        raise MemoryError(
            f"it has {sum(sizes.values()):,} weights; {largest} has {sizes[largest]:,}"
        )
    model = auto_class.from_config(config, dtype=torch.float32)
    # Constant biases and scales, and the small initial weights, would hide mistakes.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model.train()


def _row_maker(case: Case, model: Any) -> Callable[[int, bool], Row]:
    """Returns a function from a length, and whether the row is for the example, to a random row."""
    config = model.config
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters

    def image(length: int, is_example: bool) -> Row:
        stated = getattr(getattr(config, "vision_config", config), "image_size", None)
        # A model that states no size trains on larger images than its example has.
        size = stated or (IMAGE_SIDE if is_example else IMAGE_SIDE * 3 // 2)
        sides = (size, size) if isinstance(size, int) else size
        return {"pixel_values": torch.randn(3, *sides), "labels": torch.randint(CLASSES, ())}

    def text(length: int, is_example: bool) -> Row:
        ids = _words(length)
        if case.task in ("classification", "image"):
            labels = torch.randint(CLASSES, ())
            # An encoder-decoder classifies a text by the state at its end token.
            if config.is_encoder_decoder:
                ids[-1] = EOS
        elif case.task == "seq2seq" and config.is_encoder_decoder:
            labels = _words(length // 2 + 1)
        else:
            # The first third is a prompt, which counts in no loss.
            labels = ids.clone()
            labels[: length // 3] = IGNORED
        mask = {"attention_mask": torch.ones_like(ids)} if takes_mask else {}
        return {"input_ids": ids, **mask, "labels": labels}

    return image if case.task == "image" and model.main_input_name != "input_ids" else text


def _words(length: int) -> torch.Tensor:
    """Returns ids that are no special token's."""
    return torch.randint(EOS + 1, VOCABULARY - 1, (length,))
