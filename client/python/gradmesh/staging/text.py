"""Applies the tokenizer of a `Tokens` entry."""

import reprlib
from typing import Any

from gradmesh.errors import BadInputError
from gradmesh.staging.cells import is_missing, plain_column
from gradmesh.staging.source import Block, Origin
from gradmesh.tokens import Tokens
from gradmesh.v1.program_pb2 import Value

# A tokenizer that has no limit reports one of 1e30.
_LONGEST_ROW = 1 << 24


class TextEncoder:
    def __init__(self, name: str, tokens: Tokens, inputs: dict[str, Value]) -> None:
        """`inputs` are those of the job's Program, if it is known."""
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
        longest = tokens.max_length or min(self.tokenizer.model_max_length, limit or _LONGEST_ROW)
        self._max_length = longest if longest < _LONGEST_ROW else None
        self._fixed_length = {"length": limit} if steps and not steps.symbol else {}

    def features(self) -> dict[str, Any]:
        """The entries of `data.features` that stand for the tokenizer's outputs."""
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

    def encode(self, block: Block, origin: Origin) -> dict[str, list[Any]]:
        outputs = self._tokenize([_texts(block, column, origin) for column in self.columns])
        for line, ids in zip(block.lines, outputs["input_ids"], strict=True):
            # Attention over nothing but padding is not defined.
            if not ids:
                raise origin.error(line, self.columns[0], "this text gives no tokens")
        return {self._prefix + output: rows for output, rows in outputs.items()}

    def _tokenize(self, texts: list[list[str]]) -> dict[str, list[Any]]:
        cuts = self._max_length is not None
        return dict(self.tokenizer(*texts, truncation=cuts, max_length=self._max_length))


def _texts(block: Block, column: str, origin: Origin) -> list[str]:
    for line, cell in zip(block.lines, block.columns[column], strict=True):
        if not isinstance(cell, str | bytes):
            found = "no value" if is_missing(cell) else reprlib.repr(cell)
            raise origin.error(line, column, f"found {found}, but expected text")
    return plain_column(block, column, origin, may_be_missing=False)
