"""Saving a classifier, and opening it again. docs/format.md describes what is written."""

from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from haltwise.deploy import folder as folders
from haltwise.deploy.plan import Plan
from haltwise.models.backbone import Backbone
from haltwise.runtimes.base import choose_runtime
from haltwise.tasks.classify.classes import Classes
from haltwise.tasks.classify.classifier import Classifier

PREPROCESSOR = "preprocessor"


def save(classifier: Classifier, folder: Path) -> None:
    tuned = None if classifier.exiting is classifier.original else classifier.exiting
    backbone, parts = Backbone(classifier.source, classifier.feed, classifier.original, classifier.probe, tuned).state()
    settings = {
        "task": classifier.task,
        **backbone,
        "classes": asdict(classifier.classes),
        "group": classifier.group,
        "runtime": classifier.runtime.name,
        "precision": classifier.precision,
        **classifier.plan.settings(),
    }
    folders.write(
        folder,
        settings,
        folders.flatten(parts) | classifier.plan.tensors(),
        lambda payload: classifier.feed.preprocessor.write(payload / PREPROCESSOR),
    )


def restore(
    saved: folders.Saved, device: torch.device, model: nn.Module | str | Path | None = None, runtime: str | None = None
) -> Classifier:
    settings = saved.settings
    classes = Classes(**settings["classes"])
    outputs = None if classes.own else len(classes.names)
    backbone = Backbone.restore(settings, saved.tensors, saved.folder / PREPROCESSOR, model, device, outputs)
    with folders.loading_into("model"):
        plan = Plan.restore(saved, len(classes.names))
    return Classifier(
        source=backbone.source,
        original=backbone.attached,
        exiting=backbone.attached if backbone.tuned is None else backbone.tuned,
        classes=classes,
        feed=backbone.feed,
        plan=plan,
        runtime=choose_runtime(runtime or settings["runtime"], backbone.example, device, settings["precision"]),
        precision=settings["precision"],
        probe=backbone.example,
        group=settings["group"],
    )
