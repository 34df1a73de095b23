"""Measuring a fitted classifier against its reference and the best truncation. Nothing is chosen here."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from haltwise.data.samples import Samples
from haltwise.deploy.evaluation import evaluation, truncated_runner
from haltwise.inference.errors import warn
from haltwise.models.feed import collect
from haltwise.tasks.classify.classes import harm
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.trial import HeldOut

TIMING_SECONDS = 20.0
#: The report's breakdown keeps every exit's scores, so past this many samples it is of a random part.
REPORTED = 10_000


def evaluate_classifier(
    classifier: Classifier, samples: Samples, batch_sizes: Sequence[int]
) -> tuple[dict[str, Any], HeldOut]:
    plan = classifier.plan
    labels = None if samples.labels is None else classifier.classes.indices(samples.labels)
    adaptive = classifier.predict(replace(samples, labels=None))
    reference = adaptive if plan.rule is None else classifier.predict(replace(samples, labels=None), full=True)
    truncated = reference.output
    if cut := truncated_runner(classifier):
        [truncated] = collect(lambda inputs: [cut(inputs).output], classifier.feed, samples, "Truncating")

    def agreement(logits: Tensor, truth: Tensor | None = labels) -> float:
        return float((logits.argmax(1) == (reference.output.argmax(1) if truth is None else truth)).double().mean())

    truth = reference.output.argmax(1) if labels is None else labels
    losses = (adaptive.output.argmax(1) != truth).float() - (reference.output.argmax(1) != truth).float()
    for concern in harm(classifier.classes, truth, losses, classifier.certificate.tolerance):
        warn(concern)
    quality = {
        "metric": "agreement" if labels is None else "accuracy",
        "adaptive": agreement(adaptive.output),
        "reference": agreement(reference.output),
        "truncated": agreement(truncated),
        "changed": 1 - agreement(adaptive.output, None),
    }
    part = samples.take(random.Random(0).sample(range(len(samples)), min(len(samples), REPORTED)))
    trial = HeldOut(model=classifier, samples=part, seconds=TIMING_SECONDS)
    return evaluation(trial, quality, adaptive.exit, cut, batch_sizes), trial
