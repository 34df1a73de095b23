"""VGG-16 with internal classifiers: three ways to train it, and seven ways to choose its exit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.flop_counter import FlopCounterMode

from haltwise.core.loop import Policy
from haltwise.core.seeding import reseed
from haltwise.core.staged import Staged, State
from haltwise.core.trace import Trace
from haltwise.data.imagesets import ImageSet, colour_jitter, pad_crop_flip
from haltwise.experiments import recognition
from haltwise.experiments.datasets import TINY, read_cifar10, read_tiny_imagenet
from haltwise.experiments.recognition import Data, Method, spread
from haltwise.experiments.workspace import Table, Workspace
from haltwise.models.attached import Attached
from haltwise.models.networks import Vgg16
from haltwise.stopping.cost_aware import CostAware
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Confidence, Fixed
from haltwise.training.losses import cross_entropy, per_exit
from haltwise.training.methods import imitate, train_exits
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import ForwardKL, Oracle, RampedWeights, cost_prior
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

#: On another data set, which only the `paper` preset uses.
PUBLISHED: Table = {
    "final-only-last": {"tiny_imagenet": 58.60},
    "sdn-hindsight": {"tiny_imagenet": 77.78},
    "stage1-hindsight": {"tiny_imagenet": 83.26},
}
TRAININGS, IMITATIONS = ("final-only", "sdn", "stage1"), ("statistics", "scores", "maps")
#: A threshold may lose this many points on validation images against the final-only net.
ALLOWED = 0.5
#: The oracle's temperature, and what it charges in nats for the whole network.
BETA, PRICE = 0.3, 1.0
LEVELS = torch.linspace(7, -3, 60).sigmoid().tolist()


@dataclass(frozen=True)
class Preset:
    width: float
    network: Recipe
    #: For the internal classifiers of the final-only net, which stays frozen; and for each imitation policy.
    heads: Recipe
    policy: Recipe
    seeds: int = 1
    #: Whether Stage I is that of the authors' code, from random weights. In a short run each exit then answers a few
    #: classes whatever the image, so otherwise it is the exact one, after half the steps as for SDN.
    as_published: bool = False


PRESETS = {
    "smoke": Preset(0.03, muon_recipe(2, 0.01, 8), Recipe(steps=1, batch_size=8), Recipe(steps=2)),
    "cpu": Preset(
        0.25, muon_recipe(2000, 0.015, 64), muon_recipe(500, 0.015, 64), Recipe(steps=300, batch_size=128, lr=3e-3), 2
    ),
    "paper": Preset(
        1.0,
        Recipe(
            epochs=100,
            batch_size=128,
            lr=0.1,
            optimizer=recognition.sgd,
            schedule=lambda optimizer, steps: MultiStepLR(optimizer, [steps * k // 100 for k in (35, 60, 85)]),
            every=781,
        ),
        Recipe(epochs=25, batch_size=128, schedule=lambda optimizer, steps: MultiStepLR(optimizer, [steps * 3 // 5])),
        Recipe(epochs=100, batch_size=128),
        as_published=True,
    ),
}


def run(workspace: Workspace) -> Table:
    """`cost` is a row's multiply-adds, with those of its classifiers and its policy, over the final-only net's.

    `chosen` is the policy, of any training, that validation images favour.
    """
    lab, runs = _Lab(workspace), list[Table]()
    for seed in range(lab.preset.seeds):
        found: Table = {}
        for name in TRAININGS:
            floor = found["final-only-last"]["validation"] - ALLOWED if found else None
            found |= workspace.once(f"{name}-{seed}", partial(lab.rows, name, seed, floor))
        floor = found["final-only-last"]["validation"] - ALLOWED
        policies = [row for name, row in found.items() if not name.endswith(("-last", "-fixed", "-hindsight"))]
        runs.append(
            found | {"chosen": min(policies, key=lambda row: _merit(row["validation"], row["validation_cost"], floor))}
        )
    return {
        row: {
            name: value
            for column in columns
            for name, value in spread(column, [each[row][column] for each in runs]).items()
        }
        | {"jpeg_copy": float(lab.is_copy)}
        for row, columns in runs[0].items()
    }


class _Lab:
    def __init__(self, workspace: Workspace) -> None:
        self.preset, self.device = PRESETS[workspace.preset], workspace.processes.device
        if workspace.preset == "paper":
            (training, held), self.is_copy = read_tiny_imagenet(TINY.find(workspace.data)), False
            test, validation = held.hold_out(25)
        else:
            smoke = workspace.preset == "smoke"
            (everything, test), self.is_copy = (
                (recognition.synthetic(4, 12, 3, 32), False) if smoke else read_cifar10(workspace.data)
            )
            training, validation = everything.hold_out(600)
        #: One half teaches the policies, and the other sets their thresholds.
        self.lessons, self.chooser = (validation.take(half) for half in torch.arange(len(validation)).chunk(2))

        def prepare(images: Tensor) -> Tensor:
            return (images - 0.45) / 0.23

        def augment(images: Tensor) -> Tensor:
            jittered = colour_jitter(images) if workspace.preset == "paper" else images
            return prepare(pad_crop_flip(jittered, images.shape[-1] // 8))

        self.data = Data(training, test, prepare, augment)

    def rows(self, name: str, seed: int, floor: float | None, folder: Path) -> Table:
        model = self._trained(name, seed, folder).eval()
        lessons, chooser, test = (
            self._trace(model, images) for images in (self.lessons, self.chooser, self.data.scored)
        )
        classes, last = test.features[-1].shape[1], model.exits - 1
        floor = _accuracy(chooser.losses[:, last]) - ALLOWED if floor is None else floor
        heads = [
            _work(head, torch.zeros(2, *tap.shape, device=self.device))
            for head, tap in zip(model.heads, model.taps, strict=False)
        ]

        def costs(extra: Sequence[float]) -> Tensor:
            passed = torch.tensor([0.0, *extra]).cumsum(0)
            return (
                torch.tensor([float(tap.work) for tap in model.taps]) + torch.cat([passed[1:], passed[-1:]])
            ) / model.taps[-1].work

        def scores_of(trace: Trace) -> Trace:
            return replace(trace, features=[seen[:, :classes] for seen in trace.features])

        def row(policies: Sequence[Policy], cost: Tensor, view: Any = scores_of) -> dict[str, float]:
            """The cheapest of `policies` that reaches the floor on validation images, or else the most accurate."""
            seen, tried = view(chooser), {}
            for policy in policies:
                exits = seen.replay(policy)
                tried[policy] = _accuracy(seen.loss_at(exits)), float(cost[exits].mean())
            best = min(tried, key=lambda policy: _merit(*tried[policy], floor))
            exits = view(test).replay(best)
            return {
                "accuracy": _accuracy(test.loss_at(exits)),
                "cost": float(cost[exits].mean()),
                "validation": tried[best][0],
                "validation_cost": tried[best][1],
            }

        right, first = test.losses == 0, test.losses.argmin(1)
        aware = CostAware.fit(scores_of(lessons))
        rows = {
            "last": row([Fixed()], torch.ones(model.exits)),
            "fixed": row(
                [Fixed(t) for t in range(model.exits)],
                (torch.tensor(model.costs) + torch.tensor([*heads, 0]) / model.taps[-1].work),
            ),
            "hindsight": {
                "accuracy": _accuracy(test.loss_at(first)),
                "cost": float(costs(heads)[first].mean()),
                "overthought": 100 * float((right.any(1) & ~right[:, last]).double().mean()),
            },
            "confidence": row(list(map(Confidence, LEVELS)), costs(heads)),
            "cost-aware": row(list(map(aware.at_price, torch.logspace(-3, 1, 60).tolist())), costs(heads)),
        }
        taught = replace(lessons, losses=per_exit(scores_of(lessons).features, self.lessons.labels, cross_entropy))
        for kind in IMITATIONS:
            reseed("policy", seed)
            networks = scorers(kind, model, 3, self.preset.width)
            policy, objective = LearnedPolicy(networks), ForwardKL(BETA, cost_prior(taught.costs, PRICE, BETA))
            imitate(policy, objective, taught, replace(self.preset.policy, seed=seed))
            extra = [
                head + _work(network, seen[:2])
                for head, network, seen in zip(heads, networks, test.features, strict=False)
            ]
            rows[kind] = row([policy.using("cumulative", level) for level in LEVELS], costs(extra), replace)
        return {f"{name}-{rule}": figures for rule, figures in rows.items()}

    def _trained(self, name: str, seed: int, folder: Path) -> Attached:
        network = recognition.build(Vgg16, self.data, self.preset.width, seed)
        model, recipe = network.supervised(), replace(self.preset.network, seed=seed)
        loader = self.data.training.shuffled(self.data.augment or self.data.prepare, recipe.batch_size)
        if name != "final-only":
            sdn, oracle = RampedWeights(model.costs), Oracle(1.0, entropy=not self.preset.as_published)
            switch = 1.0 if name == "sdn" else 0.0 if self.preset.as_published else 0.5

            def objective(losses: Tensor, progress: float = 0.0) -> Tensor:
                return sdn(losses, progress / switch) if progress < switch else oracle(losses, progress)

            train_exits(model, objective, cross_entropy, loader, recipe, folder=folder)
            return model
        recognition.train_row(network, Method(), self.data, recipe, folder)
        network.eval().requires_grad_(False)

        def loss(batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
            return per_exit(model(batch[0])[:-1], batch[1], cross_entropy).sum(1).mean()

        train(model.heads, loss, loader, replace(self.preset.heads, seed=seed), folder=folder / "heads")
        return model

    def _trace(self, model: Attached, images: ImageSet) -> Trace:
        batches = self.data.batches(images, self.device)
        return Trace.record(Watched(model), batches, lambda scores, labels: (scores.argmax(1) != labels).float())


def _merit(accuracy: float, cost: float, floor: float) -> tuple[float, float]:
    """Least for the cheapest that reaches the `floor`, or else for the most accurate."""
    return -min(accuracy, floor), cost


def _accuracy(mistakes: Tensor) -> float:
    return 100 - 100 * float(mistakes.double().mean())


@torch.no_grad()
def _work(module: nn.Module, rows: Tensor) -> float:
    """Multiply-adds for one row."""
    with FlopCounterMode(display=False) as counter:
        module(rows)
    return float(counter.get_total_flops()) / 2 / len(rows)


#: The sides to which a policy's view of the image and of a feature map are pooled, and the size of the position code.
IMAGE, MAP, CODE = 8, 4, 20


class Watched(Staged):
    """`model`, showing its policies the class scores, then the pooled image, then the pooled feature map."""

    def __init__(self, model: Attached) -> None:
        super().__init__(model.exits)
        self.model, self.costs, self.training = model, model.costs, model.training

    def start(self, inputs: Tensor) -> State:
        inner = self.model.start(inputs)
        return State((inner.rows, F.adaptive_avg_pool2d(inputs, IMAGE).flatten(1)), inner.shared)

    def step(self, t: int, state: State) -> State:
        inner = self.model.step(t, State(state.rows[0], state.shared))
        return State((inner.rows, state.rows[1]), inner.shared)

    def read(self, t: int, state: State) -> Tensor:
        return self.model.read(t, State(state.rows[0], state.shared))

    def observe(self, t: int, state: State, output: Tensor) -> Tensor:
        if t == self.exits - 1:
            return output
        maps, _ = self.model.features(t, State(state.rows[0], state.shared))
        return torch.cat([output, state.rows[1], F.adaptive_avg_pool2d(maps, MAP).flatten(1)], 1)


def statistics(scores: Tensor) -> Tensor:
    """(rows, 3): the entropy, the top log-probability, and its lead over the second."""
    logs = scores.log_softmax(1)
    first, second = logs.topk(2).values.unbind(1)
    return torch.stack([-(logs.exp() * logs).sum(1), first, first - second], 1)


class FromStatistics(nn.Module):
    """Linear in the confidence statistics and the class scores."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes, self.linear = classes, nn.Linear(classes + 3, 1)

    def forward(self, seen: Tensor) -> Tensor:
        scores = seen[:, : self.classes]
        logit: Tensor = self.linear(torch.cat([scores.softmax(1), statistics(scores)], 1))
        return logit


class FromScores(nn.Module):
    """A `perceptron`, which all exits share, on the class scores, their statistics, and a code for exit `t`."""

    code: Tensor

    def __init__(self, classes: int, perceptron: nn.Module, t: int) -> None:
        super().__init__()
        self.classes, self.perceptron, angles = classes, perceptron, t / 100 ** torch.linspace(0, 1, CODE // 2)
        self.register_buffer("code", torch.cat([angles.sin(), angles.cos()]))

    def forward(self, seen: Tensor) -> Tensor:
        scores = seen[:, : self.classes]
        logit: Tensor = self.perceptron(
            torch.cat([scores.softmax(1), statistics(scores), self.code.expand(len(seen), -1)], 1)
        )
        return logit


class FromMaps(nn.Module):
    """A convolution and a dense layer each for the image and the feature map; then a shared `perceptron`."""

    def __init__(self, classes: int, channels: tuple[int, int], width: int, perceptron: nn.Module) -> None:
        super().__init__()
        self.sizes, self.perceptron = (classes, channels[0] * IMAGE**2, channels[1] * MAP**2), perceptron
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Unflatten(1, (inputs, side, side)),
                nn.Conv2d(inputs, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(2),
                nn.Flatten(),
                nn.Linear(4 * width, 4 * width),
            )
            for inputs, side in zip(channels, (IMAGE, MAP), strict=True)
        )

    def forward(self, seen: Tensor) -> Tensor:
        scores, *maps = seen.split(self.sizes, 1)
        joined = [branch(each) for branch, each in zip(self.branches, maps, strict=True)]
        logit: Tensor = self.perceptron(torch.cat([*joined, statistics(scores)], 1))
        return logit


def scorers(kind: str, model: Attached, channels: int, width: float) -> list[nn.Module]:
    """One for each early exit, of the kind "statistics", "scores" or "maps"."""
    *taps, (classes,) = (tap.shape for tap in model.taps)

    def perceptron(inputs: int, *published: int) -> nn.Module:
        first, second = (max(round(width * size), 4) for size in published)
        hidden = nn.Linear(inputs, first), nn.ReLU(), nn.Dropout(0.2), nn.Linear(first, second), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(second, 1))

    if kind == "statistics":
        return [FromStatistics(classes) for _ in taps]
    if kind == "scores":
        shared = perceptron(classes + 3 + CODE, 600, 300)
        return [FromScores(classes, shared, t) for t in range(len(taps))]
    branch = max(round(128 * width**2), 2)
    shared = perceptron(8 * branch + 3, 400, 200)
    return [FromMaps(classes, (channels, shape[0]), branch, shared) for shape in taps]
