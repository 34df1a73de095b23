"""Training a denoising network on patches, and its stopping policies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Protocol

from torch import Tensor

from haltwise.core.trace import Trace
from haltwise.inference.errors import HaltwiseError
from haltwise.papers.denoise.networks import Network
from haltwise.papers.denoise.patches import Batch, Patches
from haltwise.papers.denoise.tiles import HALO, Tiled
from haltwise.papers.task import PaperOptions
from haltwise.selection.search import learn_to_stop
from haltwise.stopping.rules import Rule
from haltwise.tasks.base import as_numbers
from haltwise.training.methods import train_exits
from haltwise.training.objectives import DeepSupervision, Objective
from haltwise.training.recipe import Recipe

PATCH = 48
#: Learning rates, for random weights and for trained ones.
FROM_SCRATCH = 0.006
FINE_TUNING = 0.003
#: A patch with no noise counts as much as one with this much, in units of 1/255.
FAINT = 5.0
#: What running every block costs, in units of the tolerance; and the share of the tiles that an exit must take to be
#: kept, since asking there costs a tenth of a block. A policy is learned for each pair.
FAMILIES = ((3.0, 0.1), (5.0, 0.02), (5.0, 0.1), (5.0, 0.2))


@dataclass(frozen=True, kw_only=True)
class DenoiseOptions(PaperOptions):
    batch_size: int = 1
    sigma: float | Sequence[float] | None = None
    tile: int = Tiled.tile

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive(Integral, "tile")
        if self.tile < 8 * HALO:
            raise HaltwiseError(f"Expected --tile of {8 * HALO} or more, as tiles overlap, but got {self.tile}.")
        levels = self.sigmas
        is_valid = levels and all(0 <= level <= 255 for level in levels) and not 0 < max(levels) < 0.5
        if self.sigma is not None and not is_valid:
            raise HaltwiseError(f"Expected --sigma in 8-bit steps, from 0 to 255, such as 25, but got {self.sigma!r}.")

    @property
    def sigmas(self) -> list[float]:
        return as_numbers(self.sigma)


class PatchSource(Protocol):
    def draw(self, rows: int) -> Batch: ...


def relative_error(output: Tensor, targets: tuple[Tensor, Tensor]) -> Tensor:
    """Divide each row's squared error by what is usual at its noise, so that every level counts alike, about in dB."""
    clean, noise = targets
    # The usual error grows about as the noise to the power 1.3, and 4.3 is the dB in a factor of e.
    return (output - clean).square().mean((1, 2, 3)) * 255**2 / (255 * noise + FAINT) ** 1.3 * 4.3


def train_network(
    network: Network, patches: PatchSource, recipe: Recipe, folder: Path | None, objective: Objective | None = None
) -> None:
    """Train `network` on `patches`. By default its early exits together count half as much as the last."""

    def draw(step: int) -> Batch:
        if network.colour and isinstance(patches, Patches) and patches.has_colour and step % 2 == 1:
            return patches.draw(recipe.batch_size, colour=True)
        return patches.draw(recipe.batch_size)

    objective = objective or DeepSupervision(alpha=0.5 / (network.exits - 1))
    train_exits(network.requires_grad_(), objective, relative_error, draw, recipe, folder=folder)
    network.eval().requires_grad_(False)


def stop_rules(trace: Trace, tolerance: float, steps: int, seed: int) -> list[list[Rule]]:
    """Learn a policy for each of the `FAMILIES`, and return its rules at many thresholds."""
    trace = replace(trace, losses=trace.losses.clamp(max=2))  # Or a few flat drawings would outweigh all photos.
    return [learn_to_stop(trace, cost * tolerance, cost * tolerance / 10, steps, seed, rare) for cost, rare in FAMILIES]
