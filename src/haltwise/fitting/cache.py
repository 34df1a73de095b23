"""What a fit computes for each input, kept for the rest of that fit and for the next one."""

import json
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.preprocessing import Items, TextPreprocessor
from haltwise.inference.progress import log, track
from haltwise.inference.ragged import PerSample, laid_out, values_of
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.feed import BATCH, Feed, collect
from haltwise.models.fingerprints import digest, fingerprint
from haltwise.models.inputs import Inputs
from haltwise.models.preprocessors import preprocess_fixed_items

#: Inputs are answered and stored this many at a time, or a batch at a time if each has many positions.
CHUNK = 256
#: How long to wait for another fit of the same model to finish a write.
LOCK_SECONDS = 600


def identity(model: Attached) -> str:
    """Hash all that decides a model's features: its weights, its code as it was exported, and where it is tapped."""
    stages = [(stage.graph.code, fingerprint(stage.graph)) for cut in model.cuts[:1] for stage in cut.stages]
    taps = [(tap.path, tap.pooling, tap.logarithm, tap.shape[-1]) for tap in model.taps]
    # A fingerprint is of floats alone, and integers may be tokens, such as those of a zero-shot model's hypotheses.
    integers = [each.tolist() for each in model.model.state_dict().values() if _is_integral(each)]
    return digest(stages or fingerprint(model.model), integers, [str(cut.signature) for cut in model.cuts[:1]], taps)


def _is_integral(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def lasting_folder(name: str) -> Path | None:
    """Make the folder of that name in the user's cache, for its owner alone. It is None if that cannot be written."""
    root = Path(os.environ.get("HALTWISE_CACHE") or Path(os.path.expanduser("~"), ".cache", "haltwise"))  # noqa: PTH111
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (root / name).mkdir(mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=root / name).close()
    except OSError as error:
        log.info("Nothing is cached, since %s cannot be written (%s). HALTWISE_CACHE moves it.", root, error.strerror)
        return None
    return root / name


@dataclass(frozen=True)
class Question:
    """A computation to cache: `compute` gives so many `columns` for a batch, and `name` identifies all of that."""

    name: str
    compute: Callable[[Inputs], Iterable[Tensor]]
    columns: int
    description: str


class Cache:
    """The tokens, features and answers of the inputs that `feed` prepares, in one SQLite file in `folder`."""

    def __init__(self, folder: Path, database: sqlite3.Connection, feed: Feed) -> None:
        self.folder = folder
        self.database = database
        self.feed = feed
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("CREATE TABLE IF NOT EXISTS kept (key BLOB PRIMARY KEY, value BLOB)")
        if isinstance(feed.preprocessor, TextPreprocessor):
            feed.preprocessor.recall = self._tokens

    @classmethod
    @contextmanager
    def open(cls, backbone: Backbone, lasts: bool) -> Iterator["Cache"]:
        """Open the cache of this model and its preprocessing. One that does not last is deleted at the end."""
        with ExitStack() as stack:
            # Without exported stages there is no telling whether the model's code has changed.
            folder = lasting_folder(_name_of(backbone)) if lasts and backbone.attached.cuts else None
            folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="haltwise-")))
            try:
                database = stack.enter_context(closing(sqlite3.connect(folder / "inputs.sqlite", LOCK_SECONDS)))
                cache = cls(folder, database, backbone.feed)
                stack.callback(cache.release)
                yield cache
            except sqlite3.DatabaseError as error:
                raise HaltwiseError(
                    f"The cache in {folder} cannot be used ({first_line(error)}). Delete that folder, or set "
                    "HALTWISE_CACHE to one with more room."
                ) from error

    def release(self) -> None:
        """Let the preprocessor tokenise for itself again, as it will when the model is timed and served."""
        if isinstance(self.feed.preprocessor, TextPreprocessor):
            self.feed.preprocessor.recall = None

    def fill(self, question: Question, samples: Samples, enough: Callable[[int], bool] = lambda done: False) -> Samples:
        """Answer those `samples` that are not kept yet, in order, until `enough` are done. Returns the ones done."""
        size = BATCH if self.feed.preprocessor.context else self.feed.rows_within(CHUNK, BATCH)
        for start in track(range(0, len(samples), size), question.description):
            chunk = samples.take(range(len(samples))[start : start + size])
            hashes = chunk.hashes()
            kept = self._get(_keys(question.name, question.columns - 1, hashes))
            if new := {key: row for row, key in enumerate(hashes) if kept[row] is None}:
                if enough(start):
                    return samples.take(range(start))
                self._answer(question, chunk.take(new.values()))
        return samples

    def read(self, question: Question, column: int, samples: Samples) -> PerSample:
        """Read one column of the answers for `samples`, which `fill` has done."""
        layout = self.feed.layout(samples)
        values = np.frombuffer(bytearray().join(self._get(_keys(question.name, column, samples.hashes()))), np.float32)
        return laid_out(torch.from_numpy(values).view(len(samples if layout is None else layout.values), -1), layout)

    def answers(self, question: Question, samples: Samples) -> list[PerSample]:
        """Give every column of the answers for all `samples`."""
        self.fill(question, samples)
        return [self.read(question, column, samples) for column in range(question.columns)]

    def _answer(self, question: Question, samples: Samples) -> None:
        layout = self.feed.layout(samples)
        ends = np.arange(1, len(samples)) if layout is None else layout.starts[1:-1]
        columns = [torch.zeros(0)] * question.columns
        if layout is None or len(layout.values):
            columns = list(map(values_of, collect(question.compute, self.feed, samples, question.description)))
        with self.database:
            for column, values in enumerate(columns):
                self._put(_keys(question.name, column, samples.hashes()), np.split(values.numpy(), ends))

    def _tokens(self, texts: Items, tokenise: Callable[[Items], list[Any]]) -> list[Any]:
        keys = _keys("tokens", 0, Samples("text", texts).hashes())
        kept = dict(zip(keys, self._get(keys), strict=True))
        if new := {key: text for key, text in zip(keys, texts, strict=True) if kept[key] is None}:
            kept.update(zip(new, map(json.dumps, tokenise(list(new.values()))), strict=True))
            with self.database:
                self._put(new, map(kept.get, new))
        return [json.loads(kept[key]) for key in keys]

    def _get(self, keys: Iterable[bytes]) -> list[Any]:
        rows = (self.database.execute("SELECT value FROM kept WHERE key = ?", (key,)).fetchone() for key in keys)
        return [row and row[0] for row in rows]

    def _put(self, keys: Iterable[bytes], values: Iterable[Any]) -> None:
        self.database.executemany("INSERT OR REPLACE INTO kept VALUES (?, ?)", zip(keys, values, strict=True))


def _keys(name: str, column: int, hashes: Sequence[bytes]) -> list[bytes]:
    prefix = bytes.fromhex(digest(name, column))
    return [prefix + each for each in hashes]


def _name_of(backbone: Backbone) -> str:
    """Name a model's folder in the cache. Two preprocessors may agree on any example, so their files count too."""
    preprocessor = backbone.feed.preprocessor
    examples = [values.numpy().tobytes() for values in preprocess_fixed_items(preprocessor).values()]
    with tempfile.TemporaryDirectory() as scratch:
        preprocessor.write(Path(scratch))
        files = [path.read_bytes() for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
    return digest(identity(backbone.attached), preprocessor.settings(), examples, files, torch.__version__)
