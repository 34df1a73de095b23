"""The one place that certifies and picks.

The method is Learn-then-Test (Angelopoulos et al.) over a fixed sequence of candidates: each is tested at the full
level, and the first failure ends the list. Any choice among those that passed keeps the guarantee.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.inference.certificate import Certificate
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.metrics import ERROR, CertifiedLoss
from haltwise.selection.bounds import Losses, RiskLimit
from haltwise.selection.calibration import HARM, HARMED_ROWS, Calibration, Design, Ledger, Tally, short_hashes
from haltwise.selection.shortlist import WORTHWHILE, Candidate
from haltwise.selection.speedup import NONE, Speedup
from haltwise.stopping.rules import Rule

Verdict = Literal["exits", "truncate", "static", "keep"]
#: Gives the speed-up of each of some candidates: by the clock, from a record, or as their costs predict.
Latency = Callable[[Sequence[Candidate]], Sequence[Speedup]]

TOO_SLOW = "No rule that keeps the tolerance is clearly a tenth faster than the reference."
#: In a class with fewer calibration samples, even a loss of half of them may go unnoticed.
SMALL_CLASS = 2 * HARMED_ROWS


@dataclass(frozen=True)
class Decision:
    """Holds the outcome of certifying: the chosen `rule`, or None to keep the reference, and its certificate."""

    rule: Rule | None
    certificate: Certificate
    #: On the calibration data: the share that left at each kept exit, and the share of the answers that changed.
    exit_shares: Sequence[float] = (1.0,)
    changed: float = 0.0
    #: The speed-ups of the rule and its rivals.
    speedups: Mapping[Rule, Speedup] = field(default_factory=dict)
    #: Those of the certificate's caveats that speak against relying on it.
    doubts: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        if self.rule is None:
            return "keep"
        if self.rule.is_static:
            return "static"
        return "truncate" if len(self.rule.kept) == 1 else "exits"

    @property
    def speedup(self) -> Speedup:
        return NONE if self.rule is None else self.speedups[self.rule]


def estimated(candidates: Sequence[Candidate]) -> list[Speedup]:
    return [Speedup.estimated(1 / max(candidate.cost, 1e-9)) for candidate in candidates]


def recorded(decision: Decision) -> Latency:
    """Make a timer that reuses the speed-ups of an earlier `decision`, and estimates those of other rules."""

    def look_up(candidates: Sequence[Candidate]) -> list[Speedup]:
        return [decision.speedups.get(each.rule) or estimated([each])[0] for each in candidates]

    return look_up


def select(
    candidates: Sequence[Candidate],
    calibration: Calibration,
    latency: Latency,
    limit: RiskLimit,
    ledger: Ledger,
    *,
    may_keep: bool = True,
) -> Decision:
    """Choose the fastest of the `candidates` that is certified and clearly harms no class, and note it in `ledger`.

    They must be in the order of testing, fixed without the `calibration` data. A policy has to beat the fastest fixed
    exit by the clock and, if the decision `may_keep` the reference, either has to beat that.
    """
    attempt = _Attempt(calibration, limit, ledger)
    passed, advice = attempt.test(candidates)
    if not passed:
        return attempt.keep(advice or TOO_SLOW)

    harms = {each: calibration.harm(each.rule, limit.tolerance) for each in passed}
    safe = sorted((each for each in passed if not harms[each]), key=lambda each: each.cost)
    notes = []
    if harm := harms[min(passed, key=lambda each: each.cost)]:
        notes.append(f"A faster rule passed, but these classes would lose far more than the tolerance: {harm}.")
    if not safe:
        return attempt.keep(notes[0])

    fixed = [each for each in safe if each.is_fixed]
    finalists = list(dict.fromkeys([*fixed[:1], safe[0]]))
    speedups = {each.rule: speedup for each, speedup in zip(finalists, latency(finalists), strict=True)}
    best = None if may_keep else finalists[0].rule
    for rule, speedup in speedups.items():
        if speedup.beats(NONE if best is None else speedups[best]):
            best = rule
    if best is None:
        return replace(attempt.keep(" ".join([advice or TOO_SLOW, *notes])), speedups=speedups)
    decision = attempt.take(best, speedups, notes)
    return replace(decision, certificate=replace(decision.certificate, advice=advice))


def needed_tolerance(candidates: Sequence[Candidate], calibration: Calibration, limit: RiskLimit) -> float | None:
    """If even the safest of the `candidates` fails its test, find the tolerance at which it would pass."""
    safest = next((each for each in candidates if not each.is_exact), None)
    failed = safest and _Attempt(calibration, limit, Ledger(short_hashes([]))).failure(safest.rule)
    return limit.least_tolerance(failed[1]) if failed and len(failed[1]) else None


def bound_loss(
    candidate: Candidate, budget: float, calibration: Calibration, latency: Latency, limit: RiskLimit, ledger: Ledger
) -> Decision:
    """Certify a `candidate` that was chosen for a `budget` of time, at the least tolerance at which it passes."""
    bounds = []
    for units, losses in _Attempt(calibration, limit, ledger).losses(candidate.rule).items():
        bound = limit.least_tolerance(losses)
        if bound is None:
            raise HaltwiseError(
                f"At a budget of {budget:g} the mean loss is {limit.loss.format(losses.mean() if len(losses) else 0)} "
                f"on {len(losses):,} {units}, which bounds nothing. Raise the budget, or pass more data."
            )
        bounds.append(bound)
    [speedup] = latency([candidate])
    doubts = list(calibration.doubts)
    if harm := calibration.harm(candidate.rule, max(bounds)):
        doubts.append(HARM.format(harm))
    if not speedup.beats(NONE):
        doubts.append(f"At {speedup.value:.2f}x, this rule is not clearly a tenth faster. Lower the budget.")
    elif 1 / speedup.value > WORTHWHILE * budget:
        doubts.append(
            f"By the clock this rule takes {1 / speedup.value:.0%} of the reference's time. Lower the budget."
        )
    calibration = replace(calibration, doubts=tuple(doubts))
    attempt = _Attempt(calibration, replace(limit, tolerance=max(bounds)), ledger, budget)
    return attempt.take(candidate.rule, {candidate.rule: speedup})


@dataclass(frozen=True)
class _Attempt:
    calibration: Calibration
    limit: RiskLimit
    ledger: Ledger
    budget: float | None = None

    def losses(self, rule: Rule) -> dict[str, Losses]:
        """Gather the losses for each test that `rule` must pass. As all must pass, none needs a correction."""
        calibration = self.calibration
        tally = calibration.tallies[rule]
        precisions = {"": tally.losses} | ({} if tally.in_float is None else {" in float32": tally.in_float})
        return {
            name + precision: self.limit.shuffled(losses[units], calibration.seed)
            for precision, losses in precisions.items()
            for name, units in calibration.tests(self.limit.per_class).items()
        }

    def failure(self, rule: Rule) -> tuple[str, Losses] | None:
        """Find the first test that `rule` fails, and return its name and its losses."""
        tests = self.losses(rule).items()
        return next(
            ((units, losses) for units, losses in tests if not (len(losses) and self.limit.passes(losses))), None
        )

    def test(self, candidates: Sequence[Candidate]) -> tuple[Sequence[Candidate], str]:
        """Test the candidates in order. Return those before the first failure, and advice if none passed a test."""
        for count, candidate in enumerate(candidates):
            if candidate.is_exact or (failed := self.failure(candidate.rule)) is None:
                continue
            units, losses = failed
            if not all(each.is_exact for each in candidates[:count]):
                return candidates[:count], ""
            if not len(losses):
                return candidates[:count], f"There are no {units}. Pass calibration data that have some."
            return candidates[:count], self.limit.advice(losses, units)
        samples = self.calibration.design.distinct
        if not candidates and samples < self.limit.fewest_samples:
            return [], f"{TOO_SLOW} Besides, {self.limit.too_few(samples)}"
        return candidates, ""

    def keep(self, advice: str) -> Decision:
        return self._decision(None, replace(self._certificate(), advice=advice), [])

    def take(self, rule: Rule, speedups: Mapping[Rule, Speedup], notes: Sequence[str] = ()) -> Decision:
        tally = self.calibration.tallies[rule]
        losses = tally.losses[: self.calibration.design.distinct].double()
        risk = float(losses.clamp(max=self.limit.loss.cap).mean())
        certificate = replace(
            self._certificate(),
            certified=True,
            risk=risk,
            uncapped_risk=float(losses.mean()),
            changed_decisions=dict(tally.decisions),
        )
        decision = self._decision(rule, certificate, [*notes, *self._small_classes()])
        rows = round(float(tally.exits.sum()))
        shares = (tally.exits.double() / rows).tolist()
        return replace(decision, exit_shares=shares, changed=tally.changed / rows, speedups=speedups)

    def _certificate(self) -> Certificate:
        design = self.calibration.design
        certificate = Certificate(
            certified=False,
            loss=self.limit.loss.name,
            tolerance=self.limit.tolerance,
            confidence=self.limit.confidence,
            overall_confidence=self.limit.confidence,
            samples=design.distinct,
            rows=None if design.rows is None else len(design.rows),
            per_class=self.limit.per_class,
            thresholds=self.limit.thresholds,
            risk=0.0,
            seed=self.calibration.seed,
            budget=self.budget,
        )
        return self.ledger.count(certificate, self.calibration)

    def _decision(self, rule: Rule | None, certificate: Certificate, notes: Sequence[str]) -> Decision:
        doubts = self.calibration.doubts
        if certificate.overall_confidence < min(certificate.confidence, 0.5):
            doubts += ("After so many attempts the certificate says little. Run calibrate on new data.",)
        caveats = (*doubts, *self.calibration.caveats, *notes)
        return Decision(rule, replace(certificate, caveats=caveats), doubts=doubts)

    def _small_classes(self) -> list[str]:
        classes = self.calibration.classes
        if classes is None:
            return []
        index = classes.index[: self.calibration.design.distinct]
        sizes = Counter(classes.names[k] for k in index[index >= 0].tolist())
        fewest = 1 if self.limit.per_class else SMALL_CLASS
        small = [name for name in dict.fromkeys(classes.names) if sizes[name] < fewest]
        if not small:
            return []
        listed = ", ".join(small[:5]) + (f" and {len(small) - 5:,} more" if len(small) > 5 else "")
        if self.limit.per_class:
            return [f"These classes are not covered, since no calibration sample is of them: {listed}."]
        return [f"Harm to these classes may go unseen, as each has under {fewest} calibration samples: {listed}."]


def certify(
    trace: Trace,
    policies: Sequence[Policy],
    tolerance: float,
    confidence: float = 0.9,
    *,
    reference: Tensor | None = None,
    bound: float = 1.0,
    seed: int = 0,
) -> tuple[Policy | None, Certificate]:
    """Find the cheapest of `policies` that is proven to lose at most `tolerance` against the reference, or None.

    `trace` must be of samples that nothing was trained or tuned on, and `policies` listed from safest to cheapest
    without looking at it. `reference` is the reference's loss on each sample, by default the last exit's. What is
    certified is the mean of each sample's extra loss, capped at `bound`.
    """
    limit = RiskLimit(CertifiedLoss(f"extra loss (capped at {bound:g})", cap=bound), tolerance, confidence)
    baseline = trace.losses[:, -1] if reference is None else reference
    if baseline.shape != (len(trace),):
        raise HaltwiseError(
            f"Expected one reference loss per sample, ({len(trace)},), but got {tuple(baseline.shape)}."
        )
    candidates = []
    tallies = {}
    for policy in policies:
        rule = Rule(tuple(range(trace.exits)), policy)
        exits, losses = rule.replay(trace)
        candidates.append(Candidate(rule, float(trace.costs[exits.to(trace.costs.device)].double().mean())))
        tallies[rule] = Tally((losses.double() - baseline.double()).detach().cpu(), torch.bincount(exits).cpu())
    calibration = Calibration(
        tallies=tallies, design=Design(len(trace)), loss=limit.loss, metric=ERROR, reference=0.0, seed=seed
    )
    decision = select(candidates, calibration, estimated, limit, Ledger(short_hashes([])), may_keep=False)
    return decision.rule.policy if decision.rule else None, decision.certificate
