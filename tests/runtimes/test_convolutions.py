import pytest
import torch
from torch import nn

from haltwise.runtimes.onnx import convolutions
from haltwise.runtimes.onnx.conversion import Part, convert
from haltwise.runtimes.onnx.convolutions import WEIGHT_STEPS, quantise_convolutions, rounded, second_moments
from haltwise.runtimes.onnx.runtime import TensorSession


@pytest.mark.parametrize(("groups", "width"), [(1, 27), (1, 300), (6, 9)])
def test_rounding_stays_within_seven_bits_and_beats_the_nearest_step_on_new_inputs(groups, width):
    torch.manual_seed(width)
    weights = (25 * torch.randn(groups, width, 40)).clamp(-WEIGHT_STEPS, WEIGHT_STEPS)
    seen, new = (torch.randn(groups, 1, 2000) + 0.2 * torch.randn(groups, width, 2000)).relu().chunk(2, 2)
    steps = rounded(weights, second_moments(seen))
    assert steps.abs().max() == WEIGHT_STEPS
    assert ((steps - weights).mT @ new).norm() < 0.7 * ((weights.round() - weights).mT @ new).norm()


def test_inputs_that_were_always_silent_get_the_nearest_step():
    weights = torch.linspace(-9.3, 9.3, 12).view(1, 4, 3)
    assert torch.equal(rounded(weights, second_moments(torch.zeros(1, 4, 50))), weights.round().to(torch.int8))


class Listed(nn.Conv2d):
    def forward(self, images):
        return [super().forward(images)]


def test_a_grouped_convolution_is_closer_to_float_than_the_runtime_s_own_rounding(monkeypatch):
    torch.manual_seed(0)
    layer = Listed(16, 8, (3, 2), stride=2, padding=(1, 0), groups=2).requires_grad_(False)
    layer.weight[:, 0, 0, 0] = 2  # One large weight makes the steps coarse for all others.
    images = 1 + 0.2 * torch.rand(32, 16, 9, 9)
    [model] = convert([Part(layer, [images], [()])], "the layer")

    def error():
        [found] = TensorSession(quantise_convolutions(model, [[images.numpy()]])).positional([images])
        return (found - layer(images)[0]).norm()

    ours = error()
    monkeypatch.setattr(convolutions, "_round_kernels", lambda *arguments: None)
    assert ours < error() / 2
