"""`haltwise demo`: deep supervision, a certificate and a timing, on images that ship with the package."""

from pathlib import Path

import numpy as np
import torch
from torch.optim.lr_scheduler import OneCycleLR

from haltwise.api import evaluate, fit
from haltwise.inference.progress import log
from haltwise.models.attached import attach
from haltwise.models.networks import DemoCNN
from haltwise.storage.folder import REPORT, check_report, check_writable
from haltwise.tasks.fitted import Fitted
from haltwise.training.losses import cross_entropy
from haltwise.training.methods import train_exits
from haltwise.training.objectives import DeepSupervision
from haltwise.training.recipe import Recipe

IMAGES = Path(__file__).with_name("fashion_mnist")
LEARNING_RATE = 4e-3


def run_demo(out: Path | None, samples: int | None = None, epochs: float = 5) -> Fitted:
    """Train, certify and time a small CNN, with at most `samples` images in each of the three sets.

    Without `out`, the report goes into the current folder.
    """
    if out:
        check_writable(out)
    report = (out or Path()) / REPORT
    check_report(report)
    training, calibration, test = (_read(name, samples) for name in ("train", "calibration", "test"))
    images = torch.from_numpy(training[0])[:, None] / 255
    labels = torch.from_numpy(training[1]).long()

    log.info("Training a small CNN with a companion classifier on each block, on %d images.", len(images))
    torch.manual_seed(0)
    supervised = attach(DemoCNN(), images[:3])
    recipe = Recipe(
        epochs=epochs,
        lr=LEARNING_RATE,
        optimizer=torch.optim.AdamW,
        schedule=lambda optimizer, steps: OneCycleLR(optimizer, LEARNING_RATE, steps),
    )
    train_exits(supervised, DeepSupervision(alpha=0.3), cross_entropy, (images, labels), recipe)

    fitted = fit(supervised.strip(), training, calibration=calibration)
    if out:
        fitted.save(out)
    fitted.evaluation = evaluate(fitted, test, batch_size=[1, 32], report=report)
    return fitted


def _read(name: str, samples: int | None) -> tuple[np.ndarray, np.ndarray]:
    with np.load(IMAGES / f"{name}.npz") as arrays:
        return arrays["images"][:samples], arrays["labels"][:samples]
