"""Held-out data on which any stop rule can be tried. The certificate, `evaluate` and the report all rest on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.core.staged import Nest, Staged
from haltwise.core.trace import Trace
from haltwise.inference.metrics import CertifiedLoss, Metric
from haltwise.inference.progress import log
from haltwise.inference.ragged import Ragged
from haltwise.outputs.base import ClassScore, Groups, shares_of
from haltwise.report.breakdown import Breakdown, Example, GroupLoss, by_group, choose_examples
from haltwise.runtimes.base import Runner
from haltwise.runtimes.timing import hardware
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Calibration, Design, Ledger, Tally, short_hashes
from haltwise.selection.decision import Latency, select
from haltwise.selection.shortlist import Candidate, Shortlist
from haltwise.selection.speedup import Speedup, measure_speedups
from haltwise.stopping.rules import Rule
from haltwise.storage.records import Record
from haltwise.tasks.fitted import Model

M = TypeVar("M", bound=Model, covariant=True)


class Outcome(NamedTuple):
    """Records what a stop rule does on held-out data. A unit is an independent draw: a row, or a tiled photo."""

    #: Each row's exit, counting the kept ones.
    exits: Tensor
    #: Each unit's loss, counted from the reference's, and the mean exit of its rows.
    losses: Tensor
    depths: Tensor
    #: Where answers are discrete, whether each differs from the reference's.
    changed: Tensor | None = None
    #: Where a unit has several positions, their exits.
    positions: Ragged | None = None
    #: Where some stages are in int8, each unit's loss with all of them in float32.
    in_float: Tensor | None = None
    #: By threshold, whether a probability of each unit has moved across it.
    decisions: Mapping[str, Tensor] = {}

    def counts(self, units: Tensor | slice, exits: int) -> Tensor:
        """Count the rows of those `units` at each exit. A unit with positions counts by the share of them at each."""
        if self.positions is None:
            return self.exits[units].bincount(minlength=exits)
        chosen = self.positions[units]
        counts = chosen.values.bincount(torch.from_numpy(1 / chosen.sizes[chosen.owners]), exits)
        counts[0] += int((chosen.sizes == 0).sum())
        return torch.as_tensor(counts)

    @classmethod
    def joined(cls, parts: Sequence["Outcome"]) -> "Outcome":
        exits = torch.cat([part.exits for part in parts])
        losses = torch.cat([part.losses for part in parts])
        return cls(exits, losses, torch.cat([part.depths for part in parts]))


@dataclass(frozen=True)
class Findings:
    outcomes: Mapping[Rule, Outcome]
    loss: CertifiedLoss
    #: The reference's quality.
    metric: Metric
    reference: float
    groups: Groups


@dataclass(eq=False, kw_only=True)
class HeldOut(ABC, Generic[M]):
    model: M
    #: Reasons to doubt that these data stand for future ones.
    caveats: tuple[str, ...] = ()
    #: Reasons not to ship that are known before these data are looked at.
    doubts: tuple[str, ...] = ()
    #: Which units are tested together. By default, every unit is distinct.
    design: Design | None = None

    @abstractmethod
    def hashes(self) -> Sequence[bytes]:
        """Hash each input that the distinct units are made of."""

    @abstractmethod
    def trace(self, rules: Sequence[Rule]) -> Findings: ...

    @abstractmethod
    def batches(self, size: int) -> tuple[Runner, Sequence[Nest]]:
        """Return the reference's fastest runner, and the batches of `size` on which to time it."""

    @abstractmethod
    def example(self, unit: int, rule: Rule) -> Example: ...

    def runner(self, rule: Rule) -> Runner:
        return self.timed(self.model.runner(rule), rule)

    def timed(self, runner: Runner, rule: Rule | None) -> Runner:
        """Adapt the `runner` of that rule to what `batches` gives."""
        return runner

    def stage_share(self, rule: Rule | None, batches: Sequence[Nest]) -> float:
        """Measure the share of the time on these batches that goes to anything but the heads and the policy."""
        return self.model.runtime_for(rule).stage_share(*self.model.staged(rule), batches)

    def check_reference(self, findings: Findings) -> list[str]:
        """List what these data say against relying on the reference."""
        return []

    def class_scores(self, rule: Rule) -> list[tuple[ClassScore, ClassScore]]:
        return []

    def replay(self, rules: Sequence[Rule], record: Callable[[Staged], Trace]) -> tuple[dict[Rule, Outcome], float]:
        """Replay the `rules` on the trace that `record` makes of a network, and add the reference's mean loss."""
        model = self.model
        reference = record(model.original)
        own = reference if model.exiting is model.original else record(model.exiting)
        trace = own.against(reference, model.reference)
        outcomes = {}
        for rule in rules:
            exits, losses = rule.replay(trace)
            outcomes[rule] = Outcome(exits.cpu(), losses.cpu(), exits.cpu())
        return outcomes, float(reference.losses[:, model.reference].mean())

    def calibration(self, findings: Findings, seed: int) -> Calibration:
        design = self.design or Design(len(findings.groups.index))
        tallies = {}
        for rule, outcome in findings.outcomes.items():
            rows = slice(None) if design.rows is None else design.rows
            exits = outcome.counts(rows, len(rule.kept))
            changed = 0 if outcome.changed is None else int(outcome.changed[rows].sum())
            in_float = None if outcome.in_float is None else outcome.in_float.float()
            tallies[rule] = Tally(outcome.losses.float(), exits, changed, in_float, shares_of(outcome.decisions, rows))
        return Calibration(
            tallies=tallies,
            design=design,
            loss=findings.loss,
            metric=findings.metric,
            reference=findings.reference,
            classes=findings.groups if findings.groups.are_classes else None,
            hashes=short_hashes(self.hashes()).unique(),
            seed=seed,
            caveats=self.caveats,
            doubts=tuple(dict.fromkeys([*self.doubts, *self.check_reference(findings)])),
        )

    def certify(
        self, shortlist: Shortlist, limit: RiskLimit, ledger: Ledger, seed: int, may_keep: bool = True
    ) -> tuple[Record, Findings]:
        """Try the `shortlist` on these data, and select the fastest rule that is certified."""
        findings = self.trace(shortlist.rules)
        tested = self.calibration(findings, seed)
        candidates = shortlist.sequence(limit, tested.design.distinct)
        decision = select(candidates, tested, self.latency(shortlist.batch_size), limit, ledger, may_keep=may_keep)
        return Record(decision, shortlist, tested, ledger), findings

    def breakdown(self, findings: Findings, fixed: Sequence[Rule], rule: Rule | None) -> Breakdown:
        at_exits = torch.stack([findings.outcomes[each].losses for each in fixed])
        if rule is None:
            return Breakdown(findings.loss, at_exits)
        _, losses, depths, changed, *_ = findings.outcomes[rule]
        names = [self.model.exit_name(exit) for exit in rule.kept]
        taken = depths.float().round().long()
        return Breakdown(
            findings.loss,
            at_exits,
            float(losses.double().mean()),
            [GroupLoss.of(name, losses[taken == exit]) for exit, name in enumerate(names)],
            findings.groups.title,
            by_group(findings.groups, losses),
            choose_examples(losses, depths, changed, lambda unit: (names[taken[unit]], self.example(unit, rule))),
            self.class_scores(rule),
        )

    def latency(self, batch_size: int) -> Latency:
        """Return a function that times candidates on these data. Every process gets the main one's times."""
        device = self.model.device

        def measure(candidates: Sequence[Candidate]) -> list[Speedup]:
            log.info("Certified. Timing at batch size %d.", batch_size)
            runners = [self.runner(candidate.rule) for candidate in candidates]
            speedups = measure_speedups(runners, *self.batches(batch_size), device)
            conditions = {"hardware": hardware(device)}
            return Processes.join(device).broadcast([replace(each, times=each.times | conditions) for each in speedups])

        return measure
