"""Files of arrays: IDX (the format of MNIST), `.npy`, `.npz`, `.mat`, and the pickles in which CIFAR is published.

Nothing that a pickle names is ever run.
"""

import codecs
import io
import math
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise.data.archives import open_bytes
from haltwise.data.images import visible
from haltwise.data.samples import Data
from haltwise.inference.errors import HaltwiseError, first_line, suggest

Array = NDArray[Any]

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
LABEL_KEYS = ("labels", "label", "y", "targets", "target")
INPUT_KEYS = ("x", "inputs", "input", "images", "image", "data", "features", "arr_0")


def is_idx(path: Path) -> bool:
    with open_bytes(path) as file:
        return _starts_as_idx(file.read(4))


def _starts_as_idx(head: bytes) -> bool:
    return len(head) == 4 and head[:2] == b"\0\0" and head[2] in IDX_TYPES and head[3] > 0


def read_idx(path: str | Path) -> Array:
    """Read the array in an IDX file, gzipped or not."""
    with open_bytes(Path(path)) as file:
        return parse_idx(file.read(), path)


def parse_idx(content: bytes, path: object) -> Array:
    head = content[:4]
    if not _starts_as_idx(head):
        raise HaltwiseError(f"Expected {path} to be an IDX file, but it starts with {head!r}. Check the path.")
    shape = [int.from_bytes(content[4 * axis : 4 * axis + 4]) for axis in range(1, head[3] + 1)]
    body = memoryview(content)[4 * head[3] + 4 :]
    dtype = np.dtype(IDX_TYPES[head[2]])
    size = math.prod(shape) * dtype.itemsize
    if len(body) != size:
        raise HaltwiseError(
            f"Expected {size} bytes in {path} for shape {tuple(shape)}, but found {len(body)}. Fetch the file again."
        )
    return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="))


def idx_images_in(folder: Path) -> Path | None:
    """Find the folder's one IDX images file, if it has any."""
    files = [path for path in reversed(visible(folder)) if re.search(r"images[-._]idx", path.name)]
    found = {path.name.removesuffix(".gz"): path for path in files if path.is_file()}
    if len(found) > 1:
        names = " or ".join(str(path) for path in found.values())
        raise HaltwiseError(f"Expected one IDX images file in {folder}, but found {len(found)}. Pass {names}.")
    return next(iter(found.values()), None)


def read_idx_pair(images: Path, *, labelled: bool) -> tuple[Array, Array | None]:
    """Read IDX images with their labels, as `train-images-idx3-ubyte` with `train-labels-idx1-ubyte`."""
    inputs = read_idx(images)
    if inputs.ndim < 2:
        raise HaltwiseError(f"Expected IDX images, but {images} holds labels. Pass the images file beside it.")
    name = re.sub(r"idx\d", "idx1", images.name.removesuffix(".gz").replace("images", "labels"))
    beside = [path for path in (images.with_name(name), images.with_name(f"{name}.gz")) if path.is_file()]
    return inputs, read_idx(beside[0]) if labelled and beside and "images" in images.name else None


def load_arrays(path: Path) -> Array | dict[str, Array]:
    """Load the array in a `.npy` file, or the named ones in a `.npz` or MATLAB file."""
    if not path.is_file():
        raise HaltwiseError(
            f"Expected an array file, but {path} {'is a folder' if path.exists() else 'does not exist'}."
        )
    if path.suffix.lower() == ".mat":
        return _load_matlab(path)
    try:
        loaded = np.load(path, mmap_mode="c", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise HaltwiseError(
            f"Expected plain arrays in {path}, but it is damaged or holds pickled objects, which are never loaded. "
            f"Save arrays of numbers with numpy.savez. ({first_line(error).split('. ')[0]})"
        ) from error


def _load_matlab(path: Path) -> dict[str, Array]:
    from scipy.io import loadmat

    try:
        return {name: value for name, value in loadmat(path).items() if not name.startswith("__")}
    except Exception as error:  # A damaged file raises almost any kind.
        raise HaltwiseError(
            f"Expected a MATLAB file up to version 7 in {path}, but could not read it ({first_line(error)}). "
            "Save it with save(..., '-v7')."
        ) from error


def read_numpy(path: Path, label: str | None = None) -> tuple[Array | dict[str, Array], Array | None]:
    """Read the inputs and labels in a `.npy` or `.npz` file. Several input arrays are a model's keyword inputs."""
    arrays = load_arrays(path)
    if isinstance(arrays, np.ndarray):
        return arrays, None
    names = ", ".join(arrays) or "nothing"
    if any(re.search(r"(^|_)(train|val|test)(_|$)", key.lower()) for key in arrays) and len(arrays) > 2:
        raise HaltwiseError(f"Expected one split in {path}, but it holds {names}. Save each split as x and y.")
    if label is not None and label not in arrays:
        raise HaltwiseError(f"Expected an array {label!r} in {path}, but it holds {names}.{suggest(label, arrays)}")
    label = label or _label_key(list(arrays))
    labels = arrays.pop(label) if label else None
    if not arrays:
        raise HaltwiseError(f"Expected inputs in {path}, but it holds {names}. Save the inputs as x.")
    if len(arrays) == 1:
        return next(iter(arrays.values())), labels
    if plain := [key for key in arrays if key.lower() in INPUT_KEYS]:
        # Class names and the like may lie beside the inputs; anything with a row per sample is an input too.
        arrays = {key: array for key, array in arrays.items() if array.shape[:1] == arrays[plain[0]].shape[:1]}
    return arrays if len(arrays) > 1 else arrays[plain[0]], labels


def check_unlabelled(inputs: dict[str, Array], path: Path) -> None:
    """Refuse keyword inputs among which one array has a single value for each sample, as labels have."""
    if unclear := [name for name, array in inputs.items() if array.ndim == 1]:
        raise HaltwiseError(
            f"Expected clear labels or inputs alone in {path}, but the array {unclear[0]!r} may be either. Pass "
            "--label with the name of the labels, or pass --no-labels."
        )


def _label_key(keys: list[str]) -> str | None:
    if keys == ["arr_0", "arr_1"]:
        return "arr_1"
    bare = {re.sub(r"_?(train|val|test)_?", "", key.lower()): key for key in keys}
    return next((bare[name] for name in LABEL_KEYS if name in bare), None)


class _Record:
    """Stands in for a NumPy array or type: it only keeps the plain values that would have built one."""

    def __init__(self, *arguments: Data) -> None:
        self.arguments = arguments
        self.state: Data = ()

    def __setstate__(self, state: Data) -> None:
        self.state = state


class _Inert(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Data:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Record
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2.
            return lambda text, _: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it names {module}.{name}, and code is never run")


def read_plain_pickle(content: bytes, name: object) -> dict[str, Data]:
    """Read a pickled dictionary that holds only numbers, texts, lists, dictionaries and 8-bit arrays."""
    try:
        return dict(_plain(_Inert(io.BytesIO(content), encoding="bytes").load()))
    except Exception as error:  # A damaged pickle raises almost any kind.
        raise HaltwiseError(f"Expected plain data in {name} ({first_line(error)}). Fetch it again.") from error


def _plain(node: Data) -> Data:
    if isinstance(node, _Record):
        if node.state:
            _, shape, kind, by_column, content = node.state
        else:
            content, kind, shape, order = node.arguments[:4]
            by_column = order == "F"
        if _plain(kind.arguments[0]) != "u1":
            raise ValueError(f"an array is of type {_plain(kind.arguments[0])}, not of bytes")
        return np.frombuffer(content, np.uint8).reshape(shape, order="F" if by_column else "C")
    if isinstance(node, dict):
        return {_plain(key): _plain(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_plain(item) for item in node]
    return node.decode("latin-1") if isinstance(node, bytes) else node


def check_finite(rows: Array, start: int = 0) -> None:
    """Refuse NaN and infinity, which int8 would turn into an ordinary answer. The `rows` count from `start`."""
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        place = tuple(np.argwhere(~np.isfinite(rows))[0])
        raise HaltwiseError(
            f"Expected finite inputs, but row {start + place[0]} (counting from 0) holds "
            f"{'NaN' if np.isnan(rows[place]) else 'inf'}. Mend or remove that row."
        )
