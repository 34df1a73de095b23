"""Getting the user's model from whatever names it."""

import hashlib
import importlib
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from haltwise.inference.errors import HaltwiseError, first_line, require, suggest, warn
from haltwise.inference.preprocessing import Settings, quiet_transformers
from haltwise.models.networks import BUILT_IN, Recogniser

FACTORY = re.compile(r"(?P<module>.+):(?P<name>[A-Za-z_]\w*)")
ZOOS = ("timm:", "torchvision:")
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
class Source:
    """A model of our own to work on, and the `name` and `revision` to fetch it by; no name for the user's own code."""

    model: nn.Module
    name: str | None = None
    revision: str | None = None
    copied: bool = False

    @property
    def is_hugging_face(self) -> bool:
        return hasattr(self.model, "config") and hasattr(self.model, "base_model_prefix")

    @property
    def headless(self) -> bool:
        """Known to return features, not class scores."""
        if self.is_hugging_face:
            return "Classification" not in type(self.model).__name__
        return getattr(self.model, "num_classes", None) == 0

    @property
    def class_names(self) -> list[str] | None:
        if isinstance(self.model, Recogniser):
            return self.model.class_names
        if not self.is_hugging_face or self.headless:
            return None
        config: Any = self.model.config
        return [config.id2label[index] for index in range(len(config.id2label))]

    @property
    def problem_type(self) -> str | None:
        """What a Hugging Face head says it was trained for: "regression", "multi_label_classification" and so on."""
        return None if self.headless else getattr(getattr(self.model, "config", None), "problem_type", None)

    def state(self) -> Settings:
        """What `restore_source` finds and checks the model by. Without a "name", it has to be given the model."""
        digest = fingerprint(self.model)
        return {
            "name": self.name if not self.copied or self._can_be_fetched(digest) else None,
            "revision": self.revision,
            "class": type(self.model).__name__,
            "fingerprint": digest,
            "arguments": self.model.arguments if isinstance(self.model, Recogniser) else {},
        }

    def _can_be_fetched(self, digest: str) -> bool:
        """A model that was passed as an object may have been trained since it was loaded."""
        if self.name is None or self.name in BUILT_IN:
            return True
        with suppress(HaltwiseError):
            if fingerprint(reopen_model(self.name, self.revision).model) == digest:
                return True
        warn(
            f"The model's weights are not those of {self.name}. Save them too: `load` will need the model passed to it."
        )
        return False


def fingerprint(model: nn.Module) -> str:
    """A digest of the weights, in order. Names are left out, since libraries rename them between versions."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def restore_source(
    state: Settings, model: nn.Module | str | Path | None = None, weights: Mapping[str, Tensor] | None = None
) -> Source:
    """The model whose `Source.state` this is: `model` if given, else fetched by name, or built in with `weights`."""
    how = "--model module:factory, or model=... in Python"
    certified = state.get("class", "model")
    if model is None and state["name"] in BUILT_IN:
        model = BUILT_IN[state["name"]](**state.get("arguments", {}))
        model.load_state_dict(weights or {})
    if model is None and not state["name"]:
        raise HaltwiseError(f"This model was fitted on your own {certified}, which is not saved. Pass it with {how}.")
    source = reopen_model(state["name"], state["revision"]) if model is None else open_model(model)
    if fingerprint(source.model) != state["fingerprint"]:
        raise HaltwiseError(
            f"The weights of {source.name or type(source.model).__name__} are not those of the {certified} that "
            f"was certified. Pass that model with {how}, or fit again."
        )
    return source


def open_model(model: nn.Module | str | Path, revision: str | None = None) -> Source:
    """A module is copied, so that nothing done to either later touches the other."""
    if isinstance(model, nn.Module):
        model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
        try:
            copy = deepcopy(model)
        except Exception as error:
            raise HaltwiseError(
                f"The model cannot be copied ({first_line(error)}). Name a function that builds it: 'module:factory'."
            ) from error
        name = getattr(model, "name_or_path", None) or None
        built_in = next((known for known, kind in BUILT_IN.items() if type(model) is kind), None)
        source = Source(copy, _absolute(name) if name else built_in, name and _revision(name), copied=True)
    elif not isinstance(model, str | Path):
        raise HaltwiseError(f"Expected a torch.nn.Module or a model's name, but got {type(model).__name__}.")
    elif (name := str(model)).startswith(ZOOS):
        source = Source(_from_zoo(*name.split(":", 1)), name)
    elif (factory := FACTORY.fullmatch(name)) and not Path(name).exists():
        source = Source(_from_factory(factory["module"], factory["name"]))
    else:
        loaded = _from_hugging_face(name, revision)
        source = Source(loaded, _absolute(name), revision or _revision(name))
    source.model.eval().requires_grad_(False)
    return source


def reopen_model(name: str, revision: str | None) -> Source:
    """Like `open_model`, for a name that a saved folder gave: such a name must never run code."""
    if not name.startswith(ZOOS) and FACTORY.fullmatch(name) and not Path(name).exists():
        raise HaltwiseError(f"The saved model names the code {name!r}, which is never imported. Pass it as the model.")
    return open_model(name, revision)


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _revision(name: str) -> str | None:
    """The commit of the hub model `name` that was last fetched, after which the cache names its folder."""
    with suppress(ImportError, ValueError):  # Then it is no hub model.
        from huggingface_hub import try_to_load_from_cache

        if not Path(name).is_dir() and isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent.name
    return None


def _from_hugging_face(name: str, revision: str | None) -> nn.Module:
    options = {"revision": revision, "trust_remote_code": False}
    if Path(name).is_file() or (name.startswith((".", "/", "~")) and not Path(name).is_dir()):
        raise HaltwiseError(
            f"Expected a Hugging Face model's folder, but {name} is {'a file' if Path(name).exists() else 'missing'}. "
            "For a model of your own, write a function that builds it and pass module:function."
        )
    with quiet_transformers(f"Loading {name}") as transformers:
        try:
            config = transformers.AutoConfig.from_pretrained(name, **options)
            kinds = (
                kind
                for kind in ("ForSequenceClassification", "ForImageClassification")
                if any(kind in architecture for architecture in config.architectures or ())
            )
            auto = getattr(transformers, f"AutoModel{next(kinds, '')}")
            model, report = auto.from_pretrained(name, dtype=torch.float32, output_loading_info=True, **options)
        except (OSError, ValueError) as error:
            raise HaltwiseError(
                f"Could not load the model {name!r} ({first_line(error)}).{suggest(name, _known_models())} A model is "
                "a Hugging Face name or folder, timm:NAME, torchvision:NAME or module:factory."
            ) from error
    for key in report["missing_keys"]:
        if "pooler" not in key:
            raise HaltwiseError(f"{name} has no weights for {key}, which would be random. Use a complete checkpoint.")
        # Never read here, but random values would give the model another fingerprint at each load.
        model.get_parameter(key).data.zero_()
    model.config.use_cache = False
    loaded: nn.Module = model
    return loaded


def _known_models() -> set[str]:
    cache = Path(importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE)
    cached = (
        path.parent.name.removeprefix("models--").replace("--", "/") for path in cache.glob("models--*/snapshots")
    )
    return {*WELL_KNOWN, *cached}


def _from_zoo(zoo: str, name: str) -> nn.Module:
    library = require(zoo, f"Loading {zoo}:{name}")
    known = library.list_models() if zoo == "timm" else library.models.list_models(library.models)
    if name.partition(".")[0] not in known and "/" not in name:
        raise HaltwiseError(f"{zoo} has no model named {name!r}.{suggest(name, known)}")
    try:
        model: nn.Module = (
            library.create_model(name, pretrained=True)
            if zoo == "timm"
            else library.models.get_model(name, weights="DEFAULT")
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise HaltwiseError(f"Could not fetch the weights of {zoo}:{name} ({first_line(error)}).") from error
    return model


def _from_factory(module_name: str, name: str) -> nn.Module:
    file = Path(module_name)
    # A console script, unlike `python -m`, does not look for modules in the working folder.
    folder, module_name = (file.parent, file.stem) if file.suffix == ".py" else (Path(), module_name)
    sys.path.insert(0, str(folder.resolve()))
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(module_name)
        if not callable(factory := getattr(module, name, None)):
            raise HaltwiseError(f"{module_name} has no function named {name!r}.{suggest(name, dir(module))}")
        model = deepcopy(factory) if isinstance(factory, nn.Module) else factory()
    except HaltwiseError:
        raise
    except Exception as error:
        nearest = suggest(module_name, (path.stem for path in folder.glob("*.py") if path.stem != module_name))
        raise HaltwiseError(f"Could not run {module_name}:{name} ({first_line(error)}).{nearest}") from error
    finally:
        sys.path.remove(str(folder.resolve()))
    if not isinstance(model, nn.Module):
        raise HaltwiseError(
            f"Expected {module_name}:{name} to return a torch.nn.Module, but got {type(model).__name__}."
        )
    return model
