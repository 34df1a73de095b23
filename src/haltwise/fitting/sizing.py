"""Sizing the calibration and tuning sets by the time that the reference takes to answer them."""

from collections.abc import Sequence

from haltwise.data.samples import Samples
from haltwise.fitting.job import Job
from haltwise.fitting.split import NEEDED_LOSSES, Split, Units, fresh_texts, split_tuning, tuning_size
from haltwise.inference.progress import log
from haltwise.selection.calibration import Ledger

#: The share of the time that is still free for the calibration rows that a test needs.
NEEDED_TIME = 0.5
#: Shares of the time limit: for calibration rows beyond those, and for the tuning rows.
PLENTY_TIME = 0.1
TUNING_TIME = 0.08
#: A tuning row is answered in int8 too, which adds about half.
PRECISIONS = 1.5
#: However short the time, so many rows rank the plans, and so many times the fewest that can pass a test calibrate.
FEWEST_TUNING = 128
FEWEST_CALIBRATING = 4


def split_within_time(
    job: Job,
    rest: Samples,
    units: Units,
    unlabelled: Samples,
    held_back: Sequence[Samples],
    ledger: Ledger,
    is_given: bool,
) -> Split:
    """Take as many tuning rows from the `rest` as the time allows.

    Calibration data that the user has given apart are taken as a sign that the model may have been trained on the rest.
    """
    options = job.options
    affordable = job.budget.seconds / (PRECISIONS * job.seconds_per_sample(job.backbone.attached, options.precision))
    trains_reference = not job.output.own or job.is_built_in or options.train != "heads"
    count = min(tuning_size(len(rest), trains_reference), max(TUNING_TIME * affordable, FEWEST_TUNING))
    sources, training = split_tuning(rest, int(count), options.group, ledger)
    unseen = {each for part in (*held_back, sources) for each in part.hashes()}
    tuning = sources
    feed = job.backbone.feed
    if is_given and rest.labels is None and rest.kind == "text" and not feed.preprocessor.context:
        tuning = fresh_texts(sources, unlabelled, unseen | {*rest.hashes()}, options.seed, ledger)
    exits = job.backbone.attached.exits
    counts = (f"{exits} exits" if exits > 1 else "No early exits", len(training), len(tuning), units.design.distinct)
    log.info("%s; %d samples to train on, %d to rank plans on and %d to calibrate.", *counts)
    return Split(units, tuning, training, unlabelled, sources, unseen | {*tuning.hashes()}, is_given)


def calibration_within_time(job: Job, split: Split, batch_seconds: float, closing: float) -> Split:
    """Keep as many calibration rows as the time allows, if a batch takes the reference so long in all precisions.

    Certifying and saving will take `closing` seconds.
    """
    limit = job.limit
    units = split.calibration
    each = batch_seconds / job.batch_size * job.rows_per_sample
    needed = units.design.distinct if split.is_given else NEEDED_LOSSES / limit.tolerance
    affordable = NEEDED_TIME * (job.left() - closing) / each
    plenty = PLENTY_TIME * job.budget.seconds / each
    count = max(min(needed, affordable), plenty, FEWEST_CALIBRATING * limit.fewest_samples)
    if count >= units.design.distinct or limit.per_class:
        return split
    log.info("To keep to the time limit, %d of those %d samples calibrate.", count, units.design.distinct)
    return split._replace(calibration=units.first(int(count), job.options.seed))
