"""Looking into any model: where it is right, where its gradient fades, and what its first layer sees."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from haltwise.core.modules import evaluating, in_mode
from haltwise.core.staged import Nest, Staged
from haltwise.inference.errors import HaltwiseError
from haltwise.training.state import Report

__all__ = ["Exits", "exits", "feature_maps", "gradients"]


@dataclass(frozen=True)
class Exits:
    """Shares of the samples. `overthought` ones are right at an early exit and wrong at the last."""

    #: For each exit: the accuracy, and the share that is right there but wrong at the last.
    accuracy: list[float]
    lost: list[float]
    overthought: float
    #: Right at some exit. Labels choose it, so this is a ceiling that no policy reaches.
    hindsight: float


def exits(model: Staged, batches: Iterable[tuple[Nest, Tensor]]) -> Exits:
    """Measure each exit's accuracy, and the model's overthinking, on batches of (inputs, labels)."""
    found = []
    with evaluating(model):
        for inputs, labels in batches:
            answers = torch.stack([scores.argmax(1).cpu() for scores in model(inputs)], 1)
            found.append(answers == labels.cpu()[:, None])
    if not found:
        raise HaltwiseError("Expected at least one batch of (inputs, labels), but there was none.")
    right = torch.cat(found)
    lost = right & ~right[:, -1:]
    shares = (each.double().mean(0).tolist() for each in (right, lost, lost.any(1), right.any(1)))
    return Exits(*shares)  # type: ignore[arg-type]


def gradients(history: Sequence[Report]) -> dict[str, dict[int, float]]:
    """Collect each layer's root mean square gradient at each step that the trainer's `history` reports."""
    found: dict[str, dict[int, float]] = {}
    for report in history:
        for name, size in report.items():
            if name.startswith("gradient/"):
                found.setdefault(name.removeprefix("gradient/"), {})[int(report["step"])] = size
    return found


@torch.no_grad()
def feature_maps(model: nn.Module, images: Tensor, share: float = 0.3) -> Tensor:
    """Compute the first convolution's output (rows, channels, height, width), and keep each map's top `share`."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not convolutions or not 0 < share <= 1:
        raise HaltwiseError(
            f"Expected a model with a Conv2d and a share in (0, 1], but got {len(convolutions)} of them and {share}."
        )
    seen: list[Tensor] = []

    def keep_first(module: nn.Module, inputs: object, output: Tensor) -> None:
        if not seen:
            seen.append(output.detach().clone())

    # With gradients, an attached model runs its own code.
    with ExitStack() as hooks, in_mode(model, training=False), torch.enable_grad():
        for convolution in convolutions:  # The first to run need not be the first that was made.
            hooks.enter_context(convolution.register_forward_hook(keep_first))
        model(images)
    maps = seen[0].flatten(2)
    top = maps.topk(max(round(share * maps.shape[2]), 1))
    return torch.zeros_like(maps).scatter(2, top.indices, top.values).view(seen[0].shape)
