"""Numbers and pictures in the form that the template draws. Places are percentages, so a chart fits any screen."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

PICTURE_SIDE = 160
CURVE_POINTS = 256


@dataclass(frozen=True)
class Point:
    name: str
    #: The time as a share of the reference's, and the quality lost.
    time: float
    loss: float
    kind: str = "fixed"


class Chart:
    """Quality against time. The axis of loss is linear up to the tolerance and logarithmic past it, since the first
    exits may lose a hundred times what the rule does.
    """

    def __init__(self, points: Sequence[Point], tolerance: float) -> None:
        self.points = points
        self.tolerance = tolerance
        losses = [point.loss for point in points]
        self.low = self._scaled(min(*losses, -tolerance / 2))
        self.high = self._scaled(max(*losses, 2 * tolerance))
        self.longest = max(1, *(point.time for point in points))

    def x(self, time: float) -> str:
        return f"{3 + 94 * time / self.longest:.2f}%"

    def y(self, loss: float) -> str:
        return f"{6 + 88 * (self._scaled(loss) - self.low) / (self.high - self.low):.2f}%"

    @property
    def ticks(self) -> list[float]:
        steps = [self.tolerance * factor for factor in (1, 3, 10, 30, 100, 300, 1000)]
        return [tick for tick in (0, *steps, *(-step for step in steps)) if self.low <= self._scaled(tick) <= self.high]

    def _scaled(self, loss: float) -> float:
        return math.asinh(loss / self.tolerance)


def data_uri(image: Image.Image) -> str:
    small = image.copy()
    small.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    file = io.BytesIO()
    small.save(file, "WEBP", quality=95)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def polylines(curves: Sequence[tuple[str, Tensor]]) -> list[tuple[str, str]]:
    """The start of each curve, on one scale, as the points of a line in a box of 100 by 100."""
    values = torch.stack([curve[:CURVE_POINTS].float().nan_to_num(0, 0, 0).cpu() for _, curve in curves])
    heights = 97 - 94 * (values - values.min()) / (values.max() - values.min()).clamp(min=1e-30)
    across = torch.linspace(0, 100, values.shape[1]).tolist()
    lines = (" ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, row, strict=True)) for row in heights.tolist())
    return [(name, line) for (name, _), line in zip(curves, lines, strict=True)]
