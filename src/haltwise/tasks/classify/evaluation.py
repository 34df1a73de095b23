"""Measuring a fitted classifier against its reference and the best truncation. Nothing is chosen here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from haltwise.data.samples import Samples
from haltwise.deploy.evaluation import report, truncated_runner
from haltwise.tasks.classify.classes import warn_of_harm
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.racing import set_up_race
from haltwise.tasks.classify.tracing import collect

#: Past this much of the reference's time at one batch size, a random part of the samples is timed.
TIMING_SECONDS = 20.0


def evaluate_classifier(classifier: Classifier, samples: Samples, batch_sizes: Sequence[int]) -> dict[str, Any]:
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
    warn_of_harm(classifier.classes, truth, losses, classifier.certificate.tolerance)
    quality = {
        "metric": "agreement" if labels is None else "accuracy",
        "adaptive": agreement(adaptive.output),
        "reference": agreement(reference.output),
        "truncated": agreement(truncated),
        "changed": 1 - agreement(adaptive.output, None),
    }
    race = partial(set_up_race, classifier, samples, TIMING_SECONDS)
    return report(classifier, quality, adaptive.exit, cut, batch_sizes, race)
