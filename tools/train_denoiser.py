"""Train and certify the shipped denoiser: from random weights, and then as by `haltwise fit denoiser`.

python tools/train_denoiser.py PHOTOS OUT, where gather_photos.py made PHOTOS.
"""

import logging
import sys
from pathlib import Path

from haltwise.core.processes import Processes
from haltwise.core.seeding import reseed
from haltwise.deploy.choosing import certify, gather
from haltwise.tasks.denoise.networks import TwoScales
from haltwise.tasks.denoise.noise import Noise
from haltwise.tasks.denoise.options import Options
from haltwise.tasks.denoise.patches import Patches, read_examples
from haltwise.tasks.denoise.recipe import draft_denoiser, set_aside
from haltwise.tasks.denoise.training import FINE_TUNING, FROM_SCRATCH, PATCH, train_network
from haltwise.training.muon import muon_recipe

SEEN = "These calibration photos also served in working out the recipe, which lowers the confidence."


def main(photos, out):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    reseed(0)
    data, unseen = (read_examples(photos / part) for part in ("train", "calibration"))
    network, options = TwoScales(), Options(epochs=5, out=out)
    patches = Patches(set_aside(data, unseen, options.budget())[0], Noise(), PATCH)
    train_network(network, patches, muon_recipe(12_000, FROM_SCRATCH), photos / "pretraining")
    trial = draft_denoiser(network, FINE_TUNING, data, unseen, options, Processes.join())
    trial.caveats += (SEEN,)
    fitted = certify(gather(trial)[0], options.budget(), trial)
    fitted.save(out)
    print(fitted.verdict, fitted.speedup, fitted.plan.exit_shares, fitted.certificate)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
