"""What `fit` decides, whatever the task, and how that is written down."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from haltwise.core.errors import warn
from haltwise.core.running import Policy
from haltwise.core.trace import Trace
from haltwise.stopping.certificate import Certificate
from haltwise.stopping.policies import Confidence, CostAware, Entropy, Fixed, LearnedPolicy, Patience
from haltwise.stopping.ranking import Rule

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
    #: Measured on the calibration data, and the shares of them that left at each kept exit.
    speedup: float = 1.0
    exit_shares: Sequence[float] = (1.0,)
    #: The rules that tuning data put forward, from safest to fastest. Certifying again walks the same list.
    ladder: Sequence[Rule] = ()

    @property
    def verdict(self) -> Verdict:
        return "keep" if self.rule is None else "truncate" if len(self.rule.kept) == 1 else "exits"

    @property
    def kept(self) -> tuple[int, ...]:
        return self.rule.kept if self.rule else (self.reference,)

    @property
    def policy(self) -> Policy:
        return self.rule.policy if self.rule else Fixed()

    def settings(self) -> dict[str, Any]:
        """Everything but the `weights`, ready for JSON."""
        plain = ("reference", "truncation", "costs", "batch_size", "speedup", "exit_shares")
        rules = self._rules()
        chosen, *ladder = (_settings(rule) | {"weights": _owner(rule, rules)} for rule in rules)
        return {
            "verdict": self.verdict,
            **chosen,
            "certificate": asdict(self.certificate),
            "plan": {field: getattr(self, field) for field in plain},
            "ladder": ladder,
        }

    def weights(self) -> dict[str, Tensor]:
        """Those of each policy, once: a ladder is mostly one policy at many thresholds."""
        rules = self._rules()
        return nn.ModuleDict({str(k): rules[k].policy for k in {_owner(rule, rules) for rule in rules}}).state_dict()

    @classmethod
    def restore(cls, settings: Mapping[str, Any], weights: Mapping[str, Tensor], features: int) -> "Plan":
        """The plan that gave `settings` and `weights`. Its policies read `features` numbers per row."""
        rules: list[Rule] = []
        for each in (settings, *settings["ladder"]):
            rule, owner = _rule(each, features), f"{each['weights']}."
            own = {name.removeprefix(owner): value for name, value in weights.items() if name.startswith(owner)}
            rule.policy.eval().requires_grad_(False).load_state_dict(own, assign=True)
            rules.append(rule)
        certificate = Certificate(**{**settings["certificate"], "caveats": tuple(settings["certificate"]["caveats"])})
        return cls(
            None if settings["verdict"] == "keep" else rules[0], certificate, ladder=rules[1:], **settings["plan"]
        )

    def _rules(self) -> list[Rule]:
        return [Rule(self.kept, self.policy), *self.ladder]


def _owner(rule: Rule, rules: Sequence[Rule]) -> int:
    """The first of `rules` whose policy has the very same weights."""

    def places(policy: Policy) -> list[int]:
        return [weight.data_ptr() for weight in policy.state_dict().values()]

    own = places(rule.policy)
    return next(k for k, other in enumerate(rules) if places(other.policy) == own)


def _settings(rule: Rule) -> dict[str, Any]:
    name, arguments = next((name, args) for name, (kind, args) in POLICIES.items() if type(rule.policy) is kind)
    return {"exits": list(rule.kept), "policy": {"kind": name} | {key: getattr(rule.policy, key) for key in arguments}}


def _rule(settings: Mapping[str, Any], features: int) -> Rule:
    kept, arguments = tuple(settings["exits"]), dict(settings["policy"])
    kind, _ = POLICIES[arguments.pop("kind")]
    if kind is not LearnedPolicy:
        return Rule(kept, kind(**arguments))
    blank = Trace(torch.zeros(1, len(kept)), [torch.zeros(1, features)] * len(kept), torch.ones(len(kept)))
    return Rule(kept, LearnedPolicy.for_trace(blank).using(**arguments))


def exit_shares(exits: Tensor, count: int) -> list[float]:
    """The share of the samples that left at each of `count` exits, with a warning if the exits make no choice."""
    shares: list[float] = (exits.bincount(minlength=count).double() / len(exits)).tolist()
    if count > 1 and shares[-1] == 1:
        warn("No input left early, so the exits only cost time. These data may be unlike those that were fitted on.")
    elif count > 1 and shares[-1] == 0:
        warn("Every input left early: none reached the last exit. A shorter model may serve these data as well.")
    return shares
