"""Tables that hold a list of words for each text, and perhaps a list of their tags."""

from collections.abc import Collection, Mapping, Sequence

from haltwise.data.columns import Head, first_named
from haltwise.data.samples import Data, Need, Samples, Tags, as_list, as_tags, is_missing
from haltwise.inference.entities import GivenWords
from haltwise.inference.errors import HaltwiseError

WORD_NAMES = ("tokens", "words")
TAG_NAMES = ("nertags", "ner", "tags", "labels", "label")

Sentence = tuple[int, Mapping[str, Data]]


def are_words(top: Sequence[Mapping[str, Data]], words: str, tags: str | None, was_named: bool) -> bool:
    """Tell whether the column `words` of these first rows is the input. Beside one of texts, it needs its tags."""
    lists = [as_list(row.get(words)) for row in top]
    if not any(lists) or None in lists:
        return False
    if was_named or not first_named(top[0], ["text", "texts", "sentence"]):
        return True
    return all(len(own or ()) == len(as_list(row.get(tags or "")) or ()) for own, row in zip(lists, top, strict=True))


def word_column(names: Collection[str]) -> str | None:
    return first_named(names, WORD_NAMES)


def tag_column(head: Head) -> str | None:
    """Find the column of tags: by its usual name, or else as the only one that holds lists of them."""
    if usual := first_named(head, TAG_NAMES):
        return usual
    found = [name for name, cells in head.items() if as_tags([str(as_list(cell) or "") for cell in cells])]
    return found[0] if len(found) == 1 else None


def tagged_samples(rows: Sequence[Sentence], words: str, tags: str | None, need: Need, where: str) -> Samples:
    """Read rows of words and tags as samples, each a text of its words with spaces between them."""
    texts = []
    labels = []
    for at, row in rows:
        tokens = as_list(row.get(words))
        own = None if tags is None or is_missing(row.get(tags)) else as_list(row[tags]) or str(row[tags]).split()
        own = [] if own == ["[]"] else own
        is_wanted = tags is not None and need in ("required", "expected", "optional")
        if tokens is None or (is_wanted if own is None else len(own) != len(tokens)):
            raise HaltwiseError(
                f"Expected a list of words with a tag for each at {where.format(at)}, but found "
                f"{len(tokens or ())} words and {len(own or ())} tags. Mend or remove it."
            )
        if len(tokens) > 1 and all(isinstance(token, int) for token in tokens):
            raise HaltwiseError(
                f"Expected words at {where.format(at)}, but found a tokenizer's ids: {tokens!r:.60}. Decode them."
            )
        texts.append(GivenWords(" ".join("".join(str(token).split()) or "_" for token in tokens)))
        labels.append(None if own is None else Tags(map(str, own)))
    return Samples("text", texts, None if tags is None else labels, {"text": texts})
