"""Everything in the race: the alternatives to haltwise, and haltwise in each runtime."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from plain_onnx import plain
from torch import nn

import haltwise as hw
from haltwise.models.inputs import main_tensor
from haltwise.runtimes.onnx.runtime import Onnx, TensorSession


@dataclass
class Contender:
    #: The fitted model whose preprocessing and class names it uses.
    owner: object
    #: From a batch to its logits.
    logits: Callable


class Eager(nn.Module):
    """The reference as its owner would write it: the model's own code, then its head."""

    def __init__(self, fitted):
        super().__init__()
        original, exit = fitted.original, fitted.plan.reference
        self.model, self.tap = original.model, original.taps[exit]
        self.head = original.heads[exit] if exit < len(original.heads) else None

    def forward(self, **inputs):
        seen = []
        with self.model.get_submodule(self.tap.path).register_forward_hook(lambda *call: seen.append(call[-1])):
            self.model(**inputs)
        features, mask = main_tensor(seen[0]), inputs.get("attention_mask")
        return features if self.head is None else self.head(features, None if mask is None else mask.bool())


class Never(hw.Policy):
    """Does all of a policy's work, and then stops nothing."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, t, features, memory):
        stop, memory = self.policy(t, features, memory)
        return stop & (features[:, 0] > 1e30), memory


def in_session(fitted, model):
    session = TensorSession(model)
    return Contender(fitted, lambda inputs: session({name: inputs[name] for name in session.inputs})[0])


def served(fitted, runtime, model, policy):
    if isinstance(runtime, Onnx):
        return in_session(fitted, runtime.file(model, policy))
    runner = runtime.runner(model, policy)
    return Contender(fitted, lambda inputs: runner(inputs).output)


def whole(name, fitted, training, slow_too=True):
    """A model without exits, through the stock tools and through haltwise's own converter and quantiser."""
    scales = fitted.feed.some_batches(training, 16, rows=64)
    eager, cut = Eager(fitted), fitted.cut_at(fitted.plan.reference)
    field = {
        "onnx": served(fitted, Onnx(fitted.probe), *cut),
        "int8-stock": in_session(fitted, plain(eager, fitted.probe, True, scales)),
        "int8": served(fitted, Onnx(fitted.probe, scales), *cut),
    }
    if slow_too:
        field["eager"] = Contender(fitted, torch.inference_mode()(lambda inputs: eager(**inputs)))
        field["torch"] = served(fitted, fitted.runtime, *cut)
        field["onnx-stock"] = in_session(fitted, plain(eager, fitted.probe, False, None))
    return {f"{name}-{way}": contender for way, contender in field.items()}


def truncated(fitted, training):
    scales, cut = fitted.feed.some_batches(training, 16, rows=64), fitted.cut_at(fitted.plan.truncation)
    runtimes = {"onnx": Onnx(fitted.probe), "int8": Onnx(fitted.probe, scales)}
    return {f"truncated-{name}": served(fitted, runtime, *cut) for name, runtime in runtimes.items()}


def never_exiting(fitted, onnx):
    model, policy = fitted.adaptive()
    return {
        f"no-exit-{runtime.name}": served(fitted, runtime, model, Never(policy)) for runtime in (fitted.runtime, onnx)
    }
