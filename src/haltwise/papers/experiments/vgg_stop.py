"""VGG-16 with internal classifiers: three ways to train it, and seven ways to choose its exit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
from haltwise.models.attached import Attached
from haltwise.models.networks import Vgg16
from haltwise.papers.experiments import recognition
from haltwise.papers.experiments.datasets import TINY, read_cifar, read_tiny_imagenet
from haltwise.papers.experiments.recognition import Data, Method, repeated, spread
from haltwise.papers.experiments.workspace import Table, Workspace
from haltwise.stopping.cost_aware import CostAware
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Confidence, Fixed
from haltwise.training.losses import cross_entropy, per_exit
from haltwise.training.methods import imitate, train_exits
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import ForwardKL, Oracle, RampedWeights, cost_prior
from haltwise.training.recipe import Recipe
from haltwise.training.trainer import train

#: The published figures are for Tiny ImageNet, which only the `paper` preset uses.
PUBLISHED: Table = {
    "final-only-last": {"tiny_imagenet": 58.60},
    "sdn-hindsight": {"tiny_imagenet": 77.78},
    "stage1-hindsight": {"tiny_imagenet": 83.26},
}
IMITATIONS = ("statistics", "scores", "maps")
#: A threshold may lose this many points on validation images against the final-only net.
ALLOWED = 0.5
#: The oracle's temperature, and what it charges in nats for the whole network.
BETA = 0.3
PRICE = 1.0
#: The sides to which a policy's view of the image and of a feature map are pooled, and the size of the position code.
IMAGE = 8
MAP = 4
CODE = 20
LEVELS = torch.linspace(7, -3, 60).sigmoid().tolist()


class Preset(NamedTuple):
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
    "gpu": Preset(
        1.0,
        replace(muon_recipe(3000, 0.015, 256), precision="bf16"),
        replace(muon_recipe(800, 0.015, 256), precision="bf16"),
        Recipe(steps=300, batch_size=128, lr=3e-3),
        2,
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
    """Run the experiment. `cost` is a row's multiply-adds, with its classifiers and policy, over the final-only net's.

    `chosen` is the policy, of any training, that validation images favour.
    """
    experiment = _Experiment(workspace)
    seeds = experiment.preset.seeds
    plain = repeated(workspace, {"final-only": partial(experiment.rows, "final-only", None)}, seeds)["final-only"]
    floors = [found["final-only-last"]["validation"] - ALLOWED for found in plain]
    others = repeated(workspace, {name: partial(experiment.rows, name, floors) for name in ("sdn", "stage1")}, seeds)
    runs = []
    for seed, floor in enumerate(floors):
        found = plain[seed] | others["sdn"][seed] | others["stage1"][seed]
        policies = [row for name, row in found.items() if not name.endswith(("-last", "-fixed", "-hindsight"))]
        runs.append(found | {"chosen": min(policies, key=partial(_merit, floor))})
    table: Table = {row: {} for row in runs[0]}
    for row, columns in table.items():
        for column in runs[0][row]:
            columns |= spread(column, [each[row][column] for each in runs])
        columns["jpeg_copy"] = float(experiment.is_jpeg)
    return table


class _Experiment:
    def __init__(self, workspace: Workspace) -> None:
        self.preset = PRESETS[workspace.preset]
        self.device = workspace.device
        self.is_jpeg = False
        if workspace.is_paper:
            training, held = read_tiny_imagenet(TINY.find(workspace.data))
            test, validation = held.hold_out(25)
        else:
            if workspace.is_smoke:
                everything, test = recognition.synthetic(4, 12, 3, 32)
            else:
                everything, test, self.is_jpeg = read_cifar(workspace.data, 10)
            everything, test = recognition.placed(workspace, everything, test)
            training, validation = everything.hold_out(600)
        #: One half trains the policies, and the other sets their thresholds.
        self.fitting, self.tuning = map(validation.take, torch.arange(len(validation)).chunk(2))

        def prepare(images: Tensor) -> Tensor:
            return (images - 0.45) / 0.23

        def augment(images: Tensor) -> Tensor:
            jittered = colour_jitter(images) if workspace.is_paper else images
            return prepare(pad_crop_flip(jittered, images.shape[-1] // 8))

        self.data = Data(training, test, prepare, augment)

    def rows(self, name: str, floors: Sequence[float] | None, seed: int, folder: Path) -> Table:
        model = self._trained(name, seed, folder).eval()
        fitting, tuning, test = [self._trace(model, part) for part in (self.fitting, self.tuning, self.data.scored)]
        classes = test.features[-1].shape[1]
        floor = _accuracy(tuning.losses[:, -1]) - ALLOWED if floors is None else floors[seed]
        examples = [torch.zeros(2, *tap.shape, device=self.device) for tap in model.taps]
        heads = list(map(_work, model.heads, examples))
        whole = model.taps[-1].work

        def costs(extra: Sequence[float]) -> Tensor:
            """Compute the cost of each exit, when every early exit up to it adds its `extra` multiply-adds."""
            passed = torch.tensor([*extra, 0.0]).cumsum(0)
            return (torch.tensor([float(tap.work) for tap in model.taps]) + passed) / whole

        def scores_of(trace: Trace) -> Trace:
            return replace(trace, features=[seen[:, :classes] for seen in trace.features])

        def row(policies: Sequence[Policy], cost: Tensor, scores_only: bool = True) -> dict[str, float]:
            """Make the row of the cheapest of `policies` that reaches the floor on validation images.

            If none does, it is that of the most accurate.
            """

            def figures(policy: Policy, trace: Trace, accuracy_name: str, cost_name: str) -> dict[str, float]:
                exits = (scores_of(trace) if scores_only else trace).replay(policy)
                return {accuracy_name: _accuracy(trace.loss_at(exits)), cost_name: float(cost[exits].mean())}

            tried = {policy: figures(policy, tuning, "validation", "validation_cost") for policy in policies}
            best = min(tried, key=lambda policy: _merit(floor, tried[policy]))
            return figures(best, test, "accuracy", "cost") | tried[best]

        right = test.losses == 0
        first = test.losses.argmin(1)
        aware = CostAware.fit(scores_of(fitting))
        fixed_costs = torch.tensor(model.costs) + torch.tensor([*heads, 0]) / whole
        rows = {
            "last": row([Fixed()], torch.ones(model.exits)),
            "fixed": row([Fixed(t) for t in range(model.exits)], fixed_costs),
            "hindsight": {
                "accuracy": _accuracy(test.loss_at(first)),
                "cost": float(costs(heads)[first].mean()),
                "overthought": 100 * float((right.any(1) & ~right[:, -1]).double().mean()),
            },
            "confidence": row(list(map(Confidence, LEVELS)), costs(heads)),
            "cost-aware": row(list(map(aware.at_price, torch.logspace(-3, 1, 60).tolist())), costs(heads)),
        }
        taught = replace(fitting, losses=per_exit(scores_of(fitting).features, self.fitting.labels, cross_entropy))
        objective = ForwardKL(BETA, cost_prior(taught.costs, PRICE, BETA))
        for kind in IMITATIONS:
            reseed("policy", seed)
            networks = scorers(kind, model, 3, self.preset.width)
            policy = LearnedPolicy(networks)
            imitate(policy, objective, taught, replace(self.preset.policy, seed=seed))
            extra = [heads[t] + _work(network, test.features[t][:2]) for t, network in enumerate(networks)]
            rows[kind] = row([policy.using("cumulative", level) for level in LEVELS], costs(extra), scores_only=False)
        return {f"{name}-{rule}": figures for rule, figures in rows.items()}

    def _trained(self, name: str, seed: int, folder: Path) -> Attached:
        network = recognition.build(Vgg16, self.data, self.preset.width, seed)
        model = network.supervised()
        recipe = replace(self.preset.network, seed=seed)
        loader = self.data.training.shuffled(self.data.augment or self.data.prepare, recipe.batch_size, seed=seed)
        if name != "final-only":
            sdn = RampedWeights(model.costs)
            oracle = Oracle(1.0, entropy=not self.preset.as_published)
            switch = {"sdn": 1.0, "stage1": 0.0 if self.preset.as_published else 0.5}[name]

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


def _merit(floor: float, row: dict[str, float]) -> tuple[float, float]:
    """Make a sort key that puts first the cheapest row that reaches the `floor`, or else the most accurate."""
    return -min(row["validation"], floor), row["validation_cost"]


def _accuracy(mistakes: Tensor) -> float:
    return 100 - 100 * float(mistakes.double().mean())


@torch.no_grad()
def _work(module: nn.Module, rows: Tensor) -> float:
    """Count the multiply-adds that `module` takes for one of the `rows`."""
    with FlopCounterMode(display=False) as counter:
        module(rows)
    return float(counter.get_total_flops()) / 2 / len(rows)


class Watched(Staged):
    """A classifier that shows its policies the class scores, then the pooled image, then the pooled feature map."""

    def __init__(self, model: Attached) -> None:
        super().__init__(model.exits)
        self.model = model
        self.costs = model.costs
        self.training = model.training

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
    """Compute the entropy, the top log-probability, and its lead over the second, as (rows, 3)."""
    logs = scores.log_softmax(1)
    first, second = logs.topk(2).values.unbind(1)
    return torch.stack([-(logs.exp() * logs).sum(1), first, first - second], 1)


class FromScores(nn.Module):
    """A scorer that runs `network` on the class scores, their statistics, and a possibly empty `code` for the exit."""

    code: Tensor

    def __init__(self, classes: int, network: nn.Module, code: Tensor) -> None:
        super().__init__()
        self.classes = classes
        self.network = network
        self.register_buffer("code", code)

    def forward(self, seen: Tensor) -> Tensor:
        scores = seen[:, : self.classes]
        joined = torch.cat([scores.softmax(1), statistics(scores), self.code.expand(len(seen), -1)], 1)
        logit: Tensor = self.network(joined)
        return logit


class FromMaps(nn.Module):
    """A scorer: a convolution and a dense layer each for the image and the feature map, then a shared `perceptron`."""

    def __init__(self, classes: int, channels: tuple[int, int], width: int, perceptron: nn.Module) -> None:
        super().__init__()
        self.sizes = (classes, channels[0] * IMAGE**2, channels[1] * MAP**2)
        self.perceptron = perceptron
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
    """Build a policy's network for each early exit, of the kind "statistics", "scores" or "maps"."""
    *taps, (classes,) = [tap.shape for tap in model.taps]

    def perceptron(inputs: int, *published: int) -> nn.Module:
        first, second = [max(round(width * size), 4) for size in published]
        hidden = nn.Linear(inputs, first), nn.ReLU(), nn.Dropout(0.2), nn.Linear(first, second), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(second, 1))

    if kind == "statistics":
        return [FromScores(classes, nn.Linear(classes + 3, 1), torch.zeros(0)) for _ in taps]
    if kind == "scores":
        shared = perceptron(classes + 3 + CODE, 600, 300)
        angles = [t / 100 ** torch.linspace(0, 1, CODE // 2) for t in range(len(taps))]
        return [FromScores(classes, shared, torch.cat([angle.sin(), angle.cos()])) for angle in angles]
    branch = max(round(128 * width**2), 2)
    shared = perceptron(8 * branch + 3, 400, 200)
    return [FromMaps(classes, (channels, shape[0]), branch, shared) for shape in taps]
