"""What `fit` decides, whatever the task, and how that is written down."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn

from haltwise.core.loop import Policy
from haltwise.core.trace import Trace
from haltwise.deploy.evidence import Evidence, Ledger, digests
from haltwise.deploy.folder import Saved, flatten
from haltwise.deploy.options import SharedOptions
from haltwise.inference.errors import warn
from haltwise.selection.bounds import Budget, Certificate
from haltwise.selection.shortlist import Candidate, Shortlist
from haltwise.stopping.policies import Confidence, CostAware, Entropy, Fixed, LearnedPolicy, Patience
from haltwise.stopping.rules import Rule

Verdict = Literal["exits", "truncate", "keep"]

#: The name under which each kind of policy is saved, and the arguments that rebuild it.
POLICIES: dict[str, tuple[type[Policy], tuple[str, ...]]] = {
    "fixed": (Fixed, ("exit",)),
    "confidence": (Confidence, ("threshold", "temperature")),
    "entropy": (Entropy, ("threshold",)),
    "patience": (Patience, ("patience",)),
    "cost-aware": (CostAware, ("price", "remaining")),
    "learned": (LearnedPolicy, ("rule", "threshold")),
}
NO_EVIDENCE = Evidence(torch.zeros(0, 0), torch.zeros(0, 0), torch.zeros(0), "", 0.0, 0)


@dataclass(frozen=True)
class Plan:
    """The certified `rule`, or None to keep the reference. Exits are numbered among all of the model's."""

    rule: Rule | None
    certificate: Certificate
    reference: int
    #: The best fixed exit on tuning data, for comparison.
    truncation: int
    #: The time to reach each exit, as a share of the reference's.
    costs: Sequence[float]
    batch_size: int
    shortlist: Shortlist
    ledger: Ledger
    evidence: Evidence = NO_EVIDENCE
    #: On the calibration data: the rule's `latencies` or, if it was not raced, just the `speedup` that is expected;
    #: the share that left at each kept exit; and the share of a classifier's answers that changed.
    timing: Mapping[str, Any] = field(default_factory=lambda: {"speedup": 1.0})
    exit_shares: Sequence[float] = (1.0,)
    changed: float = 0.0

    @classmethod
    def draft(
        cls,
        options: SharedOptions,
        budget: Budget,
        shortlist: Shortlist,
        truncation: int,
        costs: Sequence[float],
        trained_on: Sequence[bytes],
    ) -> "Plan":
        """A plan that has met no calibration data. The last fixed exit of the `shortlist` is the reference's."""
        blank, ledger = budget.certificate(None, 0, options.seed), Ledger(digests(trained_on))
        return cls(None, blank, len(shortlist.fixed) - 1, truncation, costs, options.batch_size, shortlist, ledger)

    @property
    def verdict(self) -> Verdict:
        return "keep" if self.rule is None else "truncate" if len(self.rule.kept) == 1 else "exits"

    @property
    def kept(self) -> tuple[int, ...]:
        return self.rule.kept if self.rule else (self.reference,)

    @property
    def policy(self) -> Policy:
        return self.rule.policy if self.rule else Fixed()

    def place(self, rule: Rule) -> int:
        """Its row in the evidence."""
        return self.shortlist.rules.index(rule)

    def settings(self) -> dict[str, Any]:
        """Everything but the `tensors`, ready for JSON."""
        plain = ("reference", "truncation", "costs", "batch_size", "timing", "exit_shares", "changed")
        rules, shortlist = self._rules(), self.shortlist
        chosen, *others = (_settings(*pair) for pair in zip(rules, _owners(rules), strict=True))
        return {
            "verdict": self.verdict,
            **chosen,
            "certificate": asdict(self.certificate),
            "ledger": self.ledger.settings(),
            "plan": {name: getattr(self, name) for name in plain},
            "evidence": self.evidence.settings(),
            "shortlist": {
                "sizes": [len(part) for part in (shortlist.fixed, *shortlist.families)],
                "per_exit": shortlist.per_exit,
                "rules": others,
            },
        }

    def tensors(self) -> dict[str, Tensor]:
        """Each policy's weights are there once: a shortlist is mostly one policy at many thresholds."""
        rules, candidates = self._rules(), self.shortlist.candidates
        tuning = torch.tensor([[each.cost, each.risk, each.variance] for each in candidates], dtype=torch.float64)
        parts = {
            "policy": nn.ModuleDict({str(k): rules[k].policy for k in set(_owners(rules))}).state_dict(),
            "shortlist": {"tuning": tuning},
            "evidence": self.evidence.tensors(),
            "ledger": self.ledger.tensors(),
        }
        return flatten(parts)

    @classmethod
    def restore(cls, saved: Saved, features: int) -> "Plan":
        """Its policies read `features` numbers per row."""
        settings, listed = saved.settings, saved.settings["shortlist"]

        @cache
        def learned(owner: int, exits: int) -> LearnedPolicy:
            blank = Trace(torch.zeros(1, exits), [torch.zeros(1, features)] * exits, torch.ones(exits))
            return LearnedPolicy.for_trace(blank)

        def restored(each: Mapping[str, Any]) -> Rule:
            kept, arguments = tuple(each["exits"]), dict(each["policy"])
            kind, _ = POLICIES[arguments.pop("kind")]
            make: Any = learned(each["weights"], len(kept)).using if kind is LearnedPolicy else kind
            policy = make(**arguments).eval().requires_grad_(False)
            policy.load_state_dict(saved.part(f"policy.{each['weights']}."), assign=True)
            return Rule(kept, policy)

        tuning = zip(listed["rules"], saved.tensors["shortlist.tuning"].tolist(), strict=True)
        return cls(
            None if settings["verdict"] == "keep" else restored(settings),
            Certificate(**{**settings["certificate"], "caveats": tuple(settings["certificate"]["caveats"])}),
            shortlist=Shortlist.of(
                [Candidate(restored(each), *figures) for each, figures in tuning], listed["sizes"], listed["per_exit"]
            ),
            ledger=Ledger.restore(settings["ledger"], saved.part("ledger.")),
            evidence=Evidence.restore(settings["evidence"], saved.part("evidence.")),
            **settings["plan"],
        )

    def _rules(self) -> list[Rule]:
        return [Rule(self.kept, self.policy), *self.shortlist.rules]


def _owners(rules: Sequence[Rule]) -> list[int]:
    """For each rule, the first whose policy has the very same weights."""
    places = [[weight.data_ptr() for weight in rule.policy.state_dict().values()] for rule in rules]
    return [places.index(own) for own in places]


def _settings(rule: Rule, owner: int) -> dict[str, Any]:
    name, arguments = next((name, args) for name, (kind, args) in POLICIES.items() if type(rule.policy) is kind)
    policy = {"kind": name} | {key: getattr(rule.policy, key) for key in arguments}
    return {"exits": list(rule.kept), "policy": policy, "weights": owner}


def shares_of(counts: Tensor) -> list[float]:
    """The share of the samples that left at each exit, with a warning if the exits make no choice."""
    shares: list[float] = (counts.double() / counts.sum()).tolist()
    if len(shares) > 1 and shares[-1] == 1:
        warn("No input left early, so the exits only cost time. These data may be unlike those that were fitted on.")
    elif len(shares) > 1 and shares[-1] == 0:
        warn("Every input left early: none reached the last exit. A shorter model may serve these data as well.")
    return shares
