"""Drafting a few-shot learner: set classes aside, train, trace, learn to stop, rank stop rules."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from haltwise.core.processes import Processes
from haltwise.core.trace import Trace
from haltwise.deploy.folder import work_folder
from haltwise.deploy.plan import Plan
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log
from haltwise.models.preprocessors import processed
from haltwise.models.sources import open_model
from haltwise.runtimes.base import Torch
from haltwise.selection.search import best_truncation, rank
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Rule
from haltwise.tasks.fewshot.adapter import Adapter
from haltwise.tasks.fewshot.backbones import ConvNet, Embedder, Pretrained, pixels_for
from haltwise.tasks.fewshot.episodes import Pool, Shape, mistakes
from haltwise.tasks.fewshot.folders import ImagesByClass, keys_of
from haltwise.tasks.fewshot.learner import Learner, Network
from haltwise.tasks.fewshot.maml import Maml
from haltwise.tasks.fewshot.options import USUAL, Options, shape_for
from haltwise.tasks.fewshot.training import meta_recipe, train_adapter, train_backbone, train_maml, warm_start
from haltwise.tasks.fewshot.trial import Tasks, draws
from haltwise.training.ladders import learn_to_stop
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import MeanOverExits, Oracle, SampledOracle
from haltwise.training.recipe import Recipe

TRAINING, TUNING, CALIBRATION = "to train on", "to tune on", "to calibrate on"
#: At most this many images of one part are kept, or a tenth as many for a pretrained backbone; and this many bytes.
KEPT_IMAGES, KEPT_BYTES = 30_000, 2**29
#: What taking every step costs, in units of the tolerance. A policy is learned at each.
PRICES = (0.5, 2.0)
#: The learning rate of a backbone, and of MAML's warm start.
RATE = 0.02
#: The temperature of Stage I, and the rate of MAML's steps on grey and on colour images, as published.
BETA, RATES = 0.01, {"L": 0.1, "RGB": 0.01}

#: The embedder, the reference, the network with the exits, and the pool to tune on.
Trained = tuple[Embedder, Network, Network, Pool]


def draft_learner(
    name: str, data: ImagesByClass, unseen: ImagesByClass | None, options: Options, processes: Processes
) -> Tasks:
    budget, parts = options.budget(), _set_aside(data, unseen, options)
    shape = shape_for(parts, options.ways, options.shots, options.vary, USUAL)
    log.info("Classes: %s. Tasks have %s.", ", ".join(f"{len(part)} {role}" for role, part in parts.items()), shape)
    parts = {
        role: thinned(part, shape, options.backbone is not None, options.image_size) for role, part in parts.items()
    }
    train = _train_maml if name == "maml" else _train_fewshot
    embedder, network, exiting, tuning = train(parts, shape, options, processes)
    runtime = Torch(processes.device, differentiates=True)
    # A task costs MAML a hundred times as much.
    tasks = max(options.batches(0.15 if name == "maml" else 1), 8)
    samples = max(2 * tasks, round(1.2 * budget.fewest_samples))

    def traced(model: Network, role: str) -> Trace:
        return Trace.record(model, draws(tuning, shape, tasks, processes.device, options.seed, role), mistakes)

    plain = traced(network, "tuning")
    last = int(plain.losses.mean(0).argmin())

    def gaps(role: str) -> Trace:
        reference = plain if role == "tuning" else traced(network, role)
        return (reference if exiting is network else traced(exiting, role)).against(reference, last)

    families = stop_rules(gaps("policy"), options.tolerance, min(tasks, 300), options.seed)
    batches = [
        episodes
        for episodes, _ in draws(tuning, shape, 2 * options.batch_size, processes.device, size=options.batch_size)
    ]
    blank = LearnedPolicy.for_trace(plain).using("cumulative")
    profile = processes.broadcast(runtime.profile(network, batches, options.batch_size, [blank]))
    shortlist = rank(gaps("tuning"), profile, budget, samples, families)
    truncation = best_truncation(plain.against(plain, last), budget.tolerance)
    learned = [key for role, part in parts.items() if role != CALIBRATION for key in keys_of(part)]
    plan = Plan.draft(options, budget, shortlist, truncation, profile.shares(last), learned)
    draft = Learner(original=network, exiting=exiting, plan=plan, runtime=runtime, embedder=embedder, shape=shape)
    return Tasks.to_calibrate(draft, parts[CALIBRATION], shape, samples)


def stop_rules(trace: Trace, tolerance: float, steps: int, seed: int) -> list[list[Rule]]:
    return [learn_to_stop(trace, price * tolerance, price * tolerance / 10, steps, seed) for price in PRICES]


def thinned(classes: ImagesByClass, shape: Shape, is_costly: bool, side: int | None) -> ImagesByClass:
    """A random part of each class, where all of it would take too much memory or time."""
    kept = KEPT_IMAGES // 10 if is_costly else min(KEPT_IMAGES, KEPT_BYTES // (3 * (side or 1) ** 2))
    each = max(kept // len(classes), shape.shots[1] + shape.queries)
    return {name: [images[i] for i in torch.randperm(len(images))[:each]] for name, images in classes.items()}


def _train_fewshot(parts: dict[str, ImagesByClass], shape: Shape, options: Options, processes: Processes) -> Trained:
    if options.backbone:
        source = open_model(options.backbone)
        backbone = Pretrained(source).to(processes.device)
        embedder = Embedder(processed(source, options.image_size), backbone, processes.device)
    else:
        pixels, pool, recipe, folder = _from_pixels("fewshot", parts[TRAINING], options, processes)
        network = ConvNet(pool.items.shape[1])
        train_backbone(network, pool, recipe, folder)
        embedder = replace(pixels, backbone=network)
    adapter, tuning = Adapter(options.steps), embedder.pool(parts[TUNING])
    train_adapter(adapter, tuning, shape, min(options.batches(0.15), 300), options.seed, processes.device)
    return embedder, adapter, adapter, tuning


def _train_maml(parts: dict[str, ImagesByClass], shape: Shape, options: Options, processes: Processes) -> Trained:
    pixels, pool, recipe, folder = _from_pixels(
        f"maml {shape.ways} {options.steps}", parts[TRAINING], options, processes
    )
    channels, side = pool.items.shape[1:3]
    rate = RATES["L" if channels == 1 else "RGB"]
    maml = Maml(shape.ways, channels, side, options.steps, rate, first_order=options.first_order).to(processes.device)
    warm_start(maml, pool, recipe, folder)
    meta = replace(meta_recipe(options.batches(0.025), 4), seed=options.seed, device=processes.device)
    named = folder and folder / f"{shape}-{options.steps}-{options.first_order}".replace(" ", "")
    train_maml(maml, MeanOverExits(), pool, shape, meta, named)
    exiting = maml
    if options.train != "joint":
        exiting, objective = copy.deepcopy(maml), (Oracle if options.train == "oracle" else SampledOracle)(BETA)
        train_maml(
            exiting, objective, pool, shape, replace(meta, seed=options.seed + 1), named and named / options.train
        )
    return pixels, maml, exiting, pixels.pool(parts[TUNING])


def _from_pixels(
    name: str, classes: ImagesByClass, options: Options, processes: Processes
) -> tuple[Embedder, Pool, Recipe, Path | None]:
    pixels = Embedder(encoder := pixels_for(classes, options.image_size), None, processes.device)
    # A turned photo or character is another class. A mirrored character is too, but a mirrored photo is not.
    pool = pixels.pool(classes, views=8 if encoder.mode == "L" else 4)
    recipe = replace(
        muon_recipe(options.batches(), options.learning_rate or RATE, 64), seed=options.seed, device=processes.device
    )
    folder = work_folder(options.out, pool.items.numpy().data, f"{name} {recipe.steps} {recipe.lr}")
    return pixels, pool, replace(recipe, precision="no"), folder


def _set_aside(data: ImagesByClass, unseen: ImagesByClass | None, options: Options) -> dict[str, ImagesByClass]:
    """Classes by role. No class has two, and a pretrained backbone needs none to train on."""
    roles: Sequence[str] = [CALIBRATION] * (unseen is None) + [TUNING] + [TRAINING] * (options.backbone is None)
    names = [list(data)[index] for index in torch.randperm(len(data))]
    ways = options.ways if isinstance(options.ways, int) else 2
    if len(names) < ways * len(roles):
        raise HaltwiseError(
            f"Expected at least {ways * len(roles)} classes, {ways} each {', '.join(reversed(roles))}, but got "
            f"{len(names)}: {', '.join(map(str, names[:8]))}{', ...' * (len(names) > 8)}. Add classes, lower --ways"
            f"{'' if options.backbone else ', or fit fewshot with a pretrained --backbone'}."
        )
    even = len(names) // len(roles)
    size = even if options.backbone else min(max(len(names) // 8, options.ways or USUAL.ways), even)
    ends = [*range(0, size * len(roles), size), len(names)]
    parts = {role: {name: data[name] for name in names[ends[k] : ends[k + 1]]} for k, role in enumerate(roles)}
    return dict(reversed(parts.items())) | ({CALIBRATION: unseen} if unseen else {})
