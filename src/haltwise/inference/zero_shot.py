"""What a zero-shot classifier is asked about every text, under the names of transformers' pipeline."""

import csv
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Self

from haltwise.inference.errors import HaltwiseError

#: The default of transformers.
TEMPLATE = "This example is {}."


@dataclass(frozen=True)
class ZeroShot:
    """Each label fills the template to make a hypothesis. With `multi_label`, each is judged alone."""

    candidate_labels: list[str]
    hypothesis_template: str
    multi_label: bool

    @classmethod
    def checked(cls, candidate_labels: Any, hypothesis_template: Any = TEMPLATE, multi_label: Any = False) -> Self:
        """Read the options as a user gives them. A lone label is judged alone, as in transformers."""
        labels = _labels(candidate_labels)
        if multi_label not in (True, False):
            raise HaltwiseError(f"Expected multi_label as True or False, but got {multi_label!r:.60}.")
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            if hypothesis_template.format("a") != hypothesis_template.format("b"):
                return cls(labels, hypothesis_template, bool(multi_label) or len(labels) == 1)
        raise HaltwiseError(
            f"Expected a hypothesis template with one {{}} for the label, such as {TEMPLATE!r}, but got "
            f"{hypothesis_template!r:.80}."
        )

    @property
    def hypotheses(self) -> list[str]:
        return [self.hypothesis_template.format(label) for label in self.candidate_labels]


OPTIONS = tuple(field.name for field in fields(ZeroShot))


def check_asked(fitted: Mapping[str, Any] | None, options: Mapping[str, Any]) -> None:
    """Refuse a call whose `options` ask something else than the `fitted` ones. The order of labels is free."""
    given = {name: options[name] for name in OPTIONS if options.get(name) is not None}
    if not given:
        return
    if fitted is None:
        raise HaltwiseError(
            f"{next(iter(given))} is for a zero-shot classifier, but this model is none. Leave it out, or fit an NLI "
            "model with --candidate-labels."
        )
    asked = vars(ZeroShot.checked(**{**fitted, **given}))
    for name in given:
        own, other = (sorted(each[name]) if name == "candidate_labels" else each[name] for each in (fitted, asked))
        if own != other:
            raise HaltwiseError(
                f"Expected {name}={fitted[name]!r:.300}, which this model was fitted and certified for, but got "
                f"{asked[name]!r:.300}. Leave it out, or fit again with --{name.replace('_', '-')}."
            )


def _labels(given: Any) -> list[str]:
    """Read a list of labels as it is, and a text as a row of CSV, in which quotes keep a comma."""
    labels = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if isinstance(given, str):
        with suppress(csv.Error):
            rows = csv.reader(given.splitlines(), skipinitialspace=True)
            labels = [cell.strip() for row in rows for cell in row if cell.strip()]
    if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
        raise HaltwiseError(
            f"Expected candidate labels as words or phrases, such as sports,politics, but got {given!r:.80}."
        )
    if repeated := [str(label) for label, count in Counter(labels).items() if count > 1]:
        raise HaltwiseError(f"Expected each candidate label once, but got {repeated[0]!r:.60} again. Remove one.")
    return list(map(str, labels))
