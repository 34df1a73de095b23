"""Every exit's loss and policy features for a set of samples: all that fitting or certifying a policy needs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.modules import evaluating
from haltwise.core.staged import Nest, Staged, unroll
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.ragged import Indices, Ragged

#: From an exit's output and the targets to one number per row.
Loss = Callable[[Tensor, Nest], Tensor]


@dataclass(frozen=True)
class Trace:
    """Records what a model does at every exit, so that policies can be tried without running it.

    It has `losses` (samples, exits), one tensor of `features` (samples, ...) for each exit, and `costs` (exits,).
    """

    losses: Tensor
    features: Sequence[Tensor]
    costs: Tensor

    def __post_init__(self) -> None:
        shapes = {(len(features), len(self.features)) for features in self.features}
        if shapes != {tuple(self.losses.shape)} or len(self.costs) != len(self.features):
            raise HaltwiseError(
                f"A trace needs losses (samples, exits) and features and a cost for each exit, but got losses "
                f"{tuple(self.losses.shape)}, features for {[len(features) for features in self.features]} samples "
                f"and {len(self.costs)} costs. Keep the loss per sample, for instance with reduction='none'."
            )

    @classmethod
    def record(cls, model: Staged, batches: Iterable[tuple[Nest, Nest]], loss: Loss) -> "Trace":
        """Unroll `model`, in eval mode, on (inputs, targets) batches. `loss(output, targets)` is per row."""
        with evaluating(model):
            recorded = [losses_and_features(model, inputs, targets, loss, "cpu") for inputs, targets in batches]
        if not recorded:
            raise HaltwiseError("A trace needs at least one batch, but there was none.")
        losses, features = zip(*recorded, strict=True)
        per_exit = [torch.cat(parts) for parts in zip(*features, strict=True)]
        return cls(torch.cat(losses), per_exit, torch.tensor(model.costs))

    def __len__(self) -> int:
        return len(self.losses)

    @property
    def exits(self) -> int:
        return len(self.features)

    def subset(self, kept: Sequence[int]) -> "Trace":
        """Return the trace of the same model with only the exits `kept`."""
        return Trace(self.losses[:, list(kept)], [self.features[t] for t in kept], self.costs[list(kept)])

    def against(self, reference: "Trace", last: int) -> "Trace":
        """Cut this trace at exit `last`, with losses relative to `reference` there and costs as shares of its own."""
        trace = self.subset(range(last + 1))
        return Trace(trace.losses - reference.losses[:, last, None], trace.features, trace.costs / trace.costs[-1])

    @torch.no_grad()
    def replay(self, policy: Policy, memory: Nest = None) -> Tensor:
        """Find the exit (samples,) at which `run` would stop each sample, for a policy that starts from `memory`."""
        device = self.losses.device
        exits = torch.zeros(len(self.features[0]), dtype=torch.long, device=device)
        alive = torch.ones(len(exits), dtype=torch.bool, device=device)
        for t, features in enumerate(self.features[:-1]):
            going, memory = policy.goes_on(t, features, memory)
            alive &= going
            exits += alive
        return exits

    def loss_at(self, exits: Tensor) -> Tensor:
        """Pick each sample's loss (..., samples) at its own exit, for one set of `exits` (..., samples) or several."""
        return self.losses.T.gather(0, torch.atleast_2d(exits)).view(exits.shape)


@dataclass(frozen=True)
class JointTrace(Trace):
    """The trace of samples that the model reads in several rows, which may leave at different exits.

    `features` and exits are those of the rows, and `losses` those of samples whose rows all leave together. For the
    others, `judge(logits, exits, samples)` gives the losses of those `samples`, whose positions left at those `exits`.
    """

    logits: Sequence[Ragged]
    judge: Callable[[Ragged, Indices, Indices], Tensor]

    def __post_init__(self) -> None:
        """Skip the check of shapes, since there are more rows than samples."""

    def subset(self, kept: Sequence[int]) -> "JointTrace":
        features = [self.features[t] for t in kept]
        logits = [self.logits[t] for t in kept]
        return JointTrace(self.losses[:, list(kept)], features, self.costs[list(kept)], logits, self.judge)

    def loss_at(self, exits: Tensor) -> Tensor:
        if exits.ndim > 1:
            return torch.stack([self.loss_at(each) for each in exits])
        layout = self.logits[0]
        owners = torch.from_numpy(layout.owners[layout.opens])
        deepest = torch.zeros(len(self), dtype=torch.long).scatter_reduce(0, owners, exits, "amax")
        losses = super().loss_at(deepest)
        mixed = owners[exits != deepest[owners]].unique_consecutive().numpy()
        if len(mixed):
            logits, taken = self.served(exits, mixed)
            losses[mixed] = self.judge(logits, taken, mixed)
        return losses

    def served(self, exits: Tensor, samples: Indices) -> tuple[Ragged, Indices]:
        """Give the logits of `samples` if their rows leave at `exits` (rows,), and each position's exit."""
        layout = self.logits[0]
        places = layout.places(samples)
        taken = exits.numpy()[layout.rows[places]]
        values = torch.from_numpy(self._stacked[taken, places])
        return Ragged(values, layout.sizes[samples], layout.opens[places]), taken

    @cached_property
    def _stacked(self) -> np.ndarray:
        return np.stack([each.values for each in self.logits])


def losses_and_features(
    model: Staged, inputs: Nest, targets: Nest, loss: Loss, device: str | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Compute one batch's losses (rows, exits) and each exit's features, moved to `device` if one is given."""
    losses = []
    features = []
    for output, seen in unroll(model, inputs):
        # Used or copied at once, since a later stage may work in place.
        losses.append(loss(output, targets).to(device))
        features.append(seen.to(device, copy=True))
    return torch.stack(losses, dim=-1), features
