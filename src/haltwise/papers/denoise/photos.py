"""Trying stop rules on held-out photos. A tile decides, but a whole photo is scored."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from haltwise.core.seeding import seeded_at
from haltwise.core.staged import Subset, unroll
from haltwise.core.trace import Trace
from haltwise.data.photos import from_unit
from haltwise.inference.images import open_image
from haltwise.inference.metrics import DECIBEL_GAP, PSNR
from haltwise.inference.progress import track
from haltwise.outputs.base import Groups
from haltwise.papers.denoise.denoiser import DenoiseModel, depth_picture
from haltwise.papers.denoise.networks import Network
from haltwise.papers.denoise.noise import Noise, Noisy, decibels, error, psnr
from haltwise.papers.denoise.patches import PhotoSet, grey, noised
from haltwise.papers.denoise.tiles import Denoised, Tiled, Tiles
from haltwise.report.breakdown import Example
from haltwise.runtimes.base import Runner
from haltwise.stopping.rules import Fixed, Rule
from haltwise.tasks.held_out import Findings, HeldOut, Outcome

#: A noisy image and its clean one, (1, channels, height, width) each.
Pair = tuple[Tensor, Tensor]

#: A photo tunes and calibrates by a random square of at most this side, and is shown by one of `SHOWN`.
CROP = 640
SHOWN = 128
TIMED_PIXELS = 3_000_000


@dataclass(frozen=True)
class Draws:
    """Noisy and clean pairs, `count` of them or one of each photo, with the same crops and noise at every pass."""

    photos: PhotoSet
    noise: Noise
    device: torch.device
    seed: tuple[object, ...]
    count: int = 0
    side: int = CROP
    #: The share of the clean photos that are made grey.
    greyed: float = 0.25

    def __iter__(self) -> Iterator[Pair]:
        size = len(self.photos)
        for index, repeats in Counter(k % size for k in range(self.count or size)).items():
            yield from self.of(index, repeats)

    def of(self, index: int, repeats: int = 1) -> Iterator[Pair]:
        pixels = self.photos.pixels(index)
        for repeat in range(repeats):
            with seeded_at(*self.seed, index, repeat):
                noisy, clean = noised(pixels, self.noise, self.side)
                if not self.photos.noisy and torch.rand(()) < self.greyed:
                    clean = grey(clean)
                    noisy = self.noise(clean)
            yield noisy.to(self.device), clean.to(self.device)


class Unrolled:
    """Every exit's `outputs` (exits, tiles, ...) for the tiles of one image, and a `trace` of their squared errors."""

    @torch.no_grad()
    def __init__(self, network: Network, pair: Pair, side: int) -> None:
        noisy, self.clean = pair
        self.tiles = Tiles(noisy, side, network.colour, network.spares_clean)
        readings = list(zip(*(unroll(network, batch) for batch in self.tiles.batches()), strict=True))
        self.outputs = torch.stack([torch.cat([output for output, _ in parts]) for parts in readings])
        errors = torch.stack([self.tiles.errors(outputs, self.clean) for outputs in self.outputs], 1)
        features = [torch.cat([seen for _, seen in parts]).cpu() for parts in readings]
        self.trace = Trace(errors.cpu(), features, torch.tensor(network.costs))

    def error(self, exits: Iterable[int]) -> Tensor:
        """Compute the squared error (1,) of the image that is stitched from each tile's own exit."""
        return error(self.tiles.stitch(self.outputs[exit, tile] for tile, exit in enumerate(exits)), self.clean).cpu()


def tile_gaps(network: Network, reference: Network, last: int, pairs: Iterable[Pair], side: int) -> Trace:
    """Trace tiles up to exit `last`, with losses that average, over an image, to its gap in dB from the reference's.

    So a tile is charged for its part of the image's error, and a clear sky, which has little, may stop early.
    """
    losses = []
    features = []
    for pair in track(pairs, "Tracing"):
        trace = Unrolled(network, pair, side).trace.subset(range(last + 1))
        baseline = (trace if network is reference else Unrolled(reference, pair, side).trace).losses[:, last, None]
        extra = trace.losses - baseline
        gap = decibels(trace.losses.mean(0)) - decibels(baseline.mean())
        losses.append(extra * (gap / extra.mean(0)).nan_to_num(0, 0, 0))
        features.append(trace.features)
    return Trace(torch.cat(losses), list(map(torch.cat, zip(*features, strict=True))), trace.costs / trace.costs[-1])


def outcomes(
    network: Network, reference: Network, last: int, pair: Pair, runtime: Tiled, rules: Sequence[Rule]
) -> tuple[Tensor, list[Outcome]]:
    """Compute the reference's error (1,) in dB on one image, and each rule's outcome, exactly as `runtime` would."""
    noisy, clean = pair
    by_side = cache(lambda side: Unrolled(network, pair, side))

    def unrolled(exits: int) -> Unrolled:
        # Any side at which the image is one tile gives the same.
        return by_side(min(runtime.side(exits), max(*noisy.shape[2:], runtime.tile)))

    if network is reference:
        baseline = decibels(unrolled(1).error([last] * len(unrolled(1).trace)))
    else:
        baseline = decibels(error(runtime.runner(Subset(reference, [last]), Fixed())(noisy).output, clean).cpu())
    gap = cache(lambda image, exits: decibels(image.error(exits)) - baseline)
    found = []
    for rule in rules:
        image = unrolled(len(rule.kept))
        exits, _ = rule.replay(image.trace)
        among_all = tuple(rule.kept[k] for k in exits.tolist())
        found.append(Outcome(exits, gap(image, among_all), exits.float().mean()[None]))
    return baseline, found


@dataclass(eq=False, kw_only=True)
class HeldOutPhotos(HeldOut[DenoiseModel]):
    draws: Draws

    @classmethod
    def of(cls, model: DenoiseModel, photos: PhotoSet, noise: Noise, seed: int) -> "HeldOutPhotos":
        simulated = f"The noise was simulated: white, at sigma {noise.span}. A quarter of the photos were made grey."
        cropped = f"A photo of more than {CROP} pixels a side counts by one random part of that size."
        draws = Draws(photos, noise, model.device, (seed, "calibration"))
        return cls(model=model, draws=draws, caveats=(cropped,) if photos.noisy else (simulated, cropped))

    def hashes(self) -> list[bytes]:
        return self.draws.photos.hashes()

    def trace(self, rules: Sequence[Rule]) -> Findings:
        model = self.model
        per_photo = []
        errors = []
        levels = []
        for pair in track(self.draws, "Trying every exit", len(self.draws.photos)):
            baseline, found = outcomes(model.exiting, model.original, model.reference, pair, model.runtime, rules)
            per_photo.append(found)
            errors.append(baseline)
            levels.append(255 * Noisy.of(pair[0]).level.flatten())
        joined = dict(zip(rules, map(Outcome.joined, zip(*per_photo, strict=True)), strict=True))
        groups = Groups.quartiles("estimated noise", torch.cat(levels))
        return Findings(joined, DECIBEL_GAP, PSNR, -float(torch.cat(errors).mean()), groups)

    def batches(self, size: int) -> tuple[Runner, list[Tensor]]:
        """Return the reference's runner, and batches to time. Only images of one shape share a batch."""
        by_shape = defaultdict(list)
        pixels = 0
        for image, _ in self.draws:
            by_shape[image.shape].append(image)
            pixels += image[0, 0].numel()
            if pixels > TIMED_PIXELS:
                break
        return self.model.runner(None), [part for alike in by_shape.values() for part in torch.cat(alike).split(size)]

    def example(self, unit: int, rule: Rule) -> Example:
        [(noisy, clean)] = self.draws.of(unit)
        result = self.model.runner(rule)(noisy)
        assert isinstance(result, Denoised)
        full = self.model.runner(None)(noisy).output
        top, left = (max(size - SHOWN, 0) // 2 for size in noisy.shape[2:])
        pictures = {
            name: from_unit(image[0, :3, top : top + SHOWN, left : left + SHOWN].clamp(0, 1).cpu(), torch.uint8)
            for name, image in (("noisy", noisy), ("denoised", result.output))
        }
        one = replace(result, output=result.output[0].cpu(), tile_exits=result.tile_exits[0].cpu())
        pictures["depth"] = depth_picture(one, len(rule.kept))
        return Example(
            f"PSNR {float(psnr(result.output, clean)):.2f} dB; the reference's {float(psnr(full, clean)):.2f} dB.",
            pictures=[(name, open_image(pixels.movedim(0, 2), "RGB")) for name, pixels in pictures.items()],
        )
