"""Denoising a mixed workload, with a stop for each of many small tiles that share their borders.

Every image of BSD68 comes twice: at one sigma from 5 to 75, and with a sigma that rises from 5 to 75 across it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from haltwise.core.seeding import reseed
from haltwise.core.staged import Subset
from haltwise.core.trace import Trace
from haltwise.inference.progress import track
from haltwise.papers.denoise.networks import TwoScales
from haltwise.papers.denoise.noise import Noisy, decibels, error
from haltwise.papers.denoise.photos import Pair
from haltwise.papers.denoise.training import FROM_SCRATCH, PATCH, stop_rules, train_network
from haltwise.papers.experiments import saving
from haltwise.papers.experiments.borders import RandomStops, SharedTiles, denoise
from haltwise.papers.experiments.grey_images import Crops, noised, read_sets
from haltwise.papers.experiments.saving import Account
from haltwise.papers.experiments.workspace import Table, Workspace
from haltwise.runtimes.base import Runner, Torch
from haltwise.stopping.rules import Rule
from haltwise.training.muon import muon_recipe
from haltwise.training.recipe import Recipe

LEAST_SIGMA = 5
GREATEST_SIGMA = 75
#: What the rule may lose on validation images against the best fixed depth, in dB. It is `fit`'s default.
ALLOWED = 0.1
#: The dB that a further block must gain. A ceiling takes the highest of these that loses no more than `ALLOWED`.
PRICES = torch.logspace(-2.5, 0, 51)


class Preset(NamedTuple):
    width: int
    depth: int
    recipe: Recipe
    #: The sides of the tiles to try. The rows of all but the first have the side in their names.
    tiles: tuple[int, ...]
    #: The images that the policies learn on, and the draws of each validation image.
    mosaics: int
    draws: int


PRESETS = {
    "smoke": Preset(4, 3, muon_recipe(2, 0.01, 2), (8, 12), 1, 1),
    "cpu": Preset(32, 8, muon_recipe(8000, FROM_SCRATCH), (32, 16, 64), 50, 2),
    "gpu": Preset(64, 8, replace(muon_recipe(6000, FROM_SCRATCH, 64), precision="bf16"), (32, 16), 100, 4),
    # The paper has no such workload.
    "paper": Preset(64, 12, muon_recipe(200_000, FROM_SCRATCH / 2, 32), (32, 16, 64), 1000, 8),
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
    fitting = noised(_mosaics(training, preset.mosaics), KINDS.values(), "policy", device)
    tuning = noised(validation * preset.draws, KINDS.values(), "validation", device)
    pairs = noised(test, KINDS.values(), "test", device)
    table: Table = {}
    for side in preset.tiles:
        rule = _chosen(network, *(_unrolled(network, each, side) for each in (fitting, tuning)))
        images = _unrolled(network, pairs, side)
        fixed = _stacked(image.fixed for image in images)
        rows = {"stop": _stop_row(network, rule, side, pairs, fixed)} | _ceilings(images, fixed)
        table |= {name if side == preset.tiles[0] else f"{name}-{side}": row for name, row in rows.items()}
    depths = (Account(fixed.losses[:, depth], fixed.costs[:, depth]) for depth in range(network.exits))
    return table | {f"fixed-{depth}": _row(account, fixed) for depth, account in enumerate(depths, 1)}


def _stop_row(network: TwoScales, rule: Rule, side: int, pairs: Sequence[Pair], fixed: Account) -> dict[str, float]:
    """Run `rule` on tiles of that `side`, and compare it with the `fixed` depths in multiply-adds and by the clock."""
    device = pairs[0][0].device

    def runner(rule: Rule) -> Runner:
        """Make the runner of a rule. A fixed depth runs on whole images."""
        if len(rule.kept) == 1:
            whole = saving.runner(Torch(device), network, rule)
            return lambda images: whole(Noisy.of(images))
        return partial(denoise, Subset(network, rule.kept), deepcopy(rule.policy).to(device), side)

    own = _stacked(_measured(runner(rule), pair) for pair in track(pairs, "Scoring"))
    row = _row(own, fixed) | _figures(own, fixed)
    for place, kind in enumerate(KINDS):
        units = slice(place, None, len(KINDS))
        row[f"saving_{kind}"] = round(saving.saving(own.take(units), fixed.take(units)), 3)
    return row | {"clock": saving.clock(runner, rule, own, fixed, [noisy for noisy, _ in pairs], device)}


def _ceilings(images: Sequence["Unrolled"], fixed: Account) -> Table:
    """Choose every tile's exit by what no policy can see: the last exit's answer, and then the clean image."""

    def at_price(losses: list[Tensor], price: Tensor) -> Account:
        exits = [(each + price * torch.arange(each.shape[1])).argmin(1) for each in losses]
        return _stacked(map(Unrolled.at, images, exits))

    known = {"lookahead": [image.changes for image in images], "hindsight": [image.trace.losses for image in images]}
    table = {}
    for name, losses in known.items():
        best = saving.cheapest_within(ALLOWED, [at_price(losses, price) for price in PRICES], lambda own: own, fixed)
        table[name] = _row(best, fixed) | _figures(best, fixed)
    return table


class Unrolled:
    """One image's tiles at every exit, while none stops. It estimates a rule as if no tile's stop touched another."""

    @torch.no_grad()
    def __init__(self, network: TwoScales, pair: Pair, side: int, work: Tensor) -> None:
        noisy, clean = pair
        tiles = SharedTiles(network, noisy, side)
        truth, inside = map(tiles.grid.cut, (clean, torch.ones_like(clean)))
        answers = []
        features = []
        for t in range(network.exits):
            tiles.run_through(t)
            features.append(tiles.observe().cpu())
            answers.append(tiles.read(t, tiles.places).clamp(0, 1))

        def distances(target: Tensor) -> Tensor:
            squares = [((answer - target) * inside).square().sum((1, 2, 3)) for answer in answers]
            return torch.stack(squares, 1).cpu() / clean.numel()

        #: Each tile's part (tiles, exits) of the image's mean squared error.
        self.errors = distances(truth)
        self.fixed = Account(decibels(self.errors.sum(0)), work)
        # A tile is charged for its part of the image's loss in dB, so a clear sky, which has little, may stop early.
        to_decibels = 10 / math.log(10) * len(self.errors) / self.errors[:, -1].sum()
        self.trace = Trace(to_decibels * (self.errors - self.errors[:, -1:]), features, torch.tensor(network.costs))
        #: What each exit is expected to lose (tiles, exits), if the last one's answer is the best guess at the truth.
        self.changes = to_decibels * distances(answers[-1])

    def at(self, exits: Tensor) -> Account:
        return Account(decibels(self.errors.gather(1, exits[:, None]).sum()), self.fixed.costs[exits].mean())


def _unrolled(network: TwoScales, pairs: Sequence[Pair], side: int) -> list[Unrolled]:
    by_shape = {noisy.shape: noisy for noisy, _ in pairs}
    work = {shape: saving.fixed_work(network, Noisy.of(noisy)) for shape, noisy in by_shape.items()}
    return [Unrolled(network, pair, side, work[pair[0].shape]) for pair in track(pairs, "Tracing")]


def _measured(runner: Runner, pair: Pair) -> Account:
    """Run one image, and return its negated PSNR and all the multiply-adds that it took."""
    noisy, clean = pair
    with FlopCounterMode(display=False) as counter:
        output = runner(noisy).output
    return Account(decibels(error(output, clean))[0].cpu(), torch.tensor(counter.get_total_flops() / 2))


def _stacked(accounts: Iterable[Account]) -> Account:
    return Account(*map(torch.stack, zip(*accounts, strict=True)))


def _chosen(network: TwoScales, fitting: Sequence[Unrolled], tuning: Sequence[Unrolled]) -> Rule:
    """Learn policies on the `fitting` images, and choose the one and the threshold that are cheapest on `tuning`."""
    reseed("policy")
    rules = [rule for family in stop_rules(_joined(fitting), ALLOWED, 5 * len(fitting), 0) for rule in family]
    tried = _joined(tuning)

    def account(rule: Rule) -> Account:
        exits = torch.tensor(rule.kept)[rule.replay(tried)[0]]
        return _stacked(map(Unrolled.at, tuning, exits.split([len(image.trace) for image in tuning])))

    fixed = _stacked(image.fixed for image in tuning)
    return saving.cheapest_within(ALLOWED, rules or saving.fixed_rules(network), account, fixed)


def _joined(images: Sequence[Unrolled]) -> Trace:
    traces = [image.trace for image in images]
    features = [torch.cat(parts) for parts in zip(*(trace.features for trace in traces), strict=True)]
    return Trace(torch.cat([trace.losses for trace in traces]), features, traces[0].costs)


def _mosaics(images: list[Tensor], count: int) -> Iterator[Tensor]:
    """Join `images` at random into mosaics of two by three, since a photo holds more than one crop does."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        chosen = torch.randperm(len(images), generator=generator)[:6].view(2, 3).tolist()
        yield torch.cat([torch.cat([images[index] for index in row], 2) for row in chosen], 1)


def _figures(own: Account, fixed: Account) -> dict[str, float]:
    """Compute the figures of `saving` with each photo as one unit, since its copies are not independent."""

    def by_photo(account: Account) -> Account:
        return Account(*(part.unflatten(0, (-1, len(KINDS))).mean(1) for part in account))

    return saving.figures(by_photo(own), by_photo(fixed))


def _row(account: Account, fixed: Account) -> dict[str, float]:
    """Make a row of the PSNR over all images and by kind, and of the cost as a share of the deepest `fixed` depth's."""
    losses = {"psnr": account.losses} | {kind: account.losses[k :: len(KINDS)] for k, kind in enumerate(KINDS)}
    row = {name: round(-float(values.mean()), 3) for name, values in losses.items()}
    return row | {"cost": round(float(account.mean().costs / fixed.mean().costs[-1]), 3)}
