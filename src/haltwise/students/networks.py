"""The cheap models that answer before the user's. Each takes that model's inputs.

The networks are our own, so that a saved student does not depend on the names in another library.
"""

import warnings
from abc import ABC, abstractmethod
from copy import deepcopy
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.inference.errors import HaltwiseWarning
from haltwise.inference.preprocessing import WORD_MASK, Settings
from haltwise.models.attached import Attached
from haltwise.models.backbone import Backbone, with_heads
from haltwise.models.blocks import Pooling, Tap, find_taps
from haltwise.models.heads import Head
from haltwise.models.inputs import Inputs, call
from haltwise.models.packing import Packing
from haltwise.models.preprocessors import allow_image_size
from haltwise.students import mobilenet
from haltwise.students.pretrained import MOBILENET

#: Pairs of tokens share this many vectors, by a hash. It is a prime, as is the factor that mixes the two ids.
PAIRS = 32_749
MIXER = 7919
TOKEN_DROPOUT = 0.15
HIDDEN = 256


class Student(nn.Module, ABC):
    #: The name under which it is saved.
    kind: ClassVar[str]
    #: Whether its heads alone learn from the data, and whether it then goes on to learn from views of the images.
    is_frozen: ClassVar[bool] = False
    learns_from_views: ClassVar[bool] = False
    #: Whether it is so quick to train and to run that it is always tried.
    is_cheap: ClassVar[bool] = True
    #: What rebuilds it.
    arguments: Settings

    @abstractmethod
    def with_exits(self, backbone: Backbone, outputs: int) -> Attached:
        """Attach untrained heads of `outputs` logits each."""

    @abstractmethod
    def exit_name(self, tap: Tap) -> str: ...

    def origin(self) -> str | None:
        """Name the pretrained model that its weights started from, if that is not the user's own."""
        return self.arguments.get("origin")

    def learning_part(self) -> nn.Module:
        """Give the part of the network whose weights training changes."""
        return self

    def own_weights(self) -> dict[str, Tensor]:
        """Give the weights that the user's model does not hold."""
        return self.state_dict()

    def _with_one_exit(self, backbone: Backbone, width: int, outputs: int, hidden: int) -> Attached:
        """Attach one head to a network that gives features (rows, width)."""
        tap = Tap("", "vector", (width,), batch_axis=0, channels_last=True, work=0)
        return Attached(self, [tap], [Head(tap, outputs, hidden)], backbone.example)


class NGrams(Student):
    """A student that pools, by mean and maximum, a vector for each token and for each pair of neighbouring tokens."""

    kind = "n-grams"

    def __init__(self, vocabulary: int, width: int, origin: str | None = None) -> None:
        super().__init__()
        self.arguments = {"vocabulary": vocabulary, "width": width, "origin": origin}
        self.tokens = nn.Embedding(vocabulary, width)
        self.pairs = nn.Embedding(PAIRS, width)
        nn.init.zeros_(self.pairs.weight)
        #: The dropout of the pooled features, in training.
        self.dropout = 0.0

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **others: Tensor) -> Tensor:
        """Turn ids (rows, length) into features (rows, 2 * width)."""
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        previous = F.pad(input_ids * real, (1, -1))
        pairs = (previous * MIXER + input_ids) % PAIRS
        vectors = F.embedding(input_ids, self.tokens.weight, sparse=self.training)
        vectors = vectors + F.embedding(pairs, self.pairs.weight, sparse=self.training)
        weights = real[..., None].to(vectors.dtype)
        if self.training:
            weights = weights * (torch.rand_like(weights) > TOKEN_DROPOUT)
        vectors = vectors * weights
        mean = vectors.sum(1) / weights.sum(1).clamp(min=1)
        # Without the floor at zero, padding would change the maximum.
        pooled = torch.cat([mean, vectors.amax(1).relu()], dim=1)
        return F.dropout(pooled, self.dropout) if self.training else pooled

    def with_exits(self, backbone: Backbone, outputs: int) -> Attached:
        return self._with_one_exit(backbone, 2 * self.tokens.embedding_dim, outputs, HIDDEN)

    def exit_name(self, tap: Tap) -> str:
        return "student: n-grams"


class Encoder(Student):
    """A transformer laid out as BERT is. `origin` names the pretrained one that it started from."""

    kind = "encoder"
    is_cheap = False

    def __init__(
        self, origin: str, vocabulary: int, positions: int, width: int, heads: int, inner: int, depth: int, eps: float
    ) -> None:
        super().__init__()
        self.arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(positions, width)
        self.types = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, eps)
        self.layers = nn.ModuleList(_Layer(width, heads, inner, eps) for _ in range(depth))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        packing: Packing | None = None,
        **others: Tensor,
    ) -> Tensor:
        """Turn ids (rows, length), padded on either side, into features (rows, length, width)."""
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids.clamp(max=1)
        positions = real.long().cumsum(1) - 1 if packing is None else packing.positions[None]
        positions = positions.clamp(0, self.positions.num_embeddings - 1)
        values: Tensor = self.norm(self.tokens(input_ids) + self.types(types) + self.positions(positions))
        visible = real.bool()[:, None, None]
        for layer in self.layers:
            values = layer(values, packing or visible)
        return values

    def with_exits(self, backbone: Backbone, outputs: int) -> Attached:
        shape = (backbone.example["input_ids"].shape[1], self.tokens.embedding_dim)
        paths = [*(f"layers.{index}" for index in range(len(self.layers) - 1)), ""]
        pooling: Pooling = "none" if WORD_MASK in backbone.example else "first"
        taps = [
            Tap(path, "tokens", shape, batch_axis=0, channels_last=True, work=index, pooling=pooling)
            for index, path in enumerate(paths)
        ]
        return Attached(self, taps, [Head(tap, outputs) for tap in taps], backbone.example)

    def exit_name(self, tap: Tap) -> str:
        return f"student: layer {tap.work + 1} of {len(self.layers)}"


class _Layer(nn.Module):
    """One transformer layer.

    Its weights are in the order of those of BERT, RoBERTa and DistilBERT, by which they are copied.
    """

    def __init__(self, width: int, heads: int, inner: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.mix = nn.Linear(width, width)
        self.first_norm = nn.LayerNorm(width, eps)
        self.widen = nn.Linear(width, inner)
        self.narrow = nn.Linear(inner, width)
        self.second_norm = nn.LayerNorm(width, eps)

    def forward(self, values: Tensor, visible: Tensor | Packing) -> Tensor:
        query, key, value = (
            part(values).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        attended = _attention(query, key, value, visible).transpose(1, 2).flatten(2)
        values = self.first_norm(values + self.mix(attended))
        output: Tensor = self.second_norm(values + self.narrow(F.gelu(self.widen(values))))
        return output


def _attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | Packing) -> Tensor:
    if isinstance(visible, Packing):
        return visible.attend(query, key, value)
    if query.requires_grad and query.is_cpu and query.dtype == torch.bfloat16:
        # On a CPU, this gradient takes several times longer in bfloat16 than in float32.
        with torch.autocast("cpu", enabled=False):
            return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), visible)
    return F.scaled_dot_product_attention(query, key, value, visible)


class MobileNet(Student):
    """A MobileNet student, which reads the one input of the user's model at `height` by `width`.

    `scale` and `shift` convert that input's colours to its own.
    """

    kind = "mobilenet"
    is_frozen = True
    learns_from_views = True
    scale: Tensor
    shift: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.arguments = {"height": height, "width": width}
        self.size = (height, width)
        self.layers = mobilenet.network()
        self.register_buffer("scale", torch.ones(3, 1, 1))
        self.register_buffer("shift", torch.zeros(3, 1, 1))

    def forward(self, *unnamed: Tensor, **named: Tensor) -> Tensor:
        [images] = [*unnamed, *named.values()]
        images = F.interpolate(images.to(self.scale.dtype), self.size, mode="bilinear")
        if self.training:  # Its gradients are quicker in this layout.
            images = images.contiguous(memory_format=torch.channels_last)
        features: Tensor = self.layers(images * self.scale + self.shift)
        return features

    def origin(self) -> str:
        return MOBILENET

    def learning_part(self) -> nn.Module:
        return self.layers[mobilenet.FIRST_TUNED :]

    def with_exits(self, backbone: Backbone, outputs: int) -> Attached:
        hidden = HIDDEN if outputs <= HIDDEN else 0
        return self._with_one_exit(backbone, mobilenet.FEATURES, outputs, hidden)

    def exit_name(self, tap: Tap) -> str:
        return "student: MobileNet"


class Downsized(Student):
    """A student that runs the user's own `model` on images that are shrunk to `height` by `width` first."""

    kind = "downsized"
    is_cheap = False
    is_frozen = True

    def __init__(self, model: nn.Module, height: int, width: int) -> None:
        super().__init__()
        self.arguments = {"height": height, "width": width}
        self.size = (height, width)
        # A copy with the same weights, since some models change themselves to suit the size of an image.
        self.model = deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
        self.training = model.training
        allow_image_size(self.model, width)

    def forward(self, **inputs: Tensor) -> object:
        return call(self.model, {name: F.interpolate(x, self.size, mode="bilinear") for name, x in inputs.items()})

    def with_exits(self, backbone: Backbone, outputs: int) -> Attached:
        """Attach heads where the user's model has them. If that keeps its own last head, so does this."""
        reference = backbone.attached
        taps = find_taps(self, backbone.example, [f"model.{path}" for path in reference.blocks])
        new_head = outputs if len(reference.heads) == reference.exits else None
        return with_heads(self, backbone.example, taps, new_head, reference.hidden, reference.taps[0].pooling)

    def exit_name(self, tap: Tap) -> str:
        return f"at {self.size[0]} x {self.size[1]}: {tap.path.removeprefix('model.') or 'output'}"

    def own_weights(self) -> dict[str, Tensor]:
        return {}


def network_of(student: Attached) -> Student:
    assert isinstance(student.model, Student)
    return student.model


def cuts_quietly(student: Attached, example: Inputs) -> bool:
    """Try to cut a student into stages, without the usual warning, which would seem to be about the user's model."""
    with warnings.catch_warnings(action="ignore", category=HaltwiseWarning):
        return student.eval().cut_for(example) is not None
