import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.fitting.split import check_class_sizes, draw_units, set_aside
from haltwise.inference.metrics import ACCURACY_DROP
from haltwise.outputs.base import Groups
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Design, Ledger, short_hashes

LIMIT = RiskLimit(ACCURACY_DROP, 0.05)


def texts(*parts):
    return Samples("text", [str(each) for part in parts for each in part])


def test_calibration_data_are_random_distinct_and_apart_from_the_rest():
    data = Samples("text", [f"text {index // 3}" for index in range(900)], ["a"] * 450 + ["b"] * 450)
    training, (samples, design) = set_aside(data, None, LIMIT, seed=0)
    distinct = samples.take(range(design.distinct))
    assert (len(training), len(distinct), len({*distinct.items})) == (600, 100, 100)
    assert not {*training.items} & {*distinct.items}
    assert 30 < distinct.labels.count("a") < 70


@pytest.mark.parametrize("seed", range(6))
def test_a_frequent_input_is_tested_as_often_as_it_comes_wherever_it_lands(seed):
    _, (samples, design) = set_aside(texts(range(1400), ["often"] * 600), None, LIMIT, seed)
    assert list(samples.take(design.rows).items).count("often") / len(design.rows) == pytest.approx(0.3, abs=0.05)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 1)), max_size=60), st.integers(0, 9))
@settings(max_examples=40, derandomize=True, deadline=None)
def test_later_data_are_tested_whole_and_by_their_new_inputs(extra, seed):
    rows = [(str(text), label) for text, label in [*((text, 0) for text in range(40)), *extra]]
    data = Samples("text", *map(list, zip(*rows, strict=True)))
    samples, design = draw_units(data, Ledger(short_hashes(texts(range(-20, 5)).hashes())), seed, None)
    units = list(zip(samples.items, samples.labels, strict=True))
    assert len(set(units)) == len(units)
    assert sorted(text for text, _ in units[: design.distinct]) == sorted({text for text, _ in rows if int(text) >= 5})
    assert sorted(units[unit] for unit in design.rows) == sorted(rows)


def test_the_data_of_fit_give_the_same_test_again_without_their_training_rows():
    data = texts(range(300))
    training, units = set_aside(data, None, LIMIT, seed=0)
    samples, design = draw_units(data, Ledger(short_hashes(training.hashes())), 0, None)
    assert design == Design(100)
    assert sorted(samples.items) == sorted(units.samples.items)


def test_a_frequent_input_keeps_its_share_when_the_data_of_fit_come_again():
    data = texts(range(1400), ["often"] * 600)
    training, _ = set_aside(data, None, LIMIT, seed=0)
    samples, design = draw_units(data, Ledger(short_hashes(training.hashes())), 0, None)
    assert list(samples.take(design.rows).items).count("often") / len(design.rows) == pytest.approx(0.3, abs=0.05)


def test_without_repeats_there_is_one_test():
    _, units = set_aside(texts(range(300)), None, LIMIT, seed=0)
    assert units.design == Design(100)


def test_a_group_stays_together_and_counts_once():
    data = Samples("text", [str(index) for index in range(900)], None, {"user": [str(n // 3) for n in range(900)]})
    training, (samples, design) = set_aside(data, None, LIMIT, seed=0, group="user")
    assert design == Design(100)
    assert len({*samples.columns["user"]}) == 100
    assert not {*training.columns["user"]} & {*samples.columns["user"]}


def test_copies_are_no_distinct_samples():
    with pytest.raises(hw.HaltwiseError, match="got 100 and 2"):
        set_aside(texts(range(100)), texts("ab" * 200), LIMIT, 0)


def test_training_rows_that_are_in_the_calibration_data_are_left_out():
    training, _ = set_aside(texts(range(200)), texts(range(100, 200)), LIMIT, seed=0)
    assert sorted(map(int, training.items)) == list(range(100))


def test_a_small_class_is_told_what_it_lacks_and_what_tolerance_would_do():
    classes = Groups("class", ["common", "rare", "absent"], (torch.arange(500) < 20).long(), are_classes=True)
    with pytest.raises(hw.HaltwiseError, match="20 samples of the class rare, which lacks 26") as refusal:
        check_class_sizes(Design(500), classes, [0, 1], LIMIT)
    tolerance = float(str(refusal.value).split("a tolerance of at least ")[1].split(";")[0])
    check_class_sizes(Design(500), classes, [0, 1], RiskLimit(ACCURACY_DROP, tolerance))
    with pytest.raises(hw.HaltwiseError, match="0 samples of the class absent"):
        check_class_sizes(Design(500), classes, [0, 1, 2], RiskLimit(ACCURACY_DROP, tolerance))
