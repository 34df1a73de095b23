"""Turning functions of per-row tensors into small ONNX models."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx
import onnx.utils
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.models.stages import quietly

OPSET, CONTRIB = 20, "com.microsoft"
#: What one protocol buffer can hold.
MAX_BYTES = 2**31 - 1


@dataclass(frozen=True)
class Part:
    """`function(*example)` gives tensors. Any number of rows may come, and any size along the `length_axes`."""

    function: Callable[..., Sequence[Tensor]]
    example: Sequence[Tensor]
    length_axes: Sequence[Sequence[int]]


def convert(parts: Sequence[Part], subject: str) -> list[onnx.ModelProto]:
    """A model for each part. They are exported side by side, since each export has a large fixed cost."""
    together = _Together(parts)
    try:
        with quietly(), torch.inference_mode(False), torch.no_grad():
            program = torch.onnx.export(_export(together), opset_version=OPSET, verbose=False)
            assert program is not None
    except Exception as error:
        raise HaltwiseError(
            f"Could not convert {subject} to ONNX: {_reason(error)}. Rewrite that step, or use the torch runtime."
        ) from error
    whole = program.model_proto
    _keep_norms_apart(whole.graph)
    extractor, inputs, outputs = onnx.utils.Extractor(whole), iter(whole.graph.input), iter(whole.graph.output)
    return [
        extractor.extract_model([next(inputs).name for _ in part.example], [next(outputs).name for _ in range(count)])
        for part, count in zip(parts, together.counts, strict=True)
    ]


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HaltwiseError(
            f"One ONNX file holds up to 2 GB, but this model needs {size / 2**30:.1f} GB. Use the torch runtime."
        )


def _keep_norms_apart(graph: onnx.GraphProto) -> None:
    """The runtime would fuse Add and LayerNormalization into a kernel several times slower. It leaves Sum alone."""
    normalised = {node.input[0] for node in graph.node if node.op_type == "LayerNormalization"}
    for node in graph.node:
        if node.op_type == "Add" and node.output[0] in normalised:
            node.op_type = "Sum"


class _Together(nn.Module):
    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__()
        self.parts = parts
        self.owners = nn.ModuleList(part.function for part in parts if isinstance(part.function, nn.Module))
        with torch.no_grad():
            self.counts = [len(outputs) for outputs in self.forward([part.example for part in parts])]

    def forward(self, inputs: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        # The copies cost nothing in ONNX. They keep in-place steps off the inputs, and give each output its own name.
        return [
            [output.clone() for output in part.function(*(value.clone() for value in values))]
            for part, values in zip(self.parts, inputs, strict=True)
        ]


def _export(together: _Together) -> ExportedProgram:
    example = [[x.clone(memory_format=torch.contiguous_format) for x in part.example] for part in together.parts]
    shapes = [[{0: Dim.DYNAMIC} | dict.fromkeys(axes, Dim.AUTO) for axes in p.length_axes] for p in together.parts]
    try:
        return torch.export.export(together, (example,), dynamic_shapes=(shapes,), strict=False)
    except Exception:  # Only the slower, strict tracer can follow `len(tensor)` without fixing the number of rows.
        return torch.export.export(together, (example,), dynamic_shapes=(shapes,), strict=True)


def _reason(error: BaseException) -> str:
    """The exporter wraps its errors several times, and names the operator in one of the inner ones."""
    while True:
        if found := re.search(r"target=torch\.ops\.(\w+\.\w+)", str(error)):
            return f"the operator {found[1]} has no translation"
        if error.__cause__ is None:
            return first_line(error)
        error = error.__cause__
