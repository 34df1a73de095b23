"""What `fit` decides, whatever the task, and how that is written down."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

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
        """Everything but the policy's weights, ready for JSON."""
        name, arguments = next((name, args) for name, (kind, args) in POLICIES.items() if type(self.policy) is kind)
        plain = ("reference", "truncation", "costs", "batch_size", "speedup", "exit_shares")
        return {
            "verdict": self.verdict,
            "exits": list(self.kept),
            "policy": {"kind": name} | {argument: getattr(self.policy, argument) for argument in arguments},
            "certificate": asdict(self.certificate),
            "plan": {field: getattr(self, field) for field in plain},
        }

    @classmethod
    def restore(cls, settings: Mapping[str, Any], weights: Mapping[str, Tensor], features: int) -> "Plan":
        """The plan that gave `settings` and the policy `weights`. The policy reads `features` numbers per row."""
        kept, arguments = tuple(settings["exits"]), dict(settings["policy"])
        kind, _ = POLICIES[arguments.pop("kind")]
        if kind is LearnedPolicy:
            blank = Trace(torch.zeros(1, len(kept)), [torch.zeros(1, features)] * len(kept), torch.ones(len(kept)))
            policy: Policy = LearnedPolicy.for_trace(blank).using(**arguments)
        else:
            policy = kind(**arguments)
        policy.eval().load_state_dict(weights)
        certificate = Certificate(**{**settings["certificate"], "caveats": tuple(settings["certificate"]["caveats"])})
        return cls(None if settings["verdict"] == "keep" else Rule(kept, policy), certificate, **settings["plan"])


def exit_shares(exits: Tensor, count: int) -> list[float]:
    """The share of the samples that left at each of `count` exits, with a warning if the exits make no choice."""
    shares: list[float] = (exits.bincount(minlength=count).double() / len(exits)).tolist()
    if count > 1 and shares[-1] == 1:
        warn("No input left early, so the exits only cost time. These data may be unlike those that were fitted on.")
    elif count > 1 and shares[-1] == 0:
        warn("Every input left early: none reached the last exit. A shorter model may serve these data as well.")
    return shares
