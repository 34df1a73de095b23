import pytest
import torch

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.selection.bounds import Budget
from haltwise.tasks.classify.classes import UNKNOWN, match_classes
from haltwise.tasks.classify.splitting import set_aside

pytestmark = pytest.mark.filterwarnings("ignore:The labels are not the model")
RIGHT, CLUELESS = torch.arange(60) % 2, torch.zeros(60, dtype=torch.long)


@pytest.mark.parametrize(
    ("pair", "outputs", "model_names", "answers", "own", "names"),
    [
        (["pos", "neg"], 2, ["NEG", "POS"], 1 - RIGHT, True, ["neg", "pos"]),
        (["0", "1"], 2, ["NEG", "POS"], RIGHT, True, ["0", "1"]),
        ([0, 1], 3, None, RIGHT, True, [0, 1, 2]),
        ([0, 1], 2, None, 1 - RIGHT, False, [0, 1]),
        ([0, 1], 1000, None, CLUELESS, False, [0, 1]),
        ([1, 2], 2, None, RIGHT, True, [1, 2]),
        (["cat", "dog"], 2, None, RIGHT, True, ["cat", "dog"]),
        (["cat", "dog"], 2, None, CLUELESS, False, ["cat", "dog"]),
        (["10", "9"], None, None, RIGHT, False, ["9", "10"]),
        (["007", "7"], None, None, RIGHT, False, ["007", "7"]),
    ],
)
def test_labels_are_the_model_s_own_classes_or_new_ones(pair, outputs, model_names, answers, own, names):
    classes = match_classes(pair * 30, outputs, model_names, lambda: answers)
    assert (classes.own, classes.names) == (own, names)
    assert [classes.names[index] for index in classes.indices(pair)] == pair


def test_a_model_s_classes_go_by_name_or_number():
    classes = match_classes(["0", "1"] * 30, 2, ["NEG", "POS"], lambda: RIGHT)
    assert classes.indices(["pos", "0", "1"]).tolist() == [1, 0, 1]
    with pytest.warns(hw.HaltwiseWarning, match="neutral"):
        assert classes.indices(["neutral", "1"]).tolist() == [UNKNOWN, 1]
    with pytest.raises(hw.HaltwiseError, match="Expected labels among"):
        classes.indices(["good", "bad"])


def test_spellings_of_one_label_are_one_class():
    with pytest.warns(hw.HaltwiseWarning, match="only by case"):
        classes = match_classes(["Cat", "Cat", "cat", "dog", "dog"], None, None, lambda: RIGHT)
    assert classes.indices(["cat", "Cat", "dog"]).tolist() == [0, 0, 1]


@pytest.mark.filterwarnings("ignore:Classes with a single")
@pytest.mark.parametrize("labels", [[0, 1] * 30 + [2], ["0", "1"] * 30 + ["9"] * 3, [10, 11, 12] * 20])
def test_numbers_out_of_range_are_a_mistake(labels):
    with pytest.raises(hw.HaltwiseError, match="range 0 to 1"):
        match_classes(labels, 2, None, lambda: RIGHT)


def test_a_guessed_order_must_fit_every_class():
    answers = torch.arange(100) % 10
    in_order, swapped = list("abcdefghij"), list("abcdefghji")
    assert match_classes(in_order * 10, 10, None, lambda: answers).own
    with pytest.warns(hw.HaltwiseWarning, match="a new final head is fitted"):
        assert not match_classes(swapped * 10, 10, None, lambda: answers).own


def test_a_model_that_does_not_know_its_own_classes_gets_a_warning():
    with pytest.warns(hw.HaltwiseWarning, match="weak reference"):
        assert match_classes([0, 1] * 30, 2, None, lambda: CLUELESS).own


def test_calibration_data_are_random_distinct_and_apart_from_the_rest():
    texts = [f"text {index // 3}" for index in range(900)]
    training, calibration = set_aside(Samples("text", texts, ["a"] * 450 + ["b"] * 450), None, Budget(0.05), seed=0)
    assert (len(training), len(calibration), len({*calibration.items})) == (600, 100, 100)
    assert not {*training.items} & {*calibration.items}
    assert 30 < calibration.labels.count("a") < 70


def test_a_group_stays_together_and_counts_once():
    data = Samples("text", [str(index) for index in range(900)], None, {"user": [str(n // 3) for n in range(900)]})
    training, calibration = set_aside(data, None, Budget(0.05), seed=0, group="user")
    assert len(calibration) == len({*calibration.columns["user"]}) == 100
    assert not {*training.columns["user"]} & {*calibration.columns["user"]}


def test_copies_are_no_calibration_samples():
    with pytest.raises(hw.HaltwiseError, match="got 100 and 2"):
        set_aside(Samples("text", [str(n) for n in range(100)]), Samples("text", ["a", "b"] * 200), Budget(0.05), 0)


def test_training_rows_that_are_in_the_calibration_data_are_left_out():
    texts = [str(index) for index in range(200)]
    training, _ = set_aside(Samples("text", texts), Samples("text", texts[100:]), Budget(0.05), seed=0)
    assert sorted(training.items) == sorted(texts[:100])
