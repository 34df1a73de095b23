"""Deeply-supervised Network-in-Network, for the experiments on CIFAR-10, CIFAR-100 and SVHN."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from haltwise.data.imagesets import ImageSet, Transform, Zca, global_contrast, pad_crop_flip
from haltwise.experiments import recognition
from haltwise.experiments.recognition import Data, Method, Run, best_rate, spread
from haltwise.experiments.workspace import Table, Workspace
from haltwise.models.networks import NetworkInNetwork
from haltwise.training.losses import Loss
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import DeepSupervision, linear_decay
from haltwise.training.recipe import Recipe


@dataclass(frozen=True)
class Preset:
    width: float
    recipe: Recipe
    companions: DeepSupervision
    seeds: int = 1
    #: The rates to try, each for a sixteenth of the steps.
    rates: tuple[float, ...] = ()


def _phases(optimizer: Optimizer, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda step: 1 if step < 0.75 * steps else 0.05 if step < 0.85 * steps else 0.004)


PRESETS = {
    "smoke": Preset(0.03, muon_recipe(2, 0.01, 8), DeepSupervision(), 2, (0.01, 0.02)),
    "cpu": Preset(0.25, muon_recipe(5000, 0.03, 64), DeepSupervision(3.0, schedule=linear_decay), 2, (0.015, 0.03)),
    # The authors' code removes the companions after a quarter of the steps.
    "paper": Preset(
        1.0,
        Recipe(steps=200_000, batch_size=100, lr=0.025, optimizer=recognition.sgd, schedule=_phases, clip=5, every=500),
        DeepSupervision(schedule=lambda progress: progress < 0.25),
        3,
    ),
}


def methods(workspace: Workspace, loss: Loss) -> dict[str, Method]:
    return {"cnn": Method(loss), "dsn": Method(loss, PRESETS[workspace.preset].companions)}


def whitening(training: ImageSet) -> Transform:
    """Global contrast normalisation, then ZCA."""
    zca = Zca(images for images, _ in training.batches(global_contrast, 1000))
    return lambda images: zca(global_contrast(images))


def rows(workspace: Workspace, chosen: Mapping[str, Method], data: Data, validation: ImageSet) -> Table:
    """A row whose name ends in -augmented trains on padded crops and flips."""
    preset, table = PRESETS[workspace.preset], {}

    def augment(images: Tensor) -> Tensor:
        return pad_crop_flip(data.prepare(images))

    def fit(name: str, seed: int, is_trial: bool, rate: float, folder: Path) -> Run:
        steps = -(-(preset.recipe.steps or 1) // (16 if is_trial else 1))
        recipe = replace(preset.recipe, steps=steps, lr=rate, seed=seed, every=-(-steps // 50))
        own = replace(
            data,
            scored=validation if is_trial else data.scored,
            augment=augment if name.endswith("-augmented") else None,
        )
        network = recognition.build(NetworkInNetwork, own, preset.width, seed)
        return recognition.train_row(network, chosen[name], own, recipe, folder)

    for name in chosen:
        rate = best_rate(workspace, name, preset.rates or [preset.recipe.lr], partial(fit, name, 0, True))
        runs = [workspace.once(f"{name}-{seed}", partial(fit, name, seed, False, rate)) for seed in range(preset.seeds)]
        variance = float(f"{sum(run['variance'] for run in runs) / len(runs):.3g}")
        table[name] = spread("error", [run["error"] for run in runs]) | {"gradient_variance": variance, "lr": rate}
    table["dsn"]["variance_ratio"] = round(table["dsn"]["gradient_variance"] / table["cnn"]["gradient_variance"], 2)
    return table
