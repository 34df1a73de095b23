import json
import re

import numpy as np
import pytest
import torch
from photos import as_batch, haltwise, portrait, psnr, with_noise
from PIL import Image

import haltwise as hw
from haltwise.papers.denoise.networks import TwoScales

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


def crops(count, side=24):
    photo = portrait()
    places = np.random.default_rng(0).permutation(200)
    return [photo[top : top + side, top // 2 :][:, :side] for top in places[:count]]


def write(folder, images):
    folder.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number}.png")
    return folder


def test_pairs_teach_a_noise_that_the_shipped_weights_leave(tmp_path):
    def striped(image, seed):
        stripes = np.random.default_rng(seed).normal(0, 15, (len(image), 1, 1))
        return (image + stripes).round().clip(0, 255).astype(np.uint8)

    clean = crops(40)
    write(tmp_path / "pairs" / "clean", clean)
    write(tmp_path / "pairs" / "noisy", [striped(image, seed) for seed, image in enumerate(clean)])
    done = haltwise("fit", "denoiser", tmp_path / "pairs", "--out", tmp_path / "run", "--epochs", 0.1, "--json")
    assert "simulated" not in str(json.loads(done.stdout)["certificate"]["caveats"])
    new = portrait()[200:240, 150:190]
    before = hw.load("denoiser").predict(striped(new, 99)).output
    after = hw.load(tmp_path / "run").predict(striped(new, 99)).output
    assert psnr(after, new) > psnr(before, new) + 1


def test_clean_photos_are_certified_saved_and_evaluated(tmp_path):
    photos = write(tmp_path / "photos", crops(60, 32))
    fitted = hw.fit(
        "denoiser", photos, sigma=[15, 30], tolerance=0.5, epochs=0.01, train="oracle", out=tmp_path / "run"
    )
    assert fitted.certificate.samples == 20
    assert fitted.record.shortlist.sequence(fitted.record.limit, 20)
    noisy = as_batch(with_noise(portrait()[:50, :60], 20))
    assert torch.equal(hw.load(tmp_path / "run")(noisy).output, fitted(noisy).output)
    test = write(tmp_path / "test", crops(5, 40))
    report = json.loads(haltwise("evaluate", tmp_path / "run", test, "--sigma", 25, "--batch-size", 2, "--json").stdout)
    assert (report["samples"], report["timing"][0]["batch_size"]) == (5, 2)
    assert report["quality"]["adaptive"] > report["quality"]["noisy"] + 5
    assert re.search(r"PSNR [\d.]+ dB", haltwise("evaluate", tmp_path / "run", test).stdout)


def test_dncnn_takes_colour_channel_by_channel(tmp_path):
    hw.fit("dncnn", crops(4, 8), epochs=0.002, out=tmp_path)
    dncnn = hw.load(tmp_path)
    noisy = with_noise(crops(1, 8)[0], 20)
    assert dncnn.model.original.exits == 19
    assert np.array_equal(dncnn.predict(noisy).output[..., 1], dncnn.predict(noisy[..., 1]).output)


def test_training_can_start_from_a_network():
    fitted = hw.fit(TwoScales(width=4, depth=2), crops(4), epochs=0.002)
    assert (fitted.model.original.width, fitted.model.original.exits) == (4, 2)


def test_mistakes_are_named(tmp_path):
    write(tmp_path / "clean", crops(4))
    write(tmp_path / "noisy", crops(3))
    write(tmp_path / "other" / "Noisy", crops(3))
    for data, options, message in (
        (tmp_path / "other", {}, "subfolders noisy and clean, but it has Noisy"),
        (tmp_path, {}, "no partner, such as .*3.png"),
        ((crops(4, 20), crops(4)), {}, "same shape"),
        ((crops(4), crops(4)), {"sigma": 5}, "but got both"),
        (crops(1) * 5, {}, "at least 3 different photos"),
        (crops(4), {"sigma": 0.1}, "8-bit steps"),
        (crops(4), {"tile": 8}, "--tile of 48"),
        (crops(4), {"snr": 20}, "does not apply to a denoiser"),
    ):
        with pytest.raises(hw.HaltwiseError, match=message):
            hw.fit("denoiser", data, **options)


def test_new_photos_certify_again_and_are_shown_in_the_report(tmp_path):
    photos = write(tmp_path / "photos", crops(8, 40))
    fitted = hw.calibrate(hw.load("denoiser"), photos, budget=0.6, sigma=25, out=tmp_path / "run")
    assert (fitted.certificate.samples, fitted.certificate.attempts) == (8, 1)
    assert fitted.certificate.risk < fitted.certificate.tolerance
    page = (tmp_path / "run" / "report.html").read_text()
    assert all(words in page for words in ("at sigma 25", 'alt="denoised"', "estimated noise"))


def test_only_the_test_split_is_evaluated(tmp_path):
    write(tmp_path / "train", crops(3))
    write(tmp_path / "test", crops(2))
    assert hw.evaluate(hw.load("denoiser"), tmp_path, sigma=25)["samples"] == 2


def test_without_exits_every_tile_goes_to_the_end():
    denoiser = hw.load("denoiser")
    result = denoiser.predict(crops(1)[0], full=True)
    assert result.exit == result.tile_exits.min() == len(denoiser.exit_names) - 1


def test_the_report_is_of_the_noise_that_was_evaluated(tmp_path):
    figures = hw.evaluate(hw.load("denoiser"), crops(3), report=tmp_path / "report.html")
    [lost] = re.findall(r"This plan</td><td>[^<]*</td><td><.*?>(.*?) dB<", (tmp_path / "report.html").read_text())
    assert float(lost) == pytest.approx(figures["quality"]["uncapped_gap"], abs=0.002)
