"""What an encoder learns from on a GPU: large batches of freshly edited texts, in a few shapes."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.core.capture import Capturer
from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.inference.preprocessing import WORD_MASK, TextPreprocessor
from haltwise.models.backbone import Backbone
from haltwise.models.inputs import Inputs
from haltwise.models.packing import MASK
from haltwise.runtimes.cuda.buckets import bucket
from haltwise.students.edits import edited
from haltwise.students.encoders import vocabulary_size
from haltwise.students.hidden import token_exits
from haltwise.students.teacher import Teacher
from haltwise.training.losses import Loss, per_exit

#: One process's part of a batch has at most so many rows and tokens, and costs the reference so many multiply-adds.
MOST_ROWS = 256
MOST_TOKENS = 2**14
MOST_WORK = 2.5e12
#: It leaves so many bytes of free memory for each token, since eager steps and the graphs' pool each take a share.
TOKEN_BYTES = 2**20
#: The device holds so many tokens of the texts, which are read so many rows at a time.
HELD_TOKENS = 2**24
CHUNK = 4096
#: Each text is drawn at most so often, and this share of the time it is not edited.
MOST_DRAWS = 256
UNEDITED = 0.25
#: The name under which the places of a batch's positions, among those of all texts, are held beside its inputs.
PLACES = "places"


class Lesson(NamedTuple):
    """A batch with the soft `targets` of all its rows, or of all a tagger's tokens, and the `weights` of those."""

    inputs: Inputs
    targets: Tensor
    weights: Tensor
    #: For each layer of the student, the reference's normalised states at the same share of its depth.
    hidden: list[Tensor]

    def losses(
        self, features: Sequence[Tensor], logits: Sequence[Tensor], projections: nn.ModuleList, loss: Loss
    ) -> Tensor:
        """Add up each exit's loss on the targets and the squared error of its projected features, as (1, exits)."""
        losses = (per_exit([each.flatten(0, -2) for each in logits], self.targets, loss) * self.weights[:, None]).sum(0)
        if self.hidden:
            found = zip(projections, features, self.hidden, strict=True)
            errors = torch.stack([(project(own).float() - wanted).square().mean(2) for project, own, wanted in found])
            real = self.inputs[MASK] != 0
            losses = losses + (errors * real).sum((1, 2)) / real.sum().clamp(min=1)
        return losses[None]


class TextStream:
    """Holds texts as tokens on the `teacher`'s device, and draws batches of them for all `processes`.

    The first positions have `known` soft targets, which may owe something to labels, and so stand where a text is not
    edited.
    """

    def __init__(self, backbone: Backbone, teacher: Teacher, known: Tensor, processes: Processes) -> None:
        self.teacher = teacher
        self.feed = replace(backbone.feed, device=torch.device("cpu"))
        self.preprocessor = cast(TextPreprocessor, self.feed.preprocessor)
        self.fill = {name: value or 0 for name, value in self.preprocessor.fill.items()}
        self.known = known.to(teacher.device)
        self.processes = processes
        self.exits = [t for t in token_exits(backbone.attached, backbone.example) if t <= teacher.reference]
        work = max(backbone.attached.taps[teacher.reference].work / backbone.example["input_ids"].shape[1], 1)
        room = min(processes.gather(Capturer.free_bytes(teacher.device)))
        self.tokens = int(min(MOST_TOKENS, MOST_WORK / work, room / TOKEN_BYTES))
        #: The texts of each padded length, and for each id whether it may be edited or brought in.
        self.buckets: dict[int, Inputs] = {}
        self.is_word = torch.zeros(0, dtype=torch.bool)
        #: How many rows it has drawn.
        self.drawn = 0

    @staticmethod
    def suits(backbone: Backbone) -> bool:
        """Check that the model answers alike however far its texts are padded on the right."""
        preprocessor = backbone.feed.preprocessor
        pads = isinstance(preprocessor, TextPreprocessor) and preprocessor.padding == "right"
        return pads and backbone.example.keys() >= {"input_ids", MASK}

    def read(self, texts: Samples, enough: Callable[[int], bool]) -> int:
        """Take in the first of the `texts`, until `enough` are done or there is no more room. Returns their number."""
        parts = defaultdict(list)
        size = math.ceil(CHUNK / self.feed.rows_per_sample(texts))
        done = positions = tokens = 0
        while done < len(texts) and not (done and (tokens >= HELD_TOKENS or enough(done))):
            chunk = texts.take(range(len(texts))[done : done + size])
            first = positions
            for places, inputs in self.feed.batches(chunk, MOST_ROWS):
                positions += len(places)
                for length, rows in self._by_length(inputs | {PLACES: _laid_out(inputs, first, places)}).items():
                    parts[length].append(rows)
                    tokens += rows[MASK].numel()
            done += len(chunk)
        device = self.teacher.device
        for length, own in parts.items():
            self.buckets[length] = {name: torch.cat([each[name] for each in own]).to(device) for name in own[0]}
        self.is_word = self._words().to(device)
        return done

    @property
    def steps(self) -> int:
        """The most training steps that the stream's texts are good for."""
        return math.ceil(MOST_DRAWS * sum(self._batches().values()))

    @property
    def is_plentiful(self) -> bool:
        """Whether the stream could have given twice as many rows as it has."""
        return 2 * self.drawn <= MOST_DRAWS * sum(len(rows[MASK]) for rows in self.buckets.values())

    def __call__(self, step: int) -> tuple[Inputs, Tensor]:
        """Draw a batch of one length, and the places of its positions. Every text is as likely as any other."""
        batches = self._batches()
        [length] = random.choices(list(batches), list(batches.values()))
        held = self.buckets[length]
        rows = torch.randint(len(held[MASK]), (self._rows(length),), device=self.teacher.device)
        self.drawn += len(rows)
        inputs = {name: values.index_select(0, rows) for name, values in held.items()}
        return inputs, inputs.pop(PLACES)

    def projections(self, layers: int, width: int) -> nn.ModuleList:
        """Make a map from each of a student's `layers` to the hidden states that it learns."""
        return nn.ModuleList(nn.Linear(width, self.teacher.model.taps[t].shape[-1]) for t in self._exits_for(layers))

    def lesson(self, inputs: Inputs, places: Tensor, layers: int) -> Lesson:
        """Edit a batch and have the teacher answer it, for a student of so many `layers`. This can be captured."""
        is_edited = torch.rand(len(places), device=places.device) >= UNEDITED
        inputs = edited(inputs, is_edited, self.is_word, self.fill)
        targets, features = self.teacher.teach(inputs, self._exits_for(layers))
        places = places.view(len(places), -1).masked_fill(is_edited[:, None], len(self.known)).flatten()
        is_known = (places < len(self.known)).view(-1, *[1] * (targets.ndim - 1))
        targets = self.known[places.clamp(max=len(self.known) - 1)].where(is_known, targets)
        counts = (inputs[WORD_MASK].flatten() if WORD_MASK in inputs else torch.ones_like(places)).float()
        weights = counts / counts.sum().clamp(min=1)
        return Lesson(inputs, targets, weights, [F.layer_norm(each, each.shape[-1:]) for each in features])

    def _exits_for(self, layers: int) -> list[int]:
        exits = self.exits
        return [exits[math.ceil((layer + 1) * len(exits) / layers) - 1] for layer in range(layers)] if exits else []

    def _rows(self, length: int) -> int:
        return min(max(self.tokens // length, 2), MOST_ROWS) * self.processes.size

    def _batches(self) -> dict[int, float]:
        """Count the batches that the texts of each length fill."""
        return {length: len(rows[MASK]) / self._rows(length) for length, rows in self.buckets.items()}

    def _by_length(self, inputs: Inputs) -> dict[int, Inputs]:
        """Sort the rows of a batch into buckets, and pad each to its bucket's length."""
        needed = inputs[MASK].sum(1).clamp(min=1).tolist()
        lengths = torch.tensor([max(min(bucket(each, 16, 2), self.preprocessor.max_length), each) for each in needed])

        def padded(name: str, length: int) -> Tensor:
            values = inputs[name][lengths == length]
            spare = length - values.shape[-1]
            return F.pad(values, (0, spare), value=self.fill.get(name, 0)) if values.ndim == 2 else values

        return {length: {name: padded(name, length) for name in inputs} for length in lengths.unique().tolist()}

    def _words(self) -> Tensor:
        """Mark the ordinary tokens. None lies past those of the texts, since a tokenizer may outgrow its model."""
        tokenizer = self.preprocessor.tokenizer
        last = max((int(rows["input_ids"].max()) for rows in self.buckets.values()), default=0)
        is_word = torch.arange(max(vocabulary_size(self.preprocessor), last + 1)) <= last
        is_word[[*{*tokenizer.all_special_ids} - {tokenizer.unk_token_id}, self.fill["input_ids"]]] = False
        return is_word


def _laid_out(inputs: Inputs, first: int, places: Sequence[int]) -> Tensor:
    """Put the `places`, counted from `first`, beside their rows, or beside the tokens that begin a tagger's words."""
    counted = first + torch.tensor(places, dtype=torch.long)
    return inputs[WORD_MASK].masked_scatter(inputs[WORD_MASK] == 1, counted) if WORD_MASK in inputs else counted
