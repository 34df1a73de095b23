"""Sparse recovery on a mixed workload: each problem has its own density and its own noise.

A problem's loss is its error in dB, so that the easy ones count as much as the hard ones.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.seeding import reseed
from haltwise.core.staged import Nest, Staged, State
from haltwise.core.trace import Trace
from haltwise.papers.experiments import saving
from haltwise.papers.experiments.saving import Account
from haltwise.papers.experiments.workspace import Table, Workspace
from haltwise.papers.sparse.problems import Sensing, log_power, measure, paper_matrix
from haltwise.papers.sparse.training import Pairs, SparseOptions, gaps, record, stop_rules, train_solver, tune_by_oracle
from haltwise.runtimes.base import Runner, Torch
from haltwise.stopping.rules import Rule

#: The share of the entries that are not zero, and the signal-to-noise ratio in dB, are uniform on these ranges.
DENSITIES = (0.02, 0.22)
SNRS = (15.0, 50.0)
#: The solver behind each row's name. `stop` is the one that `fit` recommends.
SOLVERS = {"": "vamp", "lista-": "lista"}
#: What a rule may lose on validation problems against the best fixed depth, in dB. It is `fit`'s default.
ALLOWED = 0.1
#: The hand-made rule is tried at these logarithms of the estimate's squared change over its square.
CHANGES = torch.linspace(-20, -3, 69).tolist()


class Preset(NamedTuple):
    shape: tuple[int, int]
    steps: int
    epochs: float
    #: Problems to choose on, and as many to test on; and how many are timed together.
    samples: int
    batch_size: int


PRESETS = {
    "smoke": Preset((20, 40), 4, 0.05, 60, 30),
    "cpu": Preset((250, 500), 30, 8, 6000, 2000),
    "gpu": Preset((250, 500), 30, 8, 60_000, 20_000),
    # The paper has no such workload.
    "paper": Preset((250, 500), 30, 50, 60_000, 2000),
}


def problems(matrix: Tensor, rows: int) -> Pairs:
    densities = torch.empty(rows, 1).uniform_(*DENSITIES)
    n = matrix.shape[1]
    is_used = torch.rand(rows, n).argsort(1) < (densities * n).ceil()
    signals = torch.randn(rows, n) * is_used
    return measure(matrix, signals, torch.empty(rows).uniform_(*SNRS).tolist()), signals


def run(workspace: Workspace) -> Table:
    experiment = _Experiment(workspace)
    table: Table = {}
    for prefix, solver in SOLVERS.items():
        rows = workspace.once(f"{solver}-rules", partial(experiment.rows, solver))
        table |= {prefix + name: row for name, row in rows.items()}
    return table


class _Experiment:
    def __init__(self, workspace: Workspace) -> None:
        self.preset = PRESETS[workspace.preset]
        self.device = workspace.device
        self.options = SparseOptions(steps=self.preset.steps, epochs=self.preset.epochs, tolerance=ALLOWED)
        reseed("sparse-mixed")
        self.matrix = paper_matrix(*self.preset.shape)
        self.validation = self._draw(self.preset.samples)
        self.test = self._draw(self.preset.samples)

    def rows(self, solver: str, folder: Path) -> Table:
        """Train a solver as `fit --train oracle` does, with deep supervision and then Stage I, and score its rules."""
        reseed(solver)
        supervised = train_solver(solver, Sensing.of(self.matrix).to(self.device), self._draw, self.options, folder)
        tuned = tune_by_oracle(supervised, self._draw, self.options, folder)
        by_hand = [Rule(tuple(range(supervised.exits)), Settled(change)) for change in CHANGES]
        rows = {
            "stop": self._stopping(tuned, self._learned(tuned), supervised),
            "supervised-stop": self._stopping(supervised, self._learned(supervised), supervised),
            "settled": self._stopping(Moving(supervised), by_hand, supervised),
        }
        losses = record(supervised, self.test).losses
        best = int(record(supervised, self.validation).losses.mean(0).argmin())
        rows["fixed"] = _row(losses[:, best], torch.tensor(best))
        rows["hindsight"] = _row(losses.amin(1), losses.argmin(1))
        return rows

    def _learned(self, network: Staged) -> list[Rule]:
        reseed("policy")
        fitting = gaps(network, network, network.exits - 1, self._draw(self.options.policy_rows))
        return stop_rules(fitting, self.options) or saving.fixed_rules(network)

    def _stopping(self, model: Staged, rules: Sequence[Rule], supervised: Staged) -> dict[str, float]:
        """Make the row of the rule that is cheapest on validation problems.

        Stage I neglects the depths at which few problems stop, so `saving_strict` counts those of `supervised` too.
        """
        example = self.test[0][:1]
        depths = saving.fixed_work(model, example)
        work = cache(lambda kept: saving.work(model, next(rule for rule in rules if rule.kept == kept), example))

        def account(trace: Trace, rule: Rule) -> Account:
            exits, losses = rule.replay(trace)
            return Account(losses, work(rule.kept)[exits])

        def fixed(trace: Trace) -> Account:
            return Account(trace.losses, depths.expand_as(trace.losses))

        def runner(each: Rule) -> Runner:
            staged = model.network if isinstance(model, Moving) and len(each.kept) == 1 else model
            return saving.runner(Torch(self.device), staged, each)

        tuning = record(model, self.validation)
        rule = saving.cheapest_within(ALLOWED, rules, partial(account, tuning), fixed(tuning))
        test = record(model, self.test)
        own = account(test, rule)
        batches = self.test[0].split(self.preset.batch_size) * 3
        row = _row(own.losses, torch.tensor(rule.kept)[rule.replay(test)[0]]) | saving.figures(own, fixed(test))
        either = Account(*map(torch.hstack, zip(fixed(test), fixed(record(supervised, self.test)), strict=True)))
        row["saving_strict"] = round(saving.saving(own, either), 3)
        return row | {"clock": saving.clock(runner, rule, own, fixed(test), batches, self.device)}

    def _draw(self, rows: int) -> Pairs:
        b, x = problems(self.matrix, rows)
        return b.to(self.device), x.to(self.device)


def _row(losses: Tensor, exits: Tensor) -> dict[str, float]:
    return {"error": round(float(losses.mean()), 2), "steps": round(float(exits.double().mean()) + 1, 2)}


class Moving(Staged):
    """A solver that shows its policy the logarithm of the estimate's squared change, over its square."""

    def __init__(self, network: Staged) -> None:
        super().__init__(network.exits)
        self.network = network

    def start(self, inputs: Tensor) -> State:
        return State((self.network.start(inputs).rows, None, None))

    def step(self, t: int, state: State) -> State:
        rows, estimate, _ = state.rows
        inner = self.network.step(t, State(rows))
        return State((inner.rows, self.network.read(t, inner), estimate))

    def read(self, t: int, state: State) -> Tensor:
        estimate: Tensor = state.rows[1]
        return estimate

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        previous = state.rows[2]
        return log_power(output if previous is None else output - previous) - log_power(output)


class Settled(Policy):
    """Stops when the estimate no longer moves, which is the usual rule for solvers."""

    def __init__(self, change: float) -> None:
        super().__init__()
        self.change = change

    def forward(self, t: int, features: Tensor, memory: Nest) -> tuple[Tensor, Nest]:
        return features[:, 0] <= self.change, None
