"""A fitted denoiser, for images in memory and in files."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.data.photos import WRITERS, Photo, check_format, from_unit, to_unit
from haltwise.data.splits import locate
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log, track
from haltwise.papers.denoise.networks import DnCNN, Network, TwoScales
from haltwise.papers.denoise.patches import as_pixels, is_one_channel, listed, without_alpha
from haltwise.papers.denoise.tiles import Denoised, Tiled
from haltwise.papers.model import PaperModel
from haltwise.prediction.tables import PredictOptions, summary
from haltwise.storage.formats import Parts, Saved
from haltwise.tasks.fitted import Fitted, ModelSource

#: From the first exit to the last: blue, teal, yellow, red.
RAMP = torch.tensor([[40.0, 70, 220], [0, 190, 170], [250, 220, 40], [240, 40, 30]])


@dataclass(eq=False, repr=False, kw_only=True)
class DenoiseModel(PaperModel):
    original: Network
    exiting: Network
    runtime: Tiled
    #: The noise levels that `evaluate` simulates by default.
    sigmas: Sequence[float]

    def exit_name(self, exit: int) -> str:
        return f"block {exit + 1}"

    def state(self) -> tuple[Json, Parts]:
        network = self.original
        is_dncnn = isinstance(network, DnCNN)
        settings = {
            "network": "dncnn" if is_dncnn else "denoiser",
            "width": network.width,
            "depth": network.exits + 1 if is_dncnn else network.exits,
            "spares_clean": network.spares_clean,
            "tile": self.runtime.tile,
            "sigmas": self.sigmas,
        }
        return settings, self.network_parts("network")

    @classmethod
    def restore(cls, saved: Saved, device: torch.device, model: ModelSource | None, runtime: str) -> Self:
        settings = saved.settings
        kind = DnCNN if settings["network"] == "dncnn" else TwoScales

        def network(part: str) -> Network:
            made = saved.load(part, kind(settings["width"], settings["depth"]))
            made.spares_clean = settings["spares_clean"]
            return made.to(device)

        tiled = Tiled(device, tile=settings["tile"])
        return cls.from_parts(saved, "network", network, runtime=tiled, sigmas=settings["sigmas"])


class Denoiser(Fitted[DenoiseModel]):
    """A fitted denoiser. Call it on images (rows, channels, height, width) from 0 to 1, or `predict` on any others."""

    task = "denoise"
    noun = "a denoiser"
    model_type = DenoiseModel
    options = ("depth_map",)

    def __call__(self, images: Tensor, *, full: bool = False) -> Denoised:
        if not (isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point() and images.numel()):
            got = f"{images.dtype} {tuple(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
            raise HaltwiseError(
                f"Expected floats (rows, channels, height, width), at least one, but got {got}. Or use `predict`."
            )
        result = self.runner(full)(images.to(self.device, torch.float32))
        denoised = Denoised(*(part.to(images.device) for part in vars(result).values()))
        return replace(denoised, tile_exits=denoised.tile_exits + self.early_exits) if full else denoised

    def predict(self, inputs: object, *, full: bool = False) -> Any:
        """Denoise one image into a `Denoised` with no axis of rows, or a list, a batch or a folder into a list.

        Each `output` has the type and layout of its input; for a file it is an array. Images run one at a time.
        """
        results = [self._restored(item, full) for item in listed(inputs)]
        is_folder = isinstance(inputs, str | os.PathLike) and locate(inputs).is_dir()
        several = is_folder or isinstance(inputs, list | tuple) or getattr(inputs, "ndim", 0) == 4
        return results if several else results[0]

    def denoise(self, pixels: Tensor, full: bool = False) -> Denoised:
        """Denoise one image (channels, height, width), into an output of the same type."""
        distinct = pixels[:1] if is_one_channel(pixels) else pixels
        batch = self(to_unit(distinct)[None], full=full)
        result = Denoised(*(part[0] for part in vars(batch).values()))
        return replace(result, output=from_unit(result.output, pixels.dtype).expand(pixels.shape))

    def predict_file(self, source: Path, options: PredictOptions) -> Json:
        """Denoise an image file or a folder of them. `out` and `depth_map` are likewise files or folders.

        An image that fails in a folder is named in `failed`, and the others are done. Under `accelerate launch`, the
        processes share the images.
        """
        processes = Processes.join(self.device)
        located = locate(source)
        inputs = listed(located)
        out = options.out or _beside(source, located.is_dir())
        depth_map = options.depth_map
        jobs = [
            (path, _target(located, path, out), depth_map and _target(located, path, depth_map, ".png"))
            for path in inputs
        ]
        _refuse_overwriting(inputs, [path for _, *targets in jobs for path in targets if path])
        own = []
        for path, target, picture in track(processes.broadcast(jobs)[processes.rank :: processes.size], "Images"):
            try:
                own.append(self._denoise_file(path, target, picture, options.full))
            except HaltwiseError as error:
                if not located.is_dir():
                    raise
                log.warning("Skipped: %s", error)
                own.append({"file": str(path), "error": str(error)})

        rows = sorted((row for part in processes.gather(own) for row in part), key=lambda row: row["file"])
        done = [row for row in rows if "error" not in row]
        tiles = Counter(exit for row in done for exit in row.pop("exits"))
        return summary(tiles, len(self.kept), 0, out) | {
            "samples": len(done),
            "cost": sum(row["cost"] for row in done) / max(len(done), 1),
            "images": done,
            "failed": [row for row in rows if "error" in row],
        }

    def _denoise_file(self, path: Path, target: Path, picture: Path | None, full: bool) -> Json:
        photo = Photo.read(path)
        photo.check_fits(target)
        result = self.denoise(as_pixels(photo.pixels, str(path)), full)
        photo.write(target, result.output)
        if picture:
            photo.write_beside(picture, depth_picture(result, len(self.kept)))
        figures = {"sigma": round(float(result.sigma), 1), "cost": float(result.cost)}
        return {"file": str(path), "out": str(target), **figures, "exits": result.tile_exits.flatten().tolist()}

    def _restored(self, item: object, full: bool) -> Denoised:
        colours = without_alpha(item)
        result = self.denoise(colours, full)
        if isinstance(item, Path):
            return replace(result, output=_like(None, result.output))
        return replace(result, output=_like(item, torch.cat([result.output, as_pixels(item)[len(colours) :]])))


def depth_picture(result: Denoised, exits: int) -> Tensor:
    """Draw the image (3, height, width) in 8-bit grey, with each tile tinted by how deep it went."""
    ramp = torch.nn.functional.interpolate(RAMP.T[None], max(exits, 2), mode="linear", align_corners=True)[0]
    tints = ramp[:, result.tile_exits.clamp(max=exits - 1) if exits > 1 else -torch.ones_like(result.tile_exits)]
    brightness = from_unit(to_unit(result.output[len(result.output) // 2]).clamp(0, 1), torch.uint8)
    down, across = (
        torch.arange(size) * count // size for size, count in zip(brightness.shape, tints.shape[1:], strict=True)
    )
    return (tints // 2).to(torch.uint8)[:, down][:, :, across] + brightness // 2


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


def _beside(source: Path, is_folder: bool) -> Path:
    if is_folder:
        return source.resolve().with_name(f"{source.resolve().name}-denoised")
    return source.with_name(f"{source.stem}-denoised{source.suffix if source.suffix.lower() in WRITERS else '.png'}")


def _target(source: Path, path: Path, out: Path, suffix: str | None = None) -> Path:
    """Name the output file of an image. In a folder it keeps its name, plus .png if its format cannot be written."""
    if not source.is_dir() and not out.is_dir():
        check_format(out)
        return out
    if out.is_file() or (out.suffix.lower() in WRITERS and not out.exists()):
        raise HaltwiseError(f"Expected a folder for the images of {source}, but got the file name {out}.")
    target = out / (path.relative_to(source) if source.is_dir() else path.name)
    fits = path.suffix.lower() == suffix if suffix else path.suffix.lower() in WRITERS
    return target if fits else target.with_name(f"{target.name}.png")


def _refuse_overwriting(inputs: list[Path], targets: list[Path]) -> None:
    def identity(path: Path) -> object:
        return path.stat()[1:3] if path.exists() else path.resolve()  # The inode and device also see through links.

    taken = {identity(path): f"the input {path}" for path in inputs}
    for target in targets:
        if holder := taken.get(identity(target)):
            raise HaltwiseError(f"Writing {target} would overwrite {holder}. Choose another name or folder.")
        taken[identity(target)] = "another output"
