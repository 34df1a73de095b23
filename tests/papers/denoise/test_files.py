"""The shipped denoiser, on files as people have them."""

import json

import numpy as np
import pytest
import pyvips
import torch
from photos import haltwise, portrait, psnr, with_noise
from PIL import Image, ImageCms

import haltwise as hw
from haltwise.tasks.registry import SHIPPED

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(scope="module")
def shipped():
    return hw.load("denoiser")


@pytest.fixture(scope="module")
def face():
    return portrait()[60:150, 90:171]


def test_the_weights_are_small_certified_and_credited(shipped):
    assert sum(path.stat().st_size for path in SHIPPED["denoiser"].rglob("*")) < 4e6
    assert shipped.certificate.certified
    assert "CC BY" in (SHIPPED["denoiser"] / "CREDITS.md").read_text()


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(("sigma", "gain"), [(8, 1.5), (25, 6), (75, 9.5)])
def test_noise_goes(shipped, face, sigma, gain, grey):
    clean = face[..., 1] if grey else face
    noisy = with_noise(clean, sigma)
    result = shipped.predict(noisy)
    assert psnr(result.output, clean) > psnr(noisy, clean) + gain


def test_a_border_without_noise_does_not_pass_the_photo_off_as_clean(shipped, face):
    for shade in (0, 128):
        framed = np.pad(with_noise(face, 25), ((60, 60), (0, 0), (0, 0)), constant_values=shade)
        assert psnr(shipped.predict(framed).output[60:-60], face) > 25


def test_a_clean_image_stays(shipped):
    drawing = np.full((80, 80), 255, np.uint8)
    drawing[20:60:4, 10:70] = 0
    drawing[:, 40] = 90
    for clean in (portrait(), portrait()[..., 1], drawing, np.zeros((9, 9, 3), np.uint8)):
        assert psnr(shipped.predict(clean).output, clean) >= 45


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("colours", [1, 3])
def test_depth_and_alpha_survive(tmp_path, face, suffix, bits, colours):
    clean = face[..., :colours] if bits == 8 else face[..., :colours].astype(np.uint16) * 257
    alpha = np.random.default_rng(0).integers(0, 2**bits, (*clean.shape[:2], 1), clean.dtype)
    kind = {(8, 1): "b-w", (8, 3): "srgb", (16, 1): "grey16", (16, 3): "rgb16"}[bits, colours]
    source = tmp_path / f"in{suffix}"
    out = tmp_path / f"out{suffix}"
    pyvips.Image.new_from_array(np.dstack([with_noise(clean, 20), alpha]), interpretation=kind).write_to_file(source)
    assert haltwise("predict", "denoiser", source, "--out", out).exit_code == 0
    written = pyvips.Image.new_from_file(out).numpy()
    assert written.dtype == clean.dtype
    assert np.array_equal(written[..., colours:], alpha)
    assert psnr(written[..., :colours], clean) > 27
    assert (bits == 16) == (len(np.unique(written[..., 0])) > 256)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_orientation_and_profile_survive(tmp_path, face, suffix):
    source = tmp_path / f"in{suffix}"
    out = tmp_path / f"out{suffix}"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(face).save(source, exif=exif, icc_profile=PROFILE)
    haltwise("predict", "denoiser", source, "--out", out, "--depth-map", tmp_path / "depth.png")
    with Image.open(source) as before, Image.open(out) as after, Image.open(tmp_path / "depth.png") as depth:
        assert after.getexif()[0x0112] == depth.getexif()[0x0112] == 6
        assert after.info["icc_profile"] == PROFILE
        assert psnr(np.asarray(after), np.asarray(before)) > 35


@pytest.mark.parametrize(
    ("mode", "suffix"), [("P", ".png"), ("1", ".png"), ("CMYK", ".tif"), ("F", ".tif"), ("RGB", ".bmp")]
)
def test_other_modes_look_the_same(tmp_path, face, mode, suffix):
    face = (face // 51 * 51).repeat(4, 0).repeat(4, 1)[:80, :80]  # Flat patches, of colours that a palette holds.
    image = Image.fromarray(face[..., 0] / np.float32(255)) if mode == "F" else Image.fromarray(face)
    source = tmp_path / f"in{suffix}"
    image.convert(mode, dither=Image.Dither.NONE).save(source)
    out = json.loads(haltwise("predict", "denoiser", source, "--json").stdout)["out"]
    with Image.open(source) as before, Image.open(out) as after:
        common = mode if mode in ("CMYK", "F") else "RGB"
        assert mode != common or after.mode == mode
        difference = np.asarray(before.convert(common), float) - np.asarray(after.convert(common), float)
    assert np.abs(difference).mean() < (0.01 if mode == "F" else 4)


def test_sixteen_bits_that_pillow_reads_as_integers(shipped, tmp_path, face):
    clean = face[..., 0].astype(np.uint16) * 257
    path = tmp_path / "deep.pgm"
    path.write_bytes(b"P5 81 90 65535\n" + clean.astype(">u2").tobytes())
    with Image.open(path) as image:
        assert min(psnr(shipped.predict(each).output, clean) for each in (path, image)) > 40


def test_python_gets_back_what_it_gave(shipped, face):
    noisy = with_noise(face, 20)
    expected = shipped.predict(noisy).output
    with_alpha = Image.fromarray(noisy).convert("RGBA")
    assert np.array_equal(
        np.asarray(shipped.predict(with_alpha).output), np.dstack([expected, np.full(face.shape[:2], 255)])
    )
    assert np.array_equal(shipped.predict(torch.from_numpy(noisy).permute(2, 0, 1)).output.permute(1, 2, 0), expected)
    assert np.abs(shipped.predict(noisy / 255).output.clip(0, 1) * 255 - expected).max() < 0.51
    for size in ((1, 1), (3, 50), (5, 2, 3)):
        assert shipped.predict([np.full(size, 7, np.uint8)])[0].output.shape == size
    grey = shipped.predict(noisy[..., 0]).output
    assert np.array_equal(shipped.predict(np.dstack([noisy[..., 0]] * 3)).output[..., 2], grey)
    for wrong in (noisy.astype(float), noisy.astype(int), np.zeros((3, 20, 20), np.uint8), np.full((8, 8), np.nan)):
        with pytest.raises(hw.HaltwiseError, match="Expected an image"):
            shipped.predict(wrong)


def test_a_corrupt_image_is_named_and_the_others_are_done(tmp_path, face):
    photos = tmp_path / "photos" / "día 1"
    photos.mkdir(parents=True)
    for name in ("a.PNG", "cut.png", "z[1].jpg"):
        Image.fromarray(face).save(photos / name)
    (photos / "cut.png").write_bytes((photos / "cut.png").read_bytes()[:5000])
    (photos / "text.jpg").write_text("no image")
    whole = (photos / "z[1].jpg").read_bytes()
    (photos / "holed.jpg").write_bytes(whole[: len(whole) // 2] + whole[-2:])
    Image.fromarray(face).save(photos / "moving.png", save_all=True, append_images=[Image.fromarray(~face)])
    (photos / "deep.ppm").write_bytes(b"P6 2 2 65535\n" + bytes(24))
    done = haltwise("predict", "denoiser", photos.parent, "--out", tmp_path / "out", "--depth-map", tmp_path / "depth")
    assert done.exit_code == 2
    assert all(name in done.stderr for name in ("cut.png", "text.jpg", "holed.jpg", "moving.png", "deep.ppm"))
    assert sorted(path.name for path in (tmp_path / "out" / "día 1").iterdir()) == ["a.PNG", "z[1].jpg"]
    assert len(list((tmp_path / "depth").rglob("*.*"))) == 2


def test_nothing_is_overwritten_or_lost(tmp_path, face):
    source = tmp_path / "in.png"
    Image.fromarray(face).convert("RGBA").save(source)
    (tmp_path / "link.png").symlink_to(source)
    before = source.read_bytes()
    out = tmp_path / "out.png"
    for arguments, message in (
        ((source, "--out", source), "would overwrite the input"),
        ((source, "--out", tmp_path / "link.png"), "would overwrite the input"),
        ((tmp_path, "--out", tmp_path), "would overwrite the input"),
        ((source, "--out", out, "--depth-map", source), "would overwrite the input"),
        ((source, "--out", out, "--depth-map", out), "another output"),
        ((source, "--out", tmp_path / "out.jpg"), "alpha"),
        ((source, "--out", tmp_path / "out.csv"), "end in one of"),
    ):
        refused = haltwise("predict", "denoiser", *arguments)
        assert (refused.exit_code, message in refused.stderr) == (2, True), refused.stderr
    assert source.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.png", "link.png"]
