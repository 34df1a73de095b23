"""Where companions help: CNNs of several depths, with no normalisation and no skip connections.

The sweep starts from He's weights. Beside it, `plain` and `dsn` start from torch's default ones, at a depth where the
gradient then never reaches the early layers, and `plain-he` is the control that mends the initialisation instead.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from haltwise.models.attached import attach
from haltwise.papers.experiments import recognition
from haltwise.papers.experiments.datasets import read_fashion_mnist
from haltwise.papers.experiments.recognition import Data, Method, best_rate, compare, sweep
from haltwise.papers.experiments.workspace import Json, Table, Workspace
from haltwise.training.muon import triangle
from haltwise.training.objectives import DeepSupervision
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import gradient_sizes, train

METHODS = {
    "plain": Method(),
    "dsn": Method(companions=DeepSupervision(0.3)),
    "distilled": Method(companions=DeepSupervision(0.3), distilled=True),
}
#: A net has this many companions, evenly spaced.
COMPANIONS = 3


class Row(NamedTuple):
    method: str
    depth: int
    by_he: bool = True


class Preset(NamedTuple):
    depths: tuple[int, ...]
    #: The depth at which torch's default weights are tried too.
    too_deep: int
    width: int
    batch_size: int
    steps: int
    trial_steps: int
    rates: tuple[float, ...]
    seeds: int
    precision: str | None = None


PRESETS = {
    "smoke": Preset((4, 24), 24, 4, 16, 2, 1, (1e-3,), 2),
    "cpu": Preset((4, 10, 20, 40), 20, 24, 64, 1_200, 200, (1e-3, 3e-3, 1e-2), 3),
    "gpu": Preset((4, 10, 20, 40), 20, 64, 256, 1_200, 300, (3e-4, 1e-3, 3e-3), 3, "bf16"),
    "paper": Preset((4, 10, 20, 40, 80), 20, 64, 64, 20_000, 2_000, (1e-4, 3e-4, 1e-3, 3e-3, 1e-2), 5),
}


def deep_cnn(depth: int, width: int) -> nn.Sequential:
    """Build a net of `depth` 3x3 convolutions, of which the first two halve the image, and a linear classifier."""
    convolutions = (nn.Conv2d(width if i else 1, width, 3, stride=2 if i < 2 else 1, padding=1) for i in range(depth))
    layers = (nn.Sequential(convolution, nn.ReLU(inplace=True)) for convolution in convolutions)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * 7 * 7, 10))


def run(workspace: Workspace) -> Table:
    preset = PRESETS[workspace.preset]
    sets = recognition.synthetic(10, 12, 1, 28) if workspace.is_smoke else read_fashion_mnist(workspace.data)
    everything, test = (images.to(workspace.device) for images in sets)
    training, validation = everything.hold_out(500)
    data = Data(training, test, lambda images: (images - 0.286) / 0.353)
    images, labels = next(data.batches(training, workspace.device))
    rows = {name: Row(name, preset.too_deep, by_he=False) for name in ("plain", "dsn")}
    rows |= {f"depth-{depth}-{name}": Row(name, depth) for depth in preset.depths for name in METHODS}

    def fit(name: str, is_trial: bool, rate: float, seed: int, folder: Path) -> Json:
        row = rows[name]
        net, model = _build(row, preset.width, seed, images[:2])
        loss = partial(METHODS[row.method].batch_loss, model)
        loss((images, labels), 0.0).backward()
        first = list(gradient_sizes(net).values())
        steps = preset.trial_steps if is_trial else preset.steps
        recipe = Recipe(
            steps=steps,
            lr=rate,
            optimizer=partial(torch.optim.Adam, fused=True),
            schedule=triangle,
            every=steps,
            seed=seed,
            precision=preset.precision,
            captured=True,
        )
        batches = training.shuffled(data.prepare, preset.batch_size, seed=seed)
        last = train(model, loss, batches, recipe, folder=folder)[-1]
        prefix = "gradient/" if model is net else "gradient/model."
        gradients = [first, [size for layer, size in last.items() if layer.startswith(prefix)]]
        return {"error": recognition.error(net, data, validation if is_trial else test), "gradients": gradients}

    rates = {name: best_rate(errors) for name, errors in sweep(workspace, fit, rows, preset.rates).items()}
    controls = {name: name.removesuffix(row.method) + "plain" for name, row in rows.items() if row.method != "plain"}
    table, runs = compare(workspace, fit, rates, controls, preset.seeds)
    for name, columns in table.items():
        columns["first_layer_gradient"] = float(f"{runs[name][0]['gradients'][0][0]:.2g}")
    shown = {"plain": "plain", "dsn": "dsn", "plain-he": f"depth-{preset.too_deep}-plain"}
    _plot(workspace, {label: runs[name][0]["gradients"] for label, name in shown.items()})
    return {label: table[name] for label, name in shown.items()} | table


def _build(row: Row, width: int, seed: int, example: Tensor) -> tuple[nn.Module, nn.Module]:
    """Build a row's net, and return it with what is trained: the net itself, or the net with its companions."""
    torch.manual_seed(seed)
    net = deep_cnn(row.depth, width)
    for layer in net.modules():
        if row.by_he and isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.bias)
    net.to(example.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if row.method == "plain":
        return net, net
    blocks = [str(row.depth * k // (COMPANIONS + 1) - 1) for k in range(1, COMPANIONS + 1)]
    return net, attach(net, example, blocks=blocks).eager()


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
