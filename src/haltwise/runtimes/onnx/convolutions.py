"""Convolutions in int8 with fixed scales. ONNX Runtime's quantiser writes the graph, and we round its kernels."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import ModelProto, NodeProto, numpy_helper
from onnxruntime import quantization
from torch import Tensor

from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.session import Array
from haltwise.models.stages import quietly
from haltwise.runtimes.onnx.probing import Batches, attributes, values_within

#: Weights take seven bits. With eight, processors without VNNI overflow, and would not give the certified answers.
WEIGHT_STEPS = 64
#: Between convolutions these work in int8 too, so that values need not go back to floats.
BETWEEN_CONVOLUTIONS = ("Add", "Clip", "MaxPool", "Relu")
#: Rounding errors are passed on within blocks of so many inputs, whose moments a few images suffice to estimate.
BLOCK = 128
#: This share of the mean second moment is added to each, so that no error is passed on to a nearly silent input.
DAMPING = 0.01


def quantise_convolutions(model: ModelProto, batches: Batches) -> ModelProto:
    """Give `model` int8 convolutions. `batches` are typical values of its inputs."""
    chosen: dict[str, str] = {}
    for node in model.graph.node:
        if node.op_type == "Conv" or (node.op_type in BETWEEN_CONVOLUTIONS and chosen.keys() & node.input):
            chosen[node.output[0]] = node.name
    if not chosen:
        return model
    names = [value.name for value in model.graph.input]
    reader = _Reader(dict(zip(names, batch, strict=True)) for batch in batches)
    with tempfile.TemporaryDirectory() as folder, quietly():
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        try:
            quantization.quantize_static(
                path,
                path,
                reader,
                nodes_to_quantize=list(chosen.values()),
                per_channel=True,
                reduce_range=True,  # That is `WEIGHT_STEPS`.
                activation_type=quantization.QuantType.QUInt8,
                # The mean of the batches' ranges, so that one rare peak does not coarsen every value.
                extra_options={"CalibMovingAverage": True},
            )
        except Exception as error:  # It has no kind of its own.
            raise HaltwiseError(f"ONNX Runtime cannot quantise the model ({first_line(error)}).") from error
        result = onnx.load(path)
    _round_kernels(model, result, batches)
    return result


class _Reader:
    def __init__(self, feeds: Iterable[dict[str, Array]]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


def rounded(weights: Tensor, moments: Tensor) -> Tensor:
    """Round `weights` (groups, width, outputs) to whole steps, so that the outputs change least.

    As in GPTQ (Frantar et al., 2023), later weights make up for each one's error, going by the inputs' `moments`.
    """
    blocks = _in_blocks(weights).clone()
    size = blocks.shape[1]
    mean = moments.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    damped = (moments / mean.clamp(min=1e-30)).double() + DAMPING * torch.eye(size)
    passed_on = torch.linalg.cholesky(damped.inverse()).float()
    errors = torch.zeros_like(blocks)
    for row in range(size):
        wanted = blocks[:, row] - (passed_on[:, row, None, :row] @ errors[:, :row])[:, 0]
        blocks[:, row] = wanted.round().clamp(-WEIGHT_STEPS, WEIGHT_STEPS)
        errors[:, row] = (wanted - blocks[:, row]) / passed_on[:, row, row, None]
    return blocks.reshape(len(weights), -1, weights.shape[2])[:, : weights.shape[1]].to(torch.int8)


def second_moments(inputs: Tensor) -> Tensor:
    """Sum the products of `inputs` (groups, width, samples) within each block: (groups * blocks, size, size)."""
    blocks = _in_blocks(inputs.nan_to_num(0, 0, 0))
    return blocks @ blocks.mT


def _round_kernels(model: ModelProto, result: ModelProto, batches: Batches) -> None:
    """Replace the two-dimensional kernels in the quantiser's `result`, which it rounded to their nearest steps."""
    written = {tensor.name: tensor for tensor in result.graph.initializer}
    kernels = {
        tensor.name: torch.tensor(numpy_helper.to_array(tensor))
        for tensor in model.graph.initializer
        if len(tensor.dims) == 4 and f"{tensor.name}_quantized" in written
    }
    nodes = {node.input[1]: node for node in model.graph.node if node.op_type == "Conv" and node.input[1] in kernels}
    if not nodes:
        return
    moments = dict.fromkeys(nodes, torch.zeros(()))
    for values in values_within(model, [node.input[0] for node in nodes.values()], batches):
        for name, node in nodes.items():
            patches = _patches(node, torch.from_numpy(values[node.input[0]]), kernels[name].shape[2:])
            moments[name] = moments[name] + second_moments(patches)
    for name, node in nodes.items():
        scale = torch.tensor(numpy_helper.to_array(written[f"{name}_scale"])).view(-1, 1)
        steps = (kernels[name].flatten(1) / scale).unflatten(0, (attributes(node).get("group", 1), -1))
        kernel = np.ascontiguousarray(rounded(steps.mT, moments[name]).mT.reshape(kernels[name].shape))
        written[f"{name}_quantized"].CopyFrom(numpy_helper.from_array(kernel, f"{name}_quantized"))


def _patches(node: NodeProto, images: Tensor, size: Sequence[int]) -> Tensor:
    """Cut out what each group of a convolution reads: (groups, width, positions)."""
    options = attributes(node)
    top, left, bottom, right = options.get("pads", [0] * 4)
    images = F.pad(images, (left, right, top, bottom))
    patches = F.unfold(images, tuple(size), options.get("dilations", 1), stride=options.get("strides", 1))
    return torch.unflatten(patches.transpose(0, 1).flatten(1), 0, (options.get("group", 1), -1))


def _in_blocks(values: Tensor) -> Tensor:
    """Reshape (groups, width, columns) to (groups * blocks, size, columns), with zeros that fill up the last block."""
    _, width, columns = values.shape
    size = min(BLOCK, width)
    return F.pad(values, (0, 0, 0, -width % size)).reshape(-1, size, columns)
