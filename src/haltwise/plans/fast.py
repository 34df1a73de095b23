"""What `fit` and `load` return for a model that the user brought."""

import json
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.core.staged import Subset
from haltwise.data.samples import Samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Decoder, Result
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.manifest import SERVED
from haltwise.inference.preprocessing import RETRIEVER_SCORE, Preprocessor
from haltwise.inference.ragged import Ragged
from haltwise.inference.ranking import NEEDS_SCORES
from haltwise.inference.weights import GRAPH, copy_graph, write_apart
from haltwise.models.feed import answer
from haltwise.models.inputs import name_inputs, rows_in
from haltwise.outputs.base import as_tensors
from haltwise.plans.model import PretrainedModel
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.exported import FACTS, beside, write_preprocessor
from haltwise.runtimes.base import Halting, Runner, pool_size
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.tasks.fitted import Fitted


@dataclass(eq=False, repr=False)
class FastModel(Answerer, Fitted[PretrainedModel]):
    """Call it as you would the original model, or `predict` on raw data."""

    task = "pretrained"
    noun = "a model that you brought"
    model_type: ClassVar[type[PretrainedModel]] = PretrainedModel
    options: ClassVar[tuple[str, ...]] = ("model", "runtime", "batch_size", "text", "encoding", "audit")
    takes_labels = True

    def __post_init__(self) -> None:
        # Whatever is certified or evaluated later covers the same decisions.
        self.model.output.thresholds = self.certificate.thresholds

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

    @property
    def decoder(self) -> Decoder:
        return self.model.output.decoder

    @property
    def preprocessor(self) -> Preprocessor:
        return self.model.backbone.feed.preprocessor

    @property
    def can_halt(self) -> bool:
        return self.model.runtime_for(self.rule).name == "torch"

    @cached_property
    def facts(self) -> Json:
        """A folder always has the original model at hand, and its file only if the last exit is that."""
        return {
            **self.decoder.metadata(),
            "exits": self.exit_names,
            "costs": self.exit_costs,
            "students": sum(map(self.model.is_student, self.kept)),
            "certificate": asdict(self.certificate),
            "precision": self.model.precision_of(self.rule),
            "preprocessing": self.preprocessor.settings(),
            "audit": self.calibrated_audit(),
            "reference": "float32",
            "whole": self.rule is None or self.model.is_whole(self.kept[-1]),
            "original": self.model.original_head(),
            "activation": self.model.activation,
            "zero_shot": asdict(asked) if (asked := self.model.backbone.source.zero_shot) else None,
        }

    def file_facts(self, preprocessor_folder: Path) -> Json:
        """Write the preprocessing into that folder, and return the metadata of the model's graph."""
        model = self.model
        is_standalone = write_preprocessor(self.preprocessor, preprocessor_folder, list(model.backbone.example))
        is_int8 = model.has_int8_stage(self.rule)
        facts = self.facts
        reference = None
        if facts["whole"]:
            is_rounded = is_int8 and (model.has_int8(self.kept[-1:]) or model.assembled_for(self.kept))
            reference = "int8" if is_rounded else "float32"
            # A file can only check its other exits against its last.
            facts = facts | {"audit": facts["audit"] | {"early": len(self.kept) - 1}}
        precision = "int8" if is_int8 else "float32"
        return facts | {"precision": precision, "reference": reference, "standalone": is_standalone}

    def answer(
        self,
        samples: Samples,
        full: bool = False,
        batch_size: int | None = None,
        last_exit: int | None = None,
        first_exit: int = 0,
    ) -> Result[np.ndarray]:
        if full:
            self.complete()
        size = batch_size or max(self.record.shortlist.batch_size, 32)
        pools = self._pools and not full
        runner = self.runner(full, size if pools else None) if last_exit is None else self._halting(last_exit)
        # The CUDA runtime spends next to nothing on padding, so it pools whatever the inputs.
        pools = pools and (self.preprocessor.pools or isinstance(self.model.runtime_for(self.rule), Cuda))
        rows = pool_size(size, self._row_bytes) if pools else size
        return self.model.answer(runner, None if full else self.rule, samples, rows)

    def warm(self, rows: int) -> None:
        if isinstance(runtime := self.model.runtime_for(self.rule), Cuda):
            runtime.warm(self.model.staged(self.rule)[0], rows)

    def compile(self, **options: object) -> None:
        """Compile each stage with `torch.compile(**options)`. The loop between them stays in Python."""
        for member in self.model.members:
            for cut in member.cuts:
                cut.compile(**options)

    def complete(self) -> None:
        if self.model.whole:
            self.model = self.model.whole()
            self.__post_init__()
            vars(self).pop("facts", None)

    def write_files(self, folder: Path) -> None:
        """Write the model's files and any graph, so that `predict` and `serve` start without converting it."""
        model = self.model
        model.write_files(folder)
        if not (model.runs_in_onnx(self.rule) or (model.auto and self.rule)):
            return
        graph = folder / SERVED / GRAPH
        graph.parent.mkdir()
        facts = self.file_facts(beside(graph))
        (graph.parent / FACTS).write_text(json.dumps(facts))
        if saved := model.saved_graph(self.rule):
            copy_graph(saved, graph.parent)
        else:
            file = model.in_onnx(self.rule).steered_file(*model.staged(self.rule), model.optional_inputs())
            write_apart(file, graph.parent)

    def as_returned(self, result: Result[np.ndarray]) -> Result:
        values = (getattr(result, field.name) for field in fields(result))
        kind: type = type(result)
        converted: Result = kind(
            *(as_tensors(each) if isinstance(each, np.ndarray | Ragged) else each for each in values)
        )
        return converted

    def team(self) -> Processes:
        return Processes.join(self.device)

    def _halting(self, last_exit: int) -> Runner:
        subset, policy = self.model.staged(self.rule)
        return self.model.runtime_for(self.rule).runner(
            Subset(Halting(subset, last_exit), range(last_exit + 2)), policy
        )

    @cached_property
    def _pools(self) -> bool:
        """Whether several batches run as one. Through hooks, a pool would only run as long as its slowest row."""
        gains = self.verdict == "exits" or isinstance(self.model.runtime_for(self.rule), Cuda)
        return gains and not any(each.obstacle for each in self.model.members)

    @cached_property
    def _row_bytes(self) -> int:
        return sum(value[0].nbytes for value in self.model.backbone.example.values())
