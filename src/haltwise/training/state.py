"""Everything that training changes, and its checkpoint: one safetensors file, with no pickle."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, contiguous_format, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from haltwise.core.modules import PRECISIONS
from haltwise.core.staged import Nest
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.files import replacing
from haltwise.training.recipe import Recipe

FORMAT = "haltwise-checkpoint-1"
Report = dict[str, float]


class TrainingState:
    """The weights, optimisers and schedulers of one run, its best weights so far, and its history."""

    def __init__(self, model: nn.Module, recipe: Recipe, steps: int, device: torch.device) -> None:
        precision = recipe.precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if precision not in PRECISIONS:
            raise HaltwiseError(f"Expected a precision among {list(PRECISIONS)}, but got {precision!r}.")
        self.model = model.to(device)
        self.device = device
        self.dtype = PRECISIONS[precision]
        named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        if not named:
            raise HaltwiseError("Expected parameters to train, but the model has none with requires_grad=True.")
        self.parameters = [parameter for _, parameter in named]
        made = recipe.optimizer(named, recipe.lr)
        self.optimizers = [made] if isinstance(made, Optimizer) else list(made)
        self.schedulers = [recipe.schedule(each, steps) for each in self.optimizers] if recipe.schedule else []
        self.scaler = torch.GradScaler(device.type, enabled=precision == "fp16")
        #: What a checkpoint must share with this run to be a part of it.
        self.identity = {
            "steps": steps,
            "batch_size": recipe.batch_size,
            "lr": recipe.lr,
            "clip": recipe.clip,
            "seed": recipe.seed,
            "precision": precision,
            "optimizer": [type(each).__name__ for each in self.optimizers],
            "schedule": [type(each).__name__ for each in self.schedulers],
        }
        self.history: list[Report] = []
        self.best_score = math.inf
        self.best_weights: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        """The step of the last report."""
        return int(self.history[-1]["step"]) if self.history else 0

    def autocast(self) -> torch.autocast:
        torch.clear_autocast_cache()  # Within the caller's own autocast, torch would keep the first step's weights.
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None)

    def unscale(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)

    def update(self, clip: float | None) -> None:
        """Take one step along the unscaled gradients, and clear them."""
        if clip is not None:
            # torch takes no norm of a sparse gradient.
            dense = [each for each in self.parameters if each.grad is not None and not each.grad.is_sparse]
            nn.utils.clip_grad_norm_(dense, clip)
        for optimizer in self.optimizers:
            if any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"]):
                self.scaler.step(optimizer)
        self.scaler.update()
        self.advance()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def advance(self) -> None:
        """Move the learning rates on by one step."""
        for scheduler in self.schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def record_score(self, score: float) -> None:
        """Take note of the present weights' validation score. Lower is better."""
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(score)
        if score < self.best_score:
            self.best_score = score
            self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.weights().items()}

    def weights(self) -> dict[str, Tensor]:
        """Collect the trainable parameters and the buffers. Frozen ones may be most of a model, and cannot change."""
        return {
            name: tensor.detach()
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        }

    def state_dict(self) -> dict[str, Nest]:
        return {
            "identity": self.identity,
            "weights": self.weights(),
            "parts": [part.state_dict() for part in self._parts()],
            "history": self.history,
            "best": (self.best_score, self.best_weights),
        }

    def load_state_dict(self, state: Mapping[str, Nest], source: object) -> None:
        ours = _outline(self.identity, self.weights())
        theirs = _outline(state["identity"], state["weights"])
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise HaltwiseError(
                    f"{source} belongs to another run: its {name} is {theirs.get(name)}, and this run's is "
                    f"{ours.get(name)}. Resume with the same model and recipe, or use another folder."
                )
        self.model.load_state_dict(state["weights"], strict=False)
        for part, saved in zip(self._parts(), state["parts"], strict=True):
            part.load_state_dict(saved)
        self.history = state["history"]
        self.best_score, self.best_weights = state["best"]

    def _parts(self) -> list[Optimizer | LRScheduler | torch.GradScaler]:
        return [*self.optimizers, *self.schedulers, self.scaler]


def _outline(identity: Mapping[str, Nest], weights: Mapping[str, Tensor]) -> dict[str, Nest]:
    return {**identity, **{f"shape of {name}": tuple(tensor.shape) for name, tensor in weights.items()}}


def write_checkpoint(path: Path, state: Mapping[str, Nest]) -> None:
    tensors: dict[str, Tensor] = {}
    nest = json.dumps(_encode(state, tensors))
    with replacing(path) as scratch:
        save_file(tensors, scratch, metadata={FORMAT: nest})


def read_checkpoint(path: Path) -> dict[str, Nest]:
    try:
        with safe_open(path, framework="pt") as file:
            return dict(_decode(json.loads((file.metadata() or {})[FORMAT]), file))
    except (SafetensorError, OSError, KeyError, ValueError) as error:
        raise HaltwiseError(
            f"Expected a checkpoint of format {FORMAT} in {path}, but could not read one ({first_line(error)}). "
            "Delete the file to start again, or use another folder."
        ) from error


def _encode(node: Nest, tensors: dict[str, Tensor]) -> Nest:
    """Turn `node` into JSON and `tensors`, keeping the tuples and whole-number keys that optimisers rely on."""
    if isinstance(node, Tensor):
        name = str(len(tensors))
        tensors[name] = node.detach().to("cpu", copy=True, memory_format=contiguous_format)
        return {"tensor": name}
    if isinstance(node, Mapping):
        return {"dict": [[key, _encode(value, tensors)] for key, value in node.items()]}
    if isinstance(node, list | tuple):
        return {"list" if isinstance(node, list) else "tuple": [_encode(item, tensors) for item in node]}
    if isinstance(node, np.generic):
        return node.item()
    if node is None or isinstance(node, int | float | str):
        return node
    raise HaltwiseError(
        f"A checkpoint holds tensors, numbers and texts, but the training state has a {type(node).__name__}. "
        "Leave it out of the `state_dict` of your model, optimiser or scheduler."
    )


def _decode(node: Nest, file: safe_open) -> Nest:
    match node:
        case {"tensor": name}:
            return file.get_tensor(name).clone()
        case {"dict": pairs}:
            return {key: _decode(value, file) for key, value in pairs}
        case {"list": items}:
            return [_decode(item, file) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, file) for item in items)
    return node
