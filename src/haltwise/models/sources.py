"""Opening the user's model from whatever names it, and again when a saved fit is loaded."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from haltwise.inference.errors import HaltwiseError, first_line, require, suggest, warn
from haltwise.inference.huggingface import HuggingFace, quiet_transformers
from haltwise.inference.preprocessing import Settings
from haltwise.inference.progress import log
from haltwise.inference.zero_shot import ZeroShot
from haltwise.models import huggingface
from haltwise.models.checkpoints import Checkpoint, cached_revision
from haltwise.models.fingerprints import fingerprint, fingerprints_in_format_1
from haltwise.models.huggingface import CLASSIFIER, TAGGER
from haltwise.models.inputs import float_type
from haltwise.models.networks import BUILT_IN, Recogniser
from haltwise.models.sentence import CROSS_ENCODER, OWN_MODULE, SentenceSettings, sentence_class
from haltwise.models.users_code import CALL, FACTORY, from_factory

ZOOS = ("timm:", "torchvision:")
KEPT_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Source:
    """A model of our own to work on, and the `name` and `revision` to fetch it by; no name for the user's own code."""

    model: nn.Module
    name: str | None = None
    revision: str | None = None
    #: Whether the user passed the module itself.
    copied: bool = False
    #: The type to fetch the weights in; "auto" is the one that they were saved in.
    dtype: str = "auto"
    #: Where the checkpoint holds a head that `model` lacks.
    unread_head: str | None = None
    #: The fingerprint from before an adapter was merged, since machines round the merging differently.
    unmerged: str | None = None
    #: The object of sentence-transformers that `model` is part of, if the user passed one.
    encoder: HuggingFace = None
    #: Whether its weights are saved with the fitted model.
    is_kept: bool = False
    #: What the model is asked, if it is a zero-shot classifier.
    zero_shot: ZeroShot | None = None

    @property
    def config(self) -> HuggingFace:
        """A Hugging Face model's configuration, and None for any other model."""
        return getattr(self.model, "config", None) if hasattr(self.model, "base_model_prefix") else None

    @property
    def is_hugging_face(self) -> bool:
        return self.config is not None

    @property
    def checkpoint(self) -> Checkpoint | None:
        return Checkpoint(self.name, self.revision) if self.is_hugging_face and self.name else None

    @property
    def headless(self) -> bool:
        """Known to return features, not class scores."""
        kind = type(self.model)
        if kind.__module__.startswith("transformers."):
            return not CLASSIFIER.search(kind.__name__)
        return getattr(self.model, "num_classes", None) == 0

    @property
    def class_names(self) -> list[str] | None:
        if isinstance(self.model, Recogniser):
            return self.model.class_names
        name = type(self.model).__name__
        if not (self.is_hugging_face and (CLASSIFIER.search(name) or TAGGER in name)):
            return None
        names = self.config.id2label or {}  # PVT's configuration has none unless it was given some.
        return [names[index] for index in range(len(names))] or None

    @property
    def problem_type(self) -> str | None:
        """What a Hugging Face head says it was trained for: "regression", "multi_label_classification" and so on."""
        return None if self.headless else getattr(self.config, "problem_type", None)

    @cached_property
    def sentence(self) -> SentenceSettings:
        """What sentence-transformers does around the model. It is read for a fit, and never for a saved model."""
        if self.encoder is not None:
            return SentenceSettings.of_object(self.encoder)
        config = self.config.to_dict() if self.is_hugging_face else {}
        if self.checkpoint is None or (self.copied and not self.headless):  # The user calls that one directly.
            return SentenceSettings.of_config(config)
        if self.copied:
            return SentenceSettings.of_checkpoint(self.checkpoint, config, assume_absent=True)
        return huggingface.sentence_settings(self.checkpoint, config | {"architectures": [type(self.model).__name__]})

    def fingerprint(self) -> str:
        """Hash the weights by which a saved fit recognises this model."""
        return self.unmerged or fingerprint(self.model)

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)
        if self.checkpoint and self.dtype == "auto" and device.type == "cpu" and _dtype(self.model) != "float32":
            log.info("The weights were saved in %s. On a CPU the same values run in float32.", _dtype(self.model))
            self.model.float()

    def state(self) -> Settings:
        """Describe the model so that `restore_source` can find and check it. With no "name", it must be passed in."""
        state = {
            "name": self.name,
            "revision": self.revision,
            "class": type(self.model).__name__,
            "dtype": self.dtype,
            "fingerprint": self.fingerprint(),
            "arguments": self.model.arguments if isinstance(self.model, Recogniser) else {},
        }
        if self.is_kept:
            return state | {"kept": True, "dtype": _dtype(self.model), "fingerprint": fingerprint(self.model)}
        if self.copied and self.name and self.name not in BUILT_IN and not _can_be_fetched(state):
            warn(
                f"The model's weights are not those of {self.name}. Save them too: `load` will need the model passed "
                "to it."
            )
            state["name"] = None
        return state

    def keeping(self) -> "Source":
        if self.name in BUILT_IN:  # Those are always saved.
            return self
        if not (self.name or "").startswith(ZOOS):
            check_keepable(self.model)
        return replace(self, is_kept=True)

    def write(self, folder: Path) -> None:
        if self.is_kept and self.is_hugging_face:
            with quiet_transformers("Saving the model"):
                cast(HuggingFace, self.model).save_pretrained(folder)
        elif self.is_kept:
            folder.mkdir()
            save_model(self.model, str(folder / KEPT_WEIGHTS))
        for path in folder.glob("*.safetensors"):  # safetensors writes files that only their owner may read.
            path.chmod(folder.stat().st_mode & 0o666)


def check_keepable(model: object) -> None:
    """Refuse a model that could not be built again from its weights."""
    module = getattr(model, "transformers_model", model)  # As a CrossEncoder holds it.
    is_known = type(module).__module__.startswith(("transformers.", "haltwise."))
    if (
        _factory(str(model))
        if isinstance(model, str) and not model.startswith(CALL)
        else isinstance(module, nn.Module) and not is_known
    ):
        raise HaltwiseError(
            "--self-contained needs a model of transformers, timm or torchvision, but this is your own code, which is "
            "never saved. To run it on a machine without that code, use `export`."
        )


def names_checkpoint(model: object) -> bool:
    """Check if `model` stands for a Hugging Face name or folder."""
    is_name = isinstance(model, str | Path) and model not in BUILT_IN
    return is_name and not (str(model).startswith(ZOOS) or _factory(str(model)))


def open_model(model: nn.Module | str | Path, revision: str | None = None, tags: bool = False) -> Source:
    """Fetch, build or copy a model, so that the user's own is never touched. See `load_model` for `tags`."""
    if sentence_class(model):
        return _from_encoder(model)
    if isinstance(model, nn.Module):
        return _frozen(_passed(_copy(model)))
    if not isinstance(model, str | Path):
        raise HaltwiseError(f"Expected a torch.nn.Module or a model's name, but got {type(model).__name__}.")
    if factory := _factory(str(model)):
        return _frozen(Source(from_factory(factory["module"], factory["name"])))
    return _fetch(str(model), revision, tags=tags)


def restore_source(
    state: Settings,
    model: nn.Module | str | Path | None = None,
    weights: Mapping[str, Tensor] | None = None,
    kept: Path = Path(),
) -> Source:
    """Open the model whose `Source.state` this is: `model` if given, else by its name, or built in with `weights`.

    If its weights were saved, they are in the folder `kept`.
    """
    how = "--model module:factory, or model=... in Python"
    certified = state.get("class", "model")
    dtype = state.get("dtype", "float32")  # Format 1 fetched every model so.
    if model is None and state["name"] in BUILT_IN:
        model = BUILT_IN[state["name"]](**state.get("arguments", {}))
        model.load_state_dict(weights or {})
    if state.get("kept") and model is None:
        source = _kept(state, kept)
    elif isinstance(model, str | Path) and not _factory(str(model)):
        source = _fetch(str(model), None, dtype, state.get("class"))
    elif model is not None:
        source = open_model(model)
    elif not state["name"]:
        raise HaltwiseError(f"This model was fitted on your own {certified}, which is not saved. Pass it with {how}.")
    elif _factory(state["name"]):
        raise HaltwiseError(
            f"The saved model names the code {state['name']!r}, which is never imported. Pass it as the model."
        )
    else:
        source = _fetch(state["name"], state["revision"], dtype, state.get("class"))
    saved = state["fingerprint"]
    if saved != source.fingerprint() and saved not in fingerprints_in_format_1(source.model, source.config):
        raise HaltwiseError(
            f"The weights of {source.name or type(source.model).__name__} are not those of the {certified} that "
            f"was certified. Pass that model with {how}, or fit again."
        )
    return replace(source, is_kept=bool(state.get("kept")))


def _kept(state: Settings, folder: Path) -> Source:
    name = state["name"]
    if not (name or "").startswith(ZOOS):
        return replace(_fetch(str(folder), None, state["dtype"], state["class"]), name=name, revision=state["revision"])
    model = _from_zoo(*name.split(":", 1), pretrained=False)
    load_model(model, folder / KEPT_WEIGHTS)
    return _frozen(Source(model, name))


def _can_be_fetched(state: Settings) -> bool:
    """Check if a passed module's name still gives it. It may have been trained since, or be of the user's own class."""
    try:
        return bool(type(restore_source(state).model).__name__ == state["class"])
    except HaltwiseError:
        return False


def _dtype(model: nn.Module) -> str:
    return str(float_type(model)).removeprefix("torch.")


def _factory(name: str) -> re.Match[str] | None:
    return None if name.startswith(ZOOS) or Path(name).exists() else FACTORY.fullmatch(name)


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _frozen(source: Source) -> Source:
    source.model.eval().requires_grad_(False)
    if source.is_hugging_face:
        source.config.use_cache = False
        source.config.get_text_config().use_cache = False
    return source


def _from_encoder(encoder: HuggingFace) -> Source:
    """Copy a `CrossEncoder` or a `SentenceTransformer`, and take the model of transformers from within it."""
    encoder = _copy(encoder)
    model = next((each for each in encoder.modules() if hasattr(each, "base_model_prefix")), encoder)
    if sentence_class(encoder) == CROSS_ENCODER and not CLASSIFIER.search(type(model).__name__):
        raise HaltwiseError(
            f"Expected a CrossEncoder of a sequence classifier, but this holds a {type(model).__name__}. {OWN_MODULE}"
        )
    return _frozen(replace(_passed(model), encoder=encoder))


def _copy(model: nn.Module) -> nn.Module:
    try:
        return deepcopy(getattr(model, "_orig_mod", model))  # What torch.compile wrapped.
    except Exception as error:
        raise HaltwiseError(
            f"The model cannot be copied ({first_line(error)}). Name a function that builds it: 'module:factory'."
        ) from error


def _passed(model: nn.Module) -> Source:
    if name := getattr(model, "name_or_path", None):
        return Source(model, _absolute(name), cached_revision(name), copied=True, dtype=_dtype(model))
    built_in = next((known for known, kind in BUILT_IN.items() if type(model) is kind), None)
    return Source(model, built_in, copied=True)


def _fetch(
    name: str, revision: str | None, dtype: str = "auto", class_name: str | None = None, tags: bool = False
) -> Source:
    """Load a model from a zoo, the hub or a folder. No code that it names is run."""
    if name.startswith(ZOOS):
        return _frozen(Source(_from_zoo(*name.split(":", 1)), name))
    if Path(name).is_file() or (name.startswith((".", "/", "~")) and not Path(name).is_dir()):
        raise HaltwiseError(
            f"Expected a Hugging Face model's folder, but {name} is {'a file' if Path(name).exists() else 'missing'}. "
            "For a model of your own, write a function that builds it and pass module:function."
        )
    checkpoint = Checkpoint(name, revision)
    tags = tags or TAGGER in (class_name or "")
    unmerged = None
    unread = None
    if base := checkpoint.base():
        adapted = huggingface.load_adapter(checkpoint, base, dtype, tags)
        unmerged = fingerprint(adapted)
        model = huggingface.merged(adapted)
    else:
        model, unread = huggingface.load_model(checkpoint, dtype, class_name, tags)
    revision = revision or cached_revision(name)
    return _frozen(Source(model, _absolute(name), revision, dtype=dtype, unread_head=unread, unmerged=unmerged))


def _from_zoo(zoo: str, name: str, *, pretrained: bool = True) -> nn.Module:
    library = require(zoo, f"Loading {zoo}:{name}")
    known = library.list_models() if zoo == "timm" else library.models.list_models(library.models)
    if name.partition(".")[0] not in known and "/" not in name:
        raise HaltwiseError(f"{zoo} has no model named {name!r}.{suggest(name, known)}")
    try:
        model: nn.Module = (
            library.create_model(name, pretrained=pretrained)
            if zoo == "timm"
            else library.models.get_model(name, weights="DEFAULT" if pretrained else None)
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise HaltwiseError(f"Could not fetch the weights of {zoo}:{name} ({first_line(error)}).") from error
    return model
