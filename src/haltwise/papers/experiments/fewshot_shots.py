"""Whether tasks with few shots overfit as MAML's steps go on, and what a stop by the number of shots can win.

The network learns by the paper's inner loop: from random weights, in second order, with sampled Stage I.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from haltwise.core.seeding import reseed
from haltwise.core.trace import Trace
from haltwise.papers.experiments import saving
from haltwise.papers.experiments.fewshot_settings import MIXED, read_pools, synthetic_pools
from haltwise.papers.experiments.fewshot_stop import Cued, accuracy_row, fixed_steps, scored
from haltwise.papers.experiments.saving import Account
from haltwise.papers.experiments.workspace import Table, Workspace
from haltwise.papers.fewshot.episodes import interval, mistakes
from haltwise.papers.fewshot.maml import Maml
from haltwise.papers.fewshot.training import draws, meta_recipe, train_maml
from haltwise.training.objectives import SampledOracle

#: What `by-shots` may lose on validation tasks against the best fixed number of steps, as a share of the queries.
ALLOWED = 0.001
#: What all steps cost an average task, as a share of its queries. The steps are chosen at each price.
PRICES = (0.0, *torch.logspace(-3, -1, 21).tolist())
OUTER_RATE = 1e-3


class Preset(NamedTuple):
    width: int
    #: The rate of an inner step. The paper takes 0.1 for 64 features, and 0.01 for 1,600.
    rate: float
    #: The outer steps and the tasks in each; the tasks to choose on, and those to test on.
    outer: int
    batch: int
    validation: int
    test: int


PRESETS = {
    "smoke": Preset(4, 0.1, 1, 1, 4, 4),
    "cpu": Preset(16, 0.1, 1000, 1, 600, 1500),
    "gpu": Preset(64, 0.1, 2000, 8, 4000, 8000),
    "paper": Preset(64, 0.1, 60_000, 1, 4000, 8000),
}


def run(workspace: Workspace) -> Table:
    table = workspace.once("rows", partial(_rows, workspace))
    _plot(workspace, table)
    return table


def _rows(workspace: Workspace, folder: Path) -> Table:
    preset = PRESETS[workspace.preset]
    shape = MIXED.shape
    device = workspace.device
    reseed("maml")
    pools = synthetic_pools(MIXED) if workspace.is_smoke else read_pools(MIXED, workspace.data)
    if workspace.is_gpu:
        pools = [replace(pool, items=pool.items.to(device)) for pool in pools]
    _, channels, side, _ = pools[0].items.shape
    maml = Maml(shape.ways, channels, side, MIXED.steps, preset.rate, preset.width, transductive=True)
    torch.nn.init.kaiming_uniform_(maml.head, 5**0.5)
    recipe = replace(meta_recipe(preset.outer, preset.batch), lr=OUTER_RATE)
    train_maml(maml, SampledOracle(MIXED.beta), pools[0], shape, recipe, folder)

    tuning = Trace.record(Cued(maml), draws(pools[1], shape, preset.validation, device, "validation"), mistakes)
    test = Trace.record(Cued(maml), draws(pools[2], shape, preset.test, device, "test"), mistakes)
    [(example, _)] = draws(pools[0], shape, 1, device, "work")
    fixed = fixed_steps(maml, example)
    return rows(fixed(tuning), _shots(tuning), fixed(test), _shots(test))


def _shots(trace: Trace) -> Tensor:
    return (trace.features[0][:, 0].exp() / MIXED.shape.ways).round().long()


def rows(tuning: Account, tuning_shots: Tensor, test: Account, shots: Tensor) -> Table:
    """Score the stops by shots, two ceilings, each fixed number of steps, and each number of shots at every step."""
    exits = {
        "by-shots": _by_shots(tuning, tuning_shots)[shots],
        "by-shots-hindsight": _by_shots(test, shots)[shots],
        "hindsight": test.losses.argmin(1),
    }
    table = {name: scored(test.at(own), own, test) for name, own in exits.items()}
    for t, errors in enumerate(test.losses.T):
        table[f"fixed-{t + 1}"] = accuracy_row(errors, torch.tensor(t + 1))
    for count in shots.unique().tolist():
        right = 100 - 100 * test.losses[shots == count].double()
        row = {str(t + 1): float(mean) for t, mean in enumerate(right.mean(0))}
        lost = right[:, int(right.mean(0).argmax())] - right[:, -1]
        row |= {"overfit": float(lost.mean()), "overfit_interval": interval(lost) if len(lost) > 1 else 0.0}
        table[f"shots-{count}"] = {name: round(value, 2) for name, value in row.items()}
    return table


def _by_shots(fixed: Account, shots: Tensor) -> Tensor:
    """Choose the exit for each number of shots, as a table from 0 shots up: the cheapest within `ALLOWED`."""

    def at_price(price: float) -> Tensor:
        paid = fixed.losses + price * fixed.costs / fixed.costs[:, -1].mean()
        return paid.new_zeros(MIXED.shape.shots[1] + 1, paid.shape[1]).index_add_(0, shots, paid).argmin(1)

    return saving.cheapest_within(ALLOWED, list(map(at_price, PRICES)), lambda exits: fixed.at(exits[shots]), fixed)


def _plot(workspace: Workspace, table: Table) -> None:
    from matplotlib import colormaps

    steps = range(1, MIXED.steps + 1)
    with workspace.figure(5.5, 4) as figure:
        panel = figure.subplots()
        for count in range(MIXED.shape.shots[1], 0, -1):
            if row := table.get(f"shots-{count}"):
                colour = colormaps["viridis"](0.9 * count / MIXED.shape.shots[1])
                panel.plot(steps, [row[str(step)] for step in steps], marker=".", color=colour, label=str(count))
        panel.set(xlabel="Steps", ylabel="Accuracy in percent", xticks=steps)
        figure.legend(title="Shots", loc="outside right center", frameon=False)
