"""Deeply-supervised nets on ImageNet: AlexNet-style nets of 8 and of 11 layers."""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from haltwise.data.imagesets import pad_crop_flip
from haltwise.models.networks import AlexNet8, AlexNet11, Recogniser
from haltwise.papers.experiments import recognition
from haltwise.papers.experiments.datasets import read_imagenet
from haltwise.papers.experiments.recognition import Data, Method
from haltwise.papers.experiments.workspace import Json, Table, Workspace
from haltwise.training.objectives import DeepSupervision, linear_decay
from haltwise.training.recipe import Recipe

PUBLISHED: Table = {
    "cnn-8": {"error": 40.7, "top5_error": 18.2},
    "dsn-8": {"error": 39.6, "top5_error": 17.8},
    "cnn-11": {"error": 34.5, "top5_error": 13.9, "epochs": 95},
    "dsn-11": {"error": 33.7, "top5_error": 13.1, "epochs": 58},
}
DSN = Method(companions=DeepSupervision(3.0, schedule=linear_decay))
ROWS = {
    "cnn-8": (AlexNet8, Method()),
    "dsn-8": (AlexNet8, DSN),
    "cnn-11": (AlexNet11, Method()),
    "dsn-11": (AlexNet11, DSN),
}
#: A run has converged at the first epoch whose validation error is within this many points of its best.
CONVERGED = 0.2


class Preset(NamedTuple):
    width: float
    #: The sides of the images as read, and of their crops.
    side: int
    crop: int
    epochs: int
    workers: int
    precision: str | None = None


PRESETS = {
    "smoke": Preset(0.02, 72, 67, 2, 0),
    "cpu": Preset(0.25, 76, 67, 2, 1),
    # ImageNet does not fit into a GPU's memory, so its images are read as they are needed.
    "gpu": Preset(1.0, 256, 227, 30, min(os.cpu_count() or 1, 16), "bf16"),
    "paper": Preset(1.0, 256, 227, 100, min(os.cpu_count() or 1, 8)),
}


def run(workspace: Workspace) -> Table:
    """Train the four nets. Fifty training images of each class set the schedule, and the validation set tests."""
    preset = PRESETS[workspace.preset]
    side = preset.side
    sets = recognition.synthetic(6, 6, 3, side) if workspace.is_smoke else read_imagenet(workspace.data, side)
    everything, test = sets
    training, validation = everything.hold_out(50)
    edge = (side - preset.crop) // 2

    def centre(images: Tensor) -> Tensor:
        return (images[:, :, edge : edge + preset.crop, edge : edge + preset.crop] - 0.45) / 0.225

    def augment(images: Tensor) -> Tensor:
        return (pad_crop_flip(images, 0, side=preset.crop) - 0.45) / 0.225

    data = Data(training, test, centre, augment, workers=preset.workers)
    per_epoch = max(len(training) // 128, 1)
    recipe = Recipe(
        steps=preset.epochs * per_epoch,
        batch_size=128,
        lr=0.01,
        optimizer=recognition.sgd,
        schedule=lambda optimizer, _: ReduceLROnPlateau(optimizer, patience=3, min_lr=1e-5),
        every=per_epoch,
        precision=preset.precision,
    )

    def trained(name: str, folder: Path) -> tuple[Recogniser, Json]:
        kind, method = ROWS[name]
        network = recognition.build(kind, data, preset.width, 0)
        if name == "cnn-11":  # Its checkpoint is finished, so this only loads it.
            _deepen(network, trained("cnn-8", workspace.folder / "cnn-8")[0])
        validate = partial(recognition.error, network, data, validation)
        return network, recognition.train_row(network, method, data, recipe, folder, validate)

    def row(name: str, folder: Path) -> dict[str, float]:
        network, found = trained(name, folder)
        scores = [report["validation/score"] for report in found["reports"]]
        epochs = next(epoch for epoch, score in enumerate(scores, 1) if score <= min(scores) + CONVERGED)
        return {"error": found["error"], "top5_error": recognition.error(network, data, test, 5), "epochs": epochs}

    table = {name: workspace.once(name, partial(row, name)) for name in ROWS}
    table["cnn-11"]["epochs_before"] = table["cnn-8"]["epochs"]
    return table


def _deepen(deep: Recogniser, shallow: Recogniser) -> None:
    """Start `deep` with the weights and the answers of `shallow`, by making its added convolutions the identity."""
    for name in deep.load_state_dict(shallow.state_dict(), strict=False).missing_keys:
        if name.endswith("weight"):
            nn.init.dirac_(deep.get_parameter(name))
