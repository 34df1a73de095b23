"""Training by prototypes, and meta-training."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.swa_utils import update_bn

from haltwise.core.staged import Subset, take_rows
from haltwise.tasks.fewshot.adapter import Adapter
from haltwise.tasks.fewshot.backbones import ConvNet
from haltwise.tasks.fewshot.episodes import Batch, Episodes, Pool, Shape
from haltwise.tasks.fewshot.maml import Maml
from haltwise.training.losses import cross_entropy, per_exit
from haltwise.training.methods import train_exits
from haltwise.training.objectives import FinalOnly, MeanOverExits, Objective, SampledOracle
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

#: Scores (queries, ways) from queries (queries, d) and prototypes (ways, d).
Metric = Callable[[Tensor, Tensor], Tensor]

#: Normalisation hides a kernel's size from the answer, but a larger one is turned less by a step. Kernels that were
#: trained without such steps need that.
STIFFENING = 3.0
#: A warm start that unrolls every step teaches features that need every step.
WARM_STEPS = 4


def train_backbone(backbone: ConvNet, pool: Pool, recipe: Recipe, folder: Path | None = None) -> None:
    def cosine(queries: Tensor, prototypes: Tensor) -> Tensor:
        return 16 * F.normalize(queries) @ F.normalize(prototypes).T

    _by_prototypes(backbone, backbone, cosine, pool, recipe, folder)
    # The running statistics are of jittered images and, after a short run, still partly their initial values.
    plain = (pool.sample(1, min(pool.classes, 128), 2).flatten(0, 2) for _ in range(8))
    update_bn(plain, backbone, next(backbone.parameters()).device)
    backbone.eval().requires_grad_(False)


def warm_start(maml: Maml, pool: Pool, recipe: Recipe, folder: Path | None = None) -> None:
    """Meta-train with steps on the head alone, from zero, which costs no more than one pass through the blocks."""

    def stepped(queries: Tensor, examples: Tensor) -> Tensor:
        head, truth = torch.zeros_like(examples), torch.eye(len(examples)).to(examples)
        for _ in range(min(maml.exits, WARM_STEPS)):
            head = head + maml.rate / len(maml.bias) * (truth - (head @ examples.T).softmax(0)) @ examples
        return queries @ head.T

    nn.init.constant_(maml.scales[-1], (len(maml.bias) / maml.rate / maml.head.shape[1]) ** 0.5)
    _by_prototypes(maml, maml.embed, stepped, pool, recipe, folder)
    for kernel in maml.blocks:
        kernel.data *= STIFFENING


def _by_prototypes(
    model: nn.Module, embed: Callable[[Tensor], Tensor], metric: Metric, pool: Pool, recipe: Recipe, folder: Path | None
) -> None:
    """A batch is two images each of many classes, and each image is the prototype for the other."""
    ways = min(recipe.batch_size, pool.classes)
    groups = recipe.batch_size // ways

    def loss(pairs: Tensor, progress: float) -> Tensor:
        features = embed(_jittered(pairs.flatten(0, 2))).unflatten(0, pairs.shape[:3])
        scores = [metric(group[:, side], group[:, 1 - side]) for group in features for side in (0, 1)]
        return F.cross_entropy(torch.cat(scores), torch.arange(ways, device=pairs.device).repeat(len(scores)))

    train(model, loss, lambda _: pool.sample(groups, ways, 2), recipe, folder=folder)


def _jittered(images: Tensor) -> Tensor:
    """Each image a little turned, stretched and moved."""
    spread = images.new_tensor([0.07, 0.07, 0.05])
    transforms = torch.eye(2, 3).to(images) + spread * torch.randn(len(images), 2, 3).to(images)
    grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def train_adapter(adapter: Adapter, pool: Pool, shape: Shape, steps: int, seed: int, device: torch.device) -> None:
    """`pool` must hold classes that the backbone was not trained on, or there is nothing left to adapt."""
    recipe = Recipe(steps=steps, lr=0.05, schedule=CosineAnnealingLR, seed=seed, device=device, precision="no")
    train_exits(adapter, MeanOverExits(), cross_entropy, lambda _: pool.draw(16, shape), recipe)
    adapter.eval().requires_grad_(False)


def meta_recipe(steps: int, tasks: int) -> Recipe:
    """Gentle, since it follows a warm start."""
    return Recipe(steps=steps, batch_size=tasks, lr=3e-4, schedule=CosineAnnealingLR, clip=1.0)


def train_maml(
    maml: Maml, objective: Objective, pool: Pool, shape: Shape, recipe: Recipe, folder: Path | None = None
) -> None:
    """A task's graph is freed before the next one's is built, so memory is that of one task, whatever the batch."""
    weights = list(maml.requires_grad_().parameters())

    def loss(batch: Batch, progress: float) -> Tensor:
        terms = []
        for row in torch.arange(len(batch[1]), device=batch[1].device).split(1):
            value = _task_loss(maml, objective, *take_rows(batch, row))
            gradients = torch.autograd.grad(value, weights, materialize_grads=True)
            linear = sum((weight * gradient).sum() for weight, gradient in zip(weights, gradients, strict=True))
            terms.append(value.detach() + linear - torch.as_tensor(linear).detach())  # The same value and gradient.
        return torch.stack(terms).mean()

    train(maml, loss, lambda _: pool.draw(recipe.batch_size, shape), replace(recipe, precision="no"), folder=folder)
    maml.eval().requires_grad_(False)


def _task_loss(maml: Maml, objective: Objective, episodes: Episodes, targets: Tensor) -> Tensor:
    def losses(exits: range) -> Tensor:
        return per_exit(Subset(maml, exits)(episodes), targets, cross_entropy)

    every = range(maml.exits)
    if isinstance(objective, SampledOracle) and not maml.first_order:
        with torch.no_grad():
            exit = int(objective.draw(losses(every)))
        return losses(every[exit : exit + 1]).mean()
    return objective(losses(every[-1:] if isinstance(objective, FinalOnly) else every), 0.0)
