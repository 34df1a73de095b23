"""The training loop that every task uses, and its log."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn

from haltwise.core.modules import evaluating, in_mode
from haltwise.core.processes import Processes
from haltwise.core.seeding import generators_restored, reseed
from haltwise.core.staged import Nest
from haltwise.inference.errors import HaltwiseError, require
from haltwise.inference.files import replacing
from haltwise.inference.progress import track
from haltwise.training.batches import Batches, Data
from haltwise.training.recipe import Recipe
from haltwise.training.state import Report, TrainingState, read_checkpoint, write_checkpoint
from haltwise.training.steps import step_for

Validate = Callable[[], float | Tensor | Mapping[str, float]]
#: Reading a loss waits for an accelerator, so there the losses of this many steps are read together.
STEPS_AHEAD = 50


class Diverged(HaltwiseError):
    """The loss or the weights are no longer finite."""


def train(
    model: nn.Module,
    loss: Callable[[Nest, float], Tensor],
    data: Data,
    recipe: Recipe,
    *,
    validate: Validate | None = None,
    folder: str | Path | None = None,
    pace: Callable[[], float] | None = None,
) -> list[Report]:
    """Train `model` in place, on the recipe's device, and return the reports.

    Args:
        loss: `loss(batch, progress)` is the mean over the batch's rows. `progress` is the share of the steps done.
        data: A Dataset, a tuple of tensors, a DataLoader or other iterable of batches, or a function from a step to
            a fresh batch. Under `accelerate launch`, give every process the same data: each takes its rows of a batch.
        validate: Called at each report, in eval mode and without gradients. It returns a score, lower being better,
            or named figures of which the first is the score. The model ends with the weights that scored best.
        folder: Where the checkpoint and logs go. If a checkpoint is there, the run resumes from it.
        pace: Gives the share of the allowed time that is spent. Where the steps lag behind that share, some are
            skipped, so that the whole schedule fits into the time. At 1 the next step is the last.

    Returns:
        For each report, `step`, the mean `loss` since the last one, `lr`, `gradient/LAYER` and what `validate` gave.
    """
    if recipe.tensorboard and folder is None:
        raise HaltwiseError("Logging for TensorBoard needs a folder, but got none. Pass folder=... to the trainer.")
    processes = Processes.join(recipe.device, recipe.local)
    batches = Batches(data, recipe.batch_size, recipe.seed, processes)
    steps = _count_steps(recipe, batches.per_epoch)
    every = recipe.every or math.ceil(steps / 10)
    state = TrainingState(model, recipe, steps, processes.device)
    checkpoint = None if folder is None else Path(folder) / "checkpoint.safetensors"
    _resume(state, checkpoint, processes)
    log = Log(checkpoint.parent if checkpoint and processes.is_main else None, recipe.tensorboard, state.step)

    with closing(log), generators_restored(processes.device), in_mode(model, training=True), torch.enable_grad():
        model.zero_grad()
        remaining = range(state.step + 1, steps + 1)
        stream = batches.starting_at(state.step)
        backward = step_for(state, loss, recipe.captured)
        recent: list[float] = []
        due = 0
        unread = []
        ahead = 1 if processes.device.type == "cpu" else STEPS_AHEAD
        done = state.step
        for step in track(remaining, "Training") if processes.is_main else remaining:
            if step < due:
                state.advance()
                continue
            batch, share = next(stream)
            reseed(recipe.seed, "step", step, processes.rank, device=processes.device)
            value = backward(batch, (step - 1) / steps)
            unread.append(processes.all_reduce_gradients(state.parameters, value, share).flatten())
            is_report = step // every > done // every or step == steps
            done = step
            if pace:
                due = min(int(steps * processes.broadcast(pace())), steps)
            if is_report or len(unread) == ahead:
                recent += _finite(torch.cat(unread).tolist(), step, state.step, checkpoint)
                unread.clear()
            state.unscale()
            if not is_report:
                state.update(recipe.clip)
                continue

            report = {"step": step, "loss": fmean(recent), "lr": float(state.optimizers[0].param_groups[0]["lr"])}
            gradients = {f"gradient/{layer}": size for layer, size in gradient_sizes(model).items()}
            state.update(recipe.clip)
            if not all(parameter.isfinite().all() for parameter in state.parameters):
                raise _diverged(f"The weights are not finite after step {step}", state.step, checkpoint)
            processes.broadcast_tensors(model.buffers())
            state.history.append(report | _validated(state, validate, processes) | gradients)
            log.write(state.history)
            if checkpoint and processes.is_main:
                write_checkpoint(checkpoint, state.state_dict())
            recent.clear()
            if recipe.patience and _since_best(state.history) >= recipe.patience:
                break

    if state.best_weights:
        model.load_state_dict(state.best_weights, strict=False)
    return state.history


def _since_best(history: list[Report]) -> int:
    """Count the reports that have followed the one that validated best."""
    scores = [next((each[name] for name in each if name.startswith("validation/")), None) for each in history]
    ranked = [(score, at) for at, score in enumerate(scores) if score is not None and not math.isnan(score)]
    return len(history) - 1 - min(ranked)[1] if ranked else 0


def _count_steps(recipe: Recipe, per_epoch: int | None) -> int:
    if recipe.steps is not None:
        return recipe.steps
    if per_epoch is None or recipe.epochs is None:
        raise HaltwiseError("Epochs need data with a length, but these data have none. Give the recipe steps instead.")
    return math.ceil(recipe.epochs * per_epoch)


def _resume(state: TrainingState, checkpoint: Path | None, processes: Processes) -> None:
    """Start every process from the main one's weights and checkpoint, so that machines need not share a disk."""
    processes.broadcast_tensors([*state.model.parameters(), *state.model.buffers()])
    found: dict[str, Nest] | HaltwiseError | None = None
    if processes.is_main and checkpoint is not None and checkpoint.exists():
        try:
            found = read_checkpoint(checkpoint)
        except HaltwiseError as error:
            found = error  # Raised in all processes, or the others would wait for ever.
    found = processes.broadcast(found)
    if isinstance(found, HaltwiseError):
        raise found
    if found is not None:
        state.load_state_dict(found, checkpoint)


def _finite(losses: list[float], step: int, saved_step: int, checkpoint: Path | None) -> list[float]:
    """Return the `losses` of the steps up to `step`, or raise `Diverged` if one is not finite."""
    for at, loss in enumerate(losses, step - len(losses) + 1):
        if not math.isfinite(loss):
            raise _diverged(f"The loss is {loss} at step {at}", saved_step, checkpoint)
    return losses


def _validated(state: TrainingState, validate: Validate | None, processes: Processes) -> Report:
    if validate is None:
        return {}
    with evaluating(state.model):
        given = validate()
    try:
        named = given if isinstance(given, Mapping) else {"score": given}
        figures = {f"validation/{name}": float(value) for name, value in named.items()}
    except (TypeError, ValueError, RuntimeError):
        figures = {}
    if not figures:
        raise HaltwiseError(f"Expected `validate` to return a number or a dict of numbers, but got {given!r:.200}.")
    figures = processes.broadcast(figures)
    state.record_score(next(iter(figures.values())))
    return figures


def _diverged(what: str, saved_step: int, checkpoint: Path | None) -> Diverged:
    kept = f" The last good checkpoint, from step {saved_step}, is {checkpoint}." if checkpoint and saved_step else ""
    return Diverged(
        f"{what}, so training stopped.{kept} Look for NaN or infinity in the data, lower the learning rate, "
        "or clip the gradient."
    )


def gradient_sizes(model: nn.Module) -> dict[str, float]:
    """Measure the root mean square of the gradient in each layer that has one, by module path."""
    layers: dict[str, list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            layers[name.rpartition(".")[0] or name].append(parameter.grad.to_dense().flatten())
    # In double precision, since the square of a vanishing gradient underflows.
    return {name: float(torch.cat(parts).cpu().double().square().mean().sqrt()) for name, parts in layers.items()}


class Log:
    """Keeps `log.jsonl`, and TensorBoard's events if asked, in `folder`. Without a folder it writes nothing."""

    def __init__(self, folder: Path | None, tensorboard: bool, step: int) -> None:
        self.folder = folder
        self.board = None
        if folder is not None and tensorboard:
            writer = require("torch.utils.tensorboard", "Logging for TensorBoard", "plots").SummaryWriter
            try:
                self.board = writer(folder / "tensorboard", purge_step=step + 1)  # Hides what a killed run logged.
            except OSError as error:
                raise HaltwiseError(f"Could not write in {folder}: {error.strerror}. Choose another place.") from error

    def write(self, history: Sequence[Report]) -> None:
        """Add the last report. The file is written whole, so a resumed run neither repeats nor loses a line."""
        if self.folder is None:
            return
        with replacing(self.folder / "log.jsonl") as scratch, scratch.open("w", encoding="utf-8") as file:
            for report in history:
                finite = {name: value if math.isfinite(value) else None for name, value in report.items()}
                print(json.dumps(finite), file=file)
        if self.board is not None:
            for name, value in history[-1].items():
                if name != "step":
                    self.board.add_scalar(name, value, history[-1]["step"])
            self.board.flush()

    def close(self) -> None:
        if self.board is not None:
            self.board.close()
