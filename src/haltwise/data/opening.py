"""Opening a file whatever its compression and text encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.progress import log

CHUNK = 1 << 20
MARKS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
RESAVE = "Save it as UTF-8."


def extension(path: Path) -> str:
    """The lower-case extension under any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if they are gzipped."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        raise HaltwiseError(f"Could not read {path} ({first_line(error)}). Check that it is whole.") from error


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The file's lines, with every kind of line ending turned into a line feed."""
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding) as lines:
        try:
            for line in lines:
                yield line.lstrip("\ufeff")  # files joined end to end carry a mark at each seam
        except UnicodeError as error:
            raise HaltwiseError(f"Expected {path} to be {encoding} text ({first_line(error)}). {RESAVE}") from error


def find_encoding(path: Path) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, judged on the whole file: the first accent may be on the last line."""
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 + 2 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(head) / 50 + 1 or head.startswith((b"PK\x03\x04", b"%PDF")):
        raise HaltwiseError(f"Expected {path} to hold text, but it is binary. Export it as CSV or JSON Lines.")
    return _utf8_or_windows(path)


def _utf8_or_windows(path: Path) -> str:
    valid = invalid = in_runs = 0
    with open_bytes(path) as file:
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        while True:
            chunk = file.read(CHUNK)
            text = decoder.decode(chunk, final=not chunk)
            if not text.isascii():
                valid += len(re.findall("[^\x00-\x7f\udc80-\udcff]", text))
                invalid += len(re.findall("[\udc80-\udcff]", text))
                in_runs += sum(map(len, re.findall(b"[\x80-\xff]{4,}", chunk)))
            if not chunk:
                break
    if not invalid:
        return "utf-8"
    # Western accents stand alone among plain letters. Other scripts fill whole words, and would be garbled.
    if valid > invalid / 20 or in_runs > invalid / 3:
        raise HaltwiseError(
            f"Expected {path} to be UTF-8, UTF-16 or Windows-1252 text, but it uses another encoding or a mixture. "
            + RESAVE
        )
    log.info("%s is not UTF-8: reading it as Windows-1252.", path.name)
    return "cp1252"
