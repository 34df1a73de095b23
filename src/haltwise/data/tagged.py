"""Texts with a tag for each word: in the columns of a CoNLL file, or as lists in a table."""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise

from haltwise.data.columns import first_named, plain_name
from haltwise.data.samples import TAG, Data, Need, Samples, Tags, as_list, is_missing
from haltwise.data.textfiles import TextFile, trimmed
from haltwise.inference.entities import GivenWords
from haltwise.inference.errors import HaltwiseError

#: Beside those of tables.
EXTENSIONS = (".conll", ".bio", ".iob", ".iob2", ".train", ".testa", ".testb")
WORD_NAMES = ("tokens", "words")
TAG_NAMES = ("nertags", "ner", "tags", "labels", "label")
LINES_TO_GUESS_FROM = 200
LONGEST_LINE = 1000
MOST_CELLS = 10
#: A file is in columns if this share of its lines end in a tag.
TAGGED_LINES = 0.8

Sentence = tuple[int, Mapping[str, Data]]


def conll_separator(file: TextFile) -> str | None:
    """What parts a word from its tag, if the file has a word on each line."""
    top = [line for _, line in islice(file.filled_lines(), LINES_TO_GUESS_FROM)]
    for separator in "\t ,;":
        rows = [cells for line in top if (cells := _cells(line, separator)) and not _is_comment(cells)]
        tags = [cells[-1] for cells in rows if len(cells) > 1 and TAG.fullmatch(cells[-1])]
        are_short = sum(len(" ".join(cells).split()) <= MOST_CELLS for cells in rows) >= TAGGED_LINES * len(rows)
        if "O" in tags and len(tags) >= TAGGED_LINES * len(rows) and are_short:
            return separator
    return None


def conll_rows(file: TextFile, separator: str) -> Iterator[Sentence]:
    """The tag is in the last column. A sentence ends at a blank line, or where a column of sentences' ids changes."""
    lines = ((at, _cells(line, separator)) for at, line in enumerate(file.lines(), 1))
    lines = ((at, cells) for at, cells in lines if not (cells and _is_comment(cells)))
    top = list(islice(lines, LINES_TO_GUESS_FROM))
    start = next(place for place, (_, cells) in enumerate(top) if len(cells) > 1 and TAG.fullmatch(cells[-1]))
    header = next((cells for _, cells in reversed(top[:start]) if len(cells) == len(top[start][1])), [])
    word, sentence = _layout(header, [cells for _, cells in top[start:] if cells])

    rows: list[tuple[int, list[str]]] = []
    for at, cells in chain(top[start:], lines, [(0, [])]):
        if cells and not (len(cells) > max(word + 1, sentence or 0) and TAG.fullmatch(cells[-1])):
            raise HaltwiseError(
                f"Expected a word and a tag such as O or B-PER on line {at} of {file.path}, but found "
                f"{' '.join(cells)[:60]!r}. Mend the line."
            )
        if rows and (not cells or (sentence is not None and cells[sentence] not in ("", rows[0][1][sentence]))):
            yield rows[0][0], {"tokens": [row[word] for _, row in rows], "ner_tags": [row[-1] for _, row in rows]}
            rows = []
        rows += [(at, cells)] if cells else []


def _layout(header: Sequence[str], top: Sequence[Sequence[str]]) -> tuple[int, int | None]:
    """The column of the words, and that of the sentences' ids if there is one."""
    names = [plain_name(name).strip("#") for name in header[:-1]]
    word = next((at for at, name in enumerate(names) if name in ("word", "words", "token", "tokens", "form")), None)
    sentence = next((at for at, name in enumerate(names) if name.startswith("sent") and at != word), None)
    firsts = [cells[0] for cells in top if len(cells) > 2]
    if word is not None or len(firsts) < len(top) or not all(first.isdecimal() for first in firsts):
        return word or 0, sentence
    # Numbers in the first column count the words, unless they repeat.
    return 1, 0 if 2 * sum(a == b for a, b in pairwise(firsts)) >= len(firsts) else None


def _cells(line: str, separator: str) -> list[str]:
    """None at all for a blank line."""
    line = line[:LONGEST_LINE]
    parts = (
        next(csv.reader([line], delimiter=separator), [])
        if separator in ",;"
        else line.split(separator.strip(" ") or None)
    )
    return list(trimmed([cell.strip() for cell in parts]))


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0] == "-DOCSTART-" or (cells[0].startswith("#") and not TAG.fullmatch(cells[-1]))


def are_words(top: Sequence[Mapping[str, Data]], words: str, tags: str | None, was_named: bool) -> bool:
    """Whether the column `words` of these first rows is the input. Beside one of texts, it needs its tags."""
    lists = [as_list(row.get(words)) for row in top]
    if not any(lists) or None in lists:
        return False
    if was_named or not first_named(top[0], ["text", "texts", "sentence"]):
        return True
    return all(len(own or ()) == len(as_list(row.get(tags or "")) or ()) for own, row in zip(lists, top, strict=True))


def word_column(names: Collection[str]) -> str | None:
    return first_named(names, WORD_NAMES)


def tagged_samples(rows: Sequence[Sentence], words: str, tags: str | None, need: Need, where: str) -> Samples:
    """Each text is its words with spaces between them."""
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
        texts.append(GivenWords(" ".join("".join(str(token).split()) or "_" for token in tokens)))
        labels.append(None if own is None else Tags(map(str, own)))
    return Samples("text", texts, None if tags is None else labels, {"text": texts})
