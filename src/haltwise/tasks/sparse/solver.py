"""A fitted sparse solver, which checks its own answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from haltwise.deploy.fitted import Fitted
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import track
from haltwise.tasks.sparse.lista import Lista
from haltwise.tasks.sparse.problems import EXACT, energy
from haltwise.tasks.sparse.signals import read_measurements
from haltwise.tasks.sparse.vamp import Vamp

Network = Lista | Vamp

#: Entries of the signals in one batch of `predict`, at which a step's arrays still fit a processor's cache.
BATCH_ENTRIES = 2**18
#: An answer is doubted when its `symptoms` exceed the worst seen in `fit` by these factors.
MARGINS = (4.0, 1.5)


@dataclass(frozen=True)
class Recovery(Result):
    """A `Result` whose `output` is the signals (rows, n), with each row's number of `steps`.

    `doubtful` marks answers that fit their measurements far worse, or are far denser, than any seen in `fit`.
    """

    steps: Tensor
    doubtful: Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class Solver(Fitted):
    """Call it on measurements (rows, m), or `predict` on any number of them."""

    task = "sparse"

    original: Network
    exiting: Network
    #: The noise that `fit` simulated, or None if it had real measurements.
    snr: Sequence[float] | None
    #: The greatest `symptoms` (2,) on tuning data.
    worst: Tensor

    @property
    def matrix(self) -> Tensor:
        return self.original.sensing.matrix

    @property
    def device(self) -> torch.device:
        return self.matrix.device

    def exit_name(self, exit: int) -> str:
        return f"step {exit + 1}"

    def __repr__(self) -> str:
        return f"Solver({type(self.original).__name__}, A={tuple(self.matrix.shape)}, verdict={self.verdict!r})"

    def __call__(self, b: Tensor) -> Recovery:
        return self.predict(b)

    def predict(self, inputs: Any, *, full: bool = False, batch_size: int | None = None) -> Recovery:
        """Recover signals from an array or file of measurements. A row on which the solver diverges comes back NaN."""
        b, _ = read_measurements(inputs, self.matrix)
        size = self._batch_size() if batch_size is None else batch_size
        if size < 1:
            raise HaltwiseError(f"Expected a batch size of at least 1, but got {size}.")
        runner, parts = self.runner(full), []
        for batch in track(b.split(size), "Recovering") if len(b) > 100 * size else b.split(size):
            result = runner(batch := batch.to(self.device))
            parts.append([*vars(result).values(), symptoms(self.matrix, batch, result.output)])
        home = inputs.device if isinstance(inputs, Tensor) else "cpu"
        signals, exits, costs, seen = (torch.cat(part).to(home) for part in zip(*parts, strict=True))

        # An answer that explains less than zero would is no answer.
        diverged = ~(seen[:, 0] <= 1 + 1e-3) | ~signals.isfinite().all(1)
        doubtful = diverged | (seen > self.worst.to(seen) * seen.new_tensor(MARGINS)).any(1)
        signals[diverged] = torch.nan
        if doubtful.any():
            warn(
                f"{int(doubtful.sum())} of {len(b)} answers are doubtful, from row {int(doubtful.nonzero()[0])} on; "
                f"{int(diverged.sum())} diverged and are NaN. These measurements are noisier, or of denser signals, "
                "than those that the solver was fitted on. Fit on data like them."
            )
        taken = [self.plan.reference] * (len(self.plan.kept) + 1) if full else self.plan.kept
        return Recovery(signals, exits, costs, exits.new_tensor(taken)[exits] + 1, doubtful)

    def save(self, folder: str | Path) -> None:
        from haltwise.tasks.sparse.storage import save

        save(self, Path(folder))

    def _batch_size(self) -> int:
        entries = BATCH_ENTRIES if self.device.type == "cpu" else 32 * BATCH_ENTRIES
        return max(entries // self.matrix.shape[1], 32)


def symptoms(matrix: Tensor, b: Tensor, signals: Tensor) -> Tensor:
    """(rows, 2), needing no truth: the share of b's energy left unexplained, and about how many entries matter."""
    unexplained = energy(b - signals @ matrix.T) / energy(b).clamp(min=1e-200)
    entries = vector_norm(signals, 1, dim=1, dtype=torch.float64).square() / energy(signals).clamp(min=1e-200)
    return torch.stack([unexplained + EXACT, entries], 1).float()
