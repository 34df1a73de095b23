"""Finding a published data set, packed or unpacked, and reading its files without unpacking anything to disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from haltwise.data.archives import PACKED, entries, is_hidden
from haltwise.inference.errors import HaltwiseError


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
    if source.is_dir():
        names = (PurePosixPath(path.relative_to(source)) for path in sorted(source.rglob("*")) if path.is_file())
        yield from ((name, (source / name).read_bytes()) for name in names if wanted(name) and not is_hidden(name))
        return
    with entries(source) as found:
        for name, _, opener in found:
            if opener and wanted(name) and (file := opener()):
                yield name, file.read()
