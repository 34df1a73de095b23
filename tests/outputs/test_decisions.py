"""Decisions on probabilities, and logits that stand for no answer."""

import numpy as np
import pytest
import torch

from haltwise.fitting.scales import best_stretch
from haltwise.inference.decoding import Result, ScoreDecoder
from haltwise.inference.ragged import Ragged
from haltwise.outputs.classes import Classes
from haltwise.outputs.function_answers import Answer, FunctionAnswers
from haltwise.outputs.multi_label import MultiLabel
from haltwise.outputs.score import YesNo
from haltwise.outputs.single_label import SingleLabel

ABC = Classes(list("abc"), own=True)
KINDS = {
    "single-label": lambda: SingleLabel(ABC),
    "multi-label": lambda: MultiLabel(ABC, threshold=0.3),
    "yes-no": lambda: YesNo(ScoreDecoder(sigmoid=True, names=["no", "yes"]), own=True),
}


@pytest.fixture(params=KINDS)
def output(request):
    return KINDS[request.param]()


def random_logits(output, seed=0):
    return 4 * torch.randn(1000, output.decoder.width, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("factor", [0.4, 3])
def test_the_stretch_that_undoes_a_change_of_scale_is_found_and_changes_no_answer(output, factor):
    reference = random_logits(output)
    logits = output.stretched(reference, 1 / factor)
    assert not output.changed(logits, reference).any()
    assert best_stretch(output, logits, output.probabilities(reference)) == pytest.approx(factor, rel=0.02)
    assert best_stretch(output, reference, output.probabilities(reference)) == 1


def test_a_policy_stops_the_same_rows_however_far_an_exit_is_stretched(output):
    reference = random_logits(output)
    early = [reference + noise * random_logits(output, seed) for seed, noise in ((1, 0.6), (2, 0.3))]

    def exits(*factors):
        trace = output.trace([*map(output.stretched, early, factors), reference], reference, None, [0.1, 0.3, 1])
        family = output.families(trace)[0]
        return trace.replay(family.policy(float(family.scores[:, 0].median())))

    assert (exits(1, 1) == exits(3, 1.5)).float().mean() > 0.9


def test_a_threshold_counts_the_decision_on_every_label_and_no_gain_offsets_it():
    output = SingleLabel(ABC)
    reference = torch.tensor([[0.96, 0.03, 0.01], [0.96, 0.03, 0.01], [0.6, 0.3, 0.1], [0.5, 0.4, 0.1]]).log()
    logits = torch.tensor([[0.99, 0.005, 0.005], [0.9, 0.05, 0.05], [0.8, 0.1, 0.1], [0.4, 0.5, 0.1]]).log()
    labels = torch.tensor([0, 0, 0, 1])
    assert output.losses(logits, reference, labels).tolist() == [0, 0, 0, -1]
    output.thresholds = (0.95,)
    assert output.losses(logits, reference, labels).tolist() == [0, 1, 0, 0]
    assert output.losses(logits, reference, None).tolist() == [0, 1, 0, 1]
    output.thresholds = (0.2, 0.95)
    assert output.trace([logits], reference, labels, [1]).losses[:, 0].tolist() == [0, 1, 1, 0]
    decisions = {level: flags.tolist() for level, flags in output.changed_decisions(logits, reference).items()}
    assert list(decisions) == ["0.2", "0.9", "0.95", "0.99"]
    assert decisions["0.2"] == [False, False, True, False]


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_class_and_count_as_lost(output, broken):
    reference = torch.tensor([[5.0, -np.inf, -5]] * 2)[:, : output.decoder.width]
    logits = reference.clone()
    logits[1, 0] = broken
    result = output.decoder.decode(Result(logits.numpy(), np.zeros(2), np.zeros(2)))
    for column in output.decoder.columns(result).values():
        assert column[0] is not None
        assert column[1] is None
    assert result.failures() == 1
    assert output.losses(logits, reference, None).tolist() == [0, 1]


def test_an_input_with_several_positions_fails_once():
    logits = Ragged.of_rows([[2], [1], [1]]).holding(np.array([[np.nan], [np.nan], [0], [np.inf]]))
    assert Result(logits, None, None).failures() == 2


def test_what_a_function_leaves_open_counts_against_a_student():
    output = FunctionAnswers(Classes(list("abc"), own=False))
    answers = [
        Answer("a", (("a", 0.97), ("b", 0.02), ("c", 0.01))),
        Answer("a", (("a", 0.97),)),
        Answer("a", (("a", 0.6),)),
        Answer("a"),
        Answer("a"),
        Answer(),
    ]
    targets = output.targets(answers)
    logits = torch.tensor([[0.98, 0.01, 0.01]] * 6).log()
    assert output.errors(logits, targets).tolist() == [0, 0, 0, 0, 0, 1]
    output.thresholds = (0.95,)
    assert output.errors(logits, targets).tolist() == [0, 0, 1, 1, 1, 1]
    output.thresholds = (0.3,)  # In the third row, another label may have up to 0.4.
    assert output.errors(logits, targets).tolist() == [0, 0, 1, 1, 1, 1]

    soft = output.soft_targets(None, targets)
    torch.testing.assert_close(soft.sum(1), torch.ones(6))
    assert soft[1, 0] > soft[3, 0] == soft[4, 0] > soft[2, 0] > soft[5, 0] == pytest.approx(1 / 3)


def test_one_score_above_1_shows_that_none_is_a_probability():
    output = FunctionAnswers(Classes(list("abc"), own=False))
    targets = output.targets([Answer("a", (("a", score),)) for score in (0.2, 1, 3.5)])
    assert torch.equal(targets, output.targets([Answer("a")] * 3))


@pytest.mark.parametrize(("certified", "upset"), [((), [0, 1, 1]), ((0.9,), [0, 0, 1]), ((0.9, 0.99), [0, 0, 0])])
def test_a_certified_decision_counts_in_the_loss_and_not_again_as_an_upset(certified, upset):
    output = SingleLabel(ABC)
    output.thresholds = certified
    logits, reference = (
        torch.tensor([[first, 1 - first, 0] for first in firsts]).log()
        for firsts in ((0.6, 0.85, 0.98), (0.8, 0.95, 0.995))
    )
    assert output.upsets(logits, reference).tolist() == upset


def test_a_probability_without_a_sigmoid_is_a_target_between_0_and_1():
    output = YesNo(ScoreDecoder(names=["no", "yes"]), own=True)
    assert output.soft_targets(torch.tensor([[1.3], [-0.2], [0.5]]), None).tolist() == [1, 0, 0.5]
