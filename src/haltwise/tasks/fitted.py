"""What `fit` and `load` return, whatever the task: a trained model with exits, and the decision on when to stop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from haltwise.core.loop import Policy
from haltwise.core.staged import Staged, Subset
from haltwise.inference.certificate import Certificate, Json
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError
from haltwise.prediction.tables import PredictOptions
from haltwise.runtimes.base import Runner, Runtime
from haltwise.selection.decision import Verdict
from haltwise.selection.speedup import Speedup
from haltwise.stopping.rules import Fixed, Rule
from haltwise.storage import folder as folders
from haltwise.storage.formats import Parts, Saved
from haltwise.storage.records import Record

#: What a user may give as a model: a module, or whatever names one.
ModelSource = nn.Module | str | Path
#: The values of options that every task accepts, because it behaves so anyway.
EVERYWHERE = {"runtime": ("auto", "torch"), "precision": ("no",), "int8": (False,)}


@dataclass(eq=False, repr=False, kw_only=True)
class Model(ABC):
    """A trained model with exits, which any rule can run. Where a rule is None, the reference runs."""

    #: Whether haltwise may run the reference as often as a timing takes.
    can_be_timed: ClassVar[bool] = True

    #: The network that holds the reference, and the one with the exits. They are the same unless a copy was tuned.
    original: Staged
    exiting: Staged
    #: The reference's exit.
    reference: int
    #: The time to reach each exit, as a share of the reference's.
    costs: Sequence[float]
    runtime: Runtime

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def exit_name(self, exit: int) -> str:
        """Name an exit for people. `exit` counts all of the model's exits, not only the kept ones."""

    def is_whole(self, exit: int) -> bool:
        """Tell whether all of the reference runs to reach that exit, in any precision."""
        return exit == self.reference

    @abstractmethod
    def state(self) -> tuple[Json, Parts]:
        """Return the settings and tensors that `restore` reads, beside the reference, the costs and the runtime."""

    def write_files(self, folder: Path) -> None:  # noqa: B027 - not all models have any.
        """Write the model's further files, such as a tokenizer's, which are neither settings nor tensors."""

    def keep_base(self) -> None:  # noqa: B027 - most models have all their weights saved anyway.
        """From now on, save the weights that would otherwise be fetched again."""

    @classmethod
    @abstractmethod
    def restore(cls, saved: Saved, device: torch.device, model: ModelSource | None, runtime: str) -> Self: ...

    def staged(self, rule: Rule | None) -> tuple[Subset, Policy]:
        if rule is None:
            return self.cut_at(self.reference)
        return self._subset(self.exiting, rule.kept), rule.policy

    def cut_at(self, exit: int) -> tuple[Subset, Policy]:
        """Cut the original model short at `exit`, and add the policy that runs it to that end."""
        return self._subset(self.original, [exit]), Fixed()

    def runner(self, rule: Rule | None, pooled: int | None = None) -> Runner:
        return self.runtime_for(rule).runner(*self.staged(rule), pooled)

    def runtime_for(self, rule: Rule | None) -> Runtime:
        return self.runtime

    def runtime_name(self, rule: Rule | None) -> str:
        """Name the runtime of that rule, and its precision if that is not the model's own."""
        return self.runtime_for(rule).name

    def lacks(self, rule: Rule | None) -> dict[str, float | None]:
        """Name the changes that training showed would improve the exits, with any factor that `rule` would gain."""
        return {}

    def shortened(self) -> str | None:
        """Tell the user if the reference is less than the model that they brought, or give None."""
        return None

    def borrowed(self) -> list[str]:
        """Name each pretrained model, other than the user's, whose weights are in this one, and how to do without."""
        return []

    def _subset(self, network: Staged, kept: Sequence[int]) -> Subset:
        subset = Subset(network, kept)
        subset.costs = [self.costs[exit] for exit in kept]
        return subset


M = TypeVar("M", bound=Model, default=Model, covariant=True)


@dataclass(eq=False, repr=False)
class Fitted(ABC, Generic[M]):
    #: The name under which its task is saved, and what one such model is called in messages.
    task: ClassVar[str]
    noun: ClassVar[str]
    model_type: ClassVar[type[Model]]
    #: The options of `load` and of the command `predict` that apply, beside `out` and `full`.
    options: ClassVar[tuple[str, ...]]
    #: Whether labels can take the place of the reference's answers in a certificate.
    takes_labels: ClassVar[bool] = False

    model: M
    record: Record
    #: What `evaluate` gave on the `test` data of `fit`.
    evaluation: Json | None = None
    _runners: dict[tuple[bool, int | None], Runner] = field(default_factory=dict, init=False)

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        """Answer one batch: of tensors or, for a few-shot learner, of queries with their support."""

    @abstractmethod
    def predict(self, inputs: object, *args: Any, **options: Any) -> Any:
        """Answer any amount of raw data, in input order. With `full`, no exits are taken."""

    @abstractmethod
    def predict_file(self, source: Path, options: PredictOptions) -> Json:
        """Answer a file or a folder, and return a summary."""

    def save(self, folder: str | Path, self_contained: bool = False) -> None:
        """Write the model to `folder`. One that is already there stays whole until this one is complete.

        A `self_contained` folder holds the base model's weights too, as does every later one of this model.
        """
        self.complete()
        if self_contained:
            self.model.keep_base()
        self.write(Path(folder), check=None)

    def write(self, folder: Path, check: Callable[[Saved], None] | None) -> None:
        """Write the model to `folder`, and keep it only if `check` raises nothing for what was written."""
        model = self.model
        model_settings, model_parts = model.state()
        record_settings, record_parts = self.record.state()
        shared = {"task": self.task, "runtime": model.runtime.name, "reference": model.reference, "costs": model.costs}
        settings = shared | model_settings | record_settings
        folders.write(folder, settings, {**model_parts, **record_parts}, self.write_files, check)

    def write_files(self, folder: Path) -> None:
        self.model.write_files(folder)

    def complete(self) -> None:
        """Open whatever `load` left out because `predict` does not need it."""

    def calibrated_audit(self) -> Json:
        """Gather the calibrated counts of exits and of changed answers that an `Audit` compares traffic with."""
        decision = self.record.decision
        rows = len(self.record.calibration.design.traffic)
        return {
            "counts": [round(share * rows) for share in decision.exit_shares],
            "changed": round(decision.changed * rows),
            "early": self.early_exits,
            "rules": len(self.record.shortlist.candidates),
        }

    @classmethod
    def refuse_foreign(cls, given: Mapping[str, object], allowed: Iterable[str]) -> Json:
        """Return the options in `given` that were set, and refuse any of them that is not `allowed`."""
        chosen = {name: value for name, value in given.items() if not _is_unset(name, value)}
        for name in sorted(chosen.keys() - allowed):
            if chosen.pop(name) not in EVERYWHERE.get(name, ()):
                raise HaltwiseError(
                    f"--{name.strip('_').replace('_', '-')} does not apply to {cls.noun}. Leave it out."
                )
        return chosen

    @property
    def certificate(self) -> Certificate:
        return self.record.decision.certificate

    @property
    def verdict(self) -> Verdict:
        return self.record.decision.verdict

    @property
    def speedup(self) -> float:
        """The speed-up over the reference, on the calibration data and at the batch size that was fitted for."""
        return self.record.decision.speedup.value

    @property
    def timing(self) -> Json:
        """The speed-up on the calibration data, with its interval and any times that were measured."""
        return {"batch_size": self.record.shortlist.batch_size, **self.record.decision.speedup.to_json()}

    @property
    def exit_names(self) -> list[str]:
        return [self.model.exit_name(exit) for exit in self.kept]

    @property
    def exit_costs(self) -> list[float]:
        """The cost of an input that leaves at each kept exit, as a share of the reference's time."""
        return list(self.model.staged(self.rule)[0].costs)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def rule(self) -> Rule | None:
        return self.record.decision.rule

    @property
    def kept(self) -> tuple[int, ...]:
        return self.rule.kept if self.rule else (self.model.reference,)

    @property
    def early_exits(self) -> int:
        """The number of kept exits that are not the reference: all of them, unless the last one is."""
        is_original = self.rule is None or self.model.exiting is self.model.original
        ends_in_reference = is_original and self.kept[-1] == self.model.reference
        return len(self.kept) - 1 if ends_in_reference else len(self.kept)

    def gains(self) -> list[Json]:
        """List the changes that would make the model faster, best first, with the `speedup` expected if known."""
        lacks = self.model.lacks(self.rule)
        own: list[Json] = [{"change": each, "speedup": gain and gain * self.speedup} for each, gain in lacks.items()]
        return sorted(self.record.gains(self.takes_labels) + own, key=lambda row: -(row["speedup"] or 0))

    def statics(self) -> list[Json]:
        """List the chosen plan beside those that run the whole reference, each with its speed-up and its loss.

        The `exit` of a static plan counts all of the model's exits. That of the chosen plan is None.
        """
        record = self.record
        decision = record.decision

        def row(plan: str, exit: int | None, speedup: float, timed: Speedup | None, risk: float) -> Json:
            is_timed = bool(timed and timed.times)
            speedup = timed.value if timed else speedup
            return {"plan": plan, "exit": exit, "speedup": speedup, "timed": is_timed, "risk": risk}

        rows = []
        for exit, each in reversed(list(enumerate(record.shortlist.fixed))):
            if not each.rule.is_static:
                continue
            losses = record.calibration.tallies[each.rule].losses[: record.calibration.design.distinct]
            plan = f"the whole reference in {self.model.runtime_name(each.rule)}"
            expected = record.by_the_clock(1 / each.cost)
            rows.append(row(plan, exit, expected, decision.speedups.get(each.rule), float(losses.double().mean())))
        if rows and self.verdict in ("exits", "truncate"):
            rows.append(row("this plan", None, self.speedup, decision.speedup, self.certificate.uncapped_risk))
        return rows

    def runner(self, full: bool = False, pooled: int | None = None) -> Runner:
        if self.model.runtime_for(self.rule).name != "torch":
            pooled = None  # A graph pools any batch by itself, so one session serves every size.
        if (full, pooled) not in self._runners:
            self._runners[full, pooled] = self._full_runner() if full else self.model.runner(self.rule, pooled)
        return self._runners[full, pooled]

    def truncated_runner(self) -> Runner | None:
        """Make the runner of the best fixed exit on tuning data, or give None if that exit is the reference."""
        exit = self.record.shortlist.truncation
        return None if exit == self.model.reference else self.model.runtime.runner(*self.model.cut_at(exit))

    def among_all(self, exits: Tensor, full: bool) -> Tensor:
        """Convert a result's `exits`, which count the kept ones, to the model's own exit numbers."""
        return torch.full_like(exits, self.model.reference) if full else exits.new_tensor(self.kept)[exits]

    def _full_runner(self) -> Runner:
        reference = self.model.runner(None)
        number = self.early_exits

        def numbered(inputs: object) -> Result:
            result = reference(inputs)
            return replace(result, exit=result.exit + number)

        return numbered

    def __repr__(self) -> str:
        return f"{type(self).__name__}(verdict={self.verdict!r}, exits={self.exit_names})"

    def __getstate__(self) -> Json:
        return {**vars(self), "_runners": {}}  # A copy must run its own weights.


def _is_unset(name: str, value: object) -> bool:
    """Tell whether an option was left out. A flag that is off counts so, except for int8, which is on by default."""
    return value is None or (value is False and name != "int8") or (isinstance(value, tuple) and not value)
