"""A function as the reference, asked about each input once."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, SupportsFloat

from haltwise.data.samples import Samples, as_labels
from haltwise.inference.decoding import Label
from haltwise.inference.errors import HaltwiseError, first_line, warn
from haltwise.inference.progress import track
from haltwise.models.users_code import CALL, FACTORY, imported
from haltwise.outputs.function_answers import Answer

#: The inputs in one call.
BATCH = 16
#: After this many inputs in a row have failed, the function is taken to be down.
FAILURES = 2 * BATCH
#: Between uses it remembers this many answers.
REMEMBERED = 200_000

#: By each input's hash, its answer and the seconds that it took.
Known = dict[str, tuple[Answer, float]]


class Function:
    """`model` is a callable from a list of inputs to a list of answers, or "call:module:function"."""

    def __init__(self, model: object) -> None:
        self.call: Callable[[list[Any]], Any]
        named = FACTORY.fullmatch(model.removeprefix(CALL)) if isinstance(model, str) else None
        if named:
            self.call = imported(named["module"], named["name"])
        elif callable(model):
            self.call = model
        else:
            raise HaltwiseError(f"Expected a function or call:module:function as the reference, but got {model!r:.60}.")
        self.name: str = model if isinstance(model, str) else getattr(model, "__qualname__", type(model).__name__)
        self.known: Known = {}
        self.journal: Path | None = None

    @property
    def seconds(self) -> float:
        """The mean time for one input."""
        return math.fsum(seconds for _, seconds in self.known.values()) / len(self.known)

    @contextmanager
    def journalled(self, path: Path | None) -> Iterator[None]:
        """Meanwhile each answer goes into that file at once, and those that an interrupted run left there count."""
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.known |= self.read(path)
        self.journal = path
        try:
            yield
        finally:
            self.journal = None

    def read(self, path: Path) -> Known:
        """Read this function's answers from a journal, if there is one."""
        answers = {}
        for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
            with suppress(ValueError):  # An interruption may have cut a line short.
                name, key, label, seconds, *scores = json.loads(line)
                if name == self.name:
                    answers[key] = Answer(label, tuple(map(tuple, scores))), seconds
        return answers

    def write(self, path: Path) -> None:
        """Replace a journal by one of all the answers that are known."""
        path.write_text("".join(self._lines(self.known)), encoding="utf-8")

    def answers(self, samples: Samples) -> list[Answer]:
        """Ask about the inputs that are new. The answer to one on which the function fails has no label."""
        keys = [each.hex() for each in samples.hashes()]
        new = list({key: row for row, key in enumerate(keys) if key not in self.known}.items())
        failures: list[Exception] = []
        streak = 0
        starts = range(0, len(new), BATCH)
        for start in track(starts, "Asking the reference") if len(starts) > 1 else starts:
            batch = {key: samples.items[row] for key, row in new[start : start + BATCH]}
            errors = self._ask(batch)
            failures += errors
            streak = streak + len(batch) if len(errors) == len(batch) else 0
            if streak >= FAILURES:
                raise HaltwiseError(
                    f"The reference failed on {streak} inputs in a row, with {first_line(errors[-1])}. Mend it, and "
                    "run the same command again: with --out, its answers so far are kept."
                ) from errors[-1]
        if failures:
            warn(f"The reference failed on {len(failures):,} inputs, first with {first_line(failures[0])}.")
        found = [self.known[key][0] if key in self.known else Answer() for key in keys]
        if len(self.known) > REMEMBERED and self.journal is None:
            self.known = dict(list(self.known.items())[-REMEMBERED // 2 :])
        return found

    def _ask(self, batch: Mapping[str, object]) -> list[Exception]:
        """Ask about a batch, and give an error for each unanswered input. If a call raises, each is asked alone."""
        start = time.perf_counter()
        try:
            given = self.call(list(batch.values()))
        except Exception as error:
            if len(batch) == 1:
                return [error]
            return [each for key, item in batch.items() for each in self._ask({key: item})]
        seconds = (time.perf_counter() - start) / len(batch)
        answers = _as_answers(given, len(batch))
        pairs = zip(batch, answers, strict=True)
        self._learn({key: (each, seconds) for key, each in pairs if each.label is not None})
        return [ValueError("an empty answer") for each in answers if each.label is None]

    def _learn(self, answered: Mapping[str, tuple[Answer, float]]) -> None:
        self.known |= answered
        if self.journal is not None:
            with self.journal.open("a", encoding="utf-8") as file:
                file.writelines(self._lines(answered))

    def _lines(self, answers: Mapping[str, tuple[Answer, float]]) -> Iterator[str]:
        for key, (answer, seconds) in answers.items():
            yield f"\n{json.dumps([self.name, key, answer.label, seconds, *answer.scores])}"


def _as_answers(given: object, count: int) -> list[Answer]:
    """Read what a function returned: classes, or what a transformers pipeline gives, with its scores."""
    try:
        if not isinstance(given, Sequence) or isinstance(given, str):
            return list(map(Answer, as_labels(given, count, partial=True)))
        named = list(map(_named, given))
        labels = as_labels([each[0][0] if each else None for each in named], count, partial=True)
        return [
            Answer() if label is None else Answer(label, _scores(own)) for label, own in zip(labels, named, strict=True)
        ]
    except (HaltwiseError, TypeError) as error:
        raise HaltwiseError(
            f"Expected the reference to return a list with one class for each of its {count} inputs, but got "
            f"{given!r:.100}. Wrap it in a function that does."
        ) from error


def _named(answer: Any) -> list[tuple[object, float]]:
    """List the labels that one answer names, each with its score or NaN. The first is its class."""
    if isinstance(answer, Mapping) and "labels" in answer:
        pairs = list(zip_longest(answer["labels"], answer.get("scores", ())))
    else:
        entries = answer if isinstance(answer, list) and answer and isinstance(answer[0], Mapping) else [answer]
        pairs = [(e.get("label", e), e.get("score")) if isinstance(e, Mapping) else (e, None) for e in entries]
    named = [(label, float(score) if isinstance(score, SupportsFloat) else math.nan) for label, score in pairs]
    # A pipeline may list all of its labels in the model's order.
    return sorted(named, key=lambda each: -each[1]) if all(math.isfinite(score) for _, score in named) else named


def _scores(named: Sequence[tuple[object, float]]) -> tuple[tuple[Label, float], ...]:
    return tuple((as_labels([label], 1)[0], score) for label, score in named if math.isfinite(score))
