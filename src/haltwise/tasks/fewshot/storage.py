"""Saving a few-shot learner, and opening it again. docs/format.md describes what is written."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from haltwise.deploy import folder as folders
from haltwise.deploy.plan import Plan
from haltwise.inference.errors import HaltwiseError
from haltwise.models.feed import load_preprocessor
from haltwise.models.sources import fingerprint, reopen_model
from haltwise.runtimes.base import Torch
from haltwise.tasks.classify.storage import PREPROCESSOR
from haltwise.tasks.fewshot.adapter import Adapter
from haltwise.tasks.fewshot.backbones import ConvNet, Embedder, Pretrained
from haltwise.tasks.fewshot.episodes import Shape
from haltwise.tasks.fewshot.learner import Learner
from haltwise.tasks.fewshot.maml import Maml

NETWORKS = {"fewshot": Adapter, "maml": Maml}


def save(learner: Learner, folder: Path) -> None:
    network, backbone, encoder = learner.original, learner.embedder.backbone, learner.embedder.encoder
    source = backbone.source if isinstance(backbone, Pretrained) else None
    settings = {
        "task": learner.task,
        "learner": {"kind": "maml" if isinstance(network, Maml) else "fewshot", **network.settings},
        "backbone": backbone.settings if isinstance(backbone, ConvNet) else None,
        "base": source and {"name": source.name, "revision": source.revision, "fingerprint": fingerprint(source.model)},
        "preprocessing": {"kind": encoder.kind, **encoder.settings()},
        "tasks": asdict(learner.shape),
        "runtime": learner.runtime.name,
        **learner.plan.settings(),
    }
    parts = {
        "learner": network.state_dict(),
        "tuned": {} if learner.exiting is network else learner.exiting.state_dict(),
        "backbone": backbone.state_dict() if isinstance(backbone, ConvNet) else {},
    }
    folders.write(
        folder,
        settings,
        folders.flatten(parts) | learner.plan.tensors(),
        lambda payload: encoder.write(payload / PREPROCESSOR),
    )


def restore(saved: folders.Saved, device: torch.device) -> Learner:
    settings, arguments = saved.settings, dict(saved.settings["learner"])
    kind = NETWORKS[arguments.pop("kind")]

    def loaded(module: Any, part: str) -> Any:
        module.load_state_dict(saved.part(part))
        return module.eval().requires_grad_(False).to(device)

    with folders.loading_into("learner"):
        original = loaded(kind(**arguments), "learner.")
        exiting = loaded(kind(**arguments), "tuned.") if saved.part("tuned.") else original
        backbone = settings["backbone"] and loaded(ConvNet(**settings["backbone"]), "backbone.")
        plan = Plan.restore(saved, original.features)
    if base := settings["base"]:
        source = reopen_model(base["name"], base["revision"])
        if fingerprint(source.model) != base["fingerprint"]:
            raise HaltwiseError(f"The weights of {base['name']} are not those that were certified. Fit again.")
        backbone = Pretrained(source).to(device)
    return Learner(
        original=original,
        exiting=exiting,
        plan=plan,
        runtime=Torch(device, differentiates=True),
        embedder=Embedder(load_preprocessor(settings["preprocessing"], saved.folder / PREPROCESSOR), backbone, device),
        shape=Shape(**settings["tasks"] | {"shots": tuple(settings["tasks"]["shots"])}),
    )
