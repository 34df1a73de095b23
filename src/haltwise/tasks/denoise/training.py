"""Training a denoising network on patches."""

from pathlib import Path

from torch import Tensor

from haltwise.tasks.denoise.networks import Network
from haltwise.tasks.denoise.patches import Batch, Patches
from haltwise.training.methods import train_exits
from haltwise.training.objectives import DeepSupervision, Objective
from haltwise.training.recipe import Recipe

PATCH = 48
#: Learning rates, for random weights and for trained ones.
FROM_SCRATCH, FINE_TUNING = 0.006, 0.003
#: A patch with no noise counts as much as one with this much, in units of 1/255.
FAINT = 5.0


def relative_error(output: Tensor, targets: tuple[Tensor, Tensor]) -> Tensor:
    """The squared error over what is usual at that noise. So every level counts alike, and small changes are in dB."""
    clean, noise = targets
    # The usual error grows about as the noise to the power 1.3, and 4.3 is the dB in a factor of e.
    return (output - clean).square().mean((1, 2, 3)) * 255**2 / (255 * noise + FAINT) ** 1.3 * 4.3


def train_network(
    network: Network, patches: Patches, recipe: Recipe, folder: Path | None, objective: Objective | None = None
) -> None:
    """By default with deep supervision, in which the early exits together count half as much as the last."""

    def draw(step: int) -> Batch:
        return patches.draw(recipe.batch_size, colour=network.colour and patches.has_colour and step % 2 == 1)

    objective = objective or DeepSupervision(alpha=0.5 / (network.exits - 1))
    train_exits(network.requires_grad_(), objective, relative_error, draw, recipe, folder=folder)
    network.eval().requires_grad_(False)
