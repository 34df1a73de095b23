"""What a training run records about itself."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from haltwise.inference.errors import HaltwiseError, require
from haltwise.inference.files import replacing

Report = dict[str, float]


def gradient_sizes(model: nn.Module) -> dict[str, float]:
    """The root mean square of the gradient in each layer that has one, by module path."""
    layers: dict[str, list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            layers[name.rpartition(".")[0] or name].append(parameter.grad.to_dense().flatten())
    # In double precision, since the square of a vanishing gradient underflows.
    return {name: float(torch.cat(parts).cpu().double().square().mean().sqrt()) for name, parts in layers.items()}


class Logbook:
    """Keeps `log.jsonl`, and TensorBoard's events if asked, in `folder`. Without a folder it writes nothing."""

    def __init__(self, folder: Path | None, tensorboard: bool, step: int) -> None:
        self.folder, self.board = folder, None
        if folder is not None and tensorboard:
            writer = require("torch.utils.tensorboard", "Logging for TensorBoard", "plots").SummaryWriter
            try:
                self.board = writer(folder / "tensorboard", purge_step=step + 1)  # Hides what a killed run logged.
            except OSError as error:
                raise HaltwiseError(f"Could not write in {folder}: {error.strerror}. Choose another place.") from error

    def write(self, history: Sequence[Report]) -> None:
        """Add the last report. The file is written whole, so a resumed run neither repeats nor loses a line."""
        if self.folder is None:
            return
        rows = ({name: value if math.isfinite(value) else None for name, value in row.items()} for row in history)
        with replacing(self.folder / "log.jsonl") as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        if self.board is not None:
            for name, value in history[-1].items():
                if name != "step":
                    self.board.add_scalar(name, value, history[-1]["step"])
            self.board.flush()

    def close(self) -> None:
        if self.board is not None:
            self.board.close()
