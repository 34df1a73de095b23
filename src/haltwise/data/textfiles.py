"""Files of text as people save them: their encoding and, for CSV and TSV, their separator and kind of quoting.

`csv.Sniffer` is not used: it takes letters and apostrophes in prose for separators and quotes.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import chardet

from haltwise.data.archives import extension, open_bytes
from haltwise.data.columns import LONGEST_TITLE, header_evidence, is_standard_name
from haltwise.inference.errors import HaltwiseError, first_line, warn

Record = tuple[int, list[str]]  # the line on which it starts, and its cells

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
#: Those of other scripts, which would pass for Windows-1252. They are too alike to be read unnamed.
OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5hkscs")
NAME_THE_ENCODING = "Name its encoding with --encoding, or save it as UTF-8."
LONGEST_FIELD = 1 << 24
RECORDS_TO_SNIFF = 100


@dataclass(frozen=True)
class TextFile:
    """A file of text and its encoding. It is read afresh at each pass, in constant memory."""

    path: Path
    encoding: str

    @classmethod
    def open(cls, path: Path, encoding: str | None) -> "TextFile":
        return cls(path, encoding or _detect_encoding(path))

    def lines(self) -> Iterator[str]:
        """Yield the file's lines, with every kind of line ending turned into a line feed."""
        with open_bytes(self.path) as file, io.TextIOWrapper(file, self.encoding) as lines:
            try:
                for line in lines:
                    yield line.lstrip("\ufeff")  # files joined end to end carry a mark at each seam
            except UnicodeError as error:
                raise HaltwiseError(
                    f"Expected {self.path} to be {self.encoding} text, but it uses another encoding or a mixture "
                    f"({first_line(error)}). {NAME_THE_ENCODING}"
                ) from error

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and content of each line that is not blank."""
        return ((number, line.removesuffix("\n")) for number, line in enumerate(self.lines(), 1) if line.strip())


def check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError) as error:
        raise HaltwiseError(
            f"Expected the name of a text encoding, but got {name!r}. Pass --encoding a name that Python knows, such "
            "as utf-8, cp1251, shift_jis or gbk."
        ) from error


def _detect_encoding(path: Path) -> str:
    """Have chardet find which of `ENCODINGS` a file is in. Windows-1252 looks like its kin, so it warns."""
    with open_bytes(path) as file:
        # Plain ASCII fits either of UTF-8 and Windows-1252, and the first accent may be on the last line.
        blocks = (block for block in iter(partial(file.read, 4096), b"") if not block.isascii() or b"\0" in block)
        sample = b"".join(islice(blocks, 64))
    found = chardet.detect(
        sample, include_encodings=ENCODINGS + OTHER_SCRIPTS, no_match_encoding=None, compat_names=False
    )
    encoding = found["encoding"]
    if encoding is None or encoding in OTHER_SCRIPTS:
        raise HaltwiseError(
            f"Expected {path} to be UTF-8, UTF-16, UTF-32 or Windows-1252 text, but it is binary, or uses another "
            f"encoding or a mixture. {NAME_THE_ENCODING}"
        )
    if encoding == "cp1252" and (accent := re.search(rb".{0,20}[\x80-\xff].{0,20}", sample)):
        excerpt = accent[0].decode(encoding, "replace")
        warn(f"Reading {path} as Windows-1252, as in {excerpt!r}. If that is garbled, pass --encoding.")
    return encoding


@dataclass(frozen=True)
class Delimited:
    """One way of reading a file. `top` is its first record below any title: the header, if it has one."""

    file: TextFile
    separator: str
    quoted: bool = True
    top_line: int = 0
    top: tuple[str, ...] = ()

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        """Yield every record that is not blank, title and header included."""
        last = ""

        def lines() -> Iterator[str]:
            nonlocal last
            for last in self.file.lines():  # noqa: UP028
                yield last

        reader = csv.reader(
            lines(),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=any(name.startswith(" ") for name in trimmed(self.top)[1:]),
            strict=strict,
        )
        start = 1
        try:
            for cells in reader:
                # In a single column, "" is an empty text and not a blank line.
                if any(map(str.strip, cells)) or (len(cells) == 1 and '"' in last):
                    yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise HaltwiseError(
                f"Could not read the row on line {start} of {self.file.path} ({error}). Expected fields of at most "
                f'{LONGEST_FIELD:,} characters, with quotes that close, and "" for a quote inside quotes.'
            ) from error

    def rows(self) -> Iterator[Record]:
        """Yield the records from `top` on, each as wide as it."""
        named = len(trimmed(self.top))
        width = len(self.top)
        for line, cells in self.records():
            if line < self.top_line:
                continue
            if not _fits(cells, named, width):
                raise HaltwiseError(
                    f"Expected {width} fields on line {line} of {self.file.path}, as on line {self.top_line}, but "
                    f"found {len(cells)}: {self.separator.join(cells)[:80]!r}. Mend the line, and put quotes around "
                    f"any field that holds {self.separator!r} or a line break."
                )
            yield line, cells[:width] + [""] * (width - len(cells))

    def count(self) -> int:
        return sum(1 for _ in self.rows())


def sniff(file: TextFile, wanted: Sequence[str]) -> Delimited:
    """Find the way to read `file`. `wanted` are column names that the user gave."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))
    separators = "\t,;|" if extension(file.path) in (".tsv", ".tab", ".txt") else ",;\t|"
    ways = [Delimited(file, separator) for separator in separators]
    ways.append(Delimited(file, "\t", quoted=False))
    _, way = max((_with_top(way, wanted) for way in ways), key=lambda found: found[0])
    if not trimmed(way.top):
        way.count()  # It may be unreadable rather than empty.
        raise HaltwiseError(f"Expected rows in {file.path}, but it is empty. Check the path.")
    if way.separator != "\t":
        return way
    if len(trimmed(way.top)) > 1:
        return _settle_quotes(way, wanted)
    with suppress(HaltwiseError):
        way.count()
        return way
    return replace(way, quoted=False)


def _with_top(way: Delimited, wanted: Sequence[str]) -> tuple[tuple[float, ...], Delimited]:
    """Score how well `way` explains the file's first records, and give `way` with its `top`."""
    head: list[Record] = []
    with suppress(HaltwiseError):  # the full pass reports it, if this way is chosen
        head.extend(islice(way.records(strict=False), RECORDS_TO_SNIFF))
    if not head:
        return (), way
    titles = _count_titles(head, wanted)
    line, top = head[titles]
    named = len(trimmed(top))
    fits = [_fits(cells, named, len(top)) for _, cells in head[titles + 1 :]]
    fitting = sum(fits) / len(fits) if fits else 1
    score = (header_evidence(top, wanted), named > 1 and (titles == 0 or fitting == 1), fitting)
    return score, replace(way, top_line=line, top=tuple(top))


def _count_titles(head: list[Record], wanted: Sequence[str]) -> int:
    rows = [cells for _, cells in head]
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    # A title fills the first cell alone, or is narrower than the table.
    first = next((at for at, cells in enumerate(rows) if len(trimmed(cells)) > 1 and len(cells) >= width), 0)
    if width == 1 or first > LONGEST_TITLE:
        first = 0
    evidence = [header_evidence(cells, wanted) for cells in rows[: LONGEST_TITLE + 1]]
    # Below that row, one usual name may be data, such as the class "question". It takes more to move the header.
    for at in range(first + 1, len(evidence)):
        is_below_gap = head[at][0] > head[at - 1][0] + 1
        heads_lone_column = width == len(rows[at]) == 1 and (is_below_gap or is_standard_name(rows[at][0]))
        is_below_groups = len(trimmed(rows[at])) > len(trimmed(rows[first])) and any(map(is_standard_name, rows[at]))
        if evidence[at] == 1 and not (heads_lone_column or is_below_groups):
            evidence[at] = 0
    return evidence.index(max(evidence)) if max(evidence) > evidence[first] else first


def _settle_quotes(way: Delimited, wanted: Sequence[str]) -> Delimited:
    """Decide whether a TSV file's quotes are syntax or plain characters. Only the whole file can tell."""
    _, quoted = _with_top(replace(way, quoted=True), wanted)
    _, bare = _with_top(replace(way, quoted=False), wanted)
    counts: dict[Delimited, int] = {}
    errors = []
    for option in (quoted, bare):
        try:
            counts[option] = option.count()
        except HaltwiseError as error:
            errors.append(error)
    if not counts:
        raise errors[0 if way.quoted else 1]
    if len(counts) == 2 and counts[bare] > counts[quoted] and bare.top == quoted.top and not _escapes(quoted):
        # Every line is a whole row, so the quotes that would join lines are most likely part of the text.
        warn(
            f"{way.file.path} has {counts[bare]} rows if its quotes are plain characters, which is how it was read, "
            f"and {counts[quoted]} if they enclose fields, counting any header. Save it as CSV if that is wrong."
        )
        return bare
    return next(iter(counts))


def _escapes(quoted: Delimited) -> bool:
    """Tell whether a field of several lines doubles its inner quotes, as only a program that quotes would."""
    return any("\n" in cell and '"' in cell for _, cells in quoted.rows() for cell in cells)


def trimmed(cells: Sequence[str]) -> Sequence[str]:
    """Drop the empty cells that spreadsheets leave at the end of a row."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]


def _fits(cells: list[str], named: int, width: int) -> bool:
    return len(cells) >= named and not any(map(str.strip, cells[width:]))
