"""The files of a Hugging Face name or folder. A file that cannot be fetched is not thereby absent."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from haltwise.inference.errors import HaltwiseError, first_line, require, suggest
from haltwise.inference.huggingface import HuggingFace, quiet_transformers

#: Every model has one of these files.
CONFIGURATIONS = ["config.json", "adapter_config.json"]
WELL_KNOWN = (
    "sentence-transformers/all-MiniLM-L12-v2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
)


@dataclass(frozen=True)
class Checkpoint:
    """A name on the hub, or a folder."""

    name: str
    revision: str | None = None

    def read(self, file: str, *, assume_absent: bool = False, kind: type = dict) -> Any:
        """Read a JSON file as a dict or another `kind`, which is empty if the checkpoint has no such file.

        If neither the hub nor its cache says whether there is one, that is an error, unless we may `assume_absent`.
        """
        path = Path(self.name, file) if Path(self.name).exists() else self._fetch(file, assume_absent)
        try:
            return kind(json.loads(path.read_bytes())) if path and path.is_file() else kind()
        except (ValueError, TypeError) as error:
            raise HaltwiseError(f"{path} is damaged ({first_line(error)}). Restore it from a copy.") from error

    def base(self) -> "Checkpoint | None":
        """Find the model that this checkpoint is an adapter for, if it is one."""
        adapter = self.read("adapter_config.json", assume_absent=True)  # A saved model has to open with no network.
        return Checkpoint(str(adapter.get("base_model_name_or_path")), adapter.get("revision")) if adapter else None

    def load(self, kind: HuggingFace, **options: object) -> HuggingFace:
        return kind.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)

    def _fetch(self, file: str, assume_absent: bool) -> Path | None:
        hub = _hub()
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except _hub("errors").HFValidationError:  # It is no name on the hub, which loading the model will report.
            return None
        except Exception as error:  # Each version of the client has errors of its own.
            exists = self._is_listed(file)
            if _means_no_file(error):
                if exists is None:
                    # Fetching a part of the snapshot caches its list of files, for a later run with no network.
                    with suppress(Exception), quiet_transformers(f"Loading {self.name}"):
                        hub.snapshot_download(self.name, revision=self.revision, allow_patterns=CONFIGURATIONS)
                return None
            if exists is False or (exists is None and assume_absent):
                return None
            if not cached_revision(self.name):
                raise loading_error(self.name, error) from error
            raise HaltwiseError(
                f"Could not fetch {file} of {self.name} ({first_line(error)}), and the model may answer otherwise "
                "without it. Run this once where the hub can be reached, or pass a folder with all the model's files."
            ) from error

    def _is_listed(self, file: str) -> bool | None:
        """Check if the repository has `file`. Give None if the cache does not know."""
        hub = _hub()
        with suppress(Exception):  # Older clients keep no list, and newer ones only after some downloads.
            return any(each.path == file for each in hub.get_cached_repo_tree(self.name, revision=self.revision))
        known = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return None if known is None else isinstance(known, str)


def is_offline() -> bool:
    """Check if the user has asked, with HF_HUB_OFFLINE, for cached files alone."""
    return bool(_hub("constants").HF_HUB_OFFLINE)


def cached_revision(name: str) -> str | None:
    """Find the commit of the hub model `name` that was last fetched, after which the cache names its folder."""
    with suppress(ImportError, ValueError):  # Then it is no hub model.
        from huggingface_hub import try_to_load_from_cache

        for file in CONFIGURATIONS:
            if not Path(name).is_dir() and isinstance(path := try_to_load_from_cache(name, file), str):
                return Path(path).parent.name
    return None


def loading_error(name: str, error: Exception) -> HaltwiseError:
    """Make the error for a model that could not be loaded, suggesting near names that are well known or cached."""
    cache = Path(_hub("constants").HF_HUB_CACHE)
    cached = [path.name.removeprefix("models--").replace("--", "/") for path in cache.glob("models--*")]
    return HaltwiseError(
        f"Could not load the model {name} ({first_line(error)}).{suggest(name, {*WELL_KNOWN, *cached} - {name})} A "
        "model is a Hugging Face name or folder, timm:NAME, torchvision:NAME or module:factory."
    )


def _means_no_file(error: BaseException) -> bool:
    """Check if the server answered 404 for a file. From a mirror, the client reports that as a failed connection."""
    errors = _hub("errors")
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(response, "status_code", None) == 404 for response in responses)


def _hub(part: str = "") -> ModuleType:
    return require(f"huggingface_hub.{part}".rstrip("."), "Loading a Hugging Face model", "hf")
