"""A fitted denoiser."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from haltwise.data.photos import from_unit, to_unit
from haltwise.data.splits import locate
from haltwise.deploy.fitted import Fitted
from haltwise.inference.errors import HaltwiseError
from haltwise.tasks.denoise.networks import Network
from haltwise.tasks.denoise.patches import as_pixels, is_one_channel, listed, without_alpha
from haltwise.tasks.denoise.tiles import Denoised, Tiled


@dataclass(eq=False, repr=False, kw_only=True)
class Denoiser(Fitted):
    """Call it on images (rows, channels, height, width) from 0 to 1, or `predict` on files, arrays or PIL images."""

    task = "denoise"

    original: Network
    exiting: Network
    runtime: Tiled
    #: What `evaluate` simulates by default.
    sigmas: Sequence[float]

    @property
    def device(self) -> torch.device:
        return next(self.original.parameters()).device

    def exit_name(self, exit: int) -> str:
        return f"block {exit + 1}"

    def __repr__(self) -> str:
        return f"Denoiser({type(self.original).__name__}, verdict={self.verdict!r})"

    def __call__(self, images: Tensor, *, full: bool = False) -> Denoised:
        if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point() and images.numel()):
            got = f"{images.dtype} {tuple(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
            raise HaltwiseError(
                f"Expected floats (rows, channels, height, width), at least one, but got {got}. Or use `predict`."
            )
        result: Any = self.runner(full)(images.to(self.device, torch.float32))
        if full:
            result = replace(result, tile_exits=result.tile_exits + self.early_exits)
        return Denoised(*(part.to(images.device) for part in vars(result).values()))

    def predict(self, inputs: Any, *, full: bool = False) -> Any:
        """A `Denoised` for one image, with no axis of rows; or a list of them, for a list, a batch or a folder.

        Each `output` has the type and layout of its input; for a file it is an array. Images run one at a time.
        """
        results = [self._restored(item, full) for item in listed(inputs)]
        is_folder = isinstance(inputs, str | os.PathLike) and locate(inputs).is_dir()
        several = is_folder or isinstance(inputs, list | tuple) or getattr(inputs, "ndim", 0) == 4
        return results if several else results[0]

    def denoise(self, pixels: Tensor, full: bool = False) -> Denoised:
        """The result for one image (channels, height, width), whose output has the same type."""
        distinct = pixels[:1] if is_one_channel(pixels) else pixels
        result = Denoised(*(part[0] for part in vars(self(to_unit(distinct)[None], full=full)).values()))
        return replace(result, output=from_unit(result.output, pixels.dtype).expand(pixels.shape))

    def save(self, folder: str | Path) -> None:
        from haltwise.tasks.denoise.storage import save

        save(self, Path(folder))

    def _restored(self, item: Any, full: bool) -> Denoised:
        result = self.denoise(colours := without_alpha(item), full)
        if isinstance(item, Path):
            return replace(result, output=_like(None, result.output))
        return replace(result, output=_like(item, torch.cat([result.output, as_pixels(item)[len(colours) :]])))


def _like(item: Any, pixels: Tensor) -> Any:
    if isinstance(item, Tensor):
        return pixels.reshape(item.shape)
    array = pixels.permute(1, 2, 0).squeeze(2).contiguous().numpy()
    if not isinstance(item, Image.Image):
        return array if item is None else array.reshape(np.shape(item))
    image = Image.fromarray(array)
    if item.has_transparency_data:
        image.putalpha(item.convert("RGBA").getchannel("A"))
    stale = ("transparency", "icc_profile") if item.mode == "CMYK" else ("transparency",)
    image.info = {key: value for key, value in item.info.items() if key not in stale}
    return image
