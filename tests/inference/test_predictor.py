import fitting
import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

from haltwise.inference.decoding import LabelDecoder, Result
from haltwise.inference.pixels import PixelPreprocessor
from haltwise.inference.predictor import Predictor, read_ahead
from haltwise.inference.preprocessing import POOL_ITEMS, WINDOW, TextPreprocessor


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


@pytest.mark.parametrize(("padding", "most"), [("right", POOL_ITEMS), ("left", 8), ("none", 8)])
def test_a_runtime_that_groups_gets_pools_of_texts_that_are_padded_at_their_end(bert, padding, most):
    sizes = []

    def run(inputs):
        tokens = inputs["attention_mask"].sum(1)
        sizes.append(len(tokens))
        return Result(np.stack([tokens % 2 == 0, tokens % 2 == 1], 1), tokens, tokens)

    words = np.random.default_rng(0).integers(1, 12, size=POOL_ITEMS + 5)
    texts = [" ".join([fitting.FILLER[0]] * count) for count in words]
    preprocessor = TextPreprocessor(AutoTokenizer.from_pretrained(bert), 128, padding=padding)
    predictor = Predictor(preprocessor, run, LabelDecoder(["even", "odd"]), 8, pools=True)
    result = predictor.predict(texts)
    assert result.exit.tolist() == (words + 2).tolist()
    assert max(sizes) == most

    lone = predictor.predict(texts[:1])
    assert lone.label == result.label[:1]
    for name in ("output", "exit", "cost", "confidence"):
        np.testing.assert_array_equal(getattr(lone, name), getattr(result, name)[:1], strict=True)


def test_an_error_of_the_reading_thread_reaches_the_caller_after_what_was_read():
    def items():
        yield 0
        raise OSError("unreadable")

    reader = read_ahead(items())
    assert next(reader) == 0
    with pytest.raises(OSError, match="unreadable"):
        next(reader)
