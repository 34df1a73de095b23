"""Deep supervision trains a CNN so deep that, without it, the gradient never reaches the early layers.

The net has no normalisation and no skip connections. `plain` and `dsn` start from the same weights, drawn by torch's
default rule. `plain-he` is the control that mends the initialisation instead.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from haltwise.experiments.datasets import read_fashion_mnist
from haltwise.experiments.recognition import Method, sweep
from haltwise.experiments.workspace import Json, Table, Workspace
from haltwise.models.attached import attach
from haltwise.training.objectives import DeepSupervision
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import gradient_sizes, train

Images = tuple[Tensor, Tensor]

ROWS = {"plain": Method(), "dsn": Method(companions=DeepSupervision()), "plain-he": Method()}


class Preset(NamedTuple):
    depth: int
    width: int
    steps: int
    sweep_steps: int
    rates: tuple[float, ...]


PRESETS = {
    "smoke": Preset(12, 8, 4, 1, (1e-3, 3e-3)),
    "cpu": Preset(20, 24, 1_500, 200, (3e-4, 1e-3, 3e-3, 1e-2)),
    "paper": Preset(20, 64, 20_000, 2_000, (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)),
}


def deep_cnn(depth: int, width: int) -> nn.Sequential:
    """`depth` 3x3 convolutions, of which the first two halve the image, and a linear classifier."""
    convolutions = (nn.Conv2d(width if i else 1, width, 3, stride=2 if i < 2 else 1, padding=1) for i in range(depth))
    layers = (nn.Sequential(convolution, nn.ReLU()) for convolution in convolutions)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * 7 * 7, 10))


def run(workspace: Workspace) -> Table:
    preset = PRESETS[workspace.preset]
    training, validation, test = _load(workspace)

    def fit(row: str, steps: int, scored_on: Images, lr: float, folder: Path) -> Json:
        net, model = _build(row, preset, training[0][:2])
        loss = partial(ROWS[row].batch_loss, model)
        loss((training[0][:64], training[1][:64]), 0.0).backward()
        first = list(gradient_sizes(net).values())
        recipe = Recipe(steps=steps, lr=lr, schedule=CosineAnnealingLR, every=min(steps, 300))
        last = train(model, loss, training, recipe, validate=partial(_error, net, validation), folder=folder)[-1]
        prefix = "gradient/" if model is net else "gradient/model."
        gradients = [first, [size for name, size in last.items() if name.startswith(prefix)]]
        return {"error": _error(net, scored_on), "gradients": gradients}

    table = {}
    gradients = {}
    for row in ROWS:
        errors = sweep(workspace, row, preset.rates, partial(fit, row, preset.sweep_steps, validation))
        lr = min(errors, key=errors.__getitem__)
        result = workspace.once(row, partial(fit, row, preset.steps, test, lr))
        gradients[row] = result["gradients"]
        table[row] = {"error": result["error"], "lr": lr, "first_layer_gradient": float(f"{gradients[row][0][0]:.2g}")}
    _plot(workspace, gradients)
    return table


def _build(row: str, preset: Preset, example: Tensor) -> tuple[nn.Module, nn.Module]:
    """The net, and what is trained: the net itself, or the net with a companion after every second convolution."""
    torch.manual_seed(0)
    net = deep_cnn(preset.depth, preset.width)
    if row == "plain-he":
        for layer in net.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)
    blocks = [str(index) for index in range(1, preset.depth - 1, 2)]
    return net, attach(net, example, blocks=blocks) if row == "dsn" else net


@torch.no_grad()
def _error(net: nn.Module, data: Images) -> float:
    """The final classifier's error in percent."""
    device = next(net.parameters()).device
    answers = torch.cat([net(images.to(device)).argmax(1).cpu() for images in data[0].split(250)])
    return round(100 * float((answers != data[1]).double().mean()), 2)


def _load(workspace: Workspace) -> tuple[Images, Images, Images]:
    """Training, validation and test images. The last twelfth of the published training set validates."""
    if workspace.is_smoke:
        images = torch.randn(200, 1, 28, 28, generator=torch.Generator().manual_seed(0))
        labels = torch.arange(200) % 10
        test = images[:20].neg(), labels[:20]
    else:
        training, held_out = read_fashion_mnist(workspace.data)
        images, labels = next(training.batches(torch.clone, len(training)))
        test = next(held_out.batches(torch.clone, len(held_out)))
    cut = len(images) * 11 // 12
    spread, mean = torch.std_mean(images[:cut])
    images = (images - mean) / spread
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:]), ((test[0] - mean) / spread, test[1])


def _plot(workspace: Workspace, gradients: dict[str, list[list[float]]]) -> None:
    with workspace.figure(9, 3.5) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for moment, (panel, title) in enumerate(zip(panels, ("First step", "Last step"), strict=True)):
            for row, moments in gradients.items():
                sizes = moments[moment]
                label = row if all(sizes) else f"{row} (exactly 0 where not drawn)"
                panel.semilogy(range(1, len(sizes) + 1), [size or torch.nan for size in sizes], marker=".", label=label)
            panel.set(title=title, xlabel="Layer", xticks=range(1, len(sizes) + 1, 2))
            panel.legend()
        panels[0].set_ylabel("Gradient, root mean square")
