"""What `fit` and `load` return, whatever the task: a model with exits, its reference, and the plan for both."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from haltwise.core.loop import Policy
from haltwise.core.staged import Staged, Subset
from haltwise.deploy.plan import Plan, Verdict
from haltwise.inference.decoding import Result
from haltwise.runtimes.base import Runner, Runtime
from haltwise.selection.bounds import Certificate
from haltwise.stopping.rules import Fixed, Rule


@dataclass(eq=False, repr=False, kw_only=True)
class Fitted(ABC):
    #: The name of the task's folder, under which the model is saved.
    task: ClassVar[str]

    #: The model that holds the reference, and the one with the exits. They are the same unless a copy was tuned.
    original: Staged
    exiting: Staged
    plan: Plan
    runtime: Runtime
    #: What `evaluate` gave on the `test` data of `fit`.
    evaluation: dict[str, Any] | None = None
    _runners: dict[tuple[bool, int | None], Runner] = field(default_factory=dict, init=False)

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        """Answer one batch: of tensors or, for a few-shot learner, of queries with their support."""

    @abstractmethod
    def predict(self, inputs: Any, *args: Any, **options: Any) -> Any:
        """Answer any amount of raw data, in input order. With `full`, no exits are taken."""

    @abstractmethod
    def save(self, folder: str | Path) -> None:
        """Write the model to `folder`. One that is already there stays whole until this one is complete."""

    @abstractmethod
    def exit_name(self, exit: int) -> str:
        """For people; `exit` counts all of the model's."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    def certificate(self) -> Certificate:
        return self.plan.certificate

    @property
    def verdict(self) -> Verdict:
        return self.plan.verdict

    @property
    def speedup(self) -> float:
        """Over the reference, on the calibration data and at the batch size that it was fitted for."""
        return float(self.plan.timing["speedup"])

    @property
    def exit_names(self) -> list[str]:
        return [self.exit_name(exit) for exit in self.plan.kept]

    @property
    def early_exits(self) -> int:
        """How many kept exits are not the reference: all, unless it is the last of them."""
        return len(self.plan.kept) - (
            self.adaptive()[0].model is self.original and self.plan.kept[-1] == self.plan.reference
        )

    def following(self, rule: Rule) -> Self:
        """This model under another rule, which its certificate does not cover."""
        return replace(self, plan=replace(self.plan, rule=rule))

    def adaptive(self) -> tuple[Subset, Policy]:
        return self._subset(self.exiting if self.plan.rule else self.original, self.plan.kept), self.plan.policy

    def cut_at(self, exit: int) -> tuple[Subset, Policy]:
        """The original model, ending at `exit`."""
        return self._subset(self.original, [exit]), Fixed()

    def runner(self, full: bool = False, pooled: int | None = None) -> Runner:
        if (full, pooled) not in self._runners:
            self._runners[full, pooled] = self._full() if full else self.runtime.runner(*self.adaptive(), pooled)
        return self._runners[full, pooled]

    def _full(self) -> Runner:
        reference, number = self.runtime.runner(*self.cut_at(self.plan.reference)), self.early_exits

        def numbered(inputs: Any) -> Result:
            result = reference(inputs)
            return replace(result, exit=result.exit + number)

        return numbered

    def _subset(self, model: Staged, kept: Sequence[int]) -> Subset:
        subset = Subset(model, kept)
        subset.costs = [self.plan.costs[exit] for exit in kept]
        return subset

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runners": {}}  # A copy must run its own weights.
