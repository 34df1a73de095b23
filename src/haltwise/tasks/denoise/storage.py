"""Saving a denoiser, and opening it again. docs/format.md describes what is written."""

from pathlib import Path

import torch

from haltwise.deploy import folder as folders
from haltwise.deploy.plan import Plan
from haltwise.tasks.denoise.denoiser import Denoiser
from haltwise.tasks.denoise.networks import DnCNN, Network, TwoScales
from haltwise.tasks.denoise.tiles import Tiled

NETWORKS = {"dncnn": DnCNN, "denoiser": TwoScales}


def save(denoiser: Denoiser, folder: Path) -> None:
    network = denoiser.original
    settings = {
        "task": denoiser.task,
        "network": "dncnn" if isinstance(network, DnCNN) else "denoiser",
        "width": network.width,
        "depth": network.exits + isinstance(network, DnCNN),
        "spares_clean": network.spares_clean,
        "tile": denoiser.runtime.tile,
        "sigmas": denoiser.sigmas,
        "runtime": denoiser.runtime.name,
        **denoiser.plan.settings(),
    }
    parts = {
        "network": network.state_dict(),
        "tuned": {} if denoiser.exiting is network else denoiser.exiting.state_dict(),
    }
    folders.write(folder, settings, folders.flatten(parts) | denoiser.plan.tensors())


def restore(saved: folders.Saved, device: torch.device) -> Denoiser:
    settings = saved.settings

    def network(part: str) -> Network:
        made: Network = NETWORKS[settings["network"]](settings["width"], settings["depth"])
        made.load_state_dict(saved.part(part))
        made.spares_clean = settings["spares_clean"]
        return made.eval().requires_grad_(False).to(device)

    with folders.loading_into("network"):
        original = network("network.")
        exiting = network("tuned.") if saved.part("tuned.") else original
        plan = Plan.restore(saved, original.features)
    runtime = Tiled(device, tile=settings["tile"])
    return Denoiser(original=original, exiting=exiting, plan=plan, runtime=runtime, sigmas=settings["sigmas"])
