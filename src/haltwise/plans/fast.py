"""What `fit` and `load` return for a model that the user brought."""

import json
import shutil
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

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
from haltwise.inference.predictor import Predictor
from haltwise.inference.preprocessing import RETRIEVER_SCORE, Preprocessor
from haltwise.inference.ragged import Ragged
from haltwise.inference.ranking import NEEDS_SCORES
from haltwise.models.feed import answer
from haltwise.models.inputs import name_inputs, rows_in
from haltwise.outputs.base import as_tensors
from haltwise.plans.model import PretrainedModel
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.exported import FACTS, GRAPH, beside, write_preprocessor
from haltwise.runtimes.base import Halting, Runner, pool_size
from haltwise.tasks.fitted import Fitted


class FastModel(Answerer, Fitted[PretrainedModel]):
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

    @property
    def decoder(self) -> Decoder:
        return self.model.output.decoder

    @property
    def preprocessor(self) -> Preprocessor:
        return self.model.backbone.feed.preprocessor

    @property
    def can_halt(self) -> bool:
        return self.model.runtime.name == "torch"

    @cached_property
    def facts(self) -> Json:
        """A folder always has the original model at hand, and its file only if the last exit is that."""
        return {
            **self.decoder.metadata(),
            "exits": self.exit_names,
            "costs": self.exit_costs,
            "certificate": asdict(self.certificate),
            "precision": "int8" if self.rule and self.model.int8_for(self.kept) else "float32",
            "preprocessing": self.preprocessor.settings(),
            "audit": self.calibrated_audit(),
            "reference": "float32",
            "original": self.model.original_head(),
        }

    def file_facts(self, is_int8: bool, preprocessor_folder: Path) -> Json:
        """The metadata of its graph, whose preprocessing this writes into that folder."""
        precision = "int8" if is_int8 else "float32"
        is_standalone = write_preprocessor(self.preprocessor, preprocessor_folder, list(self.model.backbone.example))
        reference = precision if self.early_exits < len(self.kept) else None
        return self.facts | {"precision": precision, "reference": reference, "standalone": is_standalone}

    def answer(
        self, samples: Samples, full: bool = False, batch_size: int | None = None, last_exit: int | None = None
    ) -> Result[np.ndarray]:
        if full:
            self.complete()
        backbone = self.model.backbone
        preprocessor = backbone.feed.preprocessor_for(samples) if len(samples) else backbone.feed.preprocessor
        size = batch_size or max(self.record.shortlist.batch_size, 32)
        # Through hooks, a pool would only run as long as its slowest row.
        pools = self.verdict == "exits" and not full and not any(each.obstacle for each in self.model.members)
        runner = self.runner(full, size if pools else None) if last_exit is None else self._halting(last_exit)

        def run(inputs: object) -> Result[np.ndarray]:
            result = answer(runner, backbone.feed.place(inputs), backbone.example)
            output = result.output.float().numpy(force=True)
            return Result(output, result.exit.numpy(force=True), result.cost.numpy(force=True))

        rows = pool_size(size, self._row_bytes) if pools and preprocessor.pools else size
        return Predictor(preprocessor, run, self.decoder, rows).predict(samples.items)

    def compile(self, **options: object) -> None:
        """Compile each stage with `torch.compile(**options)`. The loop between them stays in Python."""
        for member in self.model.members:
            for cut in member.cuts:
                cut.compile(**options)

    def complete(self) -> None:
        if self.model.whole:
            self.model = self.model.whole()
            vars(self).pop("facts", None)

    def write_files(self, folder: Path) -> None:
        """For ONNX Runtime also the graph, so that `predict` and `serve` start without converting it."""
        model = self.model
        model.write_files(folder)
        if model.runtime.name == "torch":
            return
        graph = folder / SERVED / GRAPH
        graph.parent.mkdir()
        facts = self.file_facts(self.facts["precision"] == "int8", beside(graph))
        (graph.parent / FACTS).write_text(json.dumps(facts))
        if saved := model.saved_graph(self.rule):
            shutil.copyfile(saved, graph)
        else:
            runtime: Any = model.runtime_for(self.rule)
            runtime.export(graph, *model.staged(self.rule), model.optional_inputs(), {})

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
        return self.model.runtime.runner(Subset(Halting(subset, last_exit), range(last_exit + 2)), policy)

    @cached_property
    def _row_bytes(self) -> int:
        return sum(value[0].nbytes for value in self.model.backbone.example.values())
