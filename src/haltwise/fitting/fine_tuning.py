"""Training whole networks: one of the papers' from scratch, or a copy of the user's for its exits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.images import is_grey
from haltwise.data.imagesets import ImageSet, pad_crop_flip
from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.metrics import F1_DROP
from haltwise.inference.preprocessing import PixelPreprocessor
from haltwise.inference.progress import log, track
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone, trainable_copy
from haltwise.models.feed import Epoch, holds_pixels
from haltwise.models.inputs import Inputs
from haltwise.models.networks import RECOGNISERS, Recogniser
from haltwise.models.sources import fingerprint
from haltwise.outputs.base import Output
from haltwise.outputs.classes import Classes, class_names
from haltwise.outputs.kinds import check_choice
from haltwise.runtimes.base import check_runtime
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.search import learn_to_stop
from haltwise.stopping.rules import Rule
from haltwise.storage.folder import work_folder
from haltwise.tasks.base import Options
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


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(Options):
    methods: ClassVar[tuple[str, ...]] = ("heads", "joint", "oracle")
    #: Until the output is known. No other loss needs more calibration samples.
    loss = F1_DROP

    tolerance: float = 0.01
    train: str = "heads"
    per_class: bool = False
    no_labels: bool = False
    output: str | None = None
    top_k: int | None = None
    runtime: str = "torch"
    precision: str = "no"
    blocks: Sequence[str] | None = None
    text: Sequence[str | int] = ()
    label: str | int | Sequence[str | int] | None = None
    encoding: str | None = None
    group: str | None = None
    tokenizer: object = None
    image_size: int | None = None
    student: str | Path = "auto"
    unlabelled: object = None
    time_limit: float = 10
    labels: object = None
    int8: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive(Integral, "image_size", "top_k")
        self.check_positive(Real, "time_limit")
        self.check_student()
        check_choice(self.output)
        check_runtime(self.runtime, self.precision)
        if self.int8 and self.runtime != "onnx":
            raise HaltwiseError(f"Only ONNX Runtime runs int8, but the runtime is {self.runtime}. Add --runtime onnx.")

    def check_student(self) -> None:
        if self.train != "heads" and self.student not in ("auto", "none"):
            raise HaltwiseError(f"--train {self.train} tunes a copy of the model, and builds no student. Drop one.")

    def limit(self) -> RiskLimit:
        return replace(super().limit(), per_class=self.per_class)


def train_from_scratch(
    name: str, training: Samples, held: int, options: PretrainedOptions, device: torch.device
) -> Recogniser:
    """With deep supervision. It does not see the first `held` samples, but has a class for every label."""
    kind = RECOGNISERS[name]
    side = options.image_size or kind.usual_side
    if training.labels is None or not holds_pixels(training):
        raise HaltwiseError(f"Expected labelled images to train {name} on, such as a folder for each class.")
    if side < kind.least_side:
        raise HaltwiseError(f"Expected an --image-size of at least {kind.least_side} for {name}, but got {side}.")
    classes = Classes(class_names(training.labels), own=False)
    preprocessor = PixelPreprocessor(side, side, "L" if is_grey(training.items[:50]) else "RGB")
    pixels = (np.asarray(preprocessor.fitted(item)) for item in track(training.items, "Reading images"))
    images = ImageSet.spooled(zip(pixels, classes.indices(training.labels).tolist(), strict=True), "the data")
    images = images.take(torch.arange(held, len(images)))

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
    heads: Sequence[nn.Module],
    last: int,
    samples: Samples,
    targets: Tensor,
    options: PretrainedOptions,
) -> Attached:
    """A copy, starting from `heads`, trained on its exits up to `last`: by deep supervision, or by Stage I."""
    feed = replace(backbone.feed, dtype=torch.float32)
    tuned = trainable_copy(backbone.attached)
    tuned.heads = nn.ModuleList(heads).to(feed.device).requires_grad_(True)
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
