"""Early exit for a regression model: the curve is a line on the left, so those inputs can leave after one block."""

import torch
from torch import nn

import haltwise as hw

torch.manual_seed(0)


def curve(count):
    x = torch.rand(count, 1) * 4 - 2
    return x, torch.where(x < 0, x, 1 - torch.cos(6 * x))


net = nn.Sequential(*(nn.Sequential(nn.Linear(32 if i else 1, 32), nn.GELU()) for i in range(4)), nn.Linear(32, 1))
model = hw.attach(net, curve(2)[0], blocks=["0", "1"])
loss = hw.losses.squared_error

recipe = hw.Recipe(steps=600, lr=0.01, schedule=torch.optim.lr_scheduler.CosineAnnealingLR, device="cpu")
hw.methods.train_exits(model, hw.objectives.MeanOverExits(), loss, lambda step: curve(128), recipe)

# The policy sees each exit's answer, and goes on where that is worth 0.02 of squared error per full pass.
trace = hw.Trace.record(model.eval(), [curve(5000)], loss)
policy = hw.policies.backward_induction(trace, price=0.02)

x, y = curve(2000)
result = hw.run(model, policy, x)
print(f"error at full depth: {loss(net(x), y).mean():.4f}")
print(f"error with exits: {loss(result.output, y).mean():.4f}")
print(f"cost: {result.cost.mean():.2f}")
