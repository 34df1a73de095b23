"""Int8 in which no row depends on another: every scale is fixed, or belongs to one token."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, numpy_helper

from haltwise.runtimes.onnx.convolutions import WEIGHT_STEPS, quantise_convolutions
from haltwise.runtimes.onnx.probing import Batches, attributes, values_within
from haltwise.runtimes.onnx.writer import CONTRIB, Writer, int64, new_model

INPUT_STEPS = 127
CENTRE = np.array(128, np.uint8)
#: Smoothing treats a channel as at least this share of a typical one, since other data may wake a silent channel.
QUIETEST = 0.1
#: These give every token about the same size, so a fixed scale, which is cheaper, does as well as one per token.
EVEN = ("LayerNormalization", "MultiHeadAttention")

Floats = NDArray[np.float32]


def quantise(model: ModelProto, batches: Batches) -> ModelProto:
    """`model` with int8 linear layers and convolutions. `batches` are typical values of its inputs."""
    # Convolutions come first, since the runtime's quantiser cannot infer shapes past the other operators.
    return _quantise_linears(quantise_convolutions(model, batches), batches)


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
        options = attributes(node)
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
    """Measure the largest magnitude in each channel of the values `names`."""
    peaks: dict[str, Floats] = {}
    for values in values_within(model, names, batches):
        for name, value in values.items():
            largest = np.nan_to_num(np.abs(value).reshape(-1, value.shape[-1]).max(0), posinf=0)
            peaks[name] = np.maximum(peaks.get(name, 0), largest)
    return peaks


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
