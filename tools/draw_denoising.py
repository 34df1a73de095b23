"""Draw docs/denoising.jpg: a noisy photo, the shipped denoiser's answer, and its depth map."""

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

import haltwise as hw
from haltwise.data.photos import from_unit
from haltwise.tasks.denoise.denoiser import depth_picture
from haltwise.tasks.denoise.noise import Noise
from haltwise.tasks.denoise.patches import Examples

torch.manual_seed(0)
denoiser, photo = hw.load("denoiser"), Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
noisy = from_unit(Examples([photo]).pair(0, Noise([35]))[0][0], torch.uint8)
result = denoiser.denoise(noisy)
row = torch.cat([noisy, result.output, depth_picture(result, len(denoiser.plan.kept))], 2)
Image.fromarray(np.moveaxis(row.numpy(), 0, 2)).save("docs/denoising.jpg", quality=88, subsampling=0)
