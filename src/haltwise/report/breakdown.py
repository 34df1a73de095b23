"""What lies behind a rule's mean loss: the exits, the groups, and single examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from haltwise.inference.metrics import CertifiedLoss
from haltwise.outputs.base import ClassScore, Groups

EXAMPLES = 6


@dataclass(frozen=True)
class Example:
    """Shows one unit as a person would look at it: by its `texts`, and named `pictures` or `curves`."""

    caption: str
    texts: Sequence[str] = ()
    pictures: Sequence[tuple[str, Image.Image]] = ()
    curves: Sequence[tuple[str, Tensor]] = ()
    #: Where its positions left at several exits: how many left at each.
    leaving: Sequence[tuple[str, int]] = ()


@dataclass(frozen=True)
class GroupLoss:
    name: str
    count: int
    loss: float

    @classmethod
    def of(cls, name: str, losses: Tensor) -> "GroupLoss":
        return cls(name, len(losses), float(losses.double().sum()) / max(len(losses), 1))


@dataclass(frozen=True)
class Breakdown:
    """Splits a rule's loss on held-out data by exit and by group, with examples.

    Where the reference is kept, only `loss` and `fixed` say anything.
    """

    loss: CertifiedLoss
    #: (exits, units): what each unit loses at each fixed exit.
    fixed: Tensor
    #: The rule's mean loss.
    lost: float = 0.0
    #: For each kept exit, the units that leave there.
    exits: Sequence[GroupLoss] = ()
    grouping: str = ""
    #: From the greatest loss.
    groups: Sequence[GroupLoss] = ()
    #: Each title with its examples, and the exit that each took.
    examples: Sequence[tuple[str, list[tuple[str, Example]]]] = ()
    #: Each class's score under the rule, and under the reference.
    class_scores: Sequence[tuple[ClassScore, ClassScore]] = ()


def by_group(groups: Groups, losses: Tensor) -> list[GroupLoss]:
    found = []
    for index in [-1] * bool(groups.holds(-1).any()) + groups.present:
        name = groups.names[index] if index >= 0 else "(unknown)" if groups.index.ndim == 1 else "(none)"
        found.append(GroupLoss.of(name, losses[groups.holds(index)]))
    return sorted(found, key=lambda group: (-group.loss, -group.count))


def choose_examples(
    losses: Tensor, depths: Tensor, changed: Tensor | None, show: Callable[[int], tuple[str, Example]]
) -> list[tuple[str, list[tuple[str, Example]]]]:
    # In random order among equals, so that a sorted file does not show one class only.
    shuffled = torch.randperm(len(losses), generator=torch.Generator().manual_seed(0))
    by_depth = shuffled[depths[shuffled].argsort(stable=True)]
    by_loss = shuffled[(-losses[shuffled]).argsort(stable=True)]
    chosen = {
        "The first to leave": by_depth[depths[by_depth] < depths.max()],
        "The last to leave": by_depth[depths[by_depth] > depths.min()].flip(0),
    }
    if changed is None:
        chosen["Those that lose most"] = by_loss[losses[by_loss] > 0]
    else:
        chosen["Answers that changed"] = by_loss[changed[by_loss]]
    return [(title, list(map(show, units[:EXAMPLES].tolist()))) for title, units in chosen.items() if len(units)]
