"""Which columns hold the text and the label: as the user names them, or guessed where that is clear."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from haltwise.data.samples import Need
from haltwise.inference.errors import HaltwiseError, suggest
from haltwise.inference.progress import log

# In each list an earlier group of names wins outright; two names of one group are a tie, which the user settles.
TEXT_NAMES = (
    {"text", "texts", "sentence"},
    {"utterance", "review", "comment", "message", "content", "body", "tweet", "query", "question", "input", "document"},
)
LABEL_NAMES = ({"label", "labels"}, {"category", "class", "target", "intent", "sentiment", "topic", "y"})
PAIRS = (
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
)


def plain(name: str) -> str:
    """A column's name without its case, spaces and separators."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def header_evidence(cells: Sequence[str], wanted: Sequence[str]) -> int:
    """How strongly a row's cells look like column names: 2 for each wanted one, 1 each for a usual text and label."""
    names = {plain(cell) for cell in cells}
    usual = (set().union(*TEXT_NAMES, *PAIRS), set().union(*LABEL_NAMES))
    return 2 * len(names & {plain(name) for name in wanted}) + sum(bool(names & group) for group in usual)


def choose_columns(
    head: Mapping[str, Sequence[Any]], where: str, need: Need, text: Sequence[str], label: str | None
) -> tuple[list[str], str | None]:
    """The one or two text columns and the label column, given each column's first values."""
    if len(text) > 2:
        raise HaltwiseError(f"Expected one text column or a pair, but got {len(text)}. Pass --text at most twice.")
    texts = [_named(name, list(head), where) for name in text]
    if need == "ignored":  # unused, so it need not exist; but it is never the text
        target = next((name for name in head if plain(name) == plain(label or "label")), None)
    else:
        target = None if label is None else _named(label, list(head), where)
    if target in texts and need != "ignored":
        raise HaltwiseError(f"Expected different columns for text and label, but both are {target!r}. Change one.")
    texts = texts or _guess_text({name: head[name] for name in head if name != target})
    if not texts:
        raise _unclear("text", head, where, "Name it with --text (twice for pairs)")
    if need == "ignored":
        target = None
    elif target is None:
        target = guess_label({name: head[name] for name in head if name not in texts}, need, where)
    if target is None and need == "required":
        raise _unclear("label", head, where, "Name it with --label, or pass --no-labels")
    if not text or (target and not label):
        labels = f" and labels from {target!r}" if target else ""
        log.info("%s: reading text from %s%s.", where, " and ".join(map(repr, texts)), labels)
    return texts, target


def _named(name: str, names: list[str], where: str) -> str:
    matches = [name] if name in names else [known for known in names if plain(known) == plain(name)]
    if len(matches) != 1:
        raise HaltwiseError(
            f"Expected a column {name!r} in {where}, but its columns are {_listed(names)}.{suggest(name, names)}"
        )
    return matches[0]


def _usual(names: Sequence[str], groups: Sequence[set[str]]) -> list[str]:
    return next(filter(None, ([name for name in names if plain(name) in group] for group in groups)), [])


def _guess_text(head: Mapping[str, Sequence[Any]]) -> list[str]:
    spelled = {plain(name): name for name in head}
    for pair in PAIRS:
        if all(name in spelled for name in pair):
            return [spelled[name] for name in pair]
    found = _usual(list(head), TEXT_NAMES)
    if not found:
        # A sentence or a number for a name is the first row of a file without a header.
        named = [name for name in head if re.fullmatch(r"[^\W\d]\w*([ -]\w+)?", name)]
        named = [name for name in named if not _usual([name], LABEL_NAMES) and not _is_id(name)]
        if len(head) == 1:
            found = [name for name in named if " " not in name or _is_prose(head[name])]
        elif not any(name in map(str, values) for name, values in head.items()):
            found = [name for name in head if _is_prose(head[name])]
            found = found if set(found) <= set(named) else []
    return found if len(found) == 1 else []


def guess_label(head: Mapping[str, Sequence[Any]], need: Need, where: str) -> str | None:
    found = _usual(list(head), LABEL_NAMES)
    if len(found) > 1:
        raise _unclear("label", found, where, "Name it with --label")
    if not found and need == "required":
        others = [name for name in head if not _is_id(name)]
        if len(others) == 1 and len(set(values := list(map(str, head[others[0]])))) < len(values):
            found = others
    return found[0] if found else None


def _is_id(name: str) -> bool:
    return re.fullmatch(r"(.*[ _-])?(id|idx|index)|column \d+|unnamed.*", name.lower()) is not None


def _is_prose(values: Sequence[Any]) -> bool:
    return sum(len(value.split()) for value in values if isinstance(value, str)) >= 3 * max(len(values), 1)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")


def _unclear(role: str, names: Mapping[str, Any] | Sequence[str], where: str, fix: str) -> HaltwiseError:
    return HaltwiseError(
        f"Expected one clear {role} column in {where}, but found {_listed(list(names))}. {fix}. "
        "If that is a row of data, add a header above it."
    )
