"""The reference's hidden states as further targets for a student, in a size that does not grow with a text's length."""

import torch
from torch import Tensor

from haltwise.inference.preprocessing import WORD_MASK
from haltwise.models.attached import Attached
from haltwise.models.inputs import Inputs

#: A text's tokens are averaged over so many equal spans, and so many of their channels are kept.
SPANS = 12
CHANNELS = 48


def token_exits(model: Attached, example: Inputs) -> list[int]:
    """Find the exits that read one vector for each token of the input."""
    length = example["input_ids"].shape[1]
    suits = [tap.kind == "tokens" and not tap.batch_axis and tap.shape[0] == length for tap in model.taps]
    # A tagger's own output is laid out as tokens too, but holds logits.
    return [t for t in range(len(model.heads)) if suits[t]]


def in_spans(states: Tensor, inputs: Inputs) -> Tensor:
    """Average `states` (rows, length, width) to (rows, `SPANS` * width). A tagger's stay, as it has targets by word."""
    if WORD_MASK in inputs:
        return states
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).float()[:, None]
    share = SPANS / real.sum(2, keepdim=True).clamp(min=1)
    ends = real.cumsum(2) * share
    spans = torch.arange(SPANS, device=real.device)[:, None]
    overlaps = (ends.minimum(spans + 1) - (ends - real * share).maximum(spans)).clamp(min=0)
    return (overlaps.to(states.dtype) @ states).flatten(1)
