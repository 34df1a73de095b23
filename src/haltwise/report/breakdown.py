"""What lies behind a rule's mean loss: the exits, the groups, and single examples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from haltwise.deploy.trial import Example, Findings, Trial
from haltwise.stopping.rules import Rule

EXAMPLES = 6


@dataclass(frozen=True)
class Group:
    name: str
    count: int
    loss: float


@dataclass(frozen=True)
class Breakdown:
    #: For each kept exit, the units that leave there.
    exits: Sequence[Group]
    grouping: str
    #: From the greatest loss.
    groups: Sequence[Group]
    #: Under each title, examples with the exit that they took.
    examples: dict[str, list[tuple[str, Example]]]
    concerns: Sequence[str]


def break_down(trial: Trial, findings: Findings, rule: Rule, tolerance: float) -> Breakdown:
    _, losses, depths, changed = outcome = findings.outcomes[rule]
    names, taken = [trial.model.exit_name(exit) for exit in rule.kept], depths.float().round().long()
    members = defaultdict(list)
    for unit, name in enumerate(findings.groups):
        members[name].append(unit)
    groups = [_group(name, losses[units]) for name, units in members.items()]

    # In random order among equals, so that a sorted file does not show one class only.
    shuffled = torch.randperm(len(losses), generator=torch.Generator().manual_seed(0))
    by_depth, by_loss = (shuffled[key[shuffled].argsort(stable=True)] for key in (depths, -losses))
    shown = {
        "The first to leave": by_depth[depths[by_depth] < depths.max()],
        "The last to leave": by_depth[depths[by_depth] > depths.min()].flip(0),
        "Those that lose most" if changed is None else "Answers that changed": by_loss[
            (losses > 0 if changed is None else changed)[by_loss]
        ],
    }
    return Breakdown(
        [_group(name, losses[taken == exit]) for exit, name in enumerate(names)],
        findings.grouping,
        sorted(groups, key=lambda group: (-group.loss, -group.count)),
        {
            title: [(names[taken[unit]], trial.example(unit, rule)) for unit in units[:EXAMPLES].tolist()]
            for title, units in shown.items()
            if len(units)
        },
        trial.concerns(outcome, tolerance),
    )


def _group(name: str, losses: Tensor) -> Group:
    return Group(name, len(losses), float(losses.double().sum()) / max(len(losses), 1))
