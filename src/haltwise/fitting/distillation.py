"""What students learn from to imitate the user's model, and for how long, within a limit of time."""

import json
import math
import os
import random
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.core.staged import Subset
from haltwise.data.augmentation import augmented, rewritten
from haltwise.data.samples import Samples
from haltwise.fitting.fine_tuning import PretrainedOptions
from haltwise.fitting.heads import TUNING_ROWS, OutOfFold, feature_folder, fit_heads
from haltwise.fitting.split import one_of_each
from haltwise.inference.errors import HaltwiseWarning
from haltwise.inference.files import replacing
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample, laid_out, values_of
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone
from haltwise.models.cut import difference, rounding
from haltwise.models.feed import collect
from haltwise.models.inputs import Inputs, rows_in
from haltwise.models.sources import fingerprint
from haltwise.outputs.base import Output
from haltwise.runtimes.base import Torch
from haltwise.runtimes.timing import clock
from haltwise.storage.folder import work_folder
from haltwise.students.networks import network_of
from haltwise.students.training import (
    Examples,
    StudentTraining,
    batch_size,
    is_encoder,
    regularisations_for,
)

T = TypeVar("T")

#: Text students do not see this share of the training rows, up to a limit, so that rules can be ranked on those.
HELD_SHARE = 0.2
MOST_HELD = 4000
#: Where samples have several positions, exits learn from about this many, of at least so many samples.
MOST_POSITIONS = 60_000
FEWEST_SAMPLES = 300
#: Shares of the time limit. What is left covers the estimates' errors.
ENCODER_TIME = 0.8
NGRAM_TIME = 0.1
ENCODER_EPOCHS = 2
#: For each real text, at most this many are made by augmentation.
MOST_AUGMENTED = 8
#: A time for each row is estimated from this many batches, or from fewer if they take this long.
TIMED_BATCHES = 6
TIMED_SECONDS = 5


class Plan(NamedTuple):
    """What the time allows: how many further inputs the reference is asked about, and each student's steps."""

    further: int
    steps: list[int]


@dataclass
class Distillation:
    """Of the model in `backbone` into `students`."""

    backbone: Backbone
    output: Output
    students: Sequence[Attached]
    options: PretrainedOptions
    processes: Processes
    #: After `run` on texts, whether "time" or "inputs" limited what the students saw.
    lacked: str | None = None

    def autocast(self) -> torch.autocast:
        """For computing what heads and students learn from."""
        return Torch(self.backbone.feed.device, self._precision).autocast()

    def subsample(self, training: Samples) -> Samples:
        """As many rows as the reference answers in half the limit, or as hold `MOST_POSITIONS`.

        A new head gets all, being part of the reference.
        """
        if not self.output.own:
            return training

        def count() -> int:
            return int(self._seconds / 2 / self._seconds_per_sample(self.backbone.attached, training))

        layout = self.backbone.feed.layout(training.take(range(min(len(training), TUNING_ROWS))))
        if layout is not None:
            rows = max(int(np.searchsorted(layout.starts, MOST_POSITIONS)), FEWEST_SAMPLES)
        elif self.students and len(training) > TUNING_ROWS:
            rows = max(self._settled(training, "rows", count), TUNING_ROWS)
        else:
            return training
        if rows < len(training):
            log.info("To save time, the exits learn from %d of those samples.", rows)
        return training.take(range(min(rows, len(training))))

    def with_fresh_tuning(self, training: Samples, unlabelled: Samples, unseen: set[bytes]) -> tuple[Samples, Samples]:
        """Both, with fresh texts at the front of the `training` rows, where rules are ranked.

        A model may have been trained on the data, and its early layers then seem surer than they will be. The texts
        are some of the `unlabelled` ones or, if there are none, edits that take the place of the first rows.
        """
        if training.labels is not None or not self._learners:
            return training, unlabelled
        unseen = unseen | {*training.hashes()}
        if not len(unlabelled):
            return self._with_edits(training, unseen), unlabelled
        unlabelled = _distinct(unlabelled, unseen)
        count = min(len(training) // 4, len(unlabelled) // 2, MOST_HELD)
        return Samples("text", [*unlabelled.items[:count], *training.items]), unlabelled.take(
            range(count, len(unlabelled))
        )

    def tuning_rows(self, training: Samples) -> int | None:
        """Where a new head's folds must lie. Without a third of the rows it would be too easy for students to match."""
        return _held(training) if self._learners and not self.output.own else None

    def run(
        self, training: Samples, found: OutOfFold, reference: int, unlabelled: Samples, unseen: set[bytes]
    ) -> tuple[list[list[PerSample]], Samples]:
        """Train the students, on nothing whose hash is `unseen`. `found` is of the first `training` rows.

        Gives each student's logits at each exit, on first rows that it did not learn from; and the further
        inputs that were used.
        """
        used = training.take(range(len(found.targets)))
        with self.autocast():
            frozen = [self._train_heads(each, used, found) for each in self.students if each not in self._learners]
        if not self._learners:
            return frozen, unlabelled.take([])
        more = Samples("text", [*unlabelled.items, *training.items[len(used) :]])
        # That long texts are cut has been said once already.
        with warnings.catch_warnings(action="ignore", category=HaltwiseWarning):
            logits, more = self._distil(used, found, reference, more, unseen)
        return frozen + logits, more

    def _with_edits(self, training: Samples, unseen: set[bytes]) -> Samples:
        """Unchanged if the texts are too short to give new ones, or if the exits would learn from little else."""
        if self.backbone.feed.preprocessor.context:  # Those of a tagger or a reranker read only the first rows.
            return training
        count = _held(training)
        edits = Samples("text", rewritten(training.items[:count], random.Random(self.options.seed)))
        edits = _distinct(edits, unseen)
        return Samples("text", [*edits.items, *training.items[count:]]) if len(edits) > count / 2 else training

    def _distil(
        self, training: Samples, found: OutOfFold, reference: int, unlabelled: Samples, unseen: set[bytes]
    ) -> tuple[list[list[PerSample]], Samples]:
        held = _held(training)
        hashes = training.hashes()
        unseen = unseen | {*hashes[:held]}
        rows = [row for row in range(held, len(training)) if hashes[row] not in unseen]
        known = training.take(rows)
        unlabelled = _distinct(unlabelled, unseen | {*hashes})
        teacher = Subset(self.backbone.attached, [reference])
        plan = Plan(*self._settled(training, "plan", lambda: self._plan(teacher, known, unlabelled)))

        self.lacked = "time" if plan.further < len(unlabelled) or not plan.further else "inputs"
        unlabelled = unlabelled.take(range(min(plan.further, len(unlabelled))))
        real = [*known.items, *unlabelled.items]
        chance = random.Random(self.options.seed)
        made = Samples("text", [augmented(real, chance) for _ in range(plan.further - len(unlabelled))])
        made = _distinct(made, unseen | {*hashes, *unlabelled.hashes()})
        log.info(
            "Students learn from %d training rows, %d more inputs and %d augmented ones.",
            *map(len, (known, unlabelled, made)),
        )
        further = Samples("text", [*unlabelled.items, *made.items])
        inputs = Samples("text", [*known.items, *further.items])
        examples = self._examples(inputs, found, rows, training.labels is not None, self._answers(teacher, further))
        tuning = training.take(range(held))
        nothing = torch.zeros(0, self.output.decoder.width)
        held_out = self._examples(tuning, found, list(range(held)), training.labels is not None, nothing)
        trainer = StudentTraining(
            backbone=self.backbone,
            output=self.output,
            examples=examples,
            held_out=held_out,
            truth=found.targets[:held],
            precision=self._precision,
            seed=self.options.seed,
            processes=self.processes,
        )
        logits = []
        for student, steps in zip(self._learners, plan.steps, strict=True):
            folder = self._folder(*inputs.hashes(), fingerprint(student), str(steps)) if is_encoder(student) else None
            logits.append(trainer.run(student, steps, folder))
        return logits, unlabelled

    def _plan(self, teacher: Subset, known: Samples, unlabelled: Samples) -> Plan:
        """As many further inputs as let the last student see every input `ENCODER_EPOCHS` times."""
        typical = Samples("text", [*known.items, *unlabelled.items[: len(known)]])
        one_steps = [partial(_one_step, deepcopy(each)) for each in self._learners]
        with self.autocast():
            asking = self._seconds_per_sample(teacher, typical)
            learning = [self._seconds_per_sample(each, typical) for each in one_steps]
        ngram_epochs = max(each.epochs for each in regularisations_for(known))
        epochs = [ENCODER_EPOCHS if is_encoder(each) else ngram_epochs for each in self._learners]
        seconds = ENCODER_TIME * self._seconds
        per_row = epochs[-1] * learning[-1]
        affordable = (seconds - len(known) * per_row) / (asking + per_row)
        available = len(unlabelled) + MOST_AUGMENTED * (len(known) + len(unlabelled))
        further = int(min(max(affordable, 0), available))
        steps = []
        for student, passes, cost in zip(self._learners, epochs, learning, strict=True):
            allowed = seconds - further * asking if student is self.students[-1] else NGRAM_TIME * self._seconds
            seen = min(passes * (len(known) + further), allowed / cost)
            rows = seen * self.backbone.feed.rows_per_sample(typical)
            steps.append(max(math.ceil(rows / batch_size(student, self.backbone)), 20))
        return Plan(further, steps)

    def _examples(
        self, inputs: Samples, found: OutOfFold, rows: list[int], labelled: bool, further: Tensor
    ) -> Examples:
        """`inputs` are the training `rows`, and then those for which the reference gave the `further` logits."""
        output = self.output
        labels = values_of(found.targets[rows]) if labelled else None
        own = None
        if found.teacher is not None:
            own = values_of(found.teacher[rows])
            own, further = output.softened(torch.cat([own, further])).split([len(own), len(further)])
        targets = torch.cat([output.soft_targets(own, labels), output.soft_targets(further, None)])
        return Examples(inputs, laid_out(targets, self.backbone.feed.layout(inputs)))

    def _answers(self, teacher: Subset, inputs: Samples) -> Tensor:
        """The reference's logits, which outlive an interrupted run."""
        if not len(inputs):
            return torch.zeros(0, self.output.decoder.width)
        heads = fingerprint(self.backbone.attached.heads)
        folder = self._folder(*inputs.hashes(), heads)
        if folder and (folder / "answers.npy").exists():
            return torch.from_numpy(np.load(folder / "answers.npy"))
        with self.autocast():
            logits: Tensor = values_of(collect(teacher, self.backbone.feed, inputs, "Asking the reference")[0])
        if folder:
            with replacing(folder / "answers.npy") as scratch:
                np.save(scratch, logits.numpy())
        return logits

    def _train_heads(self, student: Attached, training: Samples, found: OutOfFold) -> list[PerSample]:
        """A frozen student's, on as many rows as the time allows."""

        def count() -> int:
            return int(self._seconds / 2 / self._seconds_per_sample(student, training))

        kind = network_of(student).kind
        rows = min(max(self._settled(training, f"{kind} rows", count), 30), len(training))
        training = training.take(range(rows))
        backbone = replace(self.backbone, attached=student)
        folder = feature_folder(backbone, training, self._out)
        log.info("Training the exits of the %s student, on %d samples.", kind, rows)
        return fit_heads(backbone, self.output, training, self.options.seed, folder, teacher=found.teacher).logits

    @torch.no_grad()
    def _seconds_per_sample(self, compute: Callable[[Inputs], object], samples: Samples) -> float:
        feed = self.backbone.feed
        size = batch_size(self.students[-1], self.backbone)
        batches = feed.some_batches(samples, size, rows=TIMED_BATCHES * size)
        seconds = 0.0
        rows = 0
        for batch in batches:
            compute(batch)  # The first batch of each shape builds kernels, which can double its time.
            start = clock(feed.device)
            compute(batch)
            seconds += clock(feed.device) - start
            rows += rows_in(batch)
            if seconds > TIMED_SECONDS:
                break
        return seconds / rows * self.backbone.feed.rows_per_sample(samples)

    def _settled(self, training: Samples, name: str, measure: Callable[[], T]) -> T:
        """What `measure` gives by the clock. Every process, and a resumed run, gets the first result."""
        folder = self._folder(*training.hashes(), name, str(self.options.student), str(self._seconds))
        if folder and (folder / "settled.json").exists():
            value: T = json.loads((folder / "settled.json").read_text())
        else:
            value = measure()
        if folder:
            with replacing(folder / "settled.json") as scratch:
                scratch.write_text(json.dumps(value))
        return self.processes.broadcast(value)

    def _folder(self, *identity: bytes | str) -> Path | None:
        return work_folder(self._out, self._reference_hash, *identity)

    @cached_property
    def _precision(self) -> str:
        """Of the training alone. Without students a fit is quick, and repeats exactly, so it keeps the served one."""
        if self.options.precision != "no" or not self.students:
            return self.options.precision
        is_native = self.backbone.feed.device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        usual = "bf16" if is_native and bears_bfloat16(self.backbone.attached, self.backbone.example) else "no"
        return os.environ.get("ACCELERATE_MIXED_PRECISION", usual)

    @property
    def _learners(self) -> list[Attached]:
        """The students that are trained whole. They come last."""
        return [student for student in self.students if not network_of(student).is_frozen]

    @cached_property
    def _reference_hash(self) -> str:
        return fingerprint(self.backbone.attached.model)

    @property
    def _out(self) -> Path | None:
        return self.options.out if self.processes.is_main else None

    @property
    def _seconds(self) -> float:
        return 60 * self.options.time_limit


@torch.no_grad()
def bears_bfloat16(model: Attached, example: Inputs) -> bool:
    """Whether its features stay about the same under autocast on the CPU. Not all code can mix two types."""
    expected = [values for values, _ in model.tapped(example)]
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found = [values for values, _ in model.tapped(example)]
    except RuntimeError:
        return False
    return max(map(difference, expected, found)) <= rounding(torch.bfloat16, torch.device("cpu"))


def _held(training: Samples) -> int:
    return min(round(HELD_SHARE * len(training)), MOST_HELD)


def _distinct(samples: Samples, unseen: set[bytes]) -> Samples:
    hashes = samples.hashes()
    return samples.take(one_of_each((row for row in range(len(samples)) if hashes[row] not in unseen), hashes))


@torch.enable_grad()
def _one_step(student: Attached, inputs: Inputs) -> None:
    torch.stack(student(inputs)).mean().backward()
    student.zero_grad()
