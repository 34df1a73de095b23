"""Per-sample losses: `loss(output, targets)` gives one number per row.

Class scores are (rows, classes) with targets (rows,), or dense: (rows, classes, *size) with targets (rows, *size).
A dense loss is the mean over a row's labelled positions. The class -100 marks a position without a label.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.loop import flat
from haltwise.core.modules import UNLABELLED
from haltwise.core.staged import Nest
from haltwise.core.trace import Loss as Loss
from haltwise.inference.errors import HaltwiseError
from haltwise.stopping.stoptime import widen

__all__ = [
    "absolute_error",
    "cross_entropy",
    "distillation",
    "hinge",
    "per_exit",
    "resized",
    "self_distilled",
    "squared_error",
]


def per_exit(outputs: Sequence[Tensor], targets: Nest, loss: Loss) -> Tensor:
    """Turn the list of each exit's output into the losses (rows, exits) that every objective takes."""
    if isinstance(outputs, Tensor):
        raise HaltwiseError(
            f"Expected a list with one output per exit, but got one tensor {tuple(outputs.shape)}. "
            "Call a staged model, such as the one that haltwise.attach returns."
        )
    columns = [loss(output, targets) for output in outputs]
    for output, column in zip(outputs, columns, strict=True):
        if column.shape != output.shape[:1]:
            raise HaltwiseError(
                f"Expected one loss per row, shape ({len(output)},), but got {tuple(column.shape)}. "
                "Use a loss from haltwise.losses, or reduction='none' and a mean over all axes but the first."
            )
    return torch.stack(columns, dim=1)


def cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    """Compute the softmax loss, -log softmax(s)_y."""
    _check_classes(scores, targets)
    return _labelled_mean(F.cross_entropy(widen(scores), targets.long(), reduction="none"), targets)


def hinge(scores: Tensor, targets: Tensor, *, squared: bool = True, one_vs_rest: bool = False) -> Tensor:
    """Compute the L2-SVM loss, or the L1-SVM loss if not `squared`.

    Pairwise, as in the paper on deeply-supervised nets: sum_{k != y} max(0, 1 - s_y + s_k)^2.
    One-vs-rest, as in its authors' code: sum_k max(0, 1 - y_k s_k)^2, where y_k is 1 for the true class and else -1.
    """
    _check_classes(scores, targets)
    scores = widen(scores)
    index = targets.long().masked_fill(targets.long() == UNLABELLED, 0).unsqueeze(1)
    true = scores.gather(1, index)
    gaps = (1 + scores).scatter(1, index, 1 - true) if one_vs_rest else (1 - true + scores).scatter(1, index, 0.0)
    return _labelled_mean((gaps.relu().square() if squared else gaps.relu()).sum(1), targets)


def squared_error(output: Tensor, targets: Tensor, *, summed: bool = False) -> Tensor:
    """Compute the mean, or the sum, of (output - target)^2 over each row's entries."""
    errors = _differences(output, targets).square()
    return errors.sum(1) if summed else errors.mean(1)


def absolute_error(output: Tensor, targets: Tensor, *, summed: bool = False) -> Tensor:
    """Compute the mean, or the sum, of |output - target| over each row's entries."""
    errors = _differences(output, targets).abs()
    return errors.sum(1) if summed else errors.mean(1)


def distillation(scores: Tensor, teacher: Tensor, *, temperature: float = 1.0) -> Tensor:
    """Compute T^2 KL(softmax(teacher / T) || softmax(scores / T)). The teacher gets no gradient."""
    if scores.shape != teacher.shape or temperature <= 0:
        raise HaltwiseError(
            f"Expected a teacher of the scores' shape {tuple(scores.shape)} and a positive temperature, but got "
            f"{tuple(teacher.shape)} and {temperature}. For dense scores, wrap the loss in haltwise.losses.resized."
        )
    log_student = (widen(scores) / temperature).log_softmax(1)
    log_teacher = (widen(teacher.detach()) / temperature).log_softmax(1)
    divergence = F.kl_div(log_student, log_teacher, reduction="none", log_target=True).sum(1, keepdim=True)
    return temperature**2 * divergence.flatten(1).mean(1)


def self_distilled(
    outputs: Sequence[Tensor], targets: Nest, loss: Loss, *, weight: float = 0.5, imitation: Loss = distillation
) -> Tensor:
    """Compute the losses (rows, exits), giving early exits' `imitation` of the last one that `weight` in theirs."""
    if not 0 <= weight <= 1:
        raise HaltwiseError(f"Expected a distillation weight between 0 and 1, but got {weight}.")
    labelled = per_exit(outputs, targets, loss)
    taught = per_exit(outputs, outputs[-1].detach(), imitation)
    return torch.cat([(1 - weight) * labelled[:, :-1] + weight * taught[:, :-1], labelled[:, -1:]], dim=1)


def resized(loss: Loss) -> Loss:
    """Adapt `loss` to dense outputs (rows, channels, *size), by bringing the target to each exit's own size.

    A map of classes (rows, *size) takes the nearest label. Real targets (rows, channels, *size) are averaged.
    """

    def at_output_size(output: Tensor, targets: Tensor) -> Tensor:
        size = output.shape[2:]
        real = targets.is_floating_point()
        if not size or targets.ndim != (output.ndim if real else output.ndim - 1):
            raise HaltwiseError(
                f"Expected an output (rows, channels, *size) with integer targets (rows, *size) or real ones "
                f"(rows, channels, *size), but got {tuple(output.shape)} and {targets.dtype} {tuple(targets.shape)}."
            )
        if targets.shape[-len(size) :] == size:
            return loss(output, targets)
        if real:
            return loss(output, F.interpolate(targets, size, mode="area"))
        return loss(output, F.interpolate(targets[:, None].float(), size, mode="nearest-exact")[:, 0].long())

    return at_output_size


def _check_classes(scores: Tensor, targets: Tensor) -> None:
    expected = scores.shape[:1] + scores.shape[2:]
    if scores.ndim < 2 or targets.shape != expected or targets.is_floating_point():
        raise HaltwiseError(
            f"Expected integer classes of shape {tuple(expected)} for scores {tuple(scores.shape)}, but got "
            f"{targets.dtype} {tuple(targets.shape)}. For dense exits, wrap the loss in haltwise.losses.resized."
        )
    # On a GPU this look would wait for the device at every exit of every step.
    if targets.is_cpu:
        classes = targets.long()
        strays = classes[(classes >= scores.shape[1]) | ((classes < 0) & (classes != UNLABELLED))]
        if len(strays):
            raise HaltwiseError(
                f"Expected classes from 0 to {scores.shape[1] - 1}, but got {int(strays[0])}. "
                f"Number the classes from 0, and mark what has no label with {UNLABELLED}."
            )


def _labelled_mean(values: Tensor, targets: Tensor) -> Tensor:
    labelled = targets.long() != UNLABELLED
    values = values * labelled
    return values if values.ndim == 1 else values.flatten(1).sum(1) / labelled.flatten(1).sum(1).clamp(min=1)


def _differences(output: Tensor, targets: Tensor) -> Tensor:
    """output - targets as (rows, entries). Broadcasting is refused: it would compare each row with every target."""
    if output.shape[1:] == (1,) and targets.ndim == 1:
        targets = targets[:, None]
    if output.shape != targets.shape:
        raise HaltwiseError(
            f"Expected targets of the output's shape {tuple(output.shape)}, but got {tuple(targets.shape)}. "
            "Reshape them or, for dense exits, wrap the loss in haltwise.losses.resized."
        )
    return flat(widen(output) - targets)
