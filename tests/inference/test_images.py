import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from haltwise.inference import images
from haltwise.inference.images import Packed, open_image

PIXELS = np.random.default_rng(0).integers(0, 256, (37, 20, 4), np.uint8)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("stored", ["RGB", "RGBA", "LA", "P", "L", "1"])
def test_strips_give_the_pixels_of_the_whole_image(stored, mode, monkeypatch):
    monkeypatch.setattr(images, "STRIP", 100)
    image = Image.fromarray(PIXELS).convert(stored)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(content := io.BytesIO(), "PNG", exif=exif)
    upright = Image.open(content).transpose(Image.Transpose.ROTATE_270).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert(mode)
    np.testing.assert_array_equal(open_image(Packed("photo", content.getvalue()), mode), expected)


def test_all_strips_of_a_deep_image_share_its_range(monkeypatch):
    monkeypatch.setattr(images, "STRIP", 1)
    image = Image.fromarray(np.array([[0, 1], [255, 51]], np.float32))
    assert np.asarray(open_image(image, "L")).tolist() == [[0, 1], [255, 51]]
