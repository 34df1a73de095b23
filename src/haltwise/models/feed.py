"""Samples as batches that are ready for one model: encoded, named, and of its type on its device."""

import math
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from haltwise.core.staged import take_rows
from haltwise.data.samples import Samples
from haltwise.inference.entities import Windows
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning, first_line
from haltwise.inference.pixels import ImageProcessor, PixelPreprocessor
from haltwise.inference.preprocessing import (
    Batch,
    Items,
    Preprocessor,
    Settings,
    TextPreprocessor,
    at_positions,
    in_windows,
)
from haltwise.inference.progress import track
from haltwise.inference.ragged import PerSample, Ragged, laid_out, values_of
from haltwise.inference.ranking import Candidates
from haltwise.models.cut import difference
from haltwise.models.inputs import Inputs, float_type, name_inputs, positional_names
from haltwise.models.zero_shot import passes_in

T = TypeVar("T")

BATCH = 32
#: How many samples batches are compared with single inputs on, and how many those are chosen from.
COMPARED = 8
COMPARED_FROM = 128
#: Checks and exports need a batch of so many rows.
FEWEST_COMPARED = 3
#: An accelerator runs about this many tokens in the time that it takes to launch a batch.
SPARE_ON_ACCELERATOR = 4096
#: In training, texts are sorted by length among this many.
SHUFFLED = 512


class Rows(Preprocessor):
    """Tensors that are the model's inputs already. Nothing is padded: only rows of one shape share a batch."""

    kind = "rows"
    takes = "tensor"

    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        waiting: defaultdict[tuple[torch.Size, ...], dict[int, object]] = defaultdict(dict)
        for index, item in enumerate(items):
            shapes = tuple(tensor.shape for tensor in tree_leaves(item))
            waiting[shapes][index] = item
            if len(waiting[shapes]) == size:
                yield self._stacked(waiting.pop(shapes))
        yield from map(self._stacked, waiting.values())

    @staticmethod
    def _stacked(rows: Mapping[int, object]) -> Batch:
        def scaled(tensor: Tensor) -> Tensor:
            return tensor / 255 if tensor.dtype == torch.uint8 and tensor.ndim > 2 else tensor

        return list(rows), tree_map(scaled, default_collate(list(rows.values())))


def load_preprocessor(settings: Settings, folder: Path) -> Preprocessor:
    """Rebuild the preprocessor that gave these `settings` and wrote `folder`."""
    kinds: list[type[Preprocessor]] = [TextPreprocessor, Windows, Candidates, ImageProcessor, PixelPreprocessor, Rows]
    options = dict(settings)
    name = options.pop("kind")
    return next(kind for kind in kinds if kind.kind == name).read(folder, options)


def holds_pixels(samples: Samples) -> bool:
    first = samples.items[0]
    return samples.kind == "image" or (
        isinstance(first, Tensor) and first.dtype == torch.uint8 and first.ndim in (2, 3)
    )


@dataclass(frozen=True)
class Feed:
    preprocessor: Preprocessor
    names: list[str]
    device: torch.device
    dtype: torch.dtype
    #: The submodule that is fed, such as the encoder of a larger model; "" for the whole model.
    part: str = ""
    #: How many rows the model makes of each that it is fed: one for every label of a zero-shot classifier.
    passes: int = 1

    @classmethod
    def of(cls, model: nn.Module, preprocessor: Preprocessor, device: torch.device, part: str = "") -> "Feed":
        fed = model.get_submodule(part)
        return cls(preprocessor, positional_names(fed), device, float_type(fed), part, passes_in(fed))

    def rows_within(self, passes: int, fewest: int = 1) -> int:
        """Count the rows that so many `passes` of the model answer, or else the `fewest` that will do."""
        return max(passes // self.passes, fewest)

    def __post_init__(self) -> None:
        if isinstance(self.preprocessor, TextPreprocessor) and self.device.type != "cpu":
            self.preprocessor.spare = SPARE_ON_ACCELERATOR

    def place(self, inputs: object) -> Inputs:
        """Turn a tensor or NumPy array, or a tuple or mapping of them, into the model's named inputs."""
        named = name_inputs(inputs, self.names)
        if not all(name in named for name in self.preprocessor.context):
            named |= name_inputs(self.preprocessor.default_context(named) | named, [])
        if self.names[:1] == ["inputs"] and self.preprocessor.takes != "tensor":  # As Perceiver calls them.
            named = {"inputs" if name in ("input_ids", "pixel_values") else name: named[name] for name in named}
        return {name: self._placed(value) for name, value in named.items()}

    def _placed(self, value: Tensor) -> Tensor:
        dtype = self.dtype if value.is_floating_point() else value.dtype
        return value if value.dtype == dtype and value.device == self.device else value.to(self.device, dtype)

    def batches(self, samples: Samples, size: int, sort: bool = True) -> Iterator[tuple[list[int], Inputs]]:
        """Yield each batch with its positions among those of `samples`. Texts of like length go together if `sort`."""
        batches = partial(self.preprocessor_for(samples).batches, sort=sort)
        return ((places, self.place(inputs)) for places, inputs in in_windows(batches, samples.items, size))

    def layout(self, samples: Samples) -> Ragged | None:
        return self.preprocessor_for(samples).layout(samples.items)

    def rows_per_sample(self, samples: Samples) -> float:
        layout = self.layout(samples.take(range(min(len(samples), 64))))
        return 1.0 if layout is None else max(float(layout.opens.sum()) / len(layout), 1.0)

    def served(self, samples: Samples, size: int) -> list[Inputs]:
        """Make the batches that a policy decides on."""
        return [
            self.place(inputs) for _, inputs in in_windows(self.preprocessor_for(samples).served, samples.items, size)
        ]

    def typical_batch(self, samples: Samples, size: int) -> Inputs:
        """Make a batch of `size` rows that are about as large as the mean of the first `samples`' rows."""
        rows = size if holds_pixels(samples) else max(size, SHUFFLED)
        first = samples.take(range(min(math.ceil(rows / self.rows_per_sample(samples)), len(samples))))
        batches = [inputs for _, inputs in self.batches(first, BATCH)] or [self.example(samples)]
        values = [next(iter(batch.values())) for batch in batches]
        mean = sum(map(torch.numel, values)) / sum(map(len, values))
        nearest = min(range(len(batches)), key=lambda index: abs(values[index][0].numel() - mean))
        typical: Inputs = take_rows(batches[nearest], torch.arange(size, device=self.device) % len(values[nearest]))
        return typical

    def example(self, samples: Samples) -> Inputs:
        size = self.rows_within(COMPARED, FEWEST_COMPARED)
        for start in range(0, len(samples), size):
            for _, inputs in self.batches(samples.take(range(len(samples))[start : start + size]), size, sort=False):
                return inputs
        raise HaltwiseError("Expected something for the model to read, but every input is empty. Check the data.")

    def preprocessor_for(self, samples: Samples) -> Preprocessor:
        fitted = self.preprocessor.takes
        # For a model of images, a text is the name of a file.
        if samples.kind == fitted or (fitted == "image" and (samples.kind == "text" or holds_pixels(samples))):
            return self.preprocessor
        if samples.kind == "tensor":
            return Rows()
        raise HaltwiseError(f"This model was fitted on {fitted}s, but these data are {samples.kind}s. Pass {fitted}s.")


@dataclass(frozen=True)
class Epoch:
    """Shuffled batches of (inputs, targets), each of texts of like length."""

    feed: Feed
    samples: Samples
    targets: PerSample
    batch_size: int

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor]]:
        for chosen in torch.randperm(len(self.samples)).split(SHUFFLED):
            batches = list(self.feed.batches(self.samples.take(chosen), self.batch_size))
            random.shuffle(batches)
            targets = values_of(self.targets[chosen])
            for places, inputs in batches:
                if len(places) > 1:  # A lone row would break batch normalisation.
                    yield inputs, targets[places]


@torch.no_grad()
def collect(
    compute: Callable[[Inputs], Iterable[Tensor]], feed: Feed, samples: Samples, description: str
) -> list[PerSample]:
    """Run `compute` on all `samples`, and gather each of its (rows, ..., width) tensors in the samples' order."""
    layout = feed.layout(samples)
    rows, positions = (len(samples),) * 2 if layout is None else (int(layout.opens.sum()), len(layout.values))
    if not positions:
        feed.example(samples)
    columns: list[Tensor] = []
    size = feed.rows_within(BATCH)
    for places, inputs in track(feed.batches(samples, size), description, -(-rows // size)):
        for t, values in enumerate(compute(inputs)):
            if t == len(columns):
                columns.append(torch.empty(positions, values.shape[-1]))
            columns[t][places] = at_positions(values, inputs).float().cpu()
    return [laid_out(column, layout) for column in columns]


def answer(model: Callable[[Inputs], T], batch: Inputs, example: Inputs) -> T:
    """Run `model` on a batch. If it fails, the error sets the batch beside the `example` that it was fitted on."""
    try:
        return model(batch)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, TypeError, ValueError, HaltwiseError) as error:
        raise HaltwiseError(
            f"The model failed on {_shapes(batch)} with {first_line(error.__cause__ or error)}. It was fitted on "
            f"inputs like {_shapes(example)}: check the names and shapes, and cut over-long sequences."
        ) from error


def _shapes(inputs: Inputs) -> str:
    return ", ".join(f"{name} {tuple(value.shape)} {value.dtype}" for name, value in inputs.items())


def _compared(samples: Samples, count: int) -> Samples:
    """Pick `count` samples. Texts get a short one among them, so that there is padding whatever their lengths."""
    if samples.kind != "text":
        return samples.take(range(min(len(samples), count)))
    texts = sorted(samples.items, key=lambda item: len(str(item)), reverse=True)
    short = "It is a test" if isinstance(texts[0], str) else ("It is", "a test")
    return Samples("text", [*texts[:: -(-len(texts) // count)][: count - 1], short])


@torch.no_grad()
def batching_error(
    batched: Callable[[Inputs], Tensor], single: Callable[[Inputs], Tensor], feed: Feed, samples: Samples
) -> float:
    """Measure the `difference` between the outputs for our batches and for each sample as its owner prepares it."""
    preprocessor, items = feed.preprocessor_for(samples).plain(samples.items[:COMPARED_FROM])
    samples = _compared(Samples(samples.kind, items), feed.rows_within(COMPARED, FEWEST_COMPARED))
    expected = []
    found = []
    # That texts are cut is said when the data themselves are read.
    with warnings.catch_warnings(action="ignore", category=HaltwiseWarning):
        batches = [(rows, feed.place(each)) for rows, each in preprocessor.batches(samples.items, COMPARED)]
    for rows, inputs in batches:
        for index, output in enumerate(batched(inputs)):
            alone = single(feed.place(preprocessor.alone(samples.items[rows[index]])))[0]
            if len(alone) < len(output) and "attention_mask" in inputs:  # A feature for each token, padding included.
                output = output[inputs["attention_mask"][index] == 1]
            found.append(output.flatten())
            expected.append(alone.flatten())
    return difference(torch.cat(expected), torch.cat(found))
