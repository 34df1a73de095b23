"""Learning a policy that weighs loss against cost, for features of any kind."""

from dataclasses import replace

import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.trace import Trace
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Rule
from haltwise.training.methods import imitate
from haltwise.training.objectives import ForwardKL, ReverseKL, cost_prior, log_oracle
from haltwise.training.recipe import Recipe

#: From the safest to the boldest.
THRESHOLDS = torch.linspace(6, -5, 34).sigmoid().tolist()


def learn_to_stop(
    trace: Trace,
    price: float,
    beta: float,
    steps: int,
    seed: int,
    rare: float = 0.01,
    kind: type[ReverseKL | ForwardKL] = ReverseKL,
) -> list[Rule]:
    """Stage II under a prior that charges `price` for the whole model: one policy at each of the `THRESHOLDS`, or none.

    Exits at which the oracle stops no more than the share `rare` are not worth asking the policy at, and are dropped.
    Reverse KL minimises the expected loss itself, and so minds a costly mistake more than a cheap one.
    """
    stops = log_oracle(trace.losses, beta, cost_prior(trace.costs, price, beta)).exp().mean(0)
    kept = (*(t for t in range(trace.exits - 1) if stops[t] > rare), trace.exits - 1)
    if len(kept) == 1:
        return []
    trace = replace(trace, features=[seen.nan_to_num(0, 0, 0) for seen in trace.features]).subset(kept)
    policy = LearnedPolicy.for_trace(trace)
    recipe = Recipe(
        steps=steps, batch_size=256, lr=3e-3, schedule=CosineAnnealingLR, clip=1.0, seed=seed, precision="no"
    )
    imitate(policy, kind(beta, cost_prior(trace.costs, price, beta)), trace, replace(recipe, device="cpu", local=True))
    policy.requires_grad_(False)
    return [Rule(kept, policy.using("cumulative", threshold)) for threshold in THRESHOLDS]
