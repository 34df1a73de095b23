"""Int8 in which no row depends on another: every scale is fixed, or belongs to one token."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper
from onnxruntime import quantization

from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.inference.session import Array
from haltwise.models.stages import quietly
from haltwise.runtimes.onnx.writer import CONTRIB, Writer, int64, new_model, open_session

#: Weights take seven bits. With eight, processors without VNNI overflow, and would not give the certified answers.
WEIGHT_STEPS = 64
INPUT_STEPS = 127
CENTRE = np.array(128, np.uint8)
#: Smoothing treats a channel as at least this share of a typical one, since other data may wake a silent channel.
QUIETEST = 0.1
#: These give every token about the same size, so a fixed scale, which is cheaper, does as well as one per token.
EVEN = ("LayerNormalization", "MultiHeadAttention")
#: Between convolutions these work in int8 too, so that values need not go back to floats.
BETWEEN_CONVOLUTIONS = ("Add", "Clip", "MaxPool", "Relu")

Batches = Sequence[Sequence[Array]]
Floats = NDArray[np.float32]


def quantise(model: ModelProto, batches: Batches) -> ModelProto:
    """`model` with int8 linear layers and convolutions. `batches` are typical values of its inputs."""
    # Convolutions come first, since the runtime's quantiser cannot infer shapes past the other operators.
    return _quantise_linears(_quantise_convolutions(model, batches), batches)


def _quantise_convolutions(model: ModelProto, batches: Batches) -> ModelProto:
    """With fixed scales, by ONNX Runtime's own quantiser."""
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
                reduce_range=True,  # Or processors without VNNI would overflow.
                activation_type=quantization.QuantType.QUInt8,
            )
        except Exception as error:  # It has no kind of its own.
            raise HaltwiseError(f"ONNX Runtime cannot quantise the model ({first_line(error)}).") from error
        return onnx.load(path)


class _Reader:
    def __init__(self, feeds: Iterable[dict[str, Array]]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


@dataclass(frozen=True)
class _Linear:
    source: str
    #: (inputs, outputs) and (outputs,).
    weight: Floats
    bias: Floats | None
    #: The outputs of the nodes that it consists of. The last is its own.
    steps: Sequence[str]


@dataclass(frozen=True)
class _Rounded:
    """A value divided by `smoothing`, as bytes. `INPUT_STEPS` stand for 1, or for each token's `peak` if it has one."""

    name: str
    smoothing: Floats
    peak: str | None


def _quantise_linears(model: ModelProto, batches: Batches) -> ModelProto:
    graph = model.graph
    linears = {linear.steps[-1]: linear for linear in _find_linears(graph)}
    if not linears:
        return model
    readers = defaultdict(list)
    for linear in linears.values():
        readers[linear.source].append(linear.weight)
    peaks = _peaks(model, list(readers), batches)
    even = {node.output[0] for node in graph.node if node.op_type in EVEN}
    replaced = {step for linear in linears.values() for step in linear.steps}
    # A step that only transposed a weight for them goes too.
    weights = {node.input[1] for node in graph.node if node.output[0] in replaced}
    replaced |= weights - {name for node in graph.node if node.output[0] not in replaced for name in node.input}

    result = new_model()
    result.graph.CopyFrom(GraphProto(input=graph.input, output=graph.output, value_info=graph.value_info))
    writer = Writer(result.graph, "int8")
    rounded: dict[str, _Rounded] = {}
    for node in graph.node:
        if node.output[0] not in replaced:
            result.graph.node.append(node)
        elif node.output[0] in linears:
            layer = linears[node.output[0]]
            name = layer.source
            if name not in rounded:
                rounded[name] = _round(writer, name, peaks[name], readers[name], per_token=name not in even)
            _multiply(writer, rounded[name], layer)
            result.graph.node[-1].output[0] = node.output[0]
    unused = {name for node in graph.node if node.output[0] in replaced for name in node.input}
    unused -= {name for node in result.graph.node for name in node.input}
    result.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name not in unused)
    return result


def _constants(graph: GraphProto) -> dict[str, Floats]:
    """The exporter leaves a Transpose on a weight that is used twice, as by an image student or by ALBERT."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in constants:
            order = node.attribute[0].ints if node.attribute else None
            constants[node.output[0]] = np.transpose(constants[node.input[0]], order)
    return constants


def _find_linears(graph: GraphProto) -> Iterator[_Linear]:
    constants = _constants(graph)
    outputs = {value.name for value in graph.output}
    users = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            users[name].append(node)
    for node in graph.node:
        if node.op_type not in ("Gemm", "MatMul") or not constants.keys() >= set(node.input[1:]):
            continue
        options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        weight, *biases = (constants[name] for name in node.input[1:])
        scaled = options.get("alpha", 1) != 1 or options.get("beta", 1) != 1
        if weight.ndim != 2 or weight.dtype != np.float32 or options.get("transA") or scaled:
            continue
        if options.get("transB"):
            weight = weight.T
        if any(bias.shape != weight.shape[1:] for bias in biases):
            continue
        steps = [node.output[0]]
        match users[node.output[0]]:
            case [add] if add.op_type == "Add" and not biases and node.output[0] not in outputs:
                if add.input[1] in constants and constants[add.input[1]].shape == weight.shape[1:]:
                    biases.append(constants[add.input[1]])
                    steps.append(add.output[0])
        yield _Linear(node.input[0], weight, biases[0] if biases else None, steps)


def _peaks(model: ModelProto, names: Sequence[str], batches: Batches) -> dict[str, Floats]:
    """The largest magnitude in each channel of the values `names`."""
    measuring = ModelProto()
    measuring.CopyFrom(model)
    writer = Writer(measuring.graph, "peaks")
    del measuring.graph.output[:]
    magnitudes = [writer.op("Flatten", writer.op("Abs", name), axis=-1) for name in names]
    peaks = [writer.op("ReduceMax", value, int64(0), keepdims=0) for value in magnitudes]
    measuring.graph.output.extend(ValueInfoProto(name=name) for name in peaks)
    session = open_session(measuring)
    seen = zip(*(session.positional(batch) for batch in batches), strict=True)
    return {name: np.nan_to_num(np.stack(values), posinf=0).max(0) for name, values in zip(names, seen, strict=True)}


def _smoothing(peaks: Floats, matrices: Sequence[Floats]) -> Floats:
    """Divisors that move half of each channel's size into the weights, as in SmoothQuant (Xiao et al., 2023)."""
    largest = np.max([np.abs(matrix).max(1) for matrix in matrices], axis=0)
    inputs = np.maximum(peaks, QUIETEST * np.median(peaks) + 1e-6)
    weights = np.maximum(largest, QUIETEST * np.median(largest) + 1e-6)
    divisors: Floats = np.sqrt(inputs / weights).astype(np.float32)
    return divisors


def _round(writer: Writer, value: str, peaks: Floats, matrices: Sequence[Floats], per_token: bool) -> _Rounded:
    smoothing = _smoothing(peaks, matrices)
    smoothing *= (peaks / smoothing).max() or 1
    value = writer.op("Mul", value, 1 / smoothing)
    peak = None
    if per_token:
        peak = writer.op("ReduceMax", writer.op("Abs", value), int64(-1))
        value = writer.op("Div", value, peak)
    return _Rounded(writer.op("QuantizeLinear", value, np.array(1 / INPUT_STEPS, np.float32), CENTRE), smoothing, peak)


def _multiply(writer: Writer, inputs: _Rounded, linear: _Linear) -> None:
    weight = linear.weight * inputs.smoothing[:, None]
    scale = np.maximum(np.abs(weight).max(0), 1e-20) / WEIGHT_STEPS
    steps = np.round(weight / scale).astype(np.int8)
    operands = [inputs.name, steps, inputs.peak or np.array(1, np.float32), scale / INPUT_STEPS, CENTRE]
    if linear.bias is not None and inputs.peak is None:
        writer.op("MatMulIntegerToFloat", *operands, "", linear.bias, domain=CONTRIB)
        return
    product = writer.op("MatMulIntegerToFloat", *operands, domain=CONTRIB)
    if linear.bias is not None:  # The kernel would scale its own bias by each token's peak.
        writer.op("Add", product, linear.bias)
