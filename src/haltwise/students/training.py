"""Training one student to imitate the reference, by deep supervision."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.core.processes import Processes
from haltwise.core.seeding import seeded_at
from haltwise.data.samples import Samples
from haltwise.inference.preprocessing import WORD_MASK, at_positions
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample, laid_out, values_of
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.feed import BATCH, Epoch, collect
from haltwise.models.heads import Head
from haltwise.models.inputs import Inputs
from haltwise.outputs.base import MOST_STRETCH, Output
from haltwise.stopping.rules import best_factor
from haltwise.students.encoders import WIDTH
from haltwise.students.gpu_recipe import gpu_recipe
from haltwise.students.hidden import SPANS, in_spans
from haltwise.students.networks import Encoder, NGrams, cuts_quietly, network_of
from haltwise.students.stream import TextStream
from haltwise.students.teacher import Teacher
from haltwise.students.views import views_of
from haltwise.training.losses import per_exit
from haltwise.training.objectives import DeepSupervision
from haltwise.training.recipe import Recipe
from haltwise.training.state import Report
from haltwise.training.trainer import train

#: A batch's inputs, and the places of its positions among those of the examples.
Batch = tuple[Inputs, Tensor]

ENCODER_BATCH = 32
#: An encoder gets as many texts as it can see this often in its time. If time is left, it goes on up to the most.
ENCODER_EPOCHS = 2
MOST_ENCODER_EPOCHS = 3
#: A tagger's rows have a target for every word, so few make a good step, and a short run gains from more steps.
TAGGER_BATCH = 8
NGRAM_BATCH = 64
#: An image student sees at most so many views of each image, and its pretrained layers have this rate.
MOST_VIEWS = 300
MOBILENET_RATE = 2e-4
#: A step's time is only estimated, so this many times the steps are planned. The trainer skips those that do not fit.
SPARE_STEPS = 1.5
#: A few epochs of very few rows would leave n-grams untrained.
FEWEST_STEPS = 150
FEWEST_TUNING_STEPS = 20
#: The encoder's batches have fewer rows if they would hold more tokens than this.
BATCH_TOKENS = 4096
#: The encoder is checked on this many rows at every tenth of its training, and stops after so many checks in vain.
CHECKED_ROWS = 256
PATIENCE = 4
#: Pretrained layers learn at this rate, or in a run of fewer steps up to so many times faster, to get as far.
ENCODER_RATE = 1e-4
LONG_RUN = 6000
MOST_FASTER = 3
HEAD_RATE = 2e-3
TOKEN_RATE = 1e-2
PRETRAINED_TOKEN_RATE = 3e-3
#: The weight of the loss on the reference's hidden states, each of which has a variance of 1.
HIDDEN_WEIGHT = 3.0


class Regularisation(NamedTuple):
    """The settings for training n-grams: the pair vectors' rate, the pooled features' dropout, and the most epochs."""

    pair_rate: float
    dropout: float
    epochs: int


#: The first suits a model's answers and clean labels. Noisy labels it learns by heart, through pairs that occur once.
#: The last suits many classes with few rows each.
REGULARISATIONS = (Regularisation(1e-2, 0.0, 8), Regularisation(1e-3, 0.3, 8), Regularisation(1e-3, 0.3, 20))


class Examples(NamedTuple):
    """Inputs and the soft targets of their positions. They may have the reference's `hidden` states too."""

    inputs: Samples
    targets: PerSample
    hidden: Tensor | None = None
    #: For images, gives the soft targets of a batch of views, which are then learned in place of the inputs.
    teacher: Callable[[Inputs], Tensor] | None = None
    #: On a GPU, an encoder learns from these texts in place of the inputs.
    stream: TextStream | None = None
    #: The logits that have the least loss on the targets, if no label has a part in those.
    logits: Tensor | None = None


class Trained(NamedTuple):
    """A student, and the logits of each of its exits on the held-out inputs."""

    student: Attached
    logits: list[PerSample]


@dataclass
class StudentTraining:
    """Trains students on `examples`, and never on the `held_out` ones, whose hard targets are the `truth`."""

    backbone: Backbone
    output: Output
    examples: Examples
    held_out: Examples
    truth: PerSample
    precision: str
    seed: int
    processes: Processes
    #: Starts a stopwatch for so many seconds, which gives the share of them that has gone.
    pace: Callable[[float], Callable[[], float]]
    #: Is given a student whenever it is worth a checkpoint.
    keep: Callable[[Attached], None]
    #: For the student that was trained last: at each step that was checked, its held-out loss beyond the least.
    curve: dict[float, float] = field(default_factory=dict)

    def run(self, start: Attached, seconds: float, sample_seconds: float, rival: Attached | None) -> Trained:
        """Train copies of `start` for `seconds` in all, and return the best on the held-out inputs, or the `rival`.

        `sample_seconds` is about what learning from one sample takes.
        """
        candidates = [rival] if rival else []
        if seconds > 0 and isinstance(start.model, NGrams):
            passes = epochs_of(start, self.held_out.inputs)
            for each in regularisations_for(self.held_out.inputs):
                candidates.append(self._ngrams(deepcopy(start), each, seconds * each.epochs / passes))
        elif seconds > 0 and self.examples.stream:
            recipe = replace(gpu_recipe(self.examples.stream, seconds), schedule=_warm_up_and_down, seed=self.seed)
            candidates.append(self._trained(deepcopy(start), recipe, seconds))
        elif seconds > 0:
            affordable = seconds / sample_seconds / len(self.examples.inputs)
            epochs = min(SPARE_STEPS * affordable, MOST_ENCODER_EPOCHS if is_encoder(start) else MOST_VIEWS)
            # A MobileNet goes on from its rival, whose head has learned already.
            student = deepcopy(rival if rival and self.examples.teacher else start)
            candidates.append(self._fine_tuned(student, epochs, seconds))
        scored = [Trained(each, self._calibrated(each)) for each in candidates]
        losses = [self._held_out_loss(each.logits[-1], has_rival=bool(rival)) for each in scored]
        best = scored[self.processes.broadcast(losses.index(min(losses)))]
        self.keep(best.student)
        return best

    def _held_out_loss(self, logits: PerSample, has_rival: bool) -> float:
        """Compute a student's loss on the held-out inputs.

        A rival has been stretched to the reference's scale, so with a rival all are scored at their best scale.
        """
        output = self.output

        def loss(factor: float) -> float:
            stretched = output.stretched(values_of(logits), factor)
            return float(output.training_loss(stretched, values_of(self.held_out.targets)).mean())

        return loss(best_factor(loss, MOST_STRETCH**-2, MOST_STRETCH**2) if has_rival and output.is_discrete else 1)

    def _ngrams(self, student: Attached, regularisation: Regularisation, seconds: float) -> Attached:
        """Train n-grams on the CPU, since they take seconds, and not every GPU has sparse gradients."""
        cast(NGrams, student.model).dropout = regularisation.dropout
        optimizer = partial(_optimizers, sparse={"tokens": TOKEN_RATE, "pairs": regularisation.pair_rate})
        recipe = self._recipe(student, regularisation.epochs, FEWEST_STEPS)
        recipe = replace(recipe, optimizer=optimizer, device="cpu", precision="no", local=True)
        return self._trained(student, recipe, seconds)

    def _fine_tuned(self, student: Attached, epochs: float, seconds: float) -> Attached:
        """Train a pretrained encoder or MobileNet."""
        device = self.backbone.feed.device
        recipe = self._recipe(student, epochs, FEWEST_TUNING_STEPS)
        recipe = replace(recipe, lr=MOBILENET_RATE, clip=1.0, device=device, precision=self.precision)
        if isinstance(teacher := self.examples.teacher, Teacher):
            recipe = replace(recipe, device=teacher.device, precision=teacher.precision)
        if isinstance(student.model, Encoder):
            recipe = replace(recipe, lr=_encoder_rate(student.model, cast(int, recipe.steps)), patience=PATIENCE)
            if has_sparse_table(device, self.processes):
                student.model.tokens.sparse = True
                recipe = replace(recipe, optimizer=partial(_optimizers, sparse={"tokens": PRETRAINED_TOKEN_RATE}))
        return self._trained(student, recipe, seconds)

    def _recipe(self, student: Attached, epochs: float, fewest_steps: int) -> Recipe:
        rows = len(self.examples.inputs) * self.backbone.feed.rows_per_sample(self.examples.inputs)
        steps = max(math.ceil(epochs * rows / batch_size(student, self.backbone)), fewest_steps)
        return Recipe(steps=steps, optimizer=_optimizers, schedule=_warm_up_and_down, seed=self.seed)

    def _trained(self, student: Attached, recipe: Recipe, seconds: float) -> Attached:
        """Train `student` in place, with the same targets at every exit."""
        log.info("Training the %s student, for at most %.0f s.", network_of(student).kind, seconds)
        supervision = DeepSupervision(alpha=2 / max(student.exits - 1, 2))
        spread, centre = self.output.logit_scale()
        heads = cast(Sequence[Head], student.heads)

        def rescale(factor: float, shift: float) -> None:
            for head in heads:
                head.rescale(factor, shift)

        feed = self.backbone.feed
        stream = self.examples.stream
        trained = nn.ModuleDict({"student": student})
        with seeded_at(self.seed):
            if stream:
                trained["projections"] = stream.projections(student.exits, student.taps[-1].shape[-1])
            elif is_encoder(student) and self.examples.hidden is not None:
                channels = self.examples.hidden.shape[1] // (1 if WORD_MASK in self.backbone.example else SPANS)
                trained["projection"] = nn.Linear(student.taps[-1].shape[-1], channels)

        def answer(inputs: Inputs) -> tuple[list[Tensor], list[Tensor]]:
            """Give the features and the logits at each exit."""
            tapped = list(student.tapped(inputs))
            logits = [head(*each).float() * spread + centre for head, each in zip(heads, tapped, strict=True)]
            return [features for features, _ in tapped], logits

        def loss(batch: Batch, progress: float, examples: Examples = self.examples) -> Tensor:
            inputs, places = {name: value.to(recipe.device) for name, value in batch[0].items()}, batch[1].cpu()
            targets = values_of(examples.targets)[places]
            if examples.teacher:
                inputs = {name: views_of(images) for name, images in inputs.items()}
                targets = examples.teacher(inputs)
            features, logits = answer(inputs)
            logits = [at_positions(each, inputs) for each in logits]
            value: Tensor = supervision(per_exit(logits, targets.to(logits[0].device), self.output.training_loss))
            if (hidden := examples.hidden) is None or "projection" not in trained:
                return value
            found = at_positions(in_spans(trained["projection"](features[-1]), inputs), inputs).float()
            return value.add(F.mse_loss(found, hidden[places].to(found)), alpha=HIDDEN_WEIGHT)

        def streamed_loss(batch: Batch, progress: float) -> Tensor:
            lesson = cast(TextStream, stream).lesson(*batch, student.exits)
            projections = cast(nn.ModuleList, trained["projections"])
            return supervision(lesson.losses(*answer(lesson.inputs), projections, self.output.training_loss))

        def validate() -> Tensor:
            rescale(spread, centre)
            self.keep(student)
            rescale(1 / spread, -centre / spread)
            return torch.stack([loss(batch, 1, self.held_out) for batch in self._checks]).mean()

        places = laid_out(torch.arange(len(values_of(self.examples.targets))), self.examples.targets)
        batches = Epoch(feed, self.examples.inputs, places, batch_size(student, self.backbone))
        is_checked = not isinstance(student.model, NGrams) and self._checks
        unfreeze(student)
        rescale(1 / spread, -centre / spread)
        history = train(
            trained,
            streamed_loss if stream else loss,
            stream or batches,
            recipe,
            validate=validate if is_checked else None,
            pace=self.pace(seconds),
        )
        self.curve = self._curve(history, supervision, student.exits) if is_checked else {}
        rescale(spread, centre)
        student.to(feed.device).eval().requires_grad_(False)
        student.cuts = [cut for cut in student.cuts if cut.accepts(self.backbone.example)]  # None of another device.
        self.processes.broadcast_tensors(student.parameters())
        return student

    def _curve(self, history: Sequence[Report], supervision: DeepSupervision, exits: int) -> dict[float, float]:
        """Make the learning curve: each held-out loss in the `history`, less that of a student with perfect exits."""
        if self.held_out.logits is None:
            return {}
        losses = self.output.training_loss(self.held_out.logits, values_of(self.held_out.targets))
        least = fmean(float(supervision(losses[places, None].expand(-1, exits))) for _, places in self._checks)
        return {report["step"]: report["validation/score"] - least for report in history}

    def _calibrated(self, student: Attached) -> list[PerSample]:
        """Fold each head's temperature into its weights, and give its logits on the held-out inputs."""
        cuts_quietly(student.requires_grad_(False), self.backbone.example)
        logits = collect(student, self.backbone.feed, self.held_out.inputs, "Tracing")
        for head, own in zip(cast(Sequence[Head], student.heads), map(values_of, logits), strict=True):
            temperature = self.output.temperature(own, values_of(self.truth))
            head.rescale(1 / temperature)
            own.div_(temperature)
        return logits

    @cached_property
    def _checks(self) -> list[Batch]:
        """A few batches of the held-out examples."""
        feed = self.backbone.feed
        inputs = self.held_out.inputs
        first = inputs.take(range(min(len(inputs), round(CHECKED_ROWS / feed.rows_per_sample(inputs)))))
        return [(batch, torch.tensor(places)) for places, batch in feed.batches(first, BATCH)]


def epochs_of(student: Attached, samples: Samples) -> int:
    """Count the passes over data like `samples` that a student is given time for, in all of its runs."""
    if isinstance(student.model, NGrams):
        return sum(each.epochs for each in regularisations_for(samples))
    return ENCODER_EPOCHS if is_encoder(student) else MOST_VIEWS


def regularisations_for(samples: Samples) -> Sequence[Regularisation]:
    return REGULARISATIONS[:1] if samples.labels is None else REGULARISATIONS


def has_sparse_table(device: torch.device, processes: Processes) -> bool:
    """Decide whether an encoder's table gets sparse steps. On a CPU, a dense one takes as long as all gradients."""
    return device.type == "cpu" and processes.size == 1


def is_encoder(student: Attached) -> bool:
    return isinstance(student.model, Encoder)


def batch_size(student: Attached, backbone: Backbone) -> int:
    if not is_encoder(student):
        return NGRAM_BATCH if isinstance(student.model, NGrams) else BATCH
    most = TAGGER_BATCH if WORD_MASK in backbone.example else ENCODER_BATCH
    return min(max(BATCH_TOKENS // backbone.example["input_ids"].shape[1], 2), most)


def unfreeze(student: Attached) -> Attached:
    """Turn gradients on for the heads and for the parts of the network that learn."""
    for module in (student.requires_grad_(False).heads, network_of(student).learning_part()):
        module.requires_grad_(True)
    return student


def _encoder_rate(encoder: Encoder, steps: int) -> float:
    """Choose a higher rate for a shorter run. Encoders that are wider than the usual ones would diverge at it."""
    is_small = encoder.tokens.embedding_dim <= WIDTH
    return ENCODER_RATE * (min(max(math.sqrt(LONG_RUN / steps), 1), MOST_FASTER) if is_small else 1)


def _optimizers(named: list[tuple[str, nn.Parameter]], lr: float, sparse: Mapping[str, float] = {}) -> list[Optimizer]:
    """Give pretrained layers small steps, new ones larger steps, and the `sparse` tables the rates named there."""
    rates = {f"student.model.{table}.weight": rate for table, rate in sparse.items()}
    tables = [{"params": [weight], "lr": rates[name]} for name, weight in named if name in rates]
    layers = [weight for name, weight in named if name.startswith("student.model.") and name not in rates]
    new = [weight for name, weight in named if not name.startswith("student.model.")]
    dense = torch.optim.AdamW([{"params": layers, "lr": lr}, {"params": new, "lr": HEAD_RATE}], fused=True)
    return [dense, torch.optim.SparseAdam(tables)] if tables else [dense]


def _warm_up_and_down(optimizer: Optimizer, steps: int) -> OneCycleLR:
    rates = [group["lr"] for group in optimizer.param_groups]
    return OneCycleLR(optimizer, rates, steps, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False)
