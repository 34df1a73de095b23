"""Compressed files: a gzipped file is read as its content, and a zip or tar archive as the folder that it holds."""

import gzip
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, NamedTuple, cast

from haltwise.inference.errors import HaltwiseError, first_line

PACKED = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
#: An archive may unpack to this many times its own size, or to `ALWAYS` bytes if that is more.
MAX_RATIO = 200
ALWAYS = 2**30


class Entry(NamedTuple):
    """A file, or with no `open`, a folder."""

    name: PurePosixPath
    size: int
    open: Callable[[], IO[bytes] | None] | None


def extension(path: Path) -> str:
    """Give the lower-case extension under any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for its bytes, and unpack them if they are gzipped."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        raise HaltwiseError(f"Could not read {path} ({first_line(error)}). Check that it is whole.") from error


def is_hidden(name: PurePath) -> bool:
    return any(part.startswith((".", "__MACOSX", "@eaDir")) and part != ".." for part in name.parts)


@contextmanager
def entries(archive: Path) -> Iterator[Iterator[Entry]]:
    """Yield every entry that is not hidden, within the limit on size. Read each before asking for the next."""
    try:
        yield _checked(_in_zip(archive) if archive.suffix.lower() == ".zip" else _in_tar(archive), archive)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise HaltwiseError(f"Could not read {archive} ({first_line(error)}). Check that it is whole.") from error


def unpacked(path: Path) -> Path:
    """Unpack an archive into a folder that lasts as long as the process. Any other `path` is returned as it is."""
    if not (path.is_file() and path.name.lower().endswith(PACKED)):
        return path
    folder = Path(_unpack(path, path.resolve(), path.stat().st_mtime_ns).name, path.name)
    # Most archives wrap their content in a folder, and some hold one file.
    while folder.is_dir() and len(inner := list(folder.iterdir())) == 1:
        folder = inner[0]
    return folder


@cache
def _unpack(archive: Path, *identity: object) -> tempfile.TemporaryDirectory[str]:
    scratch = tempfile.TemporaryDirectory(prefix="haltwise-")
    root = Path(scratch.name, archive.name)
    root.mkdir()
    with entries(archive) as found:
        for entry in found:
            target = root / entry.name
            content = entry.open() if entry.open else None
            (target.parent if content else target).mkdir(parents=True, exist_ok=True)
            if content:
                with content, target.open("wb") as file:
                    shutil.copyfileobj(content, file)
    return scratch


def _checked(found: Iterator[Entry], archive: Path) -> Iterator[Entry]:
    limit = max(MAX_RATIO * archive.stat().st_size, ALWAYS)
    total = 0
    for entry in found:
        if entry.name.is_absolute() or ".." in entry.name.parts or ":" in "".join(entry.name.parts[:1])[:2]:
            raise HaltwiseError(f"Expected names that stay inside {archive}, but it holds {entry.name}. Pack it again.")
        total += entry.size
        if total > limit:
            raise HaltwiseError(
                f"Expected {archive} to unpack to at most {limit:,} bytes, but it holds more. If you trust it, unpack "
                "it yourself."
            )
        if not is_hidden(entry.name):
            yield entry


def _in_zip(archive: Path) -> Iterator[Entry]:
    with zipfile.ZipFile(archive) as file:
        for member in sorted(file.infolist(), key=lambda member: member.filename):
            name = member.filename
            with suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
                name = name if member.flag_bits & 0x800 else name.encode("cp437").decode()
            opener = None if member.is_dir() else partial(file.open, member)
            yield Entry(PurePosixPath(name.replace("\\", "/")), member.file_size, opener)


def _in_tar(archive: Path) -> Iterator[Entry]:
    with tarfile.open(archive, "r:*") as file:
        for member in file:
            name = PurePosixPath(member.name)
            if member.islnk() or member.issym():  # It is read as the file that it points to, if that is inside too.
                try:
                    linked = file.extractfile(member)
                except KeyError:
                    linked = None
                if linked is None:
                    raise HaltwiseError(f"{name} in {archive} is a link to no file in it. Pack it with tar -h.")
                yield Entry(name, linked.seek(0, 2), partial(file.extractfile, member))
            elif member.isfile() or member.isdir():
                yield Entry(name, member.size, partial(file.extractfile, member) if member.isfile() else None)
