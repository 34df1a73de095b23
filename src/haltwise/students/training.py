"""Training one text student on inputs whose targets are known, by deep supervision."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.inference.preprocessing import WORD_MASK, at_positions
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample, values_of
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.feed import BATCH, Epoch, collect
from haltwise.models.heads import Head
from haltwise.models.inputs import Inputs
from haltwise.outputs.base import Output
from haltwise.students.encoders import WIDTH
from haltwise.students.networks import Encoder, NGrams, network_of
from haltwise.training.losses import per_exit
from haltwise.training.objectives import DeepSupervision
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

Batch = tuple[Inputs, Tensor]

ENCODER_BATCH = 32
#: A tagger's rows have a target for every word, so few make a good step, and a short run gains from more steps.
TAGGER_BATCH = 8
NGRAM_BATCH = 64
#: A few epochs of very few rows would leave n-grams untrained.
FEWEST_STEPS = 150
#: The encoder's batches have fewer rows if they would hold more tokens than this.
BATCH_TOKENS = 4096
#: The encoder is checked on this many rows at every tenth of its training, and stops after so many checks in vain.
CHECKED_ROWS = 256
PATIENCE = 4
#: Pretrained layers learn at this rate, or in a run of fewer steps up to so many times faster, to get as far.
ENCODER_RATE = 1e-4
LONG_RUN = 4000
MOST_HASTE = 3
HEAD_RATE = 2e-3
TOKEN_RATE = 1e-2


class Regularisation(NamedTuple):
    """Of n-grams: the learning rate of the pairs' vectors, the dropout of the pooled features, and the most epochs."""

    pair_rate: float
    dropout: float
    epochs: int


#: The first suits a model's answers and clean labels. Noisy labels it learns by heart, through pairs that occur once.
#: The last suits many classes with few rows each.
REGULARISATIONS = (Regularisation(1e-2, 0.0, 8), Regularisation(1e-3, 0.3, 8), Regularisation(1e-3, 0.3, 20))


class Examples(NamedTuple):
    """Inputs, and the soft targets of their positions."""

    inputs: Samples
    targets: PerSample


@dataclass
class StudentTraining:
    """Students learn from `examples`, and not from the `held_out` ones, whose hard targets are the `truth`."""

    backbone: Backbone
    output: Output
    examples: Examples
    held_out: Examples
    truth: PerSample
    precision: str
    seed: int
    processes: Processes

    def run(self, student: Attached, steps: int, folder: Path | None) -> list[PerSample]:
        """Gives each exit's logits on the held-out inputs. An encoder keeps its checkpoint in `folder`."""
        log.info("Training the %s student, for at most %d batches.", network_of(student).kind, steps)
        recipe = Recipe(steps=steps, lr=ENCODER_RATE, optimizer=_optimizers, schedule=_warm_up_and_down, seed=self.seed)
        if not is_encoder(student):
            # N-grams take seconds, and not every GPU has sparse gradients.
            return self._best_ngrams(student, steps, replace(recipe, device="cpu", precision="no", local=True))
        recipe = replace(recipe, lr=ENCODER_RATE * _haste(student, steps), clip=1.0, patience=PATIENCE)
        self._train(student, replace(recipe, device=self.backbone.feed.device, precision=self.precision), folder)
        return self._calibrated(student)

    def _best_ngrams(self, student: Attached, most: int, recipe: Recipe) -> list[PerSample]:
        """With labels, of those trained under each of the `REGULARISATIONS`, for at `most` so many steps."""
        epoch = math.ceil(len(self.examples.inputs) / NGRAM_BATCH)
        runs = []
        for pair_rate, dropout, epochs in regularisations_for(self.held_out.inputs):
            steps = min(max(epochs * epoch, FEWEST_STEPS), most)
            runs.append((pair_rate, dropout, steps))
        trained = []
        losses = []
        for pair_rate, dropout, steps in dict.fromkeys(runs):
            candidate = deepcopy(student)
            cast(NGrams, candidate.model).dropout = dropout
            optimizer = partial(_optimizers, pair_rate=pair_rate)
            self._train(candidate, replace(recipe, steps=steps, optimizer=optimizer), None)
            [logits] = self._calibrated(candidate)
            trained.append((candidate, logits))
            losses.append(float(self.output.training_loss(logits, self.held_out.targets).mean()))
        best, logits = trained[self.processes.broadcast(losses.index(min(losses)))]
        student.load_state_dict(best.state_dict())
        student.eval().requires_grad_(False)
        return [logits]

    def _train(self, student: Attached, recipe: Recipe, folder: Path | None) -> None:
        """Every exit learns the same targets."""
        supervision = DeepSupervision(alpha=2 / max(student.exits - 1, 2))
        spread, centre = self.output.logit_scale()

        def loss(batch: Batch, progress: float) -> Tensor:
            logits = [at_positions(each, batch[0]).float() * spread + centre for each in student(batch[0])]
            return supervision(per_exit(logits, batch[1], self.output.training_loss))

        def validate() -> Tensor:
            return torch.stack([loss(batch, 1) for batch in self._checks]).mean()

        feed = self.backbone.feed
        batches = Epoch(feed, *self.examples, batch_size(student, self.backbone))
        is_checked = recipe.patience and self._checks
        train(student, loss, batches, recipe, validate=validate if is_checked else None, folder=folder)
        student.to(feed.device).eval().requires_grad_(False)
        for head in cast(Sequence[Head], student.heads):
            head.classifier.weight.mul_(spread)
            head.classifier.bias.mul_(spread).add_(centre)

    def _calibrated(self, student: Attached) -> list[PerSample]:
        """Its logits on the held-out inputs, once each head's temperature is in its weights."""
        logits = collect(student, self.backbone.feed, self.held_out.inputs, "Tracing")
        for head, own in zip(cast(Sequence[Head], student.heads), map(values_of, logits), strict=True):
            temperature = self.output.temperature(own, values_of(self.truth))
            for values in (*head.classifier.parameters(), own):
                values.div_(temperature)
        return logits

    @cached_property
    def _checks(self) -> list[Batch]:
        """A few batches of the held-out examples."""
        feed = self.backbone.feed
        inputs, targets = self.held_out
        first = inputs.take(range(min(len(inputs), round(CHECKED_ROWS / feed.rows_per_sample(inputs)))))
        values = values_of(targets).to(feed.device)
        return [(batch, values[places]) for places, batch in feed.batches(first, BATCH)]


def regularisations_for(samples: Samples) -> Sequence[Regularisation]:
    return REGULARISATIONS[:1] if samples.labels is None else REGULARISATIONS


def is_encoder(student: Attached) -> bool:
    return isinstance(student.model, Encoder)


def batch_size(student: Attached, backbone: Backbone) -> int:
    if not is_encoder(student):
        return NGRAM_BATCH if isinstance(student.model, NGrams) else BATCH
    most = TAGGER_BATCH if WORD_MASK in backbone.example else ENCODER_BATCH
    return min(max(BATCH_TOKENS // backbone.example["input_ids"].shape[1], 2), most)


def _haste(student: Attached, steps: int) -> float:
    """Encoders that are wider than the usual ones diverge at a higher rate."""
    is_small = network_of(student).arguments["width"] <= WIDTH
    return min(max(math.sqrt(LONG_RUN / steps), 1), MOST_HASTE) if is_small else 1


def _optimizers(named: list[tuple[str, nn.Parameter]], lr: float, pair_rate: float = TOKEN_RATE) -> list[Optimizer]:
    """Tables of tokens and pairs get sparse steps, pretrained layers small ones, and new heads larger ones."""
    rates = {"model.tokens.weight": TOKEN_RATE, "model.pairs.weight": pair_rate}
    tables = {weight: rates[name] for name, weight in named if name in rates}
    heads = [weight for name, weight in named if name.startswith("heads.")]
    taken = set(chain(tables, heads))
    layers = [weight for _, weight in named if weight not in taken]
    dense = torch.optim.AdamW([{"params": layers, "lr": lr}, {"params": heads, "lr": HEAD_RATE}], fused=True)
    if not tables:
        return [dense]
    return [dense, torch.optim.SparseAdam([{"params": [table], "lr": rate} for table, rate in tables.items()])]


def _warm_up_and_down(optimizer: Optimizer, steps: int) -> OneCycleLR:
    rates = [group["lr"] for group in optimizer.param_groups]
    return OneCycleLR(optimizer, rates, steps, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False)
