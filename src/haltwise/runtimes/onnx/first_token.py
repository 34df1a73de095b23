"""Sparing the last layer of a classifier like BERT's the tokens that its head never reads."""

from collections import defaultdict

from onnx import GraphProto, ModelProto, NodeProto, numpy_helper

from haltwise.runtimes.onnx.probing import attributes
from haltwise.runtimes.onnx.writer import Writer, int64, new_model

ELEMENTWISE = {"Abs", "Add", "Div", "Erf", "Gelu", "Max", "Mul", "QuantizeLinear", "Relu", "Sigmoid", "Sum", "Tanh"}
ATTENTION = "MultiHeadAttention"


def for_first_token(stage: ModelProto) -> ModelProto:
    """Rewrite a stage that reads only its first token in the end, so that only that one goes through attention and on.

    All tokens still give keys and values, so the answer is the same. Any other stage is returned as it is.
    """
    graph = stage.graph
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.value_info)}
    moved = _serving_first_token(graph, ranks)
    whole = [name for names in moved.values() for name in names if name not in moved]
    if not any(node.op_type == ATTENTION and node.output[0] in moved for node in graph.node):
        return stage
    if any(ranks.get(name) != 3 for name in whole):
        return stage

    result = new_model()
    described = [value for value in graph.value_info if value.name not in moved]
    result.graph.CopyFrom(
        GraphProto(input=graph.input, output=graph.output, initializer=graph.initializer, value_info=described)
    )
    writer = Writer(result.graph, "first")
    for node in graph.node:
        inputs = list(node.input)
        for place, name in enumerate(inputs[:1] if node.op_type == ATTENTION else inputs):
            if name in moved.get(node.output[0], ()) and name not in moved:
                inputs[place] = writer.op("Slice", name, int64(0), int64(1), int64(1))
        result.graph.node.append(node)
        result.graph.node[-1].input[:] = inputs
    return result


def _serving_first_token(graph: GraphProto, ranks: dict[str, int]) -> dict[str, list[str]]:
    """Find the values of which only the first token is read, each with the values whose first token makes that."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    small = {each.name: numpy_helper.to_array(each).tolist() for each in graph.initializer if each.dims in ([], [1])}
    #: For each value, whether each of its readers needs the first token alone.
    readers = defaultdict(list, {value.name: [False] for value in graph.output})

    def is_tokenwise(node: NodeProto) -> bool:
        if node.op_type in ("MatMul", "MatMulIntegerToFloat"):
            return len(shapes.get(node.input[1], ())) == 2 and node.input[0] not in shapes
        if node.op_type == "ReduceMax":
            return small.get(node.input[-1]) == [-1] and bool(attributes(node).get("keepdims", 1))
        if node.op_type in ("Concat", "Gather"):  # Int8 repeats some channels.
            is_plain = node.op_type == "Concat" or len(shapes.get(node.input[1], ())) == 1
            return is_plain and attributes(node).get("axis") == -1 and shapes.keys().isdisjoint(node.input[:1])
        if node.op_type == "LayerNormalization":
            return bool(attributes(node).get("axis", -1) == -1)
        return node.op_type in ELEMENTWISE and all(len(shapes.get(name, ())) < 2 for name in node.input)

    moved = {}
    for node in reversed(graph.node):
        if any(each.HasField("g") for each in node.attribute):  # A branch may read any value.
            return {}
        is_spared = len(node.output) == 1 and set(readers[node.output[0]]) == {True}
        if is_spared and node.op_type == ATTENTION:
            moved[node.output[0]] = [node.input[0]]
        elif is_spared and is_tokenwise(node):
            moved[node.output[0]] = [name for name in node.input if name and name not in shapes]
        picks = node.op_type == "Gather" and attributes(node).get("axis") == 1 and small.get(node.input[1]) == 0
        # What makes attention's queries shares its first steps with the keys, and so stays whole.
        is_narrow = node.output[0] in moved and node.op_type != ATTENTION
        for name in node.input:
            readers[name].append(is_narrow or (picks and ranks.get(name) == 3))
    return moved
