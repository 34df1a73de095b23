"""Int8 in which no row depends on another: every scale is fixed, or belongs to one token."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, numpy_helper

from haltwise.runtimes.onnx.convolutions import quantise_convolutions
from haltwise.runtimes.onnx.probing import Batches, attributes, values_within
from haltwise.runtimes.onnx.writer import CONTRIB, Writer, int64, new_model

#: Processors without VNNI add the products of two neighbouring inputs in 16 bits. That cannot overflow if the sum of
#: any two neighbouring weights fits in a byte too, and then every processor gives the certified answers.
WEIGHT_STEPS = 127
BYTE = 255
#: Smoothing treats a channel as at least this share of a typical one, since other data may wake a silent channel.
QUIETEST = 0.1
#: These give every token about the same size, so a fixed scale, which is cheaper, does as well as one per token.
EVEN = ("LayerNormalization", "MultiHeadAttention")
#: Outliers among the channels get so many copies in all, if that divides the largest by this, and so gains a bit.
COPIES = 32
WORTH_COPIES = 4
#: A value is one-sided, as after GELU, if it falls no further below zero than this share of a typical token's peak.
ONE_SIDED = 0.5

Floats = NDArray[np.float32]


def quantise(model: ModelProto, batches: Batches) -> ModelProto:
    """Give `model` int8 linear layers and convolutions. `batches` are typical values of its inputs."""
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
class _Sizes:
    """A value's largest magnitude in each channel, its lowest element, and the highest one of a typical token."""

    peaks: Floats
    lowest: float
    typical: float


@dataclass(frozen=True)
class _Rounded:
    """A value's `channels`, each divided by its `divisors`, as bytes.

    `zero` stands for 0, and the highest byte for 1, or for each token's `peak` if it has one.
    """

    name: str
    channels: NDArray[np.intp]
    divisors: Floats
    zero: int
    peak: str | None


def _quantise_linears(model: ModelProto, batches: Batches) -> ModelProto:
    graph = model.graph
    linears = {linear.steps[-1]: linear for linear in _find_linears(graph)}
    if not linears:
        return model
    readers = defaultdict(list)
    for linear in linears.values():
        readers[linear.source].append(linear.weight)
    sizes = _sizes(model, list(readers), batches)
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
                rounded[name] = _round(writer, name, sizes[name], readers[name], per_token=name not in even)
            _multiply(writer, rounded[name], layer)
            result.graph.node[-1].output[0] = node.output[0]
    unused = {name for node in graph.node if node.output[0] in replaced for name in node.input}
    unused -= {name for node in result.graph.node for name in node.input}
    result.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name not in unused)
    return result


def _constants(graph: GraphProto) -> dict[str, Floats]:
    """Collect the graph's constants by name, including transposed ones.

    The exporter leaves a Transpose on a weight that is used twice, as by an image student or by ALBERT.
    """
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


def _sizes(model: ModelProto, names: Sequence[str], batches: Batches) -> dict[str, _Sizes]:
    """Measure the values `names` on the `batches`."""
    seen = defaultdict(list)
    for values in values_within(model, names, batches):
        for name, value in values.items():
            tokens = np.nan_to_num(value.reshape(-1, value.shape[-1]), posinf=0, neginf=0)
            seen[name].append((np.abs(tokens).max(0), tokens.min(), np.median(tokens.max(1))))
    sizes = {}
    for name, own in seen.items():
        peaks, lowest, typical = zip(*own, strict=True)
        sizes[name] = _Sizes(np.max(peaks, axis=0), float(min(lowest)), float(np.median(typical)))
    return sizes


def _round(writer: Writer, value: str, sizes: _Sizes, matrices: Sequence[Floats], per_token: bool) -> _Rounded:
    """Write the rounding of a `value` that is multiplied by each of the `matrices`."""
    channels = np.arange(len(sizes.peaks))
    peak = None
    if per_token and -sizes.lowest < ONE_SIDED * sizes.typical:
        # Such values are sparse, so a few rows say too little about a channel to smooth it.
        divisors = np.ones_like(sizes.peaks)
        depth = max(-sizes.lowest, 0)
        zero = math.ceil(BYTE * depth / (depth + sizes.typical))
        peak = writer.op("Max", writer.op("ReduceMax", value, int64(-1)), np.array(sizes.typical, np.float32))
    else:
        weights = np.max([np.abs(matrix).max(1) for matrix in matrices], axis=0)
        if len(copies := _outliers(sizes.peaks * weights)):
            value = writer.op("Concat", value, writer.op("Gather", value, copies, axis=-1), axis=-1)
            channels = np.concatenate([channels, copies])
        divisors = _smoothing(sizes.peaks, weights / np.bincount(channels))[channels]
        zero = (BYTE + 1) // 2
        value = writer.op("Mul", value, 1 / divisors)
        if per_token:
            peak = writer.op("ReduceMax", writer.op("Abs", value), int64(-1))
    if peak:
        value = writer.op("Div", value, peak)
    name = writer.op("QuantizeLinear", value, np.array(1 / (BYTE - zero), np.float32), np.array(zero, np.uint8))
    return _Rounded(name, channels, divisors, zero, peak)


def _outliers(products: Floats) -> NDArray[np.int64]:
    """Choose channels to repeat, by their largest `products` of input and weight. The copies share the weight.

    This is outlier channel splitting (Zhao et al., 2019).
    """
    counts = np.ones(len(products))
    copies = np.empty(COPIES, np.int64)
    for place in range(COPIES):
        copies[place] = (products / counts).argmax()
        counts[copies[place]] += 1
    return copies if products.max() > WORTH_COPIES * (products / counts).max() else copies[:0]


def _smoothing(peaks: Floats, weights: Floats) -> Floats:
    """Find divisors that bring the `peaks` within 1, moving half of each into the `weights` (Xiao et al., 2023)."""
    inputs, weights = (np.maximum(each, QUIETEST * np.median(each) + 1e-6) for each in (peaks, weights))
    divisors = np.sqrt(inputs / weights)
    return np.asarray(divisors * ((peaks / divisors).max() or 1), np.float32)


def _multiply(writer: Writer, inputs: _Rounded, linear: _Linear) -> None:
    shares = inputs.divisors / np.bincount(inputs.channels)[inputs.channels].astype(np.float32)
    weight = linear.weight[inputs.channels] * shares[:, None]
    largest = np.maximum(np.abs(weight).max(0), np.abs(weight[:-1] + weight[1:]).max(0, initial=1e-20))
    scale = largest / WEIGHT_STEPS
    steps = np.round(weight / scale).astype(np.int8)
    zero = np.array(inputs.zero, np.uint8)
    operands = [inputs.name, steps, inputs.peak or np.array(1, np.float32), scale / (BYTE - inputs.zero), zero]
    if linear.bias is not None and inputs.peak is None:
        writer.op("MatMulIntegerToFloat", *operands, "", linear.bias, domain=CONTRIB)
        return
    product = writer.op("MatMulIntegerToFloat", *operands, domain=CONTRIB)
    if linear.bias is not None:  # The kernel would scale its own bias by each token's peak.
        writer.op("Add", product, linear.bias)
