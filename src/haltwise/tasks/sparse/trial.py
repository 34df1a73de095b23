"""Trying stop rules on a solver's held-out signals."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from haltwise.deploy.trial import Example, Findings, Outcome, Race, Trial, binned
from haltwise.stopping.rules import Rule
from haltwise.tasks.sparse.learning import Pairs, record
from haltwise.tasks.sparse.problems import scored
from haltwise.tasks.sparse.signals import Examples, keys_of
from haltwise.tasks.sparse.solver import Solver

#: About this many rows are timed, in at least and at most this many batches.
TIMED_ROWS, MIN_BATCHES, MAX_BATCHES = 4000, 6, 300


@dataclass(eq=False, kw_only=True)
class Signals(Trial):
    model: Solver
    pairs: Pairs

    @classmethod
    def of(cls, solver: Solver, examples: Examples, snr: Sequence[float] | None) -> "Signals":
        levels = ", ".join(f"{level:g}" for level in snr or ())
        caveats = (f"The measurements were simulated, with white noise at {levels} dB.",) * (examples.b is None)
        return cls(model=solver, caveats=caveats, pairs=examples.measured(snr, solver.device))

    def keys(self) -> list[bytes]:
        return keys_of(self.pairs[1])

    def run(self, rules: Sequence[Rule]) -> Findings:
        solver, last = self.model, self.model.plan.reference
        reference = record(solver.original, self.pairs)
        own = reference if solver.exiting is solver.original else record(solver.exiting, self.pairs)
        trace = own.against(reference, last)
        return Findings(
            {rule: Outcome.replayed(rule, trace) for rule in rules},
            "mean nmse",
            float(reference.losses[:, last].mean()),
            "entries that are not zero",
            binned(self.pairs[1].count_nonzero(1)),
        )

    def benchmark(self, batch_size: int) -> Race:
        return self.model.runner(full=True), batches_to_time(self.pairs[0], batch_size)

    def example(self, unit: int, rule: Rule) -> Example:
        b, x = (part[[unit]] for part in self.pairs)
        ours, full = self.model.following(rule).runner()(b).output, self.model.runner(full=True)(b).output
        caption = f"Error {float(scored(ours, x)):.1f} dB; the reference's {float(scored(full, x)):.1f} dB."
        return Example(caption, curves=[("signal", x[0]), ("recovered", ours[0])])


def batches_to_time(b: Tensor, size: int) -> Sequence[Tensor]:
    """Full batches, going round `b` again if it is short."""
    count = min(max(TIMED_ROWS // size, MIN_BATCHES), MAX_BATCHES)
    return list(b[torch.arange(count * size) % len(b)].split(size))
