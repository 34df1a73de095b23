"""The saved format: `haltwise.json`, and the files that it lists with their checksums. No pickle, and no code."""

import hashlib
import json
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import flush, replacing

FORMAT = 1
MANIFEST, WEIGHTS, LOCK, WORK = "haltwise.json", "weights.safetensors", ".haltwise.lock", ".haltwise-training"
REPORT, REPORT_MARK = "report.html", "<!-- haltwise report -->"
#: Each save fills a new subfolder. Replacing the manifest then switches to it in one step.
PAYLOAD = re.compile(r"haltwise-[0-9a-f]{16}")


@dataclass(frozen=True)
class Saved:
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    #: Holds any further files, such as a tokenizer's.
    folder: Path

    def part(self, prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}


def flatten(parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors of all `parts`, under names from which `Saved.part` finds them again."""
    return {f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()}


def check_writable(folder: Path) -> None:
    """Refuse a destination that holds somebody else's files, or that cannot be written."""
    if folder.is_dir() and any(folder.iterdir()) and not any((folder / name).exists() for name in (MANIFEST, LOCK)):
        raise HaltwiseError(f"{folder} holds other files and no saved model. Choose a new or empty folder.")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise HaltwiseError(
            f"Cannot save into {folder}: {error.strerror} ({existing}). Choose another folder."
        ) from error


def claim(folder: Path) -> None:
    """Create `folder`, and mark it as one that haltwise may write to."""
    check_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / LOCK).touch()


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. If nothing comes of this one, a folder that it made goes again."""
    is_new = not folder.exists()
    claim(folder)
    lock = FileLock(folder / LOCK, is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise HaltwiseError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        if is_new and [path.name for path in folder.iterdir()] == [LOCK]:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def work_folder(out: Path | None, *identity: bytes | memoryview | str) -> Path | None:
    """Where training keeps its checkpoint. It is named after the `identity` of the run, which resumes only itself."""
    if out is None:
        return None
    claim(out)
    digest = hashlib.sha256()
    for part in identity:
        digest.update(part.encode() if isinstance(part, str) else part)
    return out / WORK / digest.hexdigest()[:12]


def write(
    folder: Path,
    settings: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    write_more: Callable[[Path], None] | None = None,
) -> None:
    """Save a model. Until the last step, a model already in `folder` is untouched. An outdated report then goes too."""
    claim(folder)
    with FileLock(folder / LOCK, is_singleton=True):
        payload, outdated = (
            folder / f"haltwise-{secrets.token_hex(8)}",
            _certificate_in(folder) != json.dumps(settings.get("certificate")),
        )
        try:
            payload.mkdir()
            # Copies, since safetensors refuses tied weights.
            save_file(
                {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}, payload / WEIGHTS
            )
            shutil.copymode(folder / LOCK, payload / WEIGHTS)
            if write_more:
                write_more(payload)
            for path in filter(Path.is_file, payload.rglob("*")):
                flush(path)
            files = {
                path.relative_to(payload).as_posix(): _digest(path) for path in payload.rglob("*") if path.is_file()
            }
            manifest = {"format": FORMAT, **settings, "folder": payload.name, "files": files}
            with replacing(folder / MANIFEST) as scratch:
                scratch.write_text(json.dumps(sealed(manifest), indent=2) + "\n", encoding="utf-8")
        except (OSError, SafetensorError, HaltwiseError) as error:
            shutil.rmtree(payload, ignore_errors=True)
            raise HaltwiseError(f"Could not save into {folder}, which is as it was: {error}") from error
        if outdated and not is_foreign_report(folder / REPORT):
            (folder / REPORT).unlink(missing_ok=True)
        for stale in folder.iterdir():
            if PAYLOAD.fullmatch(stale.name) and stale != payload:
                shutil.rmtree(stale, ignore_errors=True)
            elif any(stale.match(f".partial-*-{name}") for name in (MANIFEST, REPORT)):
                stale.unlink(missing_ok=True)


def is_foreign_report(path: Path) -> bool:
    """Whether `path` exists and was written by somebody else."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        return REPORT_MARK.encode() not in file.read(200)


def read(folder: Path) -> Saved:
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
        payload, files = folder / Path(settings["folder"]).name, {WEIGHTS: None, **settings["files"]}
    except (ValueError, KeyError, TypeError) as error:
        raise HaltwiseError(f"{path} is damaged ({error!r}). Restore it from a copy, or fit again.") from error
    for name, digest in files.items():
        if not (payload / name).is_file() or _digest(payload / name) != digest:
            raise HaltwiseError(f"{payload / name} is missing or has changed. Restore it from a copy, or fit again.")
    return Saved(settings, load_file(payload / WEIGHTS), payload)


@contextmanager
def loading_into(noun: str) -> Iterator[None]:
    """Turn torch's complaint about missing or misshapen weights into one for the user."""
    try:
        yield
    except RuntimeError as error:
        raise HaltwiseError(f"The saved weights do not fit the {noun}: {' '.join(str(error).split())[:400]}") from error


def sealed(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """`manifest` with the digest of its own content. Spacing and line endings, which tools change, do not count."""
    content = {key: value for key, value in manifest.items() if key != "digest"}
    return content | {"digest": hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()}


def _certificate_in(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.dumps(json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["certificate"])
    return None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
