"""From raw inputs to answers: preprocess, run, decode."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from haltwise.inference.decoding import Decoder, Result, is_void
from haltwise.inference.errors import warn
from haltwise.inference.preprocessing import WINDOW, WORD_MASK, Batch, Items, Preprocessor, at_positions
from haltwise.inference.progress import track
from haltwise.inference.ragged import laid_out

T = TypeVar("T")


@dataclass(frozen=True)
class Predictor:
    """`run` answers one batch of at most `batch_size` rows, as `preprocessor` makes it, in any runtime."""

    preprocessor: Preprocessor
    run: Callable[[object], Result[np.ndarray]]
    decoder: Decoder
    batch_size: int
    #: Without a policy, rows that it would compare need not share a batch.
    has_policy: bool = True

    def predict(self, items: Sequence[object]) -> Result[np.ndarray]:
        """The decoded answers, in the order of `items`."""
        items = self.preprocessor.prepared(items)
        layout = self.preprocessor.layout(items)
        rows = len(items) if layout is None else int(layout.opens.sum())
        batching = self.preprocessor.served if self.has_policy else partial(self.preprocessor.batches, sort=True)
        batches: Iterable[Batch] = in_windows(batching, items, self.batch_size)
        if min(rows, len(items) * self.batch_size) > self.batch_size:  # A single batch is not worth a thread.
            batches = track(read_ahead(batches), "Predicting", -(-rows // self.batch_size))

        positions = len(items) if layout is None else len(layout.values)
        output = np.empty((positions, self.decoder.width), np.float32)
        exits = np.empty(positions, np.int64)
        costs = np.empty(positions, np.float32)
        for places, inputs in batches:
            result = self.run(inputs)
            words = inputs[WORD_MASK].sum(1) if WORD_MASK in self.preprocessor.context else 1
            output[places] = at_positions(result.output, inputs)
            exits[places] = result.exit.repeat(words)
            costs[places] = result.cost.repeat(words)

        if broken := np.count_nonzero(is_void(output)):
            warn(f"The scores of {broken} inputs are not finite, so their answers are void.")
        return self.decoder.decode(Result(*(laid_out(each, layout) for each in (output, exits, costs))), items)


def in_windows(batches: Callable[[Items, int], Iterable[Batch]], items: Items, size: int) -> Iterator[Batch]:
    """The `batches` of `WINDOW` items at a time, with their positions counted from the very first."""
    seen = 0
    for start in range(0, len(items), WINDOW):
        before = seen
        for places, inputs in batches(items[start : start + WINDOW], size):
            seen += len(places)
            yield [before + place for place in places], inputs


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
