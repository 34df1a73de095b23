"""Every kind of policy: `haltwise.policies`."""

from haltwise.stopping.cost_aware import CostAware
from haltwise.stopping.learned import LearnedPolicy, backward_induction
from haltwise.stopping.rules import Confidence, Entropy, Fixed, Patience, fit_temperature

__all__ = [
    "Confidence",
    "CostAware",
    "Entropy",
    "Fixed",
    "LearnedPolicy",
    "Patience",
    "backward_induction",
    "fit_temperature",
]
