"""New texts made from the user's. They need keep no label, since the reference is asked about each."""

import random
from collections.abc import Sequence
from typing import Any

from haltwise.inference.ranking import Query

#: A text, a pair of texts, or a query.
Item = Any
#: The share of the words that an edit drops or replaces.
EDITED = 0.2
#: No text counts as longer than this share of them are, or one huge text would be the source of most edits.
LENGTH_QUANTILE = 0.9


def augmented(items: Sequence[Item], chance: random.Random) -> Item:
    """Draw a random item, and edit it with the words of another."""
    return _blended(chance.choice(items), chance.choice(items), chance)


def rewritten(items: Sequence[Item], chance: random.Random) -> list[Item]:
    """Make as many edited items, in their sources' order. Those are drawn by length, as long ones take longest."""
    lengths = [len(str(item)) + 1 for item in items]
    most = sorted(lengths)[int(LENGTH_QUANTILE * len(lengths))]
    lengths = [min(length, most) for length in lengths]
    rows = sorted(chance.choices(range(len(items)), lengths, k=len(items)))
    others = chance.choices(items, lengths, k=len(items))
    return [_blended(items[row], other, chance) for row, other in zip(rows, others, strict=True)]


def _blended(item: Item, other: Item, chance: random.Random) -> Item:
    """Edit a text, one side of a pair or a query's text with the words of the `other` item."""
    if isinstance(item, str):
        return _edited(item, str(other), chance)
    if isinstance(item, Query):
        return item._replace(text=_edited(item.text, other.text, chance))
    side = chance.randrange(len(item))
    return (*item[:side], _edited(item[side], other[side], chance), *item[side + 1 :])


def _edited(text: str, other: str, chance: random.Random) -> str:
    # Scripts such as Chinese put no spaces between words.
    gap = " " if " " in text or text.isascii() else ""
    words = text.split() if gap else list(text)
    others = other.split() if gap else list(other)
    if not words or not others:
        return text
    edit = chance.choice([_dropped, _replaced, _spliced, _cropped])
    return gap.join(edit(words, others, chance))


def _dropped(words: list[str], others: list[str], chance: random.Random) -> list[str]:
    return [word for word in words if chance.random() > EDITED] or words


def _replaced(words: list[str], others: list[str], chance: random.Random) -> list[str]:
    return [word if chance.random() > EDITED else chance.choice(others) for word in words]


def _spliced(words: list[str], others: list[str], chance: random.Random) -> list[str]:
    """Join the start of one text to the end of another, which often lands between two classes."""
    share = chance.uniform(0.2, 0.8)
    return words[: round(share * len(words))] + others[round(share * len(others)) :] or words


def _cropped(words: list[str], others: list[str], chance: random.Random) -> list[str]:
    length = chance.randint((len(words) + 1) // 2, len(words))
    start = chance.randint(0, len(words) - length)
    return words[start : start + length]
