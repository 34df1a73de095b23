"""CSV and TSV as people save them: finding the separator, the header and the kind of quoting.

`csv.Sniffer` is not used: it takes letters and apostrophes in prose for separators and quotes.
"""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from haltwise.data.columns import header_evidence
from haltwise.data.opening import extension, find_encoding, read_lines
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log

Record = tuple[int, list[str]]  # the line on which it starts, and its cells

LONGEST_FIELD = 1 << 24
RECORDS_TO_SNIFF = 100
LONGEST_TITLE = 10


@dataclass(frozen=True)
class Delimited:
    """One way of reading a file."""

    path: Path
    encoding: str
    separator: str
    quoted: bool = True
    header_line: int = 0
    header: tuple[str, ...] = ()

    def records(self, *, strict: bool = True) -> Iterator[Record]:
        """Every record that is not blank, title and header included."""
        last = ""

        def lines() -> Iterator[str]:
            nonlocal last
            for last in read_lines(self.path, self.encoding):  # noqa: UP028
                yield last

        reader = csv.reader(
            lines(),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=any(name.startswith(" ") for name in self.header[1:]),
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
                f"Could not read the row on line {start} of {self.path} ({error}). Expected fields of at most "
                f'{LONGEST_FIELD:,} characters, with quotes that close, and "" for a quote inside quotes.'
            ) from error

    def rows(self) -> Iterator[Record]:
        """The records below the header, each as wide as it."""
        width = len(self.header)
        for line, cells in self.records():
            if line <= self.header_line or (width > 1 and tuple(cells[:width]) == self.header):
                continue  # files joined end to end repeat their header
            if not _fits(cells, width):
                raise HaltwiseError(
                    f"Expected {width} fields on line {line} of {self.path}, as in its header, but found {len(cells)}: "
                    f"{self.separator.join(cells)[:80]!r}. Mend the line, and put quotes around any field that holds "
                    f"{self.separator!r} or a line break."
                )
            yield line, cells[:width]

    def count(self) -> int:
        return sum(1 for _ in self.rows())


def sniff(path: Path, wanted: Sequence[str]) -> Delimited:
    """The way to read `path`, checked against every row. `wanted` are column names that the user gave."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))
    encoding = find_encoding(path)
    separators = "\t,;|" if extension(path) in (".tsv", ".tab") else ",;\t|"
    ways = [Delimited(path, encoding, separator) for separator in separators]
    ways.append(Delimited(path, encoding, "\t", quoted=False))
    _, way, titles = max((_with_header(way, wanted) for way in ways), key=lambda found: found[0])
    if not way.header:
        raise HaltwiseError(f"Expected a header and rows in {path}, but it is empty. Check the path.")
    if titles:
        log.info("%s: the header is on line %d; skipping what is above it.", path.name, way.header_line)
    if way.separator == "\t" and len(way.header) > 1:
        return _settle_quotes(way, wanted)
    try:
        way.count()
    except HaltwiseError:
        if way.separator != "\t":
            raise
        way = replace(way, quoted=False)
        way.count()
    return way


def _with_header(way: Delimited, wanted: Sequence[str]) -> tuple[tuple[float, ...], Delimited, int]:
    """How well `way` explains the file's first records, `way` with its header, and the count of title rows."""
    head: list[Record] = []
    with suppress(HaltwiseError):  # the full pass reports it, if this way is chosen
        head.extend(islice(way.records(strict=False), RECORDS_TO_SNIFF))
    if not head:
        return (), way, 0
    rows = [cells for _, cells in head]
    at = _header_index(rows, wanted)
    header, below = _trimmed(rows[at]), rows[at + 1 :]
    fitting = sum(_fits(cells, len(header)) for cells in below) / len(below) if below else 1
    score = (header_evidence(header, wanted), len(header) > 1 and (at == 0 or fitting == 1), fitting)
    return score, replace(way, header_line=head[at][0], header=tuple(header)), at


def _header_index(rows: list[list[str]], wanted: Sequence[str]) -> int:
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    # A title fills the first cell alone, or is narrower than the table.
    first = next((at for at, cells in enumerate(rows) if len(_trimmed(cells)) > 1 and len(cells) >= width), 0)
    if width == 1 or first > LONGEST_TITLE:
        first = 0
    # Below that row, one usual name may be data, such as the class "question". It takes more to move the header.
    evidence = [header_evidence(cells, wanted) for cells in rows[: LONGEST_TITLE + 1]]
    evidence = [found if at <= first or found > 1 else 0 for at, found in enumerate(evidence)]
    return evidence.index(max(evidence)) if max(evidence) > evidence[first] else first


def _settle_quotes(way: Delimited, wanted: Sequence[str]) -> Delimited:
    """Quotes in a TSV file may be syntax or plain characters. Only the whole file can tell."""
    quoted, bare = (_with_header(replace(way, quoted=flag), wanted)[1] for flag in (True, False))
    counts: dict[Delimited, int] = {}
    errors = []
    for option in (quoted, bare):
        try:
            counts[option] = option.count()
        except HaltwiseError as error:
            errors.append(error)
    if not counts:
        raise errors[0 if way.quoted else 1]
    if len(counts) == 2 and counts[bare] > counts[quoted] and bare.header == quoted.header and not _escapes(quoted):
        # Every line is a whole row, so the quotes that would join lines are most likely part of the text.
        warn(
            f"{way.path} has {counts[bare]} rows if its quotes are plain characters, which is how it was read, and "
            f"{counts[quoted]} if they enclose fields. Save it as CSV or JSON Lines if that is wrong."
        )
        return bare
    return next(iter(counts))


def _escapes(quoted: Delimited) -> bool:
    """Whether a field of several lines doubles its inner quotes, as only a program that quotes would."""
    return any("\n" in cell and '"' in cell for _, cells in quoted.rows() for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at the end of a row."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(map(str.strip, cells[width:]))
