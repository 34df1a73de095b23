"""Choosing on tuning data whether the most promising exits are certified and served in int8."""

import warnings
from dataclasses import replace

from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseWarning
from haltwise.inference.progress import log
from haltwise.models.feed import Feed
from haltwise.runtimes.onnx.runtime import Int8, Onnx
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.shortlist import Candidate, Shortlist
from haltwise.selection.speedup import MIN_BATCHES, measure_speedups
from haltwise.tasks.pretrained.model import PretrainedModel
from haltwise.tasks.pretrained.rows import HeldOutRows

ROWS_FOR_SCALES = 64
#: What int8 loses is estimated on at most this many rows, and its time on about this many.
COMPARED = 1000
FEWEST_COMPARED = 150
TIMED = 128


def samples_for_scales(feed: Feed, samples: Samples) -> int:
    return _samples_of(ROWS_FOR_SCALES, feed, samples, 8)


def _samples_of(rows: int, feed: Feed, samples: Samples, fewest: int) -> int:
    return max(round(rows / feed.rows_per_sample(samples)), fewest)


def in_best_precision(
    model: PretrainedModel, shortlist: Shortlist, training: Samples, limit: RiskLimit, samples: int
) -> tuple[PretrainedModel, Shortlist]:
    """With the exits of the fastest likely rule in int8, if a test on `samples` units is then likely to pass a faster.

    Each set of exits takes a conversion and a copy of the weights, so all other rules stay in float32.
    """
    likely = [each for each in shortlist.sequence(limit, samples) if each.margin(limit, samples) > 0]
    rule = min(likely, key=lambda each: each.effective_cost, default=shortlist.fixed[-1]).rule
    log.info("Quantising the model with the exits after %s.", ", ".join(map(model.exit_name, rule.kept)))
    feed = model.backbone.feed
    tuning = training.take(range(min(_samples_of(COMPARED, feed, training, FEWEST_COMPARED), len(training))))
    rows = HeldOutRows(model=model, samples=tuning)
    with warnings.catch_warnings(action="ignore", category=HaltwiseWarning):  # They were given for all training rows.
        last = training.take(range(len(training))[-samples_for_scales(feed, training) :])
        scales = [inputs for _, inputs in feed.batches(last, 16)]
        batches = feed.some_batches(tuning, shortlist.batch_size, max(TIMED, MIN_BATCHES * shortlist.batch_size))
        assert isinstance(model.runtime, Onnx)
        graph = model.runtime.graph(model.staged(rule)[0]).quantised(scales)
        quantised = replace(model, int8=Int8(graph, rule.kept))
        exact = rows.trace([rule]).outcomes[rule].losses
        rows.model = quantised
        extra = rows.trace([rule]).outcomes[rule].losses - exact
    [speedup] = measure_speedups([quantised.runner(rule)], model.runner(rule), batches, model.device)
    share = Processes.join(model.device).broadcast(1 / speedup.value)

    def adjusted(each: Candidate) -> Candidate:
        if each.rule.kept != rule.kept:
            return each
        risk = each.risk + max(float(extra.mean()), 0)
        return Candidate(each.rule, share * each.cost, risk, each.variance + float(extra.var()))

    families = [list(map(adjusted, family)) for family in shortlist.families]
    faster = replace(shortlist, fixed=list(map(adjusted, shortlist.fixed)), families=families)
    pays = faster.expected_speedup(limit, samples) > shortlist.expected_speedup(limit, samples)
    log.info(
        "On tuning data int8 is %.2fx as fast as float32, and loses %s more, so it is %s.",
        speedup.value,
        limit.loss.format(float(extra.mean())),
        "taken" if pays else "not taken",
    )
    return (replace(model, int8=Int8(graph, rule.kept, share)), faster) if pays else (model, shortlist)
