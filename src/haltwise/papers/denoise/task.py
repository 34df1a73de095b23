"""`fit`, `calibrate` and `evaluate` for denoisers."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from haltwise.core.processes import Processes
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.metrics import PSNR
from haltwise.inference.progress import log, track
from haltwise.models.fingerprints import fingerprint
from haltwise.papers.denoise.denoiser import DenoiseModel, Denoiser
from haltwise.papers.denoise.networks import DnCNN, Network
from haltwise.papers.denoise.noise import ANY_SIGMA, Noise, decibels, error
from haltwise.papers.denoise.patches import Patches, PhotoSet, read_photos
from haltwise.papers.denoise.photos import Draws, HeldOutPhotos, Pair, Unrolled, tile_gaps
from haltwise.papers.denoise.tiles import Tiled, Tiles
from haltwise.papers.denoise.training import FINE_TUNING, FROM_SCRATCH, PATCH, DenoiseOptions, stop_rules, train_network
from haltwise.papers.task import PaperTask, quality_in_decibels
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import unlearned
from haltwise.storage import folder as folders
from haltwise.tasks.base import Quality, Splits, Trained
from haltwise.tasks.fitted import ModelSource
from haltwise.tasks.registry import SHIPPED
from haltwise.training.muon import muon_recipe
from haltwise.training.objectives import DeepSupervision, Oracle, cost_prior

MIN_PHOTOS = 3
MAX_TUNING = 200
MAX_CALIBRATION = 400
#: The policy learns from one photo for each batch of training, up to this many. Its tiles are small, so that even a
#: small photo has several, and it learns what a tile is worth beside the others.
POLICY_PHOTOS = 1200
POLICY_TILE = 88
#: In Stage I: what running every block costs, in units of the tolerance, and the oracle's temperature.
TRAINING_COST_WEIGHT = 4.0
TRAINING_BETA = 0.1
#: Larger photos are timed, and broken down in the report, by a part of this side.
REPORTED_SIDE = 1024


class DenoiseTask(PaperTask[DenoiseOptions, PhotoSet, Denoiser]):
    options_type = DenoiseOptions
    fitted_type = Denoiser

    def read(self, source: object) -> PhotoSet:
        return read_photos(source)

    def train(self, model: ModelSource, splits: Splits[PhotoSet], processes: Processes) -> Trained:
        """Train a denoiser and rank its stop rules. `model` is a built-in name, or a network to start from."""
        options = self.options
        self._check(splits)
        noise = Noise(options.sigmas or ANY_SIGMA)
        training, tuning, held = set_aside(splits.data, splits.calibration, options.limit())
        log.info("%d photos to train on, %d to tune and %d to calibrate.", len(training), len(tuning), len(held))
        device = processes.device
        start, rate = _start(model, device)
        start.spares_clean = not training.noisy
        network, exiting = self._networks(start, rate, training, noise, device)

        count = max(len(tuning), min(options.batches(), 40))
        tuned_on = Draws(tuning, noise, device, (options.seed, "tuning"), count)
        if _mean_error(start, options.tile, tuned_on) < _mean_error(network, options.tile, tuned_on):
            warn("Training did not improve on the weights that it started from, so those are kept. Try more --epochs.")
            network = exiting = start
        plain = tile_gaps(network, network, network.exits - 1, tuned_on, options.tile)
        last = int(plain.losses.mean(0).argmin())
        is_same = exiting is network and last == network.exits - 1
        trace = plain if is_same else tile_gaps(exiting, network, last, tuned_on, options.tile)
        count = min(options.batches(), POLICY_PHOTOS)
        drawn = Draws(training, noise, device, (options.seed, "policy"), count, 3 * POLICY_TILE)
        policy_trace = tile_gaps(exiting, network, last, drawn, POLICY_TILE)
        families = stop_rules(policy_trace, options.tolerance, min(options.batches(), 400), options.seed)

        runtime = Tiled(device, tile=options.tile)
        noisy, _ = next(iter(tuned_on))
        batch = next(Tiles(noisy, options.tile, network.colour).batches())
        shortlist, costs = self.rank(families, network, plain, trace, runtime, [batch], len(held))
        trained = DenoiseModel(
            original=network, exiting=exiting, reference=last, costs=costs, runtime=runtime, sigmas=list(noise.sigmas)
        )
        held_out = HeldOutPhotos.of(trained, held, noise, options.seed)
        return self.trained(held_out, shortlist, training.hashes() + tuning.hashes())

    def hold_out(self, fitted: Denoiser, source: object, limit: RiskLimit) -> HeldOutPhotos:
        photos = read_photos(source)
        self._refuse_unused_sigma(photos)
        copies = _copies(photos)
        new = unlearned(fitted.record.ledger.knows(list(copies)), "photos", 1)
        firsts = torch.tensor([indices[0] for indices in copies.values()])
        noise = Noise(self.options.sigmas or fitted.model.sigmas)
        return HeldOutPhotos.of(fitted.model, photos.take(firsts[new].tolist()), noise, fitted.certificate.seed)

    def evaluate(self, fitted: Denoiser, source: object) -> tuple[Quality, HeldOutPhotos]:
        photos = read_photos(source)
        self._refuse_unused_sigma(photos)
        noise = Noise(self.options.sigmas or fitted.model.sigmas)
        if not photos.noisy:
            log.info("Simulating noise, at sigma %s.", noise.span)

        # A crop that takes the whole photo, so that the report's smaller crops draw the same noise.
        draws = Draws(photos, noise, fitted.device, ("evaluation",), side=2**31, greyed=0)
        cut = fitted.truncated_runner()
        errors = []
        exits = []
        for noisy, clean in track(draws, "Evaluating", len(photos)):
            served = fitted(noisy)
            full = fitted(noisy, full=True).output
            outputs = [served.output, full, cut(noisy).output if cut else full, noisy]
            errors.append(torch.cat([error(output, clean) for output in outputs]).cpu())
            exits.append(served.tile_exits.flatten().cpu())
        table = torch.stack(errors)
        lost = decibels(table[:, 0]) - decibels(table[:, 1])
        *scores, before = (-10 * table.clamp(min=1e-10).log10().mean(0)).tolist()
        figures = {"noisy": before, "simulated_sigma": None if photos.noisy else list(noise.sigmas)}
        note = f"the {len(photos):,} noisy images have {PSNR.format(before)}"
        quality = quality_in_decibels(PSNR, scores, lost, fitted.certificate.tolerance, torch.cat(exits), figures, note)
        return quality, HeldOutPhotos(model=fitted.model, draws=replace(draws, side=REPORTED_SIDE))

    def _check(self, splits: Splits[PhotoSet]) -> None:
        """Check the options and open every photo before any training starts."""
        self._refuse_unused_sigma(*splits.given())
        for photos in splits.given():
            for index in track(range(len(photos)), "Checking photos"):
                photos.pixels(index)
        if splits.test:
            fitted_on = {*splits.data.hashes(), *(splits.calibration.hashes() if splits.calibration else ())}
            if shared := len(fitted_on.intersection(splits.test.hashes())):
                warn(f"{shared} of the {len(splits.test)} test photos are also fitted on, which flatters the denoiser.")

    def _refuse_unused_sigma(self, *given: PhotoSet) -> None:
        self.refuse_unused_noise("sigma", "noisy images", (each.noisy for each in given))

    def _networks(
        self, start: Network, rate: float, training: PhotoSet, noise: Noise, device: torch.device
    ) -> tuple[Network, Network]:
        """Train the reference with deep supervision. The second result has the exits: it, or a copy after Stage I."""
        options = self.options
        patches = Patches(training, noise, PATCH)
        network = copy.deepcopy(start)
        recipe = muon_recipe(options.batches(), options.learning_rate or rate)
        recipe = replace(recipe, seed=options.seed, device=device, precision="no")
        settings = f"{noise}{recipe.steps}{recipe.lr}"
        noisy = PhotoSet(training.noisy).hashes() if training.noisy else []
        folder = folders.work_folder(options.out, *training.hashes(), *noisy, fingerprint(start), settings)
        # Deeper exits count more: they are the ones at which a tile can stop within the tolerance.
        train_network(network, patches, recipe, folder, DeepSupervision([1.5 * cost for cost in network.costs[:-1]]))
        if options.train != "oracle":
            return network, network
        tuned = copy.deepcopy(network)
        prior = cost_prior(network.costs, TRAINING_COST_WEIGHT * options.tolerance, TRAINING_BETA)
        gentle = replace(recipe, lr=recipe.lr / 4, seed=options.seed + 1)
        train_network(tuned, patches, gentle, folder and folder / "oracle", Oracle(TRAINING_BETA, prior))
        return network, tuned


def set_aside(data: PhotoSet, unseen: PhotoSet | None, limit: RiskLimit) -> tuple[PhotoSet, PhotoSet, PhotoSet]:
    """Split photos for training, tuning and calibration. All noisy copies of one photo go together."""
    given = {} if unseen is None else _copies(unseen)
    rest = list(_copies(data, given).values())
    if len(rest) + bool(given) < MIN_PHOTOS:
        raise HaltwiseError(
            f"Expected at least {MIN_PHOTOS} different photos, to train, tune and calibrate on, but got {len(rest)}. "
            f"Certifying takes {3 * limit.fewest_samples} or more."
        )
    size = 0 if given else min(len(rest) // 3, MAX_CALIBRATION)
    held = (unseen or data).take([copies[0] for copies in given.values() or rest[:size]])
    limit.warn_if_too_few(len(held))
    cut = size + min(max((len(rest) - size) // 5, 1), MAX_TUNING)
    training = [index for copies in rest[cut:] for index in copies]
    tuning = [index for copies in rest[size:cut] for index in copies]
    return data.take(training), data.take(tuning), held


def _copies(photos: PhotoSet, taken: Container[bytes] = ()) -> dict[bytes, list[int]]:
    """Map the hash of each photo that is not `taken` to the places of its noisy copies, all in random order."""
    hashes = photos.hashes()
    found = defaultdict(list)
    for index in torch.randperm(len(hashes)).tolist():
        if hashes[index] not in taken:
            found[hashes[index]].append(index)
    return found


def _start(model: ModelSource, device: torch.device) -> tuple[Network, float]:
    """Return the network that training starts from, and its learning rate."""
    if isinstance(model, Network):
        return model.to(device), FINE_TUNING
    if model == "dncnn":
        return DnCNN().to(device), FROM_SCRATCH
    return DenoiseModel.restore(folders.read(SHIPPED["denoiser"]), device, None, "torch").original, FINE_TUNING


def _mean_error(network: Network, tile: int, pairs: Iterable[Pair]) -> Tensor:
    """Average the error in dB over the photos and over the exits, of which the deeper count more, as in training."""
    errors = torch.stack([Unrolled(network.eval(), pair, tile).trace.losses.mean(0) for pair in pairs])
    return decibels(errors).mean(0) @ torch.tensor(network.costs)
