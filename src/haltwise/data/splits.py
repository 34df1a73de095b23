"""Finding the part of a data set that a command needs: in an archive, a folder of splits, or on the hub."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from haltwise.data import images, tables
from haltwise.data.archives import extension, is_hidden, unpacked
from haltwise.data.samples import ROLES, Data, Role
from haltwise.inference.errors import HaltwiseError, first_line, require, suggest
from haltwise.inference.progress import log

#: What `datasets` writes beside its tables.
BOOKKEEPING = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w-]+")


@dataclass(frozen=True)
class Shards:
    """Parquet or Arrow files that together are one table."""

    paths: tuple[Path, ...]

    def __str__(self) -> str:
        return str(self.paths[0])


def locate(source: str | os.PathLike[str]) -> Path:
    """Find the file or folder that `source` names, unpacked or fetched if need be."""
    path = Path(source).expanduser()
    try:
        if os.fspath(source) and (path.is_file() or path.is_dir()):
            return unpacked(path)
        if os.fspath(source) and path.exists():
            raise HaltwiseError(f"Expected a file or folder, but {path} is a pipe or device. Save it to a file first.")
        if HUB_NAME.fullmatch(os.fspath(source)) and not path.parent.exists():
            return _from_hub(os.fspath(source))
        nearest = suggest(path.name, (entry.name for entry in path.parent.iterdir()))
    except (OSError, ValueError):
        nearest = ""
    fix = nearest or " Check the path. A data set on the Hugging Face hub is OWNER/NAME, and texts go in a list."
    raise HaltwiseError(f"Expected a file or folder, but {os.fspath(source)!r:.300} does not exist.{fix}")


def choose_split(source: Data, *roles: Role) -> Data:
    """Choose the split of `source` for the first of `roles` that it has. Data without splits come back as they are."""
    if isinstance(source, str | os.PathLike):
        source = locate(source)
    found = _splits(source)
    if not found:
        return source
    # A split serves in any role if it is all there is.
    unnamed = {*tables_in(source)}.difference(*found.values()) if isinstance(source, Path) else set()
    lone = next(iter(found)) if len(found) == 1 and not unnamed else None
    role = next((role for role in roles if role in found), lone)
    if role is None:
        has = ", ".join([*found, *sorted(path.name for path in unnamed)[:5]])
        raise HaltwiseError(f"Expected a {roles[0]} split in {source}, but it has {has}. Pass one of them.")
    log.info("Reading the %s split.", role)
    return found[role][0] if len(found[role]) == 1 else joined(found[role])


def validation_split(source: Data) -> Data:
    """Find the validation split of data that have one beside their training split, or give None."""
    roles = set(_splits(locate(source) if isinstance(source, str | os.PathLike) else source))
    return choose_split(source, "validation") if roles >= {"train", "validation"} else None


def tables_in(folder: Path) -> list[Path]:
    """List the tables of a folder without images. Notes, such as a README.txt, count only if there is nothing else."""
    found = list[Path]()
    for path in folder.rglob("*"):
        if is_hidden(path.relative_to(folder)) or path.name in BOOKKEEPING or path.name.startswith("cache-"):
            continue
        if path.suffix.lower() in images.EXTENSIONS:
            return []
        if extension(path) in tables.EXTENSIONS and path.is_file():
            found.append(path)
    return sorted([path for path in found if extension(path) != ".txt"] or found)


def joined(paths: list[Path]) -> Path | Shards:
    """Join files whose names differ only by their numbers into one table."""
    if len(paths) == 1:
        return paths[0]
    stems = {(path.parent, re.sub(r"\d+(-of-\d+.*)?", "", path.name)) for path in paths}
    if len(stems) > 1 or paths[0].suffix not in tables.ARROW:
        found = ", ".join(f"{path.parent.name}/{path.name}" for path in paths[:6])
        raise HaltwiseError(
            f"Expected one table, but found {found}. Pass one of them, unpacked if it is in an archive."
        )
    return Shards(tuple(paths))


def documents_in(folder: Path, files: list[Path]) -> list[Path]:
    """Pick the `files` that are one text each, as they are when subfolders for two classes or more hold them."""
    nested = [path for path in files if path.parent != folder]
    classes = {path.parent.name for path in nested if path.parent.name.lower() not in ROLES}
    are_texts = all(extension(path) == ".txt" for path in files)
    are_splits = all(path.stem.lower() in ROLES for path in nested)
    return nested if are_texts and len(classes) > 1 and not are_splits else []


def _splits(source: Data) -> dict[Role, list[Data]]:
    if isinstance(source, dict) and all(name in ROLES for name in source):  # Such as a DatasetDict.
        return {ROLES[name]: [part] for name, part in source.items()}
    return _folder_splits(source) if isinstance(source, Path) and source.is_dir() else {}


def _folder_splits(folder: Path) -> dict[Role, list[Path]]:
    files = tables_in(folder)
    if not files or documents_in(folder, files):
        inner = [path for path in images.visible(folder) if path.is_dir()]
        # A lone "train" among "bus" and "car" is a vehicle.
        are_splits = all(path.name.lower() in ROLES for path in inner)
        return {ROLES[path.name.lower()]: [path] for path in inner} if are_splits else {}
    found = defaultdict[Role, list[Path]](list)
    for path in files:
        words = re.findall("[a-z]+", path.relative_to(folder).as_posix().lower())
        if roles := [ROLES[word] for word in words if word in ROLES]:
            found[roles[-1]].append(path)
    return dict(found)


def _from_hub(name: str) -> Path:
    """Fetch the hub's Parquet copy of a data set, so that none of its code is run."""
    hub = require("huggingface_hub", f"{name} is no file or folder, and fetching it from the hub", "hf")
    try:
        return Path(hub.snapshot_download(name, repo_type="dataset", revision="refs/convert/parquet"))
    except Exception as error:  # Each version of the client has errors of its own.
        raise HaltwiseError(
            f"Expected a file or folder, but {name!r} does not exist; nor could it be fetched as a Hugging Face data "
            f"set ({first_line(error)}). Check the name."
        ) from error
