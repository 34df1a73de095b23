"""How a plan runs: the exits of the user's model, of its students and of their int8 versions, and their runtimes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from haltwise.inference.predictor import Predictor
from haltwise.inference.preprocessing import POOL_ITEMS, WINDOW
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.cascade import Cascade, Member, costs_along
from haltwise.models.feed import answer
from haltwise.models.inputs import Inputs
from haltwise.outputs.base import Output
from haltwise.runtimes.base import OnGraph, Runner, Runtime, Torch
from haltwise.runtimes.cuda.runtime import HOST, Cuda
from haltwise.stopping.rules import Fixed, Rule
from haltwise.storage.records import policy_settings
from haltwise.students.networks import network_of
from haltwise.tasks.fitted import Model

if TYPE_CHECKING:  # ONNX takes seconds to import, which a model in torch is spared.
    from haltwise.runtimes.onnx.graph import Graph
    from haltwise.runtimes.onnx.runtime import Assembled, Onnx


@dataclass(eq=False, repr=False, kw_only=True)
class Plans(Model):
    """Runs any plan on its models, in the runtime and the precision that the plan calls for."""

    original: Attached | Cascade
    exiting: Attached | Cascade
    backbone: Backbone
    output: Output
    precision: str
    #: The int8 version of each model that has one. Its exits come just before that model's own.
    quantised: "Mapping[Attached, Graph]" = field(default_factory=dict)
    #: In a model from format 2, the one set of exits that is in int8.
    assembled: "Assembled | None" = None
    #: Whether `fit` chose the runtime. The reference then stays in torch, as the user brought it.
    auto: bool = False
    #: The graph that it was saved with, and that graph's exits and its policy's settings.
    served: tuple[Path, list[int], Json] | None = None
    #: If students answer everything, the user's model is not opened, and a student stands in. This opens it all.
    whole: "Callable[[], Self] | None" = None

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
    def students(self) -> list[Attached]:
        return self.members if self.whole else self.members[:-1]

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
        name = network_of(member.model).exit_name(tap) if member.model in self.students else tap.path or "output"
        return f"{name}, int8" if member.int8 else name

    def is_student(self, exit: int) -> bool:
        return self.place_of(exit)[0].model in self.students

    def is_whole(self, exit: int) -> bool:
        if self.whole:  # If the model was opened in part, a student stands in for the reference.
            return False
        member, t = self.place_of(exit)
        return member.model is self.backbone.attached and t == self.own_reference

    def has_int8(self, kept: Sequence[int]) -> bool:
        return any(self.place_of(exit)[0].int8 for exit in kept)

    def is_rounded(self, member: Member) -> bool:
        """Tell whether that member is served otherwise than torch runs it, and so has to be traced as it is served."""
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
        """Tell whether ONNX Runtime runs any of that rule in int8."""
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
        window = WINDOW
        if isinstance(self.runtime_for(rule), Cuda):  # It arranges tokens on the host, and then sends them itself.
            feed = replace(feed, device=HOST.device)
            window = max(POOL_ITEMS, rows)  # Sorting gains it little, and it idles while the first is tokenised.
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
        return Predictor(preprocessor, run, self.output.decoder, rows, has_policy, pools, window).predict(samples.items)

    def saved_graph(self, rule: Rule | None) -> Path | None:
        """Find the file of that rule, if the model was opened from a folder that still holds it."""
        if rule is None and self.assembled_for([self.reference]):
            return None
        rule = rule or Rule((self.reference,), Fixed())
        is_same = self.served and self.served[1:] == (list(rule.kept), policy_settings(rule.policy))
        return self.served[0] if self.served and is_same and self.served[0].is_file() else None

    def optional_inputs(self) -> list[str]:
        """Name the inputs that a graph may do without: token types that the model does not take, as DistilBERT's."""
        types = self.backbone.example.get("token_type_ids")
        is_taken = "token_type_ids" in self.backbone.feed.names or not self.backbone.source.is_hugging_face
        return [] if types is None or is_taken or (types.any() and len(self.members) > 1) else ["token_type_ids"]

    def _subset(self, network: Staged, kept: Sequence[int]) -> Subset:
        if not isinstance(network, Cascade):
            return super()._subset(network, kept)
        subset = network.only(kept)
        subset.costs = costs_along(kept, self.costs, network.starts)
        return subset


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
