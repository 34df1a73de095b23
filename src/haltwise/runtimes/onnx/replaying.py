"""An adaptive model without heads and policy, which is told the rows that go on: a means of timing its stages."""

from onnx import GraphProto, ModelProto, TensorProto, helper
from torch import Tensor

from haltwise.runtimes.onnx.writing import Writer, new_model


def replaying(model: ModelProto, stages: bool) -> ModelProto:
    """The branches of `model`, with or without its `stages`. It takes the model's inputs and the `survivors`."""
    result = new_model()
    result.graph.input.extend(model.graph.input)
    kept = ("route/", "stage") if stages else ("route/",)
    nothing = helper.make_tensor_value_info("", TensorProto.INT64, [])

    def copy(graph: GraphProto, writer: Writer, known: set[str], t: int) -> None:
        constants = [tensor for tensor in graph.initializer if tensor.name.startswith(kept)]
        writer.graph.initializer.extend(constants)
        known = known | {tensor.name for tensor in constants}
        for node in graph.node:
            if node.op_type == "NonZero" and node.name.startswith("route/"):
                result.graph.input.append(helper.make_tensor_value_info(f"survivors_{t}", TensorProto.INT64, [1, None]))
                writer.graph.node.append(helper.make_node("Identity", [f"survivors_{t}"], node.output))
            elif node.op_type == "If" and node.name.startswith("route/"):
                _, onward, done = writer.branch(node.input[0], 1)
                copy(helper.get_node_attr_value(node, "then_branch"), onward, known, t + 1)
                copy(GraphProto(), done, known, t + 1)
                continue
            elif node.output[0].startswith(kept) and known.issuperset(node.input):
                writer.graph.node.append(node)
            else:
                continue
            known.update(node.output)
        writer.graph.value_info.extend(value for value in graph.value_info if value.name in known)
        # The runtime runs every node, whether or not an output needs it.
        writer.finish([writer.op("Constant", value_int=0)], [nothing])

    copy(model.graph, Writer(result.graph, "replay"), {"", *(value.name for value in model.graph.input)}, 0)
    return result


def survivors(exits: Tensor, branches: int) -> dict[str, Tensor]:
    """For each early exit, where the rows that go on sit among those that reach it."""
    return {f"survivors_{t}": (exits[exits >= t] > t).nonzero().T for t in range(branches)}
