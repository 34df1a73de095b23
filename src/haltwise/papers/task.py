"""What the papers' tasks share in `fit` and `evaluate`: options, the ranking of stop rules, and quality in dB."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import ClassVar

from torch import Tensor
from torch.utils._pytree import tree_leaves

from haltwise.core.processes import Processes
from haltwise.core.staged import Nest, Staged
from haltwise.core.trace import Trace
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.metrics import DECIBEL_GAP, Metric
from haltwise.runtimes.base import Torch
from haltwise.selection.calibration import Ledger, short_hashes
from haltwise.selection.search import Search, blank_policy
from haltwise.selection.shortlist import Shortlist
from haltwise.stopping.rules import Rule
from haltwise.tasks.base import Data, F, O, Options, Quality, Task, Trained
from haltwise.tasks.fitted import Model
from haltwise.tasks.held_out import HeldOut


@dataclass(frozen=True, kw_only=True)
class PaperOptions(Options):
    methods: ClassVar[tuple[str, ...]] = ("joint", "oracle")
    loss = DECIBEL_GAP
    #: An epoch is a number of batches, since noise, patches and few-shot tasks are drawn afresh for each.
    batches_per_epoch: ClassVar[int] = 500

    tolerance: float = 0.1
    train: str = "joint"
    epochs: float = 2

    def batches(self, share: float = 1) -> int:
        """Count the training batches in that `share` of the epochs."""
        return math.ceil(self.batches_per_epoch * self.epochs * share)

    def check_steps(self, steps: int) -> None:
        self.check_positive(Integral, "steps")
        if steps < 2:
            raise HaltwiseError(f"Expected at least 2 steps, to have a choice of where to stop, but got {steps}.")


class PaperTask(Task[O, Data, F]):
    def rank(
        self,
        families: Sequence[Sequence[Rule]],
        network: Staged,
        plain: Trace,
        gaps: Trace,
        runtime: Torch,
        batches: Sequence[Nest],
        samples: int,
    ) -> tuple[Shortlist, Sequence[float]]:
        """Time `network` on `batches`, and return the rules worth testing on `samples` units and each exit's cost.

        Both traces are of tuning data. `plain` is that of `network`. `gaps` is that of the network with the exits, up
        to the reference's exit, with losses counted from the reference's.
        """
        last = gaps.exits - 1
        profile = runtime.profile(network, batches, len(tree_leaves(batches[0])[0]), [blank_policy(plain)])
        profile = Processes.join(runtime.device).broadcast(profile)
        shortlist = Search(gaps, profile, self.options.limit(), samples).shortlist(families, plain.against(plain, last))
        # A denoiser's profile is of batches of tiles, and the user's batches are of photos.
        return replace(shortlist, batch_size=self.options.batch_size), profile.shares(last)

    def trained(self, held_out: HeldOut[Model], shortlist: Shortlist, learned: Sequence[bytes]) -> Trained:
        """Make the result of `train`, for a model that trained or tuned on the inputs whose hashes are `learned`."""
        return Trained(held_out, shortlist, Ledger(short_hashes(learned)), self.options.limit())

    def refuse_unused_noise(self, option: str, noisy: str, are_given: Iterable[object]) -> None:
        """Refuse an `option` that simulates `noisy` inputs, if every set of data has them already."""
        if getattr(self.options, option) is not None and all(are_given):
            raise HaltwiseError(f"Expected either {noisy} or --{option} to simulate them, but got both. Leave one out.")


def quality_in_decibels(
    metric: Metric, scores: Sequence[float], lost: Tensor, tolerance: float, exits: Tensor, figures: Json, note: str
) -> Quality:
    """Sum up the dB that each sample `lost`. `scores` are the served model's, the reference's and the truncation's."""
    adaptive, reference, truncated = scores
    return Quality(
        metric=metric,
        adaptive=adaptive,
        reference=reference,
        truncated=truncated,
        changed=float((lost.abs() > tolerance).double().mean()),
        exits=exits,
        samples=len(lost),
        gap=float(lost.clamp(max=1).mean()),
        loss=DECIBEL_GAP,
        figures={"uncapped_gap": float(lost.mean()), **figures},
        note=note,
    )
