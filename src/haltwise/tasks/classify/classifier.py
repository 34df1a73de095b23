"""A fitted classifier: the user's model with exits, its policy and its certificate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from haltwise.backbone.attached import Attached
from haltwise.backbone.calling import Inputs, name_inputs, rows_in
from haltwise.core.errors import HaltwiseError
from haltwise.core.progress import track
from haltwise.core.running import Policy, Result
from haltwise.core.staged import Subset
from haltwise.data.images import open_image
from haltwise.data.reading import read_samples
from haltwise.data.samples import Samples
from haltwise.deploy.bulk import WINDOW, pool_size, read_ahead
from haltwise.deploy.plan import Plan, Verdict
from haltwise.deploy.runtimes import Runner, Runtime
from haltwise.stopping.certificate import Certificate
from haltwise.stopping.rules import Fixed, top_probability
from haltwise.tasks.classify.classes import Classes, Label
from haltwise.tasks.classify.encoders import Pixels, Processed
from haltwise.tasks.classify.feed import Feed, answer
from haltwise.tasks.classify.sources import Source


@dataclass(frozen=True)
class Prediction(Result):
    """A `Result` whose `output` is logits (rows, classes), with each row's class and its probability (rows,)."""

    label: list[Label]
    confidence: Tensor


@dataclass(eq=False, repr=False)
class Classifier:
    """What `fit` and `load` return. Call it as you would the original model, or `predict` on raw data."""

    source: Source
    #: The frozen model with its heads, which holds the reference; and the one with the exits, if that was fine-tuned.
    original: Attached
    attached: Attached
    classes: Classes
    feed: Feed
    plan: Plan
    runtime: Runtime
    precision: str
    #: A synthetic batch, from which the stages are exported and with which `load` checks them.
    probe: Inputs
    #: A digest of each input that the heads learned from, so that no later certificate rests on one.
    trained_on: Tensor
    #: What `evaluate` gave on the `test` data of `fit`.
    evaluation: dict[str, Any] | None = None
    _runners: dict[tuple[bool, int | None], Runner] = field(default_factory=dict, init=False)

    @property
    def certificate(self) -> Certificate:
        return self.plan.certificate

    @property
    def verdict(self) -> Verdict:
        return self.plan.verdict

    def __repr__(self) -> str:
        return f"Classifier({type(self.source.model).__name__}, verdict={self.verdict!r}, exits={self.exit_names})"

    @property
    def exit_names(self) -> list[str]:
        return [self.attached.taps[exit].path or "output" for exit in self.plan.kept]

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Result:
        """Answer the tensors that the original model takes, on the device that they came from."""
        inputs = {**name_inputs(args, self.attached.names), **kwargs} if args and kwargs else args or kwargs
        batch, home = self.feed.place(inputs), (args[0] if args else next(iter(kwargs.values()))).device
        result = answer(self.runner(), batch, self.probe) if rows_in(batch) else self._nothing()
        return result if result.output.device == home else Result(*(part.to(home) for part in vars(result).values()))

    def predict(
        self, inputs: Any, *, full: bool = False, batch_size: int | None = None, text: Sequence[str] = ()
    ) -> Prediction:
        """Classify texts, images, arrays or a file of them, in input order. `full` switches the exits off."""
        if isinstance(inputs, Image.Image) or self._is_one_photo(inputs):
            inputs = [open_image(inputs, "RGB")]
        empty = isinstance(inputs, list | tuple | Tensor) and len(inputs) == 0
        samples = Samples("text", []) if empty else read_samples(inputs, labels="ignored", text=text)
        starts = range(0, len(samples), WINDOW)
        windows = [samples.take(range(len(samples))[start : start + WINDOW]) for start in starts] or [samples]
        return self._prediction([result for _, result in self.stream(windows, full=full, batch_size=batch_size)])

    def stream(
        self, windows: Iterable[Samples], *, full: bool = False, batch_size: int | None = None
    ) -> Iterator[tuple[Samples, Prediction]]:
        """Each window with its prediction. A thread reads and encodes ahead; memory holds two windows at most."""
        size = max(self.plan.batch_size, 32) if batch_size is None else batch_size
        if size < 1:
            raise HaltwiseError(f"Expected a batch size of at least 1, but got {size}.")
        # Through hooks, a pool would only run as long as its slowest row.
        pools = self.verdict == "exits" and not full and self.attached.obstacle is None
        runner = self.runner(full, size if pools else None)
        row_bytes = sum(value[0].nbytes for value in self.probe.values())

        def work() -> Iterator[tuple[list[int], Inputs] | Samples]:
            for window in windows:
                yield from self.feed.batches(window, pool_size(size, row_bytes) if pools else size)
                yield window

        places, results = list[int](), list[Result]()
        for item in track(read_ahead(work()), "Predicting"):
            if isinstance(item, Samples):
                yield item, self._prediction(results, torch.tensor(places, dtype=torch.long).argsort())
                places, results = [], []
            else:
                places += item[0]
                results.append(answer(runner, item[1], self.probe))

    def save(self, folder: str | Path) -> None:
        """Write the model to `folder`. One that is already there stays whole until this one is complete."""
        from haltwise.tasks.classify.storage import save

        save(self, Path(folder))

    def compile(self, **options: Any) -> None:
        """Compile each stage with `torch.compile(**options)`. The loop between them stays in Python."""
        for cut in self.attached.cuts:
            cut.compile(**options)

    def adaptive(self) -> tuple[Subset, Policy]:
        return self._subset(self.attached if self.plan.rule else self.original, self.plan.kept), self.plan.policy

    def cut_at(self, exit: int) -> tuple[Subset, Policy]:
        """The frozen model, ending at `exit`."""
        return self._subset(self.original, [exit]), Fixed()

    def runner(self, full: bool = False, pooled: int | None = None) -> Runner:
        if (full, pooled) not in self._runners:
            self._runners[full, pooled] = self._full() if full else self.runtime.runner(*self.adaptive(), pooled)
        return self._runners[full, pooled]

    def _full(self) -> Runner:
        reference, kept = self.runtime.runner(*self.cut_at(self.plan.reference)), self.plan.kept
        # The reference is the last kept exit, or else it comes after them all.
        number = len(kept) - (self.adaptive()[0].model is self.original and kept[-1] == self.plan.reference)

        def numbered(inputs: Inputs) -> Result:
            result = reference(inputs)
            return Result(result.output, result.exit + number, result.cost)

        return numbered

    def _subset(self, model: Attached, kept: Sequence[int]) -> Subset:
        subset = Subset(model, kept)
        subset.costs = [self.plan.costs[exit] for exit in kept]
        return subset

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runners": {}}  # A copy must run its own weights.

    def _is_one_photo(self, inputs: Any) -> bool:
        """An array (height, width, 3) could also be read as many grey images, each three pixels wide."""
        shape: Sequence[int] = getattr(inputs, "shape", ())
        return isinstance(self.feed.encoder, Pixels | Processed) and len(shape) == 3 and shape[2] in (3, 4)

    def _nothing(self) -> Result:
        return Result(torch.zeros(0, len(self.classes.names)), torch.zeros(0, dtype=torch.long), torch.zeros(0))

    def _prediction(self, results: Sequence[Result], order: Tensor | slice = slice(None)) -> Prediction:
        parts = zip(
            *((result.output, result.exit, result.cost) for result in results or [self._nothing()]), strict=True
        )
        output, exit, cost = (torch.cat(part).cpu()[order] for part in parts)
        labels = [self.classes.names[index] for index in output.argmax(1).tolist()]
        return Prediction(output.float(), exit, cost, labels, top_probability(output))
