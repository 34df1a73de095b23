"""Files in the manner of CoNLL, which have a word on each line and its tags in further columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from statistics import multimode

from haltwise.data.archives import extension
from haltwise.data.columns import LONGEST_TITLE, plain_name
from haltwise.data.samples import TAG
from haltwise.data.textfiles import Record, TextFile, trimmed
from haltwise.inference.errors import HaltwiseError, warn

#: Beside those of tables.
EXTENSIONS = (".conll", ".bio", ".bmes", ".iob", ".iob2", ".train", ".testa", ".testb")
WORD_NAMES = {"word", "words", "token", "tokens", "form", "text"}
TAG_NAMES = {"tag", "tags", "ner", "nertag", "nertags", "label", "labels", "entity", "bio", "iob"}
SENTENCE_ID = re.compile(r"sent(?!iment|ence[12ab]$).*")
LINES_TO_GUESS_FROM = 200
LONGEST_LINE = 1000
MOST_CELLS = 10
#: A file is in columns if this share of its lines fit them.
MOST_LINES = 0.8


@dataclass(frozen=True)
class Conll:
    """The columns of such a file, counted from 0. Tags in the last one are at -1, so that lines may vary in width."""

    file: TextFile
    separator: str
    width: int
    header_line: int
    word: int
    tag: int
    #: That of the sentences' ids, if there is one.
    sentence: int | None

    @classmethod
    def detect(cls, file: TextFile, text: str | None, label: str | None, output: str | None) -> "Conll | None":
        """Find the layout of `file`, or None if it is of another kind. `text` and `label` are the user's columns."""
        lines = list(islice(file.lines(), LINES_TO_GUESS_FROM))
        is_named = extension(file.path) in EXTENSIONS
        for separator in "\t ,;":
            top = [(at, _cells(line, separator)) for at, line in enumerate(lines, 1)]
            rows = [cells for _, cells in top if cells and not cells[0].startswith(("#", "-DOCSTART-"))]
            width = max(multimode(map(len, rows)), default=0)
            if width < 2 or not _most([len(" ".join(cells).split()) <= MOST_CELLS for cells in rows]):
                continue
            header_line, header = _header(top, width, [text, label])
            rows = rows[rows.index(header) + 1 :] if header in rows else rows
            word, sentence = _word_and_sentence(header, rows)
            are_words = _most([len(cells) == width and " " not in cells[word] for cells in rows])
            filled = "".join("x" if cells else " " for _, cells in top[header_line:])
            has_gaps = "x " in (filled if is_named else filled.rstrip())  # A table may end in blank lines too.
            # Texts without spaces look like words, and a class may be called O.
            is_table = output not in (None, "tokens") or (bool(header) and plain_name(header[word]) == "sentence")
            has_sentences = are_words and (is_named or (not is_table and (has_gaps or sentence is not None)))

            others = [at for at in range(word + 1, width - 1) if are_words and at != sentence]
            columns = {at: [cells[at] if len(cells) > max(at, 1) else "" for cells in rows] for at in (*others, -1)}
            found = [at for at, tags in columns.items() if "O" in tags and _most(list(map(_is_tag, tags)))]
            found = [at for at in found if has_sentences or any(map(_is_tag, set(columns[at]) - {"O"}))]
            if not found and has_sentences:  # Without prefixes, tags show by O or by what the user said of the file.
                found = [at for at, tags in columns.items() if 2 * tags.count("O") >= len(tags)]
                found = found or [-1] * (has_gaps and (is_named or bool(label and output == "tokens")))
            if not found:
                continue
            given, tag = (_place(name, header, width) for name in (text, label))
            word = word if given is None else given
            # CoNLL-2003 has its phrases beside its entities.
            rivals = [at % width + 1 for at in found if {"B-NP", "I-NP"}.isdisjoint(columns[at])]
            if tag is None and len(rivals) > 1:
                warn(f"The columns {rivals} of {file.path} hold tags. The last is read, unless you pass --label.")
            return cls(file, separator, width, header_line, word, found[-1] if tag is None else tag, sentence)
        return None

    def sentences(self, names: Sequence[str]) -> Iterator[tuple[int, Mapping[str, list[str]]]]:
        """Yield the words and tags of each sentence under those two `names`. It ends at a blank line or a new id."""
        tags = (self._tag(cells) for _, cells in self._lines() if cells)
        entities = Counter(_is_tag(tag) for tag in tags if tag != "O")
        has_prefixes = entities[True] >= entities[False]
        sentence = self.sentence
        rows: list[Record] = []
        for at, cells in chain(self._lines(), [(0, [])]):
            tag = self._tag(cells)
            if cells and not (_is_tag(tag) if has_prefixes else tag and len(cells) >= self.width):
                raise HaltwiseError(
                    f"Expected a word and a tag such as O or {'B-' * has_prefixes}PER on line {at} of "
                    f"{self.file.path}, but found {' '.join(cells)[:60]!r}. Mend or remove the line."
                )
            if rows and (not cells or (sentence is not None and cells[sentence] not in ("", rows[0][1][sentence]))):
                columns = [row[self.word] for _, row in rows], [self._tag(row) for _, row in rows]
                yield rows[0][0], dict(zip(names, columns, strict=True))
                rows = []
            rows += [(at, cells)] if cells else []

    def _tag(self, cells: Sequence[str]) -> str:
        """Give the line's tag, or an empty text if the line is too short to have one."""
        needed = max(self.word + (self.tag == -1), self.tag, self.sentence or 0)
        return cells[self.tag] if len(cells) > needed else ""

    def _lines(self) -> Iterator[Record]:
        """Yield the lines below any header, apart from comments."""
        for at, line in islice(enumerate(self.file.lines(), 1), self.header_line, None):
            cells = _cells(line, self.separator)
            if cells[:1] != ["-DOCSTART-"] and not (line.startswith("#") and self._is_comment(line, cells)):
                yield at, cells

    def _is_comment(self, line: str, cells: Sequence[str]) -> bool:
        """Tell whether a line that starts with # is a comment. A word may start so too."""
        if re.match(r"# +\w+ ?= ", line):
            return True
        if len(cells) == self.width:
            return line[1] in " #" and not any(map(_is_tag, cells))
        return not _is_tag(self._tag(cells))


def _header(top: Sequence[Record], width: int, wanted: Sequence[str | None]) -> Record:
    """Find the line that names the columns. Any other above the first tag is a word, whose tag may be misspelt."""
    known = WORD_NAMES | TAG_NAMES | {plain_name(name) for name in wanted if name and not name.isdecimal()}
    for at, cells in top[: LONGEST_TITLE + 1]:
        if any(map(_is_tag, cells[1:])):
            break
        if len(cells) == width and not cells[0].startswith("#") and known & set(map(plain_name, cells)):
            return at, cells
    return 0, []


def _word_and_sentence(header: Sequence[str], rows: Sequence[Sequence[str]]) -> tuple[int, int | None]:
    """Find the column of the words, and that of the sentences' ids if there is one."""
    names = [plain_name(name).strip("#") for name in header[:-1]]
    word = next((at for at, name in enumerate(names) if name in WORD_NAMES), None)
    sentence = next((at for at, name in enumerate(names) if SENTENCE_ID.fullmatch(name) and at != (word or 0)), None)
    firsts = [cells[0] for cells in rows if len(cells) > 2 and cells[0].isdecimal()]
    if word is not None or len(firsts) < MOST_LINES * len(rows):
        return word or 0, sentence
    # Numbers in the first column count the words, unless they repeat.
    return 1, 0 if 2 * sum(a == b for a, b in pairwise(firsts)) >= len(firsts) else None


def _place(name: str | None, header: Sequence[str], width: int) -> int | None:
    """Find the column that the user named, or numbered from 1."""
    names = list(map(plain_name, header))
    if name and plain_name(name) in names:
        return names.index(plain_name(name))
    if name is None or name in ("tokens", "ner_tags"):
        return None
    if name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    raise HaltwiseError(
        f"Expected a column of the tagged words, by its number from 1 to {width}"
        f"{f' or among {header}' * bool(header)}, but got {name!r}."
    )


def _cells(line: str, separator: str) -> list[str]:
    """Split a line. A blank one has no cells at all."""
    line = line[:LONGEST_LINE]
    parts = (
        next(csv.reader([line], delimiter=separator), [])
        if separator in ",;"
        else line.split(separator.strip(" ") or None)
    )
    return list(trimmed([cell.strip() for cell in parts]))


def _is_tag(cell: str) -> bool:
    return TAG.fullmatch(cell) is not None


def _most(truths: Sequence[bool]) -> bool:
    return bool(truths) and sum(truths) >= MOST_LINES * len(truths)
