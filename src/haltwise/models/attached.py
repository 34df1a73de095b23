"""An unmodified model, seen as a staged one."""

import threading
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.modules import child
from haltwise.core.staged import Staged, State, take_rows
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.models.blocks import Tap, find_taps
from haltwise.models.cut import CannotCut, CouplesRows, Cut, Hooked
from haltwise.models.heads import DenseHead, Head
from haltwise.models.inputs import Inputs, Padding, device_of, name_inputs, positional_names, rows_in

#: Each new set of input names, types, devices or fixed sizes is exported afresh, up to this many times.
MAX_CUTS = 4
#: torch.export keeps its state in globals.
_EXPORTING = threading.RLock()


def attach(
    model: nn.Module,
    example: object,
    outputs: int | None = None,
    *,
    blocks: Sequence[str] | None = None,
    hidden: int = 0,
    dense: bool = False,
) -> "Attached":
    """Give `model` an untrained exit after each block. The model itself is not changed.

    `example` is a small batch: a tensor, a tuple of positional tensors or a mapping of keyword tensors. The last exit
    is the model's own output, and the others answer in its shape. With `outputs`, the last exit too is a new head, of
    that size. `blocks` names the submodules to exit after, when the ones found do not suit. `hidden` gives each head
    a hidden layer of that width, and `dense` makes it answer at every pixel or token.
    """
    if not isinstance(model, nn.Module):
        raise HaltwiseError(f"Expected a torch.nn.Module to attach exits to, but got {type(model).__name__}.")
    inputs = name_inputs(example, positional_names(model))
    if rows_in(inputs) == 0:
        raise HaltwiseError("Expected an example with at least one row, but it is empty.")
    taps = find_taps(model, inputs, blocks, replaces_head=outputs is not None)
    own = taps[-1]
    if outputs is None and own.kind != "vector" and not dense:
        raise HaltwiseError(
            f"Expected the model to return (rows, outputs), but one row has the shape {own.shape}. Pass outputs=N to "
            "add a final head, or dense=True for an answer at every position."
        )
    size = outputs or own.shape[0 if own.kind == "map" else -1]
    odd = [tap.path for tap in taps if tap.kind != own.kind]
    if dense and odd:
        raise HaltwiseError(f"Dense exits need blocks laid out like the output, but {odd} are not. Name the others.")
    read = taps if outputs else taps[:-1]
    heads = [DenseHead(tap, size) if dense else Head(tap, size, hidden) for tap in read]
    return Attached(model, taps, heads, inputs)


class Attached(Staged):
    """`model` with an exit after each of its `blocks`, answered by `heads`, and a last exit at its output.

    In train mode, or with gradients on, the model's own forward pass runs, paused at each block by a hook. Otherwise
    exported stages do, which rows can leave; they are made on first use and checked against the model.
    """

    def __init__(self, model: nn.Module, taps: Sequence[Tap], heads: Sequence[nn.Module], example: Inputs) -> None:
        super().__init__(len(taps))
        self.model = model
        self.taps = list(taps)
        self.heads = nn.ModuleList(heads).to(device_of(example)).train(model.training)
        self.training = model.training
        self.names = positional_names(model)
        self.padding = Padding.find(model, example)
        self.costs = [(tap.work + 1) / (taps[-1].work + 1) for tap in taps]
        self.dense = any(isinstance(head, DenseHead) for head in heads) or taps[0].pooling == "none"
        #: How the output's size relates to the input's, for dense exits to answer at that size.
        self.scale = [out / size for out, size in zip(taps[-1].shape[1:], _space(example), strict=False)]
        self.cuts: list[Cut] = []
        #: Why the model runs through hooks, once cutting it has failed.
        self.obstacle: str | None = None
        self.couples_rows = False

    @property
    def blocks(self) -> list[str]:
        return [tap.path for tap in self.taps[:-1]]

    @property
    def hidden(self) -> int:
        layer = getattr(self.heads[0], "hidden", None) if self.heads else None
        return layer.out_features if layer else 0

    def eager(self) -> "Attached":
        """Make a view of this model and its heads that always runs the model's own code."""
        other = copy(self)
        other.cuts = []
        other.obstacle = "it was asked not to be"
        return other

    def strip(self) -> nn.Module:
        """Return the plain model, with whatever it has learned and without its heads."""
        return self.model

    def start(self, inputs: object) -> State:
        inputs = name_inputs(inputs, self.names)
        return self.begin(inputs, self.mask(inputs))

    def mask(self, inputs: Inputs) -> Tensor | None:
        """Mark the real tokens (rows, length). Give None if nothing is padded, which spares the heads work."""
        mask = self.padding.mask(inputs) if self.padding else None
        return None if mask is not None and mask.is_cpu and mask.all() else mask

    def begin(self, inputs: Inputs, mask: Tensor | None) -> State:
        cut = None if self.training or torch.is_grad_enabled() else self.cut_for(inputs)
        state = (cut or Hooked(self.model, self.taps)).start(inputs, mask)
        if self.dense:
            size = [round(size * scale) for size, scale in zip(_space(inputs), self.scale, strict=False)]
            return state._replace(shared=(*state.shared, size))
        return state

    def step(self, t: int, state: State) -> State:
        stepped: State = state.shared[0].step(t, state)
        return stepped

    def read(self, t: int, state: State) -> Tensor:
        output = self.answer_at(t, *self.features(t, state))
        if self.dense and self.taps[t].kind == "map" and not self.training and t < len(self.heads):
            mode = ("linear", "bilinear", "trilinear")[output.ndim - 3]
            return F.interpolate(output, size=state.shared[-1], mode=mode)
        return output

    def answer_at(self, t: int, features: Tensor, mask: Tensor | None) -> Tensor:
        """Give the logits of exit `t` for its `features`, which may come from another runtime."""
        head = child(self, "heads", str(t))
        logits: Tensor = features if head is None else head(features, mask)
        return logits

    def features(self, t: int, state: State) -> tuple[Tensor, Tensor | None]:
        """Read what block `t` returned, rows first, and the mask of real tokens if there is one."""
        read: tuple[Tensor, Tensor | None] = state.shared[0].read(t, state)
        return read

    def tapped(self, inputs: object) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Run the model, and yield the `features` at every exit in turn."""
        state = self.start(inputs)
        for t in range(self.exits):
            state = self.step(t, state)
            yield self.features(t, state)

    def cut_for(self, inputs: Inputs) -> Cut | None:
        """Find or export stages for inputs like these. Give None if the model has to run through hooks."""
        for cut in self.cuts:
            if cut.accepts(inputs):
                return cut
        if self.obstacle is not None:
            return None
        with _EXPORTING:  # Another thread may have made them while this one waited.
            return next((cut for cut in self.cuts if cut.accepts(inputs)), None) or self._cut(inputs)

    def _cut(self, inputs: Inputs) -> Cut | None:
        try:
            if len(self.cuts) == MAX_CUTS:
                raise CannotCut(f"its inputs came in more than {MAX_CUTS} shapes, each of which needs its own stages")
            pooled = not self.dense and (len(self.heads) == self.exits or self.taps[-1].kind == "vector")
            with torch.inference_mode(False), torch.autocast(device_of(inputs).type, enabled=False):
                self.cuts.append(Cut(self.model, self.taps, self.three_rows(inputs), self.padding, trims=pooled))
        except CannotCut as obstacle:
            self.obstacle = str(obstacle)
            self.couples_rows = isinstance(obstacle, CouplesRows)
            warn(
                f"The model cannot be cut into stages, because {obstacle}. It runs through hooks instead: rows cannot "
                "leave a batch, so a batch takes as long as its slowest row. Batches of one lose nothing."
            )
            return None
        return self.cuts[-1] if self.cuts[-1].accepts(inputs) else None

    def three_rows(self, inputs: Inputs) -> Inputs:
        """Pick three rows to export and check on: distinct if possible, and with the most padded one among them."""
        first = next(iter(inputs.values()))
        index = torch.arange(3, device=first.device) % len(first)
        mask = self.padding.mask(inputs) if self.padding else None
        if mask is not None and mask.sum(1).argmin() > 2:
            index[2] = mask.sum(1).argmin()
        rows: Inputs = take_rows(inputs, index)
        for name, value in rows.items():
            if value.is_floating_point() and "mask" not in name:
                value[len(first) :] *= 0.5
        return rows

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Moving a module replaces its buffers, and the stages would go on using the old ones.
        before = list(self.model.buffers())
        nn.Module._apply(self, fn, recurse)
        if any(old is not new for old, new in zip(before, self.model.buffers(), strict=True)):
            self.cuts = []
        return self

    def __getstate__(self) -> dict[str, object]:
        return {**nn.Module.__getstate__(self), "cuts": []}


def _space(inputs: Inputs) -> tuple[int, ...]:
    return tuple(next(iter(inputs.values())).shape[2:])
