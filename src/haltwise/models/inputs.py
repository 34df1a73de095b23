"""Calling a foreign model: its inputs by name, its output as one tensor, and its mode left as found."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import CONTEXT

Inputs = dict[str, Tensor]

#: Inputs beyond a `forward`'s named parameters, as in `forward(self, *args)`, are numbered with this prefix.
UNNAMED = "input_"
#: The keys under which a mapping may hold a module's answer, from the likeliest.
ANSWERS = ("logits", "scores", "out", "output", "prediction", "last_hidden_state")


def positional_names(model: nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def float_type(model: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)


def name_inputs(inputs: object, names: list[str]) -> Inputs:
    """Put a tensor, a tuple of positional tensors or a mapping of keyword tensors under the model's own `names`."""
    if isinstance(inputs, Mapping):
        given = inputs
    else:
        values = inputs if isinstance(inputs, tuple | list) else [inputs]
        given = {names[i] if i < len(names) else f"{UNNAMED}{i}": value for i, value in enumerate(values)}
    named = {}
    for name, value in given.items():
        if value is not None:
            named[name] = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    rows = {value.shape[0] if isinstance(value, Tensor) and value.ndim else None for value in named.values()}
    if len(rows) != 1 or None in rows:
        found = {name: tuple(v.shape) if isinstance(v, Tensor) else type(v).__name__ for name, v in named.items()}
        raise HaltwiseError(
            f"Expected input tensors with one row per sample on axis 0, but got {found}. "
            "Fix any other argument in a small wrapper module."
        )
    return named


def rows_in(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def device_of(inputs: Inputs) -> torch.device:
    return next(iter(inputs.values())).device


def call(model: nn.Module, inputs: Inputs) -> object:
    """Call the model on named inputs. Of those in `CONTEXT`, it gets the ones that it names."""
    if not inputs.keys().isdisjoint(CONTEXT):
        own = inspect.signature(model.forward).parameters
        inputs = {name: value for name, value in inputs.items() if name not in CONTEXT or name in own}
    unnamed = [name for name in inputs if name.startswith(UNNAMED) and name.removeprefix(UNNAMED).isdigit()]
    if unnamed and unnamed[0] not in positional_names(model):
        return model(*inputs.values())
    return model(**inputs)


def main_tensor(output: object) -> Tensor | None:
    """Find the answer within a module's output: the one that it names so, or else its first tensor."""
    if isinstance(output, Tensor):
        is_single_logit = output.ndim < 2 and output.is_floating_point()
        return output.reshape(-1, 1) if is_single_logit else output
    if isinstance(output, Mapping):
        output = [*map(output.get, ANSWERS), *output.values()]
    parts = map(main_tensor, output) if isinstance(output, tuple | list) else ()
    return next((part for part in parts if part is not None), None)


def check_output(output: object) -> None:
    if isinstance(output, Mapping) and not any(key in output for key in ANSWERS):
        keys = [key for key, value in output.items() if isinstance(value, Tensor) and value.ndim > 1]
        if len(keys) > 1:
            raise HaltwiseError(f"The model returns {keys}, any of which could be its answer. Name that one 'logits'.")


@dataclass(frozen=True)
class Padding:
    """Where a model's inputs mark padding: the positions at which `inputs[name]` is `value`, or is not."""

    name: str
    value: int = 0
    value_is_padding: bool = True

    def mask(self, inputs: Inputs) -> Tensor | None:
        """Mark the real tokens (rows, length). Give None if the caller left the input out."""
        if self.name not in inputs:
            return None
        return inputs[self.name] != self.value if self.value_is_padding else inputs[self.name] == self.value

    @classmethod
    def find(cls, model: nn.Module, inputs: Inputs) -> "Padding | None":
        sequences = {name: value for name, value in inputs.items() if value.ndim == 2 and name not in CONTEXT}
        for name, value in sequences.items():
            if "mask" in name.lower():
                # torch's own layers flag the padding, as additive masks do; Hugging Face flags the real tokens.
                flags_padding = name != "attention_mask" and (not value[:, 0].any() or bool((value < 0).any()))
                return cls(name, value_is_padding=not (flags_padding or "key_padding" in name))
        ids = [name for name, value in sequences.items() if not value.is_floating_point()]
        embedding = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
        if ids and embedding is not None and embedding.padding_idx is not None:
            return cls(ids[0], embedding.padding_idx)
        return None
