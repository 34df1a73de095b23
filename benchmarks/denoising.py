"""The shipped denoiser: what stopping saves, how it compares with BM3D, and what a large photo takes.

pip install bm3d && python benchmarks/denoising.py DATA PHOTOS

DATA holds BSD68, packed or unpacked. PHOTOS is nature/ from Debian's mate-backgrounds. Neither was trained on.
"""

import sys
import tempfile
import time
from pathlib import Path

import bm3d
import numpy as np
import torch
from cases import haltwise, record
from PIL import Image

import haltwise as hw
from haltwise.core.staged import Subset
from haltwise.data.photos import from_unit
from haltwise.experiments.denoise import SETS, read_set
from haltwise.runtimes.timing import benchmark
from haltwise.tasks.denoise.noise import Noise, Noisy, psnr
from haltwise.tasks.denoise.patches import Examples

MIXED = (5, 15, 25, 35, 45, 55, 65, 75)
#: BM3D takes seconds an image, so it meets this many images of each kind, at these sigmas.
FEW, SIGMAS = 4, (5, 25, 50, 75)
CPU = torch.device("cpu")


def pairs(images, sigmas, stored=True):
    """Each image with the next of the `sigmas`."""
    torch.manual_seed(0)
    return [Examples(images).pair(k, Noise([sigmas[k % len(sigmas)]], stored)) for k in range(len(images))]


def stopping(denoiser, images):
    """A fixed exit runs each image whole, so only the policy pays for halos."""
    network, data = denoiser.original, pairs(images, MIXED)
    field = {"stop": denoiser} | {
        f"block-{t + 1}": denoiser.runtime.runner(Subset(network, [t]), hw.policies.Fixed())
        for t in range(1, network.exits)
    }
    scores = {name: [] for name in field}

    def scored(name):
        return lambda pair: scores[name].append((id(pair), field[name](pair[0]).output, pair[1]))

    seconds = {name: sum(times) for name, times in benchmark({name: scored(name) for name in field}, data, CPU).items()}
    quality = {
        name: np.mean(list({key: float(psnr(output, clean)) for key, output, clean in found}.values()))
        for name, found in scores.items()
    }
    full = f"block-{network.exits}"
    return {
        name: {
            "psnr": quality[name],
            "loss": quality[full] - quality[name],
            "ms": 1000 * seconds[name] / len(data),
            "speedup": seconds[full] / seconds[name],
        }
        for name in field
    }


def against_bm3d(denoiser, images):
    """The noise is not clipped, which is the noise that BM3D assumes, and BM3D is told its sigma."""

    def classical(noisy, sigma):
        pixels = noisy[0].permute(1, 2, 0).squeeze(2).double().numpy()
        output = (bm3d.bm3d if pixels.ndim == 2 else bm3d.bm3d_rgb)(pixels, sigma / 255)
        return torch.from_numpy(np.atleast_3d(output)).permute(2, 0, 1)[None]

    table = {}
    for sigma in SIGMAS:
        found = {"bm3d": [], "haltwise": []}
        for noisy, clean in pairs(images, [sigma], stored=False):
            for name, run in (("bm3d", classical), ("haltwise", lambda noisy, _: denoiser(noisy).output)):
                start, output = time.perf_counter(), run(noisy, sigma)
                found[name].append((time.perf_counter() - start, float(psnr(output, clean))))
        (slow, theirs), (fast, ours) = (np.mean(rows, 0) for rows in found.values())
        table[sigma] = {
            "bm3d": theirs,
            "haltwise": ours,
            "bm3d_ms": 1000 * slow,
            "ms": 1000 * fast,
            "speedup": slow / fast,
        }
    return table


def fidelity(denoiser, images):
    """Clean images through the file's rounding; and tiles against the whole image, at the last exit."""
    clean = [float(psnr(denoiser.predict(image).output[None] / 255, image[None] / 255)) for image in images]
    network = denoiser.original
    tiled = denoiser.runtime.runner(Subset(network, [0, network.exits - 1]), hw.policies.Fixed())
    losses = [
        float(psnr(Subset(network, [network.exits - 1])(Noisy.of(noisy))[0], truth) - psnr(tiled(noisy).output, truth))
        for noisy, truth in pairs(images[:16], MIXED)
    ]
    return {
        "clean_least": min(clean),
        "clean_median": np.median(clean),
        "tiling": np.mean(losses),
        "tiling_most": max(losses),
    }


def large(photo):
    with tempfile.TemporaryDirectory() as folder:
        noisy, _ = Examples([Image.open(photo).resize((6000, 4000))]).pair(0, Noise([25]))
        Image.fromarray(from_unit(noisy[0], torch.uint8).permute(1, 2, 0).numpy()).save(path := Path(folder, "in.tif"))
        del noisy
        report = haltwise(
            "predict", "denoiser", path, "--out", Path(folder, "out.tif"), "--depth-map", Path(folder, "depth.jpg")
        )
    return {name: report[name] for name in ("seconds", "peak_mb", "cost")}


def main(data, folder):
    denoiser, photos, colour = hw.load("denoiser", device="cpu"), sorted(folder.glob("*.jpg")), []
    table = {"24-megapixels": large(photos[0])}
    for path in photos:
        (photo := Image.open(path).convert("RGB")).thumbnail((480, 480), Image.Resampling.LANCZOS)
        colour.append(torch.from_numpy(np.array(photo)).permute(2, 0, 1))
    for kind, images in (("grey", read_set(SETS[2], data)), ("colour", colour)):
        table[f"{kind}-fidelity"] = fidelity(denoiser, images)
        table[f"{kind}-stopping"] = stopping(denoiser, images * (2 if kind == "colour" else 1))
        table[f"{kind}-bm3d"] = against_bm3d(denoiser, images[:: len(images) // FEW][:FEW])
    record("denoising", "python benchmarks/denoising.py DATA PHOTOS", table)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
