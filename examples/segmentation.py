"""A small, deeply supervised segmentation net finds a disc in noise. Each companion learns at its own resolution."""

import torch
from torch import nn

import haltwise as hw

torch.manual_seed(0)


def discs(count):
    pixels = torch.cartesian_prod(torch.arange(24.0), torch.arange(24.0))
    masks = (torch.cdist(torch.rand(count, 2) * 24, pixels) < 7).view(count, 24, 24)
    return masks[:, None] + torch.randn(count, 1, 24, 24), masks.long()


def block(inputs, outputs, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


head = nn.Sequential(nn.Conv2d(16, 2, 3, padding=1), nn.Upsample(scale_factor=4, mode="bilinear"))
net = nn.Sequential(block(1, 8, 1), block(8, 16, 2), block(16, 16, 2), head)
model = hw.attach(net, discs(2)[0], blocks=["0", "1"], dense=True)

loss = hw.losses.resized(hw.losses.cross_entropy)
recipe = hw.Recipe(steps=100, lr=0.01, device="cpu")
hw.methods.train_exits(model, hw.objectives.DeepSupervision(alpha=0.3), loss, lambda step: discs(16), recipe)

images, masks = discs(200)
for index, scores in enumerate(model.eval()(images)):  # In eval mode every exit answers at full size.
    found = scores.argmax(1)
    print(f"overlap at exit {index}: {(found & masks).sum() / (found | masks).sum():.2f}")
