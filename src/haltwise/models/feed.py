"""Samples as batches that are ready for one model: encoded, named, and of its type on its device."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.preprocessing import WINDOW, Encoder, Rows, Tokens
from haltwise.models.inputs import Inputs, name_inputs, positional_names
from haltwise.models.preprocessors import holds_pixels

T = TypeVar("T")


@dataclass(frozen=True)
class Feed:
    encoder: Encoder
    names: list[str]
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, model: nn.Module, encoder: Encoder, device: torch.device) -> "Feed":
        dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
        return cls(encoder, positional_names(model), device, dtype)

    def place(self, inputs: Any) -> Inputs:
        return {name: self._placed(value) for name, value in name_inputs(inputs, self.names).items()}

    def _placed(self, value: Tensor) -> Tensor:
        dtype = self.dtype if value.is_floating_point() else value.dtype
        return value if value.dtype == dtype and value.device == self.device else value.to(self.device, dtype)

    def batches(self, samples: Samples, size: int, sort: bool = True) -> Iterator[tuple[list[int], Inputs]]:
        """Each batch, with the places of its rows among `samples`. Texts of like length go together if `sort`."""
        for start in range(0, len(samples), WINDOW):
            for rows, inputs in self.encoder_for(samples).batches(samples.items[start : start + WINDOW], size, sort):
                yield [start + row for row in rows], self.place(inputs)

    def some_batches(self, samples: Samples, size: int, rows: int) -> list[Inputs]:
        """Full batches of about `rows` random samples to time, sorted by length within and shuffled between them."""
        chance = random.Random(0)
        count = min(len(samples), max(rows // size, 1) * size)
        chosen = samples.take(chance.sample(range(len(samples)), count))
        batches = [inputs for _, inputs in self.batches(chosen, size)]
        chance.shuffle(batches)
        return batches

    def example(self, samples: Samples) -> Inputs:
        [(_, inputs)] = islice(self.batches(samples.take(range(min(8, len(samples)))), 8, sort=False), 1)
        return inputs

    def encoder_for(self, samples: Samples) -> Encoder:
        fitted = "text" if isinstance(self.encoder, Tokens) else "tensor" if isinstance(self.encoder, Rows) else "image"
        # For a model of images, a text is the name of a file.
        if samples.kind == fitted or (fitted == "image" and (samples.kind == "text" or holds_pixels(samples))):
            return self.encoder
        if samples.kind == "tensor":
            return Rows()
        raise HaltwiseError(f"This model was fitted on {fitted}s, but these data are {samples.kind}s. Pass {fitted}s.")


def answer(model: Callable[[Inputs], T], batch: Inputs, example: Inputs) -> T:
    """`model(batch)`, or an error that sets the batch beside the `example` that the model was fitted on."""
    try:
        return model(batch)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, TypeError, ValueError, HaltwiseError) as error:
        raise HaltwiseError(
            f"The model failed on {_shapes(batch)} with {first_line(error.__cause__ or error)}. It was fitted on "
            f"inputs like {_shapes(example)}: check the names and shapes, and cut over-long sequences."
        ) from error


def _shapes(inputs: Inputs) -> str:
    return ", ".join(f"{name} {tuple(value.shape)} {value.dtype}" for name, value in inputs.items())
