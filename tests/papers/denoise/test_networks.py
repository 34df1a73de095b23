from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from photos import as_batch, portrait, with_noise
from torch import nn

import haltwise as hw
from haltwise.core.staged import Subset
from haltwise.papers.denoise.networks import DnCNN
from haltwise.papers.denoise.noise import Noise, Noisy, decibels, error, noise_level, psnr
from haltwise.papers.denoise.photos import outcomes, tile_gaps
from haltwise.papers.denoise.tiles import Tiles
from haltwise.stopping.rules import Rule
from haltwise.training.muon import orthogonalised


@pytest.fixture(scope="module")
def shipped():
    return hw.load("denoiser")


def test_dncnn_has_the_published_shape():
    network = DnCNN()
    path = [network.stem, network.blocks, network.heads[-1]]
    convolutions = [each for part in path for each in part.modules() if isinstance(each, nn.Conv2d)]
    assert (network.exits, len(convolutions)) == (19, 20)
    assert sum(each.weight.numel() for each in convolutions) == 9 * 64 * (2 + 18 * 64)


def test_noise_is_estimated_on_a_photo():
    clean = as_batch(portrait())
    for sigma in (15, 50):
        assert 255 * float(noise_level(Noise([sigma], stored=False)(clean))) == pytest.approx(sigma, rel=0.1)


def test_the_answer_scales_and_shifts_with_the_image(shipped):
    noisy = Noise([20], stored=False)(as_batch(portrait()[100:150, 100:145]))
    once, again = (shipped.model.original(Noisy.of(images))[-1] for images in (noisy, 3 * noisy + 0.2))
    torch.testing.assert_close(again, 3 * once + 0.2, atol=1e-4, rtol=0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(48, 90), st.integers(1, 4))
def test_tiles_stitch_back_to_the_image(height, width, side, channels):
    images = torch.rand(2, channels, height, width)
    tiles = Tiles(images, side, colour=True)
    cut = torch.cat([batch.images for batch in tiles.batches()])
    assert max(cut.shape[2:]) <= side
    torch.testing.assert_close(tiles.stitch(cut), images)
    torch.testing.assert_close(tiles.errors(cut, 0 * images).mean(), images.square().mean())


@pytest.mark.parametrize("sigma", [10, 60])
def test_tiles_are_as_good_as_the_whole_image(shipped, sigma):
    pixels = portrait()[50:200, 50:190]
    clean = as_batch(pixels)
    noisy = as_batch(with_noise(pixels, sigma))
    network = shipped.model.original
    runtime = replace(shipped.model.runtime, tile=96)
    tiled = runtime.runner(Subset(network, [0, network.exits - 1]), hw.policies.Fixed())(noisy)
    assert tiled.tile_exits.shape == (1, 2, 2)
    assert psnr(tiled.output, clean) > psnr(network(Noisy.of(noisy))[-1], clean) - 0.05


class ByDetail(hw.Policy):
    def forward(self, t, features, memory):
        return features[:, 2] < -0.5, None


def test_what_is_certified_is_what_runs(shipped):
    pixels = portrait()[:112, :112]
    clean = as_batch(pixels)
    noisy = as_batch(with_noise(pixels, 25))
    network = shipped.model.original
    runtime = replace(shipped.model.runtime, tile=64)
    last = network.exits - 1
    rules = [Rule((1, last), ByDetail()), Rule((2,), hw.policies.Fixed())]
    results = [runtime.runner(Subset(network, rule.kept), rule.policy)(noisy) for rule in rules]
    assert set(results[0].tile_exits.flatten().tolist()) == {0, 1}
    reference = decibels(error(shipped(noisy, full=True).output, clean))
    _, traced = outcomes(network, network, last, (noisy, clean), runtime, rules)
    for result, (exits, gap, *_) in zip(results, traced, strict=True):
        assert exits.tolist() == result.tile_exits.flatten().tolist()
        torch.testing.assert_close(gap, decibels(error(result.output, clean)) - reference, atol=1e-3, rtol=0)
    by_tile = tile_gaps(network, network, last, [(noisy, clean)], 64).losses
    assert by_tile[:, 2].mean() == pytest.approx(float(gap), abs=0.03)


def test_an_image_does_not_depend_on_its_batch(shipped):
    images = torch.cat([as_batch(with_noise(portrait()[:60, :70], sigma)) for sigma in (0, 15, 70)])
    together = shipped(images)
    alone = [shipped(image[None]) for image in images]
    assert together.exit.tolist() == [int(each.exit) for each in alone]
    torch.testing.assert_close(together.output, torch.cat([each.output for each in alone]))


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_muon_evens_out_the_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalised(torch.stack([matrix, 100 * matrix.flip(0)]))[0] @ right.T
    torch.testing.assert_close(values, torch.eye(8), atol=0.35, rtol=0)
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
