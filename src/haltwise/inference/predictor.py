"""From raw inputs to answers: preprocess, run, decode."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from haltwise.inference.decoding import Decoder, Result
from haltwise.inference.errors import warn
from haltwise.inference.preprocessing import WINDOW, Batch, Preprocessor
from haltwise.inference.progress import track

T = TypeVar("T")


@dataclass(frozen=True)
class Predictor:
    """`run` answers one batch of at most `batch_size` rows, as `preprocessor` makes it, in any runtime."""

    preprocessor: Preprocessor
    run: Callable[[object], Result[np.ndarray]]
    decoder: Decoder
    batch_size: int

    def predict(self, items: Sequence[object]) -> Result[np.ndarray]:
        """The decoded answers, in the order of `items`."""
        batches: Iterable[Batch] = self._batches(items)
        if len(items) > self.batch_size:  # A single batch is not worth a thread.
            batches = track(read_ahead(batches), "Predicting", -(-len(items) // self.batch_size))

        output = np.empty((len(items), self.decoder.width), np.float32)
        exits = np.empty(len(items), np.int64)
        costs = np.empty(len(items), np.float32)
        for rows, inputs in batches:
            result = self.run(inputs)
            output[rows] = result.output
            exits[rows] = result.exit
            costs[rows] = result.cost

        # Minus infinity is how a model rules a class out.
        if broken := len(items) - np.count_nonzero(np.isfinite(output.max(1))):
            warn(f"The scores of {broken} inputs are not finite, so their answers are void.")
        return self.decoder.decode(Result(output, exits, costs))

    def _batches(self, items: Sequence[object]) -> Iterator[Batch]:
        for start in range(0, len(items), WINDOW):
            for rows, inputs in self.preprocessor.batches(items[start : start + WINDOW], self.batch_size, sort=True):
                yield [start + row for row in rows], inputs


def read_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, none of which is None, while a thread fetches the next one."""
    iterator = iter(items)

    def fetch() -> T | None:
        return next(iterator, None)

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(fetch)
        while (item := coming.result()) is not None:
            coming = reader.submit(fetch)
            yield item
