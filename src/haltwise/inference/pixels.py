"""From images to the batches of pixels that a model takes."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Literal, Self

import numpy as np
from PIL import Image, ImageOps

from haltwise.inference.huggingface import HuggingFace, load_pretrained
from haltwise.inference.images import map_images, normalised, open_image
from haltwise.inference.preprocessing import Batch, Items, Preprocessor, Settings, chunks
from haltwise.inference.resizer import Resizer


@dataclass
class ImageProcessor(Preprocessor):
    """A Hugging Face image processor, or the `Resizer` that an exported model has in its place."""

    processor: HuggingFace
    kind = "processed"
    takes = "image"

    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        processor = self._quickest
        for rows in chunks(range(len(items)), size):
            images = [items[row] for row in rows]
            processed = map_images(lambda image: processor([image], return_tensors=None), images, "RGB")
            # A processor that keeps each image's proportions gives several sizes, which cannot share a batch.
            shapes = [np.shape(next(iter(each.values()))[0]) for each in processed]
            for _, group in groupby(range(len(rows)), shapes.__getitem__):
                alike = list(group)
                inputs = {name: np.stack([processed[index][name][0] for index in alike]) for name in processed[0]}
                yield [rows[index] for index in alike], inputs

    @cached_property
    def _quickest(self) -> HuggingFace:
        return Resizer.instead_of(self.processor)

    def alone(self, item: object) -> object:
        return dict(self.processor(open_image(item, "RGB"), return_tensors="pt"))

    def write(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    @classmethod
    def read(cls, folder: Path, options: Settings) -> Self:
        return cls(load_pretrained("AutoImageProcessor", str(folder)))


@dataclass
class PixelPreprocessor(Preprocessor):
    """Resize so that the central `crop` share covers `height` by `width`, cut that out, scale to 0..1, normalise.

    With a `crop_mode`, the steps are those of timm and torchvision to the pixel: "center" keeps the proportions and
    loses the edges, "squash" keeps the edges and loses the proportions, and "border" keeps both by adding a margin.
    """

    height: int
    width: int
    mode: Literal["RGB", "L"] = "RGB"
    crop: float = 1.0
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    crop_mode: Literal["center", "squash", "border"] | None = None
    kind = "pixels"
    takes = "image"

    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        for rows in chunks(range(len(items)), size):
            images = [items[row] for row in rows]
            pixels = map_images(lambda image: np.atleast_3d(np.asarray(self._sized(image))), images, self.mode)
            yield rows, normalised(pixels, self.mean, self.std)

    def fitted(self, item: object) -> Image.Image:
        return self._sized(open_image(item, self.mode))

    def _sized(self, image: Image.Image) -> Image.Image:
        size = (self.width, self.height)
        if image.size == size and self.crop == 1:
            return image
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crop_mode is None:
            return ImageOps.fit(image, size, resampling, bleed=(1 - self.crop) / 2)
        image = image.resize(self._resized(image.width, image.height), resampling)
        canvas = Image.new(self.mode, size, tuple(round(255 * value) for value in self.mean))
        canvas.paste(image, (_offset(self.width - image.width), _offset(self.height - image.height)))
        return canvas

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        target_width = int(self.width / self.crop)
        target_height = int(self.height / self.crop)
        if self.crop_mode == "squash":
            return target_width, target_height
        if self.crop_mode == "center" and target_width == target_height:
            return target_width * width // min(width, height), target_height * height // min(width, height)
        ratios = (width / target_width, height / target_height)
        ratio = max(ratios) if self.crop_mode == "border" else min(ratios)
        return max(round(width / ratio), 1), max(round(height / ratio), 1)

    def settings(self) -> Settings:
        return {"kind": self.kind, **asdict(self)}


def _offset(margin: int) -> int:
    """Find where an image begins that is centred with this much room to spare, rounded as torchvision rounds it."""
    return margin // 2 if margin > 0 else round(margin / 2)
