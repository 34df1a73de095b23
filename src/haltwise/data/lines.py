"""Files with a text on each line, perhaps joined to its label."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from haltwise.data.columns import header_evidence
from haltwise.data.textfiles import TextFile
from haltwise.inference.errors import warn

Rows = Callable[[], Iterator[tuple[int, Mapping[str, object]]]]

LINES_TO_GUESS_FROM = 500
#: About this much of a file is searched for labels that are joined in an unknown way.
BYTES_TO_SEARCH = 200_000
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
TRAILING_LABEL = re.compile(r"(?P<text>.*\S)\s*(;|(?<=[.!?])@|(?<!\|)\|+)\s*(?P<label>[\w-]+)\s*")
#: A word that signs or a gap set apart at a line's start or end; or, beside a single space, one that is no prose.
GAP = r"(?:[^\w\s.'\u2019-]|\t|\s\s|--|\s-\s)"
NO_PROSE = r"-?\d{1,3}|[A-Z]{2,}|(?i:pos|neg|positive|negative|neutral|spam|ham)"
JOINED_FIRST = re.compile(rf"\W*(?:([\w-]+) ?{GAP}|({NO_PROSE}) )")
JOINED_LAST = re.compile(rf"(?:(?:{GAP}|\.\s)\s*([\w-]+)| ({NO_PROSE}))[\])>\"']*$")
MOST_JOINED = 100


def line_layout(file: TextFile, wanted: Sequence[str]) -> tuple[list[str], Rows] | None:
    """Give the names of the columns and a reader of rows, or None for a table that a spreadsheet saved as .txt."""
    top = [line for _, line in islice(file.filled_lines(), LINES_TO_GUESS_FROM)]
    headers = (re.split("[\t,;]", line.replace('"', "")) for line in top[:3])
    if any(len(cells) > 1 and header_evidence(cells, wanted) > 1 for cells in headers):
        return None
    tabs = {line.strip().count("\t") for line in top}
    is_fasttext = sum("__label__" in line for line in top) > len(top) / 2
    if len(tabs) == 1 and tabs != {0} and not is_fasttext:
        return None
    endings = [match["label"] for match in map(TRAILING_LABEL.fullmatch, top) if match]
    ends_in_label = len(endings) == len(top) and len(set(endings)) < len(endings)

    def cells(line: str) -> Mapping[str, object]:
        if is_fasttext:
            return {"text": FASTTEXT_LABEL.sub("", line).strip(), "label": FASTTEXT_LABEL.findall(line)}
        match = TRAILING_LABEL.fullmatch(line) if ends_in_label else None
        return match.groupdict() if match else {"text": line}

    names = ["text", "label"] if is_fasttext or ends_in_label else ["text"]
    if names == ["text"]:
        _warn_of_joined_labels(file)
    return names, lambda: ((at, cells(line)) for at, line in file.filled_lines())


def _warn_of_joined_labels(file: TextFile) -> None:
    """Warn if nearly all lines start or end with one of a few words. Files are often sorted, so all parts count."""
    rng = random.Random(0)
    share = BYTES_TO_SEARCH / max(file.path.stat().st_size, 1)
    lines = (line.strip() for _, line in file.filled_lines() if rng.random() < share)
    ends = [(JOINED_FIRST.match(line[:60]), JOINED_LAST.search(line[-60:])) for line in lines]
    for side, matches in zip(("start", "end"), zip(*ends, strict=True), strict=False):
        counts = Counter(match[1] or match[2] for match in matches if match)
        common = {word: count for word, count in counts.most_common(MOST_JOINED) if count > 1}
        if len(common) > 1 and sum(common.values()) >= 0.9 * len(ends):
            warn(
                f"Nearly all lines of {file.path} {side} with one of {len(common)} words, such as {[*common][:4]}, "
                "which are read as part of the text. If they are labels, put a tab between text and label."
            )
