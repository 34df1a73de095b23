"""Training few-shot learners: by prototypes, by meta-training, and their stopping policies."""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.swa_utils import update_bn
from torch.utils._pytree import tree_map

from haltwise.core.seeding import seeded_at
from haltwise.core.staged import Subset, take_rows
from haltwise.core.trace import Trace
from haltwise.inference.progress import track
from haltwise.models.preprocessors import processed
from haltwise.models.sources import open_model
from haltwise.papers.fewshot.adapter import Adapter
from haltwise.papers.fewshot.backbones import ConvNet, Embedder, Pretrained, pixels_for
from haltwise.papers.fewshot.episodes import Batch, Episodes, Pool, Shape
from haltwise.papers.fewshot.folders import ImagesByClass
from haltwise.papers.fewshot.learner import Network
from haltwise.papers.fewshot.maml import Maml
from haltwise.papers.fewshot.options import TRAINING, TUNING, FewShotOptions
from haltwise.selection.search import learn_to_stop
from haltwise.stopping.rules import Rule
from haltwise.storage.folder import work_folder
from haltwise.training.losses import cross_entropy, per_exit
from haltwise.training.methods import train_exits
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import FinalOnly, MeanOverExits, Objective, Oracle, SampledOracle
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

#: Scores (queries, ways) from queries (queries, d) and prototypes (ways, d).
Similarity = Callable[[Tensor, Tensor], Tensor]

#: Normalisation hides a kernel's size from the answer, but a larger one is turned less by a step. Kernels that were
#: trained without such steps need that.
KERNEL_SCALE = 3.0
#: A warm start that unrolls every step teaches features that need every step.
WARM_STEPS = 4
#: What taking every step costs, in units of the tolerance. A policy is learned at each.
COST_WEIGHTS = (0.5, 2.0)
#: The learning rate of a backbone, and of MAML's warm start.
RATE = 0.02
#: As published: the temperature of Stage I, and the rate of MAML's steps by the images' number of channels.
BETA = 0.01
STEP_RATES = {1: 0.1, 3: 0.01}
#: Tasks are drawn this many at a time.
BATCH = 16


class Networks(NamedTuple):
    embedder: Embedder
    reference: Network
    exiting: Network
    #: The classes to tune on, as the networks take them.
    tuning: Pool


def fit_adapter(
    parts: dict[str, ImagesByClass], shape: Shape, options: FewShotOptions, device: torch.device
) -> Networks:
    if options.backbone:
        source = open_model(options.backbone)
        backbone = Pretrained(source).to(device)
        embedder = Embedder(processed(source, options.image_size), backbone, device)
    else:
        pixels, pool, recipe, folder = _from_pixels("fewshot", parts[TRAINING], options, device)
        network = ConvNet(pool.items.shape[1])
        train_backbone(network, pool, recipe, folder)
        embedder = replace(pixels, backbone=network)
    adapter = Adapter(options.steps)
    tuning = embedder.pool(parts[TUNING])
    train_adapter(adapter, tuning, shape, min(options.batches(0.15), 300), options.seed, device)
    return Networks(embedder, adapter, adapter, tuning)


def fit_maml(parts: dict[str, ImagesByClass], shape: Shape, options: FewShotOptions, device: torch.device) -> Networks:
    pixels, pool, recipe, folder = _from_pixels(f"maml {shape.ways} {options.steps}", parts[TRAINING], options, device)
    channels, side = pool.items.shape[1:3]
    maml = Maml(shape.ways, channels, side, options.steps, STEP_RATES[channels], first_order=options.first_order)
    warm_start(maml.to(device), pool, recipe, folder)
    meta = replace(meta_recipe(options.batches(0.025), 4), seed=options.seed, device=device)
    named = folder and folder / f"{shape}-{options.steps}-{options.first_order}".replace(" ", "")
    train_maml(maml, MeanOverExits(), pool, shape, meta, named)
    exiting = maml
    if options.train != "joint":
        exiting = copy.deepcopy(maml)
        objective = Oracle(BETA) if options.train == "oracle" else SampledOracle(BETA)
        meta = replace(meta, seed=options.seed + 1)
        train_maml(exiting, objective, pool, shape, meta, named and named / options.train)
    return Networks(pixels, maml, exiting, pixels.pool(parts[TUNING]))


def _from_pixels(
    name: str, classes: ImagesByClass, options: FewShotOptions, device: torch.device
) -> tuple[Embedder, Pool, Recipe, Path | None]:
    preprocessor = pixels_for(classes, options.image_size)
    pixels = Embedder(preprocessor, None, device)
    # A turned photo or character is another class. A mirrored character is too, but a mirrored photo is not.
    pool = pixels.pool(classes, views=8 if preprocessor.mode == "L" else 4)
    recipe = muon_recipe(options.batches(), options.learning_rate or RATE, 64)
    recipe = replace(recipe, seed=options.seed, device=device, precision="no")
    folder = work_folder(options.out, pool.items.numpy().data, f"{name} {recipe.steps} {recipe.lr}")
    return pixels, pool, recipe, folder


def stop_rules(trace: Trace, tolerance: float, steps: int, seed: int) -> list[list[Rule]]:
    return [learn_to_stop(trace, weight * tolerance, weight * tolerance / 10, steps, seed) for weight in COST_WEIGHTS]


def draws(
    pool: Pool, shape: Shape, tasks: int, device: torch.device, *place: object, size: int = BATCH
) -> Iterator[Batch]:
    """Draw that many `tasks` in batches of `size`. The same `place` gives the same tasks."""
    for start in track(range(0, tasks, size), "Adapting"):
        with seeded_at(*place, start):
            batch = pool.draw(min(size, tasks - start), shape)
        yield tree_map(lambda part: part.to(device), batch)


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
        head = torch.zeros_like(examples)
        truth = torch.eye(len(examples), device=examples.device)
        for _ in range(min(maml.exits, WARM_STEPS)):
            head = head + maml.rate / len(maml.bias) * (truth - (head @ examples.T).softmax(0)) @ examples
        return queries @ head.T

    nn.init.constant_(maml.scales[-1], (len(maml.bias) / maml.rate / maml.head.shape[1]) ** 0.5)
    _by_prototypes(maml, maml.embed_unadapted, stepped, pool, recipe, folder)
    for kernel in maml.blocks:
        kernel.data *= KERNEL_SCALE


def _by_prototypes(
    model: nn.Module,
    embed: Callable[[Tensor], Tensor],
    similarity: Similarity,
    pool: Pool,
    recipe: Recipe,
    folder: Path | None,
) -> None:
    """Train `model` on batches of two images each of many classes, where each is the prototype for the other."""
    ways = min(recipe.batch_size, pool.classes)
    groups = recipe.batch_size // ways

    def loss(pairs: Tensor, progress: float) -> Tensor:
        features = embed(_jittered(pairs.flatten(0, 2))).unflatten(0, pairs.shape[:3])
        scores = [similarity(group[:, side], group[:, 1 - side]) for group in features for side in (0, 1)]
        return F.cross_entropy(torch.cat(scores), torch.arange(ways, device=pairs.device).repeat(len(scores)))

    train(model, loss, lambda _: pool.sample(groups, ways, 2), recipe, folder=folder)


def _jittered(images: Tensor) -> Tensor:
    """Turn, stretch and move each image a little, at random."""
    changes = torch.randn(len(images), 2, 3, device=images.device)
    changes[..., :2] *= 0.07
    changes[..., 2] *= 0.05
    transforms = torch.eye(2, 3, device=images.device) + changes
    grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def train_adapter(adapter: Adapter, pool: Pool, shape: Shape, steps: int, seed: int, device: torch.device) -> None:
    """Meta-train the adapter, on classes that the backbone has not seen: on others there is nothing to adapt."""
    recipe = Recipe(steps=steps, lr=0.05, schedule=CosineAnnealingLR, seed=seed, device=device, precision="no")
    train_exits(adapter, MeanOverExits(), cross_entropy, lambda _: pool.draw(16, shape), recipe)
    adapter.eval().requires_grad_(False)


def meta_recipe(steps: int, tasks: int) -> Recipe:
    """Make the recipe for MAML's outer steps, which is gentle since it follows a warm start."""
    return Recipe(steps=steps, batch_size=tasks, lr=3e-4, schedule=CosineAnnealingLR, clip=1.0)


def train_maml(
    maml: Maml, objective: Objective, pool: Pool, shape: Shape, recipe: Recipe, folder: Path | None = None
) -> None:
    """Meta-train `maml` on one task at a time, so that memory is that of one task, whatever the batch.

    A `pool` on an accelerator trains on a whole batch at once instead. Its tasks then share their number of shots.
    """
    weights = list(maml.requires_grad_().parameters())
    together = not pool.items.is_cpu

    def draw(step: int) -> Batch:
        if not together:
            return pool.draw(recipe.batch_size, shape)
        shots = random.randint(*shape.shots)
        return pool.draw(recipe.batch_size, replace(shape, shots=(shots, shots)))

    def loss(batch: Batch, progress: float) -> Tensor:
        if together:
            return _task_loss(maml, objective, *batch)
        terms = []
        for row in torch.arange(len(batch[1]), device=batch[1].device).split(1):
            value = _task_loss(maml, objective, *take_rows(batch, row))
            gradients = torch.autograd.grad(value, weights, materialize_grads=True)
            linear = sum((weight * gradient).sum() for weight, gradient in zip(weights, gradients, strict=True))
            terms.append(value.detach() + linear - torch.as_tensor(linear).detach())  # The same value and gradient.
        return torch.stack(terms).mean()

    train(maml, loss, draw, replace(recipe, precision="no"), folder=folder)
    maml.eval().requires_grad_(False)


def _task_loss(maml: Maml, objective: Objective, episodes: Episodes, targets: Tensor) -> Tensor:
    def losses(exits: range) -> Tensor:
        return per_exit(Subset(maml, exits)(episodes), targets, cross_entropy)

    every = range(maml.exits)
    if isinstance(objective, SampledOracle) and not maml.first_order and len(targets) == 1:
        with torch.no_grad():
            exit = int(objective.draw(losses(every)))
        return losses(every[exit : exit + 1]).mean()
    return objective(losses(every[-1:] if isinstance(objective, FinalOnly) else every), 0.0)
