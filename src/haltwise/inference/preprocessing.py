"""From raw texts, images or rows to the batches of tensors that a model takes."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from haltwise.inference.errors import require, warn
from haltwise.inference.images import open_image

#: Rows are sorted by length within a window.
WINDOW = 4096
#: The places of a batch's rows among the items, and the model's inputs for them.
Batch = tuple[list[int], Any]


class Encoder(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def batches(self, items: Sequence[Any], size: int, sort: bool = False) -> Iterator[Batch]:
        """Every item once, in batches of at most `size`. With `sort`, items of like length go together."""

    def settings(self) -> dict[str, Any]:
        """What `load_encoder` needs beside the files."""
        return {}

    def write(self, folder: Path) -> None:  # noqa: B027 - most encoders have no files.
        """Write any files into `folder`, making it if need be."""


def _chunks(order: Sequence[int], size: int) -> Iterator[list[int]]:
    return (list(order[start : start + size]) for start in range(0, len(order), size))


@dataclass
class Tokens(Encoder):
    """A Hugging Face tokenizer. Texts over `max_length` tokens are cut, with a warning."""

    tokenizer: Any
    max_length: int
    kind = "tokens"

    def batches(self, items: Sequence[Any], size: int, sort: bool = False) -> Iterator[Batch]:
        texts = list(items)
        if not texts:
            return
        sides = [texts] if isinstance(texts[0], str) else [list(side) for side in zip(*texts, strict=True)]
        encoded = self.tokenizer(*sides, truncation=True, max_length=self.max_length, return_attention_mask=True)
        lengths = np.array([len(ids) for ids in encoded["input_ids"]])
        if cut := int((lengths == self.max_length).sum()):
            warn(f"{cut} of {len(texts)} texts reach the model's limit of {self.max_length} tokens, and are cut there.")
        fill = {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": self.tokenizer.pad_token_type_id}
        for rows in _chunks(lengths.argsort(kind="stable").tolist() if sort else range(len(texts)), size):
            # Always on the right: left padding moves a text's positions, so its answer would depend on its batch.
            real = np.arange(max(lengths[rows].max(), 1)) < lengths[rows, None]
            inputs = {name: np.full(real.shape, fill.get(name, 0), dtype=np.int64) for name in encoded}
            for name, padded in inputs.items():
                padded[real] = list(chain.from_iterable(map(encoded[name].__getitem__, rows)))
            yield rows, {name: torch.from_numpy(padded) for name, padded in inputs.items()}

    def settings(self) -> dict[str, Any]:
        return {"max_length": self.max_length}

    def write(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


@dataclass
class Processed(Encoder):
    """A Hugging Face image processor."""

    processor: Any
    kind = "processed"

    def batches(self, items: Sequence[Any], size: int, sort: bool = False) -> Iterator[Batch]:
        for rows in _chunks(range(len(items)), size):
            yield rows, dict(self.processor([open_image(items[row], "RGB") for row in rows], return_tensors="pt"))

    def write(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)


@dataclass
class Pixels(Encoder):
    """Resize so that the central `crop` share covers `height` by `width`, cut that out, scale to 0..1, normalise."""

    height: int
    width: int
    mode: Literal["RGB", "L"] = "RGB"
    crop: float = 1.0
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    kind = "pixels"

    def batches(self, items: Sequence[Any], size: int, sort: bool = False) -> Iterator[Batch]:
        mean, std = torch.tensor(self.mean)[:, None, None], torch.tensor(self.std)[:, None, None]
        for rows in _chunks(range(len(items)), size):
            pixels = torch.from_numpy(np.stack([np.atleast_3d(np.asarray(self.fitted(items[row]))) for row in rows]))
            yield rows, (pixels.permute(0, 3, 1, 2).contiguous() / 255 - mean) / std

    def fitted(self, item: Any) -> Image.Image:
        image, size = open_image(item, self.mode), (self.width, self.height)
        if image.size == size and self.crop == 1:
            return image
        return ImageOps.fit(image, size, Image.Resampling[self.interpolation.upper()], bleed=(1 - self.crop) / 2)

    def settings(self) -> dict[str, Any]:
        return asdict(self)


class Rows(Encoder):
    """Tensors that are the model's inputs already. Nothing is padded: only rows of one shape share a batch."""

    kind = "rows"

    def batches(self, items: Sequence[Any], size: int, sort: bool = False) -> Iterator[Batch]:
        waiting: defaultdict[Any, dict[int, Any]] = defaultdict(dict)
        for index, item in enumerate(items):
            shapes = tuple(tensor.shape for tensor in tree_leaves(item))
            waiting[shapes][index] = item
            if len(waiting[shapes]) == size:
                yield self._stacked(waiting.pop(shapes))
        yield from map(self._stacked, waiting.values())

    @staticmethod
    def _stacked(rows: Mapping[int, Any]) -> Batch:
        def scaled(tensor: Tensor) -> Tensor:
            return tensor / 255 if tensor.dtype == torch.uint8 and tensor.ndim > 2 else tensor

        return list(rows), tree_map(scaled, default_collate(list(rows.values())))


@contextmanager
def quiet_transformers(purpose: str) -> Iterator[Any]:
    """The transformers package, without its progress bars and load reports."""
    transformers = require("transformers", purpose, "hf")
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_encoder(settings: Mapping[str, Any], folder: Path) -> Encoder:
    kind, options = settings["kind"], {name: value for name, value in settings.items() if name != "kind"}
    if kind in (Pixels.kind, Rows.kind):
        return Pixels(**options) if kind == Pixels.kind else Rows()
    with quiet_transformers("This saved model") as transformers:
        auto = transformers.AutoTokenizer if kind == Tokens.kind else transformers.AutoImageProcessor
        loaded = auto.from_pretrained(folder, trust_remote_code=False)
    return Tokens(loaded, **options) if kind == Tokens.kind else Processed(loaded)
