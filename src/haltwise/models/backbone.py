"""The user's model with its exits and its preprocessing: attached, checked, saved and restored."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from haltwise.core.staged import take_rows
from haltwise.data.samples import Samples
from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.preprocessing import (
    CONTEXT,
    QUERY_INDEX,
    RETRIEVER_SCORE,
    WORD_MASK,
    Settings,
    TextPreprocessor,
)
from haltwise.inference.progress import log
from haltwise.inference.ragged import PerSample
from haltwise.inference.zero_shot import ZeroShot
from haltwise.models.attached import Attached
from haltwise.models.blocks import Pooling, Tap, find_taps
from haltwise.models.cut import difference, rounding
from haltwise.models.feed import Feed, batching_error, collect, load_preprocessor
from haltwise.models.heads import Head, pooled_width
from haltwise.models.huggingface import TAGGER, part_for, present_name, present_weights
from haltwise.models.inputs import Inputs, call, main_tensor
from haltwise.models.networks import BUILT_IN
from haltwise.models.preprocessors import (
    allow_image_size,
    check_preprocessor,
    choose_pooling,
    choose_preprocessor,
    own_pad_id,
    preprocess_fixed_items,
)
from haltwise.models.sources import Source, restore_source
from haltwise.models.zero_shot import ZeroShotSource

#: A head's hidden layer is the widest that keeps it within a share of the model's work, and a size that trains fast.
HIDDEN_WIDTHS = (256, 128, 64, 32)
HEAD_SHARE = 0.02
HEAD_WEIGHTS = 850_000
#: How far format 1 let the saved outputs move, as they do between a CPU and a GPU.
FORMAT_1_ROUNDING = 0.02
#: Inputs with these words in their names describe a batch's layout, not its content.
LAYOUT = ("mask", "token_type_ids", "position_ids", "spatial_shapes")


def open_feed(
    source: Source,
    samples: Samples,
    tokenizer: object,
    image_size: int | None,
    device: torch.device,
    for_texts: type[TextPreprocessor] = TextPreprocessor,
) -> Feed:
    """Move the model to `device`, and work out how it wants `samples` prepared."""
    if source.unread_head:
        raise HaltwiseError(
            f"{source.name} has a head that haltwise does not read ({source.unread_head}), and a new one would not be "
            "your model. In Python, pass fit a module that runs the body and the head and returns logits, with "
            "tokenizer=. For a new head, pass transformers.AutoModel.from_pretrained(NAME)."
        )
    source.move_to(device)
    preprocessor = choose_preprocessor(source, samples, tokenizer, image_size, for_texts)
    part = part_for(source.model, preprocessor.takes) if source.is_hugging_face and source.headless else ""
    feed = Feed.of(source.model, preprocessor, device, part)
    example = feed.example(samples)
    model = _set_up(source, feed, example)
    if isinstance(preprocessor, TextPreprocessor):
        _choose_padding(model, feed, preprocessor, samples)
    return feed


def own_width(source: Source, feed: Feed, samples: Samples, blocks: Sequence[str] | None) -> int | None:
    """Count the logits that the model's own head gives. Give None if it has no head."""
    if WORD_MASK in feed.preprocessor.context:
        return len(source.class_names) if source.class_names and TAGGER in type(source.model).__name__ else None
    if source.headless:
        return None
    output = find_taps(source.model, feed.example(samples), blocks)[-1]
    return output.shape[0] if output.kind == "vector" else None


def own_outputs(source: Source, feed: Feed, samples: Samples) -> PerSample:
    """Run the plain model on the samples, and gather its outputs (samples, width) on the CPU."""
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
        model = source.model.get_submodule(feed.part)
        example = feed.example(samples)
        taps = find_taps(model, example, blocks, replaces_head=new_head)
        pooling = choose_pooling(source, feed.preprocessor)
        answers = _check_tokens(taps, example) if pooling == "none" else 1
        widest = max((pooled_width(replace(tap, pooling=pooling)) for tap in taps[:-1]), default=0)
        allowed = min(HEAD_SHARE * taps[-1].work / answers, HEAD_WEIGHTS)
        hidden = next((width for width in HIDDEN_WIDTHS if width * widest <= allowed and width >= outputs), 0)
        attached = with_heads(model, example, taps, outputs if new_head else None, hidden, pooling)
        attached.cut_for(example)
        if attached.couples_rows:
            raise HaltwiseError(
                f"{type(model).__name__} answers a row differently alone and in a batch, so no certificate can hold. "
                "Look for batch statistics, dropout that stays on in eval mode, or a branch on the batch size."
            )
        _check_reference(attached, feed, samples)
        backbone = cls(source, feed, attached, example)
        backbone.example = backbone.synthetic(3)
        return backbone

    def synthetic(self, rows: int) -> Inputs:
        """Make a batch that is safe to save: shaped, padded and scaled like the example, without its content."""
        device = self.feed.device
        like = take_rows(self.attached.three_rows(self.example), torch.arange(rows, device=device) % 3)
        mask = self.attached.padding.mask(like) if self.attached.padding else None
        special = torch.tensor(self._special_ids(), dtype=torch.long, device=device)
        seeded = torch.Generator().manual_seed(0)
        batch = dict(like)
        for name, value in like.items():
            if any(word in name.lower() for word in LAYOUT) or (name in CONTEXT and name != RETRIEVER_SCORE):
                continue
            low = float(value.min())
            high = float(value.max())
            span = high - low if value.is_floating_point() else high - low + 1
            made = (low + span * torch.rand(value.shape, generator=seeded)).clamp(max=high).to(device, value.dtype)
            if name == "input_ids":
                # Special tokens stay where they are, and no others appear: a model may look for them, or count them.
                is_word = ~torch.isin(value, special)
                made = made.where(~torch.isin(made, special), (value * is_word).max()).where(is_word, value)
            batch[name] = made.where(mask, value) if mask is not None and value.shape == mask.shape else made
        return batch

    def _special_ids(self) -> list[int]:
        settings = self.source.config.to_dict() if self.source.is_hugging_face else {}
        ids = [value for name, value in settings.items() if name.endswith("_token_id") and isinstance(value, int)]
        if isinstance(self.feed.preprocessor, TextPreprocessor):
            ids += self.feed.preprocessor.tokenizer.all_special_ids
        return ids

    def state(self) -> tuple[Settings, dict[str, dict[str, Tensor]]]:
        """Gather the settings and the tensors to save. The preprocessor writes its own files."""
        settings = {
            "base": self.source.state(),
            "preprocessing": self.feed.preprocessor.settings(),
            "part": self.feed.part,
            "blocks": self.attached.blocks,
            "pooling": self.attached.taps[0].pooling,
            "hidden": self.attached.hidden,
            "inputs": list(self.example),
            "rounding": self.rounding(),
        }
        parts = {
            "base": self.source.model.state_dict() if self.source.name in BUILT_IN else {},
            "heads": self.attached.heads.state_dict(),
            "tuned": {} if self.tuned is None else self.tuned.state_dict(),
            "probe": self.example,
            "expected": {"outputs": self._example_outputs()},
        }
        for name, value in preprocess_fixed_items(self.feed.preprocessor).items():
            parts["expected"][f"inputs.{name}"] = value
        return settings, parts

    @classmethod
    def restore(
        cls,
        settings: Settings,
        tensors: Mapping[str, Tensor],
        preprocessor_folder: Path,
        base_folder: Path,
        model: nn.Module | str | Path | None,
        device: torch.device,
        new_head_outputs: int | None,
    ) -> "Backbone":
        """Rebuild a backbone from its `state`, with tensors named "part.name". Refuse any model but the saved one."""
        base = settings["base"]
        source = (
            ZeroShotSource.restore(base, model, base_folder)
            if base.get("zero_shot")
            else restore_source(base, model, part_of(tensors, "base."), base_folder)
        )
        preprocessor = load_preprocessor(settings["preprocessing"], preprocessor_folder)
        check_preprocessor(preprocessor, part_of(tensors, "expected.inputs."))
        source.move_to(device)
        feed = Feed.of(source.model, preprocessor, device, settings.get("part", ""))
        example = feed.place({name: tensors[f"probe.{name}"] for name in settings["inputs"]})
        fed = _set_up(source, feed, example)
        blocks = [present_name(fed, path) for path in settings["blocks"]]
        taps = find_taps(fed, example, blocks)
        attached = with_heads(
            fed, example, taps, new_head_outputs, settings["hidden"], settings.get("pooling", "first")
        )
        load_weights(attached.heads, part_of(tensors, "heads."))
        backbone = cls(source, feed, attached.eval(), example)
        if tuned := part_of(tensors, "tuned."):
            backbone.tuned = trainable_copy(attached).to(feed.dtype)
            load_weights(backbone.tuned.heads, part_of(tuned, "heads."))
            load_weights(backbone.tuned.model, present_weights(fed, part_of(tuned, "model.")))
            backbone.tuned.eval()

        allowed = max(settings.get("rounding", FORMAT_1_ROUNDING), backbone.rounding())
        if not difference(tensors["expected.outputs"], backbone._example_outputs()) <= allowed:
            raise HaltwiseError(
                f"{base['class']} has the saved weights but gives other outputs than when it was saved, so "
                "the certificate does not hold. Use the model's code and library version of that time, or fit again."
            )
        return backbone

    @classmethod
    def without_model(
        cls, settings: Settings, tensors: Mapping[str, Tensor], preprocessor_folder: Path, device: torch.device
    ) -> "Backbone":
        """Restore only what students need. The caller has to put one of them in the place of `attached`."""
        preprocessor = load_preprocessor(settings["preprocessing"], preprocessor_folder)
        check_preprocessor(preprocessor, part_of(tensors, "expected.inputs."))
        is_text = preprocessor.takes == "text"
        names = ["input_ids", "attention_mask", "token_type_ids"] if is_text else settings["inputs"]
        feed = Feed(preprocessor, names, device, torch.float32)
        example = feed.place({name: tensors[f"probe.{name}"] for name in settings["inputs"]})
        asked = settings["base"].get("zero_shot")
        return cls(Source(nn.Identity(), zero_shot=asked and ZeroShot(**asked)), feed, cast(Attached, None), example)

    def rounding(self) -> float:
        """Give the share by which rounding may move the outputs on another machine."""
        return max(rounding(self.feed.dtype, self.feed.device), 1e-3)

    @torch.no_grad()
    def _example_outputs(self) -> Tensor:
        exiting = self.attached if self.tuned is None else self.tuned
        return torch.stack(exiting(self.example)).float().cpu()


def trainable_copy(attached: Attached) -> Attached:
    """Copy a model for training, in float32, since small steps vanish in half precision."""
    return deepcopy(attached).float().requires_grad_(True)


def _set_up(source: Source, feed: Feed, example: Inputs) -> nn.Module:
    """Tell the model how its inputs are padded and sized, and return the part of it that is fed."""
    model = source.model.get_submodule(feed.part)
    if source.is_hugging_face and isinstance(feed.preprocessor, TextPreprocessor) and own_pad_id(source) is None:
        source.config.get_text_config().pad_token_id = feed.preprocessor.pad_id
    if feed.preprocessor.takes == "image":
        allow_image_size(model, next(iter(example.values())).shape[-1])
    return model


def _choose_padding(model: nn.Module, feed: Feed, preprocessor: TextPreprocessor, samples: Samples) -> None:
    """Pad on a side on which that changes no answer, or not at all."""
    plain = partial(_output, model)
    allowed = rounding(feed.dtype, feed.device)
    if feed.dtype == torch.float32:
        allowed = min(allowed, 2e-3)  # Models of text have no convolutions for a GPU to round coarsely.
    for side in ("right", "left"):
        preprocessor.padding = side
        with suppress(Exception):  # If it fails without padding too, that is reported when it is next run.
            if batching_error(plain, plain, feed, samples) <= allowed:
                return
    if QUERY_INDEX in preprocessor.context:
        raise HaltwiseError(
            "Padding changes this model's scores, so a query's candidates cannot share a batch. Pass --output score."
        )
    preprocessor.padding = "none"
    log.info("Padding changes this model's answers, so only texts of one length will share a batch.")


def _check_tokens(taps: Sequence[Tap], example: Inputs) -> int:
    """Refuse taps that lack a vector for each token of the example, and return its length."""
    length = example[WORD_MASK].shape[1]
    if odd := [tap.path or "the output" for tap in taps if tap.kind != "tokens" or tap.shape[0] != length]:
        raise HaltwiseError(
            f"Expected a vector for every token, to tag it by, but {odd[:4]} give none. Pass a tagger, or a model "
            "without a head, such as transformers.AutoModel.from_pretrained(NAME)."
        )
    return length


def _check_reference(attached: Attached, feed: Feed, samples: Samples) -> None:
    """Refuse to go on unless the last exit, in our batches, reads what the user's model gives for each input alone."""

    def last_exit(inputs: Inputs) -> Tensor:
        *_, (features, _) = attached.tapped(inputs)
        return features

    def ordinary(inputs: Inputs) -> Tensor:
        return attached.taps[-1].arrange(_output(attached.model, inputs))

    name = type(attached.model).__name__
    try:
        error = batching_error(last_exit, ordinary, feed, samples)
    except (RuntimeError, IndexError, TypeError, ValueError) as failure:
        raise HaltwiseError(f"{name} failed on a sample with {first_line(failure)}. Check the data.") from failure
    if error > rounding(feed.dtype, feed.device):
        raise HaltwiseError(
            f"{name} gives outputs in batches that are {error:.2%} away from those for one input at a time, so the "
            "certificate would not be about your model. Look for a step that depends on the rest of the batch."
        )


def with_heads(
    model: nn.Module, example: Inputs, taps: list[Tap], new_outputs: int | None, hidden: int, pooling: Pooling
) -> Attached:
    """Attach heads so that every exit gives logits, even after a softmax. With `new_outputs`, the last is new."""
    taps = [replace(tap, pooling=pooling) for tap in taps]
    own = _output(model, example).float()
    if own.ndim == 2 and own.shape[1] > 1 and own.min() >= 0 and (own.sum(1) - 1).abs().max() < 1e-3:
        log.info("The model returns probabilities. The fitted one returns their logarithms, as its exits give logits.")
        taps[-1] = replace(taps[-1], logarithm=True)
    read = taps if new_outputs else taps[:-1]
    heads = [Head(tap, new_outputs or taps[-1].shape[-1], hidden) for tap in read]
    return Attached(model, taps, heads, example)


@torch.no_grad()
def _output(model: nn.Module, inputs: Inputs) -> Tensor:
    return cast(Tensor, main_tensor(call(model, inputs)))


def part_of(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise HaltwiseError(f"The saved weights do not fit the model: {' '.join(str(error).split())[:400]}") from error
    module.eval().requires_grad_(False)
