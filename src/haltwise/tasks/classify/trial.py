"""Trying stop rules on a classifier's held-out samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from haltwise.core.staged import Subset
from haltwise.data.samples import Samples
from haltwise.deploy.trial import Example, Findings, Outcome, Race, Trial
from haltwise.inference.images import open_image
from haltwise.inference.preprocessing import ImageProcessor, PixelPreprocessor
from haltwise.models.feed import collect
from haltwise.runtimes.base import Torch
from haltwise.selection.bounds import ACCURACY_DROP, CHANGED
from haltwise.stopping.rules import Rule
from haltwise.tasks.classify.classes import UNKNOWN, harm
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.racing import set_up_race
from haltwise.tasks.classify.tracing import trace_against


@dataclass(eq=False, kw_only=True)
class HeldOut(Trial):
    model: Classifier
    samples: Samples
    #: Past this much of the reference's time at one batch size, a random part of the samples is timed.
    seconds: float = 4.0

    @property
    def loss(self) -> str:
        return CHANGED if self.samples.labels is None else ACCURACY_DROP

    def keys(self) -> list[bytes]:
        return self.samples.hashes()

    def run(self, rules: Sequence[Rule]) -> Findings:
        (reference, logits), costs, labelled = self._logits, self.model.plan.costs, self.samples.labels is not None
        trace, changes = (trace_against(reference, logits, truth, costs) for truth in (self._truth, None))

        def outcome(rule: Rule) -> Outcome:
            found = Outcome.replayed(rule, trace)
            return found._replace(changed=changes.subset(rule.kept).loss_at(found.exits).bool())

        return Findings(
            {rule: outcome(rule) for rule in rules},
            "accuracy" if labelled else "agreement",
            float((reference.argmax(1) == self._truth).double().mean()),
            "class" if labelled else "the reference's answer",
            list(map(self._name, self._truth.tolist())),
        )

    def benchmark(self, batch_size: int) -> Race:
        return set_up_race(self.model, self.samples, self.seconds, batch_size)

    def concerns(self, outcome: Outcome, tolerance: float) -> list[str]:
        return harm(self.model.classes, self._truth, outcome.losses, tolerance)

    def example(self, unit: int, rule: Rule) -> Example:
        reference, logits = self._logits
        own = trace_against(reference[[unit]], [each[[unit]] for each in logits], None, self.model.plan.costs)
        answer, full = (int(each[unit].argmax()) for each in (logits[rule.kept[rule.replay(own)[0]]], reference))
        caption = f"Answer: {self._name(answer)}." + f" The reference's: {self._name(full)}." * (answer != full)
        if self.samples.labels is not None:
            caption += f" Label: {self.samples.labels[unit]}."
        item = self.samples.items[unit]
        if isinstance(self.model.feed.preprocessor, PixelPreprocessor | ImageProcessor) and not _is_float(item):
            return Example(caption, pictures=[("", open_image(item, "RGB"))])
        if self.samples.kind == "text":
            return Example(caption, texts=[item] if isinstance(item, str) else item)
        values = tree_leaves(item)[0].cpu()
        if values.ndim == 3 and len(values) in (1, 3):  # An image that the user has normalised.
            shifted = values.float() - values.min()
            pixels = (255 * shifted / shifted.max().clamp(min=1e-9)).byte().movedim(0, 2)
            return Example(caption, pictures=[("", open_image(pixels, "RGB"))])
        if values.is_floating_point():
            return Example(caption, curves=[("input", values.flatten())])
        return Example(caption, texts=[" ".join(map(str, values.flatten()[:100].tolist()))])

    def _name(self, index: int) -> str:
        return "(unknown)" if index == UNKNOWN else str(self.model.classes.names[index])

    @cached_property
    def _logits(self) -> tuple[Tensor, list[Tensor]]:
        """The reference's, and each exit's."""
        model, last = self.model, self.model.plan.reference
        with Torch(model.device, model.precision).autocast():
            logits = collect(Subset(model.exiting, range(last + 1)), model.feed, self.samples, "Trying every exit")
            if model.exiting is model.original:
                return logits[-1], logits
            return collect(model.cut_at(last)[0], model.feed, self.samples, "Running the reference")[0], logits

    @cached_property
    def _truth(self) -> Tensor:
        labels = self.samples.labels
        return self._logits[0].argmax(1) if labels is None else self.model.classes.indices(labels)


def _is_float(item: object) -> bool:
    return any(torch.is_tensor(leaf) and leaf.dtype != torch.uint8 for leaf in tree_leaves(item))
