"""What the models of the papers' tasks share: a network that haltwise trained, and perhaps a copy after Stage I."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from haltwise.core.staged import Staged
from haltwise.runtimes.base import Torch
from haltwise.storage.formats import Parts, Saved
from haltwise.tasks.fitted import Model

#: The part of a saved model that holds the copy. It is empty if there is none.
TUNED = "tuned"


@dataclass(eq=False, repr=False, kw_only=True)
class PaperModel(Model):
    runtime: Torch

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    def network_parts(self, part: str, weights: Callable[[Staged], dict[str, Tensor]] = nn.Module.state_dict) -> Parts:
        """Gather the `weights` to save: the original network's under the name `part`, and those of its tuned copy."""
        return {part: weights(self.original), TUNED: {} if self.exiting is self.original else weights(self.exiting)}

    @classmethod
    def from_parts(cls, saved: Saved, part: str, load: Callable[[str], Staged], **fields: Any) -> Self:
        """Rebuild a model that saved its `network_parts`. `load` makes a network from the name of a part."""
        original = load(part)
        exiting = load(TUNED) if saved.part(TUNED) else original
        settings = saved.settings
        return cls(
            original=original, exiting=exiting, reference=settings["reference"], costs=settings["costs"], **fields
        )
