"""Relating the user's labels to the model's classes."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc
from torch import Tensor

from haltwise.inference.decoding import Label
from haltwise.inference.errors import HaltwiseError, suggest, warn
from haltwise.inference.progress import log
from haltwise.outputs.base import Groups

UNKNOWN = -1
MAX_CLASSES = 50_000
#: The agreement at which a model knows the classes, and the gain from renumbering that shows some to be mixed up.
KNOWS = 0.3
MIXED_UP = 0.03
#: Labels are mismatched if a renumbering makes this share of the rows right, among the labels that it moves.
MISMATCHED = 0.7


def _number(label: Label) -> int | None:
    """Read a label as a class index, if it is written like one: 7 or 7.0, but not 007."""
    match = re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0+)?", str(label))
    return int(match[1]) if match else None


def _key(label: Label) -> str:
    """Make a key that is equal for all spellings of one label."""
    text = " ".join(str(label).casefold().split())
    return text if _number(text) is None else str(_number(text))


@dataclass(frozen=True)
class Classes:
    """Maps labels to classes. Predictions say their `names`, and a model's `own` may also be labelled by `aliases`.

    Where names repeat, the first stands for them all.
    """

    names: Sequence[Label]
    own: bool
    aliases: Sequence[Label] = ()

    def recognise(self, labels: Sequence[Label]) -> bool:
        return any(index != UNKNOWN for index in self.lookup(labels).values())

    def spelt(self, label: Label) -> Label:
        """Spell a label as its class is named. One that is of no class stays as it is."""
        index = self.lookup([label])[label]
        return label if index == UNKNOWN else self.names[index]

    def indices(self, labels: Sequence[Label]) -> Tensor:
        """Look up each label's class (samples,). A label that is no class is `UNKNOWN`, and so never predicted."""
        lookup = self.lookup(labels)
        unknown = sorted(str(label) for label, index in lookup.items() if index == UNKNOWN)
        if unknown:
            self._refuse_shifted(list(lookup))
            _refuse_negative(labels)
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

    def groups(self, targets: Tensor, labelled: bool) -> Groups:
        title = "class" if labelled else "the reference's answer"
        return Groups(title, list(map(str, self.names)), targets, are_classes=True)

    def check_answers(self, answers: Tensor, labels: Sequence[Label]) -> list[str]:
        """Refuse labels that the reference's `answers` fit only once renumbered, and doubt answers near chance."""
        self._refuse_renumbered(answers, labels)
        truth = self.indices(labels)
        sizes = truth[truth != UNKNOWN].bincount()
        hits = truth[truth == answers].bincount(minlength=len(sizes))
        present = sizes > 0
        classes = int(present.sum())
        if classes < 2:
            return []
        accuracy = float((hits[present] / sizes[present]).mean())
        chance = 1 / classes
        standard_error = math.sqrt(chance * (1 - chance) * float((1 / sizes[present]).sum())) / classes
        if accuracy > chance + min(chance / 2, 0.1) + standard_error:
            return []
        return [
            f"The reference is near chance: its balanced accuracy is {accuracy:.1%}, where guessing gives "
            f"{chance:.1%}. Losing little against it says nothing. Check the labels and the model."
        ]

    def lookup(self, labels: Sequence[Label]) -> dict[Label, int]:
        """Map each distinct label to its class, or to `UNKNOWN`."""
        first: dict[Label, int] = {}
        classes = [first.setdefault(name, index) for index, name in enumerate(self.names)]
        numbered = self.own and all(_number(name) in (None, index) for index, name in enumerate(self.names))
        known: dict[str, int] = {}
        for spellings in (range(len(self.names)) if numbered else (), self.aliases, self.names):
            known.update(zip(map(_key, spellings), classes, strict=False))
        return {label: first.get(label, known.get(_key(label), UNKNOWN)) for label in set(labels)}

    def _refuse_shifted(self, labels: Sequence[Label]) -> None:
        """Refuse labels that are off by one, such as those that count from 1 for classes that count from 0."""
        given = {_number(label) for label in labels}
        known = {_number(name) for name in self.names}
        for shift in (1, -1):
            if None not in known and given == {number + shift for number in known if number is not None}:
                raise HaltwiseError(
                    f"Expected labels from {self.names[0]} to {self.names[-1]}, but these are renumbered: each is 1 "
                    f"{'higher' if shift > 0 else 'lower'}. Number the classes alike in all the data."
                )

    def _refuse_renumbered(self, answers: Tensor, labels: Sequence[Label]) -> None:
        lookup = self.lookup(labels)
        distinct = list({_key(label): label for label in lookup}.values())
        places = {_key(label): place for place, label in enumerate(distinct)}
        rows = torch.tensor([places[_key(label)] for label in labels])
        answered, columns = answers.unique(return_inverse=True)
        counts = _confusion(rows, columns, len(distinct), len(answered))

        moves = {}
        for row, column in zip(*linear_sum_assignment(counts.numpy(), maximize=True), strict=True):
            fits = counts[row, column] > max(2, float(counts[row].sum()) / 2)
            if fits and answered[column] != lookup[distinct[row]]:
                moves[int(row)] = int(column)
        hits = sum(int(counts[row, column]) for row, column in moves.items())
        total = int(counts[list(moves)].sum())
        # Classes that are mistaken for others are a weakness of the model. One that takes another's place is a pattern.
        vacated = {lookup[distinct[row]] for row in moves}
        is_pattern = any(int(answered[column]) in vacated for column in moves.values())
        if is_pattern and hits >= MISMATCHED * total and bdtrc(hits - 1, total, 0.5) < 1e-3:
            pairs = [f"{distinct[row]} for {self.names[answered[column]]}" for row, column in moves.items()]
            raise HaltwiseError(
                f"Expected labels that mean what they did in training, but these look renumbered: they say "
                f"{', '.join(sorted(pairs)[:8])}, going by {hits} of {total} of the reference's answers. Number the "
                "classes alike in all the data."
            )


def count_classes(labels: Sequence[Label]) -> int:
    return len(set(map(_key, set(labels))))


def class_names(labels: Sequence[Label]) -> list[Label]:
    """List the distinct classes in order: as numbers if they all are, and otherwise as texts."""
    _refuse_negative(labels)
    counts = Counter(labels)
    sizes = Counter[str]()
    spelling: dict[str, Label] = {}
    for label, count in counts.most_common():  # The commonest spelling speaks for the others.
        spelling.setdefault(_key(label), label)
        sizes[_key(label)] += count
    if others := sorted(str(label) for label in counts if label != spelling[_key(label)]):
        warn(f"Labels that differ only by case, spaces or a decimal point are one class: {others[:8]}.")

    numeric = all(_number(label) is not None for label in spelling.values())
    names = sorted(spelling.values(), key=(lambda label: _number(label) or 0) if numeric else str)
    if len(names) < 2:
        raise HaltwiseError(f"Expected at least two classes, but every label is {names[0]!r}. Add the other classes.")
    if len(names) > MAX_CLASSES:
        raise HaltwiseError(
            f"Expected at most {MAX_CLASSES:,} classes, but got {len(names):,}. Check the label column."
        )
    if rare := [str(name) for name in names if sizes[_key(name)] == 1]:
        warn(f"Classes with a single example, too few to learn from ({len(rare)}): {rare[:8]}.")
    return names


def match_classes(labels: Sequence[Label], outputs: int, aliases: Sequence[str], answers: Tensor) -> Classes:
    """Return the model's own classes if `labels` mean those, and otherwise new ones.

    The model gives `outputs` logits, and may have `aliases` for them. Its `answers` for the first few samples settle
    the cases that the labels' spelling leaves open.
    """
    names = class_names(labels)
    from_array = isinstance(labels[0], int)
    places, sure = _guess_places(names, outputs, aliases, from_array)
    if places:
        own = Classes([places.get(i, aliases[i] if aliases else i) for i in range(outputs)], True, list(aliases))
        given = own.indices([own.names[answer] for answer in answers.tolist()])
        as_named, at_best = _agreement(own.indices(labels[: len(given)]), given)
        if as_named >= KNOWS and at_best - as_named <= MIXED_UP:
            if not sure:
                log.info("The model's answers fit the labels in this order: %s.", dict(islice(places.items(), 12)))
            return own
        if sure and at_best < 2 * KNOWS:
            warn("The model's answers fit the labels poorly, so it is a weak reference. Check the labels.")
            return own
    if all(_number(name) is not None for name in names):
        _refuse_stray_numbers([int(_key(label)) for label in labels], outputs, from_array)
    warn(f"The labels are not the model's own classes, so a new final head is fitted for these {len(names)}.")
    return Classes(names, False)


def _refuse_negative(labels: Sequence[Label]) -> None:
    """Refuse a negative number in an array of classes, where it usually marks a row without a label."""
    for label in set(labels):
        if isinstance(label, int) and label < 0:
            raise HaltwiseError(
                f"Expected classes numbered from 0, but got the negative label {label}. Renumber the classes and "
                "remove unlabelled rows or, for numbers to regress, pass --output score."
            )


def _guess_places(
    names: Sequence[Label], outputs: int, aliases: Sequence[str], from_array: bool
) -> tuple[dict[int, Label], bool]:
    """Guess which logit each of the `names` stands for, and say whether their spelling leaves no doubt."""
    spelling = {_key(name): name for name in names}
    if spelling.keys() <= set(map(_key, aliases)):
        return {index: spelling[_key(alias)] for index, alias in enumerate(aliases) if _key(alias) in spelling}, True
    numbered = {number: name for name in names if (number := _number(name)) is not None and 0 <= number < outputs}
    if len(numbered) == len(names):
        return numbered, len(names) == outputs
    if len(names) == outputs and (not from_array or names == list(range(1, outputs + 1))):
        return dict(enumerate(names)), False
    return {}, False


def _confusion(rows: Tensor, columns: Tensor, height: int, width: int) -> Tensor:
    return (rows * width + columns).bincount(minlength=height * width).view(height, width).double()


def _agreement(truth: Tensor, answers: Tensor) -> tuple[float, float]:
    """Score how well `answers` fit `truth`, from 0 for chance to 1: as they are, and renumbered to fit best."""
    seen, (rows, columns) = torch.stack([truth, answers]).unique(return_inverse=True)
    counts = _confusion(rows, columns, len(seen), len(seen))
    # Any renumbering fits a class that was seen once or twice.
    renumbered = counts.where((counts > 2) | torch.eye(len(seen), dtype=torch.bool), 0).numpy()
    best = renumbered[linear_sum_assignment(renumbered, maximize=True)].sum()
    chance = min(float(counts.sum(0) @ counts.sum(1)) / len(truth) ** 2, 0.99)

    def above_chance(hits: float) -> float:
        return (hits / len(truth) - chance) / (1 - chance)

    return above_chance(float(counts.trace())), above_chance(float(best))


def _refuse_stray_numbers(numbers: list[int], outputs: int, from_array: bool) -> None:
    """Refuse numbers past the model's range, unless they look like new classes that were planned."""
    strays = [number for number in numbers if not 0 <= number < outputs]
    distinct = set(numbers)
    planned = len(strays) > 2 and min(distinct) in (0, 1) and max(distinct) - min(distinct) == len(distinct) - 1
    if strays and not planned and (from_array or len(strays) < len(numbers) / 10):
        raise HaltwiseError(
            f"Expected labels in the range 0 to {outputs - 1} for the model's {outputs} classes, but {len(strays)} are "
            f"outside it, such as {strays[0]}. Correct them or, for new classes, number them from 0 without gaps."
        )
