"""What a user's fitted model and its exported file do alike: `predict`, `rank`, the audit and whole files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Sized
from functools import cached_property
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from PIL import Image

from haltwise.data.samples import Samples
from haltwise.data.sources import read_samples, stream_samples
from haltwise.inference.audit import Audit, check_share
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Decoder, Result
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.images import open_image
from haltwise.inference.predictor import read_ahead
from haltwise.inference.preprocessing import WINDOW, Preprocessor
from haltwise.inference.progress import track
from haltwise.inference.ranking import NOT_FINITE, Query, RankingDecoder
from haltwise.prediction.tables import PredictOptions, Table, write_answers

T = TypeVar("T")

#: A query takes about as much room as this many texts.
CANDIDATES = 32


class Team(Protocol):
    """The processes that share a file."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]: ...


class Alone:
    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        return [value]


class Answerer(ABC):
    @property
    @abstractmethod
    def decoder(self) -> Decoder: ...

    @property
    @abstractmethod
    def preprocessor(self) -> Preprocessor: ...

    @property
    @abstractmethod
    def facts(self) -> Json:
        """The metadata of an exported file: see docs/onnx.md. An older file lacks `costs`, `audit` and `reference`."""

    @property
    def passes(self) -> int:
        """How often the reference reads each text, which is once for every label of a zero-shot classifier."""
        return len(asked["candidate_labels"]) if (asked := self.facts.get("zero_shot")) else 1

    @property
    @abstractmethod
    def can_halt(self) -> bool:
        """Whether `answer` takes a `last_exit`."""

    @abstractmethod
    def answer(
        self,
        samples: Samples,
        full: bool = False,
        batch_size: int | None = None,
        last_exit: int | None = None,
        first_exit: int = 0,
    ) -> Result[np.ndarray]:
        """Give the decoded answers. A sample that would go past `last_exit` gets a greater `exit`, and a void answer.

        The samples are known to pass the exits before `first_exit`, so what `facts["skips"]` lists for it is not run.
        """

    def warm(self, rows: int) -> None:  # noqa: B027 - most runtimes need nothing.
        """Prepare for batches of up to so many `rows`, so that the first requests do not wait for that."""

    def predict(
        self,
        inputs: object,
        *,
        full: bool = False,
        batch_size: int | None = None,
        text: Sequence[str | int] = (),
        encoding: str | None = None,
        audit: float | None = None,
    ) -> Result[Any]:
        """Answer texts, images, arrays or a file of them, in input order. `full` switches the exits off.

        The result also has `label` and `confidence`, or `score`, `labels`, `entities` or `ranking`, by the kind of
        output. With `audit`, that share of the early leavers is also run to the end, and drift is warned of: see
        `self.audit`.
        """
        self.check_options(audit, full, batch_size)
        samples = self.read(inputs, text, encoding)
        result = self.answer(samples, full, batch_size)
        if audit:
            self.auditor.update(*self._audited(samples, result, audit))
        return self.as_returned(result)

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        *,
        retriever_scores: object = None,
        return_documents: bool = False,
        full: bool = False,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> list[Json]:
        """Give the `corpus_id` and `score` of the best `top_k`, or of all. `documents` are in the retriever's order.

        `show_progress_bar` is accepted as sentence-transformers takes it, and changes nothing.
        """
        decoder = self.decoder
        if not isinstance(decoder, RankingDecoder):
            raise HaltwiseError(
                f"Expected a reranker, but this model's output is {decoder.kind}. Fit it on queries with documents."
            )
        if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < 1):
            raise HaltwiseError(f"Expected top_k as a positive whole number, but got {top_k!r}.")
        checked = Query.checked(query, documents, retriever_scores)
        self.check_options(None, full, batch_size)
        result: Any = self.answer(Samples("text", [checked]), full, batch_size)
        if result.ranking[0] is None:
            raise HaltwiseError(NOT_FINITE)
        ranking: list[Json] = result.ranking[0][:top_k]
        if top_k is not None and len(ranking) > decoder.top_k:
            warn(f"The certificate covers the top {decoder.top_k} alone. Fit with a larger --top-k to cover more.")
        return [each | {"text": checked.documents[each["corpus_id"]]} if return_documents else each for each in ranking]

    def predict_file(self, source: Path, options: PredictOptions) -> Json:
        """Answer a file in constant memory. Under `accelerate launch`, the processes share each window of rows."""
        self.check_options(options.audit, options.full, options.batch_size)
        team = self.team()
        rows = WINDOW * team.size // (CANDIDATES if isinstance(self.decoder, RankingDecoder) else 1)
        windows = self.stream(source, rows, options)

        def parts() -> Iterator[tuple[Table, Table, Result[np.ndarray]]]:
            for window in track(read_ahead(windows), f"Windows of {rows:,} rows"):
                first = len(window) * team.rank // team.size
                last = len(window) * (team.rank + 1) // team.size
                own = window.take(range(first, last)) if team.size > 1 else window
                result = self.answer(own, options.full, options.batch_size)
                if options.audit:
                    exits, changed = zip(*team.gather(self._audited(own, result, options.audit)), strict=True)
                    self.auditor.update([*chain(*exits)], [*chain(*changed)])
                yield from team.gather((own.columns, self.decoder.columns(result), result))

        summary = write_answers(parts(), len(self.facts["exits"]), options, team.rank == 0)
        return summary | {"audit": self.audit} if options.audit else summary

    @property
    def audit(self) -> Json:
        """The summary of all calls with `audit` since the model was made or loaded, and the `alarms` they raised."""
        return self.auditor.summary()

    @cached_property
    def auditor(self) -> Audit:
        if "audit" not in self.facts:
            raise HaltwiseError("This file is from an earlier haltwise, and so has no audit. Export it again.")
        return Audit(self.facts["exits"], **self.facts["audit"])

    def recheck(self, samples: Samples, result: Result[np.ndarray], chosen: list[int]) -> list[bool]:
        """Tell for each of the `chosen` samples whether the reference gives another answer."""
        reference = self.answer(samples.take(chosen), full=True)
        changed: list[bool] = self.decoder.changed(result.output[chosen], reference.output).tolist()
        return changed

    def read(self, inputs: Any, text: Sequence[str | int] = (), encoding: str | None = None) -> Samples:
        is_plain = type(inputs) is list and encoding is None and self.decoder.kind != "ranking"
        if is_plain and all(type(each) is str for each in inputs):  # The usual call is spared the general reader.
            return Samples("text", list(inputs))
        # An array (height, width, 3) could also be read as many grey images, each three pixels wide.
        shape: Sequence[int] = getattr(inputs, "shape", ())
        takes_images = self.preprocessor.takes == "image"
        if isinstance(inputs, Image.Image) or (takes_images and len(shape) == 3 and shape[2] in (3, 4)):
            inputs = [open_image(inputs, "RGB")]
        if (isinstance(inputs, list | tuple) or len(shape)) and isinstance(inputs, Sized) and len(inputs) == 0:
            return Samples("text", [])
        return self.read_samples(inputs, text, encoding)

    def read_samples(self, inputs: Any, text: Sequence[str | int], encoding: str | None) -> Samples:
        return read_samples(inputs, labels="ignored", text=text, encoding=encoding, output=self.decoder.kind)

    def stream(self, source: Path, rows: int, options: PredictOptions) -> Iterator[Samples]:
        return stream_samples(source, rows, text=options.text, encoding=options.encoding, output=self.decoder.kind)

    def check_options(self, audit: float | None, full: bool, batch_size: int | None) -> None:
        check_share(audit, full)
        if batch_size is not None and batch_size < 1:
            raise HaltwiseError(f"Expected a batch size of at least 1, but got {batch_size}.")

    def as_returned(self, result: Result[np.ndarray]) -> Result[Any]:
        return result

    def team(self) -> Team:
        return Alone()

    def _audited(self, samples: Samples, result: Result[np.ndarray], share: float) -> tuple[list[int], list[bool]]:
        exits = result.drawn_exits()
        chosen = self.auditor.choose(exits, share)
        return exits.tolist(), self.recheck(samples, result, chosen) if chosen else []
