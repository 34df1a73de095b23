"""Working out how a model wants its data prepared."""

import inspect
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from typing import Literal

from torch import Tensor, nn

from haltwise.data.samples import Samples
from haltwise.inference.entities import Windows
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning, require
from haltwise.inference.huggingface import HuggingFace, load_pretrained
from haltwise.inference.images import open_image
from haltwise.inference.pixels import ImageProcessor, PixelPreprocessor
from haltwise.inference.preprocessing import WORD_MASK, Preprocessor, Settings, TextPreprocessor, fixed_items
from haltwise.inference.progress import log
from haltwise.inference.ranking import Candidates
from haltwise.models.blocks import Pooling
from haltwise.models.checkpoints import Checkpoint
from haltwise.models.cut import difference
from haltwise.models.feed import Rows, holds_pixels
from haltwise.models.inputs import name_inputs
from haltwise.models.sources import Source

#: The limit for a model and a tokenizer that state none. A tokenizer says so with a huge number.
USUAL_LENGTH = 512
NO_LIMIT = 10**9
#: The poolings of sentence-transformers that a head's first token and mean do not cover.
POOLINGS: dict[str, Pooling] = {"lasttoken": "last", "max": "max", "weightedmean": "weighted"}


def choose_preprocessor(
    source: Source,
    samples: Samples,
    tokenizer: object,
    image_size: int | None,
    for_texts: type[TextPreprocessor] = TextPreprocessor,
) -> Preprocessor:
    """Choose how to prepare `samples`. `tokenizer` is one of Hugging Face or its name, for a model that brings none."""
    convolution = next((module for module in source.model.modules() if isinstance(module, nn.Conv2d)), None)
    if samples.kind == "text":
        preprocessor = _text_preprocessor(source, open_tokenizer(source, tokenizer), for_texts)
        preprocessor.single = isinstance(samples.items[0], str)
        if isinstance(preprocessor, Windows):
            preprocessor.bert_words = True
        if isinstance(preprocessor, Candidates):
            preprocessor.scored = any(query.scores for query in samples.items)
        return preprocessor
    if samples.kind == "tensor" and not (convolution and holds_pixels(samples)):
        if image_size:
            raise HaltwiseError(
                "--image-size resizes image files and uint8 pixels, but these data are tensors. Drop it."
            )
        return Rows()
    if source.checkpoint:
        return processed(source, image_size)
    pixels = _zoo_pixels(source) or _plain_pixels(samples, grey=getattr(convolution, "in_channels", 3) == 1)
    if image_size:
        pixels.height = pixels.width = image_size
    log.info("Images become %d x %d %s, scaled to 0..1.", pixels.height, pixels.width, pixels.mode)
    return pixels


def choose_pooling(source: Source, preprocessor: Preprocessor) -> Pooling:
    """Choose what heads read of a sequence beside its mean: for sentence-transformers, what it was trained to pool."""
    if WORD_MASK in preprocessor.context:
        return "none"
    if isinstance(preprocessor, TextPreprocessor):
        return next((pooling for mode, pooling in POOLINGS.items() if mode in source.sentence.pooling), "first")
    return "first"


def _holder(source: Source, file: str) -> Checkpoint:
    """Find the checkpoint to read `file` from: the model's own or, for an adapter that lacks it, that of its base."""
    checkpoint = source.checkpoint
    assert checkpoint is not None
    return checkpoint if checkpoint.read(file) else checkpoint.base() or checkpoint


def open_tokenizer(source: Source, given: object) -> HuggingFace:
    """Open a tokenizer that nothing else holds: a copy of the one `given` or named, or else the model's."""
    if given is None and source.encoder is not None:
        given = source.encoder.tokenizer
    if callable(given):
        return deepcopy(given)
    if given is not None:
        return load_pretrained("AutoTokenizer", str(given))
    if source.checkpoint is None:
        raise HaltwiseError(
            f"The data are texts, but {type(source.model).__name__} comes with no tokenizer. "
            "Name one with --tokenizer, or pass tensors."
        )
    holder = _holder(source, "tokenizer_config.json")
    return load_pretrained("AutoTokenizer", holder.name, holder.revision)


def _text_preprocessor(source: Source, tokenizer: HuggingFace, kind: type[TextPreprocessor]) -> TextPreprocessor:
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    return kind(
        tokenizer,
        max_length=stated_length(source, tokenizer) or USUAL_LENGTH,
        pad_id=_pad_id(source, tokenizer),
        prompt=source.sentence.prompt,
        lowercase=source.sentence.lowercase,
    )


def stated_length(source: Source, tokenizer: HuggingFace) -> int | None:
    """Find the most tokens that the model reads, if it or its `tokenizer` says."""
    limit = min(source.sentence.max_length or tokenizer.model_max_length, _positions(source))
    return int(limit) if limit < NO_LIMIT else None


def _positions(source: Source) -> int:
    """Count the tokens that the model has positions for."""
    config = source.config.get_text_config() if source.is_hugging_face else getattr(source.model, "config", None)
    positions = getattr(config, "max_position_embeddings", None) or -1
    if positions < 0:
        return NO_LIMIT if source.is_hugging_face else USUAL_LENGTH
    for name, module in source.model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(positions - module.padding_idx - 1)  # RoBERTa counts positions from after the padding's.
    return positions


def own_pad_id(source: Source) -> int | None:
    """Find the id that a Hugging Face model takes for padding. A decoder reads the last token that is not this one."""
    config = source.config.get_text_config()
    stated: int | None = getattr(config, "pad_token_id", None)
    return stated if stated is not None and 0 <= stated < getattr(config, "vocab_size", NO_LIMIT) else None


def _pad_id(source: Source, tokenizer: HuggingFace) -> int:
    if not source.is_hugging_face:
        return int(tokenizer.pad_token_id or 0)
    if (own := own_pad_id(source)) is not None:
        return own
    size = getattr(source.config.get_text_config(), "vocab_size", len(tokenizer))
    ending = tokenizer("a")["input_ids"][-1:]  # Taken for padding, this would be skipped.
    candidates = [tokenizer.pad_token_id, *tokenizer.all_special_ids]
    return int(next((each for each in candidates if each in range(size) and each not in ending), size - 1))


def processed(source: Source, side: int | None) -> ImageProcessor:
    """Open a Hugging Face model's image processor, and make it give images of this `side` if there is one."""
    holder = _holder(source, "preprocessor_config.json")
    processor = load_pretrained("AutoImageProcessor", holder.name, holder.revision)
    if side:
        cropped = getattr(processor, "do_center_crop", False)
        final = dict((processor.crop_size if cropped else getattr(processor, "size", None)) or {})
        if not any(final.values()):
            raise HaltwiseError(f"{type(processor).__name__} has no size for --image-size to change. Drop it.")
        scale = side / min(value for value in final.values() if value)
        for name in ("size", "crop_size") if cropped else ("size",):
            sizes = getattr(processor, name)
            for key, value in dict(sizes).items():
                sizes[key] = value and round(value * scale)
    return ImageProcessor(processor)


def _zoo_pixels(source: Source) -> PixelPreprocessor | None:
    """Read the preprocessing that timm or torchvision publishes with the weights."""
    if config := getattr(source.model, "pretrained_cfg", None):
        channels, height, width = config["input_size"]
        mode: Literal["RGB", "L"] = "L" if channels == 1 else "RGB"
        crop = config.get("crop_pct") or 0.875
        crop_mode = config.get("crop_mode", "center")
        return PixelPreprocessor(
            height, width, mode, crop, config["interpolation"], config["mean"], config["std"], crop_mode
        )
    if source.name and source.name.startswith("torchvision:"):
        models = require("torchvision.models", "This model")
        preset = models.get_model_weights(source.name.partition(":")[2]).DEFAULT.transforms()
        side = preset.crop_size[0]
        crop = math.nextafter(side / preset.resize_size[0], 0)  # Rounded down, so that dividing by it gives the size.
        return PixelPreprocessor(side, side, "RGB", crop, preset.interpolation.value, preset.mean, preset.std, "center")
    return None


def _plain_pixels(samples: Samples, grey: bool) -> PixelPreprocessor:
    sizes = Counter(open_image(item, "L").size for item in samples.items[:: max(1, len(samples) // 50)])
    (width, height), _ = sizes.most_common(1)[0]
    return PixelPreprocessor(height, width, "L" if grey else "RGB")


def preprocess_fixed_items(preprocessor: Preprocessor) -> dict[str, Tensor]:
    """Preprocess two fixed texts or an image, by which a preprocessor is checked when it is loaded."""
    if preprocessor.takes == "tensor":
        return {}
    preprocessor, _ = preprocessor.plain([])
    [items] = fixed_items(preprocessor.takes)
    with warnings.catch_warnings(action="ignore", category=HaltwiseWarning):
        _, inputs = next(preprocessor.batches(items, len(items)))
    return name_inputs(inputs, ["pixels"])


def check_preprocessor(preprocessor: Preprocessor, expected: Mapping[str, Tensor]) -> None:
    found = preprocess_fixed_items(preprocessor) if expected else {}
    # Libraries resize images slightly differently.
    allowed = 0.02 if preprocessor.takes == "image" else 0
    for name, value in expected.items():
        if name not in found or difference(value, found[name]) > allowed:
            raise HaltwiseError(
                f"The saved preprocessor gives other {name} than when it was saved, so the certificate does not hold. "
                "Use the version of transformers of that time, or fit again."
            )


def allow_image_size(model: nn.Module, side: int) -> None:
    """Have a vision transformer made for another size interpolate its positions, which it does only if asked."""
    module: HuggingFace
    for module in model.modules():
        if getattr(module, "dynamic_img_size", None) is False and module.patch_embed.img_size[-1] != side:
            # What timm's constructor sets for `dynamic_img_size=True`.
            module.dynamic_img_size = True
            vars(module.patch_embed).update(strict_img_size=False, flatten=False, output_fmt="NHWC")
            return
        if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
            config = getattr(module, "config", None)
            if getattr(getattr(config, "vision_config", config), "image_size", side) != side:
                module.register_forward_pre_hook(_interpolating, with_kwargs=True)
            return


def _interpolating(module: nn.Module, args: tuple[object, ...], kwargs: Settings) -> tuple[object, Settings]:
    return args, kwargs | {"interpolate_pos_encoding": True}
