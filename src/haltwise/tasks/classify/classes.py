"""Relating the user's labels to the model's classes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom
from torch import Tensor

from haltwise.inference.errors import HaltwiseError, suggest, warn
from haltwise.inference.progress import log

Label = str | int
UNKNOWN, MAX_CLASSES = -1, 50_000
#: A class is named if it loses this many times the tolerance, beyond what chance explains.
FAR_MORE = 3
#: The agreement at which a model knows the classes, and the gain from renumbering that shows some to be mixed up.
KNOWS, MIXED_UP = 0.3, 0.03


def _key(label: Label) -> str:
    return " ".join(str(label).casefold().split())


def _number(label: Label) -> int | None:
    """The label as a class index, if it is written like one: 7, but not 007."""
    text = str(label).removesuffix(".0")
    return int(text) if text.removeprefix("-").isdecimal() and str(int(text)) == text else None


@dataclass(frozen=True)
class Classes:
    """`names` are what predictions say. If the classes are the model's `own`, labels may also be its `aliases`."""

    names: Sequence[Label]
    own: bool
    aliases: Sequence[Label] = ()

    def recognise(self, labels: Sequence[Label]) -> bool:
        return any(index != UNKNOWN for index in self._lookup(labels).values())

    def _lookup(self, labels: Sequence[Label]) -> dict[Label, int]:
        numbered = self.own and not any(_number(name) not in (None, index) for index, name in enumerate(self.names))
        spellings = [range(len(self.names)) if numbered else (), self.aliases, self.names]
        known = {_key(name): index for names in spellings for index, name in enumerate(names)}
        exact = {name: index for index, name in enumerate(self.names)}
        return {label: exact.get(label, known.get(_key(label), UNKNOWN)) for label in set(labels)}

    def indices(self, labels: Sequence[Label]) -> Tensor:
        """Each label's class (samples,). A label that is no class is `UNKNOWN`, and so never predicted."""
        lookup = self._lookup(labels)
        if unknown := sorted(str(label) for label, index in lookup.items() if index == UNKNOWN):
            if len(unknown) == len(lookup):
                raise HaltwiseError(
                    f"Expected labels among {list(self.names[:8])}, but got {unknown[:8]}. Check the label column."
                    f"{suggest(unknown[0], map(str, self.names))}"
                )
            if self.own and isinstance(labels[0], int):
                raise HaltwiseError(
                    f"Expected labels in the range of the model's classes, {self.names[0]} to {self.names[-1]}, "
                    f"but got {', '.join(unknown[:8])}. Correct them."
                )
            warn(f"{len(unknown)} labels are not classes of this model, and count as mistakes: {unknown[:8]}.")
        return torch.tensor([lookup[label] for label in labels])


def harm(classes: Classes, truth: Tensor, losses: Tensor, tolerance: float) -> list[str]:
    """The certificate bounds a mean, which can hide what happens to one class. `losses` (samples,) are -1, 0 or 1."""
    known, size = truth != UNKNOWN, len(classes.names)
    counts, lost = truth[known].bincount(minlength=size), truth[known].bincount(losses[known].double(), size)
    chances = torch.as_tensor(binom.sf(lost.numpy() - 1, counts.numpy(), min(FAR_MORE * tolerance, 0.5)))
    harmed = [
        f"{classes.names[k]} ({lost[k]:.0f} of {counts[k]})" for k in chances.argsort() if chances[k] < 0.05 / size
    ]
    return [f"These classes lose far more than the tolerance to early exits: {', '.join(harmed[:8])}."] * bool(harmed)


def class_names(labels: Sequence[Label]) -> list[Label]:
    """The distinct classes in order: as numbers if they all are, and otherwise as texts."""
    counts = Counter(labels)
    # The commonest spelling speaks for the labels that differ from it only by case or spaces.
    spelling = {_key(label): label for label, _ in reversed(counts.most_common())}
    if len(spelling) < len(counts):
        warn(
            f"Labels that differ only by case or spaces are one class: {sorted({*counts} - {*spelling.values()})[:8]}."
        )
    numeric = all(_number(label) is not None for label in spelling.values())
    names = sorted(spelling.values(), key=(lambda label: _number(label) or 0) if numeric else str)
    if len(names) < 2:
        raise HaltwiseError(f"Expected at least two classes, but every label is {names[0]!r}. Add the other classes.")
    if len(names) > MAX_CLASSES:
        raise HaltwiseError(
            f"Expected at most {MAX_CLASSES:,} classes, but got {len(names):,}. Check the label column."
        )
    if rare := [str(name) for name in names if counts[name] == 1]:
        warn(f"Classes with a single example, too few to learn from ({len(rare)}): {rare[:8]}.")
    return names


def match_classes(
    labels: Sequence[Label], outputs: int | None, model_names: Sequence[str] | None, answers: Callable[[], Tensor]
) -> Classes:
    """The model's own classes if `labels` mean those, and otherwise new ones.

    `outputs` is how many scores the model gives, or None if it has no head. `answers()` is its class for the first
    few samples, and settles the cases that the labels' spelling leaves open.
    """
    names = class_names(labels)
    spelling = {_key(name): name for name in names}
    numbers = {name: number for name in names if (number := _number(name)) is not None}
    numeric = len(numbers) == len(names)
    if outputs is not None:
        aliases = list(model_names or ())
        by_name = {_key(alias): index for index, alias in enumerate(aliases)}
        sure, places, from_array = True, {}, isinstance(labels[0], int)
        if by_name.keys() >= spelling.keys():
            places = {by_name[_key(name)]: name for name in names}
        elif numeric and min(numbers.values()) >= 0 and max(numbers.values()) < outputs:
            sure, places = len(names) == outputs, {numbers[name]: name for name in names}
        elif len(names) == outputs and (not from_array or names == list(range(1, outputs + 1))):
            sure, places = False, dict(enumerate(names))
        own = Classes([places.get(i, aliases[i] if aliases else i) for i in range(outputs)], True, aliases)
        if places:
            as_named, at_best = _agreement(own.indices(labels), answers())
            if as_named >= KNOWS and at_best - as_named <= MIXED_UP:
                if not sure:
                    log.info("The model's answers fit the labels in this order: %s.", dict(islice(places.items(), 12)))
                return own
            if sure and at_best < 2 * KNOWS:
                warn("The model's answers fit the labels poorly, so it is a weak reference. Check the labels.")
                return own
        if numeric:
            _refuse_stray_numbers([numbers[spelling[_key(label)]] for label in labels], outputs, from_array)
        warn(f"The labels are not the model's own classes, so a new final head is fitted for these {len(names)}.")
    else:
        log.info("The model has no classification head, so a new final head is fitted for %d classes.", len(names))
    return Classes(names, False)


def _agreement(truth: Tensor, answers: Tensor) -> tuple[float, float]:
    """How well `answers` fit the first of `truth`, from 0 for chance to 1: as they are, and renumbered to fit best."""
    truth, size = truth[: len(answers)], int(max(truth.max(), answers.max())) + 1
    counts = (truth * size + answers).bincount(minlength=size**2).view(size, size).double()
    # Any renumbering fits a class that was seen once or twice.
    renumbered = counts.where((counts > 2) | torch.eye(size, dtype=torch.bool), 0).numpy()
    best = renumbered[linear_sum_assignment(renumbered, maximize=True)].sum()
    chance = min(float(counts.sum(0) @ counts.sum(1)) / len(truth) ** 2, 0.99)
    as_named, at_best = ((float(hits) / len(truth) - chance) / (1 - chance) for hits in (counts.trace(), best))
    return as_named, at_best


def _refuse_stray_numbers(numbers: list[int], outputs: int, from_array: bool) -> None:
    """Numbers past the model's range are new classes when they look planned, and otherwise a mistake."""
    strays, distinct = [number for number in numbers if not 0 <= number < outputs], set(numbers)
    planned = len(strays) > 2 and min(distinct) in (0, 1) and max(distinct) - min(distinct) == len(distinct) - 1
    if strays and not planned and (from_array or len(strays) < len(numbers) / 10):
        raise HaltwiseError(
            f"Expected labels in the range 0 to {outputs - 1} for the model's {outputs} classes, but {len(strays)} are "
            f"outside it, such as {strays[0]}. Correct them or, for new classes, number them from 0 without gaps."
        )
