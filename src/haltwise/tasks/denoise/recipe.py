"""Drafting a denoiser: set photos aside, train, trace, learn to stop, rank stop rules."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.core.trace import Trace
from haltwise.deploy.folder import work_folder
from haltwise.deploy.plan import Plan
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.progress import log
from haltwise.models.sources import fingerprint
from haltwise.selection.bounds import Budget
from haltwise.selection.search import best_truncation, rank
from haltwise.stopping.learned import LearnedPolicy
from haltwise.stopping.rules import Rule
from haltwise.tasks.denoise.denoiser import Denoiser
from haltwise.tasks.denoise.networks import Network
from haltwise.tasks.denoise.noise import ANY_SIGMA, Noise, decibels
from haltwise.tasks.denoise.options import Options, sigmas
from haltwise.tasks.denoise.patches import Examples, Patches
from haltwise.tasks.denoise.tiles import Tiled, Tiles
from haltwise.tasks.denoise.tracing import Pair, Unrolled, tile_gaps
from haltwise.tasks.denoise.training import PATCH, train_network
from haltwise.tasks.denoise.trial import Draws, Photos
from haltwise.training.ladders import learn_to_stop
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import DeepSupervision, Oracle, cost_prior

MIN_PHOTOS, MAX_TUNING, MAX_CALIBRATION = 3, 200, 400
#: The policy learns from one photo for each batch of training, up to this many. Its tiles are small, so that even a
#: small photo has several, and it learns what a tile is worth beside the others.
POLICY_PHOTOS, POLICY_TILE = 1200, 88
#: What running every block costs, in units of the tolerance; and the share of the tiles that an exit must take to be
#: kept, since asking there costs a tenth of a block. A policy is learned for each pair.
FAMILIES = ((3.0, 0.1), (5.0, 0.02), (5.0, 0.1), (5.0, 0.2))
TRAINING_PRICE, TRAINING_BETA = 4.0, 0.1


def draft_denoiser(
    start: Network, rate: float, data: Examples, unseen: Examples | None, options: Options, processes: Processes
) -> Photos:
    """Train a copy of `start`, by default at the learning rate `rate`."""
    budget, noise = options.budget(), Noise(sigmas(options.sigma) or ANY_SIGMA)
    training, tuning, held = set_aside(data, unseen, budget)
    log.info("%d photos to train on, %d to tune and %d to calibrate.", len(training), len(tuning), len(held))
    runtime, start.spares_clean = Tiled(processes.device, tile=options.tile), not training.noisy
    network, exiting = _trained(start.to(processes.device), rate, training, noise, options, processes)

    tuned_on = Draws(
        tuning, noise, processes.device, (options.seed, "tuning"), max(len(tuning), min(options.batches, 40))
    )
    if _mean_error(start, runtime, tuned_on) < _mean_error(network, runtime, tuned_on):
        warn("Training did not improve on the weights that it started from, so those are kept. Try more --epochs.")
        network = exiting = start
    plain = tile_gaps(network, network, network.exits - 1, tuned_on, options.tile)
    last = int(plain.losses.mean(0).argmin())
    is_same = exiting is network and last == network.exits - 1
    trace = plain if is_same else tile_gaps(exiting, network, last, tuned_on, options.tile)
    count = min(options.batches, POLICY_PHOTOS)
    drawn = Draws(training, noise, processes.device, (options.seed, "policy"), count, 3 * POLICY_TILE)
    lessons = tile_gaps(exiting, network, last, drawn, POLICY_TILE)
    families = stop_rules(lessons, options.tolerance, min(options.batches, 400), options.seed)

    first = next(iter(tuned_on))
    batch = next(Tiles(first[0], options.tile, network.colour).batches())
    blank = LearnedPolicy.for_trace(Unrolled(network, first, options.tile).trace).using("cumulative")
    profile = processes.broadcast(runtime.profile(network, [batch], len(batch.images), [blank]))
    shortlist = rank(trace, profile, budget, len(held), families)
    truncation = best_truncation(plain.against(plain, last), budget.tolerance)
    plan = Plan.draft(options, budget, shortlist, truncation, profile.shares(last), [*training.keys(), *tuning.keys()])
    draft = Denoiser(original=network, exiting=exiting, plan=plan, runtime=runtime, sigmas=list(noise.sigmas))
    return Photos.to_calibrate(draft, held, noise)


def stop_rules(trace: Trace, tolerance: float, steps: int, seed: int) -> list[list[Rule]]:
    """For each of the `FAMILIES`, a policy at rising boldness."""
    trace = replace(trace, losses=trace.losses.clamp(max=2))  # Or a few flat drawings would outweigh all photos.
    return [
        learn_to_stop(trace, price * tolerance, price * tolerance / 10, steps, seed, rare) for price, rare in FAMILIES
    ]


def _trained(
    start: Network, rate: float, training: Examples, noise: Noise, options: Options, processes: Processes
) -> tuple[Network, Network]:
    """The reference, trained with deep supervision, and the network with the exits: it, or a copy after Stage I."""
    patches, network = Patches(training, noise, PATCH), copy.deepcopy(start)
    recipe = muon_recipe(options.batches, options.learning_rate or rate)
    recipe = replace(recipe, seed=options.seed, device=processes.device, precision="no")
    folder = work_folder(options.out, *training.identity(), fingerprint(start), f"{noise}{recipe.steps}{recipe.lr}")
    # Deeper exits count more: they are the ones at which a tile can stop within the tolerance.
    train_network(network, patches, recipe, folder, DeepSupervision([1.5 * cost for cost in network.costs[:-1]]))
    if options.train != "oracle":
        return network, network
    tuned, prior = copy.deepcopy(network), cost_prior(network.costs, TRAINING_PRICE * options.tolerance, TRAINING_BETA)
    gentle = replace(recipe, lr=recipe.lr / 4, seed=options.seed + 1)
    train_network(tuned, patches, gentle, folder and folder / "oracle", Oracle(TRAINING_BETA, prior))
    return network, tuned


def _mean_error(network: Network, runtime: Tiled, pairs: Iterable[Pair]) -> Tensor:
    """In dB, over the photos and over the exits, of which the deeper count more, as in training."""
    errors = torch.stack([Unrolled(network.eval(), pair, runtime.tile).trace.losses.mean(0) for pair in pairs])
    return decibels(errors).mean(0) @ torch.tensor(network.costs)


def set_aside(data: Examples, unseen: Examples | None, budget: Budget) -> tuple[Examples, Examples, Examples]:
    """Training, tuning and calibration photos. The unit is a photo, so all of its noisy copies go together."""

    def groups(examples: Examples, taken: Container[bytes] = ()) -> dict[bytes, list[int]]:
        keys, found = examples.keys(), defaultdict[bytes, list[int]](list)
        for index in torch.randperm(len(keys)).tolist():
            found[keys[index]].append(index)
        return {key: indices for key, indices in found.items() if key not in taken}

    given = {} if unseen is None else groups(unseen)
    rest = list(groups(data, given).values())
    if len(rest) + bool(given) < MIN_PHOTOS:
        raise HaltwiseError(
            f"Expected at least {MIN_PHOTOS} different photos, to train, tune and calibrate on, but got {len(rest)}. "
            f"Certifying takes {3 * budget.fewest_samples} or more."
        )
    size = 0 if given else min(len(rest) // 3, MAX_CALIBRATION)
    held = (unseen or data).take([group[0] for group in given.values() or rest[:size]])
    if len(held) < budget.fewest_samples:
        warn(budget.too_few(len(held)))
    cut = size + min(max((len(rest) - size) // 5, 1), MAX_TUNING)
    training, tuning = ([index for group in part for index in group] for part in (rest[cut:], rest[size:cut]))
    return data.take(training), data.take(tuning), held
