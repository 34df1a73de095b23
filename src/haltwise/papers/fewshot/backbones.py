"""From images to what a few-shot learner adapts on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from haltwise.data.images import is_grey
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.huggingface import HuggingFace
from haltwise.inference.pixels import PixelPreprocessor
from haltwise.inference.preprocessing import Preprocessor
from haltwise.inference.progress import track
from haltwise.models.sources import Source
from haltwise.papers.fewshot.episodes import Pool
from haltwise.papers.fewshot.folders import ImagesByClass

GREY_SIDE = 28
COLOUR_SIDE = 48


class ConvNet(nn.Module):
    """The backbone that haltwise trains: four blocks, and a linear map of their 2 x 2 pooled output."""

    def __init__(self, channels: int, width: int = 32) -> None:
        super().__init__()
        self.settings = {"channels": channels, "width": width}
        widths = (channels, width, 2 * width, 3 * width, 4 * width)
        self.blocks = nn.Sequential()
        for depth in range(4):
            convolution = nn.Conv2d(widths[depth], widths[depth + 1], 3, padding=1, bias=False)
            # Pooling first leaves the normalisation a quarter of the work.
            layers = convolution, nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(widths[depth + 1]), nn.ReLU(True)
            self.blocks.append(nn.Sequential(*layers))
        self.blocks.append(nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16 * width, 4 * width)))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.blocks(images)
        return features


class Pretrained(nn.Module):
    """A Hugging Face image model, giving its class token or else its mean feature."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        model: HuggingFace = source.model
        if not (source.is_hugging_face and source.name and model.main_input_name == "pixel_values"):
            raise HaltwiseError(
                f"Expected --backbone to name a Hugging Face image model, such as facebook/dinov2-small, but got a "
                f"{type(model).__name__}."
            )
        self.source = source
        self.model = model.base_model.float()
        self.has_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())
        # Such models refuse any size but their own, unless asked.
        self.options = {"interpolate_pos_encoding": True} if "vit" in model.config.model_type else {}

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        hidden: Tensor = self.model(pixel_values=inputs["pixel_values"], **self.options).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.has_token else hidden.mean(1)


@dataclass(frozen=True)
class Embedder:
    """Turns images into a `backbone`'s features or, without one, into pixels for MAML."""

    preprocessor: Preprocessor
    backbone: ConvNet | Pretrained | None
    device: torch.device

    @torch.no_grad()
    def __call__(self, images: Sequence[object]) -> Tensor:
        """Embed the `images`, one row each, on the CPU."""
        rows = []
        for _, batch in track(self.preprocessor.batches(images, 32), "Reading images", -(-len(images) // 32)):
            batch = tree_map(lambda part: torch.as_tensor(part, device=self.device), batch)
            rows.append((batch if self.backbone is None else self.backbone(batch)).cpu())
        return torch.cat(rows)

    def pool(self, classes: ImagesByClass, views: int = 1) -> Pool:
        """Embed `classes` into a pool to draw tasks from. Only pixels can have several `views`."""
        sizes = [len(images) for images in classes.values()]
        if self.backbone is not None:
            return Pool(self([image for images in classes.values() for image in images])[None], sizes)
        pixels = [self(images).mul(255).round().byte() for images in track(classes.values(), "Reading classes")]
        return Pool(torch.cat(pixels), sizes, views)


def pixels_for(classes: ImagesByClass, side: int | None) -> PixelPreprocessor:
    """Make the preprocessor for `classes`: grey if the images are, and inverted, so that padding looks like paper."""
    grey = is_grey(images[0] for images in list(classes.values())[:50])
    side = side or (GREY_SIDE if grey else COLOUR_SIDE)
    return PixelPreprocessor(side, side, "L" if grey else "RGB", mean=(1.0,), std=(-1.0,))
