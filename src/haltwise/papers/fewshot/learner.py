"""A fitted few-shot learner."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.data.sources import stream_samples
from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Label, LabelDecoder, Labels, Result
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.progress import log
from haltwise.models.feed import load_preprocessor
from haltwise.models.sources import restore_source
from haltwise.papers.fewshot.adapter import Adapter
from haltwise.papers.fewshot.backbones import ConvNet, Embedder, Pretrained
from haltwise.papers.fewshot.episodes import Episodes, Shape
from haltwise.papers.fewshot.folders import read_classes
from haltwise.papers.fewshot.maml import Maml
from haltwise.papers.model import PaperModel
from haltwise.prediction.tables import PredictOptions, Table, write_answers
from haltwise.runtimes.base import Torch
from haltwise.storage.formats import BASE, PREPROCESSOR, Parts, Saved
from haltwise.tasks.fitted import Fitted, ModelSource

Network = Adapter | Maml

#: Queries are answered this many at a time.
WINDOW = 512


@dataclass(frozen=True)
class Answers(Labels):
    """A few-shot learner's answers, one row a query. `output` holds logits in the order of `classes`."""

    steps: Tensor
    classes: list[Label]


@dataclass(eq=False, repr=False, kw_only=True)
class FewShotModel(PaperModel):
    original: Network
    exiting: Network
    embedder: Embedder
    #: The shape of the tasks that it was certified on.
    shape: Shape

    def exit_name(self, exit: int) -> str:
        steps = exit + self.original.first_step
        return "1 step" if steps == 1 else f"{steps} steps"

    def state(self) -> tuple[Json, Parts]:
        network = self.original
        backbone = self.embedder.backbone
        settings = {
            "learner": {"kind": "maml" if isinstance(network, Maml) else "fewshot", **network.settings},
            "backbone": backbone.settings if isinstance(backbone, ConvNet) else None,
            "base": backbone.source.state() if isinstance(backbone, Pretrained) else None,
            "preprocessing": self.embedder.preprocessor.settings(),
            "tasks": asdict(self.shape),
        }
        trained = backbone.state_dict() if isinstance(backbone, ConvNet) else {}
        return settings, {**self.network_parts("learner"), "backbone": trained}

    def keep_base(self) -> None:
        if isinstance(backbone := self.embedder.backbone, Pretrained):
            backbone.source = backbone.source.keeping()

    def write_files(self, folder: Path) -> None:
        if isinstance(backbone := self.embedder.backbone, Pretrained):
            backbone.source.write(folder / BASE)
        self.embedder.preprocessor.write(folder / PREPROCESSOR)

    @classmethod
    def restore(cls, saved: Saved, device: torch.device, model: ModelSource | None, runtime: str) -> Self:
        settings = saved.settings
        arguments = dict(settings["learner"])
        kind: type[Network] = Maml if arguments.pop("kind") == "maml" else Adapter
        backbone: ConvNet | Pretrained | None = None
        if settings["backbone"]:
            backbone = saved.load("backbone", ConvNet(**settings["backbone"])).to(device)
        if settings["base"]:
            backbone = Pretrained(restore_source(settings["base"], kept=saved.folder / BASE)).to(device)
        preprocessor = load_preprocessor(settings["preprocessing"], saved.folder / PREPROCESSOR)
        return cls.from_parts(
            saved,
            "learner",
            lambda part: saved.load(part, kind(**arguments)).to(device),
            runtime=Torch(device, differentiates=True),
            embedder=Embedder(preprocessor, backbone, device),
            shape=Shape(**settings["tasks"] | {"shots": tuple(settings["tasks"]["shots"])}),
        )


class Learner(Fitted[FewShotModel]):
    """A fitted few-shot learner, whose `predict` classifies queries by a few examples of each class."""

    task = "fewshot"
    noun = "a few-shot learner"
    model_type = FewShotModel
    options = ("support",)

    def __call__(self, queries: object, support: object) -> Answers:
        return self.predict(queries, support=support)

    def predict(self, inputs: object, *, support: object = None, full: bool = False) -> Answers:
        """Classify the images `inputs` by the examples in `support`.

        That is a folder for each class, `(images, labels)`, or a mapping from a class to its images.
        """
        if isinstance(inputs, list):
            inputs = [Path(item) if isinstance(item, str) else item for item in inputs]
        parts = [answers for _, answers in self._stream(stream_samples(inputs, WINDOW), support, full)]
        names = ("output", "exit", "cost", "confidence", "steps")
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return Answers(**joined, label=[label for part in parts for label in part.label], classes=parts[0].classes)

    def predict_file(self, source: Path, options: PredictOptions) -> Json:
        steps = []
        classes: list[Label] = []

        def parts() -> Iterator[tuple[Table, Table, Answers]]:
            for window, answers in self._stream(stream_samples(source, WINDOW), options.support, options.full):
                steps.append(int(answers.steps.sum()))
                classes[:] = answers.classes
                decoder = LabelDecoder(classes)
                decoded = decoder.decode(Result(answers.output.numpy(), answers.exit.numpy(), answers.cost.numpy()))
                columns = decoder.columns(decoded)
                counts = {"exit": answers.exit.tolist(), "steps": answers.steps.tolist()}
                yield window.columns, columns | counts, answers

        summary = write_answers(parts(), len(self.kept), options, Processes.join(self.device).is_main)
        return summary | {"classes": classes, "mean_steps": sum(steps) / max(summary["samples"], 1)}

    def steps(self, exits: Tensor, full: bool = False) -> Tensor:
        """Count the steps that lead to each of `exits`, which are numbered among the kept ones."""
        return self.among_all(exits, full) + self.model.original.first_step

    def _stream(self, windows: Iterable[Samples], support: object, full: bool) -> Iterator[tuple[Samples, Answers]]:
        if support is None:
            raise HaltwiseError(
                "Expected examples of the classes, but got none. Pass --support, or support=..., with a folder of "
                "images for each class."
            )
        embed = self.model.embedder
        shape = self.model.shape
        classes = read_classes(support)
        names = list(classes)
        examples = embed([image for images in classes.values() for image in images])
        shots = torch.tensor([len(images) for images in classes.values()])
        labels = torch.arange(len(names)).repeat_interleave(shots)
        is_certified = len(names) == shape.ways and shots.min() >= shape.shots[0] and shots.max() <= shape.shots[1]
        if self.rule and not full and not is_certified:
            log.info("The stop is certified for tasks of %s, unlike this one. --full switches it off.", shape)
        for window in windows:
            if window.kind == "text":
                raise HaltwiseError("Expected images as queries, but got texts. Pass image files, or their folder.")
            task = Episodes(*(part[None].to(self.device) for part in (examples, labels, embed(window.items))))
            result = self.runner(full)(task)
            logits = result.output[0].T.cpu()
            confidence, best = logits.softmax(1).max(1)
            exits = result.exit.cpu().repeat(len(logits))
            costs = result.cost.cpu().repeat(len(logits))
            answers = [names[index] for index in best.tolist()]
            yield window, Answers(logits, exits, costs, answers, confidence, self.steps(exits, full), names)
