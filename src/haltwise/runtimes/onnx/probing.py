"""Looking inside an ONNX model: at the attributes of its nodes, and at the values that pass between them."""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from haltwise.inference.session import Array
from haltwise.runtimes.onnx.writer import Writer, open_session

Batches = Sequence[Sequence[Array]]


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def values_within(model: ModelProto, names: Sequence[str], batches: Batches) -> Iterator[dict[str, NDArray[Any]]]:
    """Run `model` on each batch, and give the values of those `names`."""
    probed = ModelProto()
    probed.CopyFrom(model)
    writer = Writer(probed.graph, "probe")
    del probed.graph.output[:]
    probed.graph.output.extend([ValueInfoProto(name=writer.op("Identity", name)) for name in names])
    session = open_session(probed)
    return (dict(zip(names, session.positional(batch), strict=True)) for batch in batches)
