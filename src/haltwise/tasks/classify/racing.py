"""Setting up a fair race: a reference at its fastest, and as many batches as the time allows."""

from haltwise.core.staged import Subset
from haltwise.data.samples import Samples
from haltwise.deploy.trial import Race
from haltwise.models.inputs import Inputs
from haltwise.runtimes.base import Runner
from haltwise.runtimes.timing import benchmark
from haltwise.stopping.rules import Fixed
from haltwise.tasks.classify.classifier import Classifier

MIN_BATCHES, MAX_BYTES = 2, 2**29


def set_up_race(classifier: Classifier, samples: Samples, seconds: float, batch_size: int) -> Race:
    reference = _reference_runner(classifier, samples, batch_size)
    return reference, _batches_to_time(classifier, reference, samples, batch_size, seconds)


def _reference_runner(classifier: Classifier, samples: Samples, batch_size: int) -> Runner:
    """In torch, the faster of the reference's exported stages and its own code, which may have fast paths."""
    staged = classifier.runner(full=True)
    if classifier.runtime.name != "torch" or classifier.original.obstacle:
        return staged
    eager = classifier.runtime.runner(Subset(classifier.original.eager(), [classifier.plan.reference]), Fixed())
    batches = classifier.feed.some_batches(samples, batch_size, rows=12)
    times = benchmark({staged: staged, eager: eager}, batches, classifier.feed.device)
    return min(times, key=lambda runner: sum(times[runner]))


def _batches_to_time(
    classifier: Classifier, reference: Runner, samples: Samples, batch_size: int, seconds: float
) -> list[Inputs]:
    """All `samples`, or a random part of them that takes the reference about `seconds`."""
    trial = classifier.feed.some_batches(samples, batch_size, rows=4)
    per_batch = min(benchmark({"reference": reference}, trial, classifier.feed.device)["reference"])
    affordable = min(seconds / per_batch, MAX_BYTES / sum(value.nbytes for value in trial[0].values()))
    return classifier.feed.some_batches(samples, batch_size, rows=max(round(affordable), MIN_BATCHES) * batch_size)
