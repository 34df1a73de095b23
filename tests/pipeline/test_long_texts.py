import fitting
import pytest

import haltwise as hw


@pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
def test_a_fit_on_long_texts_keeps_its_caveat(bert, text_model, tmp_path):
    texts, labels = fitting.texts(150)
    texts = [text + " please" * 30 * (at % 4 > 0) for at, text in enumerate(texts)]
    hw.fit(bert, (texts, labels), tolerance=0.2, student="none", out=tmp_path)
    loaded = hw.load(tmp_path)
    again = hw.calibrate(loaded, (texts, labels), tolerance=0.3)
    counts = [sum("over 24 tokens" in each for each in one.certificate.caveats) for one in (loaded, again, text_model)]
    assert counts == [1, 1, 0]
