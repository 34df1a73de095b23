"""Drawing few-shot tasks from a pool of classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from haltwise.core.modules import UNLABELLED
from haltwise.inference.errors import HaltwiseError


class Episodes(NamedTuple):
    """Few-shot tasks, one a row: `support` (rows, examples, ...), `labels` (rows, examples), `queries` (rows, n, ...).

    Labels run from 0. Tasks with fewer examples are padded at the end, with the label -100.
    """

    support: Tensor
    labels: Tensor
    queries: Tensor


#: Tasks, and the labels (rows, n) of their queries.
Batch = tuple[Episodes, Tensor]


@dataclass(frozen=True)
class Shape:
    """The shape of a task: `ways` classes, each with `queries` queries and a range of `shots` that they `vary` in."""

    ways: int
    shots: tuple[int, int]
    vary: str = "class"
    queries: int = 1

    def check(self, names: Sequence[object], sizes: Sequence[int], role: str) -> None:
        if self.ways > len(names):
            raise HaltwiseError(
                f"Expected at least {self.ways} classes {role}, for tasks of {self.ways} ways, but got {len(names)}: "
                f"{', '.join(map(str, names[:8]))}{', ...' if len(names) > 8 else ''}. Lower --ways, or add classes."
            )
        size, name = min(zip(sizes, map(str, names), strict=True))
        if size < self.shots[1] + self.queries:
            raise HaltwiseError(
                f"Expected at least {self.shots[1] + self.queries} images of each class, for {self.shots[1]} shots and "
                f"a query, but {name} has {size}. Lower --shots, or add images."
            )

    def __str__(self) -> str:
        low, high = self.shots
        shots = f"{low}" if low == high else f"{low} to {high} (varying by {self.vary})"
        return f"{self.ways} ways and shots of {shots}"


@dataclass(frozen=True)
class Pool:
    """Classes of `sizes` consecutive `items` each: 8-bit images (n, channels, side, side), or features (views, n, d).

    With 4 `views`, each quarter turn of a class is a class too; with 8, so are their mirror images.
    """

    items: Tensor
    sizes: Sequence[int]
    views: int = 1

    @property
    def classes(self) -> int:
        return len(self.sizes) * self.views

    def embedded(self, embed: Callable[[Tensor], Tensor]) -> "Pool":
        """Return a pool of the same classes, with the features that `embed` gives in place of images."""
        batches = self.items.split(256)
        views = [
            torch.cat([embed(_turned(batch, view) / 255).cpu() for batch in batches]) for view in range(self.views)
        ]
        return replace(self, items=torch.stack(views))

    def sample(self, rows: int, ways: int, each: int) -> Tensor:
        """Draw items (rows, ways, each, ...), with distinct classes in a row and distinct items of a class."""
        sizes = torch.tensor(self.sizes)
        chosen = torch.ones(rows, self.classes).multinomial(ways)
        views = chosen // len(sizes)
        classes = chosen % len(sizes)
        absent = torch.arange(max(self.sizes)) >= sizes[classes, None]
        places = torch.rand(absent.shape).masked_fill(absent, -1).topk(each).indices
        places = places + (sizes.cumsum(0) - sizes)[classes, None]
        if self.items.is_floating_point():
            return self.items[views[..., None], places]
        stored = self.items[self._moved(places)]
        views = self._moved(views).view(rows, ways, 1, 1, 1, 1)
        images = stored
        for view in range(1, self.views):
            images = torch.where(views == view, _turned(stored, view), images)
        return images / 255

    def draw(self, rows: int, shape: Shape) -> Batch:
        low, high = shape.shots
        ways = shape.ways
        drawn = self.sample(rows, ways, high + shape.queries)
        shots = torch.randint(low, high + 1, (rows, ways if shape.vary == "class" else 1, 1))
        unused = (torch.arange(high) >= shots).expand(rows, ways, high).flatten(1)
        examples = int((~unused).sum(1).max())
        is_padding, places = [self._moved(part[:, :examples]) for part in unused.sort(stable=True)]
        support = drawn[:, :, :high].flatten(1, 2)[self._moved(torch.arange(rows))[:, None], places]
        support[is_padding] = 0
        labels = (places // high).masked_fill(is_padding, UNLABELLED)
        truth = self._moved(torch.arange(ways).repeat_interleave(shape.queries).repeat(rows, 1))
        return Episodes(support, labels, drawn[:, :, high:].flatten(1, 2)), truth

    def _moved(self, tensor: Tensor) -> Tensor:
        """Move indices to the `items`. They are drawn on the CPU, so that a seed gives the same tasks on any device."""
        return tensor.to(self.items.device, non_blocking=self.items.is_cuda)


def mistakes(scores: Tensor, targets: Tensor) -> Tensor:
    """Compute the share (rows,) of each task's queries that `scores` (rows, ways, n) get wrong."""
    return (scores.argmax(1) != targets).float().mean(1)


def interval(values: Tensor) -> float:
    """Compute half the width of the 95% interval for the mean of `values`, one for each task."""
    return float(1.96 * values.double().std() / len(values) ** 0.5)


def _turned(images: Tensor, view: int) -> Tensor:
    return (images.flip(-1) if view >= 4 else images).rot90(view % 4, (-2, -1))
