import numpy as np
import pytest
from PIL import Image

from haltwise.inference.decoding import LabelDecoder, Result
from haltwise.inference.predictor import Predictor, read_ahead
from haltwise.inference.preprocessing import WINDOW, PixelPreprocessor


def test_answers_keep_their_order_across_batches_and_windows():
    sizes = []

    def run(pixels):
        brightness = pixels.reshape(len(pixels), 1)
        sizes.append(len(pixels))
        return Result(np.hstack([1 - brightness, brightness]), brightness[:, 0] > 0.5, brightness[:, 0])

    greys = np.random.default_rng(0).integers(256, size=WINDOW + 5)
    predictor = Predictor(PixelPreprocessor(1, 1, "L"), run, LabelDecoder(["dark", "light"]), batch_size=100)
    result = predictor.predict([Image.new("L", (1, 1), grey) for grey in greys.tolist()])
    assert result.label == ["light" if grey > 127 else "dark" for grey in greys]
    assert result.exit.tolist() == (greys > 127).tolist()
    np.testing.assert_allclose(result.cost, greys / 255, atol=1e-6)
    assert max(sizes) == 100


def test_an_error_of_the_reading_thread_reaches_the_caller_after_what_was_read():
    def items():
        yield 0
        raise OSError("unreadable")

    reader = read_ahead(items())
    assert next(reader) == 0
    with pytest.raises(OSError, match="unreadable"):
        next(reader)
