"""Denoising on BSD68: DnCNN and DnCNN-stop as in Learning to Stop, and haltwise's own denoiser."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import StepLR
from torch.optim.swa_utils import update_bn
from torch.utils._pytree import tree_map

from haltwise.core.loop import Policy
from haltwise.core.loop import run as run_staged
from haltwise.core.seeding import reseed
from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.data.photos import from_unit, to_unit
from haltwise.experiments.datasets import PublicDataset, members
from haltwise.experiments.workspace import Table, Workspace
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.images import Packed, open_image
from haltwise.runtimes.base import Runner
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Fixed, Rule
from haltwise.tasks.denoise.networks import DnCNN, PublishedDnCNN, TwoScales, convolutional_scorer
from haltwise.tasks.denoise.noise import Noise, Noisy, psnr
from haltwise.tasks.denoise.patches import Patches, PhotoSet
from haltwise.tasks.denoise.photos import Pair, outcomes, tile_gaps
from haltwise.tasks.denoise.tiles import Tiled
from haltwise.tasks.denoise.training import FROM_SCRATCH, PATCH, stop_rules, train_network
from haltwise.tasks.held_out import Outcome
from haltwise.training.losses import squared_error
from haltwise.training.methods import prune, train_exits, train_jointly, train_policy
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import BestExit, FinalOnly, Joint, MeanOverExits, Objective, Oracle
from haltwise.training.recipe import Recipe

HOME = "github.com/cszn/DnCNN"
SETS = [PublicDataset(names[0], names, HOME) for names in (["Train400"], ["Set12"], ["BSD68", "Set68"])]
SCALES = (1, 0.9, 0.8, 0.7)
SIGMAS = (35, 45, 55, 65, 75)
NOISE = Noise((35, 45, 55), stored=False)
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
    #: Of the plain net; of the new heads' warm-up, if any; and of Stages I, II and III.
    plain: Recipe
    heads: Recipe | None
    stages: tuple[Recipe, Recipe, Recipe]


def _published(steps: int, batch_size: int, lr: float, on_patches: bool) -> Recipe:
    recipe = Recipe(steps=steps, batch_size=batch_size, lr=lr, every=500)
    if on_patches:
        return replace(recipe, schedule=lambda optimizer, steps: StepLR(optimizer, steps // 2, 0.1))
    return replace(recipe, optimizer=partial(torch.optim.Adam, weight_decay=1e-5))


PRESETS = {
    "smoke": Preset(
        muon_recipe(2, 0.01, 2), (4, 4), 16, 16, muon_recipe(2, 0.01), muon_recipe(1, 0.01), (muon_recipe(2, 0.01),) * 3
    ),
    "cpu": Preset(
        muon_recipe(10_000, FROM_SCRATCH),
        (16, 20),
        32,
        64,
        muon_recipe(2000, 0.02, 10),
        muon_recipe(300, 0.01, 10),
        (muon_recipe(400, 0.005, 10), muon_recipe(150, 0.01, 6), muon_recipe(60, 0.001, 6)),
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
    """Train400 trains, Set12 chooses, and BSD68 is only scored. `cost` is a row's mean share of its full depth."""

    def __init__(self, workspace: Workspace) -> None:
        self.preset = PRESETS[workspace.preset]
        self.device = workspace.device
        self.as_published = workspace.is_paper
        reseed("denoise")
        if workspace.is_smoke:
            self.training, validation, self.test = [blobs(count, 24) for count in (5, 2, 2)]
        else:
            self.training, validation, self.test = [read_set(published, workspace.data) for published in SETS]
        self.validation = noised(validation, NOISE.sigmas, "validation", self.device)

    def denoiser(self, folder: Path) -> Table:
        reseed("denoiser")
        network = TwoScales(colour=False)
        runtime = Tiled(self.device)
        train_network(network, Patches(PhotoSet(rescaled(self.training)), NOISE, PATCH), self.preset.denoiser, folder)
        last = network.exits - 1
        pairs = noised(self.training, NOISE.sigmas, "policy", self.device)
        families = stop_rules(tile_gaps(network, network, last, pairs, runtime.tile), 0.1, len(self.training), 0)
        fixed = [Rule((t,), Fixed()) for t in range(network.exits)]
        learned = [rule for family in families for rule in family]
        tried = [outcomes(network, network, last, pair, runtime, fixed + learned)[1] for pair in self.validation]
        costs = {}
        for rule, per_image in zip(fixed + learned, zip(*tried, strict=True), strict=True):
            exits, gaps, *_ = Outcome.joined(per_image)
            if gaps.view(-1, len(NOISE.sigmas)).mean(0).max() <= ALLOWED:
                costs[rule] = float(torch.tensor(network.costs)[list(rule.kept)][exits].mean())

        def cheapest(rules: list[Rule]) -> dict[str, float]:
            best = min(rules, key=lambda rule: costs.get(rule, torch.inf))
            return self._row(runtime.runner(Subset(network, best.kept), best.policy))

        full = fixed[-1:]
        return {
            "denoiser": cheapest(full),
            "denoiser-stop": cheapest(learned + full),
            "denoiser-fixed": cheapest(fixed),
        }

    def dncnn(self, folder: Path) -> Table:
        """The plain net trains on for as many batches as the heads and Stage I get, so that both have one budget."""
        reseed("dncnn")
        preset = self.preset
        network = PublishedDnCNN(*preset.shape)
        patches = Patches(PhotoSet(rescaled(self.training)), NOISE, preset.patch)
        last = network.exits - 1

        def train(model: DnCNN | Subset, objective: Objective, recipe: Recipe, name: str, seed: int) -> None:
            recipe = replace(recipe, seed=seed)
            train_exits(model, objective, error, _draws(patches, recipe), recipe, folder=folder / name)

        train(Subset(network, [last]), FinalOnly(), preset.plain, "plain", 0)
        plain = Subset(copy.deepcopy(network), [last])
        if preset.heads:
            train(plain, FinalOnly(), preset.heads, "plain-heads", 1)
            train(network, MeanOverExits(), preset.heads, "heads", 1)
        train(plain, FinalOnly(), preset.stages[0], "plain-on", 2)
        train(network, Oracle(BETA, entropy=not self.as_published), preset.stages[0], "one", 2)
        for model in (plain, network):
            self._settle(model, patches)
        whole = [(Noisy.of(noisy), clean) for noisy, clean in self.validation]
        best = int(self._trace(network, whole).losses.log().mean(0).argmin())
        rows = {"dncnn": self._whole(plain, Fixed()), "dncnn-stop-fixed": self._whole(Subset(network, [best]), Fixed())}
        return rows | self._stopping(network, folder)

    def _stopping(self, network: DnCNN, folder: Path) -> Table:
        """Stages II and III learn on four fifths of the training images, and the rest say which exits to keep."""
        _, second, third = self.preset.stages
        cut = len(self.training) * 4 // 5
        crops = Patches(PhotoSet(self.training[:cut]), NOISE, self.preset.crop)
        held = Patches(PhotoSet(self.training[cut:]), NOISE, self.preset.crop)
        reseed("pruning")
        draws = tree_map(lambda part: part.to(self.device), list(map(_draws(held, second), range(cut // 16 + 1))))
        pruned, _ = prune(network.eval(), self._trace(network, draws), 1e-6)
        policy = LearnedPolicy(convolutional_scorer(self.preset.shape[0])).to(self.device)
        train_policy(pruned, policy, BestExit(BETA), error, _draws(crops, second), second, folder=folder / "two")
        rows = {"dncnn-stop": self._whole(pruned, policy) | {"exits": pruned.exits}}
        data = _draws(crops, third)
        recipe = replace(third, seed=1)
        train_jointly(pruned, policy, _third_stage, error, data, recipe, detach_features=True, folder=folder / "three")
        self._settle(pruned, crops)
        return rows | {"dncnn-stop-tuned": self._whole(pruned, policy)}

    def _settle(self, model: DnCNN | Subset, patches: Patches) -> None:
        """Running batch statistics remember only the last few batches, whose mix of sigmas is a matter of chance."""
        reseed("statistics")
        batches = (patches.draw(self.preset.plain.batch_size)[0] for _ in range(len(self.training) // 4))
        update_bn(([Noisy(*(part.to(self.device) for part in noisy))] for noisy in batches), model)

    def _trace(self, network: DnCNN, batches: list[tuple[Noisy, Tensor]]) -> Trace:
        plain = DnCNN(*self.preset.shape).to(self.device)  # Its features are small enough to keep.
        plain.load_state_dict(network.state_dict())
        return Trace.record(plain.eval(), batches, error)

    def _whole(self, model: Subset, policy: Policy) -> dict[str, float]:
        return self._row(lambda noisy: run_staged(model.eval(), policy.eval(), Noisy.of(noisy)))

    def _row(self, runner: Runner) -> dict[str, float]:
        row = {}
        costs = []
        for sigma in SIGMAS:
            scores = []
            for noisy, clean in noised(self.test, [sigma], "test", self.device):
                result = runner(noisy)
                scores.append(psnr(result.output, clean))
                costs.append(result.cost)
            row[str(sigma)] = round(float(torch.cat(scores).mean()), 3)
        return row | {"cost": round(float(torch.cat(costs).mean()), 3)}


def _third_stage(losses: Tensor, log_q: Tensor) -> Tensor:
    """The authors' Stage III: the expected error under the policy, and Stage II's loss beside it."""
    return Joint(1e-9)(losses / 2, log_q) + BestExit(BETA)(losses, log_q)


def _draws(patches: Patches, recipe: Recipe) -> Callable[[int], tuple[Noisy, Tensor]]:
    def draw(_: int) -> tuple[Noisy, Tensor]:
        noisy, (clean, _noise) = patches.draw(recipe.batch_size)
        return noisy, clean

    return draw


def read_set(published: PublicDataset, folder: Path | None) -> list[Tensor]:
    """Its 8-bit images (1, height, width)."""
    source = published.find(folder)
    files = dict(members(source, lambda name: name.suffix.lower() == ".png"))
    if not files:
        raise HaltwiseError(f"Expected the PNG files of {published.title} in {source}, but found none. Get it again.")
    images = (open_image(Packed(str(source / name), files[name]), "L") for name in sorted(files))
    return [torch.from_numpy(np.array(image))[None] for image in images]


def blobs(count: int, side: int) -> list[Tensor]:
    """Smooth random images, for a run without data."""
    return list(from_unit(F.interpolate(torch.rand(count, 1, 4, 4), side, mode="bicubic"), torch.uint8))


def rescaled(images: Sequence[Tensor]) -> list[Tensor]:
    """Each image at all of the paper's `SCALES`."""
    units = [to_unit(image)[None] for image in images]
    resized = (F.interpolate(unit, scale_factor=scale, mode="bicubic") for scale in SCALES for unit in units)
    return [from_unit(image[0], torch.uint8) for image in resized]


def noised(images: Iterable[Tensor], sigmas: Sequence[float], role: str, device: torch.device) -> list[Pair]:
    """Every image at every sigma, neither clipped nor rounded. All rows of the table see the same noise."""
    pairs = []
    for number, image in enumerate(images):
        for sigma in sigmas:
            reseed(role, number, sigma)
            clean = to_unit(image)[None]
            pairs.append((Noise([sigma], stored=False)(clean).to(device), clean.to(device)))
    return pairs
