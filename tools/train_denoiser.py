"""Train and certify the shipped denoiser. This is `haltwise fit denoiser`, but from random weights.

python tools/train_denoiser.py PHOTOS OUT, where gather_photos.py made PHOTOS.
"""

import logging
import sys
from pathlib import Path

from haltwise.tasks.denoise.examples import read_examples
from haltwise.tasks.denoise.network import TwoScales
from haltwise.tasks.denoise.options import Options
from haltwise.tasks.denoise.recipe import fit_denoiser
from haltwise.tasks.denoise.training import FROM_SCRATCH
from haltwise.training.seeding import reseed
from haltwise.training.team import Team


def main(photos, out):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    reseed(0)
    data, unseen = (read_examples(photos / part) for part in ("train", "calibration"))
    fitted = fit_denoiser(TwoScales(), FROM_SCRATCH, data, unseen, Options(epochs=24, out=out), Team.join())
    fitted.save(out)
    print(fitted.verdict, fitted.plan.speedup, fitted.plan.exit_shares, fitted.certificate)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
