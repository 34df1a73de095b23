"""Deep supervision in your own training loop: a deep, plain network learns to tell the rings of a target apart."""

import torch
from torch import nn

import haltwise as hw

torch.manual_seed(0)


def rings(count):
    points = torch.rand(count, 2) * 4 - 2
    return points, points.norm(dim=1).long()


net = nn.Sequential(*(nn.Sequential(nn.Linear(32 if i else 2, 32), nn.ReLU()) for i in range(8)), nn.Linear(32, 3))

model = hw.attach(net, rings(2)[0], blocks=["1", "3", "5"])  # A companion classifier after each of these.
objective = hw.objectives.DeepSupervision(alpha=0.5, gamma=0.05)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _ in range(400):
    x, y = rings(128)
    losses = hw.losses.per_exit(model(x), y, hw.losses.hinge)  # (samples, exits)
    optimizer.zero_grad()
    objective(losses).backward()
    optimizer.step()

plain = model.strip().eval()  # Your own module, trained, without the companions.
x, y = rings(2000)
print(f"accuracy: {(plain(x).argmax(1) == y).float().mean():.3f}")
