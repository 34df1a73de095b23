"""The training loop that every task uses."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from haltwise.core.modules import evaluating, in_mode
from haltwise.core.processes import Processes
from haltwise.core.seeding import generators_restored, reseed
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import track
from haltwise.training.batches import Batches, Data
from haltwise.training.checkpoint import read_checkpoint, write_checkpoint
from haltwise.training.learner import Learner
from haltwise.training.logs import Logbook, Report, gradient_sizes
from haltwise.training.recipe import Recipe

Validate = Callable[[], float | Tensor | Mapping[str, float]]


def train(
    model: nn.Module,
    loss: Callable[[Any, float], Tensor],
    data: Data,
    recipe: Recipe,
    *,
    validate: Validate | None = None,
    folder: str | Path | None = None,
) -> list[Report]:
    """Train `model` in place, on the recipe's device, and return the reports.

    Args:
        loss: `loss(batch, progress)` is the mean over the batch's rows. `progress` is the share of the steps done.
        data: A Dataset, a tuple of tensors, a DataLoader or other iterable of batches, or a function from a step to
            a fresh batch. Under `accelerate launch`, give every process the same data: each takes its rows of a batch.
        validate: Called at each report, in eval mode and without gradients. It returns a score, lower being better,
            or named figures of which the first is the score. The model ends with the weights that scored best.
        folder: Where the checkpoint and logs go. If a checkpoint is there, the run resumes from it.

    Returns:
        For each report, `step`, the mean `loss` since the last one, `lr`, `gradient/LAYER` and what `validate` gave.
    """
    if recipe.tensorboard and folder is None:
        raise HaltwiseError("Logging for TensorBoard needs a folder, but got none. Pass folder=... to the trainer.")
    processes = Processes.join(recipe.device, recipe.local)
    batches = Batches(data, recipe.batch_size, recipe.seed, processes)
    steps = _count_steps(recipe, batches.per_epoch)
    every = recipe.every or math.ceil(steps / 10)
    learner = Learner(model, recipe, steps, processes.device)
    checkpoint = None if folder is None else Path(folder) / "checkpoint.safetensors"
    _resume(learner, checkpoint, processes)
    logbook = Logbook(checkpoint.parent if checkpoint and processes.is_main else None, recipe.tensorboard, learner.step)

    with closing(logbook), generators_restored(processes.device), in_mode(model, training=True), torch.enable_grad():
        model.zero_grad()
        remaining, stream, recent = range(learner.step + 1, steps + 1), batches.starting_at(learner.step), []
        for step in track(remaining, "Training") if processes.is_main else remaining:
            batch, share = next(stream)
            reseed(recipe.seed, "step", step, processes.rank, device=processes.device)
            with learner.autocast():
                value = _checked(loss(batch, (step - 1) / steps))
            learner.scaler.scale(value).backward()
            recent.append(processes.combine(learner.parameters, value.detach(), share))
            if not math.isfinite(recent[-1]):
                raise _diverged(f"The loss is {recent[-1]} at step {step}", learner.step, checkpoint)
            learner.unscale()
            if step % every and step < steps:
                learner.update(recipe.clip)
                continue

            report = {"step": step, "loss": fmean(recent), "lr": float(learner.optimizers[0].param_groups[0]["lr"])}
            gradients = {f"gradient/{layer}": size for layer, size in gradient_sizes(model).items()}
            learner.update(recipe.clip)
            if not all(parameter.isfinite().all() for parameter in learner.parameters):
                raise _diverged(f"The weights are not finite after step {step}", learner.step, checkpoint)
            processes.align(model.buffers())
            learner.history.append(report | _validated(learner, validate, processes) | gradients)
            logbook.write(learner.history)
            if checkpoint and processes.is_main:
                write_checkpoint(checkpoint, learner.state_dict())
            recent.clear()

    if learner.best_weights:
        model.load_state_dict(learner.best_weights, strict=False)
    return learner.history


def _count_steps(recipe: Recipe, per_epoch: int | None) -> int:
    if recipe.steps is not None:
        return recipe.steps
    if per_epoch is None or recipe.epochs is None:
        raise HaltwiseError("Epochs need data with a length, but these data have none. Give the recipe steps instead.")
    return math.ceil(recipe.epochs * per_epoch)


def _resume(learner: Learner, checkpoint: Path | None, processes: Processes) -> None:
    """Start every process from the first one's weights and checkpoint, so that machines need not share a disk."""
    processes.align([*learner.model.parameters(), *learner.model.buffers()])
    found: dict[str, Any] | HaltwiseError | None = None
    if processes.is_main and checkpoint is not None and checkpoint.exists():
        try:
            found = read_checkpoint(checkpoint)
        except HaltwiseError as error:
            found = error  # Raised in all processes, or the others would wait for ever.
    found = processes.agree(found)
    if isinstance(found, HaltwiseError):
        raise found
    if found is not None:
        learner.load_state_dict(found, checkpoint)


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise HaltwiseError(f"Expected the loss to be a tensor of one number, but got {got}. Return the batch's mean.")
    if not loss.requires_grad:
        raise HaltwiseError("The loss depends on no trainable parameter. Look for detach, no_grad or frozen weights.")
    return loss


def _validated(learner: Learner, validate: Validate | None, processes: Processes) -> Report:
    if validate is None:
        return {}
    with evaluating(learner.model):
        given = validate()
    try:
        named = given if isinstance(given, Mapping) else {"score": given}
        figures = {f"validation/{name}": float(value) for name, value in named.items()}
    except (TypeError, ValueError, RuntimeError):
        figures = {}
    if not figures:
        raise HaltwiseError(f"Expected `validate` to return a number or a dict of numbers, but got {given!r:.200}.")
    figures = processes.agree(figures)
    learner.judge(next(iter(figures.values())))
    return figures


def _diverged(what: str, saved_step: int, checkpoint: Path | None) -> HaltwiseError:
    kept = f" The last good checkpoint, from step {saved_step}, is {checkpoint}." if checkpoint and saved_step else ""
    return HaltwiseError(
        f"{what}, so training stopped.{kept} Look for NaN or infinity in the data, lower the learning rate, "
        "or clip the gradient."
    )
