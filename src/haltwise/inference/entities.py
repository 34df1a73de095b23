"""From texts to the windows of tokens that a tagger reads, and from its logits to entities.

A word ends where it would for BERT, and is tagged at its first token, as with `aggregation_strategy="first"`.
"""

import re
import string
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Array, Columns, Composed, Decoder, Result, softmax, unless_void
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import WORD_MASK, Arrange, Batch, Items, Settings, TextPreprocessor
from haltwise.inference.ragged import Indices, Ragged

OUTSIDE = "O"
TAG = re.compile(r"(?:(?P<prefix>[BIMESLU])-)?(?P<type>.*)", re.DOTALL)
#: Neighbouring windows share this much of their length. Each word is answered by the one that shows more around it.
OVERLAP = 0.25
#: The characters that BERT's tokenizer takes for Chinese.
CHINESE = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f]"
)
#: How SentencePiece and byte-level BPE write the space before a word.
SPACES = ("▁", "Ġ")


class GivenWords(str):
    """A text that the data give as a list of words, joined by spaces. No entity begins or ends within one of them."""

    __slots__ = ()


class Window(NamedTuple):
    """The `tokens` that one row holds, and those of them that begin the `words` that it answers."""

    tokens: Sequence[int]
    words: Sequence[int]


class Encoding(NamedTuple):
    """What a tokenizer says of each token of one text."""

    ids: list[int]
    type_ids: list[int]
    tokens: list[str]
    offsets: list[tuple[int, int]]
    special_tokens_mask: list[int]


@dataclass(frozen=True)
class Words:
    """A text in tokens. Each word is a range of them."""

    text: str
    encoding: Encoding
    words: Sequence[range]
    windows: Sequence[Window]
    #: From tokens to a text, or None to quote the text; and the id of the token that stands for any unknown one.
    join: Callable[[list[str]], str] | None
    unknown: int | None

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Each word's first character, and the end of its last."""
        offsets = self.encoding.offsets
        spans = [(offsets[word[0]][0], offsets[word[-1]][1]) for word in self.words]
        if self.join:
            return spans
        return [(end - len(self.text[start:end].lstrip()), end) for start, end in spans]

    @cached_property
    def joined(self) -> list[bool]:
        """Whether each word has no space between it and the one before."""
        gaps = (self.text[before - 1 : start + 1] for (_, before), (start, _) in pairwise(self.spans))
        return [False, *(not any(map(str.isspace, gap)) for gap in gaps)][: len(self.words)]

    def spelling(self, first: int, last: int) -> str:
        """Spell the words from `first` to `last`, as the tokenizer writes them if it can."""
        if self.join is None or isinstance(self.text, GivenWords):
            return self.text[self.spans[first][0] : self.spans[last][1]]
        return self.join([self.join([self._tokens[at] for at in word]) for word in self.words[first : last + 1]])

    @cached_property
    def _tokens(self) -> list[str]:
        parts = zip(self.encoding.ids, self.encoding.tokens, self.encoding.offsets, strict=True)
        return [self.text[start:end] if id == self.unknown else token for id, token, (start, end) in parts]


@dataclass
class Windows(TextPreprocessor):
    """A text is never cut. One that is too long for the model is read in several rows."""

    #: Whether words end where BERT's do. Models of earlier formats were certified on those of transformers' pipeline.
    bert_words: bool = False
    kind = "windows"
    context = (WORD_MASK,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise HaltwiseError("Expected a fast tokenizer, which says where each token is in the text. Pass one.")
        self.prompt = ""
        self.lowercase = False
        self.names = [*self._tokenize([""]), WORD_MASK]
        # A copy without the limit.
        backend = self.tokenising.prepared(self.max_length).tokenizer.backend_tokenizer
        self.backend = type(backend).from_str(backend.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = backend.encode_special_tokens
        self.unknown = self.tokenizer.unk_token_id

    def prepared(self, items: Items) -> list[Words]:
        items = list(items)
        if all(isinstance(item, Words) for item in items):
            return items
        if not all(isinstance(item, str) for item in items):
            raise HaltwiseError("Expected single texts to find entities in, but got pairs. Pass one text for each.")
        rows = self.recall(items, self._encode) if self.recall else self._encode(items)
        return [self._words(text, Encoding(*row)) for text, row in zip(items, rows, strict=True)]

    def layout(self, items: Items) -> Ragged:
        return Ragged.of_rows([[len(window.words) for window in text.windows] for text in self.prepared(items)])

    def _batches(self, items: Items, arrange: Arrange) -> Iterator[Batch]:
        encoded: dict[str, list[list[int]]] = {name: [] for name in self.names}
        places = []
        start = 0
        for text in self.prepared(items):
            ids = text.encoding.ids
            types = text.encoding.type_ids
            for tokens, words in text.windows:
                firsts = set(words)
                row = {
                    "input_ids": [ids[at] for at in tokens],
                    "token_type_ids": [types[at] for at in tokens],
                    "attention_mask": [1] * len(tokens),
                    WORD_MASK: [int(at in firsts) for at in tokens],
                }
                for name in self.names:
                    encoded[name].append(row[name])
                places.append(range(start, start + len(words)))
                start += len(words)
        for rows, inputs in self._batched(encoded, arrange):
            yield [place for row in rows for place in places[row]], inputs

    def default_context(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Count every token as a word."""
        return {WORD_MASK: inputs.get("attention_mask", inputs["input_ids"] * 0 + 1) * 1}

    def settings(self) -> Settings:
        return super().settings() | {"bert_words": self.bert_words}

    def _encode(self, texts: Items) -> list[Any]:
        return list(map(attrgetter(*Encoding._fields), self.backend.encode_batch(texts)))

    def _words(self, text: str, encoding: Encoding) -> Words:
        own = [at for at, is_special in enumerate(encoding.special_tokens_mask) if not is_special]
        prefix = getattr(self.backend.model, "continuing_subword_prefix", None)
        join = None
        if self.bert_words and not prefix:
            words = _words_by_characters(text, encoding, own)
        else:
            firsts = [at for at in own if at == own[0] or not self._continues(text, encoding, at, prefix)]
            words = [range(first, end) for first, end in pairwise([*firsts, own[-1] + 1])] if own else []
            join = self.backend.decoder.decode if self.backend.decoder else " ".join
        firsts = [word.start for word in words]
        windows = self._windows(range(own[0], own[-1] + 1), firsts, len(encoding.ids)) if own else []
        return Words(text, encoding, words, windows, join, self.unknown)

    def _continues(self, text: str, encoding: Encoding, at: int, prefix: str | None) -> bool:
        """Tell whether the token `at` goes on with the word before it. WordPiece gives such tokens a `prefix`."""
        token = encoding.tokens[at]
        if self.bert_words and prefix:
            return token.startswith(prefix)
        start, end = encoding.offsets[at]
        goes_on = len(token) != end - start if prefix else start > 0 and " " not in text[start - 1 : start + 1]
        return goes_on and encoding.ids[at] != self.unknown

    def _windows(self, body: range, firsts: list[int], length: int) -> list[Window]:
        """Divide the `body` into overlapping windows, each with the special tokens that stand around it."""
        room = self.max_length - (length - len(body))
        overlap = int(OVERLAP * room)
        starts = range(body.start, max(body.stop - overlap, body.start + 1), room - overlap)
        shares = np.searchsorted(firsts, [start + overlap // 2 for start in starts[1:]]).tolist()
        windows = []
        for start, (first, end) in zip(starts, pairwise([0, *shares, len(firsts)]), strict=True):
            tokens = [*range(body.start), *range(start, min(start + room, body.stop)), *range(body.stop, length)]
            windows.append(Window(tokens, firsts[first:end]))
        return [window for window in windows if window.words]


def _words_by_characters(text: str, encoding: Encoding, own: Sequence[int]) -> list[range]:
    """Group the tokens `own` into words, which end at white space and around punctuation and Chinese characters."""
    words: list[range] = []
    read = 0
    for at in own:
        token = encoding.tokens[at]
        start, end = encoding.offsets[at]
        start = end - len(text[start:end].lstrip())
        if start == end or token in SPACES:
            continue
        before = text[start - 1 : start]
        is_apart = before.isspace() or _stands_alone(before) or _stands_alone(text[start])
        if words and (start < read or not is_apart):  # One character can take several tokens.
            words[-1] = range(words[-1].start, at + 1)
        else:
            # A lone space that the tokenizer put before a word is the token that a tagger was trained to answer at.
            is_led = at > 0 and encoding.tokens[at - 1] in SPACES and not token.startswith(SPACES)
            words.append(range(at - (is_led and not _stands_alone(text[start])), at + 1))
        read = end
    return words


@lru_cache(maxsize=4096)
def _stands_alone(character: str) -> bool:
    """Tell whether BERT makes a word of this character alone."""
    if not character or character in string.punctuation:
        return True
    return unicodedata.category(character).startswith("P") or bool(CHINESE.match(character))


@dataclass(frozen=True)
class Entities(Composed[Array]):
    """A `Result` whose `output[i]` is the logits (words, tags) of text i, with each text's `entities`.

    A text without an answer has None.
    """

    entities: list[list[Json] | None]


class Spans(NamedTuple):
    """Entities: the positions of their first and last words, and their types."""

    first: Indices
    last: Indices
    type: Indices


def marks_of(tags: Sequence[str], types: Mapping[str, int]) -> Indices:
    """Give each tag's type, and whether it must begin an entity and end one (tags, 4). An unknown type comes last.

    That covers BIO, IOB1, BIOES, BMES and BILOU alike. An I- after another type begins an entity, as in seqeval. The
    fourth mark is 0 here. Among targets, it is 1 where the tokenizer's word goes on with a word that the data give.
    """
    marks = []
    for tag in tags:
        prefix, name = split_tag(tag)
        marks.append((types.get(name, len(types)), prefix in ("B", "S", "U"), prefix in ("E", "L", "S", "U"), 0))
    return np.array(marks, np.int64).reshape(-1, 4)


def split_tag(tag: str) -> tuple[str | None, str]:
    match = TAG.fullmatch(tag)
    assert match is not None
    return match["prefix"], match["type"]


def as_given(marks: Ragged, joined: NDArray[np.bool_]) -> Ragged:
    """Give each word of the data the mark of its first position. Its other positions are `joined`."""
    values = marks.values[np.maximum.accumulate(np.arange(len(joined)) * ~joined)]
    values[joined, 1] = 0
    values[np.roll(joined, -1), 2] = 0
    return marks.holding(values)


def spans_in(marks: Ragged) -> Spans:
    """Find the entities of words with these `marks_of` (positions, 4). Type 0 is outside any."""
    types, begins, ends, _ = marks.values.T
    opens = (begins == 1) | (np.roll(ends, 1) == 1) | (types != np.roll(types, 1))
    opens[marks.starts[:-1][marks.sizes > 0]] = True
    first = np.flatnonzero(opens)
    last = np.append(first[1:], len(types))[: len(first)] - 1
    inside = types[first] > 0
    return Spans(first[inside], last[inside], types[first][inside])


def shared(ours: Spans, theirs: Spans) -> NDArray[np.bool_]:
    """Mark the spans of `ours` that are exactly among `theirs`."""
    if not len(theirs.first):
        return np.zeros(len(ours.first), bool)
    nearest = np.searchsorted(theirs.first, ours.first).clip(max=len(theirs.first) - 1)
    return np.asarray(np.all([a == b[nearest] for a, b in zip(ours, theirs, strict=True)], axis=0))


@dataclass(frozen=True)
class EntityDecoder(Decoder):
    """A word gets the likeliest of the `tags` at its first token."""

    tags: Sequence[str]
    kind = "tokens"

    @property
    def width(self) -> int:
        return len(self.tags)

    @cached_property
    def types(self) -> dict[str, int]:
        names = dict.fromkeys([OUTSIDE, *(split_tag(tag)[1] for tag in self.tags)])
        return {name: index for index, name in enumerate(names)}

    @cached_property
    def tag_marks(self) -> Indices:
        return marks_of(self.tags, self.types)

    def marks(self, logits: Ragged) -> Ragged:
        return logits.holding(self.tag_marks[logits.values.argmax(1)])

    def decode(self, result: Result[Any], items: Items = ()) -> Entities[np.ndarray]:
        logits: Ragged = result.output
        scores = softmax(logits.values).max(1)
        names = list(self.types)
        entities: list[list[Json]] = [[] for _ in items]
        joined = np.zeros(len(scores), bool)
        for each, start in zip(items, logits.starts, strict=False):
            if isinstance(each.text, GivenWords):
                joined[start : start + len(each.words)] = each.joined
        for first, last, kind in np.transpose(spans_in(as_given(self.marks(logits), joined))).tolist():
            sample = logits.owners[first]
            text: Words = items[sample]
            start = logits.starts[sample]
            entity = {
                "entity_group": names[kind],
                "score": float(scores[first : last + 1][~joined[first : last + 1]].mean()),
                "word": text.spelling(first - start, last - start),
                "start": text.spans[first - start][0],
                "end": text.spans[last - start][1],
            }
            entities[sample].append(entity)
        return Entities(*Composed.parts(result), unless_void(entities, logits))

    def columns(self, result: Entities[np.ndarray]) -> Columns:
        rounded = [row and [each | {"score": round(each["score"], 6)} for each in row] for row in result.entities]
        return {"prediction": rounded}

    def in_words(self, result: Entities[np.ndarray], item: str) -> str:
        if (entities := result.entities[0]) is None:
            return "no answer"
        found = [f"{item[each['start'] : each['end']]} ({each['entity_group']})" for each in entities]
        return ", ".join(found[:20]) or "no entity"

    def changed(self, logits: Ragged, reference: Ragged) -> NDArray[np.bool_]:
        ours = spans_in(self.marks(logits))
        theirs = spans_in(self.marks(reference))
        lone = np.concatenate([ours.first[~shared(ours, theirs)], theirs.first[~shared(theirs, ours)]])
        return np.isin(np.arange(len(logits)), logits.owners[lone])

    def metadata(self) -> Json:
        return {"tags": list(self.tags)}
