"""Finding a published data set, packed or unpacked, and reading its files without unpacking anything to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath

from haltwise.core.errors import HaltwiseError, first_line

PACKED = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


@dataclass(frozen=True)
class Published:
    """A data set that is a folder or an archive under one of `names`, and can be had from `home`."""

    title: str
    names: Sequence[str]
    home: str

    def find(self, folder: Path | None) -> Path:
        for path in (folder / f"{name}{end}" for name in self.names for end in ("", *PACKED)) if folder else ():
            if path.exists():
                return path
        where = f"in {folder}, but it is not there" if folder else "in the folder that --data names, but got none"
        raise HaltwiseError(
            f"Expected {self.title} {where}. Get it from {self.home}, and put it into the --data folder as "
            f"{self.names[0]}, packed or unpacked."
        )


def is_hidden(name: PurePath) -> bool:
    return any(part.startswith((".", "__MACOSX", "@eaDir")) for part in name.parts)


def members(
    source: Path, wanted: Callable[[PurePosixPath], bool], note_folder: Callable[[PurePosixPath], None] | None = None
) -> Iterator[tuple[PurePosixPath, bytes]]:
    """The name and content of each `wanted` file in a folder or an archive. A tar file is read once, in its order."""

    def chosen(name: str, is_folder: bool) -> bool:
        path = PurePosixPath(name)
        if is_folder and note_folder:
            note_folder(path)
        return not is_folder and not is_hidden(path) and wanted(path)

    try:
        if source.is_dir():
            for path in sorted(source.rglob("*")):
                if chosen(name := path.relative_to(source).as_posix(), path.is_dir()):
                    yield PurePosixPath(name), path.read_bytes()
        elif source.suffix == ".zip":
            with zipfile.ZipFile(source) as archive:
                for name in sorted(archive.namelist()):
                    if chosen(name, name.endswith("/")):
                        yield PurePosixPath(name), archive.read(name)
        else:
            with tarfile.open(source, "r|*") as stream:
                for member in stream:
                    if chosen(member.name, member.isdir()) and member.isfile() and (file := stream.extractfile(member)):
                        yield PurePosixPath(member.name), file.read()
    except (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise HaltwiseError(f"Could not read {source} ({first_line(error)}). Fetch it again.") from error
