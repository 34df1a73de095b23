"""Denoising an image file or a folder of them."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.data.photos import WRITERS, Photo, check_format, from_unit, to_unit
from haltwise.data.splits import locate
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log, track
from haltwise.tasks.denoise.denoiser import Denoiser
from haltwise.tasks.denoise.patches import as_pixels, listed
from haltwise.tasks.denoise.tiles import Denoised

#: From the first exit to the last: blue, teal, yellow, red.
RAMP = torch.tensor([[40.0, 70, 220], [0, 190, 170], [250, 220, 40], [240, 40, 30]])


def predict_file(
    denoiser: Denoiser,
    source: Path,
    out: Path | None,
    inline: bool,
    *,
    full: bool = False,
    depth_map: Path | None = None,
) -> dict[str, Any]:
    """`out` and `depth_map` are files for a file, and folders for a folder. An image that fails there is named in
    `failed`, and the others are done. Under `accelerate launch`, the processes share the images.
    """
    given, source = source, locate(source)
    inputs, processes = listed(source), Processes.join(denoiser.device)
    out = out or _beside(given, source.is_dir())
    jobs = [
        (path, _target(source, path, out), depth_map and _target(source, path, depth_map, ".png")) for path in inputs
    ]
    _refuse_overwriting(inputs, [path for _, *targets in jobs for path in targets if path])
    done, failed = list[dict[str, Any]](), list[dict[str, str]]()
    own = processes.broadcast(jobs)[processes.rank :: processes.size]
    for path, target, picture in track(own, "Images") if len(own) > 1 else own:
        try:
            done.append(_denoise_file(denoiser, path, target, picture, full))
        except HaltwiseError as error:
            if not source.is_dir():
                raise
            log.warning("Skipped: %s", error)
            failed.append({"file": str(path), "error": str(error)})
    done, failed = ([row for part in processes.gather(rows) for row in part] for rows in (done, failed))
    tiles = sum((Counter(row.pop("exits")) for row in done), Counter[int]())
    exits = max(len(denoiser.plan.kept) - 1, *tiles, 0) + 1
    return {
        "samples": len(done),
        "out": str(out),
        "exit_shares": [tiles[exit] / max(tiles.total(), 1) for exit in range(exits)],
        "cost": sum(row["cost"] for row in done) / max(len(done), 1),
        "images": sorted(done, key=lambda row: row["file"]),
        "failed": failed,
    }


def depth_picture(result: Denoised, exits: int) -> Tensor:
    """The image (3, height, width) in 8-bit grey, with each tile tinted by how deep it went."""
    ramp = torch.nn.functional.interpolate(RAMP.T[None], max(exits, 2), mode="linear", align_corners=True)[0]
    tints = ramp[:, result.tile_exits.clamp(max=exits - 1) if exits > 1 else -torch.ones_like(result.tile_exits)]
    brightness = from_unit(to_unit(result.output[len(result.output) // 2]).clamp(0, 1), torch.uint8)
    down, across = (
        torch.arange(size) * count // size for size, count in zip(brightness.shape, tints.shape[1:], strict=True)
    )
    return (tints // 2).to(torch.uint8)[:, down][:, :, across] + brightness // 2


def _denoise_file(denoiser: Denoiser, path: Path, target: Path, picture: Path | None, full: bool) -> dict[str, Any]:
    photo = Photo.read(path)
    photo.check_fits(target)
    result = denoiser.denoise(as_pixels(photo.pixels, str(path)), full)
    photo.write(target, result.output)
    if picture:
        photo.write_beside(picture, depth_picture(result, len(denoiser.plan.kept)))
    figures = {"sigma": round(float(result.sigma), 1), "cost": float(result.cost)}
    return {"file": str(path), "out": str(target), **figures, "exits": result.tile_exits.flatten().tolist()}


def _beside(source: Path, is_folder: bool) -> Path:
    if is_folder:
        return source.resolve().with_name(f"{source.resolve().name}-denoised")
    return source.with_name(f"{source.stem}-denoised{source.suffix if source.suffix.lower() in WRITERS else '.png'}")


def _target(source: Path, path: Path, out: Path, suffix: str | None = None) -> Path:
    """In a folder, an image keeps its name. One in a format that is only read gets .png added."""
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
