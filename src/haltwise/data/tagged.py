"""Texts with a tag for each word: in the columns of a CoNLL file, or as lists in a table."""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby, islice

from haltwise.data.columns import first_named
from haltwise.data.samples import TAG, Data, Need, Samples, Tags, as_list, is_missing
from haltwise.data.textfiles import TextFile
from haltwise.inference.errors import HaltwiseError

#: Beside those of tables.
EXTENSIONS = (".conll", ".bio", ".iob", ".iob2", ".train", ".testa", ".testb")
WORD_NAMES = ("tokens", "words")
TAG_NAMES = ("nertags", "ner", "tags", "labels", "label")
LINES_TO_GUESS_FROM = 200
LONGEST_LINE = 1000
#: A file is in columns if this share of its lines end in a tag.
TAGGED_LINES = 0.8

Sentence = tuple[int, Mapping[str, Data]]


def conll_separator(file: TextFile) -> str | None:
    """What parts a word from its tag, if the file has a word on each line."""
    top = [line[:LONGEST_LINE] for _, line in islice(file.filled_lines(), LINES_TO_GUESS_FROM)]
    for separator in " ,;":
        rows = [cells for line in top if (cells := _cells(line, separator)) and not _is_comment(cells)]
        tags = [cells[-1] for cells in rows if len(cells) > 1 and TAG.fullmatch(cells[-1])]
        are_words = sum(" " not in cells[0] and len(cells) <= 10 for cells in rows) >= TAGGED_LINES * len(rows)
        if "O" in tags and len(tags) >= TAGGED_LINES * len(rows) and are_words:
            return separator
    return None


def conll_rows(file: TextFile, separator: str) -> Iterator[Sentence]:
    """A blank line ends a sentence. The word is in the first column that is no count, and the tag in the last."""
    lines = ((at, _cells(line, separator)) for at, line in enumerate(file.lines(), 1))
    has_begun = False
    for is_filled, group in groupby(lines, lambda line: bool(line[1])):
        rows = [(at, cells) for at, cells in group if is_filled and not _is_comment(cells)]
        while rows and not has_begun and not TAG.fullmatch(rows[0][1][-1]):  # A title or a header.
            del rows[0]
        if not rows:
            continue
        has_begun = True
        for at, cells in rows:
            if len(cells) < 2 or not TAG.fullmatch(cells[-1]):
                raise HaltwiseError(
                    f"Expected a word and a tag such as O or B-PER on line {at} of {file.path}, but found "
                    f"{' '.join(cells)[:60]!r}. Mend the line."
                )
        is_counted = all(len(cells) > 2 and cells[0] == str(count) for count, (_, cells) in enumerate(rows, 1))
        words = [cells[is_counted] for _, cells in rows]
        yield rows[0][0], {"tokens": words, "ner_tags": [cells[-1] for _, cells in rows]}


def _cells(line: str, separator: str) -> list[str]:
    cells = line.split() if separator == " " else next(csv.reader([line[:LONGEST_LINE]], delimiter=separator), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0] == "-DOCSTART-" or (cells[0].startswith("#") and not TAG.fullmatch(cells[-1]))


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
        is_wanted = tags is not None and need in ("required", "optional")
        if tokens is None or (is_wanted if own is None else len(own) != len(tokens)):
            raise HaltwiseError(
                f"Expected a list of words with a tag for each at {where.format(at)}, but found "
                f"{len(tokens or ())} words and {len(own or ())} tags. Mend or remove it."
            )
        texts.append(" ".join("".join(str(token).split()) or "_" for token in tokens))
        labels.append(None if own is None else Tags(map(str, own)))
    return Samples("text", texts, None if tags is None else labels, {"text": texts})
