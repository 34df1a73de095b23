"""The user's model with its exits, its students and their int8 versions: how a plan runs, and how it is saved."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import torch

from haltwise.core.loop import Policy
from haltwise.core.staged import Staged, Subset
from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Result
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.manifest import SERVED
from haltwise.inference.predictor import Predictor
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.blocks import at_full_depth
from haltwise.models.cascade import Cascade, Member, costs_along
from haltwise.models.feed import answer
from haltwise.models.inputs import Inputs
from haltwise.outputs.base import Output
from haltwise.outputs.kinds import OUTPUTS
from haltwise.prediction.exported import GRAPH
from haltwise.runtimes.base import OnGraph, Runner, Runtime, Torch, check_runtime
from haltwise.runtimes.cuda.runtime import HOST, Cuda
from haltwise.stopping.rules import Fixed, Rule
from haltwise.storage.formats import BASE, INT8, PREPROCESSOR, QUANTISED, Parts, Saved
from haltwise.storage.records import policy_settings
from haltwise.students.networks import Downsized, Student, network_of, restore_student, student_state
from haltwise.students.pretrained import with_terms
from haltwise.tasks.fitted import Model, ModelSource

if TYPE_CHECKING:  # ONNX takes seconds to import, which a model in torch is spared.
    from haltwise.runtimes.onnx.graph import Graph
    from haltwise.runtimes.onnx.runtime import Assembled, Onnx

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
    #: The int8 version of each model that has one. Its exits come just before that model's own.
    quantised: "Mapping[Attached, Graph]" = field(default_factory=dict)
    #: In a model from format 2, the one set of exits that is in int8.
    assembled: "Assembled | None" = None
    #: Whether `fit` chose the runtime. The reference then stays in torch, as the user brought it.
    auto: bool = False
    #: Whether "time" or "inputs" limited what its students saw.
    students_lacked: str | None = None
    #: What the user's `CrossEncoder` applies to its own head's logits: "Identity", "Sigmoid" or "Softmax".
    activation: str | None = None
    #: The graph that it was saved with, and that graph's exits and its policy's settings.
    served: tuple[Path, list[int], Json] | None = None
    #: If students answer everything, the user's model is not opened, and a student stands in. This opens it all.
    whole: "Callable[[], PretrainedModel] | None" = None

    @property
    def device(self) -> torch.device:
        return self.backbone.feed.device

    @property
    def chain(self) -> list[Member]:
        """Each model in each of its precisions, in the order of their exits."""
        exiting = self.exiting
        return exiting.members if isinstance(exiting, Cascade) else [Member(exiting, range(exiting.exits))]

    @property
    def members(self) -> list[Attached]:
        """The models that have exits: any students, and then the user's."""
        return [member.model for member in self.chain if not member.int8]

    @property
    def own_reference(self) -> int:
        """The reference's exit among those of the user's model."""
        return self.reference - sum(member.exits for member in self.chain[:-1])

    def place_of(self, exit: int) -> tuple[Member, int]:
        """Find the member that has this exit, and the exit's number within it."""
        return [(member, t) for member in self.chain for t in member.kept][exit]

    def exit_name(self, exit: int) -> str:
        member, t = self.place_of(exit)
        tap = member.model.taps[t]
        is_student = member.model in self.members[:-1]
        name = network_of(member.model).exit_name(tap) if is_student else tap.path or "output"
        return f"{name}, int8" if member.int8 else name

    def is_whole(self, exit: int) -> bool:
        if self.whole:  # If the model was opened in part, a student stands in for the reference.
            return False
        member, t = self.place_of(exit)
        return member.model is self.backbone.attached and t == self.own_reference

    def has_int8(self, kept: Sequence[int]) -> bool:
        """Whether any of these exits is that of an int8 version."""
        return any(self.place_of(exit)[0].int8 for exit in kept)

    def is_rounded(self, member: Member) -> bool:
        """Whether that member is served otherwise than torch runs it, and so has to be traced as it is served."""
        return member.int8 or isinstance(self.runtime, Cuda)

    def rounded(self, model: Attached) -> Callable[[Inputs], list[torch.Tensor]]:
        """Make a function that gives the logits at every exit of such a member's `model`."""
        if isinstance(self.runtime, Cuda):
            return self.runtime.compiled(model).every_exit
        from haltwise.runtimes.onnx.runtime import Sessions

        return Sessions(self.quantised[model])

    def assembled_for(self, kept: Sequence[int]) -> "Assembled | None":
        return self.assembled if self.assembled and self.assembled.kept == tuple(kept) else None

    def has_int8_stage(self, rule: Rule | None) -> bool:
        """Whether ONNX Runtime runs any of that rule in int8."""
        return rule is not None and (bool(self.assembled_for(rule.kept)) or self.has_int8(rule.kept))

    def runs_in_int8(self, rule: Rule | None) -> bool:
        return self.runtime.name != "torch" and self.has_int8_stage(rule)

    def runs_in_onnx(self, rule: Rule | None) -> bool:
        return not isinstance(self.runtime_for(rule), Torch | Cuda)

    def precision_of(self, rule: Rule | None) -> str:
        """Name the lowest precision that haltwise has given to any stage of that rule."""
        if rule and isinstance(runtime := self.runtime, Cuda):
            return "float16" if any(runtime.halves(self.place_of(exit)[0].model) for exit in rule.kept) else "float32"
        return "int8" if self.runs_in_int8(rule) else "float32"

    def in_onnx(self, rule: Rule | None) -> "Onnx":
        """Get the runtime that makes the ONNX file of that rule, whichever serves it now."""
        runtime = (rule and self.assembled_for(rule.kept)) or self.runtime
        if isinstance(runtime, Torch | Cuda):
            runtime = open_runtime("onnx", self.backbone, self.precision, self.quantised)
        return cast("Onnx", runtime)

    def runtime_for(self, rule: Rule | None) -> Runtime:
        if rule is None:
            return Torch(self.device) if self.auto or isinstance(self.runtime, Cuda) else self.runtime
        return self.assembled_for(rule.kept) or self.runtime

    def runtime_name(self, rule: Rule | None) -> str:
        return {"int8": "onnx int8", "float16": "cuda float16"}.get(self.precision_of(rule), super().runtime_name(rule))

    def staged(self, rule: Rule | None) -> tuple[Subset, Policy]:
        subset, policy = super().staged(rule)
        policy = self.output.running(policy) if subset.exits > 1 else policy
        if rule is None:
            subset.costs = [1.0]
        elif assembled := self.assembled_for(rule.kept):
            subset.costs = [assembled.share * cost for cost in subset.costs]
        return subset, policy

    def runner(self, rule: Rule | None, pooled: int | None = None) -> Runner:
        if not self.runs_in_onnx(rule):
            return super().runner(rule, pooled)
        from haltwise.runtimes.onnx.runtime import runner_of

        graph = self.saved_graph(rule)
        staged = self.staged(rule)
        in_onnx = self.in_onnx(rule).runner(*staged) if graph is None else runner_of(graph, staged[0].costs)
        # The graph has fixed input names and image sizes. The original takes others too, and so does the plan in torch.
        cut = self.backbone.attached.cut_for(self.backbone.example) if self.auto else None
        return replace(in_onnx, takes=cut.accepts, otherwise=Torch(self.device).runner(*staged)) if cut else in_onnx

    def answer(self, runner: Runner, rule: Rule | None, samples: Samples, rows: int) -> Result[np.ndarray]:
        """Take raw `samples` to decoded answers through the `runner` of that `rule`, so many `rows` at a time."""
        feed = self.backbone.feed
        if isinstance(self.runtime_for(rule), Cuda):  # It arranges tokens on the host, and then sends them itself.
            feed = replace(feed, device=HOST.device)
        preprocessor = feed.preprocessor_for(samples) if len(samples) else feed.preprocessor
        graph = runner.on_arrays if isinstance(runner, OnGraph) and preprocessor.takes == "text" else None

        def run(inputs: object) -> Result[np.ndarray]:
            if graph:
                with suppress(HaltwiseError):  # The runner itself renames the inputs, or says what is wrong.
                    return graph(inputs)
            result = answer(runner, feed.place(inputs), self.backbone.example)
            output = result.output.float().numpy(force=True)
            return Result(output, result.exit.numpy(force=True), result.cost.numpy(force=True))

        has_policy = rule is not None and len(rule.kept) > 1
        pools = graph is not None and graph.pools
        return Predictor(preprocessor, run, self.output.decoder, rows, has_policy, pools).predict(samples.items)

    def saved_graph(self, rule: Rule | None) -> Path | None:
        """The file of that rule, if the model was opened from a folder that still holds it."""
        if rule is None and self.assembled_for([self.reference]):
            return None
        rule = rule or Rule((self.reference,), Fixed())
        is_same = self.served and self.served[1:] == (list(rule.kept), policy_settings(rule.policy))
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
        """The column that `fit` grouped rows by, if these samples have it."""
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
            "activation": self.activation,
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
            activation=settings.get("activation"),
            served=(saved.folder / SERVED / GRAPH, kept, settings["policy"]),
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
    students = _standalone(settings)
    exits: int = sum(student.get("depth", 1) for student in students)
    exits += sum(len(graph["layouts"]) for graph in settings["quantised"][: len(students)] if graph)
    return bool(settings["exits"][-1] < exits)


def _standalone(settings: Json) -> list[Json]:
    """The settings of the students that have their own weights. They come first."""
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


def open_runtime(
    name: str,
    backbone: Backbone,
    precision: str,
    quantised: "Mapping[Attached, Graph]",
    converted: "Mapping[Attached, Graph] | None" = None,
) -> Runtime:
    """Make the runtime "torch" or "onnx", with the models that were `quantised` or `converted` in float32 already."""
    if name == "torch":
        return Torch(backbone.feed.device, precision)
    from haltwise.runtimes.onnx.runtime import Onnx

    versions = {True: quantised, False: converted or {}}
    return Onnx(backbone.example, {(model, int8): own[model] for int8, own in versions.items() for model in own})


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
