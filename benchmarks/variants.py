"""The ways to serve a model that speed.py compares: the alternatives to haltwise, and haltwise in each runtime."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from plain_onnx import plain
from torch import nn

import haltwise as hw
from haltwise.models.feed import Feed
from haltwise.models.inputs import main_tensor
from haltwise.runtimes.onnx.runtime import Onnx, TensorSession


@dataclass
class Variant:
    #: Turns samples into its batches.
    feed: Feed
    #: From a batch to its logits.
    logits: Callable


class Eager(nn.Module):
    """The reference as its user would write it: the model's own code, then its head. Or that, cut at an `exit`."""

    def __init__(self, model, exit=None):
        super().__init__()
        original = model.backbone.attached
        last = model.own_reference if exit is None else exit
        self.training = False
        self.model = original.model
        self.tap = original.taps[last]
        self.head = original.heads[last] if last < len(original.heads) else None

    def forward(self, **inputs):
        seen = []
        with self.model.get_submodule(self.tap.path).register_forward_hook(lambda *call: seen.append(call[-1])):
            self.model(**inputs)
        features = main_tensor(seen[0])
        mask = inputs.get("attention_mask")
        return features if self.head is None else self.head(features, None if mask is None else mask.bool())


class Never(hw.Policy):
    """Does all of a policy's work, and then stops nothing."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, t, features, memory):
        stop, memory = self.policy(t, features, memory)
        return stop & (features[:, 0] > 1e30), memory


def in_session(model, file):
    session = TensorSession(file)
    return Variant(model.backbone.feed, lambda inputs: session({name: inputs[name] for name in session.inputs})[0])


def served(model, runtime, staged, policy):
    if isinstance(runtime, Onnx):
        return in_session(model, runtime.file(staged, policy))
    runner = runtime.runner(staged, policy)
    return Variant(model.backbone.feed, lambda inputs: runner(inputs).output)


def scale_batches(model, training):
    """The batches from which int8 takes its scales."""
    return model.backbone.feed.some_batches(training, 16, rows=64)


def whole(name, model, training, slow_too=True):
    """A model without exits, through the stock tools and through haltwise's own converter and quantiser."""
    example = model.backbone.example
    scales = scale_batches(model, training)
    eager = Eager(model)
    reference = model.staged(None)
    variants = {
        "onnx": served(model, Onnx(example), *reference),
        "int8-stock": in_session(model, plain(eager, example, scales)),
        "int8": served(model, Onnx(example, scales), *reference),
    }
    if slow_too:
        variants["eager"] = Variant(model.backbone.feed, torch.inference_mode()(lambda inputs: eager(**inputs)))
        variants["torch"] = served(model, model.runtime, *reference)
        variants["onnx-stock"] = in_session(model, plain(eager, example))
    return {f"{name}-{way}": variant for way, variant in variants.items()}


def truncated(fitted, training):
    model = fitted.model
    example = model.backbone.example
    cut = model.cut_at(fitted.record.shortlist.truncation)
    return {
        "truncated-onnx": served(model, Onnx(example), *cut),
        "truncated-int8": served(model, Onnx(example, scale_batches(model, training)), *cut),
    }


def never_exiting(fitted, runtime):
    staged, policy = fitted.model.staged(fitted.rule)
    return served(fitted.model, runtime, staged, Never(policy))
