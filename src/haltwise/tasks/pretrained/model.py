"""The user's model with exits, and how it answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.processes import Processes
from haltwise.core.staged import Staged, Subset
from haltwise.data.samples import Samples
from haltwise.data.sources import read_samples, stream_samples
from haltwise.inference.audit import Audit, check_share
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import open_image
from haltwise.inference.predictor import Predictor, read_ahead
from haltwise.inference.preprocessing import RETRIEVER_SCORE, WINDOW, Preprocessor
from haltwise.inference.progress import track
from haltwise.inference.ragged import Ragged
from haltwise.inference.ranking import NEEDS_SCORES, ranked
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.cascade import Cascade, costs_along
from haltwise.models.feed import answer
from haltwise.models.inputs import name_inputs, rows_in
from haltwise.models.students import network_of, restore_student, student_state
from haltwise.outputs.base import Output, as_tensors
from haltwise.outputs.kinds import OUTPUTS
from haltwise.runtimes.base import Runtime, check_runtime, choose_runtime, pool_size
from haltwise.stopping.rules import Rule
from haltwise.storage.formats import INT8, PREPROCESSOR, Parts, Saved
from haltwise.tasks.fitted import Fitted, Model, ModelSource, PredictOptions, Table

if TYPE_CHECKING:
    from haltwise.runtimes.onnx.runtime import Int8

LACKS = {
    "time": "a longer --time-limit, since the students had more inputs than time for them",
    "inputs": "more --unlabelled inputs, since the students had time for all that there were",
}


@dataclass(eq=False, repr=False, kw_only=True)
class PretrainedModel(Model):
    original: Attached | Cascade
    exiting: Attached | Cascade
    backbone: Backbone
    output: Output
    precision: str
    #: The column whose rows belong together, for whatever is certified later too.
    group: str | None
    #: Where one set of exits was quantised. All rules on those exits are certified and served in it.
    int8: "Int8 | None" = None
    #: Whether "time" or "inputs" limited what its students saw.
    students_lacked: str | None = None

    @property
    def device(self) -> torch.device:
        return self.backbone.feed.device

    @property
    def members(self) -> list[Attached]:
        """The models that have exits: any students, and then the user's."""
        return self.exiting.models if isinstance(self.exiting, Cascade) else [self.exiting]

    @property
    def own_reference(self) -> int:
        """The reference's exit among those of the user's model."""
        return self.reference - sum(student.exits for student in self.members[:-1])

    def exit_name(self, exit: int) -> str:
        names = [network_of(student).exit_name(tap) for student in self.members[:-1] for tap in student.taps]
        names += [tap.path or "output" for tap in self.backbone.attached.taps]
        return names[exit]

    def int8_for(self, kept: Sequence[int]) -> "Int8 | None":
        return self.int8 if self.int8 and self.int8.kept == tuple(kept) else None

    def runtime_for(self, rule: Rule | None) -> Runtime:
        return (rule and self.int8_for(rule.kept)) or self.runtime

    def staged(self, rule: Rule | None) -> tuple[Subset, Policy]:
        subset, policy = super().staged(rule)
        policy = self.output.running(policy) if subset.exits > 1 else policy
        if rule and (int8 := self.int8_for(rule.kept)):
            subset.costs = [int8.share * cost for cost in subset.costs]
        return subset, policy

    def lacks(self) -> list[str]:
        return [LACKS[self.students_lacked]] if self.students_lacked else []

    def group_in(self, samples: Samples) -> str | None:
        """The column that `fit` grouped rows by, if these samples have it."""
        return self.group if self.group in samples.columns else None

    def state(self) -> tuple[Json, Parts]:
        settings, parts = self.backbone.state()
        output = {"name": self.output.name, "settings": self.output.settings()}
        students = []
        for place, student in enumerate(self.members[:-1]):
            arguments, parts[f"student.{place}"] = student_state(student, self.backbone)
            students.append(arguments)
        return settings | {
            "students": students,
            "output": output,
            "group": self.group,
            "precision": self.precision,
            "int8": self.int8 and self.int8.settings(),
            "students_lacked": self.students_lacked,
        }, parts

    def write_files(self, folder: Path) -> None:
        self.backbone.feed.preprocessor.write(folder / PREPROCESSOR)
        if self.int8:
            self.int8.write(folder / INT8)

    @classmethod
    def restore(cls, saved: Saved, device: torch.device, model: ModelSource | None, runtime: str) -> Self:
        settings = saved.settings
        int8 = _restore_int8(saved, runtime)
        output = OUTPUTS[settings["output"]["name"]].restore(settings["output"]["settings"])
        new_head = None if output.own else output.decoder.width
        backbone = Backbone.restore(settings, saved.tensors, saved.folder / PREPROCESSOR, model, device, new_head)
        output.use(backbone.feed.preprocessor)
        students = []
        for place, student in enumerate(settings.get("students", ())):
            tensors = saved.part(f"student.{place}")
            students.append(restore_student(student, tensors, backbone, output.decoder.width, settings["rounding"]))
        original, exiting = networks(backbone, students)
        return cls(
            original=original,
            exiting=exiting,
            reference=settings["reference"],
            costs=settings["costs"],
            runtime=choose_runtime(runtime, backbone.example, device, settings["precision"]),
            backbone=backbone,
            output=output,
            precision=settings["precision"],
            group=settings["group"],
            int8=int8,
            students_lacked=settings.get("students_lacked"),
        )

    def _subset(self, network: Staged, kept: Sequence[int]) -> Subset:
        if not isinstance(network, Cascade):
            return super()._subset(network, kept)
        subset = network.only(kept)
        subset.costs = costs_along(kept, self.costs, network.starts)
        return subset


def _restore_int8(saved: Saved, runtime: str) -> "Int8 | None":
    if not saved.settings.get("int8"):
        return None
    if runtime != "onnx":
        raise HaltwiseError(f"This model was certified in int8, which only onnx runs, but got --runtime {runtime}.")
    check_runtime(runtime, "no")
    from haltwise.runtimes.onnx.runtime import Int8

    return Int8.read(saved.folder / INT8, saved.settings["int8"])


def networks(backbone: Backbone, students: Sequence[Attached]) -> tuple[Attached | Cascade, Attached | Cascade]:
    """The one that holds the reference, and the one with the exits."""
    if not students:
        return backbone.attached, backbone.tuned or backbone.attached
    cascade = Cascade.of([*students, backbone.attached])
    return cascade, cascade


class FastModel(Fitted[PretrainedModel]):
    """Call it as you would the original model, or `predict` on raw data."""

    task = "pretrained"
    noun = "a model that you brought"
    model_type: ClassVar[type[PretrainedModel]] = PretrainedModel
    options: ClassVar[tuple[str, ...]] = ("model", "runtime", "batch_size", "text", "encoding", "audit")
    takes_labels = True

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Result:
        """Answer the tensors that the original model takes, on the device that they came from."""
        backbone = self.model.backbone
        inputs = {**name_inputs(args, backbone.feed.names), **kwargs} if args and kwargs else args or kwargs
        if getattr(backbone.feed.preprocessor, "scored", False) and RETRIEVER_SCORE not in kwargs:
            raise HaltwiseError(NEEDS_SCORES.replace("retriever_scores", RETRIEVER_SCORE))
        batch = backbone.feed.place(inputs)
        home = (args[0] if args else next(iter(kwargs.values()))).device
        if rows_in(batch):
            result = answer(self.runner(), batch, backbone.example)
        else:
            result = Result(torch.zeros(0, self.model.output.decoder.width), torch.zeros(0).long(), torch.zeros(0))
        if result.output.device == home:
            return result
        return Result(result.output.to(home), result.exit.to(home), result.cost.to(home))

    def predict(
        self,
        inputs: object,
        *,
        full: bool = False,
        batch_size: int | None = None,
        text: Sequence[str | int] = (),
        encoding: str | None = None,
        audit: float | None = None,
    ) -> Result:
        """Answer texts, images, arrays or a file of them, in input order. `full` switches the exits off.

        The result also has `label` and `confidence`, or `score`, `labels`, `entities` or `ranking`, by the kind of
        output. With `audit`, that share of the early leavers is also run to the end, and drift is warned of: see
        `self.audit`.
        """
        check_share(audit, full)
        samples = self._read(inputs, text, encoding)
        result = self.answer(samples, full, batch_size)
        if audit:
            exits = result.drawn_exits()
            self.auditor.update(exits, self._recheck(samples, result, self.auditor.choose(exits, audit)))
        return _as_tensors(result)

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        *,
        retriever_scores: object = None,
        return_documents: bool = False,
    ) -> list[Json]:
        """The `corpus_id` and `score` of the best `top_k`, or of all. `documents` come in the retriever's order."""
        return ranked(
            self.predict, self.model.output.decoder, query, documents, top_k, retriever_scores, return_documents
        )

    def answer(self, samples: Samples, full: bool = False, batch_size: int | None = None) -> Result[np.ndarray]:
        feed = self.model.backbone.feed
        preprocessor = feed.preprocessor_for(samples) if len(samples) else feed.preprocessor
        return self._predictor(preprocessor, full, batch_size).predict(samples.items)

    def predict_file(self, source: Path, options: PredictOptions) -> Json:
        """In constant memory. Under `accelerate launch`, each process answers its part of every window of rows."""
        check_share(options.audit, options.full)
        processes = Processes.join(self.device)
        kind = self.model.output.name
        windows = stream_samples(
            source, WINDOW * processes.size, text=options.text, encoding=options.encoding, output=kind
        )

        def parts() -> Iterator[tuple[Table, Table, Result[np.ndarray]]]:
            for window in track(read_ahead(windows), f"Windows of {WINDOW * processes.size:,} rows"):
                first = len(window) * processes.rank // processes.size
                last = len(window) * (processes.rank + 1) // processes.size
                own = window.take(range(first, last))
                result = self.answer(own, options.full, options.batch_size)
                if options.audit:
                    drawn = result.drawn_exits()
                    exits = processes.gather(drawn.tolist())
                    changed = processes.gather(self._recheck(own, result, self.auditor.choose(drawn, options.audit)))
                    self.auditor.update([*chain(*exits)], [*chain(*changed)])
                yield from processes.gather((own.columns, self.model.output.decoder.columns(result), result))

        summary = self.write_answers(parts(), options)
        return summary | {"audit": self.audit} if options.audit else summary

    @property
    def audit(self) -> Json:
        """What all calls with `audit` have seen since the model was made or loaded, and the `alarms` they raised."""
        return self.auditor.summary()

    @cached_property
    def auditor(self) -> Audit:
        decision = self.record.decision
        rows = len(self.record.calibration.design.traffic)
        counts = [round(share * rows) for share in decision.exit_shares]
        rules = len(self.record.shortlist.candidates)
        return Audit(self.exit_names, counts, round(decision.changed * rows), self.early_exits, rules)

    def compile(self, **options: object) -> None:
        """Compile each stage with `torch.compile(**options)`. The loop between them stays in Python."""
        for member in self.model.members:
            for cut in member.cuts:
                cut.compile(**options)

    def _read(self, inputs: object, text: Sequence[str | int], encoding: str | None) -> Samples:
        # An array (height, width, 3) could also be read as many grey images, each three pixels wide.
        shape: Sequence[int] = getattr(inputs, "shape", ())
        takes_images = self.model.backbone.feed.preprocessor.takes == "image"
        if isinstance(inputs, Image.Image) or (takes_images and len(shape) == 3 and shape[2] in (3, 4)):
            inputs = [open_image(inputs, "RGB")]
        if isinstance(inputs, list | tuple | Tensor | np.ndarray) and len(inputs) == 0:
            return Samples("text", [])
        return read_samples(inputs, labels="ignored", text=text, encoding=encoding, output=self.model.output.name)

    def _predictor(self, preprocessor: Preprocessor, full: bool, batch_size: int | None) -> Predictor:
        backbone = self.model.backbone
        size = max(self.record.shortlist.batch_size, 32) if batch_size is None else batch_size
        if size < 1:
            raise HaltwiseError(f"Expected a batch size of at least 1, but got {size}.")
        # Through hooks, a pool would only run as long as its slowest row.
        pools = self.verdict == "exits" and not full and not any(each.obstacle for each in self.model.members)
        runner = self.runner(full, size if pools else None)

        def run(inputs: object) -> Result[np.ndarray]:
            result = answer(runner, backbone.feed.place(inputs), backbone.example)
            output = result.output.float().numpy(force=True)
            return Result(output, result.exit.numpy(force=True), result.cost.numpy(force=True))

        rows = pool_size(size, self._row_bytes) if pools and preprocessor.pools else size
        return Predictor(preprocessor, run, self.model.output.decoder, rows)

    @cached_property
    def _row_bytes(self) -> int:
        return sum(value[0].nbytes for value in self.model.backbone.example.values())

    def _recheck(self, samples: Samples, result: Result[np.ndarray], chosen: list[int]) -> list[bool]:
        """Whether the reference answers each of the `chosen` samples otherwise."""
        reference = self.answer(samples.take(chosen), full=True)
        changed: list[bool] = self.model.output.decoder.changed(result.output[chosen], reference.output).tolist()
        return changed


def _as_tensors(result: Result[np.ndarray]) -> Result:
    values = (getattr(result, field.name) for field in fields(result))
    kind: type = type(result)
    converted: Result = kind(*(as_tensors(each) if isinstance(each, np.ndarray | Ragged) else each for each in values))
    return converted
