"""A student that answers what it safely can, and defers the rest to a reference that haltwise cannot look into."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from haltwise.core.staged import Nest, Staged, State, Subset
from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Deferred, Label, Labels, Result
from haltwise.inference.errors import HaltwiseError
from haltwise.outputs.function_answers import Answer, FunctionAnswers
from haltwise.plans.fast import FastModel
from haltwise.plans.function import Function
from haltwise.plans.model import PretrainedModel
from haltwise.prediction.tables import PredictOptions
from haltwise.storage.formats import Saved
from haltwise.students.pretrained import with_terms
from haltwise.tasks.fitted import ModelSource

NO_FUNCTION = "Pass the reference with --model call:module:function, or model=... in Python."


class Deferring(Staged):
    """The students' exits, if any are kept, and then an opaque one whose `width` logits are all zero."""

    def __init__(self, own: Subset | None, width: int) -> None:
        super().__init__(1 if own is None else own.exits + 1)
        self.own = own
        self.width = width
        self.training = False

    def start(self, inputs: Nest) -> State:
        return State(inputs) if self.own is None else self.own.start(inputs)

    def step(self, t: int, state: State) -> State:
        return self.own.step(t, state) if self.own is not None and t < self.own.exits else state

    def read(self, t: int, state: State) -> Tensor:
        if self.own is not None and t < self.own.exits:
            return self.own.read(t, state)
        values = next(leaf for leaf in tree_leaves(state.rows) if isinstance(leaf, Tensor))
        return torch.zeros(len(values), self.width, device=values.device)


@dataclass(eq=False, repr=False, kw_only=True)
class DeferringModel(PretrainedModel):
    """Its backbone is the last student. The reference's exit is the one after that student's last."""

    can_be_timed = False

    output: FunctionAnswers
    function: Function | None = None

    def exit_name(self, exit: int) -> str:
        if exit == self.reference:
            return "the reference"
        return "student: " + super().exit_name(exit).removeprefix("student: ")

    def is_student(self, exit: int) -> bool:
        return exit != self.reference

    def is_whole(self, exit: int) -> bool:
        return exit == self.reference

    def has_int8(self, kept: Sequence[int]) -> bool:
        return False

    def borrowed(self) -> list[str]:
        names = dict.fromkeys(filter(None, [*self._origins(), self.backbone.source.name]))
        return [*map(with_terms, names), "--student NAME fits with that model's weights alone."] if names else []

    def shortened(self) -> None:
        return None

    @classmethod
    def restore(
        cls, saved: Saved, device: torch.device, model: ModelSource | None, runtime: str, lean: bool = False
    ) -> Self:
        student = PretrainedModel.restore(saved, device, None, runtime, lean=False)
        parts = {field.name: getattr(student, field.name) for field in fields(student)}
        parts["original"] = student.exiting  # A student that was fine-tuned has no use for its first weights.
        parts["output"] = FunctionAnswers.restore(student.output.settings())
        return cls(**parts, function=None if model is None else Function(model))

    def _subset(self, network: Staged, kept: Sequence[int]) -> Subset:
        if kept[-1] != self.reference:
            return super()._subset(network, kept)
        own = super()._subset(network, kept[:-1]) if kept[:-1] else None
        subset = Subset(Deferring(own, self.output.decoder.width), range(len(kept)))
        subset.costs = [*own.costs, own.costs[-1] + 1] if own else [1.0]
        return subset


class Deferrer(FastModel):
    """`predict` asks the reference about the deferred rows. Without one, or where it fails, their `label` is None."""

    task = "deferring"
    noun = "a student of a function or of logged answers"
    model_type = DeferringModel
    options = ("model", "batch_size", "text", "encoding", "audit")
    takes_labels = False

    model: DeferringModel

    def answer(
        self,
        samples: Samples,
        full: bool = False,
        batch_size: int | None = None,
        last_exit: int | None = None,
        first_exit: int = 0,
    ) -> Labels[np.ndarray]:
        """Answer `samples`. A deferred row has zeros as `output`, and the function's score or NaN as `confidence`."""
        function = self.model.function if last_exit is None else None
        if full and function is None:
            raise HaltwiseError(f"--full and --audit ask the reference, which is not saved. {NO_FUNCTION}")
        result = cast(Labels[np.ndarray], super().answer(samples, full, batch_size, last_exit))
        deferred = np.flatnonzero(result.exit == self.early_exits)
        answers = function.answers(samples.take(deferred)) if function else [Answer()] * len(deferred)
        spelt = cache(self.model.output.classes.spelt)
        asked = {}
        for row, answer in zip(deferred.tolist(), answers, strict=True):
            label = result.label[row] = None if answer.label is None else spelt(answer.label)
            scores: dict[Label, float | None] = {} if label is None else {label: None}
            asked[row] = scores | {spelt(name): score for name, score in answer.scores}
            result.confidence[row] = dict(answer.scores).get(answer.label, np.nan)  # type: ignore[arg-type]
        return Deferred(**vars(result), asked=asked if function else {})

    @cached_property
    def facts(self) -> Json:
        """The audit would spend calls to the reference, so a server runs it only when told to."""
        return super().facts | {"reference": None}

    def predict_file(self, source: Path, options: PredictOptions) -> Json:
        """Answer a file, and keep the reference's answers beside the table until that has every answer."""
        function = self.model.function
        if function is None or options.out is None:
            return super().predict_file(source, options)
        journal = options.out.with_name(f".answers-{options.out.name}")
        with function.journalled(journal):
            summary = super().predict_file(source, options)
        if not summary.get("unanswered"):
            journal.unlink(missing_ok=True)
        return summary

    def recheck(self, samples: Samples, result: Result[np.ndarray], chosen: list[int]) -> list[bool]:
        """Audit the `chosen` rows. As in the certificate, an answer counts as changed if the function fails on it."""
        assert isinstance(result, Labels)
        answers = self.answer(samples.take(chosen), full=True).label
        return [answer != result.label[row] for row, answer in zip(chosen, answers, strict=True)]
