"""How a model's rules, calibration and decision are written down, the same way for every task."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter

import torch
from torch import Tensor, nn

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.inference.certificate import Certificate, Json
from haltwise.inference.metrics import LOSSES, METRICS
from haltwise.outputs.base import Groups
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import LEARNED, Calibration, Design, Ledger, Tally
from haltwise.selection.decision import Decision, needed_tolerance
from haltwise.selection.shortlist import WORTHWHILE, Candidate, Shortlist
from haltwise.selection.speedup import Speedup
from haltwise.stopping.cost_aware import CostAwareRanking, CostAwareScore, CostAwareSet, CostAwareTags
from haltwise.stopping.policies import Confidence, CostAware, Entropy, Fixed, LearnedPolicy, Patience
from haltwise.stopping.rules import Rule
from haltwise.storage.formats import Parts, Saved, loading_weights

#: The name under which each type of policy is saved, and the arguments that rebuild it.
POLICIES: dict[str, tuple[Callable[..., Policy], tuple[str, ...]]] = {
    "fixed": (Fixed, ("exit",)),
    "confidence": (Confidence, ("threshold", "temperature")),
    "entropy": (Entropy, ("threshold", "temperature")),
    "patience": (Patience, ("patience",)),
    "cost-aware": (CostAware, ("price", "remaining", "temperature")),
    "cost-aware score": (CostAwareScore, ("price", "remaining")),
    "cost-aware set": (CostAwareSet, ("price", "remaining", "boundary", "temperature")),
    "cost-aware tags": (CostAwareTags, ("price", "remaining")),
    "cost-aware ranking": (CostAwareRanking, ("price", "remaining", "top_k")),
    "learned": (LearnedPolicy, ("rule", "threshold")),
}
#: Many changed answers change for the better, so accuracy usually falls by about this share of them.
LOST_SHARE = 1 / 3
LABELS = "labels from calibrate --to-label, if accuracy falls by a third of the changed answers"


@dataclass(frozen=True)
class Record:
    """The `decision` of a fit, and all that it takes to decide again without the data."""

    decision: Decision
    shortlist: Shortlist
    calibration: Calibration
    ledger: Ledger

    @property
    def limit(self) -> RiskLimit:
        certificate = self.decision.certificate
        terms = (certificate.tolerance, certificate.confidence, certificate.per_class, certificate.thresholds)
        return RiskLimit(self.calibration.loss, *terms)

    def doubting(self, doubt: str) -> "Record":
        """Return the record with one more doubt, which later decisions on these calibration data inherit."""
        decision = self.decision
        certificate = replace(decision.certificate, caveats=(doubt, *decision.certificate.caveats))
        return replace(
            self,
            decision=replace(decision, certificate=certificate, doubts=(doubt, *decision.doubts)),
            calibration=replace(self.calibration, doubts=(doubt, *self.calibration.doubts)),
        )

    def tradeoff(self) -> list[Json]:
        """List the speed-up to expect at tolerances near the present one. Every hint about a tolerance is from here."""
        limit = self.limit
        near = {float(f"{factor * limit.tolerance:.2g}") for factor in (0.5, 2, 3, 5, 10)}
        tolerances = sorted({*near, limit.tolerance, self._needed or limit.tolerance})
        return [{"tolerance": each, "speedup": self._expected(each)} for each in tolerances if each < limit.loss.cap]

    def wider(self) -> Json | None:
        """Find the first row of `tradeoff` that is clearly faster than the present plan."""
        least = WORTHWHILE * self.decision.speedup.value
        return next((row for row in self.tradeoff() if row["speedup"] >= least), None)

    def gains(self, may_label: bool) -> list[Json]:
        """List the changes to the test after which tuning data expect a clearly greater speed-up, from the best."""
        limit = self.limit
        shortlist = self.shortlist
        samples = self._samples
        expected = {f"{4 * samples:,} calibration samples": shortlist.expected_speedup(limit, 4 * samples)}
        if may_label and limit.loss.binary:
            expected[LABELS] = shortlist.discounted(LOST_SHARE).expected_speedup(limit, samples)
        least = WORTHWHILE * shortlist.expected_speedup(limit, samples)
        expected = {change: self.by_the_clock(each) for change, each in expected.items() if each >= least}
        if wider := self.wider():
            expected[f"a tolerance of {limit.loss.format_tolerance(wider['tolerance'])}"] = wider["speedup"]
        least = WORTHWHILE * self.decision.speedup.value
        gains = [{"change": change, "speedup": speedup} for change, speedup in expected.items() if speedup >= least]
        return sorted(gains, key=itemgetter("speedup"), reverse=True)

    def _expected(self, tolerance: float) -> float:
        """Give the speed-up that tuning data expect at that tolerance, unless the present decision disproves it."""
        limit = self.limit
        present = self.decision.speedup.value
        if tolerance == limit.tolerance:
            return present
        expected = self.by_the_clock(
            self.shortlist.expected_speedup(replace(limit, tolerance=tolerance), self._samples)
        )
        if tolerance < (self._needed or limit.tolerance):
            return min(expected, present)
        if self._needed:  # From there on the safest rule is known to pass, whatever tuning data expect.
            safest = next(each for each in self._sequence if not each.is_exact)
            expected = max(expected, self.by_the_clock(1 / safest.cost))
        return max(expected, present)

    def by_the_clock(self, speedup: float) -> float:
        """Correct a speed-up estimated from the stages' times, by how far the chosen rule's estimate was off."""
        costs = {each.rule: each.cost for each in self.shortlist.candidates}
        rule = self.decision.rule
        return speedup * costs[rule] * self.decision.speedup.value if rule in costs and speedup > 1 else speedup

    @cached_property
    def _sequence(self) -> list[Candidate]:
        return self.shortlist.sequence(self.limit, self.calibration.design.distinct)

    @cached_property
    def _needed(self) -> float | None:
        return needed_tolerance(self._sequence, self.calibration, self.limit)

    @property
    def _samples(self) -> int:
        return min(map(len, self.calibration.tests(self.limit.per_class).values()))

    def state(self) -> tuple[Json, Parts]:
        """Give the settings and weights to save. Each policy's weights are there once, for all its thresholds."""
        decision = self.decision
        shortlist = self.shortlist
        rules = [decision.rule or shortlist.fixed[-1].rule, *shortlist.rules]
        owners = _owners(rules)
        chosen, *listed = map(_rule_settings, rules, owners)
        rivals = {str(place): decision.speedups.get(rule) for place, rule in enumerate(shortlist.rules)}
        settings = {
            "verdict": decision.verdict,
            **chosen,
            "certificate": asdict(decision.certificate),
            "decision": {
                "speedup": decision.speedup.to_json(),
                "rivals": {place: speedup.to_json() for place, speedup in rivals.items() if speedup},
                "exit_shares": decision.exit_shares,
                "changed": decision.changed,
                "doubts": decision.doubts,
            },
            "calibration": self._calibration_settings(),
            "ledger": {"attempts": self.ledger.attempts, "caveats": self.ledger.caveats},
            "shortlist": {
                "truncation": shortlist.truncation,
                "batch_size": shortlist.batch_size,
                "per_exit": shortlist.per_exit,
                "sizes": [len(part) for part in (shortlist.fixed, *shortlist.families)],
                "rules": listed,
            },
        }
        tuning = [[each.cost, each.risk, each.variance] for each in shortlist.candidates]
        sets = {str(place): hashes for place, hashes in enumerate(self.ledger.sets)}
        parts = {
            "policy": nn.ModuleDict({str(owner): rules[owner].policy for owner in owners}).state_dict(),
            "shortlist": {"tuning": torch.tensor(tuning, dtype=torch.float64)},
            "calibration": self._calibration_tensors(),
            "ledger": {name: getattr(self.ledger, name) for name in LEARNED} | sets,
        }
        return settings, parts

    @classmethod
    def restore(cls, saved: Saved) -> "Record":
        ledger = restore_ledger(saved)
        certificate = Certificate.from_json(saved.settings["certificate"])
        shortlist = _restore_shortlist(saved)
        calibration = _restore_calibration(saved, shortlist.rules, certificate, ledger)
        return cls(_restore_decision(saved, shortlist.rules, certificate), shortlist, calibration, ledger)

    def _calibration_settings(self) -> Json:
        calibration = self.calibration
        classes = calibration.classes
        return {
            "data": self.ledger.place_of(calibration.hashes, calibration.caveats),
            "ternary": calibration.loss.ternary,
            "metric": calibration.metric.name,
            "reference": calibration.reference,
            "distinct": calibration.design.distinct,
            "classes": None if classes is None else {"title": classes.title, "names": classes.names},
            "caveats": calibration.caveats,
            "doubts": calibration.doubts,
        }

    def _calibration_tensors(self) -> dict[str, Tensor]:
        calibration = self.calibration
        tallies = [calibration.tallies[rule] for rule in self.shortlist.rules]
        tensors = {
            "losses": _compact([tally.losses for tally in tallies]),
            "exits": nn.utils.rnn.pad_sequence([tally.exits for tally in tallies], batch_first=True),
            "changed": torch.tensor([tally.changed for tally in tallies]),
        }
        if in_float := {place: each.in_float for place, each in enumerate(tallies) if each.in_float is not None}:
            tensors |= {"in_int8": torch.tensor(list(in_float)), "float_losses": _compact(list(in_float.values()))}
        for level in tallies[0].decisions:
            tensors[f"decisions.{level}"] = torch.tensor(
                [tally.decisions[level] for tally in tallies], dtype=torch.float64
            )
        if calibration.design.rows is not None:
            tensors["rows"] = calibration.design.rows
        if calibration.classes is not None:
            tensors["classes"] = calibration.classes.index
        return tensors


def restore_ledger(saved: Saved) -> Ledger:
    hashes = saved.part("ledger")
    sets = [hashes[str(place)] for place in range(len(saved.settings["ledger"]["caveats"]))]
    learned: Json = {name: hashes[name] for name in LEARNED if name in hashes}
    return Ledger(sets=sets, **learned, **saved.settings["ledger"])


def policy_settings(policy: Policy) -> Json:
    name = next(name for name, (kind, _) in POLICIES.items() if type(policy) is kind)
    return {"kind": name} | {key: getattr(policy, key) for key in POLICIES[name][1]}


def _compact(rows: list[Tensor]) -> Tensor:
    """Stack losses, as bytes if they are whole numbers, so that a classifier's take a quarter of the room."""
    losses = torch.stack(rows)
    whole = losses.to(torch.int8)
    return whole if torch.equal(whole.to(losses), losses) else losses


def _owners(rules: Sequence[Rule]) -> list[int]:
    """Find for each rule the first whose policy has the very same weights."""
    addresses = [[weight.data_ptr() for weight in rule.policy.state_dict().values()] for rule in rules]
    return [addresses.index(own) for own in addresses]


def _rule_settings(rule: Rule, owner: int) -> Json:
    settings = {"exits": list(rule.kept), "policy": policy_settings(rule.policy), "weights": owner}
    return settings | ({"static": True} if rule.is_static else {})


def _restore_rule(saved: Saved, settings: Json, learned: dict[int, LearnedPolicy]) -> Rule:
    """Rebuild a saved rule. `learned` keeps the networks that were built so far, by their owner."""
    kept = tuple(settings["exits"])
    arguments = dict(settings["policy"])
    make, _ = POLICIES[arguments.pop("kind")]
    owner = settings["weights"]
    weights = saved.part(f"policy.{owner}")
    if make is LearnedPolicy:
        if owner not in learned:
            features = torch.zeros(1, len(weights["scorer.0.0.mean"]))
            blank = Trace(torch.zeros(1, len(kept)), [features] * len(kept), torch.ones(len(kept)))
            learned[owner] = LearnedPolicy.for_trace(blank)
        make = learned[owner].using
    policy = make(**arguments).eval().requires_grad_(False)
    with loading_weights():
        policy.load_state_dict(weights, assign=True)
    return Rule(kept, policy, settings.get("static", False))


def _restore_shortlist(saved: Saved) -> Shortlist:
    settings = saved.settings["shortlist"]
    learned: dict[int, LearnedPolicy] = {}
    candidates = []
    for rule, figures in zip(settings["rules"], saved.tensors["shortlist.tuning"].tolist(), strict=True):
        candidates.append(Candidate(_restore_rule(saved, rule, learned), *figures))
    fixed, *families = (candidates[start:end] for start, end in pairwise([0, *accumulate(settings["sizes"])]))
    return Shortlist(fixed, families, settings["truncation"], settings["batch_size"], settings["per_exit"])


def _restore_calibration(saved: Saved, rules: Sequence[Rule], certificate: Certificate, ledger: Ledger) -> Calibration:
    settings = saved.settings["calibration"]
    tensors = saved.part("calibration")
    in_float = {
        int(place): tensors["float_losses"][row].float() for row, place in enumerate(tensors.get("in_int8", ()))
    }
    by_threshold = sorted(saved.part("calibration.decisions").items(), key=lambda each: float(each[0]))
    tallies = {}
    for place, rule in enumerate(rules):
        exits = tensors["exits"][place, : len(rule.kept)]
        decisions = {level: float(shares[place]) for level, shares in by_threshold}
        tallies[rule] = Tally(
            tensors["losses"][place].float(), exits, int(tensors["changed"][place]), in_float.get(place), decisions
        )
    return Calibration(
        tallies=tallies,
        design=Design(settings["distinct"], tensors.get("rows")),
        loss=replace(LOSSES[certificate.loss], ternary=settings.get("ternary", False)),
        metric=METRICS[settings["metric"]],
        reference=settings["reference"],
        classes=settings["classes"] and Groups(**settings["classes"], index=tensors["classes"], are_classes=True),
        hashes=ledger.sets[settings["data"]],
        seed=certificate.seed,
        caveats=tuple(settings["caveats"]),
        doubts=tuple(settings["doubts"]),
    )


def _restore_decision(saved: Saved, rules: Sequence[Rule], certificate: Certificate) -> Decision:
    settings = saved.settings["decision"]
    speedups = {rules[int(place)]: Speedup.from_json(each) for place, each in settings["rivals"].items()}
    rule = None
    if saved.settings["verdict"] != "keep":
        chosen: Json = {
            key: saved.settings[key] for key in ("exits", "policy", "weights", "static") if key in saved.settings
        }
        listed = saved.settings["shortlist"]["rules"]
        rule = rules[listed.index(chosen)] if chosen in listed else _restore_rule(saved, chosen, {})
        speedups[rule] = Speedup.from_json(settings["speedup"])
    return Decision(
        rule, certificate, settings["exit_shares"], settings["changed"], speedups, tuple(settings["doubts"])
    )
