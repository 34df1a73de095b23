"""What every exit would have given for an image. A tile decides, but a whole image is scored."""

from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from haltwise.core.staged import Subset, unroll
from haltwise.core.trace import Trace
from haltwise.deploy.trial import Outcome
from haltwise.inference.progress import track
from haltwise.stopping.rules import Fixed, Rule
from haltwise.tasks.denoise.networks import Network
from haltwise.tasks.denoise.noise import decibels, error
from haltwise.tasks.denoise.tiles import Tiled, Tiles

#: A noisy image and its clean one, (1, channels, height, width) each.
Pair = tuple[Tensor, Tensor]


class Unrolled:
    """Every exit's `outputs` (exits, tiles, ...) for the tiles of one image, and a `trace` of their squared errors."""

    @torch.no_grad()
    def __init__(self, network: Network, pair: Pair, side: int) -> None:
        self.tiles, self.clean = Tiles(pair[0], side, network.colour, network.spares_clean), pair[1]
        readings = list(zip(*(unroll(network, batch) for batch in self.tiles.batches()), strict=True))
        self.outputs = torch.stack([torch.cat([output for output, _ in parts]) for parts in readings])
        errors = torch.stack([self.tiles.errors(outputs, self.clean) for outputs in self.outputs], 1)
        features = [torch.cat([seen for _, seen in parts]).cpu() for parts in readings]
        self.trace = Trace(errors.cpu(), features, torch.tensor(network.costs))

    def error(self, exits: Iterable[int]) -> Tensor:
        """The squared error (1,) of the image that is stitched from each tile's own exit."""
        return error(self.tiles.stitch(self.outputs[exit, tile] for tile, exit in enumerate(exits)), self.clean).cpu()


def tile_gaps(network: Network, reference: Network, last: int, pairs: Iterable[Pair], side: int) -> Trace:
    """A trace of tiles up to exit `last`, whose losses average, over an image, to its gap in dB from the reference's.

    So a tile is charged for its part of the image's error, and a clear sky, which has little, may stop early.
    """
    losses, features = [], []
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
    """The reference's error (1,) in dB on one image, and what each rule does there, exactly as `runtime` would."""
    longest, unrolled = max(pair[0].shape[2:]), cache(lambda side: Unrolled(network, pair, side))
    if network is reference:
        whole = unrolled(min(runtime.side(1), max(longest, runtime.tile)))
        baseline = whole.error([last] * len(whole.trace))
    else:
        baseline = error(runtime.runner(Subset(reference, [last]), Fixed())(pair[0]).output, pair[1]).cpu()
    gap, found = cache(lambda image, exits: decibels(image.error(exits)) - decibels(baseline)), []
    for rule in rules:
        image = unrolled(min(runtime.side(len(rule.kept)), max(longest, runtime.tile)))
        exits = rule.replay(image.trace)[0]
        found.append(
            Outcome(exits, gap(image, tuple(rule.kept[k] for k in exits.tolist())), exits.float().mean()[None])
        )
    return decibels(baseline), found
