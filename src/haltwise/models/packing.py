"""Running a transformer on packed tokens: one row that holds a whole batch end to end, without padding."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.blocks import Tap
from haltwise.models.cut import CannotCut, Hooked
from haltwise.models.inputs import Inputs, positional_names

MASK = "attention_mask"
#: The name under which transformers knows the attention function.
ATTENTION = "haltwise_packed"


@dataclass(frozen=True)
class Packing:
    """Where the tokens of a right-padded batch lie once they are packed. Nothing here waits for the device."""

    #: Where each row starts, and the last one ends: (rows + 1,).
    offsets: Tensor
    #: Each packed token's row and its position there: (tokens,).
    rows: Tensor
    positions: Tensor
    #: The packed token at each place of the batch: (rows, length). Padding repeats the first, to stay finite.
    places: Tensor

    @classmethod
    def of(cls, mask: Tensor, tokens: int) -> "Packing":
        """Lay out exactly so many `tokens`. Rows that do not fit are cut, and tokens to spare belong to no row."""
        offsets = F.pad(mask.sum(1).cumsum(0), (1, 0)).clamp(max=tokens)
        index = torch.arange(tokens, device=mask.device)
        rows = torch.bucketize(index, offsets[1:-1], right=True)
        places = offsets[:-1, None] + torch.arange(mask.shape[1], device=mask.device)
        positions = (index - offsets[rows]) * (index < offsets[-1:])
        return cls(offsets.int(), rows, positions, places * (places < offsets[1:, None]))

    def pack(self, values: Tensor) -> Tensor:
        """Turn (rows, length, ...) into (1, tokens, ...)."""
        return values[self.rows, self.positions][None]

    def unpack(self, values: Tensor) -> Tensor:
        """Turn (1, tokens, ...) into (rows, length, ...)."""
        return values[0][self.places]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: int | None = None) -> Tensor:
        """Attend within each row, at most `reach` tokens far. Inputs and result are (1, heads, tokens, size)."""
        parts = [each.transpose(1, 2) for each in (query, key, value)]
        length = self.places.shape[1]
        if query.is_cuda and query.itemsize == 2:
            from torch.nn.attention.varlen import varlen_attn

            window: dict[str, Any] = {} if reach is None else {"window_size": (reach, reach)}
            query, key, value = (each[0] for each in parts)
            attended: Any = varlen_attn(query, key, value, self.offsets, self.offsets, length, length, **window)
        else:
            columns = torch.arange(length, device=query.device)
            visible = columns < self.offsets.diff()[:, None, None, None]
            if reach is not None:
                visible = visible & ((columns[:, None] - columns).abs() <= reach)
            query, key, value = (self.unpack(each).transpose(1, 2) for each in parts)
            attended = self.pack(F.scaled_dot_product_attention(query, key, value, visible).transpose(1, 2))[0]
        result: Tensor = attended.transpose(0, 1)[None]
        return result


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Attend as transformers asks. Its sliding window counts the token itself."""
    window = options.get("sliding_window")
    return options["packing"].attend(query, key, value, window and window - 1).transpose(1, 2), None


class Packed:
    """Runs the encoder within `model` on packed tokens, and whatever follows its layers on padded ones.

    It changes `model`, which must be a copy. Whether the answers stay the same is for the caller to check.
    """

    def __init__(self, model: nn.Module, taps: Sequence[Tap], names: Sequence[str]) -> None:
        lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
        layers = max(lists, key=lambda each: sum(map(torch.numel, each.parameters())), default=None)
        owners = [each for each in model.modules() if "input_ids" in positional_names(each)]
        owners = [each for each in owners if any(part is layers for part in each.modules())]
        if not (layers and owners):
            raise CannotCut("it has no stack of layers that reads tokens")
        self.model = model
        self.taps = taps
        self.names = names
        self.layers = list(layers)
        self.encoder = owners[-1]
        # RoBERTa and its kin count positions from the one after that of padding.
        table = getattr(getattr(self.encoder, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        self.first_position = 0 if padding is None else padding + 1
        if hasattr(getattr(self.encoder, "config", None), "_attn_implementation"):
            from transformers import AttentionInterface

            AttentionInterface.register(ATTENTION, _attention)
            self.encoder.config._attn_implementation = ATTENTION  # type: ignore[union-attr]

    def __call__(
        self, values: Sequence[Tensor], first: int, last: int, tokens: int
    ) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """Run the stages from `first` to `last`. Returns the features, their mask, and the `values` for the next stage.

        The values are the padded inputs, of two rows or more, and, after the first stage, the features so far.
        """
        inputs: Inputs = dict(zip(self.names, values, strict=False))
        packing = Packing.of(inputs[MASK], tokens)

        def pack(module: nn.Module, args: Sequence[Any], named: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
            named = dict(zip(positional_names(module), args, strict=False)) | named
            ids = {name: named[name] for name in ("input_ids", "token_type_ids") if named.get(name) is not None}
            own = {MASK: None, "position_ids": packing.positions[None] + self.first_position, "packing": packing}
            return (), named | own | {name: packing.pack(value) for name, value in ids.items()}

        def unpack(module: nn.Module, args: object, output: Any) -> object:
            return (packing.unpack(output[0]), *output[1:]) if isinstance(output, tuple) else packing.unpack(output)

        with ExitStack() as changes:
            changes.enter_context(self.encoder.register_forward_pre_hook(pack, with_kwargs=True))
            changes.enter_context(self.layers[-1].register_forward_hook(unpack))
            # After a tap that is no layer, such as the embeddings, the stage starts from the inputs again.
            if first and (before := self.model.get_submodule(self.taps[first - 1].path)) in self.layers:
                done = self.layers[: self.layers.index(before) + 1]
                hidden = packing.pack(values[-1])
                for layer in done:
                    vars(layer)["forward"] = lambda *args, **named: hidden
                    changes.callback(vars(layer).pop, "forward")
            hooked = Hooked(self.model, self.taps)
            hooked.step(last, hooked.start(inputs, None))
        features = hooked.output
        if len(features) != len(packing.places):
            features = packing.unpack(features)
        return features, inputs[MASK] != 0, [*inputs.values(), features]
