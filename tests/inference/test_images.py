import io
import threading

import numpy as np
import pytest
from PIL import ExifTags, Image

from haltwise.inference import images
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import Packed, map_images, open_image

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


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(images, "usable_cores", lambda: 4)


def photos(count, side=130):
    contents = [io.BytesIO() for _ in range(count)]
    for shade, content in enumerate(contents):
        Image.new("L", (side, side), shade).save(content, "PNG")
    return [Packed(f"photo {shade}", content.getvalue()) for shade, content in enumerate(contents)]


def test_files_are_decoded_side_by_side_and_keep_their_order(four_cores):
    together = threading.Barrier(4)

    def shade(image):
        together.wait(60)
        return image.getpixel((0, 0))

    assert map_images(shade, photos(12), "RGB") == [(shade,) * 3 for shade in range(12)]


@pytest.mark.parametrize("items", [photos(4, side=32), [Image.new("L", (200, 200))] * 4], ids=["tiny", "opened"])
def test_tiny_files_and_a_callers_own_images_stay_in_the_callers_thread(items, four_cores):
    assert set(map_images(lambda _: threading.get_ident(), items, "L")) == {threading.get_ident()}


def test_huge_files_alone_are_decoded_in_the_callers_thread(four_cores, monkeypatch):
    monkeypatch.setattr(images, "HUGE", 150**2)
    caller = threading.get_ident()
    files = [*photos(2), *photos(2, side=151), *photos(1)]
    found = map_images(lambda image: (image.width, threading.get_ident() == caller), files, "L")
    assert found == [(130, False)] * 2 + [(151, True)] * 2 + [(130, False)]


def test_a_good_file_is_not_blamed_for_what_fails_after_it_was_read(four_cores):
    with pytest.raises(ValueError, match="reshape") as raised:
        map_images(lambda image: np.reshape(image, 7), photos(4), "L")
    assert not isinstance(raised.value, HaltwiseError)


def test_the_first_broken_file_of_a_batch_is_named(four_cores):
    files = [
        Packed(each.name, each.content[:60]) if at in (5, 7) else each for at, each in enumerate(photos(9, side=500))
    ]
    with pytest.raises(HaltwiseError, match="photo 5"):
        map_images(np.asarray, files, "L")
