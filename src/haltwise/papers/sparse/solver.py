"""A fitted sparse solver, which checks its own answers."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from scipy.io import savemat
from torch import Tensor, nn
from torch.linalg import vector_norm

from haltwise.core.processes import Processes
from haltwise.inference.audit import Audit, check_share
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import NOTICEABLE, Result
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.files import replacing
from haltwise.inference.progress import track
from haltwise.papers.model import PaperModel
from haltwise.papers.sparse.lista import Lista
from haltwise.papers.sparse.problems import EXACT, Sensing, energy, with_doubles
from haltwise.papers.sparse.signals import read_measurements, stream_measurements
from haltwise.papers.sparse.vamp import Prior, Vamp
from haltwise.prediction.tables import PredictOptions, summary
from haltwise.runtimes.base import Torch
from haltwise.storage.formats import Parts, Saved, loading_weights
from haltwise.tasks.fitted import Fitted, ModelSource

Network = Lista | Vamp

#: Entries of the signals in one batch of `predict`, at which a step's arrays still fit a processor's cache.
BATCH_ENTRIES = 2**18
#: An answer is doubted when its `diagnostics` exceed the worst seen in `fit` by these factors.
MARGINS = (4.0, 1.5)
#: A file is read this many batches at a time.
WINDOW_BATCHES = 16
SUFFIXES = (".npy", ".npz", ".mat")


@dataclass(frozen=True)
class Recovery(Result):
    """A `Result` whose `output` is the signals (rows, n), with each row's number of `steps`.

    `doubtful` marks answers that fit their measurements far worse, or are far denser, than any seen in `fit`.
    """

    steps: Tensor
    doubtful: Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class SparseModel(PaperModel):
    original: Network
    exiting: Network
    #: The noise that `fit` simulated, or None if it had real measurements.
    snr: Sequence[float] | None
    #: The greatest `diagnostics` (2,) on tuning data.
    worst: Tensor

    @property
    def matrix(self) -> Tensor:
        return self.original.sensing.matrix

    def exit_name(self, exit: int) -> str:
        return f"step {exit + 1}"

    def state(self) -> tuple[Json, Parts]:
        settings = {
            "solver": "vamp" if isinstance(self.original, Vamp) else "lista",
            "steps": self.original.exits,
            "snr": self.snr,
            "worst": self.worst.tolist(),
        }
        return settings, {"sensing": self.original.sensing.state_dict(), **self.network_parts("solver", _learned)}

    @classmethod
    def restore(cls, saved: Saved, device: torch.device, model: ModelSource | None, runtime: str) -> Self:
        settings = saved.settings
        device = with_doubles(device)
        sensing = Sensing(**saved.part("sensing")).to(device)

        def network(part: str) -> Network:
            made: Network
            if settings["solver"] == "lista":
                made = Lista(sensing, settings["steps"])
            else:
                made = Vamp(sensing, Prior(**saved.part(f"{part}.prior")), settings["steps"])
            with loading_weights():
                made.load_state_dict(saved.part(part) | sensing.state_dict(prefix="sensing."))
            return made.eval().requires_grad_(False).to(device)

        worst = torch.tensor(settings["worst"])
        return cls.from_parts(saved, "solver", network, runtime=Torch(device), snr=settings["snr"], worst=worst)


class Solver(Fitted[SparseModel]):
    """A fitted sparse solver. Call it on measurements (rows, m), or `predict` on any number of them."""

    task = "sparse"
    noun = "a sparse solver"
    model_type = SparseModel
    options = ("batch_size", "audit")

    def __call__(self, b: Tensor) -> Recovery:
        return self.predict(b)

    def predict(
        self, inputs: object, *, full: bool = False, batch_size: int | None = None, audit: float | None = None
    ) -> Recovery:
        """Recover signals from an array or file of measurements. A row on which the solver diverges comes back NaN."""
        check_share(audit, full)
        matrix = self.model.matrix
        b, _ = read_measurements(inputs, matrix)
        size = self._batch_size() if batch_size is None else batch_size
        if size < 1:
            raise HaltwiseError(f"Expected a batch size of at least 1, but got {size}.")
        parts = []
        for batch in track(b.split(size), "Recovering"):
            batch = batch.to(self.device)
            result = self.runner(full)(batch)
            parts.append([result.output, result.exit, result.cost, diagnostics(matrix, batch, result.output)])
        home = inputs.device if isinstance(inputs, Tensor) else "cpu"
        signals, exits, costs, seen = (torch.cat(part).to(home) for part in zip(*parts, strict=True))

        # An answer that explains less than zero would is no answer.
        diverged = ~(seen[:, 0] <= 1 + 1e-3) | ~signals.isfinite().all(1)
        doubtful = diverged | (seen > self.model.worst.to(seen) * seen.new_tensor(MARGINS)).any(1)
        signals[diverged] = torch.nan
        if doubtful.any():
            warn(
                f"{int(doubtful.sum())} of {len(b)} answers are doubtful, from row {int(doubtful.nonzero()[0])} on; "
                f"{int(diverged.sum())} diverged and are NaN. These measurements are noisier, or of denser signals, "
                "than those that the solver was fitted on. Fit on data like them."
            )
        result = Recovery(signals, exits, costs, self.among_all(exits, full) + 1, doubtful)
        if audit:
            self._audit(b, result, audit)
        return result

    def predict_file(self, source: Path, options: PredictOptions) -> Json:
        """Solve a file of measurements into the signals. `.npz` and `.mat` outputs also get `steps` and `doubtful`."""
        out = options.out
        if out and out.suffix not in SUFFIXES:
            raise HaltwiseError(f"Expected --out to end in one of {SUFFIXES}, but got {out}. Rename it.")
        if out and out.exists() and source.exists() and out.samefile(source):
            raise HaltwiseError(f"Expected a new file for the signals, but {out} is the input. Choose another name.")
        check_share(options.audit, options.full)
        is_main = Processes.join(self.device).is_main
        windows, shape = stream_measurements(source, self.model.matrix, WINDOW_BATCHES * self._batch_size())
        # The other formats, and JSON, are written in one piece.
        is_streamed = out.suffix == ".npy" if out else not options.inline
        parts = []
        with _signal_writer(out, shape) if is_main and is_streamed else nullcontext() as write:
            for b in windows:
                result = self.predict(b, full=options.full, batch_size=options.batch_size, audit=options.audit)
                if write:
                    write(result.output.numpy())
                # The signals are what takes room.
                parts.append(replace(result, output=result.output[:, :0].clone()) if is_streamed else result)
        result = Recovery(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))
        x = result.output.numpy()
        if out and is_main and not is_streamed:
            _write(out, x.reshape(shape), result)
        report = summary(Counter(result.exit.tolist()), len(self.kept), float(result.cost.sum()), out)
        report["mean_steps"] = int(result.steps.sum()) / max(len(x), 1)
        report["steps"] = result.steps.tolist()
        report["doubtful"] = result.doubtful.nonzero()[:, 0].tolist()
        if options.inline and not out:
            report["rows"] = np.where(np.isnan(x), np.array(None), x).tolist()
        return report | {"audit": self.audit} if options.audit else report

    @property
    def audit(self) -> Json:
        """The summary of all calls with `audit`. Its alarms are of a shift in where signals leave."""
        return self._auditor.summary()

    @cached_property
    def _auditor(self) -> Audit:
        # No rate of changed answers was calibrated, so those are counted and raise no alarm.
        calibrated = self.calibrated_audit()
        calibrated["changed"] = sum(calibrated["counts"])
        return Audit(self.exit_names, **calibrated)

    def _audit(self, b: Tensor, result: Recovery, share: float) -> None:
        exits = result.exit.numpy(force=True)
        chosen = self._auditor.choose(exits, share)
        changed = []
        for rows in torch.tensor(chosen).split(self._batch_size()) if chosen else ():
            reference = self.runner(full=True)(b[rows].to(self.device)).output.to(result.output.device)
            changed += (~(energy(result.output[rows] - reference) <= NOTICEABLE**2 * energy(reference))).tolist()
        self._auditor.update(exits, changed)

    def _batch_size(self) -> int:
        entries = BATCH_ENTRIES if self.device.type == "cpu" else 32 * BATCH_ENTRIES
        return max(entries // self.model.matrix.shape[1], 32)


def diagnostics(matrix: Tensor, b: Tensor, signals: Tensor) -> Tensor:
    """Judge answers without the truth (rows, 2): the share of b's energy unexplained, and how many entries matter."""
    unexplained = energy(b - signals @ matrix.T) / energy(b).clamp(min=1e-200)
    entries = vector_norm(signals, 1, dim=1, dtype=torch.float64).square() / energy(signals).clamp(min=1e-200)
    return torch.stack([unexplained + EXACT, entries], 1).float()


def _learned(network: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in network.state_dict().items() if not name.startswith("sensing.")}


def _write(path: Path, x: np.ndarray, result: Recovery) -> None:
    arrays: Json = {"x": x, "steps": result.steps.numpy(), "doubtful": result.doubtful.numpy()}
    with replacing(path) as scratch:
        if path.suffix == ".npz":
            np.savez(scratch, **arrays)
        else:
            savemat(scratch, arrays, appendmat=False)


@contextmanager
def _signal_writer(path: Path | None, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], object]]:
    """Yield a function that appends rows to a .npy file of that `shape` or, without a `path`, to standard output."""
    if path is None:
        yield lambda x: np.savetxt(sys.stdout, x, fmt="%.7g", delimiter=",")
        return
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        yield lambda x: file.write(x.astype("<f4").tobytes())
