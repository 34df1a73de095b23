"""The estimate of what twice the time would gain."""

from unittest.mock import Mock

import fitting
import numpy as np
import pytest
import streamed
import torch
import transformers

import haltwise as hw
from haltwise.fitting.rounds import doubling_gain
from haltwise.fitting.searching import Plans
from haltwise.inference.metrics import CHANGED
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.shortlist import Candidate, Shortlist
from haltwise.stopping.rules import Confidence, Fixed, Rule
from haltwise.students.curve import errors_after_doubling
from haltwise.students.training import StudentTraining

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
STEPS = np.arange(100.0, 1100, 100)


def estimate(losses):
    return errors_after_doubling(dict(zip(STEPS, losses, strict=False)))


def test_a_power_law_is_carried_on():
    assert estimate(3 * STEPS**-0.5) == pytest.approx(2**-0.25)


@pytest.mark.parametrize(
    "losses",
    [
        [],
        STEPS[:5] ** -0.5,
        STEPS * 0 + 1,
        STEPS**0.1,
        [*STEPS[:9] ** -0.5, 0.04],
        STEPS**-0.5 - 0.04,
        [np.nan, *STEPS[1:] ** -0.5],
    ],
)
def test_a_short_flat_rising_or_broken_curve_gives_no_figure(losses):
    assert estimate(losses) is None


def test_noise_rarely_passes_for_learning():
    noise = np.random.default_rng(0).normal(1, 0.02, (300, len(STEPS)))
    assert sum(estimate(each) is not None for each in noise) < 8


def test_a_better_student_saves_a_part_of_what_comes_after_it():
    student, reference, unused = (Mock(logits=[None], model=object()) for _ in range(3))
    costs = (0.05, 0.1, 1.0)
    fixed = [Candidate(Rule((exit,), Fixed()), cost, 0.5 * (exit < 2), 0.1) for exit, cost in enumerate(costs)]
    family = [Candidate(Rule((1, 2), Confidence(0.9)), 0.5, 0.001, 0.001)]
    shortlist = Shortlist(fixed, [family], 2, 32)
    plans = Plans([unused, student, reference], shortlist, costs, RiskLimit(CHANGED, 0.02), 2000)
    assert doubling_gain(plans, {student.model: 0.75}) == pytest.approx(0.5 / (0.1 + 0.75 * 0.4))
    assert doubling_gain(plans, {student.model: 0.99}) is doubling_gain(plans, {unused.model: 0.5}) is None

    # A faster plan without the student just fails, and no training of that student changes this.
    fixed[0] = Candidate(Rule((0,), Fixed()), 0.05, 0.021, 0.02)
    assert doubling_gain(plans, {student.model: 0.5}) == pytest.approx(0.5 / (0.1 + 0.5 * 0.4))


def test_the_curve_of_a_student_that_equals_the_reference_is_at_zero(bert, tmp_path, monkeypatch):
    streamed.hurry(monkeypatch)
    trainings = []
    run = StudentTraining.run
    monkeypatch.setattr(StudentTraining, "run", lambda *a: trainings.append(a[0]) or run(*a))
    model = fitting.save_bert(tmp_path, transformers.BertForSequenceClassification, num_hidden_layers=2)
    hw.fit(model, fitting.texts(200)[0], student=bert, tolerance=0.2)
    training = trainings[-1]
    assert len(training.curve) == 10
    assert min(training.curve.values()) > 0
    targets = training.held_out.targets
    entropy = torch.stack([-(targets[at] * targets[at].log()).sum(1).mean() for _, at in training._checks]).mean()
    history = [{"step": 1, "validation/score": 2 * float(entropy)}]
    assert training._curve(history, hw.objectives.DeepSupervision(), 2)[1] == pytest.approx(0, abs=1e-5)
