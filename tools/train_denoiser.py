"""Train and certify the shipped denoiser: from random weights, and then as by `haltwise fit denoiser`.

python tools/train_denoiser.py PHOTOS OUT, where gather_photos.py made PHOTOS.
"""

import logging
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from haltwise.deploy.choosing import certify_and_time
from haltwise.stopping.ranking import Rule
from haltwise.tasks.denoise.examples import Patches, read_examples
from haltwise.tasks.denoise.network import TwoScales
from haltwise.tasks.denoise.noise import Noise
from haltwise.tasks.denoise.options import Options
from haltwise.tasks.denoise.recipe import draw_pairs, fit_denoiser, set_aside, set_up_race
from haltwise.tasks.denoise.tracing import outcomes
from haltwise.tasks.denoise.training import FINE_TUNING, FROM_SCRATCH, PATCH, train_network
from haltwise.training.ladders import THRESHOLDS
from haltwise.training.muon import brisk
from haltwise.training.seeding import reseed
from haltwise.training.team import Team


def with_policy(fitted, photos):
    """Certify the fitted policy alone, on photos that nothing has used yet.

    Small flower photos are one tile each and much alike, so on them `fit` finds a fixed exit nearly as fast, and takes
    that. The shipped denoiser is to meet skies and foliage too.
    """
    network, plan, safest = fitted.original, fitted.plan, fitted.plan.ladder[0]
    ladder = [Rule(safest.kept, safest.policy.using("cumulative", threshold)) for threshold in THRESHOLDS]
    certificate = replace(plan.certificate, certified=False, samples=len(photos))
    draft = replace(fitted, plan=replace(plan, rule=None, ladder=ladder, certificate=certificate))
    pairs = list(draw_pairs(Noise(), 0, fitted.device, photos, "calibration"))
    trial = partial(outcomes, network, network, plan.reference, pairs, fitted.runtime)
    race = partial(set_up_race, draft, (noisy for noisy, _ in pairs), 1)
    return certify_and_time(draft, Options().budget(), trial, race, Team.join())


def main(photos, out):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    reseed(0)
    data, unseen = (read_examples(photos / part) for part in ("train", "calibration"))
    network, options = TwoScales(), Options(epochs=5, out=out)
    patches = Patches(set_aside(data, unseen, options.budget())[0], Noise(), PATCH)
    train_network(network, patches, brisk(12_000, FROM_SCRATCH), photos / "pretraining")
    fitted = fit_denoiser(network, FINE_TUNING, data, unseen, options, Team.join())
    fitted = with_policy(fitted, read_examples(photos / "certification"))
    fitted.save(out)
    print(fitted.verdict, fitted.plan.speedup, fitted.plan.exit_shares, fitted.certificate)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
