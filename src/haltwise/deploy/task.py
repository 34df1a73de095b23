"""What a task gives to the verbs. A function's keyword arguments are the options that the task accepts there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from haltwise.deploy.fitted import Fitted
from haltwise.deploy.options import SharedOptions
from haltwise.deploy.trial import Trial


@dataclass(frozen=True)
class Task:
    #: What one of its models is called in messages, with the article.
    noun: str
    options: type[SharedOptions]
    #: (model, data, calibration, test, ...) gives the calibration data, whose `model` has no rule yet, and
    #: the test data, read and checked.
    fit: Callable[..., tuple[Trial, Any]]
    #: (fitted, data, budget, **options) gives the independent units of the data that the model has not learned from.
    calibration: Callable[..., Trial]
    #: (saved, device, **options)
    restore: Callable[..., Fitted]
    #: (fitted, source, out, inline, **options) gives a summary. With `inline` and no `out`, that holds the answers.
    predict_file: Callable[..., dict[str, Any]]
    #: (fitted, data, batch sizes, **options) gives the figures, and the data for the report.
    evaluate: Callable[..., tuple[dict[str, Any], Trial]]
    #: (fitted, path, **options)
    export: Callable[..., dict[str, Any]] | None = None
