"""An exported model, which opens by itself: with ONNX Runtime, `tokenizers`, NumPy and Pillow."""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from haltwise.data.arrays import check_finite, read_numpy
from haltwise.data.samples import Samples
from haltwise.data.sources import Reader
from haltwise.inference.certificate import Certificate, Json
from haltwise.inference.decoding import Decoder, Result
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.manifest import SERVED, check_files, read_manifest
from haltwise.inference.pixels import ImageProcessor
from haltwise.inference.predictor import GraphRunner, Predictor
from haltwise.inference.preprocessing import RETRIEVER_SCORE, Preprocessor, fixed_items
from haltwise.inference.ranking import NEEDS_SCORES
from haltwise.inference.resizer import Resizer
from haltwise.inference.session import FIRST_EXIT, LAST_EXIT, Session
from haltwise.inference.standalone import Arrays, decoder_of, preprocessor_of
from haltwise.inference.weights import GRAPH
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.tables import PredictOptions

#: In a saved folder the metadata lie beside the graph, so that a new certificate needs no new graph.
FACTS = "facts.json"
BATCH = 32
ARRAY_FILES = (".npy", ".npz")
#: Image processors round differently. A processor that is further off than this, on average, does something else.
PIXEL_ROUNDING = 0.01


class Exported(Answerer):
    """An exported model, whose `predict` and `rank` are those of the original but give NumPy arrays."""

    def __init__(self, path: Path, threads: int = 0, facts: Json | None = None) -> None:
        if not path.is_file():
            raise HaltwiseError(f"Expected an exported model, but {path} does not exist. Make one with `export`.")
        self.path = path
        self.session = Session(path, threads)
        self._facts = _facts_of(self.session, path, facts or {})
        self._decoder = decoder_of(self._facts)
        names = [*self.session.inputs, *self.session.optional]
        self._preprocessor = preprocessor_of(self._facts, beside(path), names)
        costs = self._facts.get("costs", [np.nan] * len(self.exit_names))
        self._runner = GraphRunner(self.session, costs)
        self._arguments = (path.absolute(), threads, facts)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Have a copy, as for scikit-learn's `n_jobs`, open the file again, since a session cannot be pickled."""
        return type(self), self._arguments

    @classmethod
    def in_folder(cls, folder: Path, threads: int = 0) -> "Exported | None":
        """Open the graph in a saved model's folder, or give None if it has none."""
        settings, payload = read_manifest(folder)
        if f"{SERVED}/{GRAPH}" not in settings["files"]:
            return None
        with ThreadPoolExecutor(1) as other:  # Checking takes about as long as opening.
            checked = other.submit(check_files, settings, payload, SERVED)
            try:
                return cls(payload / SERVED / GRAPH, threads, json.loads((payload / SERVED / FACTS).read_bytes()))
            finally:
                checked.result()

    @property
    def decoder(self) -> Decoder:
        return self._decoder

    @property
    def preprocessor(self) -> Preprocessor:
        return self._preprocessor

    @property
    def facts(self) -> Json:
        return self._facts

    @property
    def can_halt(self) -> bool:
        return LAST_EXIT in self.session.optional

    @property
    def certificate(self) -> Certificate:
        return Certificate.from_json(self.facts["certificate"])

    @property
    def exit_names(self) -> list[str]:
        return list(self.facts["exits"])

    def __call__(self, *args: Any, **kwargs: Any) -> Result[np.ndarray]:
        """Answer one batch of the arrays that the original model takes."""
        inputs = dict(zip(self.session.inputs, args, strict=False)) | kwargs
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        for name in inputs.keys() - {RETRIEVER_SCORE}:
            check_finite(np.atleast_1d(inputs[name]))
        if getattr(self.preprocessor, "scored", False) and RETRIEVER_SCORE not in inputs:
            raise HaltwiseError(NEEDS_SCORES.replace("retriever_scores", RETRIEVER_SCORE))
        return self._run({}, self.preprocessor.default_context(inputs) | inputs)

    def answer(
        self,
        samples: Samples,
        full: bool = False,
        batch_size: int | None = None,
        last_exit: int | None = None,
        first_exit: int = 0,
    ) -> Result[np.ndarray]:
        preprocessor = Arrays() if samples.kind == "tensor" else self.preprocessor
        if len(samples) and preprocessor.takes not in (samples.kind, "image"):
            takes = preprocessor.takes
            raise HaltwiseError(
                f"This model was fitted on {takes}s, but these data are {samples.kind}s. Pass {takes}s."
            )
        first_exit = len(self.exit_names) if full else first_exit if self.facts.get("skips") else 0
        steering = {FIRST_EXIT: first_exit or None, LAST_EXIT: last_exit}
        run = partial(self._run, {name: np.array(at, np.int64) for name, at in steering.items() if at is not None})
        has_policy = len(self.exit_names) > 1
        predictor = Predictor(preprocessor, run, self.decoder, batch_size or BATCH, has_policy, self._runner.pools)
        return predictor.predict(samples.items)

    def check_options(self, audit: float | None, full: bool, batch_size: int | None) -> None:
        super().check_options(audit, full, batch_size)
        reference = self.facts.get("reference")
        if (full and reference != "float32") or (audit and reference is None):
            cause = "is from an earlier haltwise" if "reference" not in self.facts else "lacks the original model"
            cause = "has the original model in int8 alone" if reference == "int8" else cause
            raise HaltwiseError(
                f"{'--full' if full else '--audit'} runs the original model, but {self.path.name} {cause}. Use the "
                "saved folder."
            )

    def read_samples(self, inputs: Any, text: Sequence[str | int], encoding: str | None) -> Samples:
        """Read inputs without torch, which the general reader of Python's objects needs."""
        if isinstance(inputs, str | Path) and Path(inputs).suffix.lower() in ARRAY_FILES:
            inputs, _ = read_numpy(Path(inputs))
        if isinstance(inputs, Iterator):
            inputs = list(inputs)
        if isinstance(inputs, Mapping) and not isinstance(inputs.get("query"), str):
            inputs = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=False)]
        elif isinstance(inputs, tuple) and all(hasattr(part, "__array__") for part in inputs):
            return _tensors(list(zip(*map(np.asarray, inputs), strict=True)))
        elif hasattr(inputs, "__array__") and not hasattr(inputs, "columns"):
            inputs = np.asarray(inputs)
        if not isinstance(inputs, list | tuple | np.ndarray) or self.decoder.kind == "ranking":
            return super().read_samples(inputs, text, encoding)
        return self._listed(inputs, text) if len(inputs) else Samples("text", [])

    def _listed(self, items: Any, text: Sequence[str | int]) -> Samples:
        first = items[0]
        if isinstance(first, Mapping):
            if all(hasattr(value, "__array__") and not isinstance(value, str) for value in first.values()):
                return _tensors(items)
            return Reader("ignored", text, None, None, self.decoder.kind).records(items)
        is_array = isinstance(first, np.ndarray) and first.dtype.kind in "biuf"
        are_pixels = isinstance(first, Image.Image | Path) or (is_array and first.dtype == np.uint8 and first.ndim > 1)
        if is_array or are_pixels:
            return Samples("image", items) if are_pixels and self.preprocessor.takes != "tensor" else _tensors(items)
        if all(isinstance(item, str) for item in items):
            return Samples("text", list(map(str, items)))
        if not all(isinstance(item, tuple | list) and list(map(type, item)) == [str, str] for item in items):
            raise HaltwiseError(
                f"Expected texts, pairs of texts, images or arrays, all of one kind, but got {items!r:.80}."
            )
        return Samples("text", list(map(tuple, items)))

    def stream(self, source: Path, rows: int, options: PredictOptions) -> Iterator[Samples]:
        if source.suffix.lower() not in ARRAY_FILES:
            return super().stream(source, rows, options)
        samples = self.read(source)
        return (samples.take(range(len(samples))[start : start + rows]) for start in range(0, len(samples), rows))

    def _run(self, steering: Mapping[str, np.ndarray], inputs: Any) -> Result[np.ndarray]:
        session = self.session
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(session.inputs, inputs if isinstance(inputs, tuple) else [inputs], strict=False))
        if "inputs" in session.inputs:  # As Perceiver calls them.
            inputs = {"inputs" if name in ("input_ids", "pixel_values") else name: inputs[name] for name in inputs}
        feeds = {**inputs, **steering}
        return self._runner({name: feeds[name] for name in (*session.inputs, *session.optional) if name in feeds})

    def __repr__(self) -> str:
        return f"Exported({str(self.path)!r}, exits={self.exit_names})"


def _tensors(rows: Any) -> Samples:
    """Check rows that are each an array, or a tuple or a mapping of arrays, and make them samples."""
    if isinstance(rows, np.ndarray):
        check_finite(rows)
    else:
        for index, row in enumerate(rows):
            for part in row.values() if isinstance(row, Mapping) else row if isinstance(row, tuple) else [row]:
                check_finite(np.asarray(part)[None], index)
    return Samples("tensor", rows)


def beside(graph: Path) -> Path:
    """Name the folder of a graph's preprocessing."""
    return graph.with_suffix(".preprocessor")


def write_preprocessor(preprocessor: Preprocessor, folder: Path, input_names: Sequence[str]) -> bool:
    """Write the preprocessor's files, and say whether haltwise gives the same inputs from them without transformers."""
    folder.mkdir(exist_ok=True)
    try:
        preprocessor.write(folder)
    except Exception as error:
        if "(os error" not in str(error):  # As the tokenizers package reports a full disk.
            raise
        raise OSError(str(error)) from error
    settings = preprocessor.settings()
    (folder / "preprocessing.json").write_text(json.dumps(settings, indent=2) + "\n")
    if preprocessor.takes == "tensor":
        return True
    with suppress(HaltwiseError, KeyError, TypeError, ValueError, AttributeError):
        standalone = preprocessor_of({"preprocessing": settings, "standalone": True}, folder, input_names)
        if isinstance(standalone, ImageProcessor) and not isinstance(standalone.processor, Resizer):
            return False
        for items in fixed_items(preprocessor.takes, also_pairs=True):
            ours, theirs = (
                next(each.plain([])[0].batches(items, len(items)))[1] for each in (standalone, preprocessor)
            )
            pairs = [(ours[name], theirs[name]) for name in theirs] if isinstance(theirs, dict) else [(ours, theirs)]
            allowed = PIXEL_ROUNDING if preprocessor.takes == "image" else 0
            if not all(a.shape == b.shape and np.abs(a - b).mean() <= allowed for a, b in pairs):
                return False
        return True
    return False


def _facts_of(session: Session, path: Path, beside: Json) -> Json:
    """Read a file's metadata, and add the facts that are stored `beside` a folder's graph."""
    stored = session.runtime.get_modelmeta().custom_metadata_map
    facts = {}
    with suppress(ValueError):
        facts = {name: json.loads(value) for name, value in stored.items()} | beside
    if not {"exits", "certificate", "preprocessing"} <= facts.keys():
        raise HaltwiseError(
            f"Expected a file from `haltwise export`, but {path} lacks its metadata. Fit and export the model."
        )
    if "tags" in facts:  # Some windows of a text may have left already, and must leave at the same exit again.
        facts.pop("skips", None)
    # Earlier versions told their students only by name.
    return {"students": sum(name.startswith("student") for name in facts["exits"])} | facts
