"""Draw docs/papers/denoising.jpg: a noisy photo, the shipped denoiser's answer, and its depth map."""

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

import haltwise as hw
from haltwise.data.photos import from_unit
from haltwise.papers.denoise.denoiser import depth_picture
from haltwise.papers.denoise.noise import Noise
from haltwise.papers.denoise.patches import as_pixels, noised

torch.manual_seed(0)
denoiser = hw.load("denoiser")
photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
batch, _ = noised([as_pixels(photo)], Noise([35]))
noisy = from_unit(batch[0], torch.uint8)
result = denoiser.denoise(noisy)
row = torch.cat([noisy, result.output, depth_picture(result, len(denoiser.kept))], 2)
Image.fromarray(np.moveaxis(row.numpy(), 0, 2)).save("docs/papers/denoising.jpg", quality=88, subsampling=0)
