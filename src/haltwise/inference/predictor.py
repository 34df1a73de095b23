"""From raw inputs to answers: preprocess, run, decode."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from haltwise.inference.decoding import Decoder, Result, is_void
from haltwise.inference.errors import warn
from haltwise.inference.preprocessing import (
    QUERY_INDEX,
    WINDOW,
    WORD_MASK,
    Items,
    Preprocessor,
    at_positions,
    in_windows,
)
from haltwise.inference.progress import track
from haltwise.inference.ragged import Ragged, laid_out, values_of
from haltwise.inference.session import Session

T = TypeVar("T")

#: In the metadata of a file that runs texts in groups of like length, however they are batched.
GROUPED = "grouped"
#: Texts are tokenised a window at a time, so this many batches are kept ready to last while the next one is.
TEXT_BATCHES_AHEAD = 8


def is_grouped(session: Session) -> bool:
    """Tell whether a session's file sorts a batch into groups by itself, and so is best given a whole pool of texts."""
    return GROUPED in session.runtime.get_modelmeta().custom_metadata_map


class GraphRunner:
    """Answers arrays with the `session` of a plan's file, whose exits have these `costs`."""

    def __init__(self, session: Session, costs: Sequence[float]) -> None:
        self.session = session
        self.costs = np.array([*costs, np.nan], np.float32)  # A row that was held back has an exit beyond them.
        self.has_policy = len(costs) > 1
        self.pools = is_grouped(session)

    def __call__(self, inputs: Any) -> Result[np.ndarray]:
        queries = inputs.get(QUERY_INDEX) if self.has_policy else None  # A policy compares a query's candidates.
        output, exits = self.session(inputs, by_rows=True, queries=queries)
        return Result(output, exits, self.costs[exits.astype(np.int64)])


@dataclass(frozen=True)
class Predictor:
    """`run` answers one batch of at most `batch_size` rows, as `preprocessor` makes it, in any runtime."""

    preprocessor: Preprocessor
    run: Callable[[object], Result[np.ndarray]]
    decoder: Decoder
    batch_size: int
    #: Without a policy, rows that it would compare need not share a batch.
    has_policy: bool = True
    #: Whether `run` makes its own batches of like length. It then gets pools of texts, whose survivors fill those.
    pools: bool = False
    #: So many items are prepared together, and sorted by length.
    window: int = WINDOW

    def predict(self, items: Sequence[object]) -> Result[np.ndarray]:
        """Give the decoded answers, in the order of `items`."""
        items = self.preprocessor.prepared(items)
        layout = self.preprocessor.layout(items)
        if len(items) == 1 and layout is None:  # A lone row needs no sorting, no thread and no putting back.
            [(_, inputs)] = self.preprocessor.batches(items, 1)
            own = self.run(inputs)
            result: Result[Any] = Result(
                own.output.astype(np.float32), own.exit.astype(np.int64), own.cost.astype(np.float32)
            )
        else:
            result = self._in_batches(items, layout)
        if broken := np.count_nonzero(is_void(values_of(result.output))):
            warn(f"The scores of {broken} inputs are not finite, so their answers are void.")
        return self.decoder.decode(result, items)

    def _in_batches(self, items: Items, layout: Ragged | None) -> Result[Any]:
        """Run all `items`, while a thread prepares the next batches."""
        preprocessor = self.preprocessor
        batching = preprocessor.served if self.has_policy else partial(preprocessor.batches, sort=True)
        batches = in_windows(preprocessor.pooled if self.pools else batching, items, self.batch_size, self.window)
        rows = len(items) if layout is None else int(layout.opens.sum())
        if len(items) > 1 and rows > self.batch_size:  # A single batch is not worth a thread.
            batches = read_ahead(batches, TEXT_BATCHES_AHEAD if preprocessor.takes == "text" else 1)

        positions = len(items) if layout is None else len(layout.values)
        output = np.empty((positions, self.decoder.width), np.float32)
        exits = np.empty(positions, np.int64)
        costs = np.empty(positions, np.float32)
        progress = track(range(positions), "Predicting")
        for places, inputs in batches:
            result = self.run(inputs)
            words = inputs[WORD_MASK].sum(1) if WORD_MASK in preprocessor.context else 1
            index = np.array(places, np.int64)
            output[index] = at_positions(result.output, inputs)
            exits[index] = result.exit.repeat(words)
            costs[index] = result.cost.repeat(words)
            deque(islice(progress, len(places)), 0)
        return Result(*(laid_out(each, layout) for each in (output, exits, costs)))


def read_ahead(items: Iterable[T], count: int = 1) -> Iterator[T]:
    """Yield `items`, none of which is None, while a thread fetches the next `count`."""
    fetch = partial(next, iter(items), None)
    reader = ThreadPoolExecutor(1)
    try:
        coming = deque(reader.submit(fetch) for _ in range(count))
        while (item := coming.popleft().result()) is not None:
            coming.append(reader.submit(fetch))
            yield item
    finally:
        reader.shutdown(cancel_futures=True)
