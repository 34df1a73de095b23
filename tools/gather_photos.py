"""Gather the photos on which the shipped denoiser is trained and certified. Its CREDITS.md lists them.

apt-get download lomiri-wallpapers-16.04 python3-skimage, and unpack both with dpkg-deb -x into one folder. Then:
python tools/gather_photos.py DEBIAN_FOLDER flower_photos OUT
"""

import random
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

# Those under CC BY or CC0. The package's other photos are share-alike.
WALLPAPERS = ("aitzgorri", "friends", "life", "picosdeeuropa", "Picture_0B", "Picture_1A", "seeding", "sunset", "umang")
WALLPAPERS += ("Wine",)
SAMPLES = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "rocket", "text")
SIDE = 160
FLOWERS = 1000
CALIBRATION = 600
DRAWINGS = 250


def pieces(image):
    """Squares of `image`. Flat ones teach little, so most of them are left out."""
    for top in range(0, image.height - SIDE + 1, SIDE):
        for left in range(0, image.width - SIDE + 1, SIDE):
            piece = image.crop((left, top, left + SIDE, top + SIDE))
            if random.random() < 0.15 + np.abs(np.diff(np.asarray(piece.convert("L"), float))).mean() / 5:
                yield piece


def dead_leaves(colours):
    """Overlapping shapes of all sizes, which have the sharp, straight edges that flowers lack."""
    size = 3 * SIDE
    palette = np.asarray(colours.convert("RGB")).reshape(-1, 3)
    image = Image.new("RGB", (size, size), "white")
    pen = ImageDraw.Draw(image)
    tilt = random.uniform(0, np.pi)
    smallest = random.uniform(4, 25)
    for _ in range(int(2 * (size / smallest) ** 2 / 20)):
        radius = min(smallest / random.random() ** 0.6, size / 2)
        centre = complex(*random.sample(range(size), 2))
        fill = tuple(random.choice(palette))
        turn = np.exp(1j * (tilt + random.choice((0, 0, random.random()))))
        if random.random() < 0.3:
            pen.circle((centre.real, centre.imag), radius, fill)
            continue
        stretch = random.choice((1, 2, 5))
        corners = [
            centre + radius * turn * complex(x * stretch, y / stretch) for x, y in ((1, 1), (1, -1), (-1, -1), (-1, 1))
        ]
        pen.polygon([(corner.real, corner.imag) for corner in corners], fill)
    return image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)


def main(debian, flower_photos, out):
    random.seed(0)
    flowers = random.sample(sorted(flower_photos.glob("*/*.jpg")), FLOWERS + CALIBRATION)
    for part, photos in (("train", flowers[:FLOWERS]), ("calibration", flowers[FLOWERS:])):
        (out / part).mkdir(parents=True)
        for photo in photos:
            shutil.copy(photo, out / part)
    made = [dead_leaves(Image.open(photo)) for photo in flowers[:DRAWINGS]]
    for name in WALLPAPERS:
        photo = Image.open(next(debian.rglob(f"{name}_by_*.jpg"))).convert("RGB")
        for longest in (1600, 1200, 900, 650, 450):  # Shrinking removes the camera's noise and the JPEG blocks.
            photo.thumbnail((longest, longest), Image.Resampling.LANCZOS)
            made += pieces(photo)
    for name in SAMPLES:
        sample = Image.open(next(debian.rglob(f"skimage/data/{name}.*")))
        for share in (1, 0.85, 0.7, 0.5):
            made += pieces(sample.resize([int(share * size) for size in sample.size], Image.Resampling.LANCZOS))
    for number, piece in enumerate(made):
        piece.save(out / "train" / f"piece-{number:04}.png", compress_level=1)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
