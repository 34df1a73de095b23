"""The kinds of output, and which of them a model and its labels have."""

import re
from collections.abc import Sequence

from haltwise.data.labels import refuse_slips
from haltwise.data.samples import Samples, Tags
from haltwise.inference.decoding import Label
from haltwise.inference.errors import HaltwiseError, suggest, warn
from haltwise.inference.progress import log
from haltwise.inference.ranking import Query
from haltwise.outputs.base import Output, OwnHead
from haltwise.outputs.classes import count_classes
from haltwise.outputs.multi_label import MultiLabel, is_one_hot
from haltwise.outputs.ranking import Ranking
from haltwise.outputs.score import Score, YesNo
from haltwise.outputs.single_label import SingleLabel
from haltwise.outputs.tokens import Tokens

#: By the name under which each is saved.
OUTPUTS: dict[str, type[Output]] = {
    kind.name: kind for kind in (SingleLabel, Score, YesNo, MultiLabel, Ranking, Tokens)
}
#: What `--output` takes.
CHOICES = (SingleLabel.name, MultiLabel.name, Score.name, Ranking.name, Tokens.name)
#: More distinct labels than this, all of them numbers and some not whole, may be no classes.
MAX_FRACTIONAL_CLASSES = 20


def check_choice(choice: str | None) -> None:
    if choice is not None and choice not in CHOICES:
        raise HaltwiseError(f"Expected --output among {CHOICES}, but got {choice!r}.{suggest(str(choice), CHOICES)}")


def kind_of_inputs(choice: str | None, training: Samples, is_tagger: bool) -> str | None:
    """Return the user's `choice` of output, or detect a kind that reads its inputs in a way of its own.

    Such a kind has to be known before the model is run.
    """
    labels = training.labels
    if choice in (Ranking.name, Tokens.name) and training.kind != "text":
        raise HaltwiseError(f"Expected texts for --output {choice}, but got {training.kind}s.")
    several = [row for row, label in enumerate(labels or ()) if type(label) is tuple]
    if choice is None and several:  # Files are checked as they are read, and then all their labels are sets.
        refuse_slips(len(several), len(training), f"row {several[0]} (counting from 0)")
    if choice or training.kind != "text":
        return choice
    if isinstance(training.items[0], Query):
        return Ranking.name
    if (labels is None and is_tagger) or any(
        isinstance(label, Tags if not is_tagger else tuple) for label in labels or ()
    ):
        return Tokens.name
    if is_tagger:
        warn("The model tags words, but these labels are for whole texts. To keep it a tagger, pass --no-labels.")
    return None


def choose_output(
    choice: str | None, labels: Sequence[Label] | None, head: OwnHead | None, problem_type: str | None
) -> Output:
    """Make the output that the user's `choice` names, or else the one that suits the `head` and the `labels`.

    `problem_type` is that of the model's configuration in transformers.
    """
    has_one_logit = head is not None and head.width == 1
    if problem_type == "regression" and head and not has_one_logit:
        raise HaltwiseError(
            f"Expected a model that gives classes or one score, but this is for regression with {head.width} outputs. "
            "Use haltwise.attach with a policy of your own."
        )
    has_several = any(isinstance(label, tuple) for label in labels or ())
    is_multi_label = problem_type == "multi_label_classification" and not has_one_logit
    if has_several and not is_multi_label and choice is None and is_one_hot(labels or ()):
        raise HaltwiseError("The labels are one-hot. Pass labels.argmax(-1) or, for sets, --output multi-label.")
    if choice is None and (has_several or is_multi_label):
        choice = MultiLabel.name
    if has_several and choice in (SingleLabel.name, Score.name):
        raise HaltwiseError(f"Expected one label a row for a {choice} output, but got multi-label data. Drop --output.")
    if choice is None:
        choice = Score.name if has_one_logit or _are_measurements(labels or ()) else SingleLabel.name
    has_two_classes = labels is not None and count_classes(labels) == 2

    kind: type[Output]
    if choice == Score.name:
        kind = YesNo if has_two_classes and problem_type != "regression" else Score
    elif choice == SingleLabel.name:
        kind = YesNo if has_one_logit and (has_two_classes or labels is None) else SingleLabel
    else:
        kind = OUTPUTS[choice]
    if kind is not Ranking and has_one_logit != issubclass(kind, Score):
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
    """Say whether `labels` are numbers to regress. Those that a file repeats may be codes, such as 401.9."""
    distinct = set(map(str, labels))
    numbers = [re.fullmatch(r"[-+]?\d*([.,]\d*)?([eE][-+]?\d+)?", label) for label in distinct]
    fractions = [number and (number[1] or "").strip(".,0") for number in numbers]
    if len(distinct) <= MAX_FRACTIONAL_CLASSES or not all(numbers) or not any(fractions):
        return False
    if isinstance(labels[0], float) or len(distinct) > len(labels) / 2:
        return True
    warn(f"The labels are {len(distinct)} numbers, taken for classes. To regress them, pass --output score.")
    return False
