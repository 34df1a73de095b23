"""`haltwise.json`, which describes a saved model and lists its files with their checksums."""

import hashlib
import json
import os
import re
from pathlib import Path

from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError, first_line, require

MANIFEST = "haltwise.json"
FORMAT = 3
#: Among a model's files, the folder with the graph that it serves, if it was fitted for ONNX Runtime.
SERVED = "served"
#: A file is hashed in parts of this size. After each, its thread may have to wait for the interpreter's lock.
CHUNK = 2**24
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate_model(name: str | os.PathLike[str], revision: str | None = None, token: str | bool | None = None) -> Path:
    """Find the folder or file of that name or, failing that, the one in that repository of the Hugging Face hub."""
    path = Path(name)
    if path.exists() or path.parent.exists() or not HUB_NAME.fullmatch(path.as_posix()):
        if revision is not None:
            raise HaltwiseError(f"A revision is for a model on the hub, but {path} is on this machine. Leave it out.")
        return path
    hub = require("huggingface_hub", f"{name} is no file or folder, and fetching it from the hub", "hf")
    try:
        # The manifest comes first, so that some other model of that name is not downloaded whole.
        hub.hf_hub_download(path.as_posix(), MANIFEST, revision=revision, token=token)
        return Path(hub.snapshot_download(path.as_posix(), revision=revision, token=token))
    except Exception as error:  # Each version of the client has errors of its own.
        raise HaltwiseError(
            f"Expected a saved model in {name}, but it does not exist; nor does the Hugging Face hub have one of that "
            f"name ({first_line(error)}). Make one with `fit`."
        ) from error


def read_manifest(folder: Path) -> tuple[Json, Path]:
    """Read a saved model's settings, and find the folder of its files. Those are left to `check_files`."""
    path = folder / MANIFEST
    if not path.is_file():
        raise HaltwiseError(f"Expected a saved model in {folder}, but {path} does not exist. Make one with `fit`.")
    try:
        settings = json.loads(path.read_text(encoding="utf-8"))
        if settings["format"] > FORMAT:
            raise HaltwiseError(
                f"{folder} is in format {settings['format']}, and this haltwise reads up to {FORMAT}. Upgrade haltwise."
            )
        if sealed(settings)["digest"] != settings["digest"]:
            raise ValueError("it has been changed since it was saved")
        payload = folder / Path(settings["folder"]).name
        settings["files"] = dict(settings["files"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, error) from error
    return settings, payload


def check_files(settings: Json, payload: Path, within: str = "") -> None:
    """Refuse a saved model if any of its files `within` that subfolder is not as the manifest lists it."""
    for name, expected in settings["files"].items():
        if name.startswith(within) and not ((payload / name).is_file() and checksum(payload / name) == expected):
            raise HaltwiseError(f"{payload / name} is missing or has changed. Restore it from a copy, or fit again.")


def damaged(folder: Path, error: Exception) -> HaltwiseError:
    return HaltwiseError(f"{folder / MANIFEST} is damaged ({error!r}). Restore it from a copy, or fit again.")


def sealed(manifest: Json) -> Json:
    """Add the hash of its content to `manifest`. Spacing and line endings, which tools change, do not count."""
    content = {key: value for key, value in manifest.items() if key != "digest"}
    return content | {"digest": hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()}


def text_checksums(folder: Path) -> dict[str, str]:
    """Hash each file in `folder`, by its name. Line endings, which git may change, do not count."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    contents = ((path.relative_to(folder).as_posix(), path.read_bytes().replace(b"\r", b"")) for path in files)
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents}


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    buffer = memoryview(bytearray(min(path.stat().st_size + 1, CHUNK)))
    with path.open("rb") as file:
        while size := file.readinto(buffer):
            digest.update(buffer[:size])
    return digest.hexdigest()
