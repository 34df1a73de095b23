import math

import numpy as np
import pytest

from haltwise.inference.decoding import LabelDecoder, Result, ScoreDecoder


def logits(*rows):
    return np.array(rows, np.float32).reshape(len(rows), -1)


def decoded(decoder, output):
    return decoder.decode(Result(output, np.zeros(len(output), int), np.ones(len(output))))


def test_a_label_is_the_greatest_logit_s_and_its_confidence_that_one_s_probability():
    decoder = LabelDecoder(["a", "b", "c"])
    output = logits([0, math.log(3), -math.inf], [1000, 0, 0])
    result = decoded(decoder, output)
    assert result.label == ["b", "a"]
    assert result.confidence.tolist() == pytest.approx([0.75, 1])
    assert decoder.columns(result) == {"prediction": ["b", "a"], "confidence": [0.75, 1]}


def test_logits_that_share_a_name_are_one_answer():
    changed = LabelDecoder(["a", "b", "a"]).changed(logits([0, 0, 1], [0, 1, 0]), logits([1, 0, 0], [1, 0, 0]))
    assert changed.tolist() == [False, True]


def test_a_score_is_in_the_labels_units_and_changes_by_a_share_of_their_range():
    decoder = ScoreDecoder(scale=2, offset=10, range=20)
    result = decoded(decoder, logits(0, -1.5))
    assert (result.score.tolist(), result.label) == ([10, 7], None)
    assert decoder.columns(decoded(decoder, logits(0.05))) == {"prediction": [10.1]}
    assert decoder.changed(logits(0.4, -0.6), logits(0, 0)).tolist() == [False, True]


def test_a_yes_or_no_changes_only_across_a_half():
    decoder = ScoreDecoder(sigmoid=True, names=["ok", "fraud"])
    columns = decoder.columns(decoded(decoder, logits(math.log(3), -1e4)))
    assert columns == {"prediction": pytest.approx([0.75, 0]), "class": ["fraud", "ok"]}
    assert decoder.changed(logits(9, -0.01), logits(0.01, 0.01)).tolist() == [False, True]
