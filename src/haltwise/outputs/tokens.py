"""The entities in each text."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.loop import Policy
from haltwise.core.trace import JointTrace, Trace
from haltwise.data.samples import Labels, parts_of
from haltwise.inference.certificate import Json
from haltwise.inference.entities import (
    OUTSIDE,
    EntityDecoder,
    Windows,
    Words,
    as_given,
    marks_of,
    shared,
    spans_in,
    split_tag,
)
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.metrics import F1, F1_AGREEMENT, F1_DROP, F1_GAP
from haltwise.inference.preprocessing import WORD_MASK, Items, Preprocessor
from haltwise.inference.ragged import Indices, Ragged
from haltwise.outputs.base import ClassScore, Family, Groups, Output, OwnHead, as_tensors, f1
from haltwise.stopping.cost_aware import SMALL, CostAwareTags, Observing

#: A reference with a lower F1 over all texts is doubted.
WEAK = 0.1
#: Numbered tags are in another order than the model's if this many words show it, or most of those in entities.
RENUMBERED_WORDS = 10


class Tokens(Output):
    """An output that tags words, from which entities are formed.

    A label is a tag for each word of `text.split()`. Targets are the `marks_of` those, on the tokenizer's words.
    """

    name = "tokens"
    labelled = F1, F1_DROP
    unlabelled = F1_AGREEMENT, F1_GAP
    text_preprocessor = Windows
    decoder: EntityDecoder
    windows: Windows

    def __init__(self, tags: Sequence[str], own: bool) -> None:
        self.decoder = EntityDecoder(tags)
        self.own = own

    @classmethod
    def of(cls, labels: Labels | None, head: OwnHead | None) -> Self:
        tags = {str(tag) for label in labels or () for tag in parts_of(label, None)}
        own = cls(head.names, own=True) if head and head.names else None
        if own and (labels is None or own.recognises([tuple(tags)])):
            return own
        if labels is None or any(map(str.isdecimal, tags)):
            known = f"{own.decoder.width} tags" if own else "no names for its tags, in config.id2label"
            raise HaltwiseError(
                f"Expected tags by name, such as B-PER, or by the numbers of the model's own, but got "
                f"{sorted(tags)[-8:] or 'none'} and the model has {known}. Write the tags' names into the data."
            )
        types = sorted({split_tag(tag)[1] for tag in tags} - {OUTSIDE})
        if not types:
            raise HaltwiseError("Expected entities in some texts, but every tag is O. Check the column of tags.")
        if all(re.fullmatch(r"(?i)[BIMESLU]([_:.-].+)?|.+[_-][BI]", name) for name in types) and any(
            re.fullmatch(r"(?i)I([_:.-].+)?|.+[_-]I", name) for name in types
        ):
            raise HaltwiseError(
                f"Expected tags with a prefix, a hyphen and a type, such as B-PER and I-PER, but got {types[:8]}. "
                "Write them so."
            )
        if own:
            warn(f"The types {types[:8]} are not all the model's own, so a new final head is fitted for them.")
        return cls([OUTSIDE, *(f"{prefix}-{name}" for name in types for prefix in "BI")], own=False)

    def settings(self) -> Json:
        return {"tags": self.decoder.tags, "own": self.own}

    @classmethod
    def restore(cls, settings: Json) -> Self:
        return cls(**settings)

    def use(self, preprocessor: Preprocessor) -> None:
        assert isinstance(preprocessor, Windows)
        self.windows = preprocessor

    def targets(self, labels: Labels, items: Items = ()) -> Ragged:
        texts = self.windows.prepared(items)
        tags = [self._tags(label) for label in labels]
        unknown = sorted({split_tag(tag)[1] for each in tags for tag in each} - self.decoder.types.keys())
        marks = [self._aligned(text, each) for text, each in zip(texts, tags, strict=True)]
        if unknown:
            warn(f"These are not types of this model, and count as missed: {unknown[:8]}.")
        if strays := _strays(tags):
            warn(f"In {strays} texts an I- or E- tag follows no tag of its type. It begins an entity, as in seqeval.")
        return self.windows.layout(texts).holding(torch.from_numpy(np.concatenate(marks)))

    def recognises(self, labels: Labels) -> bool:
        lists = (label for label in labels if isinstance(label, tuple) or not str(label).isdecimal())
        return any(all(split_tag(tag)[1] in self.decoder.types for tag in self._tags(label)) for label in lists)

    def answers(self, logits: Ragged) -> Ragged:
        marks: Ragged = as_tensors(self.decoder.marks(logits.numpy()))
        return marks

    def errors(self, logits: Ragged, targets: Ragged) -> Tensor:
        return 1 - f1(*self._counts(logits, targets).sum(2))

    def soft_targets(self, teacher: Tensor | None, targets: Tensor | None) -> Tensor:
        """Make the targets that exits learn. An own head teaches alone, as the labels may be in another scheme."""
        if teacher is not None:
            return teacher.softmax(1)
        assert targets is not None
        types, begins, *_ = targets.T
        is_known = types < len(self.decoder.types)
        return F.one_hot((2 * types - begins).clamp(min=0) * is_known, self.decoder.width).float()

    def training_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), targets, reduction="none")

    def features(self, logits: Ragged) -> Tensor:
        doubt, inside = self._chances(logits.values)
        rows = torch.from_numpy(logits.rows)
        nothing = torch.zeros(int(logits.opens.sum()))
        greatest = nothing.scatter_reduce(0, rows, doubt, "amax")
        return _sums(nothing.index_add(0, rows, doubt), greatest, nothing.index_add(0, rows, inside))

    def running(self, policy: Policy) -> Policy:
        return Observing(policy, self._observed, WORD_MASK)

    def policies(self, exits: int) -> list[Policy]:
        return [CostAwareTags(0.1, [1.0] * exits)]

    def families(self, trace: JointTrace) -> list[Family]:
        last = trace.logits[-1]
        wanted = self.answers(last)
        changes = torch.stack([self.errors(each, wanted) for each in trace.logits], 1)
        learned = CostAwareTags.fit(Trace(changes[last.owners[last.opens]], trace.features, trace.costs))
        return [Family.of_prices(each, trace) for each in (learned, learned.expecting_exits())]

    def groups(self, targets: Ragged, labelled: bool) -> Groups:
        spans = spans_in(targets.numpy())
        members = torch.zeros(len(targets), len(self.decoder.types) + 1, dtype=torch.bool)
        members[targets.owners[spans.first], spans.type] = True
        title = "type of entity" if labelled else "the reference's type of entity"
        return Groups.of_members(title, list(self.decoder.types)[1:], members[:, 1:-1])

    def check_reference(self, logits: Ragged, labels: Labels, items: Items = ()) -> list[str]:
        found = self.figures(logits, self.targets(labels, items))["corpus_f1"]
        self._refuse_renumbered(logits, labels, items)
        if found >= WEAK:
            return []
        return [f"The reference finds hardly any entity: its F1 over all texts is {found:.1%}. Check the tags."]

    def figures(self, logits: Ragged, targets: Ragged) -> dict[str, float]:
        return {"corpus_f1": float(f1(*self._counts(logits, targets).sum((1, 2))))}

    def class_scores(self, logits: Ragged, targets: Ragged) -> list[ClassScore]:
        counts = self._counts(logits, targets).sum(1)
        return list(map(ClassScore, self.decoder.types, counts[2].tolist(), f1(*counts).tolist()))[1:]

    def _counts(self, logits: Ragged, targets: Ragged) -> Tensor:
        """Count the entities that are right, given and wanted, for each text and type: (3, samples, types + 1)."""
        given = spans_in(as_given(self.decoder.marks(logits.numpy()), targets.values[:, 3].numpy() == 1))
        wanted = spans_in(targets.numpy())
        width = len(self.decoder.types) + 1
        ours, theirs = (logits.owners[spans.first] * width + spans.type for spans in (given, wanted))
        counts = [
            np.bincount(cells, minlength=len(logits) * width) for cells in (ours[shared(given, wanted)], ours, theirs)
        ]
        return torch.from_numpy(np.stack(counts)).view(3, len(logits), width)

    def _tags(self, label: object) -> list[str]:
        """Give the tags by their names. A number stands for one of the model's own tags."""
        names = dict(enumerate(self.decoder.tags if self.own else ()))
        return [names.get(int(tag), tag) if tag.isdecimal() else tag for tag in map(str, parts_of(label, None))]

    def _aligned(self, text: Words, tags: Sequence[str]) -> Indices:
        """Mark the tokenizer's words (words, 4), each as a part of the user's word in which it ends."""
        given = text.text.split()
        if len(tags) != len(given) or any(map(str.isdecimal, tags)):
            raise HaltwiseError(
                f"Expected a tag such as O or B-PER for each of the {len(given)} words of {text.text[:60]!r}, but got "
                f"{list(tags[:12])}. Mend them or, if these labels are no tags, pass --no-labels."
            )
        spans = spans_in(Ragged.of_rows([[len(tags)] if tags else []]).holding(marks_of(tags, self.decoder.types)))
        entity = np.zeros(len(tags), np.int64)
        for number, (first, last) in enumerate(zip(spans.first, spans.last, strict=True), 1):
            entity[first : last + 1] = number
        entity = np.append(entity, 0)[_given_words(text)]
        begins = entity != np.append(0, entity[:-1])
        joined = np.array(text.joined, np.int64)
        return np.stack([np.append(0, spans.type)[entity], begins, np.zeros_like(entity), joined], 1)

    def _refuse_renumbered(self, logits: Ragged, labels: Labels, items: Items) -> None:
        """Refuse numbers that go with other tags of the model's than those at their places."""
        pairs = Counter[tuple[int, int]]()
        for row, (label, text) in enumerate(zip(labels, self.windows.prepared(items), strict=True)):
            tags = list(map(str, parts_of(label, None)))
            answers = logits.values[logits.starts[row] : logits.starts[row + 1]].argmax(1)
            for word, first in zip(*np.unique(_given_words(text), return_index=True), strict=True):
                if word >= 0 and tags[word].isdecimal():
                    pairs[int(tags[word]), int(answers[first])] += 1
        counts = np.zeros((self.decoder.width, self.decoder.width))
        for place, count in pairs.items():
            counts[place] = count
        # A weak model misses entities or merges two types, but does not give one tag just where the data give another.
        matches = (counts > 1) & (2 * counts > counts.sum(0)) & (2 * counts > counts.sum(1, keepdims=True))
        np.fill_diagonal(matches, False)
        hits = counts[matches].sum()
        if hits >= RENUMBERED_WORDS or 2 * hits > counts.sum() - counts.sum(1).max():
            names = self.decoder.tags
            moves = [f"{number} for {names[tag]}, not {names[number]}" for number, tag in np.argwhere(matches)]
            raise HaltwiseError(
                f"Expected tags numbered in the model's order, but the order differs: going by its answers, the data "
                f"say {'; '.join(moves[:8])}. Write the tags' names into the data."
            )

    def _chances(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the chances that each word's tag is not the likeliest one, and that the word is in an entity."""
        p = logits.softmax(-1, dtype=torch.float32)
        outside = [p[..., tag] for tag, kind in enumerate(self.decoder.tag_marks[:, 0]) if kind == 0]
        return 1 - p.amax(-1), 1 - sum(outside, torch.zeros_like(p[..., 0]))

    def _observed(self, logits: Tensor, mask: Tensor) -> Tensor:
        """Sum up logits (rows, length, tags) into the `features` that a policy reads."""
        doubt, inside = (each.where(mask == 1, 0) for each in self._chances(logits))
        return _sums(doubt.sum(1), doubt.amax(1), inside.sum(1))


def _given_words(text: Words) -> Indices:
    """Find the word of `text.split()` in which each of the tokenizer's words ends, or -1 before the first."""
    starts = [word.start() for word in re.finditer(r"\S+", text.text)]
    return np.searchsorted(starts, [end for _, end in text.spans]) - 1


def _sums(doubt: Tensor, greatest: Tensor, inside: Tensor) -> Tensor:
    return torch.stack([doubt + SMALL, greatest + SMALL, inside + 0.1], 1).log()


def _strays(texts: Sequence[Sequence[str]]) -> int:
    """Count the `texts` that continue an entity that has not begun. IOB1 does so by design, and begins few with B-."""
    counts = []
    begun = 0
    for tags in texts:
        parts = [split_tag(tag) for tag in (OUTSIDE, *tags)]
        fresh = [prefix for (_, before), (prefix, name) in pairwise(parts) if name != before]
        counts.append(sum(map(fresh.count, "IME")))
        begun += fresh.count("B") + fresh.count("S")
    return int(np.count_nonzero(counts)) if begun else 0
