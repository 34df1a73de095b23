import pytest
import torch

import haltwise as hw
from haltwise.outputs.base import OwnHead
from haltwise.outputs.classes import UNKNOWN, Classes, class_names
from haltwise.outputs.single_label import SingleLabel

pytestmark = pytest.mark.filterwarnings("ignore:The labels are not the model")
RIGHT = torch.arange(60) % 2
CLUELESS = torch.zeros(60, dtype=torch.long)


def match_classes(labels, outputs, names, answers):
    head = outputs and OwnHead(torch.eye(outputs)[answers], names)
    return SingleLabel.of(labels, head).classes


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
    classes = match_classes(pair * 30, outputs, model_names, answers)
    assert (classes.own, classes.names) == (own, names)
    assert [classes.names[index] for index in classes.indices(pair)] == pair


def test_a_model_s_classes_go_by_name_or_number():
    classes = match_classes(["0", "1"] * 30, 2, ["NEG", "POS"], RIGHT)
    assert classes.indices(["pos", "0", "1"]).tolist() == [1, 0, 1]
    with pytest.warns(hw.HaltwiseWarning, match="neutral"):
        assert classes.indices(["neutral", "1"]).tolist() == [UNKNOWN, 1]
    with pytest.raises(hw.HaltwiseError, match="Expected labels among"):
        classes.indices(["good", "bad"])


def test_spellings_of_one_label_are_one_class():
    with pytest.warns(hw.HaltwiseWarning, match="only by case"):
        classes = match_classes(["Cat", "Cat", "cat", "dog", "dog"], None, None, RIGHT)
    assert classes.indices(["cat", "Cat", "dog"]).tolist() == [0, 0, 1]


@pytest.mark.filterwarnings("ignore:Classes with a single")
@pytest.mark.parametrize("labels", [[0, 1] * 30 + [2], ["0", "1"] * 30 + ["9"] * 3, [10, 11, 12] * 20])
def test_numbers_out_of_range_are_a_mistake(labels):
    with pytest.raises(hw.HaltwiseError, match="range 0 to 1"):
        match_classes(labels, 2, None, RIGHT)


def test_a_guessed_order_must_fit_every_class():
    answers = torch.arange(100) % 10
    in_order, swapped = list("abcdefghij"), list("abcdefghji")
    assert match_classes(in_order * 10, 10, None, answers).own
    with pytest.warns(hw.HaltwiseWarning, match="a new final head is fitted"):
        assert not match_classes(swapped * 10, 10, None, answers).own


def test_a_model_that_does_not_know_its_own_classes_gets_a_warning():
    with pytest.warns(hw.HaltwiseWarning, match="weak reference"):
        assert match_classes([0, 1] * 30, 2, None, CLUELESS).own


@pytest.mark.filterwarnings("ignore:Labels that differ")
@pytest.mark.parametrize("outputs", [None, 2])
def test_a_whole_number_is_one_label_with_a_decimal_point_or_without(outputs):
    classes = match_classes(["0", "1.0", "0.0", "1", "0", "1"] * 10, outputs, None, RIGHT)
    assert (classes.names, classes.own) == (["0", "1"], outputs is not None)
    assert classes.indices(["1.00", 1, 1.0, "0.0"]).tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("labels", [["pos", "neg", "pos"] * 20, None])
def test_two_logits_with_one_name_are_one_class(labels):
    logits = torch.eye(3)[torch.arange(60) % 3]
    output = SingleLabel.of(labels, OwnHead(logits, ["pos", "neg", "pos"]))
    assert output.own
    assert output.quality(logits, output.targets(["pos", "neg", "pos"] * 20)) == 1
    assert output.losses(logits[:3], logits[:3].flip(0), None).tolist() == [0, 0, 0]
    assert not output.changed(logits[:3], logits[:3].flip(0)).any()


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize(("labels", "way"), [([1, 2, 3], "higher"), (["-1", "0", "1"], "lower")])
def test_labels_that_count_from_elsewhere_are_refused(own, labels, way):
    with pytest.raises(hw.HaltwiseError, match=f"renumbered: each is 1 {way}"):
        Classes([0, 1, 2], own).indices(labels)


def test_labels_that_fit_the_reference_only_once_renumbered_are_refused():
    classes = Classes(list("abcdefghij"), own=False)
    answers = torch.arange(200) % 10
    assert classes.check_answers(answers, list("abcdefghij") * 20) == []
    with pytest.raises(hw.HaltwiseError, match="renumbered: they say i for j, j for i, going by 40 of 40"):
        classes.check_answers(answers, list("abcdefghji") * 20)


def test_classes_that_the_reference_merely_mistakes_are_not_refused():
    classes = Classes(list("abcdefghij"), own=False)
    answers = torch.tensor([0, 1, 2, 3, 4, 5, 6, 7] * 20)
    assert classes.check_answers(answers, list("abcdefij") * 20) == []


def test_a_reference_near_chance_is_doubted_however_accurate_it_looks():
    classes = Classes(["common", "rare"], own=True)
    labels = ["common"] * 950 + ["rare"] * 50
    [doubt] = classes.check_answers(torch.zeros(1000, dtype=torch.long), labels)
    assert "balanced accuracy is 50.0%" in doubt
    assert classes.check_answers((torch.arange(1000) >= 970).long(), labels) == []


@pytest.mark.parametrize(
    ("labels", "message"), [(range(50_001), "50,000 classes"), ([0, 1, -1] * 9, "negative"), (["a"] * 9, "two classes")]
)
def test_what_cannot_be_classes_is_refused(labels, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        class_names(labels)
