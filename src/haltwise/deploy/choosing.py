"""Certifying, for `fit` and `calibrate` alike: test the stop rules on the evidence, and time the best that passed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from haltwise.core.processes import Processes
from haltwise.deploy.evidence import Evidence
from haltwise.deploy.fitted import Fitted
from haltwise.deploy.plan import Plan, shares_of
from haltwise.deploy.trial import Findings, Trial
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log
from haltwise.runtimes.timing import benchmark, hardware, latencies
from haltwise.selection.bounds import Budget
from haltwise.selection.shortlist import WORTHWHILE, Candidate


def gather(trial: Trial) -> tuple[Fitted, Findings]:
    """The trial's model, with what the trial says of its shortlist as its evidence."""
    plan = trial.model.plan
    findings = trial.run(plan.shortlist.rules)
    outcomes = [findings.outcomes[rule] for rule in plan.shortlist.rules]
    evidence = Evidence(
        torch.stack([outcome.losses for outcome in outcomes]).float(),
        torch.stack([outcome.exits.bincount(minlength=len(plan.costs)) for outcome in outcomes]),
        torch.tensor([0 if outcome.changed is None else int(outcome.changed.sum()) for outcome in outcomes]),
        findings.metric,
        findings.reference,
        plan.ledger.place_of(trial.keys(), trial.caveats),
    )
    certificate = replace(plan.certificate, loss=trial.loss, samples=evidence.losses.shape[1], caveats=trial.caveats)
    return replace(trial.model, plan=replace(plan, certificate=certificate, evidence=evidence)), findings


def certify(model: Fitted, budget: Budget, trial: Trial | None = None) -> Fitted:
    """`model` with its fastest rule that passes. Without a `trial` to race on, times are those already known."""
    plan = _attempt(model.plan, budget)
    samples, too_slow = plan.certificate.samples, "No exit that keeps the tolerance saves a tenth of the time"
    too_slow += f" at batch size {plan.batch_size}."
    if not (ladder := plan.shortlist.ladder(budget, samples)):
        scarce = samples < budget.fewest_samples
        return _kept(model, plan, f"{too_slow} Besides, {budget.too_few(samples)}" if scarce else too_slow)
    capped = (plan.evidence.losses[plan.place(each.rule)].clamp(max=budget.bound) for each in ladder)
    passed, advice = budget.test(capped, samples, plan.certificate.seed)
    if not passed:
        return _kept(model, plan, advice)

    # By the clock, a fixed exit must beat the reference, and a policy the fastest fixed exit that passed.
    fixed = [each for each in ladder[: len(passed)] if len(each.rule.kept) == 1]
    finalists = list(dict.fromkeys([*fixed[-1:], ladder[len(passed) - 1]]))
    plan = _timed(model, plan, finalists, trial)
    best, speedup = None, 1.0
    for candidate in finalists:
        if (measured := _timing(plan, candidate)["speedup"]) >= WORTHWHILE * speedup:
            best, speedup = candidate, measured
    return _kept(model, plan, too_slow) if best is None else _following(model, plan, best)


def within(model: Fitted, share: float, budget: Budget, trial: Trial | None = None) -> Fitted:
    """`model` with its safest rule that takes at most `share` of the reference's time, and a bound on what it loses.

    Tuning data alone choose the rule, so the calibration data are left to bound its loss.
    """
    plan, candidates = model.plan, model.plan.shortlist.candidates
    if not (affordable := [each for each in candidates if each.cost <= share]):
        raise HaltwiseError(
            f"Expected a budget of at least {min(each.cost for each in candidates) + 0.005:.2f}, the share of the "
            f"reference's time that the fastest rule takes, but got {share:g}. Raise it, or try a smaller model."
        )
    best = min(affordable, key=lambda each: (each.risk, each.cost))
    losses = plan.evidence.losses[plan.place(best.rule)].clamp(max=budget.bound)
    if (bound := budget.least_tolerance(losses, plan.certificate.seed)) is None:
        raise HaltwiseError(
            f"At a budget of {share:g} the mean {budget.loss} is {losses.mean():.2g} on {len(losses):,} samples, which "
            "bounds nothing. Raise the budget, or pass more data."
        )
    plan = _attempt(plan, replace(budget, tolerance=bound), share)
    fitted = _following(model, _timed(model, plan, [best], trial), best)
    if 1 / fitted.speedup > WORTHWHILE * share:
        warn(f"By the clock this rule takes {1 / fitted.speedup:.2f} of the reference's time. Lower the budget.")
    return fitted


def warn_of_concerns(fitted: Fitted, trial: Trial, findings: Findings) -> None:
    if rule := fitted.plan.rule:
        for concern in trial.concerns(findings.outcomes[rule], fitted.certificate.tolerance):
            warn(concern)


def _attempt(plan: Plan, budget: Budget, share: float | None = None) -> Plan:
    """`plan` with no rule, and with this attempt counted."""
    old = plan.certificate
    blank = replace(budget.certificate(None, old.samples, old.seed), caveats=old.caveats, budget=share)
    certificate = plan.ledger.counted(blank, plan.evidence.data, plan.evidence.losses)
    return replace(plan, rule=None, certificate=certificate, timing={"speedup": 1.0}, exit_shares=(1.0,), changed=0.0)


def _kept(model: Fitted, plan: Plan, advice: str) -> Fitted:
    warn(f"No input leaves early: the reference model is kept. {advice}")
    return replace(model, evaluation=None, plan=replace(plan, certificate=replace(plan.certificate, advice=advice)))


def _following(model: Fitted, plan: Plan, candidate: Candidate) -> Fitted:
    rule, evidence, place = candidate.rule, plan.evidence, plan.place(candidate.rule)
    losses = evidence.losses[place].double()
    risks = {"risk": float(losses.clamp(max=1).mean()), "uncapped_risk": float(losses.mean())}
    plan = replace(
        plan,
        rule=rule,
        certificate=replace(plan.certificate, certified=True, **risks),  # type: ignore[arg-type]
        timing=_timing(plan, candidate),
        exit_shares=shares_of(evidence.exits[place, : len(rule.kept)]),
        changed=int(evidence.changed[place]) / len(losses),
    )
    fitted = replace(model, evaluation=None, plan=plan)
    if fitted.verdict == "truncate":
        warn(f"Every input leaves after {fitted.exit_names[0]}: no policy beats cutting the model there.")
    return fitted


def _timing(plan: Plan, candidate: Candidate) -> Mapping[str, Any]:
    return plan.evidence.timings.get(str(plan.place(candidate.rule)), {"speedup": 1 / candidate.cost})


def _timed(model: Fitted, plan: Plan, candidates: Sequence[Candidate], trial: Trial | None) -> Plan:
    if trial is None:
        return plan
    log.info("Certified. Timing at batch size %d.", plan.batch_size)
    reference, batches = trial.benchmark(plan.batch_size)
    runners = {str(plan.place(each.rule)): model.following(each.rule).runner() for each in candidates}
    times = benchmark({"reference": reference, **runners}, batches, model.device)
    timings = {
        name: latencies(times[name], times["reference"]) | {"hardware": hardware(model.device)} for name in runners
    }
    return replace(plan, evidence=replace(plan.evidence, timings=Processes.join(model.device).broadcast(timings)))
