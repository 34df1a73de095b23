"""Working out how a model wants its data prepared."""

from collections import Counter
from copy import deepcopy
from typing import Any

from torch import nn

from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError, first_line, require
from haltwise.inference.images import open_image
from haltwise.inference.preprocessing import (
    ImageProcessor,
    PixelPreprocessor,
    Preprocessor,
    TextPreprocessor,
    quiet_transformers,
)
from haltwise.inference.progress import log
from haltwise.models.feed import Rows, holds_pixels
from haltwise.models.sources import Source


def choose_preprocessor(source: Source, samples: Samples, tokenizer: Any, image_size: int | None) -> Preprocessor:
    """`tokenizer` is a Hugging Face tokenizer or its name, for a model that does not bring one."""
    convolution = next((module for module in source.model.modules() if isinstance(module, nn.Conv2d)), None)
    if samples.kind == "text":
        return _tokens(source, tokenizer)
    if samples.kind == "tensor" and not (convolution and holds_pixels(samples)):
        if image_size:
            raise HaltwiseError(
                "--image-size resizes image files and uint8 pixels, but these data are tensors. Drop it."
            )
        return Rows()
    if source.is_hugging_face and source.name:
        return processed(source, image_size)
    pixels = _zoo_pixels(source) or _plain_pixels(samples, grey=getattr(convolution, "in_channels", 3) == 1)
    if image_size:
        pixels.height = pixels.width = image_size
    log.info("Images become %d x %d %s, scaled to 0..1.", pixels.height, pixels.width, pixels.mode)
    return pixels


def _tokens(source: Source, tokenizer: Any) -> TextPreprocessor:
    if tokenizer is None and not (source.is_hugging_face and source.name):
        raise HaltwiseError(
            f"The data are texts, but {type(source.model).__name__} comes with no tokenizer. "
            "Name one with --tokenizer, or pass tensors."
        )
    if tokenizer is None or not callable(tokenizer):
        name, revision = (source.name, source.revision) if tokenizer is None else (str(tokenizer), None)
        tokenizer = _pretrained("AutoTokenizer", name, revision, "The data are texts, but no tokenizer")
    else:
        tokenizer = deepcopy(tokenizer)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    config = getattr(source.model, "config", None)
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = tokenizer.pad_token_id  # type: ignore[union-attr]
    positions = getattr(config, "max_position_embeddings", None) or 512
    for name, module in source.model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            positions -= module.padding_idx + 1  # RoBERTa counts positions from after the padding's.
    return TextPreprocessor(tokenizer, min(tokenizer.model_max_length, positions))


def processed(source: Source, side: int | None) -> ImageProcessor:
    processor = _pretrained("AutoImageProcessor", source.name, source.revision, "The data are images, but no processor")
    if side:
        cropped = getattr(processor, "do_center_crop", False)
        final = dict(processor.crop_size if cropped else processor.size)
        scale = side / min(value for value in final.values() if value)
        for name in ("size", "crop_size") if cropped else ("size",):
            sizes = getattr(processor, name)
            for key, value in dict(sizes).items():
                sizes[key] = value and round(value * scale)
    return ImageProcessor(processor)


def _pretrained(auto: str, name: str | None, revision: str | None, complaint: str) -> Any:
    with quiet_transformers("Preparing the data") as transformers:
        try:
            loaded = getattr(transformers, auto).from_pretrained(name, revision=revision, trust_remote_code=False)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise HaltwiseError(
                f"{complaint} could be loaded from {name} ({first_line(error)}). Use a model made for such data."
            ) from error
    # Without its files, a tokenizer is made up of the special tokens alone, and reads every word as unknown.
    if auto == "AutoTokenizer" and len(loaded) <= len(loaded.all_special_tokens):
        raise HaltwiseError(f"{complaint} was found in {name}. Save one there, or name one with --tokenizer.")
    return loaded


def _zoo_pixels(source: Source) -> PixelPreprocessor | None:
    """The preprocessing that timm or torchvision publishes with the weights."""
    if config := getattr(source.model, "pretrained_cfg", None):
        channels, height, width = config["input_size"]
        mode: Any = "L" if channels == 1 else "RGB"
        crop, interpolation = min(config.get("crop_pct", 0.875), 1.0), config["interpolation"]
        return PixelPreprocessor(height, width, mode, crop, interpolation, config["mean"], config["std"])
    if (source.name or "").startswith("torchvision:"):
        models = require("torchvision.models", "This model")
        preset = models.get_model_weights((source.name or "").partition(":")[2]).DEFAULT.transforms()
        side, crop = preset.crop_size[0], min(preset.crop_size[0] / preset.resize_size[0], 1.0)
        return PixelPreprocessor(side, side, "RGB", crop, preset.interpolation.value, preset.mean, preset.std)
    return None


def _plain_pixels(samples: Samples, grey: bool) -> PixelPreprocessor:
    sizes = Counter(open_image(item, "L").size for item in samples.items[:: max(1, len(samples) // 50)])
    (width, height), _ = sizes.most_common(1)[0]
    return PixelPreprocessor(height, width, "L" if grey else "RGB")
