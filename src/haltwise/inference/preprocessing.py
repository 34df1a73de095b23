"""What every preprocessor does, and those that make batches of NumPy arrays from texts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from PIL import Image

from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.huggingface import HuggingFace, load_pretrained
from haltwise.inference.ragged import Ragged
from haltwise.inference.shortening import CHARACTERS, MARGIN, Shortener
from haltwise.inference.tokenising import Encoded, Tokenising, through_wrapper

#: Rows are sorted by length within a window.
WINDOW = 4096
#: A sorted batch ends before its padding exceeds both this many tokens and this share of its real ones. On a CPU, one
#: more batch costs about as much as those tokens.
SPARE_TOKENS = 64
SPARE_SHARE = 0.1
#: A pool has at most this many tokens, padding included: those of 32 long texts. It is taken from so many items.
POOL_TOKENS = 32 * 512
POOL_ITEMS = 1024
#: That texts are cut is a caveat of the certificate from this share on, among about so many of them.
OFTEN_CUT = 1 / 3
SAMPLED = 300
#: The tokens of this many long texts are held at once.
REMEMBERED = 64
TEXTS = ("Hello", "My card, No. 42, isn't at the café!")
#: As read from JSON.
Settings: TypeAlias = dict[str, Any]
#: Texts, pairs of texts, images or rows of tensors.
Items: TypeAlias = Sequence[Any]
#: The positions that a batch answers, among those of all items, and the model's inputs: an array, or several.
Batch: TypeAlias = tuple[list[int], Any]

#: From the rows' lengths to the rows of each batch.
Arrange: TypeAlias = Callable[[Sequence[int]], Iterable[list[int]]]
#: From some texts and a function that tokenises any of them, to the tokens of each.
Recall: TypeAlias = Callable[[Items, Callable[[Items], list[Any]]], list[Any]]

#: Inputs for haltwise's own stages and policies, which the user's model is not given. The first is 1 at each token
#: that begins a word. The others give each candidate's query, its place in the retriever's order and its score there.
WORD_MASK = "word_mask"
QUERY_INDEX = "query_index"
RETRIEVER_RANK = "retriever_rank"
RETRIEVER_SCORE = "retriever_score"
CONTEXT = (WORD_MASK, QUERY_INDEX, RETRIEVER_RANK, RETRIEVER_SCORE)


def at_positions(values: Any, inputs: Any) -> Any:
    """Give a batch's `values` a row for each position. Of values for every token, only the words' are kept."""
    return values[inputs[WORD_MASK] == 1] if isinstance(inputs, Mapping) and WORD_MASK in inputs else values


class Size(NamedTuple):
    """The `tokens` of a text or of both of a pair, the `special` ones, and the `characters` that must be tokenised."""

    tokens: tuple[int, ...]
    special: int
    characters: int

    @property
    def total(self) -> int:
        return sum(self.tokens) + self.special


class Preprocessor(ABC):
    #: Its name in a saved folder.
    kind: ClassVar[str]
    takes: ClassVar[Literal["text", "image", "tensor"]]
    #: The inputs of `CONTEXT` that it adds, and whether several batches gain from running as one.
    context: ClassVar[tuple[str, ...]] = ()
    pools: ClassVar[bool] = True

    @abstractmethod
    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        """Yield every item once, in batches of at most `size`. With `sort`, items of like length go together."""

    def served(self, items: Items, size: int) -> Iterator[Batch]:
        """Yield the batches that a policy decides on."""
        return self.batches(items, size, sort=True)

    def pooled(self, items: Items, size: int) -> Iterator[Batch]:
        """Make the batches for a runtime that sorts each into groups of like length. They may be over `size`."""
        return self.served(items, size)

    def prepared(self, items: Items) -> Items:
        """Check `items`, and put them in the form that the other methods and the decoder take without more work."""
        return items

    def layout(self, items: Items) -> Ragged | None:
        """Count the rows and positions of each item, unless it has one of each."""
        return None

    def default_context(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Make the context for a caller who gives only the model's own inputs."""
        return {}

    def plain(self, items: Items) -> tuple["Preprocessor", Items]:
        """Give a preprocessor that makes one row of each item and adds no context, and its items for these."""
        return self, items

    def alone(self, item: object) -> object:
        """Make the model's inputs for one item, as its owner would make them."""
        [(_, inputs)] = self.batches([item], 1)
        return inputs

    def caveats(self, items: Items) -> tuple[str, ...]:
        """Say what a certificate on these items should add about how they are read."""
        return ()

    def settings(self) -> Settings:
        """List what `load_preprocessor` needs beside the files."""
        return {"kind": self.kind}

    def write(self, folder: Path) -> None:  # noqa: B027 - not all preprocessors have files.
        """Write any files into `folder`, making it if need be."""

    @classmethod
    def read(cls, folder: Path, options: Settings) -> Self:
        """Read a preprocessor from the files in `folder` and its settings other than the kind."""
        return cls(**options)


def fixed_items(takes: str, also_pairs: bool = False) -> list[Items]:
    """Give the batches on which a preprocessor is compared with another, or with itself at an earlier time."""
    if takes == "text":
        return [TEXTS, [TEXTS, TEXTS[::-1]]][: 1 + also_pairs]
    ramp = Image.linear_gradient("L")
    return [[Image.merge("RGB", [ramp, ramp.rotate(90), Image.radial_gradient("L")]).resize((320, 200))]]


def chunks(order: Sequence[int], size: int) -> Iterator[list[int]]:
    return (list(order[start : start + size]) for start in range(0, len(order), size))


def in_windows(
    batches: Callable[[Items, int], Iterable[Batch]], items: Items, size: int, window: int = WINDOW
) -> Iterator[Batch]:
    """Yield the `batches` of a `window` of items at a time, with their positions counted from the very first."""
    seen = 0
    for start in range(0, len(items), window):
        before = seen
        for places, inputs in batches(items[start : start + window], size):
            seen += len(places)
            yield [before + place for place in places] if before else places, inputs


def of_like_length(lengths: Sequence[int], size: int, spare: int) -> Iterator[list[int]]:
    """Yield the rows in order of length, in batches of at most `size` rows that waste little on padding."""
    rows: list[int] = []
    real = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        is_full = len(rows) == size or len(rows) * lengths[row] - real > max(spare, SPARE_SHARE * real)
        if is_full or _ends_empty_rows(lengths, rows, row):
            yield rows
            rows = []
            real = 0
        rows.append(row)
        real += lengths[row]
    if rows:
        yield rows


def in_pools(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield the rows in order of length, in pools of at most `POOL_TOKENS`. A longer row is a pool by itself."""
    rows: list[int] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if (rows and (len(rows) + 1) * lengths[row] > POOL_TOKENS) or _ends_empty_rows(lengths, rows, row):
            yield rows
            rows = []
        rows.append(row)
    if rows:
        yield rows


def _ends_empty_rows(lengths: Sequence[int], rows: Sequence[int], row: int) -> bool:
    """Keep rows without any token apart, since a decoder's answer to one depends on how far it is padded."""
    return bool(rows) and not lengths[rows[-1]] and lengths[row] > 0


@dataclass
class TextPreprocessor(Preprocessor):
    """A Hugging Face tokenizer. Texts over `max_length` tokens are cut, with one warning."""

    tokenizer: HuggingFace
    max_length: int
    #: The id that the model takes for padding, if that is not the tokenizer's.
    pad_id: int | None = None
    #: With "none", only texts of one length share a batch.
    padding: Literal["right", "left", "none"] = "right"
    #: Put before each text, or each pair.
    prompt: str = ""
    lowercase: bool = False
    #: Whether the model is known to have been fitted on single texts, and not on pairs.
    single: bool = False
    kind = "tokens"
    takes = "text"

    def __post_init__(self) -> None:
        if self.pad_id is None:
            self.pad_id = self.tokenizer.pad_token_id
        self.fill = {"input_ids": self.pad_id, "token_type_ids": self.tokenizer.pad_token_type_id}
        #: The padding that a sorted batch may always have.
        self.spare = SPARE_TOKENS
        #: During a fit, what keeps a text from being tokenised twice.
        self.recall: Recall | None = None
        self.has_warned = False
        self.tokenising = Tokenising(self.tokenizer)

    @property
    def cut_side(self) -> str:
        """The side on which a long text loses tokens: "right" or "left"."""
        return str(getattr(self.tokenizer, "truncation_side", "right"))

    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        return self._batches(items, partial(self._arranged, size=size, sort=sort))

    def pooled(self, items: Items, size: int) -> Iterator[Batch]:
        if self.padding != "right":  # Groups lose only the padding at the end.
            return self.served(items, size)
        return in_windows(lambda part, _: self._batches(part, in_pools), items, size, POOL_ITEMS)

    def plain(self, items: Items) -> tuple["TextPreprocessor", Items]:
        plain = TextPreprocessor(*(getattr(self, field.name) for field in fields(TextPreprocessor)))
        plain.tokenising = self.tokenising  # Copying a tokenizer takes long.
        return plain, items

    def alone(self, item: object) -> object:
        sides = ([text] for text in self._shortened([item])[0])
        tokenizer = self.tokenising.prepared(self.max_length).tokenizer
        return through_wrapper(tokenizer, *sides, max_length=self.max_length, return_tensors="np")

    def sizes(self, items: Items, most: int = 0) -> Iterator[Size]:
        """Measure each text or pair, as it is asked for. Counting may stop past the model's limit, or past `most`."""
        shortener = self._shortener(self.cut_side)
        enough = max(most, self.max_length) + 1
        specials: dict[int, int] = {}
        for item in self.plain(items)[1]:
            texts = self._as_read(item)
            if len(texts) not in specials:
                specials[len(texts)] = len(self.tokenising([("",) * len(texts)], self.max_length)["input_ids"][0])
            tokens = tuple(len(shortener.reach(text, enough)) for text in texts)
            yield Size(tokens, specials[len(texts)], sum(len(shortener.kept(text, enough)) for text in texts))

    def caveats(self, items: Items) -> tuple[str, ...]:
        plain, rows = self.plain(items[:: len(items) // SAMPLED + 1])
        rows = rows[:: len(rows) // SAMPLED + 1]
        if WORD_MASK in self.context or not len(rows):  # A tagger reads all of a text.
            return ()
        if np.mean([size.total > self.max_length for size in plain.sizes(rows)]) < OFTEN_CUT:
            return ()
        part = "start" if self.cut_side == "right" else "end"
        return (f"A third or more of the texts are over {self.max_length} tokens, and only their {part} is read.",)

    def starts(self, texts: Sequence[str], count: int) -> list[str]:
        """Cut each of the `texts` after `count` tokens."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise HaltwiseError("This model's tokenizer cannot say where a token ends. Cut the texts yourself.")
        shortener = self._shortener("right")
        return [shortener.kept(text, count) for text in texts]

    def _batches(self, items: Items, arrange: Arrange) -> Iterator[Batch]:
        """Tokenise the `items`, and pad the batches that `arrange` makes of their rows."""
        if len(items):
            yield from self._batched(self._encoded(list(items)), arrange)

    def _encoded(self, texts: Items) -> Encoded:
        encoded: Encoded
        if self.recall:
            rows = self.recall(texts, self._tokenize_each)
            encoded = {name: [row[name] for row in rows] for name in rows[0]}
        else:
            encoded = self._tokenize(texts)
        if not self.has_warned and (cut := list(map(len, encoded["input_ids"])).count(self.max_length)):
            self.has_warned = True
            warn(
                f"{cut} of {len(texts)} texts reach the model's limit of {self.max_length} tokens, and are cut there. "
                "Later ones are cut without a warning."
            )
        return encoded

    def _batched(self, encoded: Encoded, arrange: Arrange) -> Iterator[Batch]:
        lengths = list(map(len, encoded["input_ids"]))
        if len(lengths) == 1 and lengths[0]:  # Most requests are one text, which needs no padding.
            return iter([([0], {name: np.array(values, np.int64) for name, values in encoded.items()})])
        return ((rows, self._padded(encoded, rows)) for rows in arrange(lengths))

    def _arranged(self, lengths: Sequence[int], size: int, sort: bool) -> Iterator[list[int]]:
        order = range(len(lengths))
        if self.padding == "none":
            length = lengths.__getitem__
            equals = (list(group) for _, group in groupby(sorted(order, key=length), length))
            return chain.from_iterable(chunks(group, size) for group in equals)
        return of_like_length(lengths, size, self.spare) if sort else chunks(order, size)

    def _tokenize_each(self, texts: Items) -> list[dict[str, list[int]]]:
        encoded = self._tokenize(texts)
        return [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]

    def _tokenize(self, texts: Items) -> Encoded:
        return self.tokenising(self._shortened(texts), self.max_length)

    def _shortened(self, texts: Items) -> list[Sequence[str]]:
        """Give each text or pair as it is read, without most of what the tokenizer would cut off."""
        rows = list(map(self._as_read, texts))
        # Up to here, finding the part that is read would cost more than it saves.
        longest = 2 * CHARACTERS * (self.max_length + MARGIN) // len(rows[0])
        if long := [at for at, row in enumerate(rows) if sum(map(len, row)) > longest]:
            for part in chunks(long, REMEMBERED):
                shortener = self._shortener(self.cut_side)
                for at in part:
                    rows[at] = shortener.shortened(rows[at], self.max_length)
        return rows

    def _as_read(self, item: str | Sequence[str]) -> Sequence[str]:
        """Give the text, or both of a pair, as the tokenizer gets them."""
        texts = (self.prompt + item,) if isinstance(item, str) else (self.prompt + item[0], *item[1:])
        return tuple(map(str.lower, texts)) if self.lowercase else texts

    def _shortener(self, side: str) -> Shortener:
        return Shortener(self.tokenising.prepared(self.max_length).tokenizer, keeps_end=side == "left")

    def _padded(self, encoded: Encoded, rows: list[int]) -> dict[str, np.ndarray]:
        lengths = [len(encoded["input_ids"][row]) for row in rows]
        if min(lengths) == max(lengths) > 0:
            return {name: np.array([values[row] for row in rows], dtype=np.int64) for name, values in encoded.items()}
        real = np.arange(max(*lengths, 1)) < np.array(lengths)[:, None]
        if self.padding == "left":
            real = real[:, ::-1]
        inputs = {}
        for name, values in encoded.items():
            inputs[name] = np.full(real.shape, self.fill.get(name, 0), dtype=np.int64)
            inputs[name][real] = np.fromiter(chain.from_iterable(map(values.__getitem__, rows)), np.int64)
        return inputs

    def settings(self) -> Settings:
        names = ("kind", "max_length", "pad_id", "padding", "prompt", "lowercase", "single")
        return {name: getattr(self, name) for name in names}

    def write(self, folder: Path) -> None:
        # So that other programs, which read the tokenizer's files alone, cut and pad as we do.
        self.tokenizer.model_max_length = self.max_length
        self.tokenizer.padding_side = "left" if self.padding == "left" else "right"
        self.tokenizer.init_kwargs["padding_side"] = self.tokenizer.padding_side
        self.tokenizer.init_kwargs["truncation_side"] = self.cut_side
        # tokenizer.json holds the limit of the last call.
        through_wrapper(self.tokenizer, [""], max_length=self.max_length)
        self.tokenizer.save_pretrained(folder)

    @classmethod
    def read(cls, folder: Path, options: Settings) -> Self:
        return cls(load_pretrained("AutoTokenizer", str(folder)), **options)
