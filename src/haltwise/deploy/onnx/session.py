"""Running an ONNX model on tensors, and seeing where its time goes."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnxruntime
import torch
from onnx import ModelProto
from torch import Tensor

from haltwise.core.errors import HaltwiseError, first_line

FATAL = 4
#: The runtime keeps a million events, and reading them takes seconds.
MAX_PROFILED_BATCHES = 100


class Session:
    """A stock ONNX Runtime session on the CPU, with as many threads as torch has."""

    def __init__(self, model: ModelProto | Path, *, profile: Path | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads spin between operators, which is faster, but not between calls, which would slow everyone else.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = FATAL  # Errors are raised as well.
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        source = model.SerializeToString() if isinstance(model, ModelProto) else model
        try:
            self.runtime = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise HaltwiseError(
                f"ONNX Runtime cannot load the model ({first_line(error)}). Use the torch runtime."
            ) from error
        self.inputs: list[str] = [value.name for value in self.runtime.get_inputs()]
        self.outputs: list[str] = [value.name for value in self.runtime.get_outputs()]

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        try:
            arrays = self.runtime.run(self.outputs, {name: value.numpy(force=True) for name, value in inputs.items()})
        except Exception as error:
            expected = {value.name: (value.shape, value.type) for value in self.runtime.get_inputs()}
            found = {name: (list(value.shape), value.dtype) for name, value in inputs.items()}
            raise HaltwiseError(
                f"The ONNX model takes {expected}, and failed on {found} with {first_line(error)}. Give it inputs "
                "that the original model accepts."
            ) from error
        return [torch.from_numpy(array) for array in arrays]

    def positional(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self(dict(zip(self.inputs, inputs, strict=True)))


def stage_share(model: ModelProto, batches: Sequence[Mapping[str, Tensor]]) -> float:
    """The share of an adaptive model's time that goes to its stages, rather than to heads, policy and moving rows.

    It compares the times of operators in the runtime's profile. That adds a few microseconds to each, which lowers
    the share, and leaves out the call itself and entering branches, which raises it.
    """
    batches = batches[:: -(-len(batches) // MAX_PROFILED_BATCHES)]
    with tempfile.TemporaryDirectory() as folder:
        session = Session(model, profile=Path(folder, "profile"))
        for batch in (batches[0], *batches):
            session(batch)
        events = json.loads(Path(session.runtime.end_profiling()).read_text())
    warm = next(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    nodes = [e for e in events if e["cat"] == "Node" and e["ts"] >= warm and e["args"]["op_name"] != "If"]
    # Fused operators may lose their names. Nearly all of those are in stages.
    inside = sum(node["dur"] for node in nodes if not re.search(r"(head\d+|policy\d+|route)/", node["name"]))
    return float(inside / max(sum(node["dur"] for node in nodes), 1))
