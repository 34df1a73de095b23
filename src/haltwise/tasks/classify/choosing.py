"""The last steps of a fit: test the stop rules on the calibration data, and time the fastest that passed."""

from collections.abc import Sequence
from dataclasses import replace

from haltwise.core.errors import warn
from haltwise.core.progress import log
from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.samples import Samples
from haltwise.deploy.plan import exit_shares
from haltwise.deploy.runtimes import Torch
from haltwise.deploy.timing import race
from haltwise.stopping.certificate import Budget
from haltwise.stopping.ranking import WORTHWHILE, Rule
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.racing import batches_to_time, reference_runner
from haltwise.tasks.classify.splitting import too_few
from haltwise.tasks.classify.tracing import collect, trace_against
from haltwise.training.team import Team

TIMING_SECONDS = 4.0


def certify_and_time(draft: Classifier, calibration: Samples, budget: Budget, team: Team) -> Classifier:
    """`draft`, which has no rule yet, with the best rule of its ladder that passes."""
    plan, rules = draft.plan, draft.plan.ladder
    too_slow = f"No exit that keeps the tolerance saves a tenth of the time at batch size {plan.batch_size}."
    if not rules:
        scarce = len(calibration) < budget.fewest_samples
        return _kept(draft, f"{too_slow} Besides, {too_few(len(calibration), budget)}" if scarce else too_slow)
    trace = _calibration_trace(draft, calibration)
    passed, advice = budget.test((rule.replay(trace)[1] for rule in rules), len(trace), plan.certificate.seed)
    if not passed:
        return _kept(draft, advice)

    # By the clock, a fixed exit must beat the reference, and a policy the fastest fixed exit that passed.
    fixed = [k for k in range(len(passed)) if len(rules[k].kept) == 1]
    finalists = sorted({*fixed[-1:], len(passed) - 1})
    best, speedup = None, 1.0
    for k, measured in zip(
        finalists, team.agree(_speedups(draft, [rules[k] for k in finalists], calibration)), strict=True
    ):
        if measured >= WORTHWHILE * speedup:
            best, speedup = k, measured
    if best is None:
        return _kept(draft, too_slow)

    rule, certificate = rules[best], replace(plan.certificate, certified=True, risk=float(passed[best].mean()))
    shares = exit_shares(rule.replay(trace)[0], len(rule.kept))
    fitted = replace(draft, plan=replace(plan, rule=rule, certificate=certificate, speedup=speedup, exit_shares=shares))
    if fitted.verdict == "truncate":
        warn(f"Every input leaves after {fitted.exit_names[0]}: no policy beats cutting the model there.")
    return fitted


def _kept(draft: Classifier, advice: str) -> Classifier:
    warn(f"No input leaves early: the reference model is kept. {advice}")
    ladder = draft.plan.ladder if draft.attached is draft.original else ()  # A tuned copy goes, and its rules with it.
    plan = replace(draft.plan, certificate=replace(draft.certificate, advice=advice), ladder=ladder)
    return replace(draft, attached=draft.original, plan=plan)


def _calibration_trace(draft: Classifier, calibration: Samples) -> Trace:
    last = draft.plan.reference
    with Torch(draft.feed.device, draft.precision).autocast():
        logits = collect(Subset(draft.attached, range(last + 1)), draft.feed, calibration, "Calibrating")
        same = draft.attached is draft.original
        [reference] = logits[-1:] if same else collect(draft.cut_at(last)[0], draft.feed, calibration, "Calibrating")
    labels = None if calibration.labels is None else draft.classes.indices(calibration.labels)
    return trace_against(reference, logits, labels, draft.plan.costs)


def _speedups(draft: Classifier, rules: Sequence[Rule], samples: Samples) -> list[float]:
    log.info("Certified. Timing at batch size %d.", draft.plan.batch_size)
    reference = reference_runner(draft, samples, draft.plan.batch_size)
    runners = [reference, *(replace(draft, plan=replace(draft.plan, rule=rule)).runner() for rule in rules)]
    batches = batches_to_time(draft, reference, samples, draft.plan.batch_size, TIMING_SECONDS)
    full, *others = map(sum, race(dict(enumerate(runners)), batches, draft.feed.device).values())
    return [full / seconds for seconds in others]
