"""What a task gives to the verbs. A function's keyword arguments are the options that the task accepts there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from haltwise.deploy.fitted import Fitted
from haltwise.deploy.options import SharedOptions


@dataclass(frozen=True)
class Task:
    #: What one of its models is called in messages, with the article.
    noun: str
    options: type[SharedOptions]
    #: (model, data, calibration, test, options, team) gives the fitted model, and the test data, read and checked.
    fit: Callable[..., tuple[Fitted, Any]]
    #: (saved, device, **options)
    restore: Callable[..., Fitted]
    #: (fitted, source, out, inline, **options) gives a summary. With `inline` and no `out`, that holds the answers.
    predict_file: Callable[..., dict[str, Any]]
    #: (fitted, data, batch sizes, **options)
    evaluate: Callable[..., dict[str, Any]]
    #: (fitted, path, **options)
    export: Callable[..., dict[str, Any]] | None = None
