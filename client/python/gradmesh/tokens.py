"""`Tokens`, which feeds text through a Hugging Face tokenizer. `staging.text` applies it."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from gradmesh.errors import BadInputError


@dataclass(frozen=True)
class Tokens:
    """An entry of a job's `data.features` that tokenizes a text column.

        data={"train": frame, "features": {"text": gradmesh.Tokens(tokenizer, max_length=64)}}

    The text is tokenized on this host before training starts. Each output of the tokenizer, such as
    `input_ids` and `attention_mask`, becomes a feature that feeds the model's input of the same
    name. Each batch is padded to its longest row. The tokenizer is saved beside the trained model.

    Attributes:
        tokenizer: A tokenizer of Hugging Face Transformers.
        column: The column with the text. Defaults to the entry's key in `features`.
        pair: A column with a second text, for models that take sentence pairs.
        max_length: The number of tokens at which a row is truncated. Defaults to the limit of the
            tokenizer or of the exported model.
        prefix: A prefix for the features' names, to tell several `Tokens` entries apart.

    Raises:
        BadInputError: The tokenizer has no pad token or pads on the left, or `max_length` leaves no
            room beside its special tokens.
    """

    tokenizer: Any = field(repr=False)
    _: KW_ONLY
    column: str | None = None
    pair: str | None = None
    max_length: int | None = None
    prefix: str = ""

    def __post_init__(self) -> None:
        if not callable(self.tokenizer) or not hasattr(self.tokenizer, "save_pretrained"):
            raise TypeError(
                "Tokens takes a tokenizer, such as AutoTokenizer.from_pretrained(name) gives, "
                f"but found {type(self.tokenizer).__name__}"
            )
        if self.tokenizer.pad_token_id is None:
            raise BadInputError(
                "the tokenizer has no pad token; give it one, as with tokenizer.pad_token = "
                "tokenizer.eos_token, and set the model's config.pad_token_id to match"
            )
        if self.tokenizer.padding_side != "right":
            raise BadInputError(
                "the tokenizer pads on the left, but gradmesh pads at the end of a row; if the "
                'model allows that, set tokenizer.padding_side = "right"'
            )
        special = self.tokenizer.num_special_tokens_to_add(pair=self.pair is not None)
        if self.max_length is not None and self.max_length <= special:
            raise BadInputError(
                f"max_length is {self.max_length}, which leaves no room for text beside the "
                f"tokenizer's {special} special tokens"
            )
