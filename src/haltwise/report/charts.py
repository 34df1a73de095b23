"""Turns numbers and pictures into what the template draws. Places are percentages, to fit any screen."""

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
#: The least share of the reference's time that the chart tells apart.
SHORTEST = 1e-4


@dataclass(frozen=True)
class Point:
    name: str
    #: The time as a share of the reference's, and the quality lost.
    time: float
    loss: float
    #: "fixed" for an exit, "static" for the whole reference, "chosen" or "ceiling".
    kind: str = "fixed"


@dataclass(frozen=True)
class Line:
    """One `model` in one precision, cut at each of its `exits`."""

    model: str
    exits: range
    int8: bool = False


class Chart:
    """Plots quality against time. The first of the `points` are the exits, which the `lines` join.

    Time is logarithmic, and so is loss past the tolerance: a first exit may take a hundredth of the time of the last,
    and lose a hundred times what the rule does.
    """

    def __init__(self, points: Sequence[Point], lines: Sequence[Line], tolerance: float) -> None:
        self.points = points
        self.lines = lines
        self.tolerance = tolerance
        losses = [point.loss for point in points]
        self.low = self._scaled(min(*losses, -tolerance / 2))
        self.high = self._scaled(max(*losses, 2 * tolerance))
        times = [point.time for point in points]
        self.shortest = max(min(*times, 0.5), SHORTEST)
        self.longest = max(*times, 1)

    def across(self, time: float) -> float:
        """Place a time between the chart's left edge, 0, and its right edge, 1."""
        return math.log(max(time / self.shortest, 1)) / math.log(self.longest / self.shortest)

    def x(self, time: float) -> str:
        return f"{3 + 94 * self.across(time):.2f}%"

    def colour(self, line: Line) -> int:
        """Number the models from the last, so that the user's own always has the same colour."""
        return [*dict.fromkeys(each.model for each in reversed(self.lines))].index(line.model)

    @property
    def time_ticks(self) -> list[float]:
        steps = (1, 0.5, 0.2) if self.shortest >= 0.01 else (1,)
        return [tick for power in range(5) for step in steps if (tick := step / 10**power) >= self.shortest]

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
    """Turn the start of each curve into the points of a line, all on one scale, in a box of 100 by 100."""
    values = torch.stack([curve[:CURVE_POINTS].float().nan_to_num(0, 0, 0).cpu() for _, curve in curves])
    heights = 97 - 94 * (values - values.min()) / (values.max() - values.min()).clamp(min=1e-30)
    across = torch.linspace(0, 100, values.shape[1]).tolist()
    lines = (" ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, row, strict=True)) for row in heights.tolist())
    return [(name, line) for (name, _), line in zip(curves, lines, strict=True)]
