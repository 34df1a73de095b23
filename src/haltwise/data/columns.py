"""Whether a table has a header, and which columns hold the text and the label: as named, or guessed if clear."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from haltwise.data.samples import Data, Need, as_list
from haltwise.inference.errors import HaltwiseError, suggest, warn
from haltwise.inference.progress import log

#: Each column's first values, by its name. A field of a nested record is named `outer.inner`.
Head = Mapping[str, Sequence[object]]

LONGEST_TITLE = 10
# In each list an earlier group of names wins outright; two names of one group are a tie, which the user settles.
TEXT_NAMES = (
    {"text", "texts", "sentence"},
    {"utterance", "review", "comment", "message", "content", "body", "tweet", "query", "question", "input", "document"},
)
LABEL_NAMES = ({"label", "labels"}, {"category", "class", "target", "intent", "sentiment", "topic", "y"})
SCORE_NAMES = {"score", "similarity", "similarityscore", "rating", "relevance"}
#: Where annotation tools keep their labels, as a list or a record.
ANNOTATION_NAMES = {"accept", "annotation", "cats"}
START_NAMES = ("start", "startoffset", "startchar", "begin")
TIME_NAMES = {"timestamp", "ts", "date", "datetime", "createdat", "updatedat"}
DATE = re.compile(r"\d{4}[-/]\d\d?[-/]\d|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{4}|[A-Za-z]{3,9} \d\d?, \d{4}")
#: Classes and grades are small numbers, and a text is more than a number behind a few letters.
LONG_NUMBER = re.compile(r"\d{4,}(\.0)?")
IDENTIFIER = re.compile(r"[A-Za-z_-]{0,8}\d[\d_-]*|[\da-f]{8}[\da-f-]{8,}")
#: Among fewer values than this, classes need not repeat.
ROWS_TO_REPEAT = 20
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
ALL_TEXT_NAMES = set[str]().union(*TEXT_NAMES, *PAIRS)
ALL_LABEL_NAMES = set[str]().union(*LABEL_NAMES)


def plain_name(name: str) -> str:
    """Strip a column's name of its case, spaces and separators."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_standard_name(name: str) -> bool:
    return plain_name(name) in TEXT_NAMES[0] | LABEL_NAMES[0]


def header_evidence(cells: Iterable[str], wanted: Sequence[str] = ()) -> int:
    """Score cells as column names: 2 for each wanted one, and 1 each for a usual text and label."""
    names = {plain_name(cell) for cell in cells}
    asked = names & {plain_name(name) for name in wanted if not name.isdecimal()}
    return 2 * len(asked) + bool(names & ALL_TEXT_NAMES) + bool(names & (ALL_LABEL_NAMES | SCORE_NAMES))


def has_header(rows: Sequence[Sequence[str]], wanted: Sequence[str], where: object) -> bool:
    """Tell whether the first of `rows` names the columns. In doubt, columns given by number say that it does not."""
    verdict = header_verdict(rows, wanted)
    top = rows[0]
    if verdict is not None:
        return verdict
    if any(name.isdecimal() for name in wanted):
        return False
    if any(" " in cell.strip() for cell in top):
        raise HaltwiseError(
            f"Expected a header or plain data in {where}, but its first row could be either: {_listed(top)}. If it is "
            "a header, pass --text with a column's name. If it is data, pass --text with a column's number, from 1."
        )
    warn(f"Reading {_listed(top)} as the header of {where}. If it is data, pass --text with a column's number.")
    return True


def header_verdict(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> bool | None:
    """Tell whether the first row is a header or data like the rows below it. Give None if it could be either."""
    top = [cell.strip() for cell in rows[0]]
    if header_evidence(top, wanted) > 1 or any(map(is_standard_name, top)):
        return True
    filled = [cell for cell in top if cell]
    if filled == [str(number) for number in range(len(filled))]:  # as pandas numbers columns
        return True
    below = [cells for cells in rows[1:] if cells != rows[0]]
    prose = []
    short = []
    for at, cell in enumerate(top):
        values = [cells[at].strip() for cells in below if cells[at].strip()]
        if cell and is_prose(values or [cell]):
            prose.append(cell)
        elif cell and values:
            short.append((cell, values))
    unique = [cell for cell, values in short if cell not in values]
    numeric = [cell for cell, values in short if all(re.search(r"\d", value) for value in values)]
    words = [_count_words(cell) for cell in prose or top]
    if any(map(_ends_in_text_name, prose)) or any(plain_name(cell) in ALL_LABEL_NAMES for cell in unique):
        return True
    if max(words) < 3 and any(map(_ends_in_text_name, unique)):
        return True
    if any(not re.search(r"\d", cell) for cell in numeric):  # a word above numbers: a name, or else a missing number
        return True if min(words) < 3 else None
    if len(unique) < len(short) or any(map(is_number, numeric)):  # a cell like those below it
        return None if prose and max(words) == 1 else False
    # A cell that is missing from a column of classes is that column's name, or else a rare class.
    heads_classes = any(_repeats(values) for _, values in short)
    if max(words) >= 3:
        return None if heads_classes else False
    return True if heads_classes or (max(words) == 1 and len(top) > 1) else None


def _ends_in_text_name(cell: str) -> bool:
    words = re.split(r"[\s_]+", cell)
    return plain_name(cell) in ALL_TEXT_NAMES or (len(words) == 2 and plain_name(words[1]) in ALL_TEXT_NAMES)


def by_number(name: str, names: Sequence[str]) -> str:
    """Find the column that `name` numbers from 1, unless it is a column's name or no such number."""
    is_place = name not in names and name.isdecimal() and 1 <= int(name) <= len(names)
    return names[int(name) - 1] if is_place else name


def choose_columns(
    head: Head, where: str, need: Need, text: Sequence[str], label: str | None
) -> tuple[list[str], str | None]:
    """Choose the one or two text columns and the label column."""
    if len(text) > 2:
        raise HaltwiseError(f"Expected one text column or a pair, but got {len(text)}. Pass --text at most twice.")
    need = "required" if need == "partial" else need
    names = list(head)
    texts = [named(name, names, where) for name in text]
    if need == "ignored":  # unused, so it need not exist; but it is never the text
        unused = plain_name(by_number(label or "label", names))
        target = next((name for name in names if plain_name(name) == unused), None)
    else:
        target = None if label is None else named(label, names, where)
    if target in texts and need != "ignored":
        raise HaltwiseError(f"Expected different columns for text and label, but both are {target!r}. Change one.")
    texts = texts or guess_text({name: head[name] for name in names if name != target})
    if not texts:
        raise _unclear("text", names, where, "Pass --text with its name or number (twice for pairs)")
    others = {name: head[name] for name in names if name not in texts}
    if need == "ignored":
        target = None
    elif target is None:
        any_name = need in ("required", "expected") or all(map(is_unnamed, names))
        target = _guess_label(others, where, any_name=any_name, inputs=head[texts[0]])
    if need != "ignored":
        refuse_spans({target: head[target]} if target else others, where)
    if target is None:
        check_unlabelled(head, texts, where, need)
    if not text or (target and not label):
        labels = f" and labels from {target!r}" if target else ""
        log.info("%s: reading text from %s%s.", where, " and ".join(map(repr, texts)), labels)
    return texts, target


def check_unlabelled(head: Head, inputs: Collection[str], where: str, need: Need) -> None:
    """Refuse a table with no clear label column if labels are required, or if they are expected and some may be."""
    doubtful = [name for name in head if name not in inputs and _may_hold_labels(name, head[name])]
    if need == "required" or (need == "expected" and doubtful):
        fix = "Pass --label with its name or number, or pass --no-labels"
        ranking = ". For queries with their documents, pass --output ranking" * (len(inputs) == 2)
        raise _unclear("label", list(head), where, fix + ranking)
    if need == "optional" and doubtful:
        warn(f"Reading {where} without labels. If they are in {_listed(doubtful)}, pass --label.")


def refuse_spans(head: Head, where: object) -> None:
    """Refuse entities that are given by their offsets, which would otherwise pass for classes or be ignored."""
    for name, cells in head.items():
        if span := next((each for cell in cells for each in _spans_in(as_list(cell) or [])), None):
            raise HaltwiseError(
                f"Expected classes or a tag for each word, but column {name!r} of {where} holds spans with offsets, "
                f"such as {span!r:.60}. Convert them to lists of tokens and ner_tags, name another column "
                "with --label, or pass --no-labels."
            )


def _spans_in(values: list[Data]) -> Iterator[Data]:
    for value in [values, *values]:
        match value:
            case [int(), int(), str()] | [str(), int(), int()]:
                yield value
            case dict() if isinstance(value.get(first_named(value, START_NAMES)), int):
                yield value


def refuse_ids(values: Sequence[object], name: str, where: object, need: Need) -> None:
    """Refuse a column that was taken for texts, if it holds nothing but identifiers."""
    # A few texts to predict may well be numbers.
    if (need != "ignored" or len(values) >= ROWS_TO_REPEAT) and are_ids(values):
        raise HaltwiseError(
            f"Expected texts in column {name!r} of {where}, but found ids such as {values[0]!r}. Join the texts to "
            "them or, if these are the texts, name the column with --text."
        )


def are_ids(values: Sequence[object]) -> bool:
    cells = {str(value).strip() for value in values if value not in ("", None)}
    return len(cells) > 1 and all(map(IDENTIFIER.fullmatch, cells))


def are_long_numbers(values: Iterable[object]) -> bool:
    """Tell whether most of the `values` are whole numbers too large to be classes or grades, as ids are."""
    found = [bool(LONG_NUMBER.fullmatch(str(value).strip())) for value in values if value not in ("", None)]
    return 2 * sum(found) > len(found)


def named(name: str, names: list[str], where: str) -> str:
    name = by_number(name, names)
    matches = [name] if name in names else [known for known in names if plain_name(known) == plain_name(name)]
    if len(matches) != 1:
        fix = f" Numbers go from 1 to {len(names)}." if name.lstrip("-").isdecimal() else suggest(name, names)
        raise HaltwiseError(f"Expected a column {name!r} in {where}, but its columns are {_listed(names)}.{fix}")
    return matches[0]


def first_named(names: Collection[str], usual: Sequence[str]) -> str | None:
    """Find the one of `names` that comes first among the `usual` plain names."""
    spelled = {plain_name(str(name)): name for name in reversed(list(names))}
    return next((spelled[name] for name in usual if name in spelled), None)


def _usual(names: Collection[str], groups: Sequence[set[str]]) -> list[str]:
    """Find the names in the first group that has any, or else the nested fields whose own name is in the very first."""
    for group in groups:
        if found := [name for name in names if plain_name(name) in group]:
            return found
    return [name for name in names if plain_name(name.rpartition(".")[2]) in groups[0]]


def guess_text(head: Head) -> list[str]:
    """Guess the text column or the pair, if that is clear."""
    spelled = {plain_name(name.rpartition(".")[2]): name for name in reversed(list(head))}
    for pair in PAIRS:
        if all(name in spelled for name in pair):
            return [spelled[name] for name in pair]
    others = [name for name in head if not _usual([name], LABEL_NAMES) and not is_id(name)]
    if len(head) == 1:
        return others
    prose = [name for name in others if is_prose(head[name])]
    if all(map(is_unnamed, head)):
        # Long names of classes are prose too, but few.
        found = [name for name in prose if 10 * len(set(map(str, head[name]))) > len(head[name])]
        return found if len(found) <= 2 else []
    found = _usual(head, TEXT_NAMES) or [name for name in prose if "." not in name and not is_unnamed(name)] or prose
    return found if len(found) == 1 else []


def usual_label(names: Collection[str], where: str, *, scores: bool) -> str | None:
    """Find the one of `names` that labels usually have. With `scores`, a score's name counts if there is no other."""
    found = _usual(names, LABEL_NAMES)
    if not found and scores:
        found = [name for name in names if plain_name(name) in SCORE_NAMES]
    if len(found) > 1:
        raise _unclear("label", found, where, "Name it with --label")
    return found[0] if found else None


def _guess_label(head: Head, where: str, *, any_name: bool, inputs: Sequence[object]) -> str | None:
    found = [name for name in head if name in ANNOTATION_NAMES and isinstance(head[name][0], list | dict)]
    if usual := usual_label(head, where, scores=not found):
        return usual
    others = [name for name in head if not is_id(name) and not _holds_times(name, head[name])]
    if not all(map(is_unnamed, head)):  # Among names, it must be the only other one.
        titled = [name for name in others if not is_unnamed(name) and name.rpartition(".")[0] not in head]
        others = titled if len(titled) == 1 else []
    if not found and any_name:
        found = [name for name in others if _could_label(head[name]) and not identifies(head[name], inputs)]
    return found[0] if len(found) == 1 else None


def identifies(values: Sequence[object], inputs: Sequence[object]) -> bool:
    """Tell whether `values` that repeat are ids all the same: long numbers, or one for each of the `inputs`."""
    pairs = {(str(value), str(each)) for value, each in zip(values, inputs, strict=True)}
    is_one_each = len(pairs) == len({value for value, _ in pairs}) == len({each for _, each in pairs})
    return are_long_numbers(values) or (is_one_each and 1 < len(pairs) <= len(values) / 2)


def _may_hold_labels(name: str, values: Sequence[object]) -> bool:
    """Tell whether a column is anything but times, ids that never repeat, or records, whose fields count singly."""
    filled = [value for value in values if value not in ("", None)]
    if _holds_times(name, filled) or (filled and all(isinstance(value, dict) for value in filled)):
        return False
    is_too_short = len(filled) < ROWS_TO_REPEAT and not is_id(name)
    return is_too_short or _could_label(filled) or any(as_list(value) is not None for value in filled)


def _holds_times(name: str, values: Sequence[object]) -> bool:
    cells = [str(value) for value in values if value not in ("", None)]
    return plain_name(name) in TIME_NAMES or (bool(cells) and all(map(DATE.match, cells)))


def _could_label(values: Sequence[object]) -> bool:
    """Tell whether values could be labels. Classes repeat and scores have decimals, while ids do neither."""
    cells = [str(value) for value in values if value not in ("", None)]
    return _repeats(cells) or (all(map(is_number, cells)) and any(re.search("[.,]", cell) for cell in cells))


def _repeats(values: Sequence[str]) -> bool:
    return len(set(values)) < len(values)


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", cell.strip()) is not None


def is_unnamed(name: str) -> bool:
    return re.fullmatch(r"(column )?\d+", name) is not None


def is_id(name: str) -> bool:
    return re.fullmatch(r"(?i:(.*[ ._-])?((q|p|g?u|uu|doc)?id|idx|index)|unnamed.*)|.*[a-z]I[Dd]", name) is not None


def _count_words(text: str) -> int:
    """Estimate a text's words, also in Thai, Chinese and Japanese, which put no spaces between them."""
    return len(text.split()) + len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", text)) // 3


def is_prose(values: Sequence[object]) -> bool:
    return sum(_count_words(value) for value in values if isinstance(value, str)) >= 3 * max(len(values), 1)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")


def _unclear(role: str, names: Sequence[str], where: str, fix: str) -> HaltwiseError:
    return HaltwiseError(f"Expected one clear {role} column in {where}, but found {_listed(names) or 'none'}. {fix}.")
