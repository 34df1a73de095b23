"""The shipped denoiser: what stopping saves, how it compares with BM3D, and what a large photo takes.

pip install bm3d && python benchmarks/denoising.py DATA PHOTOS

DATA holds BSD68, packed or unpacked. PHOTOS is nature/ from Debian's mate-backgrounds. Neither was trained on.
"""

import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import bm3d
import numpy as np
import torch
from cases import haltwise, record
from PIL import Image

import haltwise as hw
from haltwise.core.staged import Subset
from haltwise.data.photos import from_unit
from haltwise.papers.denoise.noise import Noise, Noisy, psnr
from haltwise.papers.denoise.patches import as_pixels, noised
from haltwise.papers.experiments.grey_images import SETS, read_set
from haltwise.runtimes.timing import benchmark

MIXED = (5, 15, 25, 35, 45, 55, 65, 75)
#: BM3D takes seconds an image, so it meets this many images of each kind, at these sigmas.
FEW = 4
SIGMAS = (5, 25, 50, 75)
CPU = torch.device("cpu")


def pairs(images, sigmas, stored=True):
    """Each image with the next of the `sigmas`."""
    torch.manual_seed(0)
    return [noised([image], Noise([sigma], stored)) for image, sigma in zip(images, cycle(sigmas))]


def stopping(denoiser, images):
    """A fixed exit runs each image whole, so only the policy pays for halos."""
    model = denoiser.model
    data = pairs(images, MIXED)
    methods = {"stop": denoiser}
    for exit in range(1, model.original.exits):
        methods[f"block-{exit + 1}"] = model.runtime.runner(*model.cut_at(exit))
    times = benchmark(methods, [noisy for noisy, _ in data], CPU)
    quality = {}
    for name, method in methods.items():
        quality[name] = np.mean([float(psnr(method(noisy).output, clean)) for noisy, clean in data])
    full = f"block-{model.original.exits}"
    return {
        name: {
            "psnr": quality[name],
            "loss": quality[full] - quality[name],
            "ms": 1000 * np.mean(times[name]),
            "speedup": sum(times[full]) / sum(times[name]),
        }
        for name in methods
    }


def classical(noisy, sigma):
    pixels = noisy[0].permute(1, 2, 0).squeeze(2).double().numpy()
    method = bm3d.bm3d if pixels.ndim == 2 else bm3d.bm3d_rgb
    return torch.from_numpy(np.atleast_3d(method(pixels, sigma / 255))).permute(2, 0, 1)[None]


def against_bm3d(denoiser, images):
    """The noise is not clipped, which is the noise that BM3D assumes, and BM3D is told its sigma."""
    methods = {"bm3d": classical, "haltwise": lambda noisy, _: denoiser(noisy).output}
    table = {}
    for sigma in SIGMAS:
        seconds = {name: [] for name in methods}
        quality = {name: [] for name in methods}
        for noisy, clean in pairs(images, [sigma], stored=False):
            for name, method in methods.items():
                start = time.perf_counter()
                output = method(noisy, sigma)
                seconds[name].append(time.perf_counter() - start)
                quality[name].append(float(psnr(output, clean)))
        table[sigma] = {
            "bm3d": np.mean(quality["bm3d"]),
            "haltwise": np.mean(quality["haltwise"]),
            "bm3d_ms": 1000 * np.mean(seconds["bm3d"]),
            "ms": 1000 * np.mean(seconds["haltwise"]),
            "speedup": sum(seconds["bm3d"]) / sum(seconds["haltwise"]),
        }
    return table


def fidelity(denoiser, images):
    """Clean images through the file's rounding; and tiles against the whole image, at the last exit."""
    clean = [float(psnr(denoiser.predict(image).output[None] / 255, image[None] / 255)) for image in images]
    network = denoiser.model.original
    tiled = denoiser.model.runtime.runner(Subset(network, [0, network.exits - 1]), hw.policies.Fixed())
    losses = []
    for noisy, truth in pairs(images[:16], MIXED):
        whole = network(Noisy.of(noisy))[-1]
        losses.append(float(psnr(whole, truth) - psnr(tiled(noisy).output, truth)))
    return {
        "clean_least": min(clean),
        "clean_median": np.median(clean),
        "tiling": np.mean(losses),
        "tiling_most": max(losses),
    }


def write_noisy(photo, path):
    noisy, _ = noised([as_pixels(Image.open(photo).resize((6000, 4000)))], Noise([25]))
    Image.fromarray(from_unit(noisy[0], torch.uint8).permute(1, 2, 0).numpy()).save(path)


def large(photo):
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        write_noisy(photo, work / "in.tif")
        outputs = ["--out", work / "out.tif", "--depth-map", work / "depth.jpg"]
        report = haltwise("predict", "denoiser", work / "in.tif", *outputs)
    return {name: report[name] for name in ("seconds", "peak_mb", "cost")}


def thumbnail(path):
    photo = Image.open(path).convert("RGB")
    photo.thumbnail((480, 480), Image.Resampling.LANCZOS)
    return as_pixels(photo)


def main(data, folder):
    denoiser = hw.load("denoiser", device="cpu")
    photos = sorted(folder.glob("*.jpg"))
    table = {"24-megapixels": large(photos[0])}
    for kind, images in (("grey", read_set(SETS[2], data)), ("colour", list(map(thumbnail, photos)))):
        table[f"{kind}-fidelity"] = fidelity(denoiser, images)
        table[f"{kind}-stopping"] = stopping(denoiser, images * (2 if kind == "colour" else 1))
        table[f"{kind}-bm3d"] = against_bm3d(denoiser, images[:: len(images) // FEW][:FEW])
    record("denoising", "python benchmarks/denoising.py DATA PHOTOS", table)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
