"""Training the heads on a frozen backbone's features, which are computed once and kept on disk when they are large."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.files import replacing
from haltwise.inference.progress import track
from haltwise.inference.ragged import PerSample, Ragged, values_of
from haltwise.models.backbone import Backbone
from haltwise.models.feed import collect
from haltwise.models.heads import Head
from haltwise.models.inputs import Inputs
from haltwise.models.sources import fingerprint
from haltwise.outputs.base import Output
from haltwise.storage.folder import work_folder
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

#: Features are computed and stored this many bytes at a time, so memory does not grow with the data.
SHARD_BYTES = 384 * 2**20
MAX_SHARD_ROWS = 8192
FOLDS = 3
#: Enough to rank stop rules on. With more data than this, fewer folds are needed.
TUNING_ROWS = 8000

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
class OutOfFold:
    #: For each exit, logits on the samples in `folds`, from heads that did not train on them.
    logits: list[PerSample]
    #: Of every sample: from its label, or else the model's own answer.
    targets: PerSample
    #: Heads that never saw the first fold.
    first_fold: list[Head]
    #: The logits of the model's own head on every sample, if it has one and they were asked for.
    teacher: PerSample | None = None


def folds(samples: int) -> list[range]:
    """Consecutive runs of the shuffled samples, from the first, each held out in turn."""
    size = min(samples // FOLDS, TUNING_ROWS)
    return [range(k * size, (k + 1) * size) for k in range(min(FOLDS, math.ceil(TUNING_ROWS / size)))]


@torch.no_grad()
def feature_folder(backbone: Backbone, training: Samples, out: Path | None) -> Path | None:
    if out is None:
        return None
    # The example's features stand for the model's code and precision.
    features = [values.float().cpu().numpy().tobytes() for values, _ in backbone.attached.tapped(backbone.example)]
    return work_folder(out, *training.hashes(), fingerprint(backbone.attached.model), *features)


def fit_heads(
    backbone: Backbone,
    output: Output,
    samples: Samples,
    seed: int,
    folder: Path | None,
    *,
    teaches: bool = False,
    teacher: PerSample | None = None,
    tuning_rows: int | None = None,
) -> OutOfFold:
    """Train the heads on all `samples`. Features that are kept in `folder` outlive an interrupted run.

    A model that `teaches` students keeps its own logits for them. A student follows those of its `teacher`. The folds
    lie within the first `tuning_rows`, if those are given.
    """
    heads = cast(Sequence[Head], backbone.attached.heads)
    labels = None if samples.labels is None else output.targets(samples.labels, samples.items)
    device = backbone.feed.device
    in_bfloat16 = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.bfloat16
    precision = "bf16" if in_bfloat16 and output.decoder.width >= MANY_CLASSES else "no"
    with ExitStack() as stack:
        widths = [head.width for head in heads] + [output.decoder.width] * (len(heads) < backbone.attached.exits)
        features = _Features(len(samples), backbone.feed.layout(samples), widths, folder, stack)
        features.compute(backbone, samples)
        with torch.autocast(device.type, enabled=False), torch.no_grad():
            found = _Training(features, output, labels, device, precision, seed, teacher).fit(
                heads, folds(tuning_rows or len(samples))
            )
        if teaches and output.own:
            found = replace(found, teacher=features.take(len(heads), range(len(samples))))
    backbone.attached.requires_grad_(False)
    return found


class _Features:
    """A table with a row for each position of so many `samples`, in shards of whole samples.

    Column t is what head t reads, and a last one holds the model's own logits if it has any.
    """

    def __init__(
        self, samples: int, layout: Ragged | None, widths: Sequence[int], folder: Path | None, stack: ExitStack
    ) -> None:
        size = max(1, min(MAX_SHARD_ROWS, SHARD_BYTES // (4 * sum(widths))))
        self.samples = samples
        self.layout = layout
        self.starts = np.arange(samples + 1) if layout is None else layout.starts
        self.columns = len(widths)
        firsts = np.searchsorted(self.starts, range(0, self.starts[-1], size))
        bounds = np.unique([*firsts[self.starts[firsts] < self.starts[-1]], samples]).tolist()
        self.shards = [range(start, stop) for start, stop in pairwise(bounds)]
        self.held: Sequence[Tensor] = ()
        self.folder = folder
        if folder is None and len(self.shards) > 1:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="haltwise-")))

    def compute(self, backbone: Backbone, samples: Samples) -> None:
        attached = backbone.attached
        heads = cast(Sequence[Head], attached.heads)

        def pooled(inputs: Inputs) -> Iterator[Tensor]:
            for t, (values, mask) in enumerate(attached.tapped(inputs)):
                values = heads[t].pool(values, mask) if t < len(heads) else values
                if not values.isfinite().all():
                    raise HaltwiseError(
                        f"The model gives NaN or infinity at {attached.taps[t].path or 'its output'!r}. Check its "
                        "weights, its precision and the scale of the inputs."
                    )
                yield values

        for index, shard in enumerate(self.shards):
            if self.folder and self._path(shard, attached.exits - 1).exists():
                continue
            part = f" ({index + 1} of {len(self.shards)})" if len(self.shards) > 1 else ""
            columns = list(
                map(values_of, collect(pooled, backbone.feed, samples.take(shard), f"Computing features{part}"))
            )
            self.held = columns if len(self.shards) == 1 else ()
            for t, column in enumerate(columns if self.folder else ()):
                with replacing(self._path(shard, t)) as scratch:
                    np.save(scratch, column.numpy())
            del columns

    def get(self, t: int, shard: range) -> Tensor:
        return self.held[t] if self.held else torch.from_numpy(np.load(self._path(shard, t)))

    def take(self, t: int, samples: range) -> PerSample:
        rows = self.rows(samples)
        parts = []
        for shard in self.shards:
            if shard.start < samples.stop and samples.start < shard.stop:
                first = self.rows(shard).start
                parts.append(self.get(t, shard)[max(rows.start - first, 0) : rows.stop - first])
        return self.laid_out(torch.cat(parts), samples)

    def rows(self, samples: range) -> range:
        return range(self.starts[samples.start], self.starts[samples.stop])

    def laid_out(self, values: Tensor, samples: range) -> PerSample:
        return values if self.layout is None else self.layout[samples.start : samples.stop].holding(values)

    def _path(self, shard: range, t: int) -> Path:
        assert self.folder is not None
        return self.folder / f"{shard.start}-{shard.stop}-{t}.npy"


@dataclass
class _Training:
    """Heads learn from the targets of the `labels`, from the model's own logits, or from both."""

    features: _Features
    output: Output
    labels: PerSample | None
    device: torch.device
    precision: str
    seed: int
    #: Logits to follow in place of the model's own.
    teacher: PerSample | None

    def fit(self, heads: Sequence[Head], held_out: Sequence[range]) -> OutOfFold:
        """Each head's temperature is fitted on out-of-fold logits, and folded into its weights."""
        features = self.features
        targets = self.labels
        if targets is None:
            answers = [values_of(self.output.answers(self._teacher(shard))) for shard in features.shards]
            targets = features.laid_out(torch.cat(answers), range(features.samples))
        tuning = range(held_out[-1].stop)
        logits = []
        first_fold = []
        for t, head in enumerate(track(heads, "Training heads")):
            trained = [self._train(deepcopy(head), t, fold).cpu() for fold in held_out]
            unseen = torch.cat(
                [each.score(values_of(features.take(t, fold))) for each, fold in zip(trained, held_out, strict=True)]
            )
            temperature = self.output.temperature(unseen, values_of(targets)[: len(unseen)])
            self._train(head, t, range(0))
            for parameter in (*head.classifier.parameters(), *trained[0].classifier.parameters()):
                parameter.div_(temperature)
            logits.append(features.laid_out(unseen / temperature, tuning))
            first_fold.append(trained[0])
        if features.columns > len(heads):
            logits.append(features.take(len(heads), tuning))
        return OutOfFold(logits, targets, first_fold)

    def soft_targets(self, shard: range) -> Tensor:
        teacher = values_of(self._teacher(shard)) if self.output.own else None
        labels = None if self.labels is None else values_of(self.labels[shard.start : shard.stop])
        return self.output.soft_targets(teacher, labels)

    def _teacher(self, shard: range) -> PerSample:
        if self.teacher is None:
            return self.features.take(self.features.columns - 1, shard)
        return self.teacher[shard.start : shard.stop]

    def _train(self, head: Head, t: int, held_out: range) -> Head:
        reads_idle_token = head.kind == "tokens" and head.pooling == "first" and not self.output.own
        batches = _Batches(self, t, held_out, LEAST_SPREAD_OF_FIRST_TOKENS if reads_idle_token else LEAST_SPREAD)
        thin_inputs = _Dropout(INPUT_DROPOUT * (head.width > FEW_FEATURES), head.width, self.seed, self.device)
        thin_hidden = _Dropout(HIDDEN_DROPOUT, head.classifier.in_features, self.seed, self.device)
        spread, centre = self.output.logit_scale()

        def loss(batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
            values = thin_inputs(batch[0])
            if head.hidden is not None:
                values = thin_hidden(head.hidden(values).relu())
            logits = head.classifier(values).float() * spread + centre
            return self.output.training_loss(logits, batch[1]).mean()

        samples = self.features.samples
        per_epoch = math.ceil(self.features.starts[-1] / BATCH)
        steps = min(max(STEPS, MIN_EPOCHS * math.ceil(samples / BATCH)), MAX_EPOCHS * per_epoch)
        steps = math.ceil(steps * (1 - len(held_out) / samples))
        recipe = Recipe(
            steps=steps,
            every=steps,
            lr=LEARNING_RATE,
            optimizer=partial(torch.optim.AdamW, weight_decay=WEIGHT_DECAY, fused=True),
            schedule=lambda optimizer, steps: OneCycleLR(
                optimizer, LEARNING_RATE, steps, pct_start=0.1, cycle_momentum=False
            ),
            seed=self.seed,
            device=self.device,
            precision=self.precision,
            local=True,
        )
        train(head, loss, batches, recipe)

        # The scaling of the features and of the logits goes into the weights.
        first = head.hidden or head.classifier
        first.weight.div_(batches.scale.to(self.device))
        first.bias.sub_(first.weight @ batches.mean.to(self.device))
        head.classifier.weight.mul_(spread)
        head.classifier.bias.mul_(spread).add_(centre)
        return head


class _Batches:
    """Standardised features and soft targets of exit `t`, shuffled, without the rows `held_out`."""

    def __init__(self, training: _Training, t: int, held_out: range, least_spread: float) -> None:
        self.training = training
        self.t = t
        self.held_out = held_out
        self.shards = training.features.shards
        spread, self.mean = torch.std_mean(training.features.get(t, self.shards[0]), dim=0, correction=0)
        self.scale = spread.clamp(min=least_spread * float(spread.mean()) + 1e-6)
        self.loaded: dict[int, tuple[Tensor, Tensor]] = {}

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for index in torch.randperm(len(self.shards)).tolist():
            if index not in self.loaded:
                self.loaded = {index: self._load(self.shards[index])}
            features, targets = self.loaded[index]
            if len(features):
                order = torch.randperm(len(features)).to(features.device)
                for rows in order.tensor_split(math.ceil(len(order) / BATCH)):
                    yield features.index_select(0, rows), targets.index_select(0, rows)

    def _load(self, shard: range) -> tuple[Tensor, Tensor]:
        training = self.training
        rows = torch.tensor(training.features.rows(shard))
        held_out = training.features.rows(self.held_out)
        used = (rows < held_out.start) | (rows >= held_out.stop)
        features = (training.features.get(self.t, shard)[used] - self.mean) / self.scale
        return features.to(training.device), training.soft_targets(shard)[used].to(training.device)


class _Dropout:
    """Dropout by windows of one long mask. On a CPU, drawing a fresh mask costs as much as the layer it is for."""

    def __init__(self, rate: float, width: int, seed: int, device: torch.device) -> None:
        draws = torch.rand(2 * BATCH * width, generator=torch.Generator().manual_seed(seed + width))
        self.mask = ((draws >= rate) / (1 - rate)).to(device)

    def __call__(self, values: Tensor) -> Tensor:
        start = int(torch.randint(len(self.mask) - values.numel(), ()))
        return values * self.mask[start : start + values.numel()].view_as(values)
