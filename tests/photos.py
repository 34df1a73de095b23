"""A real photo, drawings in classes, and the command line."""

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from haltwise.cli.main import app


def portrait():
    """(300, 256, 3) in 8 bits: the public-domain photo of Grace Hopper that matplotlib ships."""
    path = pytest.importorskip("matplotlib.cbook").get_sample_data("grace_hopper.jpg", asfileobj=False)
    return np.array(Image.open(path).reduce(2))


def with_noise(pixels, sigma, seed=0):
    white = np.iinfo(pixels.dtype).max
    noise = np.random.default_rng(seed).normal(0, sigma * white / 255, pixels.shape)
    return (pixels + noise).round().clip(0, white).astype(pixels.dtype)


def psnr(one, other):
    error = np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2)
    return 10 * np.log10(np.iinfo(np.asarray(one).dtype).max ** 2 / max(error, 1e-9))


def as_batch(pixels):
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)[None] / 255


def drawings(names, each, seed=0):
    """Each class is a pattern of its own, under noise."""
    noise = np.random.default_rng(seed)
    patterns = {name: np.random.default_rng(name).integers(0, 200, (4, 4)).repeat(5, 0).repeat(5, 1) for name in names}
    return {
        f"sign {name}": [(pattern + noise.integers(0, 55, (20, 20))).astype(np.uint8) for _ in range(each)]
        for name, pattern in patterns.items()
    }


def write_classes(folder, classes):
    for name, images in classes.items():
        (folder / name).mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(image).save(folder / name / f"{number}.png")
    return folder


def haltwise(*args):
    return CliRunner().invoke(app, [str(arg) for arg in args], catch_exceptions=False)
