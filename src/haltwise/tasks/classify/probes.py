"""Training the heads on a frozen backbone's features."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.inference.progress import track
from haltwise.models.heads import Head
from haltwise.stopping.rules import fit_temperature
from haltwise.tasks.classify.features import Features
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

FOLDS = 3
#: Enough to rank stop rules on. With more data than this, fewer folds are needed.
TUNING_ROWS = 8000
BATCH, STEPS, MIN_EPOCHS, MAX_EPOCHS = 256, 600, 3, 60
LEARNING_RATE, WEIGHT_DECAY, SMOOTHING, INPUT_DROPOUT, HIDDEN_DROPOUT = 5e-3, 0.5, 0.1, 0.2, 0.3


@dataclass(frozen=True)
class Lessons:
    """What heads learn from: `labels` (samples,), the model's own scores in the last column of `features`, or both."""

    features: Features
    labels: Tensor | None
    has_teacher: bool
    classes: int
    device: torch.device
    seed: int

    def targets(self, shard: int) -> Tensor:
        """Probabilities (rows, classes). Following the teacher where it errs keeps answers from changing."""
        parts = [self.features.get(shard, -1).softmax(1)] if self.has_teacher else []
        if self.labels is not None:
            rows = self.features.shards[shard]
            known = F.one_hot(self.labels[rows.start : rows.stop], self.classes)
            parts.append((1 - SMOOTHING) * known + SMOOTHING / self.classes)
        return torch.stack(parts).mean(0)


@dataclass(frozen=True)
class Probed:
    #: For each exit, logits on the samples in `folds`, from heads that did not train on them.
    logits: list[Tensor]
    #: The class of every sample: its label, or else the model's own answer.
    classes: Tensor
    #: Heads that never saw the first fold.
    first_fold: list[Head]

    @property
    def truth(self) -> Tensor:
        """The classes that `logits` should give."""
        return self.classes[: len(self.logits[0])]


def folds(samples: int) -> list[range]:
    """Consecutive runs of the shuffled samples, from the first, each held out in turn."""
    size = min(samples // FOLDS, TUNING_ROWS)
    return [range(k * size, (k + 1) * size) for k in range(min(FOLDS, math.ceil(TUNING_ROWS / size)))]


def fit_heads(heads: Sequence[Head], lessons: Lessons) -> Probed:
    """Train `heads` on all samples. Each one's temperature is fitted on held-out logits and folded into its weights."""
    features, samples = lessons.features, lessons.features.shards[-1].stop
    held_out = folds(samples)
    tuning = range(held_out[-1].stop)
    own = [_rows(features, -1, tuning)] if lessons.has_teacher else []
    classes = lessons.labels
    if classes is None:
        classes = torch.cat([features.get(shard, -1).argmax(1) for shard in range(len(features.shards))])
    logits, first_fold = [], []
    for t, head in enumerate(track(heads, "Training heads")):
        with torch.no_grad():
            trained = [_train(deepcopy(head), t, lessons, fold).cpu() for fold in held_out]
            unseen = torch.cat([h.score(_rows(features, t, fold)) for h, fold in zip(trained, held_out, strict=True)])
            temperature = fit_temperature(unseen, classes[: len(unseen)])
            _train(head, t, lessons, range(0))
            for parameter in (*head.classifier.parameters(), *trained[0].classifier.parameters()):
                parameter.div_(temperature)
        logits.append(unseen / temperature)
        first_fold.append(trained[0])
    return Probed(logits + own, classes, first_fold)


def _rows(features: Features, t: int, rows: range) -> Tensor:
    shards = [
        (k, shard) for k, shard in enumerate(features.shards) if shard.start < rows.stop and rows.start < shard.stop
    ]
    return torch.cat([features.get(k, t)[max(rows.start - s.start, 0) : rows.stop - s.start] for k, s in shards])


class _Batches:
    """Standardised features and targets of exit `t`, shuffled, without the rows `held_out`."""

    def __init__(self, t: int, lessons: Lessons, held_out: range) -> None:
        self.t, self.lessons, self.held_out = t, lessons, held_out
        spread, self.mean = torch.std_mean(lessons.features.get(0, t), dim=0, correction=0)
        # A nearly constant feature would otherwise have its rounding errors blown up.
        self.scale = spread.clamp(min=0.1 * float(spread.mean()) + 1e-6)
        self.loaded: dict[int, tuple[Tensor, Tensor]] = {}

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for shard in torch.randperm(len(self.lessons.features.shards)).tolist():
            if shard not in self.loaded:
                self.loaded = {shard: self._load(shard)}
            features, targets = self.loaded[shard]
            if len(features):
                order = torch.randperm(len(features)).to(features.device)
                for rows in order.tensor_split(math.ceil(len(order) / BATCH)):
                    yield features.index_select(0, rows), targets.index_select(0, rows)

    def _load(self, shard: int) -> tuple[Tensor, Tensor]:
        lessons, rows = self.lessons, torch.tensor(self.lessons.features.shards[shard])
        used = (rows < self.held_out.start) | (rows >= self.held_out.stop)
        features = (lessons.features.get(shard, self.t)[used] - self.mean) / self.scale
        return features.to(lessons.device), lessons.targets(shard)[used].to(lessons.device)


class _Dropout:
    """Dropout by windows of one long mask. On a CPU, drawing a fresh mask costs as much as the layer it is for."""

    def __init__(self, rate: float, width: int, lessons: Lessons) -> None:
        draws = torch.rand(2 * BATCH * width, generator=torch.Generator().manual_seed(lessons.seed + width))
        self.mask = ((draws >= rate) / (1 - rate)).to(lessons.device)

    def __call__(self, values: Tensor) -> Tensor:
        start = int(torch.randint(len(self.mask) - values.numel(), ()))
        return values * self.mask[start : start + values.numel()].view_as(values)


def _train(head: Head, t: int, lessons: Lessons, held_out: range) -> Head:
    batches, samples = _Batches(t, lessons, held_out), lessons.features.shards[-1].stop
    thin_inputs = _Dropout(INPUT_DROPOUT, head.width, lessons)
    thin_hidden = _Dropout(HIDDEN_DROPOUT, head.classifier.in_features, lessons)

    def loss(batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
        values = thin_inputs(batch[0])
        if head.hidden is not None:
            values = thin_hidden(head.hidden(values).relu())
        return F.cross_entropy(head.classifier(values), batch[1])

    per_epoch = math.ceil(samples / BATCH)
    steps = min(max(STEPS, MIN_EPOCHS * per_epoch), MAX_EPOCHS * per_epoch)
    steps = math.ceil(steps * (1 - len(held_out) / samples))
    recipe = Recipe(
        steps=steps,
        every=steps,
        lr=LEARNING_RATE,
        optimizer=partial(torch.optim.AdamW, weight_decay=WEIGHT_DECAY, fused=True),
        schedule=lambda optimizer, steps: OneCycleLR(
            optimizer, LEARNING_RATE, steps, pct_start=0.1, cycle_momentum=False
        ),
        seed=lessons.seed,
        device=lessons.device,
        precision="no",
        local=True,
    )
    train(head, loss, batches, recipe)
    first = head.hidden or head.classifier
    first.weight.div_(batches.scale.to(lessons.device))
    first.bias.sub_(first.weight @ batches.mean.to(lessons.device))
    return head
