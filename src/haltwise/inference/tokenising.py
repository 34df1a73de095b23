"""Getting tokens from a tokenizer of transformers, by way of its `tokenizers` backend wherever that gives the same.

On a short text, the Python of transformers takes longer than the tokenising itself. It also works out every token's
offsets, which no classifier reads.
"""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from haltwise.inference.word_memory import WordMemory

#: By the name of an input, its values for each row.
Encoded: TypeAlias = dict[str, list[list[int]]]

#: The inputs that a backend can give, with its own names for them.
PARTS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
#: The value that every token has in the other inputs, but for the type of a second text.
ALIKE = {"token_type_ids": 0, "attention_mask": 1}
#: What a call goes through, in any version of transformers. A model's own class may replace any of these.
STEPS = {"__call__", "_call_one", "_encode_plus", "_batch_encode_plus", "batch_encode_plus", "_convert_encoding"}
STEPS |= {"_switch_to_input_mode", "set_truncation_and_padding"}
#: The attributes of a tokenizer that a call follows.
OPTIONS = ("truncation_side", "split_special_tokens", "model_input_names")


class Backend:
    """Has a `tokenizers.Tokenizer`, whose settings must then stay as they are, make the inputs of these `names`."""

    def __init__(self, backend: Any, names: Sequence[str]) -> None:
        self.backend = backend
        self.names = names
        self.memory = WordMemory(backend) if WordMemory.suits(backend) else None

    def __call__(self, rows: Sequence[Sequence[str]]) -> Encoded:
        """Tokenise rows of one text or two."""
        texts = set(map(len, rows))
        if self.memory and texts == {1}:
            return self._completed({"input_ids": self.memory.texts(text for [text] in rows)})
        if self.memory and texts == {2} and self.memory.takes_pairs:
            ids, types = self.memory.pairs(rows)
            return self._completed({"input_ids": ids, "token_type_ids": types})
        encodings = self.backend.encode_batch_fast([row[0] if len(row) == 1 else tuple(row) for row in rows])
        return {name: list(map(attrgetter(PARTS[name]), encodings)) for name in self.names}

    def _completed(self, known: Encoded) -> Encoded:
        """Add to the `known` inputs those whose tokens all have one value."""
        return {
            name: known.get(name) or [[ALIKE[name]] * len(row) for row in known["input_ids"]] for name in self.names
        }


class Prepared(NamedTuple):
    """A copy of a tokenizer, whose backend is set up for these `settings` once and for all."""

    settings: tuple[object, ...]
    tokenizer: Any
    #: None if a call has to go through transformers.
    backend: Backend | None


class Tokenising:
    """Tokenises rows of one text or two, cut to a length and not padded, as a call of the `tokenizer` does.

    Each call of a tokenizer sets the limit and the padding of its backend, for all threads. So this calls only a copy,
    which the tokenizer's other users cannot reach.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._prepared = Prepared((), None, None)

    def __call__(self, rows: Sequence[Sequence[str]], max_length: int) -> Encoded:
        _, tokenizer, backend = self.prepared(max_length)
        if backend:
            return backend(rows)
        encoded: Encoded = through_wrapper(tokenizer, *map(list, zip(*rows, strict=True)), max_length=max_length)
        return encoded

    def prepared(self, max_length: int) -> Prepared:
        """Get the copy that cuts at `max_length`. It is made again only if the tokenizer's own options have changed."""
        tokenizer = self.tokenizer
        settings = (max_length, *(str(getattr(tokenizer, name, None)) for name in OPTIONS))
        if (prepared := self._prepared).settings != settings:
            with suppress(Exception):  # The tokenizers package cannot copy a step that is written in Python.
                tokenizer = deepcopy(tokenizer)
            names = list(through_wrapper(tokenizer, [""], max_length=max_length))
            is_plain = hasattr(tokenizer, "backend_tokenizer") and _is_plain(type(tokenizer))
            is_direct = is_plain and tokenizer is not self.tokenizer and set(names) <= PARTS.keys()
            backend = Backend(tokenizer.backend_tokenizer, names) if is_direct else None
            prepared = self._prepared = Prepared(settings, tokenizer, backend)
        return prepared


def through_wrapper(tokenizer: Any, *sides: Sequence[str], **options: object) -> Any:
    """Call a tokenizer itself, on a list of texts or on two."""
    return tokenizer(*sides, truncation=True, return_attention_mask=True, **options).data


def _is_plain(kind: type) -> bool:
    """Tell whether a class of tokenizers leaves all of a call to the base classes of transformers."""
    own = (each for each in kind.__mro__ if not each.__module__.startswith("transformers.tokenization_utils"))
    return all(STEPS.isdisjoint(vars(each)) for each in own)
