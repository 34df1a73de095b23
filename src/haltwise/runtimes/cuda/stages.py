"""Each model's stages in the fastest form that gives its answers: packed or padded, in half precision or in its own."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from haltwise.core.staged import Staged, State
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.preprocessing import Preprocessor, TextPreprocessor
from haltwise.inference.progress import log
from haltwise.models.attached import Attached
from haltwise.models.cut import Cut, difference, rounding
from haltwise.models.inputs import Inputs, device_of, float_type, rows_in
from haltwise.models.packing import MASK, Packed
from haltwise.runtimes.cuda.buckets import Buckets
from haltwise.runtimes.cuda.graphs import Graphs

#: Packing has to be exact, up to this rounding in float32, on a text of at most so many tokens too.
EXACT = 1e-3
LONG = 2048


@dataclass(frozen=True, eq=False)
class Compiled:
    """The stages of `model` for the shapes of its `buckets`. The heads stay the model's own, in float32."""

    model: Attached
    #: The model's own stages, which say what inputs it takes, and in what order.
    cut: Cut
    #: It is called as `Packed` is.
    blocks: Callable[[Sequence[Tensor], int, int, int], tuple[Tensor, Tensor | None, list[Tensor]]]
    buckets: Buckets
    dtype: torch.dtype

    def __str__(self) -> str:
        form = f"{str(self.dtype).removeprefix('torch.')}{' on packed tokens' if self.buckets.packs else ''}"
        return f"{type(self.model.model).__name__} in {form}"

    def takes(self, inputs: Inputs) -> bool:
        """Tell whether `inputs` are like those that the stages were checked on. Any others have to run in torch."""
        if not self.cut.accepts(inputs, on_any_device=True):
            return False
        if not self.buckets.fill:
            return True
        mask = inputs[MASK].numpy(force=True)
        return bool((mask == (np.arange(mask.shape[1]) < mask.sum(1).clip(min=1)[:, None])).all())

    @torch.no_grad()
    def every_exit(self, inputs: Inputs) -> list[Tensor]:
        """Give the logits at every exit as they are served, but without spending a graph on each."""
        device = device_of(inputs)
        staged = Replayed([(self, range(self.model.exits))], Graphs(device, captures=False))
        return [each.to(device) for each in (staged if self.takes(inputs) else self.model)(inputs)]


@dataclass(frozen=True)
class Stage:
    """One model's blocks from the `first` to the `last`, and the head there. It `hands_on` if the model goes on."""

    compiled: Compiled
    first: int
    last: int
    hands_on: bool

    def __call__(self, values: Sequence[Tensor], tokens: int) -> list[Tensor]:
        features, mask, values = self.compiled.blocks(values, self.first, self.last, tokens)
        logits = self.compiled.model.answer_at(self.last, features, mask)
        return [logits.float(), *(values if self.hands_on else ())]

    def __str__(self) -> str:
        return f"{self.compiled} up to {self.compiled.model.taps[self.last].path or 'its output'}"


class Replayed(Staged):
    """Some exits of several models in a row. Each takes one wait, and gives its logits on the host.

    A state's `rows` are the numbers of those that are left. Its `shared` part is the inputs, their lengths, the groups
    that the last stage handed on, and its logits.
    """

    def __init__(self, members: Sequence[tuple[Compiled, Sequence[int]]], graphs: Graphs) -> None:
        self.stages = [
            Stage(compiled, before + 1, exit, exit != kept[-1])
            for compiled, kept in members
            for before, exit in zip([-1, *kept], kept, strict=False)
        ]
        super().__init__(len(self.stages))
        self.graphs = graphs

    def start(self, inputs: Inputs) -> State:
        rows = rows_in(inputs)
        has_lengths = any(stage.compiled.buckets.fill for stage in self.stages)
        lengths = inputs[MASK].numpy(force=True).sum(1) if has_lengths else np.ones(rows, int)
        return State(torch.arange(rows), (inputs, lengths, [], None))

    def step(self, t: int, state: State) -> State:
        inputs, lengths, groups, _ = state.shared
        rows = state.rows.numpy()
        stage = self.stages[t]
        buckets = stage.compiled.buckets
        inputs = {name: inputs[name] for name in stage.compiled.cut.signature}
        started = []
        for group in buckets.survivors(groups, rows) if stage.first else buckets.split(inputs, lengths, rows):
            tokens = buckets.tokens(lengths[group.rows])
            logits, *values = self.graphs.run(stage, tokens, partial(stage, tokens=tokens), group.values)
            started.append((group._replace(values=values), logits))
        groups, results = zip(*started, strict=True)

        shape = list(logits.shape[1:])
        if len(shape) > 1 and buckets.fill:  # An answer for each token, of which groups have different numbers.
            shape[0] = inputs[MASK].shape[1]
        output = np.zeros((len(rows), *shape), np.float32)
        for group, logits in zip(groups, self.graphs.fetch(results), strict=True):
            own = logits.numpy()[: len(group.rows), : shape[0]]
            output[rows.searchsorted(group.rows), : own.shape[1]] = own
        return State(state.rows, (inputs, lengths, groups, torch.from_numpy(output)))

    def read(self, t: int, state: State) -> Tensor:
        logits: Tensor = state.shared[-1]
        return logits


@torch.inference_mode(False)
@torch.no_grad()
def compile_model(model: Attached, example: Inputs, preprocessor: Preprocessor, may_round: bool = True) -> Compiled:
    """Compile `model` in the fastest form whose logits on `example` are the original's."""
    name = type(model.model).__name__
    cut = model.cut_for(example)
    if cut is None:
        raise HaltwiseError(f"{name} cannot be cut into stages. Use --runtime torch.")
    example = {name: example[name] for name in cut.signature}
    own = float_type(model.model)
    half = torch.float16 if may_round and own == torch.float32 else own
    buckets = _buckets(cut, example, preprocessor)

    def packed(dtype: torch.dtype) -> Compiled:
        blocks = Packed(_copy(model.model, dtype), model.taps, list(example))
        return Compiled(model, cut, blocks, replace(buckets, packs=True), dtype)

    def padded(dtype: torch.dtype) -> Compiled:
        stages = cut
        if dtype != own:
            three = {name: _cast(value, dtype) for name, value in model.three_rows(example).items()}
            stages = Cut(_copy(model.model, dtype), model.taps, three, model.padding, trims=False)
        return Compiled(model, cut, partial(_padded, model, stages), buckets, dtype)

    def checked(form: Callable[[torch.dtype], Compiled], dtype: torch.dtype, *batches: Inputs) -> Compiled | None:
        allowed = EXACT if dtype == torch.float32 else rounding(dtype, device_of(example))
        try:
            compiled = form(dtype)
            if all(gap <= allowed for batch in batches for gap in _gaps(compiled, batch)):
                return compiled
        except Exception as error:  # The user's code may fail in any way on what it was not written for.
            log.debug("%s cannot run %s in %s: %s", name, form.__name__, dtype, first_line(error))
        return None

    packs = buckets.fill and checked(packed, own, example, _long(example, buckets))
    compiled = (packs and checked(packed, half, example)) or (half != own and checked(padded, half, example))
    return compiled or packs or padded(own)


def _buckets(cut: Cut, example: Inputs, preprocessor: Preprocessor) -> Buckets:
    """Choose the shapes in which a model runs.

    Lengths may change only for texts that the model was seen to answer alike with padding on the right.
    """
    if not (isinstance(preprocessor, TextPreprocessor) and preprocessor.padding == "right" and MASK in cut.ragged):
        return Buckets()
    shortest, longest = cut.signature[MASK][2][1]
    fill = {name: preprocessor.fill.get(name) or 0 for name in cut.ragged}
    return Buckets(fill, shortest, int(min(longest, preprocessor.max_length)))


def _padded(
    model: Attached, cut: Cut, values: Sequence[Tensor], first: int, last: int, tokens: int
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """Run exported stages as `Packed` runs its own. After the first stage, the last of the `values` is any mask."""
    if first:
        mask = values[-1] if model.padding else None
        values = values[:-1] if model.padding else values
    else:
        mask = model.padding.mask(dict(zip(cut.signature, values, strict=True))) if model.padding else None
        values = [value.to(dtype) for value, (dtype, _, _) in zip(values, cut.signature.values(), strict=True)]
    for step in cut.steps[first : last + 1]:
        values = step(*values)
    return cut.taps[last].arrange(values[0]), mask, [*values] if mask is None else [*values, mask]


def _copy(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Copy `model` with its weights in `dtype`. Those that are so already are shared."""
    weights = {id(each): each for each in model.state_dict(keep_vars=True).values() if isinstance(each, Tensor)}
    for key, weight in weights.items():
        if (cast := _cast(weight, dtype)) is not weight:
            weights[key] = nn.Parameter(cast, requires_grad=False) if isinstance(weight, nn.Parameter) else cast
    return deepcopy(model, weights).eval()


def _cast(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if value.is_floating_point() else value


def _long(example: Inputs, buckets: Buckets) -> Inputs:
    """Repeat one text up to the model's limit, since local attention shows only in long texts."""
    real = example[MASK][0].nonzero()[:, 0]
    columns = real[torch.arange(min(buckets.longest, LONG)) % len(real)]
    return {name: value[:1, columns] if name in buckets.fill else value[:1] for name, value in example.items()}


def _gaps(compiled: Compiled, inputs: Inputs) -> Iterator[float]:
    """Measure how far each exit's logits are from the original's, at real tokens."""
    for expected, found in zip(compiled.model.eager()(inputs), compiled.every_exit(inputs), strict=True):
        real = inputs[MASK] != 0 if expected.ndim > 2 and MASK in inputs else slice(None)
        yield difference(expected[real], found[real])
