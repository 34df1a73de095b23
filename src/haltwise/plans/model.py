"""The user's model with its students and their int8 versions: how it is described, saved and opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch

from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.manifest import SERVED
from haltwise.inference.weights import GRAPH
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.blocks import at_full_depth
from haltwise.models.cascade import Cascade, Member
from haltwise.outputs.kinds import OUTPUTS
from haltwise.plans.running import Plans, open_runtime
from haltwise.runtimes.base import check_runtime
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.stopping.rules import Rule
from haltwise.storage.formats import BASE, INT8, PREPROCESSOR, QUANTISED, Parts, Saved
from haltwise.students.networks import Downsized, Encoder, Student
from haltwise.students.pretrained import with_terms
from haltwise.students.saving import restore_student, student_state
from haltwise.tasks.fitted import ModelSource

if TYPE_CHECKING:  # ONNX takes seconds to import, which a model in torch is spared.
    from haltwise.runtimes.onnx.graph import Graph
    from haltwise.runtimes.onnx.runtime import Assembled

LACKS = {
    "time": "a longer --time-limit, since the students had more inputs than time for them",
    "inputs": "more --unlabelled inputs, since the students had time for all that there were",
}


@dataclass(eq=False, repr=False, kw_only=True)
class PretrainedModel(Plans):
    #: The column whose rows belong together, for whatever is certified later too.
    group: str | None
    #: Whether "time" or "inputs" limited what its students saw.
    students_lacked: str | None = None
    #: The factor in speed that the encoder's learning curve promises for twice the time.
    students_gain: float | None = None
    #: What the user's `CrossEncoder` applies to its own head's logits: "Identity", "Sigmoid" or "Softmax".
    activation: str | None = None

    def keep_base(self) -> None:
        self.backbone.source = self.backbone.source.keeping()

    def lacks(self, rule: Rule | None) -> dict[str, float | None]:
        changes: dict[str, float | None] = {LACKS[self.students_lacked]: None} if self.students_lacked else {}
        # The exits are counted here, since a function's is none of this model's.
        exits = [member.model.model for member in self.chain for _ in member.kept]
        networks = [network for exit, network in enumerate(exits) if rule and exit in rule.kept]
        if self.students_gain and any(isinstance(each, Encoder) for each in networks):
            changes.pop(LACKS["time"], None)
            changes["twice the --time-limit, going by the encoder's learning curve"] = self.students_gain
        return changes

    def borrowed(self) -> list[str]:
        names = self._origins()
        return [*map(with_terms, names), "--student none fits without these weights."] if names else []

    def _origins(self) -> list[str]:
        students = [each.model for each in self.members if isinstance(each.model, Student)]
        return list(dict.fromkeys(filter(None, (each.origin() for each in students))))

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
        """Name the column that `fit` grouped rows by, if these samples have it."""
        return self.group if self.group in samples.columns else None

    def state(self) -> tuple[Json, Parts]:
        settings, parts = self.backbone.state()
        output = {"name": self.output.name, "settings": self.output.settings()}
        students = []
        for place, student in enumerate(self.members[:-1]):
            arguments, parts[f"student.{place}"] = student_state(student, self.backbone)
            students.append(arguments)
        if isinstance(self.runtime, Cuda):
            settings["halved"] = list(map(self.runtime.halves, self.members))
        return settings | {
            "students": students,
            "output": output,
            "group": self.group,
            "precision": self.precision,
            # A plan that fit chose for ONNX Runtime stays one, also if torch has run it since.
            "runtime": "onnx" if self.auto else self.runtime.name,
            "auto": self.auto,
            "quantised": [self.quantised[each].settings() if each in self.quantised else None for each in self.members],
            "assembled": self.assembled and self.assembled.settings(),
            "students_lacked": self.students_lacked,
            "students_gain": self.students_gain,
            "activation": self.activation,
        }, parts

    def original_head(self) -> Json | None:
        """Describe how transformers names and scales a model's own lone logit, or the two of a reranker."""
        source = self.backbone.source
        if not (self.output.own and source.class_names and self.output.decoder.kind in ("score", "ranking")):
            return None
        usual = "sigmoid" if len(source.class_names) == 1 else "softmax"
        return {"names": source.class_names, "function": "none" if source.problem_type == "regression" else usual}

    def write_files(self, folder: Path) -> None:
        self.backbone.source.write(folder / BASE)
        self.backbone.feed.preprocessor.write(folder / PREPROCESSOR)
        for model, graph in self.quantised.items():
            graph.write(folder / QUANTISED / str(self.members.index(model)))
        if self.assembled:
            self.assembled.whole.write(folder / INT8)

    @classmethod
    def restore(
        cls, saved: Saved, device: torch.device, model: ModelSource | None, runtime: str, lean: bool = True
    ) -> Self:
        """Open a saved model. If it is `lean`, no more is opened than the saved rule needs."""
        settings = saved.settings
        # A plan that fit chose for CUDA is certified in float32 too, which is how other devices run it.
        in_cuda = runtime == settings["runtime"] == Cuda.name
        runtime_name = "torch" if in_cuda else runtime
        check_runtime(runtime_name, settings["precision"])
        assembled = _restore_assembled(saved, runtime)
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
        models = students if lean else [*students, backbone.tuned or backbone.attached]
        quantised = _restore_quantised(saved, models)
        opened = open_runtime(runtime_name, backbone, settings["precision"], quantised)
        if in_cuda and Cuda.suits(device):
            unrounded = [each for each, is_halved in zip(models, settings["halved"], strict=False) if not is_halved]
            opened = Cuda(backbone.example, backbone.feed.preprocessor, unrounded)
        original, exiting = networks(backbone, students, quantised)
        kept = [] if assembled and settings["verdict"] == "keep" else settings["exits"]
        return cls(
            original=original,
            exiting=exiting,
            reference=settings["reference"],
            costs=settings["costs"],
            runtime=opened,
            backbone=backbone,
            output=output,
            precision=settings["precision"],
            group=settings["group"],
            quantised=quantised,
            assembled=assembled,
            auto=settings["auto"],
            students_lacked=settings.get("students_lacked"),
            students_gain=settings.get("students_gain"),
            activation=settings.get("activation"),
            served=(saved.folder / SERVED / GRAPH, kept, settings["policy"]),
            whole=partial(cls.restore, saved, device, None, runtime, lean=False) if lean else None,
        )


def _needs_students_alone(settings: Json) -> bool:
    """Tell whether the saved rule ends within students that have their own weights."""
    students = _standalone(settings)
    exits: int = sum(student.get("depth", 1) for student in students)
    exits += sum(len(graph["layouts"]) for graph in settings["quantised"][: len(students)] if graph)
    return bool(settings["exits"][-1] < exits)


def _standalone(settings: Json) -> list[Json]:
    """List the settings of the students that have their own weights. They come first."""
    return [student for student in settings.get("students", ()) if student["kind"] != Downsized.kind]


def _restore_assembled(saved: Saved, runtime: str) -> "Assembled | None":
    settings = saved.settings["assembled"]
    if not settings:
        return None
    if runtime != "onnx":
        raise HaltwiseError(f"This model was certified in int8, which only onnx runs, but got --runtime {runtime}.")
    from haltwise.runtimes.onnx.graph import Graph
    from haltwise.runtimes.onnx.runtime import Assembled

    return Assembled(Graph.read(saved.folder / INT8, settings, is_int8=True), settings["exits"], settings["share"])


def _restore_quantised(saved: Saved, models: Sequence[Attached]) -> "dict[Attached, Graph]":
    if not any(saved.settings["quantised"]):
        return {}
    from haltwise.runtimes.onnx.graph import Graph

    return {
        model: Graph.read(saved.folder / QUANTISED / str(place), settings, is_int8=True)
        for place, (model, settings) in enumerate(zip(models, saved.settings["quantised"], strict=False))
        if settings
    }


def networks(
    backbone: Backbone, students: Sequence[Attached], quantised: "Mapping[Attached, Graph] | None" = None
) -> tuple[Attached | Cascade, Attached | Cascade]:
    """Put together the network that holds the reference, and the one with the exits. Their exits count alike."""
    last = backbone.tuned or backbone.attached
    if not (students or quantised):
        return backbone.attached, last
    members = []
    for model in (*students, last):
        if quantised and model in quantised:
            members.append(Member(model, quantised[model].kept, int8=True))
        members.append(Member(model, range(model.exits)))
    exiting = Cascade(members)
    if backbone.tuned is None:
        return exiting, exiting
    return Cascade([Member(backbone.attached, member.kept) for member in members]), exiting
