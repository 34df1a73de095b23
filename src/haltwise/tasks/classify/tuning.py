"""Fine-tuning a copy of the backbone for its exits: by deep supervision, or by the stages of Learning to Stop."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.samples import Samples
from haltwise.models.attached import Attached
from haltwise.models.backbone import trainable_copy
from haltwise.models.feed import Feed
from haltwise.models.inputs import Inputs
from haltwise.stopping.rules import Rule
from haltwise.stopping.stoptime import cost_prior
from haltwise.tasks.classify.options import Options
from haltwise.training import losses, objectives
from haltwise.training.ladders import learn_to_stop
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

EPOCHS, RATE, BATCH, SHUFFLED = 2, 1e-4, 32, 512
#: The oracle's temperature, and what it charges, in nats, for running the whole model.
BETA, PRICE = 0.3, 1.0


@dataclass(frozen=True)
class _Epoch:
    """Shuffled batches of (inputs, targets), each of texts of like length."""

    feed: Feed
    samples: Samples
    targets: Tensor

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor]]:
        for chosen in torch.randperm(len(self.samples)).split(SHUFFLED):
            batches = list(self.feed.batches(self.samples.take(chosen), BATCH))
            random.shuffle(batches)
            # A lone row would break batch normalisation.
            yield from ((inputs, self.targets[chosen[rows]]) for rows, inputs in batches if len(rows) > 1)


def fine_tune(
    original: Attached,
    heads: Sequence[nn.Module],
    last: int,
    feed: Feed,
    samples: Samples,
    targets: Tensor,
    options: Options,
    folder: Path | None,
) -> Attached:
    """A copy of `original`, starting from `heads`, trained on its exits up to `last`. Checkpoints go to `folder`."""
    tuned, dtype, feed = trainable_copy(original), feed.dtype, replace(feed, dtype=torch.float32)
    tuned.heads = nn.ModuleList(heads).to(feed.device).requires_grad_(True)
    model = Subset(tuned, range(last + 1))
    oracle = objectives.Oracle(BETA, cost_prior(model.costs, PRICE, BETA))
    supervision = objectives.DeepSupervision(alpha=2 / max(last, 2))

    def loss(batch: Any, progress: float) -> Tensor:
        outputs = model(batch[0])
        if options.train == "oracle":
            return oracle(losses.per_exit(outputs, batch[1], losses.cross_entropy))
        return supervision(losses.self_distilled(outputs, batch[1], losses.cross_entropy, weight=0.3))

    rate = options.learning_rate or RATE
    recipe = Recipe(
        steps=max(20, round((options.epochs or EPOCHS) * len(samples) / BATCH)),
        lr=rate,
        optimizer=torch.optim.AdamW,
        schedule=lambda optimizer, steps: OneCycleLR(optimizer, rate, steps, pct_start=0.1, cycle_momentum=False),
        clip=1.0,
        seed=options.seed,
        device=feed.device,
        precision=None if options.precision == "no" else options.precision,
    )
    train(model, loss, _Epoch(feed, samples, targets), recipe, folder=folder)
    return tuned.to(dtype).eval().requires_grad_(False)


def imitation_rules(logits: Sequence[Tensor], targets: Tensor, costs: Sequence[float], seed: int) -> list[Rule]:
    """Stage II: a policy that imitates the oracle on these held-out samples, at a range of thresholds."""
    trace = Trace(losses.per_exit(logits, targets, losses.cross_entropy), logits, torch.tensor(costs[: len(logits)]))
    return learn_to_stop(trace, PRICE, BETA, 300, seed, kind=objectives.ForwardKL)
