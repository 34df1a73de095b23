"""Training the heads of a frozen model, on features that are computed once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.data.samples import Samples
from haltwise.fitting.asking import Asking
from haltwise.fitting.cache import Question
from haltwise.fitting.job import Job
from haltwise.inference.progress import log, track
from haltwise.inference.ragged import PerSample, laid_out, values_of
from haltwise.models.attached import Attached
from haltwise.models.blocks import at_full_depth
from haltwise.models.heads import Head
from haltwise.outputs.base import Output
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

#: A head's features are read this many bytes at a time, so memory does not grow with the data.
SHARD_BYTES = 384 * 2**20
#: Early heads gain little from more samples, or from more positions where a sample has several.
MOST_SAMPLES = 8000
MOST_POSITIONS = 40_000
#: However short the time, heads learn from so many rows.
FEWEST_ROWS = 256
#: An earlier exit replaces a new final head as the reference only if it is better by this many standard errors.
CLEARLY = 2.5

BATCH = 256
STEPS = 600
MIN_EPOCHS = 3
MAX_EPOCHS = 60
LEARNING_RATE = 5e-3
WEIGHT_DECAY = 0.5
INPUT_DROPOUT = 0.2
HIDDEN_DROPOUT = 0.3
#: So few features do not repeat one another, and so get no dropout.
FEW_FEATURES = 8
#: A nearly constant feature would have its rounding errors blown up, so none is scaled by less than this share of the
#: mean spread. Without fine-tuning, the first token varies less between texts than int8 moves it, and needs more.
LEAST_SPREAD = 0.1
LEAST_SPREAD_OF_FIRST_TOKENS = 1.0
#: Heads for so many classes spend their time in matrix products. They train in bfloat16 if their features came in it.
MANY_CLASSES = 256


@dataclass(frozen=True)
class Lessons:
    """The `training` rows whose features are in the cache, and what is known of their answers."""

    training: Samples
    #: From the labels, if there are any; and the logits of the reference's own head, if it has one.
    labels: PerSample | None
    teacher: PerSample | None

    def soft_targets(self, output: Output, rows: slice) -> Tensor:
        teacher, labels = (None if each is None else values_of(each[rows]) for each in (self.teacher, self.labels))
        return output.soft_targets(teacher, labels)

    def first(self, count: int) -> "Lessons":
        labels, teacher = (None if each is None else each[:count] for each in (self.labels, self.teacher))
        return Lessons(self.training.take(range(count)), labels, teacher)


def cache_features(asking: Asking, training: Samples, seconds: float, capped: bool = True) -> Samples:
    """Compute the features of as many `training` rows as `seconds` allow, and return those rows."""
    job = asking.job
    if capped:
        layout = job.backbone.feed.layout(training.take(range(min(len(training), MOST_SAMPLES))))
        most = MOST_SAMPLES if layout is None else max(int(np.searchsorted(layout.starts, MOST_POSITIONS)), 1)
        training = training.take(range(min(len(training), most)))
    pace = job.budget.pace(seconds)

    def enough(done: int) -> bool:
        return done * job.rows_per_sample >= job.backbone.feed.rows_within(FEWEST_ROWS) and pace() >= 1

    question = asking.for_training()
    # Processes differ in what they have cached, so all take the main one's count.
    used = training.take(range(job.processes.broadcast(len(job.cache.fill(question, training, enough)))))
    return job.cache.fill(question, used)


def train_heads(asking: Asking, lessons: Lessons, tuning: Samples, truth: PerSample, seconds: float) -> list[PerSample]:
    """Train a model's heads within `seconds`, and return every exit's logits on the `tuning` rows.

    Each head's temperature is fitted to the `truth` of those rows, and folded into its weights.
    """
    job = asking.job
    model = asking.model
    heads = cast(Sequence[Head], model.heads)
    served = asking.for_tuning()
    job.cache.fill(served, tuning)
    training = _Training(job, asking.for_training(), lessons)
    logits = []
    for t, head in enumerate(track(heads, "Training heads")):
        # A new final head is part of the reference, so it is never hurried.
        is_final = model is job.backbone.attached and not job.output.own and at_full_depth(model.taps[t], model.taps)
        features = job.cache.read(served, t, tuning)
        with torch.no_grad():
            training.train(head, t, None if is_final else job.budget.pace(seconds / len(heads)))
            job.processes.broadcast_tensors(head.parameters())
            own = head.score(values_of(features).to(job.backbone.feed.device)).cpu()
            temperature = job.output.temperature(own, values_of(truth))
            head.rescale(1 / temperature)
        logits.append(laid_out(own / temperature, features))
    model.requires_grad_(False)
    return logits + [job.cache.read(served, t, tuning) for t in range(len(heads), model.exits)]


def best_reference(model: Attached, output: Output, logits: Sequence[PerSample], truth: PerSample) -> int:
    """Choose among new heads the better exit at full depth, or the best one of all if that is clearly better still."""
    taps = model.taps
    errors = torch.stack([output.errors(each, truth) for each in logits])
    means = errors.double().mean(1).tolist()
    full_depth = [t for t, tap in enumerate(taps) if at_full_depth(tap, taps)]
    deepest = min(reversed(full_depth), key=means.__getitem__)
    best = min(range(len(taps)), key=means.__getitem__)
    gain = errors[deepest] - errors[best]
    if gain.mean() > CLEARLY * gain.std() / len(gain) ** 0.5:
        log.info("The exit after %s beats the full depth, so it is the reference.", taps[best].path)
        return best
    return deepest


class _Training:
    """Trains one head after another on the cached answers to `question`."""

    def __init__(self, job: Job, question: Question, lessons: Lessons) -> None:
        self.job = job
        self.question = question
        self.lessons = lessons
        self.device = job.backbone.feed.device
        layout = job.backbone.feed.layout(lessons.training)
        #: Each sample's first position, and the end of the last.
        self.starts = np.arange(len(lessons.training) + 1) if layout is None else layout.starts

    def shards(self, width: int) -> list[slice]:
        """Cut the samples into runs whose features of that `width` fit into memory."""
        firsts = np.searchsorted(self.starts, range(0, self.starts[-1], max(SHARD_BYTES // (4 * width), 1)))
        bounds = np.unique([*firsts[self.starts[firsts] < self.starts[-1]], len(self.starts) - 1]).tolist()
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def features(self, t: int, shard: slice) -> Tensor:
        samples = self.lessons.training.take(range(shard.start, shard.stop))
        features: Tensor = values_of(self.job.cache.read(self.question, t, samples))
        return features

    def train(self, head: Head, t: int, pace: Callable[[], float] | None) -> None:
        output = self.job.output
        seed = self.job.options.seed
        reads_idle_token = head.kind == "tokens" and head.pooling == "first" and not output.own
        least_spread = LEAST_SPREAD_OF_FIRST_TOKENS if reads_idle_token else LEAST_SPREAD
        batches = _Batches(self, t, self.shards(head.width), least_spread)
        thin_inputs = _Dropout(INPUT_DROPOUT * (head.width > FEW_FEATURES), head.width, seed, self.device)
        thin_hidden = _Dropout(HIDDEN_DROPOUT, head.classifier.in_features, seed, self.device)
        spread, centre = output.logit_scale()

        def loss(batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
            values = thin_inputs(batch[0])
            if head.hidden is not None:
                values = thin_hidden(head.hidden(values).relu())
            logits = head.classifier(values).float() * spread + centre
            return output.training_loss(logits, batch[1]).mean()

        per_epoch = math.ceil(self.starts[-1] / BATCH)
        steps = min(max(STEPS, MIN_EPOCHS * math.ceil(len(self.lessons.training) / BATCH)), MAX_EPOCHS * per_epoch)
        recipe = Recipe(
            steps=steps,
            every=steps,
            lr=LEARNING_RATE,
            optimizer=partial(torch.optim.AdamW, weight_decay=WEIGHT_DECAY, fused=True),
            schedule=lambda optimizer, steps: OneCycleLR(
                optimizer, LEARNING_RATE, steps, pct_start=0.1, cycle_momentum=False
            ),
            seed=seed,
            device=self.device,
            precision="bf16" if self.job.quick_precision == "bf16" and output.decoder.width >= MANY_CLASSES else "no",
            local=True,
        )
        train(head, loss, batches, recipe, pace=pace)

        # The scaling of the features and of the logits goes into the weights.
        first = head.hidden or head.classifier
        first.weight.div_(batches.scale.to(self.device))
        first.bias.sub_(first.weight @ batches.mean.to(self.device))
        head.rescale(spread, centre)


class _Batches:
    """The standardised features of exit `t` with their soft targets, shuffled."""

    def __init__(self, training: _Training, t: int, shards: Sequence[slice], least_spread: float) -> None:
        self.training = training
        self.t = t
        self.shards = shards
        features = training.features(t, shards[0])
        spread, self.mean = torch.std_mean(features, dim=0, correction=0)
        self.scale = spread.clamp(min=least_spread * float(spread.mean()) + 1e-6)
        self.loaded = {0: self._with_targets(features, shards[0])}

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for index in torch.randperm(len(self.shards)).tolist():
            if index not in self.loaded:
                shard = self.shards[index]
                self.loaded = {index: self._with_targets(self.training.features(self.t, shard), shard)}
            features, targets = self.loaded[index]
            order = torch.randperm(len(features)).to(features.device)
            for rows in order.tensor_split(math.ceil(len(order) / BATCH)):
                yield features.index_select(0, rows), targets.index_select(0, rows)

    def _with_targets(self, features: Tensor, shard: slice) -> tuple[Tensor, Tensor]:
        training = self.training
        targets = training.lessons.soft_targets(training.job.output, shard)
        return features.sub_(self.mean).div_(self.scale).to(training.device), targets.to(training.device)


class _Dropout:
    """Dropout by windows of one long mask. On a CPU, drawing a fresh mask costs as much as the layer it is for."""

    def __init__(self, rate: float, width: int, seed: int, device: torch.device) -> None:
        draws = torch.rand(2 * BATCH * width, generator=torch.Generator().manual_seed(seed + width))
        self.mask = ((draws >= rate) / (1 - rate)).to(device)

    def __call__(self, values: Tensor) -> Tensor:
        start = int(torch.randint(len(self.mask) - values.numel(), ()))
        return values * self.mask[start : start + values.numel()].view_as(values)
