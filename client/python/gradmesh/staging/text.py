"""Tokenizes the text columns of `Tokens` entries, for `StagedData`."""

import reprlib
from typing import Any

import numpy as np
import pyarrow as pa

from gradmesh.errors import BadInputError
from gradmesh.staging.cells import plain_column
from gradmesh.staging.source import Block
from gradmesh.tokens import Tokens
from gradmesh.v1.program_pb2 import Value

# A tokenizer with no length limit reports 1e30, so any limit from this size on counts as none.
_LONGEST_ROW = 1 << 24


class TextEncoder:
    """Turns the text of one `Tokens` entry into columns of token ids."""

    def __init__(self, name: str, tokens: Tokens, inputs: dict[str, Value]) -> None:
        """`inputs` are the exported model's inputs, whose shapes may limit a row's length."""
        self.tokenizer = tokens.tokenizer
        self.columns = [tokens.column or name, *([tokens.pair] if tokens.pair else [])]
        self._prefix = tokens.prefix
        self._field = f"data.features.{name}"
        ids = inputs.get(self._prefix + "input_ids")
        steps = ids.shape[1] if ids is not None and len(ids.shape) == 2 else None
        limit = steps.size if steps else 0
        if limit and (tokens.max_length or 0) > limit:
            raise BadInputError(
                f"{self._field}: max_length is {tokens.max_length}, but the exported model takes "
                f"at most {limit} tokens"
            )
        if limit == 1 and tokens.max_length is None:
            raise BadInputError(
                f"{self._field}: the model was exported with rows of one token, and takes no "
                "longer ones; export it with an example of at least two tokens"
            )
        longest = tokens.max_length or min(self.tokenizer.model_max_length, limit or _LONGEST_ROW)
        self._max_length = longest if longest < _LONGEST_ROW else None
        self._fixed_length = {"length": limit} if steps and not steps.symbol else {}

    def features(self) -> dict[str, Any]:
        """Returns the entries of `data.features` that read the tokenizer's outputs."""
        pad_values = {
            "input_ids": self.tokenizer.pad_token_id,
            "attention_mask": 0,
            "token_type_ids": self.tokenizer.pad_token_type_id,
        }
        features = {}
        for output in self._tokenize([["a"]] * len(self.columns)):
            if output not in pad_values:
                raise BadInputError(
                    f"{self._field}: the tokenizer gives {output!r}, whose padding is unknown"
                )
            options = {"pad_value": pad_values[output], **self._fixed_length}
            features[self._prefix + output] = {"id": options}
        return features

    def encode(self, block: Block) -> dict[str, pa.Array]:
        """Returns the tokenizer's outputs as columns, and marks rows without tokens as bad."""
        outputs = self._tokenize([_texts(block, column) for column in self.columns])
        for row, ids in enumerate(outputs["input_ids"]):
            # Attention over nothing but padding is not defined.
            if not ids:
                block.reject(row, self.columns[0], "this text gives no tokens")
        return {
            self._prefix + output: pa.array(rows, pa.list_(pa.int32()))
            for output, rows in outputs.items()
        }

    def _tokenize(self, texts: list[list[str]]) -> dict[str, list[Any]]:
        if not texts[0]:
            return {output: [] for output in self._tokenize([["a"]] * len(texts))}
        cuts = self._max_length is not None
        return dict(self.tokenizer(*texts, truncation=cuts, max_length=self._max_length))


def _texts(block: Block, column: str) -> list[str]:
    """Returns a column as strings, with numbers converted as in a `text` feature.

    Any other cell becomes "", and its row is marked as bad.
    """
    cells = plain_column(block, column, may_be_missing=True)
    texts = []
    for row, cell in enumerate(cells.tolist() if isinstance(cells, np.ndarray) else cells):
        is_text = isinstance(cell, str | int | float)
        if not is_text:
            found = "no value" if cell is None else reprlib.repr(cell)
            block.reject(row, column, f"found {found}, but expected text")
        texts.append(str(cell) if is_text else "")
    return texts
