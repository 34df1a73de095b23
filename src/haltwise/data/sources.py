"""The one place where data enter: any source becomes checked `Samples`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from haltwise.data import arrays, images, tables
from haltwise.data.objects import ObjectReader
from haltwise.data.opening import extension
from haltwise.data.samples import Need, Samples
from haltwise.data.splits import Shards, joined, locate, tables_in
from haltwise.data.texts import text_windows
from haltwise.inference.errors import HaltwiseError

NOT_READ = {
    **dict.fromkeys((".xz", ".bz2", ".7z", ".rar", ".zst"), "Of archives, zip and tar are read. Unpack it first."),
    **dict.fromkeys((".pt", ".pth", ".pkl", ".pickle"), "Pickles are never loaded. Save it with numpy.savez."),
}


def read_samples(
    source: Any, *, labels: Need, text: Sequence[str] = (), label: str | None = None, encoding: str | None = None
) -> Samples:
    """Read and check a path, a Dataset, a DataLoader, `(inputs, labels)` or inputs alone.

    `text` names one column or a pair, and `label` one; they are guessed where that is clear. With `labels="optional"`
    the labels are None if the source has none, and with `"ignored"` always.
    """
    text = [text] if isinstance(text, str) else text
    if isinstance(source, str | os.PathLike | Shards):
        where = str(source)
        samples = _read_path(source if isinstance(source, Shards) else locate(source), labels, text, label)
    else:
        where = "the data"
        samples = ObjectReader(labels, text, label).read(source)
    if not len(samples):
        raise HaltwiseError(f"Expected samples in {where}, but it is empty. Pass data with at least one row.")
    if labels == "required" and samples.labels is None:
        raise HaltwiseError(
            f"Expected labels in {where}, but found inputs alone. Labels come from a subfolder per class of images, "
            "an array y in a .npz file, an IDX labels file beside the images, or (inputs, labels). "
            "To do without, pass --no-labels."
        )
    return replace(samples, labels=None) if labels == "ignored" else samples


def stream_samples(
    source: Any, rows: int, *, text: Sequence[str] = (), encoding: str | None = None
) -> Iterator[Samples]:
    """The inputs in order, in windows of at most `rows`. Tables with a row per line take constant memory."""
    if rows < 1:
        raise HaltwiseError(f"Expected at least 1 row per window, but got {rows}. Pass a positive number.")
    text = [text] if isinstance(text, str) else text
    if isinstance(source, str | os.PathLike) and (table := _as_table(locate(source), text)):
        return text_windows(table, rows, "ignored", text, None)
    samples = read_samples(source, labels="ignored", text=text)
    return (samples.take(range(len(samples))[start : start + rows]) for start in range(0, len(samples), rows))


def _as_table(source: Path | Shards, wanted: Sequence[str]) -> tables.Table | None:
    if (
        isinstance(source, Path)
        and source.is_dir()
        and (files := tables_in(source))
        and not arrays.idx_images_in(source)
    ):
        source = joined(files)
    if isinstance(source, Shards):
        return tables.arrow_table(source.paths)
    return tables.open_table(source, wanted) if source.is_file() and extension(source) in tables.EXTENSIONS else None


def _read_path(path: Any, need: Need, text: Sequence[str], label: str | None) -> Samples:
    if table := _as_table(path, [*text, label] if label else text):
        return next(text_windows(table, None, need, text, label))
    if path.is_dir():
        try:
            return _read_folder(path, need)
        except OSError as error:
            raise HaltwiseError(f"Could not list {error.filename}: {error.strerror}. Check its permissions.") from error
    if path.suffix.lower() in images.EXTENSIONS:
        return ObjectReader(need).read([path])
    if path.suffix.lower() in (".npy", ".npz"):
        inputs, labels = arrays.read_numpy(path, label)
        return ObjectReader(need, text).read(inputs if labels is None else (inputs, labels))
    if extension(path) not in NOT_READ and arrays.is_idx(path):
        return _read_idx_pair(path, need)
    raise HaltwiseError(
        "Expected a table (.csv, .tsv, .jsonl, .json, .txt, .parquet, .xlsx), arrays (.npz, .npy, IDX) or images, "
        f"but got {path}. {NOT_READ.get(extension(path), 'Convert it, or give it the extension of its format.')}"
    )


def _read_folder(folder: Path, need: Need) -> Samples:
    if idx := arrays.idx_images_in(folder):
        return _read_idx_pair(idx, need)
    paths, classes = images.list_images(folder, by_class=need != "ignored")
    images.check_images(paths)
    return Samples("image", paths, classes, {"file": [path.relative_to(folder).as_posix() for path in paths]})


def _read_idx_pair(path: Path, need: Need) -> Samples:
    inputs = arrays.read_idx(path)
    if inputs.ndim < 2:
        raise HaltwiseError(f"Expected IDX images, but {path} holds labels. Pass the images file beside it.")
    beside = None if need == "ignored" else arrays.idx_labels_beside(path)
    return ObjectReader(need).read((inputs, arrays.read_idx(beside) if beside else None))
