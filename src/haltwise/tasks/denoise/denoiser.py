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

from haltwise.core.errors import HaltwiseError
from haltwise.data.photos import from_unit, to_unit
from haltwise.deploy.fitted import Fitted
from haltwise.tasks.denoise.examples import as_pixels, listed
from haltwise.tasks.denoise.network import Network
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
        return Denoised(*(part.to(images.device) for part in vars(result).values()))

    def predict(self, inputs: Any, *, full: bool = False, batch_size: int | None = None) -> Any:
        """A `Denoised` for one image, with no axis of rows; or a list of them, for a list, a batch or a folder.

        Each `output` has the type and layout of its input; for a file it is an array. Images run one at a time.
        """
        results = [self._restored(item, full) for item in listed(inputs)]
        is_folder = isinstance(inputs, str | os.PathLike) and Path(inputs).is_dir()
        return (
            results if is_folder or isinstance(inputs, list | tuple) or getattr(inputs, "ndim", 0) == 4 else results[0]
        )

    def denoise(self, pixels: Tensor, full: bool = False) -> Denoised:
        """The result for one image (channels, height, width), whose output has the same type."""
        # Grey saved as colour has one noise in all three channels, which is not the noise of a colour photo.
        distinct = pixels[:1] if all(torch.equal(channel, pixels[0]) for channel in pixels[1:]) else pixels
        result = Denoised(*(part[0] for part in vars(self(to_unit(distinct)[None], full=full)).values()))
        return replace(result, output=from_unit(result.output, pixels.dtype).expand(pixels.shape))

    def save(self, folder: str | Path) -> None:
        from haltwise.tasks.denoise.storage import save

        save(self, Path(folder))

    def _restored(self, item: Any, full: bool) -> Denoised:
        pixels = as_pixels(item)
        # In an array or a tensor, a second or fourth channel is alpha.
        colours = len(pixels) - (len(pixels) in (2, 4) and not isinstance(item, Path))
        result = self.denoise(pixels[:colours], full)
        output: Any = torch.cat([result.output, pixels[colours:]])
        if isinstance(item, Tensor):
            return replace(result, output=output.reshape(item.shape))
        output = output.permute(1, 2, 0).contiguous().numpy()
        output = (
            output.reshape(item.shape)
            if isinstance(item, np.ndarray)
            else output[..., 0 if colours == 1 else slice(None)]
        )
        if isinstance(item, Image.Image):
            output = Image.fromarray(output)
            if item.has_transparency_data:
                output.putalpha(item.convert("RGBA").getchannel("A"))
            output.info = {key: value for key, value in item.info.items() if key != "transparency"}
        return replace(result, output=output)
