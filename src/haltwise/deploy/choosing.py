"""The last steps of any fit: test the stop rules on the calibration data, and time the fastest that passed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from haltwise.core.errors import warn
from haltwise.core.progress import log
from haltwise.core.trace import Trace
from haltwise.deploy.fitted import Fitted
from haltwise.deploy.plan import exit_shares
from haltwise.deploy.runtimes import Runner
from haltwise.deploy.timing import race
from haltwise.stopping.certificate import Budget
from haltwise.stopping.ranking import WORTHWHILE, Rule
from haltwise.training.team import Team

F = TypeVar("F", bound=Fitted)
#: The reference at its fastest, and the batches on which to race it.
Race = tuple[Runner, Sequence[Any]]
#: What a rule does on the calibration data: each row's exit, and each unit's loss, counted from the reference's.
Outcome = tuple[Tensor, Tensor]
Trial = Callable[[Sequence[Rule]], Sequence[Outcome]]


def replaying(record: Callable[[], Trace]) -> Trial:
    """The trial in which every row of the trace that `record` gives is a unit."""

    def trial(rules: Sequence[Rule]) -> list[Outcome]:
        trace = record()
        return [rule.replay(trace) for rule in rules]

    return trial


def certify_and_time(draft: F, budget: Budget, trial: Trial, set_up_race: Callable[[], Race], team: Team) -> F:
    """`draft`, which has no rule yet, with the best rule of its ladder that passes."""
    plan, rules, samples = draft.plan, draft.plan.ladder, draft.certificate.samples
    too_slow = f"No exit that keeps the tolerance saves a tenth of the time at batch size {plan.batch_size}."
    if not rules:
        scarce = samples < budget.fewest_samples
        return _kept(draft, f"{too_slow} Besides, {budget.too_few(samples)}" if scarce else too_slow)
    outcomes = trial(rules)
    capped = (losses.clamp(max=budget.bound) for _, losses in outcomes)
    passed, advice = budget.test(capped, samples, plan.certificate.seed)
    if not passed:
        return _kept(draft, advice)

    # By the clock, a fixed exit must beat the reference, and a policy the fastest fixed exit that passed.
    fixed = [k for k in range(len(passed)) if len(rules[k].kept) == 1]
    finalists = sorted({*fixed[-1:], len(passed) - 1})
    log.info("Certified. Timing at batch size %d.", plan.batch_size)
    speedups = team.agree(_speedups(draft, [rules[k] for k in finalists], *set_up_race()))
    best, speedup = None, 1.0
    for k, measured in zip(finalists, speedups, strict=True):
        if measured >= WORTHWHILE * speedup:
            best, speedup = k, measured
    if best is None:
        return _kept(draft, too_slow)

    rule, (exits, losses) = rules[best], outcomes[best]
    risk, uncapped = float(passed[best].mean()), float(losses.double().mean())
    certificate = replace(plan.certificate, certified=True, risk=risk, uncapped_risk=uncapped)
    shares = exit_shares(exits, len(rule.kept))
    fitted = replace(draft, plan=replace(plan, rule=rule, certificate=certificate, speedup=speedup, exit_shares=shares))
    if fitted.verdict == "truncate":
        warn(f"Every input leaves after {fitted.exit_names[0]}: no policy beats cutting the model there.")
    return fitted


def _kept(draft: F, advice: str) -> F:
    warn(f"No input leaves early: the reference model is kept. {advice}")
    ladder = draft.plan.ladder if draft.exiting is draft.original else ()  # A tuned copy goes, and its rules with it.
    plan = replace(draft.plan, certificate=replace(draft.certificate, advice=advice), ladder=ladder)
    return replace(draft, exiting=draft.original, plan=plan)


def _speedups(draft: Fitted, rules: Sequence[Rule], reference: Runner, batches: Sequence[Any]) -> list[float]:
    runners = [reference, *(replace(draft, plan=replace(draft.plan, rule=rule)).runner() for rule in rules)]
    full, *others = map(sum, race(dict(enumerate(runners)), batches, draft.device).values())
    return [full / seconds for seconds in others]
