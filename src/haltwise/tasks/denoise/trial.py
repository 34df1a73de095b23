"""Trying stop rules on a denoiser's held-out photos."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from haltwise.core.seeding import generators_restored, reseed
from haltwise.data.photos import from_unit
from haltwise.deploy.trial import Example, Findings, Outcome, Race, Trial, binned
from haltwise.inference.images import open_image
from haltwise.inference.progress import track
from haltwise.stopping.rules import Rule
from haltwise.tasks.denoise.denoiser import Denoiser
from haltwise.tasks.denoise.files import depth_picture
from haltwise.tasks.denoise.noise import Noise, Noisy, psnr
from haltwise.tasks.denoise.patches import Examples, grey, noised
from haltwise.tasks.denoise.tracing import Pair, outcomes

#: A photo tunes and calibrates by a random square of at most this side, and is shown by one of that.
CROP, SHOWN = 640, 128
TIMED_PIXELS = 3_000_000


@dataclass(frozen=True)
class Draws:
    """`count` pairs, or one of each photo, with the same crops and noise at every pass."""

    examples: Examples
    noise: Noise
    device: torch.device
    seed: tuple[object, ...]
    count: int = 0
    side: int = CROP
    #: The share of the clean photos that are made grey.
    greyed: float = 0.25

    def __iter__(self) -> Iterator[Pair]:
        photos = len(self.examples)
        for index, repeats in Counter(k % photos for k in range(self.count or photos)).items():
            yield from self.of(index, repeats)

    def of(self, index: int, repeats: int = 1) -> Iterator[Pair]:
        pixels = self.examples.pixels(index)
        for repeat in range(repeats):
            with generators_restored(torch.device("cpu")):
                reseed(*self.seed, index, repeat)
                noisy, clean = noised(pixels, self.noise, self.side)
                if not self.examples.noisy and torch.rand(()) < self.greyed:
                    noisy = self.noise(clean := grey(clean))
            yield noisy.to(self.device), clean.to(self.device)


@dataclass(eq=False, kw_only=True)
class Photos(Trial):
    model: Denoiser
    draws: Draws

    @classmethod
    def to_calibrate(cls, denoiser: Denoiser, examples: Examples, noise: Noise) -> "Photos":
        simulated = f"The noise was simulated: white, at sigma {noise.span}. A quarter of the photos were made grey."
        cropped = f"A photo of more than {CROP} pixels a side counts by one random part of that size."
        draws = Draws(examples, noise, denoiser.device, (denoiser.certificate.seed, "calibration"))
        return cls(model=denoiser, draws=draws, caveats=(cropped,) if examples.noisy else (simulated, cropped))

    def keys(self) -> list[bytes]:
        return self.draws.examples.keys()

    def run(self, rules: Sequence[Rule]) -> Findings:
        model, tried, qualities, levels = self.model, [], [], []
        for pair in track(self.draws, "Trying every exit", len(self.draws.examples)):
            baseline, found = outcomes(model.exiting, model.original, model.plan.reference, pair, model.runtime, rules)
            tried.append(found)
            qualities.append(-baseline)
            levels.append(255 * Noisy.of(pair[0]).level.flatten())
        return Findings(
            dict(zip(rules, map(Outcome.joined, zip(*tried, strict=True)), strict=True)),
            "psnr",
            float(torch.cat(qualities).mean()),
            "estimated noise",
            binned(torch.cat(levels)),
        )

    def benchmark(self, batch_size: int) -> Race:
        """Only images of one shape share a batch."""
        by_shape, pixels = defaultdict[torch.Size, list[Tensor]](list), 0
        for image, _ in self.draws:
            by_shape[image.shape].append(image)
            if (pixels := pixels + image[0, 0].numel()) > TIMED_PIXELS:
                break
        batches = [part for alike in by_shape.values() for part in torch.cat(alike).split(batch_size)]
        return self.model.runner(full=True), batches

    def example(self, unit: int, rule: Rule) -> Example:
        [(noisy, clean)] = self.draws.of(unit)
        result, full = self.model.following(rule)(noisy), self.model(noisy, full=True).output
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
