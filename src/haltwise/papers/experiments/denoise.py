"""Denoising on BSD68: DnCNN and DnCNN-stop as in Learning to Stop, and haltwise's own denoiser."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import update_bn

from haltwise.core.loop import Policy
from haltwise.core.seeding import reseed
from haltwise.core.staged import Subset, take_rows
from haltwise.core.trace import Trace
from haltwise.inference.progress import track
from haltwise.papers.denoise.networks import DnCNN, Network, PublishedDnCNN, TwoScales, convolutional_scorer
from haltwise.papers.denoise.noise import Noisy, psnr
from haltwise.papers.denoise.photos import Pair, outcomes, tile_gaps
from haltwise.papers.denoise.tiles import Tiled, Tiles
from haltwise.papers.denoise.training import FROM_SCRATCH, PATCH, stop_rules, train_network
from haltwise.papers.experiments import saving
from haltwise.papers.experiments.grey_images import Crops, Sigmas, noised, read_sets
from haltwise.papers.experiments.saving import Account
from haltwise.papers.experiments.workspace import Table, Workspace
from haltwise.runtimes.base import Torch
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Fixed, Rule
from haltwise.training.losses import squared_error
from haltwise.training.methods import prune, train_exits, train_jointly, train_policy
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import BestExit, DeepSupervision, FinalOnly, Joint, Objective, Oracle
from haltwise.training.recipe import Recipe

SIGMAS = (35, 45, 55, 65, 75)
TRAINED = SIGMAS[:3]
PUBLISHED: Table = {
    "dncnn": {"35": 27.60, "45": 26.56, "55": 25.71, "65": 22.19, "75": 17.90},
    "dncnn-stop": {"35": 27.61, "45": 26.59, "55": 25.79, "65": 23.56, "75": 18.62},
    "bm3d": {"35": 26.81, "45": 25.97, "55": 25.21, "65": 24.60, "75": 24.08},
    "wnnm": {"35": 27.36, "45": 26.31, "55": 25.50, "65": 24.92, "75": 24.39},
}
BETA = 0.1
#: `denoiser-stop` may lose this many dB on validation data, at every sigma that it was trained on.
ALLOWED = 0.08
error = partial(squared_error, summed=True)


class Preset(NamedTuple):
    denoiser: Recipe
    #: DnCNN's width and depth; the side of its patches, and of the crops on which its policy learns.
    shape: tuple[int, int]
    patch: int
    crop: int
    #: The recipes of the plain net; of the new heads' warm-up, if any; and of Stages I, II and III.
    plain: Recipe
    heads: Recipe | None
    stages: tuple[Recipe, Recipe, Recipe]


def _published(steps: int, batch_size: int, lr: float, on_patches: bool) -> Recipe:
    recipe = Recipe(steps=steps, batch_size=batch_size, lr=lr, every=500)
    if on_patches:
        return replace(recipe, schedule=lambda optimizer, steps: StepLR(optimizer, steps // 2, 0.1))
    return replace(recipe, optimizer=partial(torch.optim.Adam, weight_decay=1e-5))


def _mixed(steps: int, lr: float, batch_size: int) -> Recipe:
    return replace(muon_recipe(steps, lr, batch_size), precision="bf16")


PRESETS = {
    "smoke": Preset(
        muon_recipe(2, 0.01, 2), (4, 4), 16, 16, muon_recipe(2, 0.01), muon_recipe(1, 0.01), (muon_recipe(2, 0.01),) * 3
    ),
    "cpu": Preset(
        muon_recipe(10_000, FROM_SCRATCH),
        (64, 20),
        40,
        64,
        muon_recipe(2400, 0.015, 8),
        muon_recipe(80, 0.003, 8),
        (muon_recipe(160, 0.002, 8), muon_recipe(40, 0.01, 4), muon_recipe(20, 0.0003, 4)),
    ),
    "gpu": Preset(
        _mixed(5000, FROM_SCRATCH, 64),
        (64, 20),
        50,
        120,
        _mixed(2500, 0.02, 128),
        _mixed(800, 0.01, 64),
        (_mixed(600, 0.003, 64), _mixed(200, 0.01, 16), _mixed(100, 0.0005, 16)),
    ),
    # Fifty epochs of 403,200 patches, and a hundred of 320 images.
    "paper": Preset(
        muon_recipe(200_000, FROM_SCRATCH / 2, 32),
        (64, 20),
        50,
        180,
        _published(78_750, 256, 1e-3, True),
        None,
        (_published(78_750, 256, 1e-4, True), _published(2000, 16, 1e-3, False), _published(2000, 16, 1e-4, False)),
    ),
}


def run(workspace: Workspace) -> Table:
    experiment = _Experiment(workspace)
    return workspace.rows({"denoiser": experiment.denoiser, "dncnn": experiment.dncnn})


class _Experiment:
    """The images of the experiment, and a method for each group of rows. `cost` is the mean share of the depth."""

    def __init__(self, workspace: Workspace) -> None:
        self.preset = PRESETS[workspace.preset]
        self.device = workspace.device
        self.runtime = Torch(self.device, workspace.precision)
        self.as_published = workspace.is_paper
        self.training, validation, test = read_sets(workspace)
        self.validation = noised(validation, _levels(TRAINED), "validation", self.device)
        self.test = noised(test, _levels(SIGMAS), "test", self.device)

    def denoiser(self, folder: Path) -> Table:
        """Train our own denoiser, and compare its policy with its fixed depths. Here `cost` counts multiply-adds."""
        reseed("denoiser")
        network = TwoScales(colour=False)
        train_network(network, Crops(self.training, _any_trained, PATCH, self.device), self.preset.denoiser, folder)
        runtime = Tiled(self.device)
        reseed("policy")
        pairs = noised(self.training, _levels(TRAINED), "policy", self.device)
        trace = tile_gaps(network, network, network.exits - 1, pairs, runtime.tile)
        learned = [rule for family in stop_rules(trace, 0.1, len(self.training), 0) for rule in family]
        fixed = saving.fixed_rules(network)
        depths, tried = _accounts(network, runtime, fixed + learned, self.validation)
        costs = {}
        for rule, account in zip(fixed + learned, tried, strict=True):
            gaps = account.losses - depths.losses[:, -1]
            if gaps.view(-1, len(TRAINED)).mean(0).max() <= ALLOWED:
                costs[rule] = float(account.mean().costs)
        families = {"denoiser": fixed[-1:], "denoiser-stop": learned + fixed[-1:], "denoiser-fixed": fixed}
        chosen = [min(rules, key=lambda rule: costs.get(rule, torch.inf)) for rules in families.values()]
        depths, own = _accounts(network, runtime, chosen, self.test)
        found = dict(zip(families, own, strict=True))
        found["denoiser-stop-equal-cost"] = saving.as_costly(found["denoiser-stop"], depths)
        table = {row: _figures(-losses, paid / depths.mean().costs[-1]) for row, (losses, paid) in found.items()}
        table["denoiser-stop"] |= saving.figures(found["denoiser-stop"], depths)
        return table

    def dncnn(self, folder: Path) -> Table:
        """Train DnCNN and DnCNN-stop. The plain net trains on as long as the heads and Stage I, for one budget."""
        reseed("dncnn")
        preset = self.preset
        network = PublishedDnCNN(*preset.shape)
        patches = Crops(self.training, _any_trained, preset.patch, self.device)
        last = network.exits - 1

        def train(model: DnCNN | Subset, objective: Objective, recipe: Recipe, name: str, seed: int) -> None:
            recipe = replace(recipe, seed=seed)
            train_exits(model, objective, error, _draws(patches, recipe), recipe, folder=folder / name)

        train(Subset(network, [last]), FinalOnly(), preset.plain, "plain", 0)
        plain = Subset(copy.deepcopy(network), [last])
        if preset.heads:
            train(plain, FinalOnly(), preset.heads, "plain-heads", 1)
            train(network, DeepSupervision(1 / last), preset.heads, "heads", 1)
        train(plain, FinalOnly(), preset.stages[0], "plain-on", 2)
        train(network, Oracle(BETA, entropy=not self.as_published), preset.stages[0], "one", 2)
        for model in (plain, network):
            self._settle(model, patches)
        whole = [(Noisy.of(noisy), clean) for noisy, clean in self.validation]
        best = int(self._trace(network, whole).losses.log().mean(0).argmin())
        fixed = self._whole(Subset(network, [best]), Fixed())
        rows = {"dncnn": self._whole(plain, Fixed()), "dncnn-stop-fixed": fixed}
        return rows | self._stopping(network, {(best,): fixed}, folder)

    def _stopping(self, network: DnCNN, scored: Mapping[tuple[int, ...], dict[str, float]], folder: Path) -> Table:
        """Run Stages II and III on four fifths of the training images, after the rest have chosen the exits to keep.

        Where only one is kept, there is no policy, and its row may be among those `scored` already.
        """
        _, second, third = self.preset.stages
        cut = len(self.training) * 4 // 5
        crops = Crops(self.training[:cut], _any_trained, self.preset.crop, self.device, [1])
        held = Crops(self.training[cut:], _any_trained, self.preset.crop, self.device, [1])
        reseed("pruning", device=self.device)
        draws = list(map(_draws(held, second), range(cut // 16 + 1)))
        pruned, _ = prune(network.eval(), self._trace(network, draws), 1e-6)
        policy = LearnedPolicy(convolutional_scorer(self.preset.shape[0])).to(self.device)
        train_policy(pruned, policy, BestExit(BETA), error, _draws(crops, second), second, folder=folder / "two")
        rows = {"dncnn-stop": (scored.get(pruned.kept) or self._whole(pruned, policy)) | {"exits": pruned.exits}}
        data = _draws(crops, third)
        recipe = replace(third, seed=1)
        train_jointly(pruned, policy, _third_stage, error, data, recipe, detach_features=True, folder=folder / "three")
        self._settle(pruned, crops)
        return rows | {"dncnn-stop-tuned": self._whole(pruned, policy)}

    def _settle(self, model: DnCNN | Subset, patches: Crops) -> None:
        """Estimate the batch statistics afresh, since running ones follow the last few batches' mix of sigmas."""
        reseed("statistics", device=self.device)
        update_bn(([patches.draw(self.preset.plain.batch_size)[0]] for _ in range(len(self.training) // 4)), model)

    def _trace(self, network: DnCNN, batches: list[tuple[Noisy, Tensor]]) -> Trace:
        plain = DnCNN(*self.preset.shape).to(self.device)  # Its features are small enough to keep.
        plain.load_state_dict(network.state_dict())
        with self.runtime.autocast():
            return Trace.record(plain.eval(), batches, error)

    def _whole(self, model: Subset, policy: Policy) -> dict[str, float]:
        runner = self.runtime.runner(model.eval(), policy.eval())
        scores = []
        costs = []
        for noisy, clean in track(self.test, "Scoring"):
            result = runner(Noisy.of(noisy))
            scores.append(psnr(result.output, clean))
            costs.append(result.cost)
        return _figures(torch.cat(scores), torch.cat(costs))


def _accounts(
    network: Network, runtime: Tiled, rules: Sequence[Rule], pairs: Sequence[Pair]
) -> tuple[Account, list[Account]]:
    """Measure every image's negated PSNR and its multiply-adds, at the fixed depths and under each rule.

    A fixed depth runs on whole images. A rule pays for its tiles' overlaps, its heads and its policy.
    """
    every = [*saving.fixed_rules(network), *rules]
    by_kept = {rule.kept: rule for rule in every}  # Policies with the same exits are of one size.

    @cache
    def tile_work(kept: tuple[int, ...], shape: torch.Size) -> Tensor:
        tiles = Tiles(torch.rand(shape, device=runtime.device), runtime.side(len(kept)), network.colour)
        tile: Noisy = take_rows(next(tiles.batches()), torch.zeros(1, dtype=torch.long, device=runtime.device))
        return saving.work(network, by_kept[kept], tile)

    losses = torch.empty(len(pairs), len(every))
    costs = torch.empty_like(losses)
    for image, pair in enumerate(pairs):
        baseline, found = outcomes(network, network, network.exits - 1, pair, runtime, every)
        for column, (rule, outcome) in enumerate(zip(every, found, strict=True)):
            losses[image, column] = baseline + outcome.losses
            costs[image, column] = tile_work(rule.kept, pair[0].shape)[outcome.exits].sum()
    depths = network.exits
    own = [Account(losses[:, column], costs[:, column]) for column in range(depths, len(every))]
    return Account(losses[:, :depths], costs[:, :depths]), own


def _figures(scores: Tensor, costs: Tensor) -> dict[str, float]:
    """Average a row from the PSNR and the cost of each test image, at each of the `SIGMAS` in turn."""
    means = scores.view(-1, len(SIGMAS)).mean(0).tolist()
    row = {str(sigma): round(mean, 3) for sigma, mean in zip(SIGMAS, means, strict=True)}
    return row | {"cost": round(float(costs.mean()), 3)}


def _levels(sigmas: Sequence[float]) -> list[Sigmas]:
    return [partial(torch.full_like, fill_value=sigma) for sigma in sigmas]


def _any_trained(clean: Tensor) -> Tensor:
    """Draw one of the evenly spaced `TRAINED` sigmas (rows, 1, 1, 1) for each image."""
    return TRAINED[0] + (TRAINED[1] - TRAINED[0]) * torch.randint_like(clean[:, :1, :1, :1], len(TRAINED))


def _third_stage(losses: Tensor, log_q: Tensor) -> Tensor:
    """Compute the authors' Stage III loss: the expected error under the policy, plus Stage II's loss."""
    return Joint(1e-9)(losses / 2, log_q) + BestExit(BETA)(losses, log_q)


def _draws(patches: Crops, recipe: Recipe) -> Callable[[int], tuple[Noisy, Tensor]]:
    def draw(_: int) -> tuple[Noisy, Tensor]:
        noisy, (clean, _noise) = patches.draw(recipe.batch_size)
        return noisy, clean

    return draw
