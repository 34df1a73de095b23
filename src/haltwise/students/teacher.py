"""The reference on a GPU, where it is so quick that it answers each batch just as a student learns from it."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import islice

import torch
from torch import Tensor

from haltwise.core.capture import Capturer
from haltwise.core.modules import PRECISIONS
from haltwise.inference.preprocessing import at_positions
from haltwise.models.backbone import Backbone
from haltwise.models.cut import difference, rounding
from haltwise.models.inputs import Inputs
from haltwise.outputs.base import Output
from haltwise.students.networks import cuts_quietly


class Teacher:
    """Runs the model in `backbone` on `device`, as far as its `reference` exit. Its logits are softened by `scale`."""

    def __init__(self, backbone: Backbone, output: Output, reference: int, scale: float, device: torch.device) -> None:
        self.output = output
        self.reference = reference
        self.scale = scale
        self.device = device
        self.example = {name: value.to(device) for name, value in backbone.example.items()}
        self.model = backbone.attached
        if device != backbone.feed.device:
            self.model = deepcopy(self.model).to(device)
            cuts_quietly(self.model, self.example)
        #: The half precision that students learn in. The reference uses it too, unless it fails or drifts there.
        self.precision = Capturer.half_precision(device)
        self.dtype = PRECISIONS[self.precision] if self._bears(self.precision) else None

    @staticmethod
    def suits(device: torch.device) -> bool:
        return Capturer.suits(device)

    def __call__(self, inputs: Inputs) -> Tensor:
        """Give the soft targets of a batch."""
        return self.teach(inputs)[0]

    def teach(self, inputs: Inputs, exits: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Give the soft targets of each row, or of each of a tagger's tokens, and the features at those `exits`."""
        logits, features = self._answer(inputs, exits, self.dtype)
        # One input that overflows must not end the training.
        logits, *features = (each.float().nan_to_num(0, 0, 0) for each in (logits, *features))
        return self.output.soft_targets(logits.flatten(0, -2) * self.scale, None), features

    @torch.no_grad()
    def _answer(self, inputs: Inputs, exits: Sequence[int], dtype: torch.dtype | None) -> tuple[Tensor, list[Tensor]]:
        # Exported stages can be captured, which the model's own code often cannot. None is made within a step.
        model = self.model if any(cut.accepts(inputs) for cut in self.model.cuts) else self.model.eager()
        features = {}
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            for t, (values, mask) in enumerate(islice(model.tapped(inputs), self.reference + 1)):
                if t in exits:
                    features[t] = values.clone()  # A later block may work in place.
                if t == self.reference:
                    logits = model.answer_at(t, values, mask)
        return logits, [features[t] for t in exits]

    def _bears(self, precision: str) -> bool:
        def logits(dtype: torch.dtype | None) -> Tensor:
            answers: Tensor = at_positions(self._answer(self.example, (), dtype)[0], self.example)
            return answers

        expected = logits(None)
        try:
            return difference(expected, logits(PRECISIONS[precision])) <= rounding(torch.bfloat16, self.device)
        except RuntimeError:  # Not all code can mix two types.
            return False
