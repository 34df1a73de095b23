"""Training the students, each only if it can pay, on as many inputs as the time allows."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.data.augmentation import augmented
from haltwise.data.samples import Samples
from haltwise.fitting.asking import Asking
from haltwise.fitting.cache import Question
from haltwise.fitting.earlier import Earlier
from haltwise.fitting.heads import Lessons, cache_features, train_heads
from haltwise.fitting.job import Job
from haltwise.fitting.split import Split, learned_hashes, new_inputs
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample, laid_out, values_of
from haltwise.models.attached import Attached
from haltwise.models.inputs import Inputs
from haltwise.selection.calibration import Ledger, short_hashes
from haltwise.students.choice import choose_students
from haltwise.students.curve import errors_after_doubling
from haltwise.students.networks import Encoder, NGrams, network_of
from haltwise.students.stream import TextStream
from haltwise.students.teacher import Teacher
from haltwise.students.training import (
    Examples,
    StudentTraining,
    Trained,
    epochs_of,
    has_sparse_table,
    is_encoder,
    unfreeze,
)
from haltwise.training.trainer import Diverged

#: For each real text, at most this many are made by augmentation.
MOST_AUGMENTED = 8
#: The optimiser and the checks on held-out rows add about this factor to the time of a student's gradient.
STEP_OVERHEAD = 1.4
#: A GPU is taken to learn at most so many times faster than was timed. The trainer skips the steps that do not fit.
GPU_GAIN = 100
#: A function is taken to do so much work for each token that every size of student is cheap beside it.
OPAQUE_WORK = 1e12
#: Beside an encoder that learns on a GPU, n-grams get this share of the time. So much of its own is for tokenising.
NGRAMS_TIME = 0.15
READING_TIME = 0.2
NO_TEXTS = Samples("text", [])


@dataclass
class Teaching:
    """Teaches students the `lessons` of the reference, whose exit is `reference`, and keeps count of what they saw."""

    job: Job
    split: Split
    earlier: Earlier
    asking: Asking
    lessons: Lessons
    reference: int
    #: What is known of the tuning rows' answers, and the hard targets that follow from that.
    held_out: Lessons
    truth: PerSample
    #: The real inputs beyond the lessons that students learned from.
    further: Samples = field(default_factory=lambda: Samples("text", []))
    #: Whether "time" or "inputs" limited what they saw.
    lacked: str | None = None
    #: For an encoder whose learning curve tells: the share of its errors that twice the time would leave.
    errors_left: dict[Attached, float] = field(default_factory=dict)
    #: The factor in speed that this would gain.
    gain: float | None = None

    def __post_init__(self) -> None:
        self.asking.close_spare_sessions()

    def choose(self) -> list[Attached]:
        """Make the untrained students that suit the job, cheapest first."""
        job = self.job
        name = str(job.options.student)
        work = None
        if job.function_seconds is not None:  # The named student is the last one, and gets no others before it.
            name = "auto" if name == "auto" and self.split.tuning.kind == "text" else "none"
            work = OPAQUE_WORK
        if job.options.train != "heads" or (job.is_built_in and name == "auto"):
            return []
        with job.budget.paused():  # Their pretrained weights are downloaded.
            return choose_students(job.backbone, job.output, self.lessons.training, name, work)

    def resumes(self, student: Attached) -> bool:
        """Give `student` the weights that an earlier fit had come to, and say whether there were any."""
        job = self.job
        if not _can_go_on(student):
            return False
        found = job.processes.is_main and self.earlier.resume(student, job.backbone, job.output, job.cache.folder)
        job.processes.broadcast_tensors(student.parameters())
        return job.processes.broadcast(found)

    def keep_unused(self, students: Iterable[Attached]) -> None:
        """Keep trained `students` that no plan uses for the next fit, in which they may come to pay.

        N-grams are left out. They learn in seconds, and kept ones would be trained again only once a plan used them.
        """
        job = self.job
        unused = [each for each in students if _can_go_on(each) and not isinstance(each.model, NGrams)]
        if job.processes.is_main:
            self.earlier.keep_unused(unused, job.backbone, job.output, job.cache.folder, self.ledger())

    def ledger(self) -> Ledger:
        """Record every input that this fit or an earlier one has learned from or ranked on."""
        split = self.split
        group = self.job.options.group
        used = {*self.further.hashes(), *split.tuning.hashes()}

        def hashes_of(samples: Samples) -> list[bytes]:
            return learned_hashes(samples, group) if len(samples) else []

        def used_of(samples: Samples) -> list[bytes]:
            return hashes_of(samples.take(row for row, each in enumerate(samples.hashes()) if each in used))

        tuned = hashes_of(split.tuning_sources)
        trained = [*hashes_of(self.lessons.training), *used_of(split.training), *tuned]
        own = Ledger(short_hashes(trained), tuned_on=short_hashes([*tuned, *split.tuning.hashes()]))
        own.distilled_on = short_hashes(used_of(split.unlabelled))
        return self.earlier.ledger.merged(own)

    def teach(
        self, students: Sequence[Attached], seconds: float, rivals: Mapping[Attached, Attached], may_ask: bool
    ) -> list[Trained]:
        """Train `students` within `seconds` in all. Each has to beat its rival, if it has one.

        If they `may_ask`, the reference answers further inputs for them.
        """
        job = self.job
        pace = job.budget.pace(seconds)
        frozen = [
            each
            for each in students
            if network_of(each).is_frozen and not (network_of(each).learns_from_views and each in rivals)
        ]
        trained = {each: self._with_heads(each, seconds / len(students)) for each in frozen}
        learners = [each for each in students if each not in frozen]
        streams = may_ask and seconds > 0 and TextStream.suits(job.backbone)
        streamed = [each for each in learners if streams and is_encoder(each) and self._teacher]
        if cached := [each for each in learners if each not in streamed]:
            left = job.processes.broadcast(seconds * (1 - pace())) * (NGRAMS_TIME if streamed else 1)
            trained.update(zip(cached, self._learn(cached, left, rivals, may_ask), strict=True))
        for student in streamed:
            left = job.processes.broadcast(seconds * (1 - pace()))
            try:
                trained[student] = self._stream(student, left, rivals.get(student))
            except (torch.OutOfMemoryError, Diverged) as error:
                if job.processes.size > 1:  # The others would wait for this one's gradients.
                    raise
                log.info("Large batches failed (%s), so the encoder learns as it does on a CPU.", first_line(error))
        if failed := [each for each in streamed if each not in trained]:
            trained.update(zip(failed, self._learn(failed, seconds * (1 - pace()), rivals, may_ask), strict=True))
        return [trained[each] for each in students]

    def _learn(
        self, learners: Sequence[Attached], seconds: float, rivals: Mapping[Attached, Attached], may_ask: bool
    ) -> Iterator[Trained]:
        """Train the networks of `learners` in turn, each for its share of the `seconds`."""
        job = self.job
        pace = job.budget.pace(seconds)
        once = [STEP_OVERHEAD * self._gradient_seconds(each) for each in learners]
        costs = [cost * epochs_of(each, self.split.tuning) for each, cost in zip(learners, once, strict=True)]
        if not may_ask or seconds <= 0:
            examples = self._examples(self.lessons)
        elif network_of(learners[0]).learns_from_views and self._teacher:
            examples = self._examples(self.lessons)._replace(teacher=self._teacher)
            once = [each / GPU_GAIN for each in once]
        elif network_of(learners[0]).learns_from_views:
            question = self.asking.for_students(self.reference)
            examples = self._examples(self.lessons)._replace(teacher=partial(self._soft_answers, question))
            once = [each + job.seconds_per_sample(question.compute) for each in once]
        else:
            examples = self._ask(seconds, sum(costs), any(map(is_encoder, learners)))
        if job.processes.is_main:
            self.earlier.keep_rows(self.ledger())
        training = self._training(examples)
        for place, student in enumerate(learners):
            left = job.processes.broadcast(seconds * (1 - pace()))
            rival = rivals.get(student)
            share = max(left * costs[place] / sum(costs[place:]), 0 if rival else 1)
            trained = training.run(student, share, once[place], rival)
            real = len(self.lessons.training) + len(self.further)
            is_plentiful = 2 * len(examples.inputs) <= (1 + MOST_AUGMENTED) * real
            if may_ask and is_plentiful and not rival and is_encoder(student):
                self._extrapolate(trained.student, training.curve)
            yield trained

    def _stream(self, student: Attached, seconds: float, rival: Attached | None) -> Trained:
        """Train an encoder on a GPU, where the reference answers each batch of edited texts as it is made."""
        job = self.job
        assert self._teacher is not None
        pace = job.budget.pace(seconds)
        examples = self._examples(self.lessons)
        known = self.lessons.training
        real = self._unknown_texts()
        stream = TextStream(job.backbone, self._teacher, values_of(examples.targets), job.processes)
        texts = Samples("text", [*known.items, *real.items])
        count = stream.read(texts, lambda _: job.processes.broadcast(pace()) >= READING_TIME)
        self._note_learned(real, count - len(known))
        if job.processes.is_main:
            self.earlier.keep_rows(self.ledger())
        log.info("The encoder learns on %s, from edits of %d texts.", self._teacher.device, count)
        # A fit that goes on must not draw the rows and the edits that the last one did.
        seed = job.options.seed + len(self.earlier.ledger.attempts)
        training = replace(self._training(examples._replace(stream=stream)), seed=seed)
        left = job.processes.broadcast(seconds * (1 - pace()))
        trained = training.run(student, max(left, 0 if rival else 1), 0, rival)
        log.info("It saw %d texts.", stream.drawn)
        self.lacked = "time" if stream.is_plentiful else "inputs"
        if stream.is_plentiful and not rival:
            self._extrapolate(trained.student, training.curve)
        return trained

    def _extrapolate(self, student: Attached, curve: Mapping[float, float]) -> None:
        """Note what twice the time would gain a `student` that began afresh, if its learning `curve` tells."""
        if not self.job.budget.is_interrupted and (share := errors_after_doubling(curve)):
            self.errors_left[student] = share

    @cached_property
    def _gpu(self) -> torch.device | None:
        """The GPU that students can learn on, or None. There may be one although the CPU is to serve."""
        device = self.job.backbone.feed.device
        if self.job.options.insists_on_onnx:
            with suppress(HaltwiseError):  # It is out of order, and the fit does not need it.
                device = Processes.join(self.job.options.device, local=True).device
        return device if Teacher.suits(device) else None

    @cached_property
    def _teacher(self) -> Teacher | None:
        """The reference as a teacher on the students' GPU, or None unless it runs there in every process."""
        job = self.job
        teacher = None
        try:
            if self._gpu:
                teacher = Teacher(job.backbone, job.output, self.reference, self._softening, self._gpu)
        except (HaltwiseError, RuntimeError) as error:  # The GPU may be full, or the model's code tied to the CPU.
            log.info("The reference cannot teach on the GPU (%s).", first_line(error))
        return teacher if all(job.processes.gather(teacher is not None)) else None

    @cached_property
    def _softening(self) -> float:
        """The factor by which the reference's logits are softened as targets."""
        if self.lessons.teacher is None:
            return 1.0
        logits = values_of(self.lessons.teacher)
        return float((self.job.output.softened(logits).norm() / logits.norm()).nan_to_num(1))

    def _unknown_texts(self) -> Samples:
        """List the real texts beyond the lessons. Students that go on gain most from unseen ones, so those lead."""
        split = self.split
        unseen = split.unseen | {*self.lessons.training.hashes()}
        real = new_inputs(Samples("text", [*split.unlabelled.items, *split.training.items]), unseen)
        return real.take(self.earlier.ledger.knows(real.hashes()).argsort(stable=True))

    def _note_learned(self, unknown: Samples, count: int) -> None:
        """Note that a student learns from the first `count` of the `unknown` texts. Another may have taken more."""
        self.further = unknown.take(range(max(count, len(self.further))))

    @torch.no_grad()
    def _soft_answers(self, question: Question, inputs: Inputs) -> Tensor:
        output = self.job.output
        [logits] = (each.float() for each in question.compute(inputs))
        return output.soft_targets(self._softening * logits, None)

    def _with_heads(self, student: Attached, seconds: float) -> Trained:
        """Train only the heads of a frozen student."""
        asking = Asking(self.job, student)
        used = cache_features(asking, self.lessons.training, seconds / 2)
        log.info("Training the exits of the %s student, on %d samples.", network_of(student).kind, len(used))
        lessons = self.lessons.first(len(used))
        return Trained(student, train_heads(asking, lessons, self.split.tuning, self.truth, seconds / 2))

    def _gradient_seconds(self, student: Attached) -> float:
        """Time one sample's forward and backward pass."""
        copy = unfreeze(deepcopy(student).train())
        if isinstance(copy.model, Encoder):
            copy.model.tokens.sparse = has_sparse_table(self.job.backbone.feed.device, self.job.processes)

        @torch.enable_grad()
        def gradient(inputs: Inputs) -> None:
            torch.stack(copy(inputs)).mean().backward()
            copy.zero_grad()

        return self.job.seconds_per_sample(
            gradient, "no" if isinstance(copy.model, NGrams) else self.job.quick_precision
        )

    def _ask(self, seconds: float, learning: float, with_hidden: bool) -> Examples:
        """Have the reference answer further texts, until `learning` from each of them would fill the `seconds`."""
        job = self.job
        split = self.split
        known = self.lessons.training
        pace = job.budget.pace(seconds)
        question = self.asking.for_students(self.reference)
        asking = job.seconds_per_sample(question.compute)
        unseen = split.unseen | {*known.hashes()}
        real = self._unknown_texts()
        sources = [*known.items, *real.items]
        # The clock decides below, and some may be in the cache, so twice as many are made as the time seems to allow.
        affordable = max(int(2 * (seconds - len(known) * learning) / (learning + asking)), 0)
        chance = random.Random(f"{job.options.seed} {len(self.earlier.ledger.attempts)}")
        made = [augmented(sources, chance) for _ in range(min(MOST_AUGMENTED * len(sources), affordable - len(real)))]
        texts = new_inputs(Samples("text", [*real.items, *made][:affordable]), unseen)

        def enough(done: int) -> bool:
            return pace() + (len(known) + done) * learning / seconds >= 1

        texts = texts.take(range(job.processes.broadcast(len(job.cache.fill(question, texts, enough)))))
        job.cache.fill(question, texts)
        more = min(len(texts), len(real))
        self._note_learned(real, more)
        self.lacked = "time" if len(texts) < len(real) or not len(texts) else "inputs"
        counts = (len(known), more, len(texts) - more)
        log.info("Students learn from %d training rows, %d more inputs and %d augmented ones.", *counts)
        examples = self._examples(self.lessons, texts, job.cache.read(question, 0, texts) if len(texts) else None)
        column = self.asking.hidden_column(self.reference)
        if not with_hidden or column is None:
            return examples
        answered = [(self.asking.for_training(), column, known), (question, question.columns - 1, texts)]
        hidden = [values_of(job.cache.read(*each)) for each in answered if len(each[-1])]
        return examples._replace(hidden=_standardised(torch.cat(hidden)))

    def _training(self, examples: Examples) -> StudentTraining:
        job = self.job
        keep = partial(self.earlier.keep_student, backbone=job.backbone, output=job.output)
        return StudentTraining(
            backbone=job.backbone,
            output=job.output,
            examples=examples,
            held_out=self._examples(self.held_out)._replace(inputs=self.split.tuning),
            truth=self.truth,
            precision=job.quick_precision,
            seed=job.options.seed,
            processes=job.processes,
            pace=job.budget.pace,
            keep=keep if job.processes.is_main else lambda student: None,
        )

    def _examples(self, lessons: Lessons, further: Samples = NO_TEXTS, logits: PerSample | None = None) -> Examples:
        """Join the `lessons` and any `further` texts, which have the reference's `logits`."""
        output = self.job.output
        more = torch.zeros(0, output.decoder.width) if logits is None else values_of(logits)
        own = None if lessons.teacher is None else values_of(lessons.teacher)
        if own is not None:
            own, more = output.softened(torch.cat([own, more])).split([len(own), len(more)])
        labels = None if lessons.labels is None else values_of(lessons.labels)
        targets = torch.cat([output.soft_targets(own, labels), output.soft_targets(more, None)])
        inputs = Samples(lessons.training.kind, [*lessons.training.items, *further.items])
        logits = None if own is None or labels is not None else torch.cat([own, more])
        return Examples(inputs, laid_out(targets, self.job.backbone.feed.layout(inputs)), logits=logits)


def _can_go_on(student: Attached) -> bool:
    """Say whether more than a student's heads learn. Heads alone are trained again from cached features."""
    return not network_of(student).is_frozen or network_of(student).learns_from_views


def _standardised(values: Tensor) -> Tensor:
    spread, mean = torch.std_mean(values, 0, correction=0)
    return values.sub_(mean).div_(spread + 1e-6)
