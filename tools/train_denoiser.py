"""Train and certify the shipped denoiser: from random weights, and then as by `haltwise fit denoiser`.

python tools/train_denoiser.py PHOTOS OUT, where gather_photos.py made PHOTOS.
"""

import logging
import sys
from dataclasses import replace
from pathlib import Path

import haltwise as hw
from haltwise.core.seeding import reseed
from haltwise.papers.denoise.networks import TwoScales
from haltwise.papers.denoise.noise import Noise
from haltwise.papers.denoise.patches import Patches, read_photos
from haltwise.papers.denoise.task import set_aside
from haltwise.papers.denoise.training import FROM_SCRATCH, PATCH, DenoiseOptions, train_network
from haltwise.training.muon import muon_recipe

PRETRAINING_STEPS = 12_000
EPOCHS = 5
SEEN = "These calibration photos also served in working out the recipe, which lowers the confidence."


def with_caveat(fitted, caveat):
    """On the certificate, and on the calibration data, so that `calibrate` keeps it."""
    record = fitted.record
    certificate = replace(fitted.certificate, caveats=(*fitted.certificate.caveats, caveat))
    decision = replace(record.decision, certificate=certificate)
    calibration = replace(record.calibration, caveats=(*record.calibration.caveats, caveat))
    ledger = replace(record.ledger, caveats=[list(calibration.caveats)])
    return replace(fitted, record=replace(record, decision=decision, calibration=calibration, ledger=ledger))


def main(photos, out):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    reseed(0)
    data = read_photos(photos / "train")
    unseen = read_photos(photos / "calibration")
    training, _, _ = set_aside(data, unseen, DenoiseOptions().limit())
    network = TwoScales()
    patches = Patches(training, Noise(), PATCH)
    train_network(network, patches, muon_recipe(PRETRAINING_STEPS, FROM_SCRATCH), photos / "pretraining")
    fitted = with_caveat(hw.fit(network, data, calibration=unseen, epochs=EPOCHS, out=out), SEEN)
    fitted.save(out)
    print(fitted.verdict, fitted.speedup, fitted.record.decision.exit_shares, fitted.certificate)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
