"""Denoising a mixed workload, with a stop for each tile.

Every image of BSD68 comes twice: at one sigma from 5 to 75, and with a sigma that rises from 5 to 75 across it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.core.seeding import reseed
from haltwise.core.staged import take_rows
from haltwise.papers.denoise.borders import RandomStops
from haltwise.papers.denoise.networks import Network, TwoScales
from haltwise.papers.denoise.noise import Noisy, decibels
from haltwise.papers.denoise.photos import Pair, outcomes, tile_gaps
from haltwise.papers.denoise.tiles import Tiled, Tiles
from haltwise.papers.denoise.training import FROM_SCRATCH, PATCH, stop_rules, train_network
from haltwise.papers.experiments import saving
from haltwise.papers.experiments.grey_images import Crops, noised, read_sets
from haltwise.papers.experiments.saving import Account
from haltwise.papers.experiments.workspace import Table, Workspace
from haltwise.stopping.rules import Rule
from haltwise.training.muon import muon_recipe
from haltwise.training.recipe import Recipe

LEAST_SIGMA = 5
GREATEST_SIGMA = 75
#: What the rule may lose on validation images against the best fixed depth, in dB. It is `fit`'s default.
ALLOWED = 0.1
#: The sides of the tiles of the `hindsight` rows, and the dB that a further exit must gain there.
CEILINGS = (32, 64, 128)
PRICE = 0.1


class Preset(NamedTuple):
    width: int
    depth: int
    recipe: Recipe
    #: The sides of tiles that are tried; the images that the policies learn on; and the draws of each validation image.
    tiles: tuple[int, ...]
    mosaics: int
    draws: int


PRESETS = {
    "smoke": Preset(4, 3, muon_recipe(2, 0.01, 2), (20,), 1, 1),
    "cpu": Preset(32, 8, muon_recipe(8000, FROM_SCRATCH), (256,), 50, 2),
    "gpu": Preset(64, 8, replace(muon_recipe(6000, FROM_SCRATCH, 64), precision="bf16"), (128, 256), 100, 4),
    # The paper has no such workload.
    "paper": Preset(64, 12, muon_recipe(200_000, FROM_SCRATCH / 2, 32), (128, 176, 256), 1000, 8),
}


def even(clean: Tensor) -> Tensor:
    """Draw one sigma (rows, 1, 1, 1) for each image."""
    return LEAST_SIGMA + (GREATEST_SIGMA - LEAST_SIGMA) * torch.rand_like(clean[:, :1, :1, :1])


def varying(clean: Tensor) -> Tensor:
    """Draw sigmas (rows, 1, height, width) that rise evenly over the whole range, in a random direction."""
    angle = 2 * math.pi * torch.rand_like(clean[:, :1, :1, :1])
    down = torch.linspace(-1, 1, clean.shape[2], device=clean.device)[:, None]
    across = torch.linspace(-1, 1, clean.shape[3], device=clean.device)
    slope = (angle.cos() * down + angle.sin() * across) / (angle.cos().abs() + angle.sin().abs())
    return LEAST_SIGMA + (GREATEST_SIGMA - LEAST_SIGMA) * (slope + 1) / 2


def either(clean: Tensor) -> Tensor:
    return torch.where(torch.rand_like(clean[:, :1, :1, :1]) < 0.5, even(clean), varying(clean))


KINDS = {"even": even, "varying": varying}


def run(workspace: Workspace) -> Table:
    return workspace.once("stop", partial(_rows, workspace))


def _rows(workspace: Workspace, folder: Path) -> Table:
    preset = PRESETS[workspace.preset]
    device = workspace.device
    training, validation, test = read_sets(workspace)
    reseed("denoiser")
    network = TwoScales(preset.width, preset.depth, colour=False)
    # With deep supervision alone, so that every depth is trained on the whole workload.
    train_network(RandomStops(network), Crops(training, either, PATCH, device), preset.recipe, folder)
    runtime, rule = _chosen(network, preset, training, validation, device)
    pairs = noised(test, KINDS.values(), "test", device)
    fixed, [own] = accounts(network, runtime, [rule], pairs)
    whole = fixed.mean().costs[-1]
    table = {"stop": _row(own, whole) | saving.figures(own, fixed) | {"tile": runtime.tile}}
    for place, kind in enumerate(KINDS):
        units = slice(place, None, len(KINDS))
        table["stop"][f"saving_{kind}"] = round(saving.saving(own.take(units), fixed.take(units)), 3)
    runner = partial(saving.runner, runtime, network)
    table["stop"]["clock"] = saving.clock(runner, rule, own, fixed, [noisy for noisy, _ in pairs], device)
    for depth in range(network.exits):
        table[f"fixed-{depth + 1}"] = _row(Account(fixed.losses[:, depth], fixed.costs[:, depth]), whole)
    for side, ceiling in zip(CEILINGS, _in_hindsight(network, pairs, fixed), strict=True):
        table[f"hindsight-{side}"] = _row(ceiling, whole) | saving.figures(ceiling, fixed)
    return table


def _chosen(
    network: Network, preset: Preset, training: list[Tensor], validation: list[Tensor], device: torch.device
) -> tuple[Tiled, Rule]:
    """Choose the tile, the policy and the threshold that are cheapest on validation images."""
    fitting = noised(_mosaics(training, preset.mosaics), KINDS.values(), "policy", device)
    tuning = noised(validation * preset.draws, KINDS.values(), "validation", device)
    tried: dict[tuple[Tiled, Rule], Account] = {}
    for tile in preset.tiles:
        reseed("policy")
        runtime = Tiled(device, tile=tile)
        trace = tile_gaps(network, network, network.exits - 1, fitting, tile)
        families = stop_rules(trace, ALLOWED, 10 * preset.mosaics, 0)
        rules = [rule for family in families for rule in family] or saving.fixed_rules(network)
        fixed, own = accounts(network, runtime, rules, tuning)
        tried |= {(runtime, rule): account for rule, account in zip(rules, own, strict=True)}
    return saving.cheapest_within(ALLOWED, list(tried), tried.__getitem__, fixed)


def _mosaics(images: list[Tensor], count: int) -> Iterator[Tensor]:
    """Join `images` at random into mosaics of two by three, since one image is hardly larger than a tile."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        chosen = torch.randperm(len(images), generator=generator)[:6].view(2, 3).tolist()
        yield torch.cat([torch.cat([images[index] for index in row], 2) for row in chosen], 1)


def accounts(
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


@torch.no_grad()
def _in_hindsight(network: Network, pairs: Sequence[Pair], fixed: Account) -> list[Account]:
    """Let the clean image choose every tile's exit, with no overlap, for each side of tile among the `CEILINGS`."""
    losses = torch.empty(len(CEILINGS), len(pairs))
    costs = torch.empty_like(losses)
    for image, (noisy, clean) in enumerate(pairs):
        squares = (torch.cat(network(Noisy.of(noisy))).clamp(0, 1) - clean).square().cpu()
        maps = torch.cat([squares, torch.ones_like(squares[:1])]) / clean.numel()
        for row, side in enumerate(CEILINGS):
            sums = F.avg_pool2d(maps, side, ceil_mode=True, divisor_override=1).flatten(1)
            errors, areas = sums[:-1], sums[-1]
            in_decibels = 10 / math.log(10) * errors / errors[-1].sum()
            exits = (in_decibels + PRICE * torch.arange(network.exits)[:, None] * areas).argmin(0)
            losses[row, image] = decibels(errors.gather(0, exits[None]).sum())
            costs[row, image] = fixed.costs[image, exits] @ areas
    return list(map(Account, losses, costs))


def _row(account: Account, whole: Tensor) -> dict[str, float]:
    """Make a row of the PSNR over all images and by kind, and of the cost as a share of the `whole` network's."""
    losses = {"psnr": account.losses} | {kind: account.losses[k :: len(KINDS)] for k, kind in enumerate(KINDS)}
    row = {name: round(-float(values.mean()), 3) for name, values in losses.items()}
    return row | {"cost": round(float(account.mean().costs / whole), 3)}
