import fitting
import pytest
import torch

import haltwise as hw
from haltwise.fitting.heads import MANY_CLASSES

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


def test_a_new_head_does_not_blow_up_the_rounding_of_a_first_token_that_hardly_varies(bert):
    fitted = hw.fit(bert, fitting.texts(300), blocks=["encoder.layer.0"], tolerance=0.2)
    head = fitted.model.backbone.attached.heads[0]
    of_first_token, of_mean = (head.hidden or head.classifier).weight.chunk(2, dim=1)
    assert of_first_token.norm() < 3 * of_mean.norm()


def test_heads_for_many_classes_learn_as_well_in_bfloat16(bert, monkeypatch):
    texts, labels = fitting.texts(500)
    rare = [f"rare {number}" for number in range(MANY_CLASSES) for _ in range(3)]
    data = ([*texts, *(f"{name} {row}" for row, name in enumerate(rare))], [*labels, *rare])
    monkeypatch.setattr("haltwise.fitting.heads.STEPS", 150)
    unseen, truth = fitting.texts(100, seed=1)
    results = []
    for precision in ("no", "bf16"):
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
        fitted = hw.fit(bert, data, calibration=fitting.texts(40, seed=2), blocks=["embeddings"], tolerance=0.2)
        results.append(fitted.predict(unseen, full=True))
    assert not torch.equal(results[0].output, results[1].output)
    exact, rounded = (sum(map(str.__eq__, each.label, truth)) for each in results)
    assert exact > 80
    assert abs(exact - rounded) <= 5
