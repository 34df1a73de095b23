"""Writing a file so that a failure leaves the earlier one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from haltwise.inference.errors import HaltwiseError


def flush(path: Path) -> None:
    """Have `path` on the disk itself, before anything comes to depend on it."""
    with path.open("rb+") as written:
        os.fsync(written.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it takes the place of `path`, in one step, only if the block succeeds."""
    if path.is_dir():
        raise HaltwiseError(f"Expected a file name to write, but {path} is a folder. Name a file inside it.")
    scratch = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        flush(scratch)
        scratch.replace(path)
    except OSError as error:
        raise HaltwiseError(f"Could not write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        if scratch.exists():
            scratch.unlink()


def copy_files(source: Path, folder: Path) -> None:
    """Copy the files of `source` into `folder`. None takes an earlier one's place until all are on the disk."""
    try:
        with ExitStack() as stack:
            for file in filter(Path.is_file, source.rglob("*")):
                scratch = stack.enter_context(replacing(folder / file.relative_to(source)))
                shutil.copyfile(file, scratch)
                flush(scratch)
    finally:
        with suppress(OSError):  # If it is empty, it was made in vain.
            folder.rmdir()
