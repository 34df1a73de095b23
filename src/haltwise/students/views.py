"""New images made from a batch of the user's. They need keep no label, since the reference is asked about each."""

import torch
import torch.nn.functional as F
from torch import Tensor

#: A view shows at least this share of its image's area, and its sides' ratio changes by up to this logarithm.
LEAST_AREA = 0.35
STRETCH = 0.2
#: This share of the views is blended with another, which often lands between two classes.
BLENDED = 0.5


def views_of(images: Tensor) -> Tensor:
    """Crop, mirror and blend `images` (rows, channels, height, width) at random, and keep their size."""

    def uniform(low: float, high: float, width: int = 1) -> Tensor:
        return torch.empty(len(images), width, device=images.device).uniform_(low, high)

    stretch = uniform(-STRETCH, STRETCH)
    sides = (uniform(LEAST_AREA, 1).sqrt() * torch.cat([stretch, -stretch], 1).exp()).clamp(max=1)
    centres = uniform(-1, 1, 2) * (1 - sides)
    sides[:, :1] *= uniform(-1, 1).sign()
    with torch.autocast(images.device.type, enabled=False):  # Positions in bfloat16 would be off by whole pixels.
        grid = F.affine_grid(torch.cat([sides.diag_embed(), centres[..., None]], 2), list(images.shape), False)
        views = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
    others = uniform(0, 0.5) * (uniform(0, 1) < BLENDED)
    return views.lerp(views.roll(1, 0), others[..., None, None]).to(images.dtype)
