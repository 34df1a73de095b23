"""Finding where a model can take exits, by watching it run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from haltwise.core.modules import evaluating
from haltwise.core.staged import take_rows
from haltwise.inference.errors import HaltwiseError, first_line, suggest
from haltwise.models.inputs import Inputs, call, check_output, device_of, main_tensor, rows_in

MAX_BLOCKS = 24
#: An exit with less than this share of the work still ahead has nothing to save.
MIN_WORK_LEFT = 0.02
#: What a head reads of a sequence beside its mean: the first or last token, the maximum, or a mean by position.
#: With "none", it answers for every token.
Pooling = Literal["first", "last", "max", "weighted", "none"]
CHANNELS_FIRST = (nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm)


@dataclass(frozen=True)
class Tap:
    """A place to read from: the module `path` ("" is the model's own output) and how its output is laid out."""

    path: str
    kind: Literal["vector", "tokens", "map"]
    #: One row, as heads get it: (width,), (length, width) or (width, *space).
    shape: tuple[int, ...]
    batch_axis: int
    channels_last: bool
    #: The multiply-adds that one row has taken by this point.
    work: int
    #: Whether to read probabilities as their logarithms.
    logarithm: bool = False
    pooling: Pooling = "first"

    def arrange(self, output: Tensor) -> Tensor:
        """Rearrange the module's output to (rows, *shape)."""
        if output.is_nested:  # The fast path of nn.TransformerEncoder strips the padding.
            output = output.to_padded_tensor(0.0)
        if self.logarithm:
            output = output.clamp(min=torch.finfo(output.dtype).tiny).log()
        if self.batch_axis:
            output = output.movedim(self.batch_axis, 0)
        return output.movedim(-1, 1) if self.kind == "map" and self.channels_last else output


def at_full_depth(tap: Tap, taps: Sequence[Tap]) -> bool:
    return tap.work >= (1 - MIN_WORK_LEFT) * taps[-1].work


@dataclass
class Call:
    """One call of one module during a forward pass."""

    path: str
    module: nn.Module
    children: list["Call"] = field(default_factory=list)
    input_id: int | None = None
    #: Of the output; empty unless that is a floating-point tensor.
    shape: tuple[int, ...] = ()
    channels_last: bool = True
    work: int = 0

    @property
    def matrices(self) -> int:
        return sum(parameter.ndim > 1 for parameter in self.module.parameters())

    def walk(self) -> Iterator["Call"]:
        """Yield this call and all within it, in the order in which they returned."""
        for child in self.children:
            yield from child.walk()
        yield self


def find_taps(model: nn.Module, inputs: Inputs, blocks: Sequence[str] | None, replaces_head: bool = False) -> list[Tap]:
    """Place a tap after each block, named or found, and a last one on the model's output."""
    # Two batch sizes tell the batch axis from an axis that happens to have its length.
    index = torch.arange(3, device=device_of(inputs)) % rows_in(inputs)
    root = _watch(model, take_rows(inputs, index[:2]))
    other = _watch(model, take_rows(inputs, index))
    other_shapes = {call.path: call.shape for call in other.walk()}

    def tap(call: Call) -> Tap | None:
        return _describe(call, other_shapes.get(call.path, ()))

    if (output := tap(root)) is None:
        raise HaltwiseError(
            f"Expected the model to return a floating-point tensor with one row per sample, but two samples gave the "
            f"shape {root.shape}. Wrap it to return one."
        )
    if blocks is None:
        every = [each for each in map(tap, _merge(_blocks(root, root.matrices), root)) if each]
        every = [each for each in every if not _is_transposed(each, inputs)]
        found = [each for each in every if each.work <= (1 - MIN_WORK_LEFT) * output.work]
        if replaces_head and output.kind == "vector":
            # Scores for other classes can be poor features, so a new head gets the last block's too.
            found += [each for each in every[len(found) :] if each.kind != "vector"][-1:]
        if not found:
            raise HaltwiseError(
                f"Found no block in {type(model).__name__} with work left after it. Name the submodules after which "
                f"to exit with blocks=[...] (--blocks); it has {[call.path for call in root.children][:12]}."
            )
        spread = torch.linspace(0, len(found) - 1, min(len(found), MAX_BLOCKS)).round().long().tolist()
        return [*(found[index] for index in spread), output]
    named = _named_calls(root, blocks)
    if unusable := [call.path for call in named if tap(call) is None]:
        raise HaltwiseError(f"Block {unusable[0]!r} does not return floats with one row per sample. Name another.")
    return [*filter(None, map(tap, named)), output]


def _is_transposed(tap: Tap, inputs: Inputs) -> bool:
    """Check if a tap's width is really the length of the text, as in SqueezeBERT. No head fits every length."""
    length = inputs["input_ids"].shape[-1] if "input_ids" in inputs else None
    return tap.kind == "tokens" and tap.shape[0] != tap.shape[1] == length


def _watch(model: nn.Module, inputs: Inputs) -> Call:
    """Run the model once, and return the tree of its calls."""
    paths = {module: path for path, module in model.named_modules()}
    stack = [Call("", model)]
    seen = []
    work = 0
    width = 0
    channels_last = True

    def enter(module: nn.Module, args: object) -> None:
        seen.append(main_tensor(args))  # Held, so that no id is used twice.
        stack.append(Call(paths[module], module, input_id=None if seen[-1] is None else id(seen[-1])))
        stack[-2].children.append(stack[-1])

    def leave(module: nn.Module, args: object, output: object) -> None:
        nonlocal work, width, channels_last
        done = stack.pop()
        tensor = main_tensor(output)
        if tensor is not None and tensor.is_floating_point() and tensor.ndim > 1:
            done.shape = tuple((tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor).shape)
            weights = [] if done.children else list(module.parameters())
            if weights:
                # The last layer with weights says which axis holds the channels, until a permutation moves them.
                channels_last = not isinstance(module, CHANNELS_FIRST)
                width = done.shape[-1 if channels_last else 1]
            if not isinstance(module, nn.Embedding) and weights:
                work += tensor.numel() // width * sum(weight.numel() for weight in weights if weight.ndim > 1)
            first = done.shape[1] == width
            last = done.shape[-1] == width
            if first != last:
                done.channels_last = last
            else:
                done.channels_last = channels_last if first else tensor.ndim == 3
        done.work = work

    with ExitStack() as hooks, evaluating(model):
        for module in paths:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
        try:
            output = call(model, inputs)
        except Exception as error:
            shapes = {name: (tuple(value.shape), value.dtype) for name, value in inputs.items()}
            raise HaltwiseError(
                f"The model failed on the inputs {shapes} with {first_line(error)}. Give it the inputs it takes."
            ) from error
    if not stack[0].children:
        raise HaltwiseError("A TorchScript model cannot take exits. Pass the nn.Module that it was made from.")
    check_output(output)
    return stack[0].children[0]


def _blocks(parent: Call, matrices: int) -> Iterator[Call]:
    """Yield the calls that make up the trunk: containers are opened, and layers such as a residual block kept whole."""
    kinds = Counter(type(child.module) for child in parent.children)
    for child in parent.children:
        wrapper = kinds[type(child.module)] == 1 and child.matrices > matrices / 2 and not _is_block(child)
        if child.children and (isinstance(child.module, nn.Sequential) or wrapper or _holds_stack(child)):
            yield from _blocks(child, matrices)
        else:
            yield child


def _is_block(call: Call) -> bool:
    return any(word in type(call.module).__name__ for word in ("Block", "Layer", "Bottleneck", "Embed"))


def _holds_stack(outer: Call) -> bool:
    """Check if numbered blocks of one class run one after the other, and not side by side, anywhere in a call."""
    for parent in outer.walk():
        blocks = [child for child in parent.children if child.path[-1].isdigit() and child.matrices > 1]
        for a, b in pairwise(blocks):
            if type(a.module) is type(b.module) and (a.input_id is None or a.input_id != b.input_id):
                return True
    return False


def _merge(calls: Iterator[Call], root: Call) -> list[Call]:
    """End each block after the normalisation, activation and pooling that follow it."""
    times_called = Counter(call.path for call in root.walk())
    blocks: list[Call] = []
    for item in calls:
        # A lookup straight after another, as with positions after words, is only half of the embedding.
        lookup = isinstance(item.module, nn.Embedding) and bool(blocks)
        if item.matrices and not lookup:
            blocks.append(item)
        elif blocks and not lookup and times_called[item.path] == 1:
            before = blocks[-1].shape
            if len(item.shape) == len(before) and item.shape[:1] == before[:1]:
                blocks[-1] = item
    return blocks


def _named_calls(root: Call, names: Sequence[str]) -> list[Call]:
    calls = list(root.walk())[:-1]
    paths = [call.path for call in calls]
    if isinstance(names, str):
        raise HaltwiseError(f"Expected a list of block names, such as {paths[-3:-1]}, but got {names!r}.")
    for name in names:
        if name not in paths:
            advice = (
                suggest(name, paths)
                or f" Its blocks include {[call.path for call in _blocks(root, root.matrices)][:12]}."
            )
            raise HaltwiseError(f"The model runs no submodule named {name!r}.{advice}")
    # A module that runs several times is tapped as often as it is named.
    return [call for k, call in enumerate(calls) if paths[:k].count(call.path) < names.count(call.path)]


def _describe(call: Call, other_shape: tuple[int, ...]) -> Tap | None:
    """Make the tap for a call seen with two rows, given its shape with three. Give None if no axis holds the rows."""
    sizes = list(zip(call.shape, other_shape, strict=False))
    if (2, 3) not in sizes:
        return None
    batch_axis = sizes.index((2, 3))
    row = [size for axis, size in enumerate(call.shape) if axis != batch_axis]
    kind: Literal["vector", "tokens", "map"] = "map"
    if len(row) == 1:
        kind = "vector"
    elif call.channels_last and len(row) == 2:
        kind = "tokens"
    elif call.channels_last:
        row = [row[-1], *row[:-1]]
    if len(row) > 4:
        return None
    return Tap(call.path, kind, tuple(row), batch_axis, call.channels_last, call.work // 2)
