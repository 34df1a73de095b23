"""Convolutions in int8, with fixed scales, by ONNX Runtime's own quantiser."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto
from onnxruntime import quantization
from torch import Tensor

from haltwise.models.stages import quietly

#: Between convolutions these work in int8 too, so that values need not go back to floats.
BETWEEN_CONVOLUTIONS = ("Add", "Clip", "MaxPool", "Relu")


def quantise_convolutions(model: ModelProto, batches: Sequence[Sequence[Tensor]]) -> ModelProto:
    """`batches` are typical values of the inputs of `model`."""
    chosen: dict[str, str] = {}
    for node in model.graph.node:
        if node.op_type == "Conv" or (node.op_type in BETWEEN_CONVOLUTIONS and chosen.keys() & node.input):
            chosen[node.output[0]] = node.name
    if not chosen:
        return model
    names = [value.name for value in model.graph.input]
    reader = _Reader(dict(zip(names, (value.numpy() for value in batch), strict=True)) for batch in batches)
    with tempfile.TemporaryDirectory() as folder, quietly():
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        quantization.quantize_static(
            path,
            path,
            reader,
            nodes_to_quantize=list(chosen.values()),
            per_channel=True,
            reduce_range=True,  # Or processors without VNNI would overflow.
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(path)


class _Reader:
    def __init__(self, feeds: Iterable[dict[str, Any]]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)
