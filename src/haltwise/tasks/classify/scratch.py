"""Training one of the papers' networks on a user's images, with deep supervision, before it gets its exits."""

from dataclasses import replace

import numpy as np
import torch

from haltwise.data.images import is_grey
from haltwise.data.imagesets import ImageSet, pad_crop_flip
from haltwise.data.samples import Samples
from haltwise.deploy.folder import work_folder
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import PixelPreprocessor
from haltwise.inference.progress import log, track
from haltwise.models.networks import RECOGNISERS, Recogniser
from haltwise.models.preprocessors import holds_pixels
from haltwise.tasks.classify.classes import Classes, class_names
from haltwise.tasks.classify.options import Options
from haltwise.training.losses import cross_entropy
from haltwise.training.methods import train_exits
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import DeepSupervision

EPOCHS, RATE, BATCH = 10, 0.005, 64


def train_from_scratch(name: str, training: Samples, held: int, options: Options, device: torch.device) -> Recogniser:
    """It does not see the first `held` samples, but has a class for every label."""
    kind = RECOGNISERS[name]
    side = options.image_size or kind.usual_side
    if training.labels is None or not holds_pixels(training):
        raise HaltwiseError(f"Expected labelled images to train {name} on, such as a folder for each class.")
    if side < kind.least_side:
        raise HaltwiseError(f"Expected an --image-size of at least {kind.least_side} for {name}, but got {side}.")
    classes = Classes(class_names(training.labels), own=False)
    encoder = PixelPreprocessor(side, side, "L" if is_grey(training.items[:50]) else "RGB")
    pixels = (np.asarray(encoder.fitted(item)) for item in track(training.items, "Reading images"))
    images = ImageSet.spooled(zip(pixels, classes.indices(training.labels).tolist(), strict=True), "the data")
    images = images.take(torch.arange(held, len(images)))

    network = kind(list(map(str, classes.names)), len(encoder.mode), side)
    network.normalise.fit(next(images.batches(torch.clone))[0])
    steps = max(round((options.epochs or EPOCHS) * len(images) / BATCH), 1)
    recipe = replace(muon_recipe(steps, options.learning_rate or RATE), seed=options.seed, device=device)
    folder = work_folder(
        options.out, *training.hashes(), images.labels.numpy().tobytes(), f"{name} {side} {steps} {recipe.lr}"
    )
    # Grey images are often of writing, whose mirror image is another thing.
    data = images.shuffled(lambda batch: pad_crop_flip(batch, side // 12, flip=encoder.mode == "RGB"), BATCH)
    log.info("Training %s from scratch, for %d batches.", name, steps)
    train_exits(
        network.supervised(),
        DeepSupervision(0.3),
        cross_entropy,
        data,
        recipe,
        folder=folder,
    )
    return network
