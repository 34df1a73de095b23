"""The user's model with its exits and its preprocessing: attached, checked, saved and restored."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from haltwise.core.staged import take_rows
from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import Settings
from haltwise.inference.progress import log
from haltwise.models.attached import Attached, attach
from haltwise.models.blocks import find_taps
from haltwise.models.feed import Feed, collect, load_preprocessor
from haltwise.models.heads import pooled_width
from haltwise.models.inputs import Inputs, call, device_of, main_tensor
from haltwise.models.networks import BUILT_IN
from haltwise.models.preprocessors import choose_preprocessor
from haltwise.models.sources import Source, restore_source

#: A head's hidden layer is the widest that keeps it within a share of the model's work, and a size that trains fast.
HIDDEN_WIDTHS = (256, 128, 64, 32)
HEAD_SHARE = 0.02
HEAD_WEIGHTS = 850_000
#: How far the saved outputs may move, as they do between a CPU and a GPU.
ROUNDING = 0.02


def open_feed(
    source: Source, samples: Samples, tokenizer: object, image_size: int | None, device: torch.device
) -> Feed:
    """Move the model to `device`, and work out how it wants `samples` prepared."""
    return Feed.of(source.model.to(device), choose_preprocessor(source, samples, tokenizer, image_size), device)


def own_width(source: Source, feed: Feed, samples: Samples, blocks: Sequence[str] | None) -> int | None:
    """How many logits the model's own head gives, or None if it has no head."""
    output = find_taps(source.model, feed.example(samples), blocks)[-1]
    return None if source.headless or output.kind != "vector" else output.shape[0]


def own_outputs(source: Source, feed: Feed, samples: Samples) -> Tensor:
    """The plain model's outputs (samples, width), on the CPU."""
    return collect(lambda inputs: [_output(source.model, inputs)], feed, samples, "Running the model")[0]


@dataclass
class Backbone:
    source: Source
    feed: Feed
    #: The unchanged model, with its exits.
    attached: Attached
    #: A synthetic batch, from which the stages are exported and with which `restore` checks them.
    example: Inputs
    #: A fine-tuned copy of `attached`, if there is one.
    tuned: Attached | None = None

    @classmethod
    def attach(
        cls, source: Source, feed: Feed, samples: Samples, outputs: int, new_head: bool, blocks: Sequence[str] | None
    ) -> "Backbone":
        """Give the model untrained exits of `outputs` logits each, the last one too if `new_head`, or refuse it."""
        example = feed.example(samples)
        taps = find_taps(source.model, example, blocks)
        widest = max(pooled_width(tap) for tap in taps[:-1])
        allowed = min(HEAD_SHARE * taps[-1].work, HEAD_WEIGHTS)
        hidden = next((width for width in HIDDEN_WIDTHS if width * widest <= allowed and width >= outputs), 0)
        attached = _attach_logits(source.model, example, outputs if new_head else None, blocks, hidden)
        attached.cut_for(example)
        if attached.couples_rows:
            raise HaltwiseError(
                f"{type(source.model).__name__} answers a row differently alone and in a batch, so no certificate can "
                "hold. Look for batch statistics, dropout that stays on in eval mode, or a branch on the batch size."
            )
        return cls(source, feed, attached, synthetic(attached, example, rows=3))

    def synthetic(self, rows: int) -> Inputs:
        """A batch of `rows` rows like the example."""
        return synthetic(self.attached, self.example, rows)

    def state(self) -> tuple[Settings, dict[str, dict[str, Tensor]]]:
        """The settings, and the tensors of each part. The preprocessor writes its own files."""
        settings = {
            "base": self.source.state(),
            "preprocessing": self.feed.preprocessor.settings(),
            "blocks": self.attached.blocks,
            "hidden": self.attached.hidden,
            "inputs": list(self.example),
        }
        parts = {
            "base": self.source.model.state_dict() if self.source.name in BUILT_IN else {},
            "heads": self.attached.heads.state_dict(),
            "tuned": {} if self.tuned is None else self.tuned.state_dict(),
            "probe": self.example,
            "expected": {"outputs": self._example_outputs()},
        }
        return settings, parts

    @classmethod
    def restore(
        cls,
        settings: Settings,
        tensors: Mapping[str, Tensor],
        preprocessor_folder: Path,
        model: nn.Module | str | Path | None,
        device: torch.device,
        new_head_outputs: int | None,
    ) -> "Backbone":
        """From `state`, with each tensor named "part.name". It refuses a model that is not the saved one."""
        source = restore_source(settings["base"], model, _part(tensors, "base."))
        preprocessor = load_preprocessor(settings["preprocessing"], preprocessor_folder)
        feed = Feed.of(source.model.to(device), preprocessor, device)
        example = feed.place({name: tensors[f"probe.{name}"] for name in settings["inputs"]})
        attached = _attach_logits(source.model, example, new_head_outputs, settings["blocks"], settings["hidden"])
        _load_weights(attached.heads, _part(tensors, "heads."))
        backbone = cls(source, feed, attached.eval(), example)
        if tuned := _part(tensors, "tuned."):
            backbone.tuned = trainable_copy(attached).to(feed.dtype)
            _load_weights(backbone.tuned, tuned)

        expected = tensors["expected.outputs"]
        if not (backbone._example_outputs() - expected).norm() <= ROUNDING * expected.norm():
            raise HaltwiseError(
                f"{settings['base']['class']} has the saved weights but gives other outputs than when it was saved, so "
                "the certificate does not hold. Use the model's code and library version of that time, or fit again."
            )
        return backbone

    @torch.no_grad()
    def _example_outputs(self) -> Tensor:
        exiting = self.attached if self.tuned is None else self.tuned
        return torch.stack(exiting(self.example)).float().cpu()


def trainable_copy(attached: Attached) -> Attached:
    """In float32, since small steps vanish in half precision."""
    return deepcopy(attached).float().requires_grad_(True)


def synthetic(attached: Attached, example: Inputs, rows: int) -> Inputs:
    """A batch shaped, padded and scaled like `example` but with none of its content, and so fit to be saved."""
    like = take_rows(attached.three_rows(example), torch.arange(rows, device=device_of(example)) % 3)
    seeded = torch.Generator().manual_seed(0)
    mask = attached.padding.mask(like) if attached.padding else None
    batch = {}
    for name, value in like.items():
        low, high = float(value.min()), float(value.max())
        noise = torch.rand(value.shape, generator=seeded).to(value.device)
        made = (low + noise * (high - low + (not value.is_floating_point()))).clamp(max=high).to(value.dtype)
        if mask is not None and value.shape == mask.shape:
            made = made.where(mask, value)
        batch[name] = value if "mask" in name.lower() else made
    return batch


def _attach_logits(
    model: nn.Module, example: Inputs, outputs: int | None, blocks: Sequence[str] | None, hidden: int
) -> Attached:
    """`attach`, with logits at every exit even if the model ends in a softmax."""
    attached = attach(model, example, outputs, blocks=blocks, hidden=hidden)
    own = _output(model, example).float()
    if own.ndim == 2 and own.shape[1] > 1 and own.min() >= 0 and (own.sum(1) - 1).abs().max() < 1e-3:
        log.info("The model returns probabilities. The fitted one returns their logarithms, as its exits give logits.")
        attached.taps[-1] = replace(attached.taps[-1], logarithm=True)
    return attached


@torch.no_grad()
def _output(model: nn.Module, inputs: Inputs) -> Tensor:
    return cast(Tensor, main_tensor(call(model, inputs)))


def _part(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise HaltwiseError(f"The saved weights do not fit the model: {' '.join(str(error).split())[:400]}") from error
    module.eval().requires_grad_(False)
