"""Drafting a classifier: set data aside, attach, train, trace, rank stop rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.samples import Samples
from haltwise.deploy.folder import work_folder
from haltwise.deploy.plan import Plan
from haltwise.inference.errors import warn
from haltwise.inference.progress import log
from haltwise.models.attached import Attached
from haltwise.models.blocks import MIN_WORK_LEFT
from haltwise.models.feed import answer, collect
from haltwise.models.heads import Head
from haltwise.models.sources import Source, fingerprint, open_model
from haltwise.runtimes.base import Torch, choose_runtime
from haltwise.selection.search import best_truncation, search
from haltwise.stopping.policies import Confidence, CostAware, Entropy, Patience
from haltwise.stopping.rules import Rule
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.options import Options
from haltwise.tasks.classify.preparing import Prepared, prepare
from haltwise.tasks.classify.probes import Lessons, Probed, fit_heads, folds
from haltwise.tasks.classify.scratch import train_from_scratch
from haltwise.tasks.classify.splitting import learned_keys, set_aside
from haltwise.tasks.classify.tracing import compute_features, trace_against
from haltwise.tasks.classify.trial import HeldOut
from haltwise.tasks.classify.tuning import fine_tune, imitation_rules

MAY_HAVE_SEEN = (
    "The calibration data come from the data given to fit. If the model was trained on those, it is too sure of them "
    "and the certificate is too hopeful: pass unseen data with --calibration."
)
#: An earlier exit replaces a new final head as the reference only if it is better by this many standard errors.
CLEARLY = 2.5


def draft_classifier(
    model: Source | str,
    data: Samples,
    unseen: Samples | None,
    test: Samples | None,
    options: Options,
    processes: Processes,
) -> HeldOut:
    """`model` may be the name of a network to train from scratch, which then never sees the calibration data."""
    budget = options.budget(labelled=data.labels is not None)
    training, calibration = set_aside(data, unseen, budget, options.seed, options.group)
    # Half of the first fold is kept from any network that is trained here, which would be too sure of it to rank on.
    held = len(folds(len(training))[0]) // 2
    if isinstance(source := model, str):
        network = train_from_scratch(source, training, held, options, processes.device)
        source, options = (
            open_model(network),
            replace(options, image_size=network.shape[-1], epochs=None, learning_rate=None),
        )
    prepared = prepare(source, training, options, processes.device)
    original, feed, classes = prepared.attached, prepared.feed, prepared.classes
    for other in filter(None, (calibration, test)):  # Refused now, if at all.
        with torch.no_grad():
            answer(original.eager(), feed.example(other), prepared.probe)
        if other.labels is not None and data.labels is not None:
            classes.indices(other.labels)
    caveats = (MAY_HAVE_SEEN,) if classes.own and unseen is None and source is model else ()
    for caveat in caveats:
        warn(caveat)
    log.info("%d exits; %d samples to train on, %d to calibrate.", original.exits, len(training), len(calibration))

    runtime = choose_runtime(options.runtime, prepared.probe, processes.device, options.precision)
    policies = [Confidence(0.5), Entropy(0.5), Patience(2), CostAware(0.1, [1.0] * original.exits)]
    batches = feed.some_batches(training, options.batch_size, rows=max(64, 8 * options.batch_size))
    profile = processes.broadcast(runtime.profile(original, batches, options.batch_size, policies))
    del batches

    labels = None if training.labels is None else classes.indices(training.labels)
    with Torch(processes.device, options.precision).autocast():
        probed = _train_heads(prepared, training, labels, options, processes)
    reference = original.exits - 1 if classes.own else _best_reference(original, probed)
    original.costs = costs = profile.shares(reference)

    def traced(logits: Sequence[Tensor], rows: slice) -> Trace:
        truth = None if labels is None else probed.truth[rows]
        return trace_against(probed.logits[reference][rows], [each[rows] for each in logits], truth, costs)

    tuning = traced(probed.logits[: reference + 1], slice(None if source is model else held))
    truncation = best_truncation(tuning, budget.tolerance)

    attached, more = original, list[Rule]()
    if options.train != "heads":
        # With the oracle, Stage II learns from one half of what was held.
        attached, logits = _fine_tune(prepared, probed, reference, training, held, options, processes)
        rank = slice(held // 2 if options.train == "oracle" else 0, held)
        if rank.start:
            more = imitation_rules([x[: rank.start] for x in logits], probed.truth[: rank.start], costs, options.seed)
        tuning = traced(logits, rank)

    shortlist = search(tuning, profile, budget, len(calibration), more)
    draft = Classifier(
        source=source,
        original=original,
        exiting=attached,
        classes=classes,
        feed=feed,
        plan=Plan.draft(options, budget, shortlist, truncation, costs, learned_keys(training, options.group)),
        runtime=runtime,
        precision=options.precision,
        probe=prepared.probe,
        group=options.group,
    )
    return HeldOut(model=draft, caveats=caveats, samples=calibration)


def _train_heads(
    prepared: Prepared, training: Samples, labels: Tensor | None, options: Options, processes: Processes
) -> Probed:
    attached, classes = prepared.attached, prepared.classes
    heads = cast(Sequence[Head], attached.heads)
    folder = None
    if options.out and processes.is_main:  # The probe's features stand for the model's code and precision.
        with torch.no_grad():
            probed = [values.float().cpu().numpy().tobytes() for values, _ in attached.tapped(prepared.probe)]
        folder = work_folder(options.out, *training.hashes(), fingerprint(attached.model), *probed)
    features = compute_features(attached, heads, prepared.feed, training, folder)
    try:
        with torch.autocast(prepared.feed.device.type, enabled=False):
            return fit_heads(
                heads, Lessons(features, labels, classes.own, len(classes.names), prepared.feed.device, options.seed)
            )
    finally:
        features.close()
        attached.requires_grad_(False)


def _best_reference(attached: Attached, probed: Probed) -> int:
    """The better exit at full depth, or the most accurate one if that is clearly better still."""
    right = torch.stack([logits.argmax(1) == probed.truth for logits in probed.logits]).double()
    accuracy, whole = right.mean(1).tolist(), (1 - MIN_WORK_LEFT) * attached.taps[-1].work
    deepest = max((t for t, tap in enumerate(attached.taps) if tap.work >= whole), key=lambda t: (accuracy[t], t))
    best = max(range(attached.exits), key=accuracy.__getitem__)
    gain = right[best] - right[deepest]
    if gain.mean() > CLEARLY * gain.std() / len(gain) ** 0.5:
        log.info("The exit after %s beats the full depth, so it is the reference.", attached.taps[best].path)
        return best
    return deepest


def _fine_tune(
    prepared: Prepared,
    probed: Probed,
    last: int,
    training: Samples,
    held: int,
    options: Options,
    processes: Processes,
) -> tuple[Attached, list[Tensor]]:
    """The tuned model, and its logits on the first `held` samples, which it does not train on."""
    original, feed = prepared.attached, prepared.feed
    rest = training.take(range(held, len(training)))
    targets = probed.classes
    folder = work_folder(
        options.out, *rest.hashes(), targets.numpy().tobytes(), options.train, fingerprint(original.model)
    )
    tuned = fine_tune(original, probed.first_fold, last, feed, rest, targets[held:], options, folder)
    tuned.cut_for(prepared.probe)  # The probe has padding, which a sorted batch may lack, to check trimming on.
    with Torch(processes.device, options.precision).autocast():
        return tuned, collect(Subset(tuned, range(last + 1)), feed, training.take(range(held)), "Tracing")
