"""How a fitted classifier answers."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import fitting
import numpy as np
import pytest
import torch
import transformers
from fitting import assert_same

import haltwise as hw

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


def test_easy_rows_leave_early_and_the_tolerance_holds(parity_model):
    inputs, labels = fitting.parity_data(1000, seed=2)
    result = parity_model(inputs)
    certificate = parity_model.certificate
    assert parity_model.verdict == "exits"
    assert (certificate.certified, certificate.samples, certificate.loss) == (True, 400, "accuracy drop")
    assert certificate.risk <= certificate.tolerance == 0.02
    assert certificate.caveats == ()
    assert (result.exit[inputs[:, 0] != 0] == 0).float().mean() > 0.8
    assert (result.output.argmax(1) == labels).float().mean() >= 0.98
    assert set(result.cost[result.exit == 1].tolist()) == {1}
    assert (result.cost[result.exit == 0] < 1).all()


def test_texts_get_a_new_head_and_the_user_s_own_class_names(text_model):
    texts, labels = fitting.texts(100, seed=3)
    prediction = text_model.predict(texts)
    assert sum(a == b for a, b in zip(prediction.label, labels, strict=True)) >= 90
    assert [text_model.predict([text]).exit.item() for text in texts[:20]] == prediction.exit[:20].tolist()
    torch.testing.assert_close(prediction.confidence, prediction.output.softmax(1).amax(1))


def test_tokens_give_what_texts_give(text_model, bert):
    texts, _ = fitting.texts(20, seed=3)
    tokens = transformers.AutoTokenizer.from_pretrained(bert)(texts, padding=True, return_tensors="pt")
    assert_same(text_model(**tokens), text_model.predict(texts))
    assert_same(text_model(tokens["input_ids"], attention_mask=tokens["attention_mask"]), text_model.predict(texts))


def test_long_and_empty_input(text_model, monkeypatch):
    monkeypatch.setattr(text_model.preprocessor, "has_warned", False)
    with pytest.warns(hw.HaltwiseWarning, match="1 of 2 texts reach the model's limit of 24 tokens"):
        assert text_model.predict(["card pin lost " * 40, ""]).label[0] == "cards"
    assert text_model.predict([]).label == []
    assert text_model(input_ids=torch.zeros(0, 4, dtype=torch.long)).output.shape == (0, 3)
    # A copy, since a model that fails on some input may go on through hooks.
    with pytest.raises(hw.HaltwiseError, match=r"failed on .*\(1, 99\)"):
        deepcopy(text_model)(input_ids=torch.ones(1, 99, dtype=torch.long))


def test_an_empty_array_gives_no_rows_and_a_score_that_overflows_is_named(parity_model):
    assert parity_model.predict(np.zeros((0, 2))).label == []
    with pytest.warns(hw.HaltwiseWarning, match="scores of 1 inputs are not finite"):
        assert parity_model.predict(torch.tensor([[1, 1], [3e38, 3e38]]), full=True).confidence[1].isnan()


def test_several_threads_get_right_answers(text_model):
    batches = [fitting.texts(16, seed)[0] for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(text_model.predict, batches))
    for result, batch in zip(together, batches, strict=True):
        assert_same(result, text_model.predict(batch))


def test_a_copy_of_a_fitted_model_stands_alone(parity_model):
    inputs, _ = fitting.parity_data(20)
    expected = parity_model(inputs)
    assert_same(pickle.loads(pickle.dumps(parity_model))(inputs), expected)
    copy = deepcopy(parity_model)
    copy.model.exiting.heads[0].classifier.weight.neg_()
    assert not torch.equal(copy(inputs).output, expected.output)
    assert_same(parity_model(inputs), expected)
