"""One fit, from the split data to the list of plans that is certified: cache, train, compile, trace and search.

The reference goes through these steps first, and then each round of students does. So there is a best plan from early
on, a student is trained only if it can beat that plan, and the fit can end after any round.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from haltwise.core.staged import Subset
from haltwise.data.samples import Samples
from haltwise.fitting.asking import Asking
from haltwise.fitting.cache import Question
from haltwise.fitting.compiling import Blocks, compile_blocks, is_for_cuda, with_heads
from haltwise.fitting.earlier import Earlier
from haltwise.fitting.fine_tuning import fine_tune, imitation_rules
from haltwise.fitting.heads import Lessons, best_reference, cache_features, train_heads
from haltwise.fitting.job import Job
from haltwise.fitting.rounds import Rounds
from haltwise.fitting.scales import on_reference_scale
from haltwise.fitting.searching import Plans, Ranker
from haltwise.fitting.sizing import calibration_within_time
from haltwise.fitting.split import Split, Units
from haltwise.fitting.teaching import Teaching
from haltwise.fitting.versions import Version, in_cuda, in_onnx, in_torch, logits_in_cuda, logits_of, torch_competes
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample
from haltwise.models.attached import Attached
from haltwise.plans.model import PretrainedModel, networks
from haltwise.plans.running import open_runtime
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.selection.calibration import Ledger
from haltwise.selection.shortlist import Shortlist
from haltwise.selection.speedup import MIN_BATCHES
from haltwise.stopping.rules import Rule

#: Shares of the time limit: for the features that early heads learn from, for those of a new final head, and for
#: training the heads.
FEATURES_TIME = 0.07
NEW_HEAD_TIME = 0.4
HEADS_TIME = 0.07

#: Every exit's logits on the calibration data, by the model and whether it is rounded to int8 or for CUDA.
Traced = dict[tuple[Attached, bool], list[PerSample]]


@dataclass(frozen=True)
class Fit:
    """A model with its plans, the record of what it saw, and each version's logits on the calibration data."""

    model: PretrainedModel
    shortlist: Shortlist
    ledger: Ledger
    #: As many of the calibration units as the time allowed.
    calibration: Units
    traced: Traced


def fit_plans(job: Job, split: Split, earlier: Earlier, kind: type[PretrainedModel]) -> Fit:
    """Run every step between splitting the data and certifying, and put together a model of that `kind`."""
    model = job.backbone.attached
    whole = _eager_seconds(job, model.exits - 1)
    blocks = None if job.options.train != "heads" else compile_blocks(job, model, split.training)
    # Saving and checking the model take about as long as opening and converting it did.
    closing = job.processes.broadcast(job.budget.spent()) + 2 * MIN_BATCHES * whole
    split = calibration_within_time(job, split, sum(blocks.times) if blocks else whole, closing)
    _forecast(job, split, blocks, whole)

    teaching, logits = _train_exits(Asking(job, model, blocks), split, earlier)
    if teaching.reference < model.exits - 1:
        whole = _eager_seconds(job, teaching.reference)
    started = job.budget.spent()
    versions, ranker = _reference_versions(job, teaching, blocks, logits, whole)
    compiling = job.processes.broadcast(job.budget.spent() - started)
    traced = _on_calibration(job, split, versions, {})

    # Saving assembles and checks what compiling made, and the last timing runs the reference and its rivals.
    closing = compiling + 2 * MIN_BATCHES * whole
    plans = Rounds(teaching, ranker, versions, closing).run().without_useless()
    if blocks and versions[0].graph and not plans.versions[-1].graph:
        log.info("The plans stay in torch, which runs them faster than ONNX Runtime does.")
    traced = _on_calibration(job, split, plans.versions, traced)
    return Fit(_assembled(job, plans, teaching, kind), plans.shortlist, teaching.ledger(), split.calibration, traced)


def _eager_seconds(job: Job, exit: int) -> float:
    """Time the user's own code on a batch, as far as that exit."""
    return job.seconds(Subset(job.backbone.attached.eager(), [exit]), job.batch, job.options.precision)


def _forecast(job: Job, split: Split, blocks: Blocks | None, whole: float) -> None:
    """Say what is gained already, and how long the model's passes over the data will take."""
    times = blocks.times if blocks else [whole]
    if is_for_cuda(job):
        gain = "The model will run in CUDA graphs, and exits and students may add to their gain"
    elif blocks is None or min(times) > whole:
        gain = "Any gain has to come from exits and students"
    else:
        how = "in int8" if blocks.rounded else "in ONNX Runtime"
        gain = f"Running the model {how} gives {whole / min(times):.1f}x, and exits and students may add to that"
    batches = job.rows_per_sample / job.batch_size
    learning = min(len(split.training) * batches * min(times), _features_seconds(job))
    learning += HEADS_TIME * job.budget.seconds if job.backbone.attached.heads else 0
    tracing = (len(split.tuning) + len(split.calibration.samples)) * batches * sum(times)
    first, left = (math.ceil(max(each, 1) / 60) for each in (learning + tracing, job.left()))
    duration = f"That takes about {first} min"
    if job.options.student != "none" and left > first:
        duration += f", or up to {left} min if students can use the time"
    log.info("%s. %s. Ctrl-C certifies the best plan so far.", gain, duration)


def _features_seconds(job: Job) -> float:
    return (FEATURES_TIME if job.output.own else NEW_HEAD_TIME) * job.budget.seconds


def _train_exits(asking: Asking, split: Split, earlier: Earlier) -> tuple[Teaching, list[PerSample]]:
    """Cache the reference's features and train its heads. Also returns each exit's logits on the tuning rows."""
    job = asking.job
    model = asking.model
    output = job.output
    training = cache_features(asking, split.training, _features_seconds(job), capped=output.own)
    if model.heads:
        log.info("Exits learn from %d of %d samples.", len(training), len(split.training))

    def lessons_of(samples: Samples, question: Question) -> Lessons:
        job.cache.fill(question, samples)
        labels = None if samples.labels is None else output.targets(samples.labels, samples.items)
        return Lessons(samples, labels, job.cache.read(question, model.exits - 1, samples) if output.own else None)

    lessons = lessons_of(training, asking.for_training())
    held_out = lessons_of(split.tuning, asking.for_tuning())
    truth = output.answers(held_out.teacher) if held_out.labels is None else held_out.labels
    logits = train_heads(asking, lessons, split.tuning, truth, HEADS_TIME * job.budget.seconds)
    reference = model.exits - 1
    if not output.own and job.function_seconds is None:
        output.tune(logits[-1], truth)
        reference = best_reference(model, output, logits, truth)
    return Teaching(job, split, earlier, asking, lessons, reference, held_out, truth), logits[: reference + 1]


def _reference_versions(
    job: Job, teaching: Teaching, blocks: Blocks | None, original: list[PerSample], whole: float
) -> tuple[list[Version], Ranker]:
    """Compile and trace the user's model or, if it is to be fine-tuned, its copy. Stage II adds rules of its own.

    A batch takes the reference `whole` seconds in torch.
    """
    model = job.backbone.attached
    tuning = teaching.split.tuning
    training = teaching.lessons.training
    # By labels, one swap of two near equals would decide among a reranker's few queries, and rule out int8 by luck.
    labels = None if job.output.has_soft_answers else teaching.held_out.labels
    logits = original
    rules: list[Rule] = []
    if job.options.train != "heads":
        lessons = teaching.lessons
        targets = job.output.answers(lessons.teacher) if lessons.labels is None else lessons.labels
        with job.budget.paused():  # Its length is set by --epochs.
            model = job.backbone.tuned = fine_tune(
                job.backbone, job.output, len(original) - 1, training, targets, job.options
            )
        blocks = compile_blocks(job, model, training)
        logits = job.cache.answers(logits_of(job, model), tuning)[: len(original)]
    logits = on_reference_scale(job, model, logits, original[-1], labels)
    if job.options.train == "oracle":  # Stage II learns from one half, and the rules are ranked on the other.
        half = len(tuning) // 2
        first = [each[:half] for each in logits]
        rules = imitation_rules(job.output, first, teaching.truth[:half], model.costs, job.options.seed)
        logits, original = ([each[half:] for each in own] for own in (logits, original))
        tuning = tuning.take(range(half, len(tuning)))
        labels = None if labels is None else labels[half:]
    blocks = blocks and with_heads(job, blocks, model, len(logits), training)
    ranker = Ranker(
        job=job,
        tuning=tuning,
        samples=teaching.split.calibration.design.distinct,
        original=original,
        labels=labels,
        whole=whole if job.options.runtime == "auto" else None,
        rules=rules,
    )
    if is_for_cuda(job):
        return [in_cuda(job, model, len(logits), tuning)], ranker
    versions = in_onnx(job, model, blocks, logits, tuning) if blocks else []
    if torch_competes(job, blocks, whole):
        versions.append(in_torch(job, model, logits))
    return versions, ranker


def _on_calibration(job: Job, split: Split, versions: Sequence[Version], known: Traced) -> Traced:
    """Add these versions' answers on the calibration data to those that are `known`.

    Nothing looks at them before the plans are ranked.
    """
    traced = dict(known)
    for each in versions:
        if (each.model, each.is_int8) not in traced:
            question = logits_of(job, each.model, each.graph)
            traced[each.model, each.is_int8] = job.cache.answers(question, split.calibration.samples)
        if each.compiled and (each.model, True) not in traced:
            traced[each.model, True] = job.cache.answers(logits_in_cuda(job, each.compiled), split.calibration.samples)
    return traced


def _assembled(job: Job, plans: Plans, teaching: Teaching, kind: type[PretrainedModel]) -> PretrainedModel:
    graphs = [(each.model, each.graph) for each in plans.versions if each.graph]
    quantised = {model: graph for model, graph in graphs if graph.is_int8}
    converted = {model: graph for model, graph in graphs if not graph.is_int8}
    students = [each.model for each in plans.versions[:-1] if not each.is_int8]
    original, exiting = networks(job.backbone, students, quantised)
    options = job.options
    runtime = open_runtime("onnx" if graphs else "torch", job.backbone, options.precision, quantised, converted)
    if compiled := {each.model: each.compiled for each in plans.versions if each.compiled}:
        runtime = Cuda(job.backbone.example, job.backbone.feed.preprocessor)
        runtime.models |= compiled
    return kind(
        original=original if job.function_seconds is None else exiting,
        exiting=exiting,
        reference=len(plans.costs) - 1,
        costs=plans.costs,
        runtime=runtime,
        backbone=job.backbone,
        output=job.output,
        precision=options.precision,
        group=options.group,
        quantised=quantised,
        auto=bool(graphs) and options.runtime == "auto",
        students_lacked=teaching.lacked,
        students_gain=teaching.gain,
        activation=job.backbone.source.sentence.activation if job.output.own else None,
    )
