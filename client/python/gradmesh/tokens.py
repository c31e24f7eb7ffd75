"""Text as a feature, by way of the model's own tokenizer."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from gradmesh.errors import BadInputError


@dataclass(frozen=True)
class Tokens:
    """An entry of `data.features` that the client tokenises.

    It stands for one `id` feature for each output of the tokenizer, such as `input_ids` and
    `attention_mask`. The tokenizer is saved beside the trained model.

    Attributes:
        tokenizer: One of Hugging Face Transformers.
        column: Holds the text. By default, the name of the entry.
        pair: A column with a second text, for models that take two at once.
        max_length: Longer rows are cut. By default, the limit of the tokenizer or the model.
        prefix: Comes before the names of the features, to tell several `Tokens` apart.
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
