"""Running an ONNX model on NumPy arrays."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from haltwise.inference.cores import core_limit, physical_cores
from haltwise.inference.errors import HaltwiseError, first_line, require
from haltwise.inference.streams import Streams
from haltwise.inference.weights import mappable

Array = NDArray[np.generic]

FATAL = 4
#: An exported file's optional inputs. No row leaves before the first, and none goes past the last.
FIRST_EXIT = "first_exit"
LAST_EXIT = "last_exit"


class Session:
    """A stock ONNX Runtime session on the CPU, for a file or its bytes. With 0 `threads`, it takes one per core.

    It never takes more than the cores that the process may use. One that `shares_arena` works in the memory that is
    registered with the runtime when it is opened.
    """

    def __init__(self, model: bytes | Path, threads: int = 0, shares_arena: bool = False) -> None:
        onnxruntime = require("onnxruntime", "Running an ONNX model")
        onnxruntime.disable_telemetry_events()  # In case it was imported before haltwise set ORT_DISABLE_TELEMETRY.
        options = onnxruntime.SessionOptions()
        # Left to itself, the runtime counts the machine's cores, and pins a thread to each.
        threads = min(filter(None, (threads or physical_cores(), core_limit())), default=0)
        options.intra_op_num_threads = threads
        # Threads spin between operators, which is faster, but not between calls, which would slow everyone else.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if shares_arena:
            options.add_session_config_entry("session.use_env_allocators", "1")
        options.log_severity_level = FATAL  # Errors are raised as well.
        try:
            with mappable(model) as source:
                self.runtime = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise HaltwiseError(
                f"ONNX Runtime cannot load the model ({first_line(error)}). Check the file, or use the torch runtime."
            ) from error
        self._streams = Streams(self.runtime, threads)
        self.inputs: list[str] = [value.name for value in self.runtime.get_inputs()]
        self.optional: list[str] = [value.name for value in self.runtime.get_overridable_initializers()]
        self.outputs: list[str] = [value.name for value in self.runtime.get_outputs()]
        self._int64_inputs = {value.name for value in self.runtime.get_inputs() if value.type == "tensor(int64)"}

    def __call__(self, inputs: Mapping[str, Array], by_rows: bool = False, queries: Array | None = None) -> list[Array]:
        """Run the model. Threads get parts of a batch if it answers `by_rows`, each alone or within its `queries`."""
        feeds = dict(inputs)
        for name, value in inputs.items():
            # On Windows, NumPy 1 makes token ids int32.
            if value.dtype == np.int32 and name in self._int64_inputs:
                feeds[name] = value.astype(np.int64)
        try:
            run = partial(self._streams.run, queries=queries) if by_rows else self.runtime.run
            outputs: list[Array] = run(self.outputs, feeds)
        except Exception as error:
            expected = {value.name: (value.shape, value.type) for value in self.runtime.get_inputs()}
            found = {name: (list(value.shape), str(value.dtype)) for name, value in inputs.items()}
            raise HaltwiseError(
                f"The ONNX model takes {expected}, and failed on {found} with {first_line(error)}. Give it inputs "
                "that the original model accepts."
            ) from error
        return outputs

    def positional(self, inputs: Sequence[Array]) -> list[Array]:
        return self(dict(zip(self.inputs, inputs, strict=True)))
