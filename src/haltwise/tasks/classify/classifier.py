"""A fitted classifier: the user's model with exits, its policy and its certificate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from haltwise.data.samples import Samples
from haltwise.data.sources import read_samples
from haltwise.deploy.fitted import Fitted
from haltwise.inference.audit import Audit, check_share
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.images import open_image
from haltwise.inference.preprocessing import WINDOW
from haltwise.inference.progress import track
from haltwise.models.attached import Attached
from haltwise.models.feed import Feed, answer
from haltwise.models.inputs import Inputs, name_inputs, rows_in
from haltwise.models.sources import Source
from haltwise.runtimes.base import pool_size, read_ahead
from haltwise.stopping.rules import top_probability
from haltwise.tasks.classify.classes import Classes, Label


@dataclass(frozen=True)
class Prediction(Result):
    """A `Result` whose `output` is logits (rows, classes), with each row's class and its probability (rows,)."""

    label: list[Label]
    confidence: Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(Fitted):
    """Call it as you would the original model, or `predict` on raw data."""

    task = "classify"

    source: Source
    original: Attached
    exiting: Attached
    classes: Classes
    feed: Feed
    precision: str
    #: A synthetic batch, from which the stages are exported and with which `load` checks them.
    probe: Inputs
    #: The column whose rows belong together, for whatever is certified later too.
    group: str | None

    @property
    def device(self) -> torch.device:
        return self.feed.device

    def exit_name(self, exit: int) -> str:
        return self.original.taps[exit].path or "output"

    def __repr__(self) -> str:
        return f"Classifier({type(self.source.model).__name__}, verdict={self.verdict!r}, exits={self.exit_names})"

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Result:
        """Answer the tensors that the original model takes, on the device that they came from."""
        inputs = {**name_inputs(args, self.exiting.names), **kwargs} if args and kwargs else args or kwargs
        batch, home = self.feed.place(inputs), (args[0] if args else next(iter(kwargs.values()))).device
        result = answer(self.runner(), batch, self.probe) if rows_in(batch) else self._nothing()
        return result if result.output.device == home else Result(*(part.to(home) for part in vars(result).values()))

    def predict(
        self,
        inputs: Any,
        *,
        full: bool = False,
        batch_size: int | None = None,
        text: Sequence[str] = (),
        audit: float | None = None,
    ) -> Prediction:
        """Classify texts, images, arrays or a file of them, in input order. `full` switches the exits off.

        With `audit`, that share of the early leavers is also run to the end, and drift is warned of: see `self.audit`.
        """
        check_share(audit, full)
        if isinstance(inputs, Image.Image) or self._is_one_photo(inputs):
            inputs = [open_image(inputs, "RGB")]
        empty = isinstance(inputs, list | tuple | Tensor | np.ndarray) and len(inputs) == 0
        samples = Samples("text", []) if empty else read_samples(inputs, labels="ignored", text=text)
        starts = range(0, len(samples), WINDOW)
        windows = [samples.take(range(len(samples))[start : start + WINDOW]) for start in starts] or [samples]
        results = []
        for window, result in self.stream(windows, full=full, batch_size=batch_size):
            results.append(result)
            if audit:
                self.auditor.update(result.exit, self.recheck(window, result, audit))
        return self._prediction(results)

    @property
    def audit(self) -> dict[str, Any]:
        """What all calls with `audit` have seen since the model was made or loaded, and the `alarms` they raised."""
        return self.auditor.summary()

    @cached_property
    def auditor(self) -> Audit:
        plan, samples = self.plan, self.certificate.samples
        counts, changed = [round(share * samples) for share in plan.exit_shares], round(plan.changed * samples)
        return Audit(self.exit_names, counts, changed, self.early_exits, len(plan.shortlist.candidates))

    def recheck(self, samples: Samples, prediction: Prediction, share: float) -> list[bool]:
        """For a random `share` of the early leavers, whether the reference answers otherwise."""
        if not len(chosen := self.auditor.choose(prediction.exit, share)):
            return []
        [(_, full)] = self.stream([samples.take(chosen)], full=True)
        return (full.output.argmax(1) != prediction.output[chosen].argmax(1)).tolist()

    def stream(
        self, windows: Iterable[Samples], *, full: bool = False, batch_size: int | None = None
    ) -> Iterator[tuple[Samples, Prediction]]:
        """Each window with its prediction. A thread reads and encodes ahead; memory holds two windows at most."""
        size = max(self.plan.batch_size, 32) if batch_size is None else batch_size
        if size < 1:
            raise HaltwiseError(f"Expected a batch size of at least 1, but got {size}.")
        # Through hooks, a pool would only run as long as its slowest row.
        pools = self.verdict == "exits" and not full and self.exiting.obstacle is None
        runner = self.runner(full, size if pools else None)
        row_bytes = sum(value[0].nbytes for value in self.probe.values())

        def work() -> Iterator[tuple[list[int], Inputs] | Samples]:
            for window in windows:
                yield from self.feed.batches(window, pool_size(size, row_bytes) if pools else size)
                yield window

        places, results = list[int](), list[Result]()
        for item in track(read_ahead(work()), "Predicting"):
            if isinstance(item, Samples):
                prediction = self._prediction(results, torch.tensor(places, dtype=torch.long).argsort())
                if broken := int(prediction.confidence.isnan().sum()):
                    warn(
                        f"The scores of {broken} inputs are not finite. Their confidence is NaN, and their class void."
                    )
                yield item, prediction
                places, results = [], []
            else:
                places += item[0]
                results.append(answer(runner, item[1], self.probe))

    def save(self, folder: str | Path) -> None:
        from haltwise.tasks.classify.storage import save

        save(self, Path(folder))

    def compile(self, **options: Any) -> None:
        """Compile each stage with `torch.compile(**options)`. The loop between them stays in Python."""
        for cut in self.exiting.cuts:
            cut.compile(**options)

    def _is_one_photo(self, inputs: Any) -> bool:
        """An array (height, width, 3) could also be read as many grey images, each three pixels wide."""
        shape: Sequence[int] = getattr(inputs, "shape", ())
        return (
            self.feed.preprocessor.takes == "image"
            and len(shape) == 3
            and shape[2] in (3, 4)
        )

    def _nothing(self) -> Result:
        return Result(torch.zeros(0, len(self.classes.names)), torch.zeros(0, dtype=torch.long), torch.zeros(0))

    def _prediction(self, results: Sequence[Result], order: Tensor | slice = slice(None)) -> Prediction:
        parts = zip(
            *((result.output, result.exit, result.cost) for result in results or [self._nothing()]), strict=True
        )
        output, exit, cost = (torch.cat(part).cpu()[order] for part in parts)
        labels = [self.classes.names[index] for index in output.argmax(1).tolist()]
        return Prediction(output.float(), exit, cost, labels, top_probability(output))
