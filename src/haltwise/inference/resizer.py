"""What a plain image processor of transformers does, without its checks and copies, which take as long as the rest."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from haltwise.inference.certificate import Json
from haltwise.inference.huggingface import HuggingFace
from haltwise.inference.images import normalised

#: The image processors that resize, crop and normalise, and do nothing else.
PLAIN_PROCESSORS = ("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "MobileNetV1", "MobileNetV2", "Siglip", "ViT")
#: From this side on, ConvNeXt's processor squashes an image rather than cropping it.
SQUASHED_FROM = 384
#: The heights and widths on which a processor is compared: one that most shrink, and a small one that is very long.
COMPARED = ((601, 500), (9, 40))


@dataclass(frozen=True)
class Resizer:
    """Resizes, crops and normalises as the `config` of an image processor says, and is called as that is."""

    config: Json

    @classmethod
    def instead_of(cls, processor: HuggingFace) -> HuggingFace:
        """Give a resizer if `processor` is plain and both agree on images of noise, or else give that processor."""
        if isinstance(processor, cls):
            return processor
        resizer = cls(json.loads(processor.to_json_string()))
        rng = np.random.default_rng(0)
        noise = (Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)) for size in COMPARED)
        with suppress(KeyError, TypeError, ValueError):  # The settings are of a kind that only the processor knows.
            if resizer.is_plain and all(resizer._agrees(processor, image) for image in noise):
                return resizer
        return processor

    @property
    def is_plain(self) -> bool:
        kind = self.config.get("image_processor_type", "").partition("ImageProcessor")[0]
        return kind in PLAIN_PROCESSORS and not self.limits_length

    @property
    def limits_length(self) -> bool:
        """Whether the processor shrinks very long images further, which a comparison on others would not show."""
        return bool((self.config.get("size") or {}).get("longest_edge"))

    def __call__(self, images: Sequence[Image.Image], **options: object) -> dict[str, list[NDArray[np.float32]]]:
        config = self.config
        white = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize", True) else (0, 1)
        return {"pixel_values": [normalised(np.asarray(self._sized(image)), mean, std, white) for image in images]}

    def _sized(self, image: Image.Image) -> Image.Image:
        config = self.config
        size = config["size"]
        crop = config["crop_size"] if config.get("do_center_crop") else None
        edge = size.get("shortest_edge")
        if edge and config.get("crop_pct"):
            size = crop = {"height": edge, "width": edge}
            edge = int(edge / config["crop_pct"]) if edge < SQUASHED_FROM else None
        if edge:
            size = {"width": edge * image.width // min(image.size), "height": edge * image.height // min(image.size)}
        if config.get("do_resize", True):
            image = image.resize((size["width"], size["height"]), config.get("resample", Image.Resampling.BILINEAR))
        if crop is None:
            return image
        left = (image.width - crop["width"]) // 2
        top = (image.height - crop["height"]) // 2
        return image.crop((left, top, left + crop["width"], top + crop["height"]))

    def _agrees(self, processor: HuggingFace, image: Image.Image) -> bool:
        ours, theirs = (each([image], return_tensors=None) for each in (self, processor))
        if ours.keys() != theirs.keys():
            return False
        [own], [other] = ours["pixel_values"], theirs["pixel_values"]
        return own.shape == other.shape and np.allclose(own, other, atol=1e-6)
