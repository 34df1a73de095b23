"""Getting the user's model from whatever names it, and recognising it again."""

import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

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
from haltwise.models.huggingface import CLASSIFIER, TAGGER
from haltwise.models.inputs import float_type
from haltwise.models.networks import BUILT_IN, Recogniser
from haltwise.models.sentence import CROSS_ENCODER, OWN_MODULE, SentenceSettings, sentence_class
from haltwise.models.zero_shot import PairFormat, ZeroShotClassifier, is_pipeline

FACTORY = re.compile(r"(?P<module>.+):(?P<name>[A-Za-z_]\w*)")
ZOOS = ("timm:", "torchvision:")
#: What names a function as the reference, and what stands for its logged answers.
CALL = "call:"
LOGGED = "logged"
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

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)
        if self.checkpoint and self.dtype == "auto" and device.type == "cpu" and _dtype(self.model) != "float32":
            log.info("The weights were saved in %s. On a CPU the same values run in float32.", _dtype(self.model))
            self.model.float()

    def state(self) -> Settings:
        """What `restore_source` finds and checks the model by. Without a "name", it has to be given the model."""
        state = {
            "name": self.name,
            "revision": self.revision,
            "class": type(self.model).__name__,
            "dtype": self.dtype,
            "fingerprint": self.unmerged or fingerprint(self.model),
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


@dataclass(frozen=True, kw_only=True)
class ZeroShotSource(Source):
    """A zero-shot classifier, which is saved as its `nli` model and the tokens of its hypotheses."""

    nli: Source
    form: PairFormat
    zero_shot: ZeroShot

    @classmethod
    def of(cls, nli: Source, asked: ZeroShot, form: PairFormat) -> Self:
        # Other labels make another reference of the same weights.
        whole = hashlib.sha256(repr((nli.unmerged or fingerprint(nli.model), asked, form)).encode()).hexdigest()
        return cls(ZeroShotClassifier(nli.model, asked, form), unmerged=whole, nli=nli, form=form, zero_shot=asked)

    @property
    def class_names(self) -> list[str]:
        return self.zero_shot.candidate_labels

    def move_to(self, device: torch.device) -> None:
        self.nli.move_to(device)
        self.model.to(device)

    def state(self) -> Settings:
        state = self.nli.state()
        pairs = {"fingerprint": state["fingerprint"], "format": asdict(self.form)}
        return state | {"fingerprint": self.unmerged, "zero_shot": asdict(self.zero_shot), "nli": pairs}

    def keeping(self) -> Self:
        return replace(self, nli=self.nli.keeping())

    def write(self, folder: Path) -> None:
        self.nli.write(folder)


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
    """Whether `model` stands for a Hugging Face name or folder."""
    is_name = isinstance(model, str | Path) and model not in BUILT_IN
    return is_name and not (str(model).startswith(ZOOS) or _factory(str(model)))


def open_model(model: nn.Module | str | Path, revision: str | None = None, tags: bool = False) -> Source:
    """A module is copied, so that nothing done to either later touches the other. See `load_model` for `tags`."""
    if sentence_class(model):
        return _from_encoder(model)
    if is_pipeline(model) or isinstance(model, ZeroShotClassifier):
        return open_model(model.nli if isinstance(model, ZeroShotClassifier) else cast(HuggingFace, model).model)
    if isinstance(model, nn.Module):
        return _frozen(_passed(_copy(model)))
    if not isinstance(model, str | Path):
        raise HaltwiseError(f"Expected a torch.nn.Module or a model's name, but got {type(model).__name__}.")
    if factory := _factory(str(model)):
        return _frozen(Source(_from_factory(factory["module"], factory["name"])))
    return _fetch(str(model), revision, tags=tags)


def restore_source(
    state: Settings,
    model: nn.Module | str | Path | None = None,
    weights: Mapping[str, Tensor] | None = None,
    kept: Path = Path(),
) -> Source:
    """The model whose `Source.state` this is: `model` if given, else fetched by name, or built in with `weights`.

    If its weights were saved, they are in the folder `kept`.
    """
    if asked := state.get("zero_shot"):
        own = state | {"zero_shot": None, "fingerprint": state["nli"]["fingerprint"]}
        nli = restore_source(own, model, weights, kept)
        return ZeroShotSource.of(nli, ZeroShot(**asked), PairFormat(**state["nli"]["format"]))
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
    if state["fingerprint"] not in _fingerprints(source):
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


def fingerprint(model: nn.Module) -> str:
    """A hash of the weights' values, without their names, order or type, which libraries change between versions."""
    hashes = [_hash([tensor.cpu().float()]) for tensor in _weights(model).values()]
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()


def _can_be_fetched(state: Settings) -> bool:
    """A module that the user passed may have been trained since it was loaded, or be of a class of their own."""
    try:
        return bool(type(restore_source(state).model).__name__ == state["class"])
    except HaltwiseError:
        return False


def _fingerprints(source: Source) -> Iterator[str]:
    """Every hash that a saved folder may know these weights by."""
    yield source.unmerged or fingerprint(source.model)
    # Format 1 hashed them in order.
    weights = _weights(source.model)
    yield _hash(weights.values())
    if source.is_hugging_face:
        yield _hash(weights[name] for name in huggingface.order_in_5_0(source.config.model_type, list(weights)))


def _weights(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and value.is_floating_point()}


def _hash(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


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
    """The model of transformers within a copy of a `CrossEncoder` or a `SentenceTransformer`."""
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
    """The model of a zoo, the hub or a folder. No code that it names is run."""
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


def imported(module_name: str, name: str) -> Callable[..., Any]:
    """The user's function `name`, from a module or a .py file."""
    with _users_code(module_name, name) as function:
        return function


def _from_factory(module_name: str, name: str) -> nn.Module:
    with _users_code(module_name, name) as factory:
        model = deepcopy(factory) if isinstance(factory, nn.Module) else factory()
    if not isinstance(model, nn.Module):
        raise HaltwiseError(
            f"Expected {module_name}:{name} to return a torch.nn.Module, but got {type(model).__name__}. For a "
            f"function that answers inputs, write {CALL}{module_name}:{name}."
        )
    return model


@contextmanager
def _users_code(module_name: str, name: str) -> Iterator[Callable[..., Any]]:
    file = Path(module_name)
    # A console script, unlike `python -m`, does not look for modules in the working folder.
    folder = Path()
    if file.suffix == ".py":
        folder = file.parent
        module_name = file.stem
    sys.path.insert(0, str(folder.resolve()))
    try:
        importlib.invalidate_caches()
        module = importlib.import_module(module_name)
        if not callable(function := getattr(module, name, None)):
            raise HaltwiseError(f"{module_name} has no function named {name!r}.{suggest(name, dir(module))}")
        yield function
    except HaltwiseError:
        raise
    except Exception as error:
        nearest = suggest(module_name, (path.stem for path in folder.glob("*.py") if path.stem != module_name))
        raise HaltwiseError(f"Could not run {module_name}:{name} ({first_line(error)}).{nearest}") from error
    finally:
        sys.path.remove(str(folder.resolve()))
