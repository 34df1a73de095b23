"""Tokenising as BERT does, from a memory of the words that were seen before.

Such a tokenizer cuts a text at its spaces before all else, so a word has the same tokens wherever it stands. Looking
them up is many times faster, which matters where tokenising takes as long as a student does.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

#: The normaliser, the splitter and the model that look no further than one word.
BY_WORDS = ("BertNormalizer", "BertPreTokenizer", "WordPiece")
#: The memory is emptied once its words have so many characters. That is over 100,000 words of English.
MOST_CHARACTERS = 2**20


class WordMemory:
    """Gives texts the ids that `backend`, a `tokenizers.Tokenizer` that `suits`, would give them."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.opening, self.closing = backend.encode("").ids
        self.max_length = backend.truncation["max_length"]
        room = self.max_length - 2
        self.kept = slice(room) if backend.truncation["direction"] == "right" else slice(-room, None)
        text, pair = backend.encode("a"), backend.encode("a", "a")
        #: Whether the backend lays out pairs as BERT does, too.
        self.takes_pairs = pair.ids == [*text.ids, *text.ids[1:]] and pair.type_ids == [0, 0, 0, 1, 1]
        self.takes_pairs &= pair.sequence_ids == [None, 0, None, 1, None]
        self.forget()

    @staticmethod
    def suits(backend: Any) -> bool:
        """Check that a backend goes by words, cuts texts to a length, and puts a special token at each end."""
        parts = (backend.normalizer, backend.pre_tokenizer, backend.model)
        if tuple(type(part).__name__ for part in parts) != BY_WORDS or not backend.truncation or backend.padding:
            return False
        # An added token is found before a text is cut, and so could span two words.
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        if any(" " in each or not (each.isascii() and each.isprintable()) for each in added):
            return False
        text = backend.encode("a")
        return bool(text.sequence_ids == [None, 0, None] and text.type_ids == [0, 0, 0])

    def texts(self, texts: Iterable[str]) -> list[list[int]]:
        return [[self.opening, *tokens[self.kept], self.closing] for tokens in self._tokens(texts)]

    def pairs(self, pairs: Sequence[Sequence[str]]) -> tuple[list[list[int]], list[list[int]]]:
        """Give the ids and the types of the `pairs`. Those that have to be cut are left to the backend."""
        tokens = list(zip(*map(self._tokens, zip(*pairs, strict=True)), strict=True))
        ids = [[self.opening, *first, self.closing, *second, self.closing] for first, second in tokens]
        types = [[0] * (len(first) + 2) + [1] * (len(second) + 1) for first, second in tokens]
        long = [row for row, each in enumerate(ids) if len(each) > self.max_length]
        for row, cut in zip(long, self.backend.encode_batch_fast([tuple(pairs[row]) for row in long]), strict=True):
            ids[row], types[row] = cut.ids, cut.type_ids
        return ids, types

    def forget(self) -> None:
        """Start an empty memory. Another thread may be reading the last one, so that one keeps its words."""
        self.known: dict[str, list[int]] = {}
        self.characters = 0

    def _tokens(self, texts: Iterable[str]) -> list[list[int]]:
        # Other white space stays in the word, since the normaliser deletes some of it and so joins what it parted.
        rows = [text.split(" ") for text in texts]
        tokens_of = self._with(chain.from_iterable(rows)).__getitem__
        return [[*chain.from_iterable(map(tokens_of, row))] for row in rows]

    def _with(self, words: Iterable[str]) -> dict[str, list[int]]:
        """Give a memory that has these `words`."""
        known = self.known
        if new := list(set(words).difference(known)):
            known.update(zip(new, self._in_runs(new), strict=True))
            self.characters += sum(map(len, new))
            if self.characters > MOST_CHARACTERS:
                self.forget()
        return known

    def _in_runs(self, words: Sequence[str]) -> Iterator[list[int]]:
        """Tokenise `words` many at a time, with the closing token between them, since every text has a fixed cost."""
        runs: list[list[str]] = []
        room = 0
        for word in words:  # A word seldom has more tokens than characters, so a run is seldom cut.
            if len(word) >= room:
                runs.append([])
                room = self.max_length
            runs[-1].append(word)
            room -= len(word) + 1
        mark = f" {self.backend.id_to_token(self.closing)} "
        for run, ids in zip(runs, self._ids(list(map(mark.join, runs))), strict=True):
            if len(run) == 1:
                yield ids
            elif len(ids) >= self.max_length or ids.count(self.closing) != len(run) - 1:  # A word may hold the mark.
                yield from self._ids(run)
            else:
                ids.append(self.closing)
                end = -1
                for _ in run:
                    start, end = end + 1, ids.index(self.closing, end + 1)
                    yield ids[start:end]

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
