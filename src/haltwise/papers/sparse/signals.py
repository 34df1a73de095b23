"""A user's problem, read and checked: the matrix `A`, signals `x` and measurements `b`."""

import hashlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from haltwise.data.arrays import load_arrays
from haltwise.inference.errors import HaltwiseError, first_line, warn
from haltwise.inference.progress import log
from haltwise.papers.sparse.problems import energy, measure

NAMES = ("A", "x", "b")
#: Real measurements leave far less of their energy unexplained by A x, even at 0 dB.
UNRELATED = 0.9


@dataclass(frozen=True)
class Signals:
    """Signals `x` (rows, n) for the `matrix` (m, n), with measurements `b` (rows, m) if they are known."""

    matrix: Tensor
    x: Tensor
    b: Tensor | None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Tensor) -> "Signals":
        return Signals(self.matrix, self.x[rows], None if self.b is None else self.b[rows])

    def measured(self, snr: Sequence[float] | None, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Return the pairs (b, x). Measurements that are not known are simulated, with fresh noise each time."""
        if self.b is not None:
            return self.b.to(device), self.x.to(device)
        if snr is None:
            raise HaltwiseError(
                "Expected measurements b beside the signals x, but there are none. Add them, or say what noise to "
                "simulate with --snr, such as --snr 30."
            )
        return measure(self.matrix, self.x, snr).to(device), self.x.to(device)

    def distinct(self, without: Container[bytes] = ()) -> "Signals":
        """Shuffle the signals, and drop repeats and those whose hashes are in `without`."""
        places = {digest: place for place, digest in enumerate(hashes_of(self.x))}
        rows = torch.tensor([place for digest, place in places.items() if digest not in without], dtype=torch.long)
        return self.take(rows[torch.randperm(len(rows))])


def hashes_of(signals: Tensor) -> list[bytes]:
    return [hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in signals.cpu().numpy()]


def read_signals(source: object, matrix: Tensor | None = None) -> Signals:
    """Read a problem from a mapping, a `.npz` or `.mat` file, or a folder of `.npy` files.

    If the `matrix` is known, the source need not hold it.
    """
    arrays = _named(source, alone="x")
    needed = ("A", "x") if matrix is None else ("x",)
    if missing := [name for name in needed if name not in arrays]:
        raise HaltwiseError(
            f"Expected the matrix A (m, n), signals x (one a row) and perhaps measurements b, but {missing[0]} is not "
            f"among {list(arrays)}. Save them with numpy.savez(file, A=A, x=x, b=b)."
        )
    matrix = _matrix(arrays["A"]) if matrix is None else _same_matrix(arrays, matrix)
    x = _rows("x", arrays["x"], matrix, axis=1)
    if "b" in arrays:
        b = _rows("b", arrays["b"], matrix, axis=0)
        _check_pairs(matrix, x, b)
    else:
        b = None
        for name in arrays.keys() - NAMES:
            if getattr(arrays[name], "shape", ()) == (len(x), len(matrix)):
                warn(f"{name} has the shape of measurements, but is not used. If it holds them, name it b.")
    nonzero = x.any(1)
    if not nonzero.any():
        raise HaltwiseError(f"Expected signals in x, but its {len(x)} rows hold only zeros. Check the array.")
    if not nonzero.all():
        log.info("Left out %d rows of x that are all zero, since they have no relative error.", (~nonzero).sum())
    return Signals(matrix, x, b).take(nonzero)


def _check_pairs(matrix: Tensor, x: Tensor, b: Tensor) -> None:
    if len(b) != len(x):
        raise HaltwiseError(f"Expected a row of b for each of the {len(x)} rows of x, but b has {len(b)}. Pair them.")
    share = float(energy(b - x @ matrix.T).sum() / energy(b).sum())
    if share > UNRELATED:
        raise HaltwiseError(
            f"Expected b = A x + noise in each row, but b - A x has {share:.0%} of the energy of b. Check that the "
            "rows of x and b are in one order and unit, and that A is not transposed."
        )


def read_measurements(source: object, matrix: Tensor) -> tuple[Tensor, bool]:
    """Read the measurements b (rows, m) from an array or a file, and say whether they were a single vector."""
    arrays = _named(source, alone="b")
    if "b" not in arrays:
        raise HaltwiseError(f"Expected measurements b, but got {list(arrays)}. Save them alone, or under that name.")
    _same_matrix(arrays, matrix)
    b = _numbers("b", arrays["b"])
    return _rows("b", b, matrix, axis=0), b.ndim == 1


def stream_measurements(path: Path, matrix: Tensor, rows: int) -> tuple[Iterator[Tensor], tuple[int, ...]]:
    """Read b in windows of so many `rows`, and give the shape of its signals. A long .npy file is streamed."""
    m, n = matrix.shape
    stored = load_arrays(path) if path.suffix == ".npy" and path.is_file() else None
    if isinstance(stored, np.ndarray) and stored.shape[1:] == (m,) and len(stored) > max(rows, m):
        windows = (_numbers("b", stored[start : start + rows]) for start in range(0, len(stored), rows))
        return windows, (len(stored), n)
    b, is_single = read_measurements(path, matrix)
    return iter(b.split(rows)), (n,) if is_single else (len(b), n)


def _named(source: object, alone: str) -> dict[str, object]:
    if isinstance(source, str | Path):
        path = Path(source)
        files = sorted(path.glob("*.npy")) if path.is_dir() else []
        source = {file.stem: load_arrays(file) for file in files} if files else load_arrays(path)
    if not isinstance(source, Mapping):
        return {alone: source}
    named = {str(key): source[key] for key in source}
    for name in NAMES:
        if name not in named and name.swapcase() in named:
            named[name] = named.pop(name.swapcase())
    return {alone: named.popitem()[1]} if len(named) == 1 and not named.keys() & NAMES else named


def _numbers(name: str, value: object) -> Tensor:
    """Convert the array `name` to a single-precision tensor, provided that it holds finite real numbers."""
    try:
        if isinstance(value, Tensor):
            value = value.to_dense().to(torch.promote_types(value.dtype, torch.float32)).numpy(force=True)
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    except (ValueError, TypeError) as error:
        raise HaltwiseError(
            f"Expected {name} to be an array ({first_line(error)}). Give rows of one length."
        ) from error
    if array.dtype.kind == "c":
        raise HaltwiseError(
            f"Expected real numbers in {name}, but they are complex. Stack the real and imaginary parts: "
            "A as [[Re, -Im], [Im, Re]], and each row of x and b as [Re, Im]."
        )
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        raise HaltwiseError(
            f"Expected {name} to be a vector or matrix of numbers, but it is {array.dtype} of shape {array.shape}. "
            "Flatten each sample to one row."
        )
    with np.errstate(over="ignore"):
        single = torch.from_numpy(np.array(array, dtype=np.float32, order="C"))
    bad = (~single.isfinite()).nonzero()
    if len(bad):
        place = tuple(bad[0].tolist())
        raise HaltwiseError(
            f"Expected finite single-precision numbers in {name}, but {name}{list(place)} is {array[place]} "
            f"({len(bad)} such in all). Remove or rescale them."
        )
    return single


def _matrix(value: object) -> Tensor:
    matrix = _numbers("A", value)
    if matrix.ndim != 2 or min(matrix.shape) < 2:
        raise HaltwiseError(
            f"Expected A to be a matrix (m, n), but its shape is {tuple(matrix.shape)}. Check the array."
        )
    if empty := (~matrix.any(0)).nonzero()[:, 0].tolist():
        raise HaltwiseError(
            f"Expected every column of A to measure something, but column {empty[0]} is all zero ({len(empty)} such in "
            "all). Remove them from A, and the same entries from x."
        )
    return matrix


def _same_matrix(arrays: Mapping[str, object], matrix: Tensor) -> Tensor:
    if "A" not in arrays:
        return matrix
    given = _numbers("A", arrays["A"]).to(matrix.device)
    if given.shape != matrix.shape or energy(given - matrix).sum() > 1e-10 * energy(matrix).sum():
        raise HaltwiseError("Expected the matrix that the solver is fitted for, but this A differs. Fit one for it.")
    return matrix


def _rows(name: str, value: object, matrix: Tensor, axis: int) -> Tensor:
    """Convert the array `name` to rows that are as long as that `axis` of the matrix."""
    rows = _numbers(name, value)
    width = matrix.shape[axis]
    if rows.shape in ((width,), (width, 1)):  # MATLAB's vectors are columns.
        return rows.reshape(1, width)
    if rows.ndim == 1 or rows.shape[1] != width:
        culprit = "A" if rows.shape[-1] == matrix.shape[1 - axis] else name if len(rows) == width else None
        raise HaltwiseError(
            f"Expected {name} to have rows of {width} numbers, since A is {tuple(matrix.shape)}, but {name} is "
            f"{tuple(rows.shape)}. " + (f"Is {culprit} transposed?" if culprit else "Check that they belong together.")
        )
    return rows
