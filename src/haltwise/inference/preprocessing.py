"""From raw texts or images to the batches of NumPy arrays that a model takes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from haltwise.inference.errors import require, warn
from haltwise.inference.images import open_image

#: Rows are sorted by length within a window.
WINDOW = 4096
#: An object of transformers, whose attributes differ with the architecture and the version.
HuggingFace: TypeAlias = Any
#: As read from JSON.
Settings: TypeAlias = dict[str, Any]
#: Texts, pairs of texts, images or rows of tensors.
Items: TypeAlias = Sequence[Any]
#: The positions of a batch's rows among the items, and the model's inputs for them: an array, or several.
Batch: TypeAlias = tuple[list[int], Any]


class Preprocessor(ABC):
    #: Its name in a saved folder.
    kind: ClassVar[str]
    takes: ClassVar[Literal["text", "image", "tensor"]]

    @abstractmethod
    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        """Every item once, in batches of at most `size`. With `sort`, items of like length go together."""

    def settings(self) -> Settings:
        """What `load_preprocessor` needs beside the files."""
        return {"kind": self.kind}

    def write(self, folder: Path) -> None:  # noqa: B027 - not all preprocessors have files.
        """Write any files into `folder`, making it if need be."""

    @classmethod
    def read(cls, folder: Path, options: Settings) -> Self:
        """From the files in `folder`, and the settings other than the kind."""
        return cls(**options)


def _chunks(order: Sequence[int], size: int) -> Iterator[list[int]]:
    return (list(order[start : start + size]) for start in range(0, len(order), size))


@dataclass
class TextPreprocessor(Preprocessor):
    """A Hugging Face tokenizer. Texts over `max_length` tokens are cut, with a warning."""

    tokenizer: HuggingFace
    max_length: int
    kind = "tokens"
    takes = "text"

    def __post_init__(self) -> None:
        # Looked up once: the tokenizer takes microseconds over each.
        self.fill = {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": self.tokenizer.pad_token_type_id}

    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        texts = list(items)
        if not texts:
            return
        sides = [texts] if isinstance(texts[0], str) else [list(side) for side in zip(*texts, strict=True)]
        encoded = self.tokenizer(*sides, truncation=True, max_length=self.max_length, return_attention_mask=True).data
        lengths = [len(ids) for ids in encoded["input_ids"]]
        if cut := lengths.count(self.max_length):
            warn(f"{cut} of {len(texts)} texts reach the model's limit of {self.max_length} tokens, and are cut there.")
        order = sorted(range(len(texts)), key=lengths.__getitem__) if sort else range(len(texts))
        for rows in _chunks(order, size):
            yield rows, self._padded(encoded, rows, [lengths[row] for row in rows])

    def _padded(
        self, encoded: dict[str, list[list[int]]], rows: list[int], lengths: list[int]
    ) -> dict[str, np.ndarray]:
        if min(lengths) == max(lengths) > 0:
            return {name: np.array([values[row] for row in rows], dtype=np.int64) for name, values in encoded.items()}
        # Always on the right: left padding moves a text's positions, so its answer would depend on its batch.
        real = np.arange(max(*lengths, 1)) < np.array(lengths)[:, None]
        inputs = {}
        for name, values in encoded.items():
            inputs[name] = np.full(real.shape, self.fill.get(name, 0), dtype=np.int64)
            inputs[name][real] = list(chain.from_iterable(values[row] for row in rows))
        return inputs

    def settings(self) -> Settings:
        return {"kind": self.kind, "max_length": self.max_length}

    def write(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    @classmethod
    def read(cls, folder: Path, options: Settings) -> Self:
        with quiet_transformers("This saved model") as transformers:
            return cls(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False), **options)


@dataclass
class ImageProcessor(Preprocessor):
    """A Hugging Face image processor."""

    processor: HuggingFace
    kind = "processed"
    takes = "image"

    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        for rows in _chunks(range(len(items)), size):
            yield rows, dict(self.processor([open_image(items[row], "RGB") for row in rows], return_tensors="np"))

    def write(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    @classmethod
    def read(cls, folder: Path, options: Settings) -> Self:
        with quiet_transformers("This saved model") as transformers:
            return cls(transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False))


@dataclass
class PixelPreprocessor(Preprocessor):
    """Resize so that the central `crop` share covers `height` by `width`, cut that out, scale to 0..1, normalise."""

    height: int
    width: int
    mode: Literal["RGB", "L"] = "RGB"
    crop: float = 1.0
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    kind = "pixels"
    takes = "image"

    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        mean = np.array(self.mean, dtype=np.float32)[:, None, None]
        std = np.array(self.std, dtype=np.float32)[:, None, None]
        for rows in _chunks(range(len(items)), size):
            pixels = np.stack([np.atleast_3d(np.asarray(self.fitted(items[row]))) for row in rows])
            channels_first = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
            yield rows, (channels_first / 255 - mean) / std

    def fitted(self, item: object) -> Image.Image:
        image = open_image(item, self.mode)
        size = (self.width, self.height)
        if image.size == size and self.crop == 1:
            return image
        return ImageOps.fit(image, size, Image.Resampling[self.interpolation.upper()], bleed=(1 - self.crop) / 2)

    def settings(self) -> Settings:
        return {"kind": self.kind, **asdict(self)}


@contextmanager
def quiet_transformers(purpose: str) -> Iterator[ModuleType]:
    """The transformers package, without its progress bars and load reports."""
    transformers = require("transformers", purpose, "hf")
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
