"""Running an ONNX model on tensors, and seeing where its time goes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto
from torch import Tensor

from haltwise.inference.errors import HaltwiseError, first_line
from haltwise.runtimes.onnx.replaying import replaying, survivors
from haltwise.runtimes.timing import benchmark

FATAL = 4
#: Each batch counts at its fastest of this many runs.
RACES = 3


class Session:
    """A stock ONNX Runtime session on the CPU, with as many threads as torch has."""

    def __init__(self, model: ModelProto | Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads spin between operators, which is faster, but not between calls, which would slow everyone else.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = FATAL  # Errors are raised as well.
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
    """The share of an adaptive model's time that goes to its stages, and not to heads, policy, branches or the call.

    The model races a copy that has only stages and is told which rows go on, and an empty copy. (The runtime's profiler
    would triple the time of the small operators.) Gathering the survivors counts as part of the next stage.
    """
    whole = Session(model)
    staged, empty = (Session(replaying(model, stages)) for stages in (True, False))
    branches = len(staged.inputs) - len(whole.inputs)
    pairs = [(batch, {**batch, **survivors(whole(batch)[1], branches)}) for batch in batches]
    contenders: dict[str, Callable[[Any], object]] = {
        "whole": lambda pair: whole(pair[0]),
        "staged": lambda pair: staged(pair[1]),
        "empty": lambda pair: empty(pair[1]),
    }
    races = [list(benchmark(contenders, pairs, torch.device("cpu")).values()) for _ in range(RACES)]
    total, with_stages, without = np.min(races, axis=0).sum(1)
    return float(np.clip((with_stages - without) / total, 0.01, 1))
