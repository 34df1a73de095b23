"""Saving a classifier, and opening it again. docs/format.md describes what is written."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from haltwise.deploy import folder as folders
from haltwise.deploy.plan import Plan
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.preprocessing import load_encoder
from haltwise.models.attached import Attached
from haltwise.models.feed import Feed
from haltwise.models.inputs import Inputs
from haltwise.models.networks import BUILT_IN, Recogniser
from haltwise.models.sources import Source, open_model, reopen_model
from haltwise.runtimes.base import choose_runtime
from haltwise.tasks.classify.classes import Classes
from haltwise.tasks.classify.classifier import Classifier
from haltwise.tasks.classify.preparing import attach_classifier
from haltwise.tasks.classify.tuning import trainable_copy

PREPROCESSOR = "preprocessor"
#: How far the probe's outputs may move, as they do between a CPU and a GPU.
ROUNDING = 0.02


def save(classifier: Classifier, folder: Path) -> None:
    original, source, encoder = classifier.original, classifier.source, classifier.feed.encoder
    fingerprint = folders.fingerprint(source.model)
    name = source.name if not source.copied or _can_be_fetched(source, fingerprint) else None
    settings = {
        "task": classifier.task,
        "base": {
            "name": name,
            "revision": source.revision,
            "class": type(source.model).__name__,
            "fingerprint": fingerprint,
            "arguments": source.model.arguments if isinstance(source.model, Recogniser) else {},
        },
        "preprocessing": {"kind": encoder.kind, **encoder.settings()},
        "classes": asdict(classifier.classes),
        "blocks": original.blocks,
        "hidden": original.hidden,
        "inputs": list(classifier.probe),
        "group": classifier.group,
        "runtime": classifier.runtime.name,
        "precision": classifier.precision,
        **classifier.plan.settings(),
    }
    parts = {
        "base": source.model.state_dict() if source.name in BUILT_IN else {},
        "heads": original.heads.state_dict(),
        "tuned": {} if classifier.exiting is original else classifier.exiting.state_dict(),
        "probe": classifier.probe,
        "expected": {"outputs": _outputs(classifier.exiting, classifier.probe)},
    }
    folders.write(
        folder,
        settings,
        folders.flatten(parts) | classifier.plan.tensors(),
        lambda payload: encoder.write(payload / PREPROCESSOR),
    )


def _can_be_fetched(source: Source, fingerprint: str) -> bool:
    """A model that was passed as an object may have been trained since it was loaded."""
    if source.name is None or source.name in BUILT_IN:
        return True
    with suppress(HaltwiseError):
        if folders.fingerprint(reopen_model(source.name, source.revision).model) == fingerprint:
            return True
    warn(f"The model's weights are not those of {source.name}. Save them too: `load` will need the model passed to it.")
    return False


def restore(
    saved: folders.Saved, device: torch.device, model: nn.Module | str | Path | None = None, runtime: str | None = None
) -> Classifier:
    settings = saved.settings
    source = _base_model(saved, model)
    classes = Classes(**settings["classes"])
    feed = Feed.of(
        source.model.to(device), load_encoder(settings["preprocessing"], saved.folder / PREPROCESSOR), device
    )
    probe = feed.place({name: saved.tensors[f"probe.{name}"] for name in settings["inputs"]})
    attached = original = attach_classifier(source.model, probe, classes, settings["blocks"], settings["hidden"])
    with folders.loading_into("model"):
        original.heads.load_state_dict(saved.part("heads."))
        if tuned := saved.part("tuned."):
            attached = trainable_copy(original).to(feed.dtype)
            attached.load_state_dict(tuned)
        plan = Plan.restore(saved, len(classes.names))
    for each in {original, attached}:
        each.eval().requires_grad_(False)

    expected, found = saved.tensors["expected.outputs"], _outputs(attached, probe)
    if not (found - expected).norm() <= ROUNDING * expected.norm():
        raise HaltwiseError(
            f"{settings['base']['class']} has the saved weights but gives other outputs than when it was saved, so the "
            "certificate does not hold. Use the model's code and library version of that time, or fit again."
        )
    return Classifier(
        source=source,
        original=original,
        exiting=attached,
        classes=classes,
        feed=feed,
        plan=plan,
        runtime=choose_runtime(runtime or settings["runtime"], probe, device, settings["precision"]),
        precision=settings["precision"],
        probe=probe,
        group=settings["group"],
    )


def _base_model(saved: folders.Saved, model: nn.Module | str | Path | None) -> Source:
    base, how = saved.settings["base"], "--model module:factory, or model=... in Python"
    if model is None and base["name"] in BUILT_IN:
        model = BUILT_IN[base["name"]](**base.get("arguments", {}))
        model.load_state_dict(saved.part("base."))
    if model is None and not base["name"]:
        raise HaltwiseError(
            f"This model was fitted on your own {base['class']}, which is not saved. Pass it with {how}."
        )
    source = reopen_model(base["name"], base["revision"]) if model is None else open_model(model)
    if folders.fingerprint(source.model) != base["fingerprint"]:
        raise HaltwiseError(
            f"The weights of {source.name or type(source.model).__name__} are not those of the {base['class']} that "
            f"was certified. Pass that model with {how}, or fit again."
        )
    return source


@torch.no_grad()
def _outputs(attached: Attached, probe: Inputs) -> Tensor:
    return torch.stack(attached(probe)).float().cpu()
