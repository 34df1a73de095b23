"""Finding a published data set, packed or unpacked, and reading its files without unpacking anything to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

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


def members(source: Path, wanted: Callable[[PurePosixPath], bool]) -> Iterator[tuple[PurePosixPath, bytes]]:
    """The name and content of each `wanted` file in a folder or an archive. A tar file is read once, in its order."""

    def chosen(name: str) -> bool:
        path = PurePosixPath(name)
        return not path.name.startswith(".") and "__MACOSX" not in path.parts and wanted(path)

    try:
        if source.is_dir():
            names = sorted(path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file())
            yield from ((PurePosixPath(name), (source / name).read_bytes()) for name in filter(chosen, names))
        elif source.suffix == ".zip":
            with zipfile.ZipFile(source) as archive:
                names = sorted(name for name in archive.namelist() if not name.endswith("/"))
                yield from ((PurePosixPath(name), archive.read(name)) for name in filter(chosen, names))
        else:
            with tarfile.open(source, "r|*") as stream:
                for member in stream:
                    if member.isfile() and chosen(member.name) and (file := stream.extractfile(member)):
                        yield PurePosixPath(member.name), file.read()
    except (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        raise HaltwiseError(f"Could not read {source} ({first_line(error)}). Fetch it again.") from error
