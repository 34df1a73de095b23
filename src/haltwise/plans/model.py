"""The user's model with exits and students, and how it is saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch

from haltwise.core.loop import Policy
from haltwise.core.staged import Staged, Subset
from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.manifest import SERVED
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.blocks import at_full_depth
from haltwise.models.cascade import Cascade, costs_along
from haltwise.outputs.base import Output
from haltwise.outputs.kinds import OUTPUTS
from haltwise.prediction.exported import GRAPH
from haltwise.runtimes.base import Runner, Runtime, check_runtime, choose_runtime
from haltwise.stopping.rules import Fixed, Rule
from haltwise.storage.formats import BASE, INT8, PREPROCESSOR, Parts, Saved
from haltwise.storage.records import policy_settings
from haltwise.students.networks import Downsized, network_of, restore_student, student_state
from haltwise.tasks.fitted import Model, ModelSource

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
    #: The graph that it was saved with, and that graph's exits, its policy's settings and whether it is in int8.
    served: tuple[Path, list[int], Json, bool] | None = None
    #: If students answer everything, the user's model is not opened, and a student stands in. This opens it all.
    whole: "Callable[[], PretrainedModel] | None" = None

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

    def runner(self, rule: Rule | None, pooled: int | None = None) -> Runner:
        if self.runtime.name == "torch" or (graph := self.saved_graph(rule)) is None:
            return super().runner(rule, pooled)
        from haltwise.runtimes.onnx.runtime import runner_of

        return runner_of(graph, self.staged(rule)[0].costs)

    def saved_graph(self, rule: Rule | None) -> Path | None:
        """The file of that rule, if the model was opened from a folder that still holds it."""
        is_int8 = bool(rule and self.int8_for(rule.kept))
        rule = rule or Rule((self.reference,), Fixed())
        is_same = self.served and self.served[1:] == (list(rule.kept), policy_settings(rule.policy), is_int8)
        return self.served[0] if self.served and is_same and self.served[0].is_file() else None

    def optional_inputs(self) -> list[str]:
        """A tokenizer may give token types that the model does not take, as DistilBERT's does."""
        types = self.backbone.example.get("token_type_ids")
        is_taken = "token_type_ids" in self.backbone.feed.names or not self.backbone.source.is_hugging_face
        return [] if types is None or is_taken or (types.any() and len(self.members) > 1) else ["token_type_ids"]

    def keep_base(self) -> None:
        self.backbone.source = self.backbone.source.keeping()

    def lacks(self) -> list[str]:
        return [LACKS[self.students_lacked]] if self.students_lacked else []

    def shortened(self) -> str | None:
        if self.whole:  # A student stands in for the user's model.
            return None
        taps = self.backbone.attached.taps
        tap = taps[self.own_reference]
        if at_full_depth(tap, taps):
            return None
        return (
            f"A new head after {tap.path}, which beat the full depth on tuning data. It takes "
            f"{tap.work / taps[-1].work:.0%} of the model's arithmetic, and any speed-up comes on top of that."
        )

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

    def original_head(self) -> Json | None:
        """How transformers names and scales a model's own lone logit, or the two of a reranker."""
        source = self.backbone.source
        if not (self.output.own and source.class_names and self.output.decoder.kind in ("score", "ranking")):
            return None
        usual = "sigmoid" if len(source.class_names) == 1 else "softmax"
        return {"names": source.class_names, "function": "none" if source.problem_type == "regression" else usual}

    def write_files(self, folder: Path) -> None:
        self.backbone.source.write(folder / BASE)
        self.backbone.feed.preprocessor.write(folder / PREPROCESSOR)
        if self.int8:
            self.int8.write(folder / INT8)

    @classmethod
    def restore(
        cls, saved: Saved, device: torch.device, model: ModelSource | None, runtime: str, lean: bool = True
    ) -> Self:
        """If it is `lean`, no more is opened than the saved rule needs."""
        settings = saved.settings
        int8 = _restore_int8(saved, runtime)
        output = OUTPUTS[settings["output"]["name"]].restore(settings["output"]["settings"])
        new_head = None if output.own else output.decoder.width
        lean = lean and model is None and _needs_students_alone(settings)
        if lean:
            backbone = Backbone.without_model(settings, saved.tensors, saved.folder / PREPROCESSOR, device)
        else:
            folders = (saved.folder / PREPROCESSOR, saved.folder / BASE)
            backbone = Backbone.restore(settings, saved.tensors, *folders, model, device, new_head)
        output.use(backbone.feed.preprocessor)
        students = []
        for place, student in enumerate(_standalone(settings) if lean else settings.get("students", ())):
            tensors = saved.part(f"student.{place}")
            students.append(restore_student(student, tensors, backbone, output.decoder.width, settings["rounding"]))
        if lean:
            backbone.attached = students[-1]
        original, exiting = networks(backbone, students)
        serves_int8 = bool(int8 and settings["verdict"] != "keep" and list(int8.kept) == settings["exits"])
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
            served=(saved.folder / SERVED / GRAPH, settings["exits"], settings["policy"], serves_int8),
            whole=partial(cls.restore, saved, device, None, runtime, lean=False) if lean else None,
        )

    def _subset(self, network: Staged, kept: Sequence[int]) -> Subset:
        if not isinstance(network, Cascade):
            return super()._subset(network, kept)
        subset = network.only(kept)
        subset.costs = costs_along(kept, self.costs, network.starts)
        return subset


def _needs_students_alone(settings: Json) -> bool:
    """Whether the saved rule ends within students that have their own weights."""
    exits: int = sum(student.get("depth", 1) for student in _standalone(settings))
    return bool(settings["exits"][-1] < exits)


def _standalone(settings: Json) -> list[Json]:
    """The settings of the students that have their own weights. They come first."""
    return [student for student in settings.get("students", ()) if student["kind"] != Downsized.kind]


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
