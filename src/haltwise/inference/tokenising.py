"""Getting tokens from a tokenizer of transformers, by way of its `tokenizers` backend wherever that gives the same.

On a short text, the Python of transformers takes longer than the tokenising itself. It also works out every token's
offsets, which no classifier reads.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

#: By the name of an input, its values for each row.
Encoded: TypeAlias = dict[str, list[list[int]]]

#: The inputs that a backend can give, with its own names for them.
PARTS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
#: What a call goes through, in any version of transformers. A model's own class may replace any of these.
STEPS = {"__call__", "_call_one", "_encode_plus", "_batch_encode_plus", "batch_encode_plus", "_convert_encoding"}
STEPS |= {"_switch_to_input_mode", "set_truncation_and_padding"}


class Tokenising:
    """Tokenises rows of one text or two, cut to a length and not padded, as a call of the `tokenizer` does."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.backend = getattr(tokenizer, "backend_tokenizer", None) if _is_plain(type(tokenizer)) else None
        #: The settings with which the tokenizer last gave the inputs of these names.
        self.last: tuple[object, Sequence[str]] = (None, ())

    def __call__(self, rows: Sequence[Sequence[str]], max_length: int) -> Encoded:
        settings, names = self.last
        # Transformers sets its backend up at each call. So that is done again only if anyone has changed something.
        if self.backend and settings == self._settings(max_length):
            return encode(self.backend, rows, names)
        encoded: Encoded = self.through_wrapper(*map(list, zip(*rows, strict=True)), max_length=max_length)
        if self.backend and encoded.keys() <= PARTS.keys():
            self.last = (self._settings(max_length), list(encoded))
        return encoded

    def through_wrapper(self, *sides: Sequence[str], **options: object) -> Any:
        """Call the tokenizer itself, on a list of texts or on two."""
        return self.tokenizer(*sides, truncation=True, return_attention_mask=True, **options).data

    def _settings(self, max_length: int) -> tuple[object, ...]:
        backend: Any = self.backend
        own = (self.tokenizer.truncation_side, self.tokenizer.split_special_tokens, *self.tokenizer.model_input_names)
        return max_length, backend.truncation, backend.padding, backend.encode_special_tokens, own


def encode(backend: Any, rows: Iterable[Sequence[str]], names: Iterable[str]) -> Encoded:
    """Have a `tokenizers.Tokenizer` make the inputs of these `names`, for rows of one text or two."""
    encodings = backend.encode_batch_fast([row[0] if len(row) == 1 else tuple(row) for row in rows])
    return {name: list(map(attrgetter(PARTS[name]), encodings)) for name in names}


def _is_plain(kind: type) -> bool:
    """Whether a class of tokenizers leaves all of a call to the base classes of transformers."""
    own = (each for each in kind.__mro__ if not each.__module__.startswith("transformers.tokenization_utils"))
    return all(STEPS.isdisjoint(vars(each)) for each in own)
