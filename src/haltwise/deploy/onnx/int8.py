"""Int8 in which no row depends on another: a scale per token for linear layers, and fixed ones for convolutions."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, numpy_helper
from onnxruntime import quantization
from torch import Tensor

from haltwise.backbone.cutting import _quiet
from haltwise.deploy.onnx.converting import CONTRIB
from haltwise.deploy.onnx.session import Session
from haltwise.deploy.onnx.writing import Writer, new_model

#: Weights take seven bits. With eight, processors without VNNI overflow, and would not give the certified answers.
WEIGHT_LIMIT = 64
CENTRE = np.array(128, np.uint8)
#: Smoothing treats a channel as at least this share of a typical one, since other data may wake a silent channel.
QUIETEST = 0.1
#: Between convolutions these work in int8 too, so that values need not go back to floats.
BETWEEN_CONVOLUTIONS = ("Add", "Clip", "MaxPool", "Relu")

Batches = Sequence[Sequence[Tensor]]
Floats = NDArray[np.float32]


def quantise(model: ModelProto, batches: Batches) -> ModelProto:
    """`model` with int8 linear layers and convolutions. `batches` are typical values of its inputs."""
    # Convolutions come first, since the runtime's quantiser cannot infer shapes past the other operators.
    return _quantise_linears(_quantise_convolutions(model, batches), batches)


def _quantise_linears(model: ModelProto, batches: Batches) -> ModelProto:
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    weights = {node.output[0]: w for node in model.graph.node if (w := _weight(node, constants)) is not None}
    readers = defaultdict(list)
    for node in model.graph.node:
        if node.output[0] in weights:
            readers[node.input[0]].append(weights[node.output[0]])
    if not readers:
        return model
    peaks = _peaks(model, list(readers), batches)
    smoothing = {name: _smoothing(peaks[name], matrices) for name, matrices in readers.items()}

    source, result = model.graph, new_model()
    result.graph.CopyFrom(GraphProto(input=source.input, output=source.output, value_info=source.value_info))
    writer, rounded = Writer(result.graph, "int8"), dict[str, tuple[str, str]]()
    for node in source.node:
        if node.output[0] not in weights:
            result.graph.node.append(node)
            continue
        name = node.input[0]
        if name not in rounded:
            rounded[name] = _round_tokens(writer, name, smoothing[name])
        product = _multiply(writer, *rounded[name], weights[node.output[0]] * smoothing[name][:, None])
        if len(node.input) > 2:
            writer.op("Add", product, node.input[2])
        result.graph.node[-1].output[0] = node.output[0]
    replaced = {node.input[1] for node in source.node if node.output[0] in weights}
    replaced -= {name for node in result.graph.node for name in node.input}
    result.graph.initializer.extend(tensor for name, tensor in constants.items() if name not in replaced)
    return result


def _weight(node: NodeProto, constants: dict[str, onnx.TensorProto]) -> Floats | None:
    """The matrix (inputs, outputs) of a linear layer."""
    if node.op_type not in ("Gemm", "MatMul") or node.input[1] not in constants:
        return None
    options = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    weight = numpy_helper.to_array(constants[node.input[1]])
    if weight.ndim != 2 or weight.dtype != np.float32 or options.get("transA") or options.get("beta", 1) != 1:
        return None
    scaled: Floats = (weight.T if options.get("transB") else weight) * np.float32(options.get("alpha", 1))
    return scaled


def _peaks(model: ModelProto, names: Sequence[str], batches: Batches) -> dict[str, Floats]:
    """The largest magnitude in each channel of the values `names`."""
    probe = ModelProto()
    probe.CopyFrom(model)
    writer = Writer(probe.graph, "peaks")
    del probe.graph.output[:]
    magnitudes = [writer.op("Flatten", writer.op("Abs", name), axis=-1) for name in names]
    peaks = [writer.op("ReduceMax", value, np.array([0]), keepdims=0) for value in magnitudes]
    probe.graph.output.extend(ValueInfoProto(name=name) for name in peaks)
    session = Session(probe)
    seen = zip(*(session.positional(batch) for batch in batches), strict=True)
    return {name: np.nan_to_num(np.stack(values), posinf=0).max(0) for name, values in zip(names, seen, strict=True)}


def _smoothing(peaks: Floats, matrices: Sequence[Floats]) -> Floats:
    """Divisors that move half of each channel's size into the weights, as in SmoothQuant (Xiao et al., 2023)."""
    largest = np.max([np.abs(matrix).max(1) for matrix in matrices], axis=0)
    inputs, weights = (np.maximum(sizes, QUIETEST * np.median(sizes) + 1e-6) for sizes in (peaks, largest))
    divisors: Floats = np.sqrt(inputs / weights).astype(np.float32)
    return divisors


def _round_tokens(writer: Writer, value: str, smoothing: Floats) -> tuple[str, str]:
    """Bytes centred on 128, and each token's largest magnitude, for which 127 steps stand."""
    smooth = writer.op("Mul", value, 1 / smoothing)
    peak = writer.op("ReduceMax", writer.op("Abs", smooth), np.array([-1]))
    rounded = writer.op("QuantizeLinear", writer.op("Div", smooth, peak), np.array(1 / 127, np.float32), CENTRE)
    return rounded, peak


def _multiply(writer: Writer, rounded: str, peak: str, weight: Floats) -> str:
    scale = np.maximum(np.abs(weight).max(0), 1e-20) / WEIGHT_LIMIT
    steps = np.round(weight / scale).astype(np.int8)
    return writer.op("MatMulIntegerToFloat", rounded, steps, peak, scale / 127, CENTRE, domain=CONTRIB)


def _quantise_convolutions(model: ModelProto, batches: Batches) -> ModelProto:
    chosen: dict[str, str] = {}
    for node in model.graph.node:
        if node.op_type == "Conv" or (node.op_type in BETWEEN_CONVOLUTIONS and chosen.keys() & node.input):
            chosen[node.output[0]] = node.name
    if not chosen:
        return model
    names = [value.name for value in model.graph.input]
    reader = _Reader(dict(zip(names, (value.numpy() for value in batch), strict=True)) for batch in batches)
    with tempfile.TemporaryDirectory() as folder, _quiet():
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        quantization.quantize_static(
            path,
            path,
            reader,
            nodes_to_quantize=list(chosen.values()),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(path)


class _Reader:
    def __init__(self, feeds: Iterable[dict[str, Any]]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)
