"""What every reader returns: inputs of one kind, with their labels and the columns to write back."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, SupportsIndex

import numpy as np
import torch
from PIL import Image

from haltwise.inference.images import Packed

Kind = Literal["text", "image", "tensor"]
Labels = Sequence[str] | Sequence[int] | Sequence[float]
Need = Literal["required", "optional", "ignored"]
Role = Literal["train", "validation", "test"]

#: The names that people give to the splits of a data set.
ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Lazy(Sequence[Any]):
    """`fetch(i)` for each of `indices`, worked out when asked for and never kept."""

    def __init__(self, fetch: Callable[[int], Any], indices: Sequence[int]) -> None:
        self.fetch, self.indices = fetch, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Lazy(self.fetch, self.indices[index])
        return self.fetch(self.indices[index])

    def __iter__(self) -> Iterator[Any]:
        # The inherited loop would take an IndexError inside `fetch` for the end of the data.
        return map(self.fetch, self.indices)


@dataclass(frozen=True)
class Samples:
    """Inputs in their source's order.

    An item is a text or a pair of texts; an image's path or a PIL image; or one row, with no batch axis, as a tensor,
    a tuple of tensors (positional inputs) or a dict of tensors (keyword inputs). Rows may differ in length.
    """

    kind: Kind
    items: Sequence[Any]
    labels: Labels | None = None
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.items)

    def take(self, indices: Iterable[SupportsIndex]) -> "Samples":
        """The samples at `indices`, in that order. No input is loaded or copied."""
        chosen = [int(index) for index in indices]

        def pick(values: Sequence[Any]) -> list[Any]:
            return [values[index] for index in chosen]

        labels = None if self.labels is None else pick(self.labels)
        columns = {name: pick(values) for name, values in self.columns.items()}
        return Samples(self.kind, Lazy(self.items.__getitem__, chosen), labels, columns)

    def hashes(self) -> list[bytes]:
        """A digest of each item's content, equal for duplicates."""
        return [_digest(item) for item in self.items]


def _digest(item: Any) -> bytes:
    if isinstance(item, str):
        content = item.encode(errors="surrogatepass")
    elif isinstance(item, Path | Packed):
        content = item.content if isinstance(item, Packed) else item.read_bytes()
    elif isinstance(item, Image.Image):
        content = f"{item.mode}{item.size}{item.getpalette()}".encode() + item.tobytes()
    elif isinstance(item, np.ndarray):
        content = f"{item.dtype}{item.shape}".encode() + item.tobytes()
    elif isinstance(item, torch.Tensor):
        # Bytes, as NumPy has no bfloat16; a fresh tensor, as viewing bytes needs a stride of 1.
        raw = torch.empty(item.numel(), dtype=item.dtype).copy_(item.detach().flatten()).view(torch.uint8)
        content = f"{item.dtype}{item.shape}".encode() + raw.numpy().tobytes()
    else:
        content = b"".join(map(_digest, sorted(item.items()) if isinstance(item, Mapping) else item))
    return hashlib.blake2b(content, digest_size=16).digest()
