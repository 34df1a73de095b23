import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from haltwise.inference.pixels import ImageProcessor
from haltwise.prediction.exported import write_preprocessor

SMALL = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
PLAIN = [
    ("Bit", SMALL),
    ("CLIP", SMALL | {"crop_size": {"height": 41, "width": 48}}),
    ("ConvNext", {"size": {"shortest_edge": 32}}),
    ("ViT", {"size": {"height": 20, "width": 30}, "do_normalize": False}),
]
OTHERS = [
    ("Bit", SMALL | {"size": {"shortest_edge": 37, "longest_edge": 200}}),
    ("ViT", {"size": {"max_height": 20, "max_width": 30}}),
    ("MobileViT", SMALL),
]


def in_pillow(kind, options):
    name = f"{kind}ImageProcessor"
    return (getattr(transformers, f"{name}Pil", None) or getattr(transformers, name))(**options)


@pytest.mark.parametrize(("kind", "options"), PLAIN + OTHERS)
def test_any_image_gets_the_pixels_that_its_processor_gives(kind, options):
    processor = in_pillow(kind, options)
    preprocessor = ImageProcessor(processor)

    @settings(max_examples=25)
    @given(st.integers(8, 90), st.integers(8, 90))
    @example(8, 90)
    def check(height, width):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
        [(_, ours)] = preprocessor.batches([image], 1)
        expected = processor(image, return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(ours["pixel_values"], expected, atol=1e-6)

    check()


@pytest.mark.parametrize(("kind", "options"), PLAIN)
def test_a_plain_processor_is_no_longer_called_once_it_was_compared(kind, options, monkeypatch):
    preprocessor = ImageProcessor(in_pillow(kind, options))
    images = [Image.new("RGB", (50, 40), "teal")]
    [(_, first)] = preprocessor.batches(images, 1)
    monkeypatch.setattr(preprocessor.processor, "preprocess", None)
    [(_, again)] = preprocessor.batches(images, 1)
    np.testing.assert_array_equal(again["pixel_values"], first["pixel_values"])


@pytest.mark.parametrize(("options", "is_standalone"), [(SMALL, True), (OTHERS[0][1], False)])
def test_an_exported_model_keeps_a_processor_that_treats_wide_images_otherwise(options, is_standalone, tmp_path):
    assert write_preprocessor(ImageProcessor(in_pillow("Bit", options)), tmp_path, []) == is_standalone
