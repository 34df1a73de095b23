"""A policy's decision at each exit, as ONNX."""

from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from haltwise.core.loop import Policy
from haltwise.core.modules import evaluating
from haltwise.inference.errors import HaltwiseError
from haltwise.runtimes.onnx.converting import Part, convert
from haltwise.stopping.learned import LearnedPolicy


def convert_policy(policy: Policy, logits: Tensor, exits: int) -> list[ModelProto]:
    """For each early exit, `goes_on` for scores like `logits`, with the memory as a flat list of tensors."""
    if isinstance(policy, LearnedPolicy) and policy.rule == "draw":
        raise HaltwiseError("A policy that draws at random cannot go into an ONNX file. Use policy.using('threshold').")
    parts, memory = [], None
    with torch.inference_mode(False), evaluating(policy):
        for t in range(exits - 1):
            example = [logits, *_tensors(memory)]
            parts.append(Part(_Decision(policy, t, memory), example, [()] * len(example)))
            _, memory = policy.goes_on(t, logits, memory)
        return convert(parts, f"the policy {type(policy).__name__}") if parts else []


class _Decision(nn.Module):
    def __init__(self, policy: Policy, t: int, memory: Any) -> None:
        super().__init__()
        self.policy, self.t = policy, t
        self.leaves, self.nesting = tree_flatten(memory)

    def forward(self, logits: Tensor, *remembered: Tensor) -> list[Tensor]:
        tensors = iter(remembered)
        leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        going, memory = self.policy.goes_on(self.t, logits, tree_unflatten(leaves, self.nesting))
        return [going, *_tensors(memory)]


def _tensors(memory: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(memory) if isinstance(leaf, Tensor)]
