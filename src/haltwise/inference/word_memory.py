"""Tokenising as BERT does, from a memory of the words that were seen before.

Such a tokenizer cuts a text at its spaces before all else, so a word has the same tokens wherever it stands. Looking
them up is many times faster, which matters where tokenising takes as long as a student does.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

#: The normaliser, the splitter and the model that look no further than one word.
BY_WORDS = ("BertNormalizer", "BertPreTokenizer", "WordPiece")
#: The memory is emptied once its words have so many characters. That is over 100,000 words of English.
MOST_CHARACTERS = 2**20


class WordMemory:
    """Gives single texts the ids that `backend`, a `tokenizers.Tokenizer` that `suits`, would give them."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        specials = backend.encode("").ids
        leading = backend.encode("a").special_tokens_mask.index(0)
        self.before, self.after = specials[:leading], specials[leading:]
        room = backend.truncation["max_length"] - len(specials)
        self.kept = slice(room) if backend.truncation["direction"] == "right" else slice(-room, None)
        self.forget()

    @staticmethod
    def suits(backend: Any) -> bool:
        """Check that a backend goes by words, cuts texts to a length with room for one, and gives all type 0."""
        parts = (backend.normalizer, backend.pre_tokenizer, backend.model)
        if tuple(type(part).__name__ for part in parts) != BY_WORDS or not backend.truncation or backend.padding:
            return False
        # An added token is found before a text is cut, and so could span two words.
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        spans = any(" " in each or not (each.isascii() and each.isprintable()) for each in added)
        example = backend.encode("a")
        return not spans and 0 in example.special_tokens_mask and not any(example.type_ids)

    def __call__(self, texts: Iterable[str]) -> list[list[int]]:
        # Other white space stays in the word, since the normaliser deletes some of it and so joins what it parted.
        rows = [text.split(" ") for text in texts]
        tokens_of = self._with(chain.from_iterable(rows)).__getitem__
        return [self.before + [*chain.from_iterable(map(tokens_of, row))][self.kept] + self.after for row in rows]

    def forget(self) -> None:
        """Start an empty memory. Another thread may be reading the last one, so that one keeps its words."""
        self.known: dict[str, list[int]] = {}
        self.characters = 0

    def _with(self, words: Iterable[str]) -> dict[str, list[int]]:
        """Give a memory that has these `words`."""
        known = self.known
        if new := list(set(words).difference(known)):
            encodings = self.backend.encode_batch_fast(new, add_special_tokens=False)
            known.update(zip(new, [each.ids for each in encodings], strict=True))
            self.characters += sum(map(len, new))
            if self.characters > MOST_CHARACTERS:
                self.forget()
        return known
