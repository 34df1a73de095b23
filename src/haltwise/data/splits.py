"""Finding the part of a data set that a command needs: in an archive, a folder of splits, or on the hub."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haltwise.data import arrow, images, tables
from haltwise.data.archives import is_hidden, unpacked
from haltwise.data.opening import extension
from haltwise.data.samples import ROLES, Role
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
    """The file or folder that `source` names, unpacked or fetched if need be."""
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


def choose_split(source: Any, *roles: Role) -> Any:
    """The split of `source` for the first of `roles` that it has. Data without splits come back as they are."""
    if isinstance(source, dict) and source and all(name in ROLES for name in source):  # Such as a DatasetDict.
        found: dict[Role, list[Any]] = {ROLES[name]: [part] for name, part in source.items()}
    elif isinstance(source, str | os.PathLike) and (source := locate(source)).is_dir():
        found = _splits(Path(source))
    else:
        return source
    # A split serves in any role if it is all there is.
    unnamed = {*tables_in(source)}.difference(*found.values()) if isinstance(source, Path) else set()
    lone = next(iter(found)) if len(found) == 1 and not unnamed else None
    role = next((role for role in roles if role in found), lone)
    if role is None and found:
        has = ", ".join([*found, *sorted(path.name for path in unnamed)[:5]])
        raise HaltwiseError(f"Expected a {roles[0]} split in {source}, but it has {has}. Pass one of them.")
    if role is None:
        return source
    log.info("Reading the %s split.", role)
    return found[role][0] if len(found[role]) == 1 else joined(found[role])


def validation_split(source: Any) -> Any:
    """The validation split of data that have one beside their training split, or else None."""
    if isinstance(source, str | os.PathLike) and (folder := locate(source)).is_dir():
        roles = set(_splits(folder))
    else:
        roles = {ROLES.get(name) for name in source} if isinstance(source, dict) else set()  # type: ignore[misc]
    return choose_split(source, "validation") if roles >= {"train", "validation"} else None


def tables_in(folder: Path) -> list[Path]:
    """The tables of a folder that has no images. Notes, such as a README.txt, count only if there is nothing else."""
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
    """One table, from files whose names differ only by their numbers."""
    if len(paths) == 1:
        return paths[0]
    if len({(path.parent, re.sub(r"\d+(-of-\d+.*)?", "", path.name)) for path in paths}) > 1 or (
        paths[0].suffix not in arrow.EXTENSIONS
    ):
        found = ", ".join(f"{path.parent.name}/{path.name}" for path in paths[:6])
        raise HaltwiseError(
            f"Expected one table, but found {found}. Pass one of them, unpacked if it is in an archive."
        )
    return Shards(tuple(paths))


def _splits(folder: Path) -> dict[Role, list[Path]]:
    found = defaultdict[Role, list[Path]](list)
    for path in (files := tables_in(folder)):
        words = re.findall("[a-z]+", path.relative_to(folder).as_posix().lower())
        if role := next((ROLES[word] for word in reversed(words) if word in ROLES), None):
            found[role].append(path)
    inner = [path for path in images.visible(folder) if path.is_dir()]
    # A lone "train" among "bus" and "car" is a vehicle.
    if not files and all(path.name.lower() in ROLES for path in inner):
        return {ROLES[path.name.lower()]: [path] for path in inner}
    return dict(found)


def _from_hub(name: str) -> Path:
    """The hub keeps a Parquet copy of its data sets, so none of their code is needed."""
    hub = require("huggingface_hub", f"{name} is no file or folder, and fetching it from the hub", "hf")
    try:
        return Path(hub.snapshot_download(name, repo_type="dataset", revision="refs/convert/parquet"))
    except Exception as error:  # Each version of the client has errors of its own.
        raise HaltwiseError(
            f"Expected a file or folder, but {name!r} does not exist; nor could it be fetched as a Hugging Face data "
            f"set ({first_line(error)}). Check the name."
        ) from error
