"""Opening a Hugging Face name or folder as its owner would, and setting the model up for batches."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches

from torch import Tensor, nn

from haltwise.inference.errors import HaltwiseError, first_line, require
from haltwise.inference.huggingface import HuggingFace, quiet_transformers
from haltwise.inference.preprocessing import Settings
from haltwise.models.checkpoints import Checkpoint, is_offline, loading_error
from haltwise.models.sentence import SentenceSettings

#: The names of classes that give one answer for a whole input, and of those with any other head.
CLASSIFIER = re.compile(r"(?<!Token)(?<!Frame)Classification")
TAGGER = "ForTokenClassification"
OTHER_HEAD = re.compile(r"For[A-Z]|Head")
#: The names of a head's weights.
HEAD_WEIGHT = re.compile(r"(classif\w*|score\w*|regress\w*|head|fc)\..*weight$")
#: Where a model of several modalities keeps the part for each.
PARTS = {"text": ("text_model", "language_model"), "image": ("vision_model", "vision_tower"), "tensor": ()}
#: Keys of a configuration that show what its model takes. "pretrained_cfg" is timm's.
IMAGE_SETTINGS = {"num_channels", "image_size", "pretrained_cfg"}
TEXT_SETTINGS = {"vocab_size", "text_config"}
#: Modules and weights that came before a sibling in transformers 5.0 and no longer do, by model type.
AS_IN_VIT = [("mlp", "layernorm_before"), ("distillation_token", "position_"), ("register_tokens", "position_")]
MOVED = {
    "swin": [("layernorm_before", "attention"), ("relative_position_bias", "q_proj")],
    "segformer": [("sequence_reduction", "o_proj")],
}


def sentence_settings(checkpoint: Checkpoint, config: Settings) -> SentenceSettings:
    """Read what sentence-transformers saved beside a model with this `config`.

    Offline, a model with a head is as it was cached: the library that fetched it did not need what is missing. So is
    a model of images alone, whose answers none of those settings can change.
    """
    has_head = "Classification" in str(config.get("architectures")) or "task_type" in config
    is_for_images = bool(config.keys() & IMAGE_SETTINGS) and not config.keys() & TEXT_SETTINGS
    return SentenceSettings.of_checkpoint(
        checkpoint, config, assume_absent=(has_head or is_for_images) and is_offline()
    )


def load_model(checkpoint: Checkpoint, dtype: str, class_name: str | None, tags: bool) -> tuple[nn.Module, str | None]:
    """Load a model as the class named, or else the one that it was saved from, and say where any unread head is.

    A tagger keeps its head only if it `tags` here too.
    """
    with _loading(checkpoint.name) as transformers:
        config = checkpoint.load(transformers.AutoConfig)
        saved_as = (config.architectures or ["AutoModel"])[0]
        model, report = checkpoint.load(
            _class(transformers, class_name or saved_as, tags), dtype=dtype, output_loading_info=True
        )
    _settle_missing(checkpoint.name, model, list(report["missing_keys"]))
    if checkpoint.read("config_setfit.json", assume_absent=True):
        return model, "model_head.pkl, a pickle"
    unread = sorted(filter(HEAD_WEIGHT.match, report["unexpected_keys"]))
    return model, f"{unread[0]}, of the class {saved_as}" if unread and not hasattr(transformers, saved_as) else None


def load_adapter(adapter: Checkpoint, base: Checkpoint, dtype: str, tags: bool) -> HuggingFace:
    """Load an adapter and its base as a `peft.PeftModel`. One that holds a head makes a classifier of its base."""
    purpose = f"{adapter.name}, an adapter for {base.name},"
    peft = require("peft", purpose, "hf")
    with _loading(purpose) as transformers:
        weights = peft.load_peft_weights(adapter.name, device="cpu", revision=adapter.revision)
        weights = {name.removeprefix("base_model.model."): value for name, value in weights.items()}
        heads = [name for name in weights if HEAD_WEIGHT.match(name) and "lora_" not in name]
        task = adapter.read("adapter_config.json").get("task_type")
        config = base.load(transformers.AutoConfig)
        class_name = (config.architectures or ["AutoModel"])[0]
        if heads:
            config.num_labels = min(len(weights[name]) for name in heads)
            is_image = task != "SEQ_CLS" and type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
            class_name = "AutoModelForImageClassification" if is_image else "AutoModelForSequenceClassification"
            class_name = f"AutoModel{TAGGER}" if task == "TOKEN_CLS" and tags else class_name
        options = {"config": config, "dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = base.load(_class(transformers, class_name, tags), **options)
        _settle_missing(purpose, model, [name for name in report["missing_keys"] if name not in weights])
        model.load_state_dict(weights, strict=False)  # peft keeps the head that it replaces, which would be random.
        return peft.PeftModel.from_pretrained(
            model, adapter.name, revision=adapter.revision, strict_adapter_check="error"
        )


def merged(adapted: HuggingFace) -> nn.Module:
    """Merge the adapter of a `peft.PeftModel` into its weights, and return the plain model."""
    if adapted.active_peft_config.is_prompt_learning:
        raise HaltwiseError("Expected an adapter that can be merged, such as LoRA, but this one learns a prompt.")
    model: nn.Module = adapted.merge_and_unload()
    return model


@contextmanager
def _loading(name: str) -> Iterator[HuggingFace]:
    with quiet_transformers(f"Loading {name}") as transformers:
        try:
            yield transformers
        except HaltwiseError:
            raise
        except ImportError as error:
            raise HaltwiseError(f"{name} needs a package that is missing ({first_line(error)}). Install it.") from error
        except Exception as error:
            raise loading_error(name, error) from error


def _class(transformers: HuggingFace, name: str, tags: bool) -> HuggingFace:
    """Find the class `name`, unless its head is for another task. For somebody's own, find transformers' nearest."""
    kind = getattr(transformers, name, None)
    if tags and TAGGER in name:
        return kind or getattr(transformers, f"AutoModel{TAGGER}")
    if kind is not None and (CLASSIFIER.search(name) or not OTHER_HEAD.search(name)):
        return kind
    task = next((task for task in ("ForSequenceClassification", "ForImageClassification") if task in name), "")
    return getattr(transformers, f"AutoModel{task}")


def _settle_missing(name: str, model: nn.Module, missing: list[str]) -> None:
    for key in sorted(missing):
        if "pooler" not in key or CLASSIFIER.search(type(model).__name__):
            raise HaltwiseError(f"{name} has no weights for {key}, which would be random. Use a complete checkpoint.")
        # Never read here, but random values would give the model another fingerprint at each load.
        model.get_parameter(key).data.zero_()


def part_for(model: HuggingFace, takes: str) -> str:
    """Name the submodule of a headless model that encodes one kind of input, or "" if that is the whole model."""
    if model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        return str(next(path for path, module in model.named_modules() if module is model.get_encoder()))
    return next((name for name in PARTS[takes] if hasattr(model, name)), "")


def present_name(model: nn.Module, path: str) -> str:
    """Find the module at `path` or, if a newer library renamed it, the likest name with the same numbers."""
    numbers = re.findall(r"\d+", path)
    paths = [name for name, _ in model.named_modules() if re.findall(r"\d+", name) == numbers]
    return next(iter(get_close_matches(path, paths, n=1, cutoff=0.5)), path)


def present_weights(model: HuggingFace, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Weights of such a model, which an older transformers may have named, under the names that they have now."""
    if weights.keys() == model.state_dict().keys() or not hasattr(model, "base_model_prefix"):
        return weights
    with _loading(type(model).__name__):
        return dict(type(model).from_pretrained(None, config=model.config, state_dict=dict(weights)).state_dict())


def order_in_5_0(model_type: str, names: list[str]) -> list[str]:
    """Sort the `names` of a model's weights into the order in which transformers 5.0 held them."""
    order = list(names)
    for moved, sibling in MOVED.get(model_type, AS_IN_VIT):
        for name in names:
            parent, found, _ = name.partition(f".{moved}")
            following = [other for other in order if found and other.startswith(f"{parent}.{sibling}")]
            if following:
                order.remove(name)
                order.insert(order.index(following[0]), name)
    if model_type == "segformer":  # It held the embeddings of all stages first, then their blocks.
        order.sort(key=lambda name: (".patch_embeddings." not in name, ".blocks." not in name))
    return order
