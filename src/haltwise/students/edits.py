"""New texts made from a batch of tokens, on its device and in its shape, so that a captured step can make them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from haltwise.data.augmentation import EDITED
from haltwise.inference.preprocessing import WORD_MASK
from haltwise.models.inputs import Inputs
from haltwise.models.packing import MASK

#: This share of the replacements is any token at all, which teaches words that the data lack.
UNSEEN = 0.2
#: A crop keeps between so much and so much of its text's length on either side of its centre.
CROP_RADIUS = (0.25, 0.6)


def edited(inputs: Inputs, chosen: Tensor, is_word: Tensor, fill: Mapping[str, int]) -> Inputs:
    """Edit the `chosen` rows of `inputs`, which are padded on the right with `fill`, or else with 0.

    Tokens are dropped, replaced or cropped, or a text ends as the row before it does. Of a pair, one side is edited.
    Only tokens whose id `is_word` are touched or brought in, and one of them always stays.
    """
    ids = inputs["input_ids"]
    rows, length = ids.shape

    def uniform(width: int = length) -> Tensor:
        return torch.rand(rows, width, device=ids.device)

    real = inputs[MASK] != 0
    words = real & is_word[ids]
    centre = (words + uniform()).argmax(1, keepdim=True)
    sides = (~words).cumsum(1)
    editable = words & (sides == sides.gather(1, centre)) & chosen[:, None]
    places = torch.arange(length, device=ids.device).expand(rows, -1)
    drops, replaces, splices, crops = map(torch.randint(4, (rows, 1), device=ids.device).eq, range(4))
    some = editable & (uniform() < EDITED)
    ending = editable & splices & (places > centre)

    # A splice takes the other row's tokens from the same places, and a replacement from any.
    donors = places.where(splices, (words + uniform()).argsort(1, descending=True).roll(1, 0))
    has_donor = words.roll(1, 0).gather(1, donors)
    taken = (ending | (some & replaces)) & has_donor
    changed = dict(inputs)
    for name in inputs.keys() & {"input_ids", WORD_MASK}:
        changed[name] = inputs[name].roll(1, 0).gather(1, donors).where(taken, inputs[name])
    anything = torch.randint_like(ids, len(is_word))
    is_unseen = taken & replaces & (uniform() < UNSEEN) & is_word[anything]
    changed["input_ids"] = anything.where(is_unseen, changed["input_ids"])

    radius = editable.sum(1, keepdim=True) * uniform(1).uniform_(*CROP_RADIUS)
    outside = editable & ((places - centre).abs() > radius)
    lost = (some & drops) | (ending & ~has_donor) | (outside & crops)
    return _only(changed, real & (~lost | (places == centre)), fill)


def _only(inputs: Inputs, kept: Tensor, fill: Mapping[str, int]) -> Inputs:
    """Move the `kept` tokens to the start of their rows, and pad the rest."""
    is_padding, order = (~kept).long().sort(dim=1, stable=True)
    return {
        name: values.gather(1, order).masked_fill(is_padding == 1, fill.get(name, 0)) if values.ndim == 2 else values
        for name, values in inputs.items()
    }
