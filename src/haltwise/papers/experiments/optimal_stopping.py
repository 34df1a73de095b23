"""A stopping problem with a known answer: a Bermudan call on the greater of two independent assets.

Nothing here is a network. An exit is an exercise date, and its loss is the discounted payoff, negated.
"""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.core.trace import Trace
from haltwise.papers.experiments.workspace import Table, Workspace
from haltwise.stopping.learned import LearnedPolicy, backward_induction
from haltwise.training.methods import imitate
from haltwise.training.objectives import BestExit, ForwardKL, ReverseKL
from haltwise.training.recipe import Recipe

SPOT = 100.0
STRIKE = 100.0
RATE = 0.05
DIVIDEND = 0.10
VOLATILITY = 0.20
YEARS = 3.0
DATES = 9

PUBLISHED: Table = {"max-call": {"value": 13.90}}


class Preset(NamedTuple):
    fitting_paths: int
    tuning_paths: int
    test_paths: int
    steps: int


PRESETS = {
    "smoke": Preset(5_000, 1_000, 10_000, 5),
    "cpu": Preset(500_000, 200_000, 1_000_000, 1_000),
    "gpu": Preset(2_000_000, 500_000, 2_000_000, 2_000),
    "paper": Preset(4_000_000, 1_000_000, 4_000_000, 10_000),
}
STAGE_TWO: dict[str, type] = {"forward-kl": ForwardKL, "best-exit": BestExit, "reverse-kl": ReverseKL}
BETAS = (0.03, 0.3, 3.0)
THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def simulate(paths: int, seed: int, device: torch.device | None = None) -> Trace:
    """Simulate risk-neutral paths as a trace. A policy sees the two prices, sorted, and the payoff."""
    period = YEARS / DATES
    shocks = torch.randn(paths, DATES, 2, generator=torch.Generator().manual_seed(seed)).to(device)
    returns = (RATE - DIVIDEND - VOLATILITY**2 / 2) * period + VOLATILITY * math.sqrt(period) * shocks
    prices = (SPOT * returns.cumsum(1).exp()).sort(2).values
    payoffs = (prices[..., -1] - STRIKE).relu()
    times = period * torch.arange(1, DATES + 1, device=device)
    features = torch.cat([prices, payoffs[..., None]], dim=2).unbind(1)
    return Trace(-payoffs * torch.exp(-RATE * times), features, times / YEARS)


def run(workspace: Workspace) -> Table:
    preset = PRESETS[workspace.preset]
    device = workspace.device if workspace.is_gpu else None
    fitting = simulate(preset.fitting_paths, 0, device)
    tuning = simulate(preset.tuning_paths, 1, device)
    test = simulate(preset.test_paths, 2, device)

    def stage_two(name: str, folder: Path) -> dict[str, float]:
        candidates: dict[tuple[float, float], LearnedPolicy] = {}
        # The MAP target does not depend on beta.
        for beta in BETAS[:1] if name == "best-exit" else BETAS:
            torch.manual_seed(0)
            policy = LearnedPolicy.for_trace(fitting, width=32)
            recipe = Recipe(steps=preset.steps, batch_size=2048, lr=0.01, schedule=CosineAnnealingLR)
            imitate(policy, STAGE_TWO[name](beta), fitting, recipe, folder=folder / f"beta-{beta}")
            candidates |= {(beta, threshold): policy.using("threshold", threshold) for threshold in THRESHOLDS}
        beta, threshold = min(candidates, key=lambda key: float(tuning.loss_at(tuning.replay(candidates[key])).mean()))
        return _row(test, test.replay(candidates[beta, threshold])) | {"beta": beta, "threshold": threshold}

    parts = {"max-call": lambda _: _row(test, test.replay(backward_induction(fitting)))}
    return {
        **workspace.each(parts | {name: partial(stage_two, name) for name in STAGE_TWO}),
        "fixed-date": _row(test, tuning.losses.mean(0).argmin().expand(len(test))),
        "hindsight": _row(test, test.losses.argmin(1)),
    }


def _row(trace: Trace, exits: Tensor) -> dict[str, float]:
    """Compute the mean discounted payoff, and the half-width of its 95% interval."""
    spread, value = torch.std_mean(-trace.loss_at(exits).double())
    return {"value": round(float(value), 3), "interval": round(1.96 * float(spread) / math.sqrt(len(trace)), 3)}
