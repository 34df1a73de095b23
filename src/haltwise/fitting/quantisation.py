"""Choosing on tuning data whether the most promising exits are certified and served in int8."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.fitting.rows import HeldOutRows
from haltwise.inference.errors import HaltwiseWarning
from haltwise.inference.metrics import CertifiedLoss
from haltwise.inference.progress import log
from haltwise.models.feed import Feed
from haltwise.models.inputs import Inputs
from haltwise.plans.model import PretrainedModel
from haltwise.runtimes.onnx.graph import Graph
from haltwise.runtimes.onnx.runtime import Int8, Onnx
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.shortlist import Candidate, Shortlist
from haltwise.selection.speedup import MIN_BATCHES, measure_speedups
from haltwise.stopping.rules import Rule
from haltwise.students.networks import Encoder

ROWS_FOR_SCALES = 64
#: What int8 loses is estimated on at most this many rows, and its time on about this many.
COMPARED = 1000
FEWEST_COMPARED = 150
TIMED = 128
#: Of the float time, until it is measured.
USUAL_SHARE = 0.5
#: Tuning data may expect hardly any row to go deep. Those that do take most of the time, so int8 is judged on a rule
#: that takes at least this share of the reference's.
LEAST_COST = 0.2
#: Rounding flips close calls either way, so it is taken to lose only this share of the answers that it changes.
LOST_BY_ROUNDING = 0.2
#: The labels of this many changed answers count as much as that share. Those of a few would decide by luck.
TELLING_CHANGES = 20


def samples_for_scales(feed: Feed, samples: Samples) -> int:
    return _samples_of(ROWS_FOR_SCALES, feed, samples, 8)


def batches_for_scales(feed: Feed, samples: Samples) -> list[Inputs]:
    """Of few images, since ONNX Runtime's quantiser keeps a batch's activations of all convolutions at once."""
    size = 16 if samples.kind == "text" else 2
    return [inputs for _, inputs in feed.batches(samples, size)]


def _samples_of(rows: int, feed: Feed, samples: Samples, fewest: int) -> int:
    return max(round(rows / feed.rows_per_sample(samples)), fewest)


def in_best_precision(
    model: PretrainedModel, shortlist: Shortlist, training: Samples, limit: RiskLimit, samples: int
) -> tuple[PretrainedModel, Shortlist]:
    """With one set of exits in int8, if a test on `samples` units is then expected to gain more.

    Each set of exits takes a conversion and a copy of the weights, so all other rules stay in float32.
    """
    rule = _most_promising(shortlist, limit, samples)
    log.info("Quantising the model with the exits after %s.", ", ".join(map(model.exit_name, rule.kept)))
    feed = model.backbone.feed
    tuning = training.take(range(min(_samples_of(COMPARED, feed, training, FEWEST_COMPARED), len(training))))
    if model.output.has_soft_answers:  # With labels, one swap of two near equals would decide among so few queries.
        tuning = replace(tuning, labels=None)
    rows = HeldOutRows(model=model, samples=tuning)
    choices = [(model, shortlist)]
    with warnings.catch_warnings(action="ignore", category=HaltwiseWarning):  # They were given for all training rows.
        batches = feed.some_batches(tuning, shortlist.batch_size, max(TIMED, MIN_BATCHES * shortlist.batch_size))
        rule = _as_costly(rule, shortlist, rows)
        exact = rows.trace([rule]).outcomes[rule].losses
        in_float = model.runner(rule)
        for what, graph in _graphs(model, rule, training):
            rows.use(replace(model, int8=Int8(graph, rule.kept)))
            extra = rows.trace([rule]).outcomes[rule].losses - exact
            [speedup] = measure_speedups([rows.model.runner(rule)], in_float, batches, model.device)
            share = Processes.join(model.device).broadcast(1 / speedup.value)
            lost = limit.loss.format(float(extra.mean()))
            log.info("On tuning data, %s in int8 is %.2fx as fast, and loses %s more.", what, speedup.value, lost)
            risk = _added_risk(extra, limit.loss)
            adjusted = _adjusted(shortlist, rule, share, risk, float(extra.var()))
            choices.append((replace(model, int8=Int8(graph, rule.kept, share)), adjusted))
    best = min(choices, key=lambda choice: choice[1].expected_cost(limit, samples))
    log.info("It is certified in %s.", "int8, in whole or in part" if best[0].int8 else "float32")
    return best


def _most_promising(shortlist: Shortlist, limit: RiskLimit, samples: int) -> Rule:
    """The fastest likely rule of those exits whose int8 is expected to save most.

    The fastest of all often has exits of its own, such as a student's alone, and too slim a chance to be the result.
    """
    likely = [each for each in shortlist.sequence(limit, samples) if each.margin(limit, samples) > 0]
    fastest = {each.rule.kept: each.rule for each in (shortlist.fixed[-1], *likely)}

    def expected_cost(rule: Rule) -> float:
        return _adjusted(shortlist, rule, USUAL_SHARE, 0, 0).expected_cost(limit, samples)

    return min(fastest.values(), key=expected_cost)


def _as_costly(rule: Rule, shortlist: Shortlist, rows: HeldOutRows) -> Rule:
    """The rule on the same exits under which these `rows` cost what new ones are expected to under `rule`.

    The final heads have learned from them, so nearly all would leave at once, and int8 would seem to change nothing.
    """
    expected = {each.rule: each.cost for each in shortlist.candidates if each.rule.kept == rule.kept}
    outcomes = rows.trace(list(expected)).outcomes
    costs = torch.tensor(rows.model.staged(rule)[0].costs)
    wanted = max(expected[rule], LEAST_COST)
    return min(expected, key=lambda each: abs(float(costs[outcomes[each].exits].mean()) - wanted))


def _graphs(model: PretrainedModel, rule: Rule, training: Samples) -> Iterator[tuple[str, Graph]]:
    """All in int8; and, since the closest calls are those that reach the user's model, the students alone."""
    feed = model.backbone.feed
    last = training.take(range(len(training))[-samples_for_scales(feed, training) :])
    assert isinstance(model.runtime, Onnx)
    exact = model.runtime.graph(model.staged(rule)[0])
    whole = exact.quantised(batches_for_scales(feed, last))
    yield "the whole", whole
    students = sum(exit < model.reference - model.own_reference for exit in rule.kept)
    has_encoder = any(isinstance(each.model, Encoder) for each in model.members)
    if has_encoder and 0 < students < len(rule.kept):
        stages = whole.stages[:students] + exact.stages[students:]
        yield "the students' part", replace(whole, stages=stages, heads=whole.heads[:students] + exact.heads[students:])


def _added_risk(extra: Tensor, loss: CertifiedLoss) -> float:
    """What int8 is expected to add to every rule's loss, given the `extra` losses (samples,) on tuning data."""
    measured = max(float(extra.mean()), 0)
    if not loss.ternary:  # The safest rule's failure ends the test, so the estimate is a cautious one.
        return measured + math.sqrt(extra.var() / len(extra))
    usual = LOST_BY_ROUNDING * float(extra.abs().mean())
    changes = int(extra.count_nonzero())
    return (changes * measured + TELLING_CHANGES * usual) / (changes + TELLING_CHANGES)


def _adjusted(shortlist: Shortlist, rule: Rule, share: float, risk: float, variance: float) -> Shortlist:
    """For the exits of `rule` at that `share` of their time, with that much more `risk` and `variance`."""

    def adjusted(each: Candidate) -> Candidate:
        if each.rule.kept != rule.kept:
            return each
        return Candidate(each.rule, share * each.cost, each.risk + risk, each.variance + variance)

    families = [list(map(adjusted, family)) for family in shortlist.families]
    return replace(shortlist, fixed=list(map(adjusted, shortlist.fixed)), families=families)
