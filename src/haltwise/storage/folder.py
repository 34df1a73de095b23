"""Writing and reading `haltwise.json` and the files that it lists with their checksums. No pickle, and no code."""

import hashlib
import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from haltwise.inference.certificate import Certificate, Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import flush, replacing
from haltwise.inference.manifest import FORMAT, MANIFEST, check_files, checksum, damaged, read_manifest, sealed
from haltwise.storage.formats import Parts, Saved, upgraded

WEIGHTS = "weights.safetensors"
LOCK = ".haltwise.lock"
#: Holds checkpoints, and marks a folder without a manifest as ours. The lock cannot: some systems delete it.
WORK = ".haltwise-training"
REPORT = "report.html"
REPORT_MARK = "<!-- haltwise report -->"
#: Each save fills a new subfolder. Replacing the manifest then switches to it in one step.
PAYLOAD = re.compile(r"haltwise-[0-9a-f]{16}")


def check_writable(folder: Path) -> None:
    """Refuse a destination that holds somebody else's files, or that cannot be written."""
    is_ours = any((folder / name).exists() for name in (MANIFEST, WORK, LOCK))
    if folder.is_dir() and any(folder.iterdir()) and not is_ours:
        raise HaltwiseError(f"{folder} holds other files and no saved model. Choose a new or empty folder.")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise HaltwiseError(
            f"Cannot save into {folder}: {error.strerror} ({existing}). Choose another folder."
        ) from error


def check_report(path: Path) -> None:
    if _is_foreign_report(path):
        raise HaltwiseError(f"{path} is not a report of haltwise's, so it is not replaced. Move it, or name another.")


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. If this run made the folder and saves nothing, it is removed again."""
    is_new = not folder.exists()
    _claim(folder)
    lock = FileLock(folder / LOCK, is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise HaltwiseError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        _remove_if_empty(folder / WORK)
        lock.release()
        if is_new and {path.name for path in folder.iterdir()} <= {LOCK}:
            shutil.rmtree(folder, ignore_errors=True)


def work_folder(out: Path | None, *identity: bytes | memoryview | str) -> Path | None:
    """Name the folder of training's checkpoint after the `identity` of the run, so that it resumes only itself."""
    if out is None:
        return None
    _claim(out)
    digest = hashlib.sha256()
    for part in identity:
        digest.update(part.encode() if isinstance(part, str) else part)
    return out / WORK / digest.hexdigest()[:12]


def write(
    folder: Path,
    settings: Json,
    parts: Parts,
    write_files: Callable[[Path], None],
    check: Callable[[Saved], None] | None = None,
) -> None:
    """Save a model. Until the last step, a model already in `folder` is untouched. An outdated report then goes too."""
    _claim(folder)
    with FileLock(folder / LOCK, is_singleton=True):
        payload = folder / f"haltwise-{secrets.token_hex(8)}"
        is_outdated = _certificate_in(folder) != Certificate.from_json(settings["certificate"])
        try:
            payload.mkdir()
            _write_weights(payload / WEIGHTS, parts)
            write_files(payload)
            files = {}
            for path in filter(Path.is_file, payload.rglob("*")):
                flush(path)
                files[path.relative_to(payload).as_posix()] = checksum(path)
            manifest = json.dumps(
                sealed({"format": FORMAT, **settings, "folder": payload.name, "files": files}), indent=2
            )
            if check:
                check(Saved(json.loads(manifest), load_file(payload / WEIGHTS), payload))
            with replacing(folder / MANIFEST) as scratch:
                scratch.write_text(manifest + "\n", encoding="utf-8")
        except (OSError, SafetensorError, HaltwiseError) as error:
            shutil.rmtree(payload, ignore_errors=True)
            _remove_if_empty(folder / WORK)
            raise HaltwiseError(f"Could not save into {folder}, which is as it was: {error}") from error

        if is_outdated and not _is_foreign_report(folder / REPORT):
            (folder / REPORT).unlink(missing_ok=True)
        for stale in folder.iterdir():
            if PAYLOAD.fullmatch(stale.name) and stale != payload:
                shutil.rmtree(stale, ignore_errors=True)
            elif any(stale.match(f".partial-*-{name}") for name in (MANIFEST, REPORT)):
                stale.unlink(missing_ok=True)
        _remove_if_empty(folder / WORK)


def read(folder: Path) -> Saved:
    """Read a saved model into the present format, whichever it was saved in."""
    settings, payload = read_manifest(folder)
    check_files(settings, payload)
    try:
        if WEIGHTS not in settings["files"]:
            raise ValueError(f"it does not list {WEIGHTS}")
        return upgraded(Saved(settings, load_file(payload / WEIGHTS), payload))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, error) from error


def _claim(folder: Path) -> None:
    check_writable(folder)
    (folder / WORK).mkdir(parents=True, exist_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _write_weights(path: Path, parts: Parts) -> None:
    tensors = {}
    for part, named in parts.items():
        for name, tensor in named.items():
            tensors[f"{part}.{name}"] = tensor.detach().cpu().contiguous().clone()  # safetensors refuses tied weights.
    save_file(tensors, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # It writes files that only their owner may read.


def _is_foreign_report(path: Path) -> bool:
    """Tell whether `path` exists and was written by somebody else."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        return REPORT_MARK.encode() not in file.read(200)


def _certificate_in(folder: Path) -> Certificate | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return Certificate.from_json(json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["certificate"])
    return None
