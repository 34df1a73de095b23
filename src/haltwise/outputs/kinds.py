"""The kinds of output, and which of them a model and its labels have."""

import re
from collections.abc import Sequence

from haltwise.inference.decoding import Label
from haltwise.inference.errors import HaltwiseError, suggest, warn
from haltwise.inference.progress import log
from haltwise.outputs.base import Output, OwnHead
from haltwise.outputs.classes import count_classes
from haltwise.outputs.score import Score, YesNo
from haltwise.outputs.single_label import SingleLabel

#: By the name under which each is saved.
OUTPUTS: dict[str, type[Output]] = {kind.name: kind for kind in (SingleLabel, Score, YesNo)}
#: What `--output` takes.
CHOICES = (SingleLabel.name, Score.name)
#: More distinct labels than this, all of them numbers and some not whole, may be no classes.
MAX_FRACTIONAL_CLASSES = 20


def check_choice(choice: str | None) -> None:
    if choice is not None and choice not in CHOICES:
        raise HaltwiseError(f"Expected --output among {CHOICES}, but got {choice!r}.{suggest(str(choice), CHOICES)}")


def choose_output(
    choice: str | None, labels: Sequence[Label] | None, head: OwnHead | None, problem_type: str | None
) -> Output:
    """Going by the user's `choice`, or else by the model's `head`, its `problem_type` in transformers, and `labels`."""
    has_one_logit = head is not None and head.width == 1
    if problem_type in ("multi_label_classification", "regression") and head and not has_one_logit:
        raise HaltwiseError(
            f"Expected a model that gives one class or one score, but this is for {problem_type} with {head.width} "
            "outputs. Use haltwise.attach with a policy of your own."
        )
    if choice is None:
        choice = Score.name if has_one_logit or _are_measurements(labels or ()) else SingleLabel.name
    has_two_classes = labels is not None and count_classes(labels) == 2

    kind: type[Output]
    if choice == Score.name:
        kind = YesNo if has_two_classes and problem_type != "regression" else Score
    else:
        kind = YesNo if has_one_logit and (has_two_classes or labels is None) else SingleLabel
    if has_one_logit == (kind is SingleLabel):
        head = None
    if head is None and labels is None:
        raise HaltwiseError(
            f"Without labels the model's own answers are used, but it has no head for a {choice} output. Give labels, "
            "or a model with such a head."
        )
    output = kind.of(labels, head)
    log.info("Output: %s, from %s.", kind.name, "the model's own head" if output.own else "a new final head")
    return output


def _are_measurements(labels: Sequence[Label]) -> bool:
    """Whether `labels` are numbers to regress. Those that a file repeats may be codes, such as 401.9 or version 2.1."""
    distinct = set(map(str, labels))
    numbers = [re.fullmatch(r"[-+]?\d*([.,]\d*)?([eE][-+]?\d+)?", label) for label in distinct]
    fractions = [number and (number[1] or "").strip(".,0") for number in numbers]
    if len(distinct) <= MAX_FRACTIONAL_CLASSES or not all(numbers) or not any(fractions):
        return False
    if isinstance(labels[0], float) or len(distinct) > len(labels) / 2:
        return True
    warn(f"The labels are {len(distinct)} numbers, taken for classes. To regress them, pass --output score.")
    return False
