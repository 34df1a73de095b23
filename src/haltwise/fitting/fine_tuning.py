"""Training whole networks: one of the papers' from scratch, or a copy of the user's for its exits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.images import is_grey
from haltwise.data.imagesets import ImageSet, pad_crop_flip
from haltwise.data.samples import Samples
from haltwise.fitting.options import PretrainedOptions
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.pixels import PixelPreprocessor
from haltwise.inference.progress import log, track
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone, trainable_copy
from haltwise.models.feed import Epoch, holds_pixels
from haltwise.models.fingerprints import fingerprint
from haltwise.models.inputs import Inputs
from haltwise.models.networks import RECOGNISERS, Recogniser
from haltwise.outputs.base import Output
from haltwise.outputs.classes import Classes, class_names
from haltwise.selection.search import learn_to_stop
from haltwise.stopping.rules import Rule
from haltwise.storage.folder import work_folder
from haltwise.training.losses import cross_entropy, per_exit, self_distilled
from haltwise.training.methods import train_exits
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import DeepSupervision, ForwardKL, Oracle, cost_prior
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

SCRATCH_EPOCHS = 10
SCRATCH_RATE = 0.005
SCRATCH_BATCH = 64
TUNING_EPOCHS = 2
TUNING_RATE = 1e-4
TUNING_BATCH = 32
#: The oracle's temperature, and what it charges, in nats, for running the whole model.
BETA = 0.3
PRICE = 1.0


def train_from_scratch(
    name: str, training: Samples, held: Samples, options: PretrainedOptions, device: torch.device
) -> Recogniser:
    """Train a built-in network with deep supervision. It does not see the `held` samples, but has their classes."""
    kind = RECOGNISERS[name]
    side = options.image_size or kind.usual_side
    if training.labels is None or not holds_pixels(training):
        raise HaltwiseError(f"Expected labelled images to train {name} on, such as a folder for each class.")
    if side < kind.least_side:
        raise HaltwiseError(f"Expected an --image-size of at least {kind.least_side} for {name}, but got {side}.")
    classes = Classes(class_names([*training.labels, *(held.labels or ())]), own=False)
    preprocessor = PixelPreprocessor(side, side, "L" if is_grey(training.items[:50]) else "RGB")
    pixels = (np.asarray(preprocessor.fitted(item)) for item in track(training.items, "Reading images"))
    images = ImageSet.spooled(zip(pixels, classes.indices(training.labels).tolist(), strict=True), "the data")

    network = kind(list(map(str, classes.names)), len(preprocessor.mode), side)
    network.normalise.fit(next(images.batches(torch.clone))[0])
    steps = max(round((options.epochs or SCRATCH_EPOCHS) * len(images) / SCRATCH_BATCH), 1)
    recipe = replace(muon_recipe(steps, options.learning_rate or SCRATCH_RATE), seed=options.seed, device=device)
    labels = images.labels.numpy().tobytes()
    folder = work_folder(options.out, *training.hashes(), labels, f"{name} {side} {steps} {recipe.lr}")
    # Grey images are often of writing, whose mirror image is another thing.
    flips = preprocessor.mode == "RGB"
    data = images.shuffled(lambda batch: pad_crop_flip(batch, side // 12, flip=flips), SCRATCH_BATCH)
    log.info("Training %s from scratch, for %d batches.", name, steps)
    train_exits(network.supervised(), DeepSupervision(0.3), cross_entropy, data, recipe, folder=folder)
    return network


def fine_tune(
    backbone: Backbone,
    output: Output,
    last: int,
    samples: Samples,
    targets: Tensor,
    options: PretrainedOptions,
) -> Attached:
    """Train a copy of the model and its heads on the exits up to `last`: by deep supervision, or by Stage I."""
    feed = replace(backbone.feed, dtype=torch.float32)
    tuned = trainable_copy(backbone.attached)
    model = Subset(tuned, range(last + 1))
    oracle = Oracle(BETA, cost_prior(model.costs, PRICE, BETA))
    supervision = DeepSupervision(alpha=2 / max(last, 2))

    def imitation(logits: Tensor, final: Tensor) -> Tensor:
        return output.training_loss(logits, output.soft_targets(final.float(), None))

    def loss(batch: tuple[Inputs, Tensor], progress: float) -> Tensor:
        inputs, truth = batch
        if options.train == "oracle":
            return oracle(per_exit(model(inputs), truth, output.training_loss))
        return supervision(self_distilled(model(inputs), truth, output.training_loss, weight=0.3, imitation=imitation))

    rate = options.learning_rate or TUNING_RATE
    recipe = Recipe(
        steps=max(20, round((options.epochs or TUNING_EPOCHS) * len(samples) / TUNING_BATCH)),
        lr=rate,
        optimizer=torch.optim.AdamW,
        schedule=lambda optimizer, steps: OneCycleLR(optimizer, rate, steps, pct_start=0.1, cycle_momentum=False),
        clip=1.0,
        seed=options.seed,
        device=feed.device,
        precision=None if options.precision == "no" else options.precision,
    )
    weights = fingerprint(backbone.attached.model)
    folder = work_folder(options.out, *samples.hashes(), targets.numpy().tobytes(), options.train, weights)
    targets = targets.float() if targets.is_floating_point() else targets  # MPS has no float64.
    train(model, loss, Epoch(feed, samples, targets, TUNING_BATCH), recipe, folder=folder)
    tuned.to(backbone.feed.dtype).eval().requires_grad_(False)
    tuned.cut_for(backbone.example)  # The example has padding, which a sorted batch may lack, to check trimming on.
    return tuned


def imitation_rules(
    output: Output, logits: Sequence[Tensor], targets: Tensor, costs: Sequence[float], seed: int
) -> list[Rule]:
    """Stage II: a policy that imitates the oracle on these held-out samples, at a range of thresholds."""
    trace = Trace(per_exit(logits, targets, output.training_loss), logits, torch.tensor(costs[: len(logits)]))
    return learn_to_stop(trace, PRICE, BETA, 300, seed, kind=ForwardKL)
