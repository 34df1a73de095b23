"""Two ways to run a model block by block: paused by hooks, or cut into exported stages that rows can leave."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from haltwise.core.modules import evaluating
from haltwise.core.staged import State, take_rows
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.models.blocks import Tap
from haltwise.models.inputs import Inputs, Padding, call, device_of, main_tensor, rows_in
from haltwise.models.stages import Stage, export, size_bounds, split


class CannotCut(Exception):
    """The message completes the sentence "The model cannot be cut into stages, because ..."."""


class CouplesRows(CannotCut):
    """A row's answer depends on the rest of its batch."""


class Hooked:
    """One forward pass of `model`, resumed up to the next tap at each step.

    It works on any model, in train mode too. Rows cannot leave the model's own tensors, so it only remembers which
    are still wanted. A pass that is dropped half way never runs its remaining blocks.
    """

    def __init__(self, model: nn.Module, taps: Sequence[Tap]) -> None:
        self.model = model
        self.taps = taps

    def start(self, inputs: Inputs, mask: Tensor | None) -> State:
        model = self.model  # The pass must not refer to `self`, or it would never be freed.
        self.forward_pass = greenlet(lambda: call(model, inputs))
        return State({"wanted": torch.arange(rows_in(inputs), device=device_of(inputs)), "mask": mask}, (self,))

    def step(self, t: int, state: State) -> State:
        tap = self.taps[t]
        output = main_tensor(self._resume(tap.path) if tap.path else self.forward_pass.switch())
        if output is None or (tap.path and self.forward_pass.dead):
            raise HaltwiseError(
                f"The model did not run block {tap.path!r} on these inputs. Name blocks that always run."
            )
        self.output = tap.arrange(output)
        mask = state.rows["mask"]
        if output.is_nested and mask is not None:
            self.output = F.pad(self.output, (0, 0, 0, mask.shape[1] - self.output.shape[1]))
        return state

    def read(self, t: int, state: State) -> tuple[Tensor, Tensor | None]:
        wanted = state.rows["wanted"]
        features = self.output
        # Indexing also copies, which shields the head's backward pass from the model's later in-place steps.
        if len(wanted) < len(features) or features.requires_grad:
            features = features[wanted]
        return features, state.rows["mask"]

    def _resume(self, path: str) -> object:
        # By id: a paused pass that referred to itself would never be freed.
        own_pass = id(self.forward_pass)

        def pause(module: nn.Module, args: object, output: object) -> None:
            if id(getcurrent()) == own_pass:  # Another thread may be using the model.
                getcurrent().parent.switch(output)  # type: ignore[union-attr]

        # The hook lasts for this step only, so the model is never left with one.
        with self.model.get_submodule(path).register_forward_hook(pause):
            return self.forward_pass.switch()


class CutState(State):
    """`rows` is (values, mask), and `shared` begins with the cut and the stage that made the values."""

    def take(self, index: Tensor) -> State:
        values, mask = self.rows
        cut, stage, *_ = self.shared
        # On a GPU, reading the length back would cost a second wait for the device.
        if cut.trims and mask is not None and mask.is_cpu:
            length = max(needed_length(mask[index]), cut.shortest)
            if length < mask.shape[1]:
                mask = mask[:, :length]
                values = [_shorten(value, axes, length) for value, axes in zip(values, stage.length_axes, strict=True)]
        values = [value.index_select(0, index) for value in values]
        return CutState((values, None if mask is None else mask.index_select(0, index)), self.shared)


class Cut:
    """The stages of `model` for inputs like `example`, which has three rows. They share the model's weights.

    With `trims`, padding that no remaining row needs is dropped too, if the model is seen to ignore it.
    """

    def __init__(
        self, model: nn.Module, taps: Sequence[Tap], example: Inputs, padding: Padding | None, trims: bool
    ) -> None:
        self.taps = [replace(tap, batch_axis=0) for tap in taps]
        self.ragged = _ragged_inputs(example, padding)
        self.trims = False
        self.shortest = 1

        def mask(inputs: Inputs) -> Tensor | None:
            return padding.mask(inputs) if padding else None

        def eager(inputs: Inputs) -> list[Tensor]:
            hooked = Hooked(model, taps)
            with evaluating(model):
                state = hooked.start(inputs, mask(inputs))
                return [_masked(tap, *hooked.read(t, hooked.step(t, state))) for t, tap in enumerate(taps)]

        expected = eager(example)
        alone = take_rows(example, torch.tensor([1], device=device_of(example)))
        if not all(_agree(a[1:2], b) for a, b in zip(expected, eager(alone), strict=True)):
            raise CouplesRows("a row's answer changes with the other rows of its batch")
        try:
            program = export(model, taps, example, self.ragged)
            self.stages: list[Stage] = split(program)
            self.steps: list[Callable[..., tuple[Tensor, ...]]] = [stage.graph.forward for stage in self.stages]
            bounds = size_bounds(program)
            self.signature = {n: (x.dtype, x.device, b) for (n, x), b in zip(example.items(), bounds, strict=True)}
            self._check(example, mask, expected)
        except CannotCut:
            raise
        except Exception as error:
            raise CannotCut(f"torch.export cannot follow it ({first_line(error)})") from error
        self._check_other_lengths(example, mask, eager)
        self.trims = trims and self._may_trim(example, mask(example), expected)

    def accepts(self, inputs: Inputs, on_any_device: bool = False) -> bool:
        if inputs.keys() != self.signature.keys():
            return False
        for name, (dtype, device, bounds) in self.signature.items():
            value = inputs[name]
            if value.dtype != dtype or not (on_any_device or value.device == device) or value.ndim != len(bounds):
                return False
            for size, (low, high) in zip(value.shape, bounds, strict=True):
                if not low <= size <= high:
                    return False
        return True

    def compile(self, **options: Any) -> None:
        self.steps = [torch.compile(stage.graph, **{"dynamic": True, **options}) for stage in self.stages]

    def start(self, inputs: Inputs, mask: Tensor | None) -> State:
        return State(([inputs[name] for name in self.signature], mask), (self, None))

    def step(self, t: int, state: State) -> State:
        values, mask = state.rows
        return CutState((self.steps[t](*values), mask), (self, self.stages[t], *state.shared[2:]))

    def read(self, t: int, state: State) -> tuple[Tensor, Tensor | None]:
        values, mask = state.rows
        return self.taps[t].arrange(values[0]), mask

    def _check(self, inputs: Inputs, mask: Callable[[Inputs], Tensor | None], expected: list[Tensor]) -> None:
        """Compare with the eager model: on one row, and with rows dropped and reordered at every cut."""
        for first, later in (([1], [[0]]), ([0, 1, 2], [[2, 0], [1, 0, 1]])):
            batch = take_rows(inputs, torch.tensor(first, device=device_of(inputs)))
            self._compare(self.start(batch, mask(batch)), first, later, expected)

    @torch.no_grad()
    def _compare(self, state: State, rows: list[int], takes: list[list[int]], expected: list[Tensor]) -> None:
        for t, tap in enumerate(self.taps):
            state = self.step(t, state)
            features = _masked(tap, *self.read(t, state))
            if not _agree(expected[t][rows], features):
                raise CannotCut(f"its exported graph and the model itself disagree at {tap.path or 'the output'!r}")
            index = takes[t % len(takes)]
            state = state.take(torch.tensor(index, device=features.device))
            rows = [rows[i] for i in index]

    def _check_other_lengths(
        self, example: Inputs, mask: Callable[[Inputs], Tensor | None], eager: Callable[[Inputs], list[Tensor]]
    ) -> None:
        # Without the first token rather than the last, which may be one that the model looks for.
        shorter = {name: value[:, 1:] if name in self.ragged else value for name, value in example.items()}
        if self.ragged and self.accepts(shorter):
            try:
                self._compare(self.start(shorter, mask(shorter)), [0, 1, 2], [[0, 1, 2]], eager(shorter))
            except Exception:  # The graph holds for some lengths only: trust the one it was seen at.
                for name in self.ragged:
                    self.signature[name][2][1] = (example[name].shape[1],) * 2

    def _may_trim(self, example: Inputs, mask: Tensor | None, expected: list[Tensor]) -> bool:
        if mask is None or not self.ragged or bool(mask[:, -1].all()):
            return False
        self.shortest = max(self.signature[name][2][1][0] for name in self.ragged)
        self.trims = True
        shortest_row = int(mask.sum(1).argmin())
        try:
            order = [shortest_row, 0, 1]
            batch = take_rows(example, torch.tensor(order, device=mask.device))
            self._compare(self.start(batch, mask[order]), order, [[0]], expected)
        except Exception:
            return False
        return True


def needed_length(mask: Tensor) -> int:
    """Count the positions up to the last real token in any row of `mask` (rows, length)."""
    return int(mask.any(0).cumsum(0).argmax()) + 1


def _ragged_inputs(example: Inputs, padding: Padding | None) -> list[str]:
    """Name the inputs whose second axis is a length that varies from batch to batch."""
    if padding and padding.name in example:
        length = example[padding.name].shape[1]
        return [name for name, value in example.items() if value.ndim > 1 and value.shape[1] == length]
    return [name for name, value in example.items() if value.ndim == 2 and not value.is_floating_point()]


def _shorten(value: Tensor, axes: Sequence[int], length: int) -> Tensor:
    for axis in axes:
        value = value.narrow(axis, 0, length)
    return value


def _masked(tap: Tap, features: Tensor, mask: Tensor | None) -> Tensor:
    """Copy the features with zeros for the padding, where a model may leave anything."""
    if tap.kind == "tokens" and mask is not None and features.shape[1] == mask.shape[1]:
        return features.masked_fill(~mask[..., None], 0)
    return features.clone()


def _agree(expected: Tensor, actual: Tensor) -> bool:
    if expected.ndim == actual.ndim == 3:  # Either may have lost trailing padding.
        length = min(expected.shape[1], actual.shape[1])
        expected = expected[:, :length]
        actual = actual[:, :length]
    return difference(expected, actual) <= rounding(expected.dtype, expected.device)


def difference(expected: Tensor, actual: Tensor) -> float:
    """Measure the distance between two tensors, as a share of the size of the first."""
    if expected.shape != actual.shape:
        return math.inf
    expected = expected.float().nan_to_num(0, 0, 0)
    actual = actual.float().nan_to_num(0, 0, 0)
    return float((expected - actual).norm() / (expected.norm() + 0.01))


def rounding(dtype: torch.dtype, device: torch.device) -> float:
    """Give the `difference` that rounding alone may make to a result of this type on this device."""
    if dtype == torch.bfloat16:
        return 0.1
    # GPUs use reduced precision inside float32 convolutions, and pick their kernels by batch size.
    return 1e-4 if device.type == "cpu" and dtype.itemsize >= 4 else 3e-2
