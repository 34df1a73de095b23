"""Running an ONNX model on NumPy arrays."""

import os
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltwise.inference.cores import core_limit
from haltwise.inference.errors import HaltwiseError, first_line, require

Array = NDArray[np.generic]

FATAL = 4
#: A large file ends in an outline: its graph once more, with the weights as external data at their offsets in the file
#: itself, under the name `MAPPED`. After that come the outline's offset and length, and `OUTLINED`.
MAPPED = "model.onnx"
FOOTER = struct.Struct("<QQ8s")
OUTLINED = b"haltwise"
#: An exported file's optional inputs. No row leaves before the first, and none goes past the last.
FIRST_EXIT = "first_exit"
LAST_EXIT = "last_exit"


class Session:
    """A stock ONNX Runtime session on the CPU, for a file or its bytes. With 0 `threads`, it takes one per core.

    It never takes more than the cores that the process may use. One that `shares_arena` works in the memory that is
    registered with the runtime when it is opened. A file's weights are mapped into memory, so one that `may_change`,
    as when a user copies another over it, is mapped from a temporary copy.
    """

    def __init__(
        self, model: bytes | Path, threads: int = 0, shares_arena: bool = False, may_change: bool = False
    ) -> None:
        onnxruntime = require("onnxruntime", "Running an ONNX model")
        onnxruntime.disable_telemetry_events()  # In case it was imported before haltwise set ORT_DISABLE_TELEMETRY.
        options = onnxruntime.SessionOptions()
        # Left to itself, the runtime counts the machine's cores, and pins a thread to each.
        options.intra_op_num_threads = min(filter(None, (threads, core_limit())), default=0)
        # Threads spin between operators, which is faster, but not between calls, which would slow everyone else.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if shares_arena:
            options.add_session_config_entry("session.use_env_allocators", "1")
        options.log_severity_level = FATAL  # Errors are raised as well.
        try:
            with _source(model, options, may_change) as source:
                self.runtime = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise HaltwiseError(
                f"ONNX Runtime cannot load the model ({first_line(error)}). Check the file, or use the torch runtime."
            ) from error
        self.inputs: list[str] = [value.name for value in self.runtime.get_inputs()]
        self.optional: list[str] = [value.name for value in self.runtime.get_overridable_initializers()]
        self.outputs: list[str] = [value.name for value in self.runtime.get_outputs()]
        self._int64_inputs = {value.name for value in self.runtime.get_inputs() if value.type == "tensor(int64)"}

    def __call__(self, inputs: Mapping[str, Array]) -> list[Array]:
        feeds = dict(inputs)
        for name, value in inputs.items():
            # On Windows, NumPy 1 makes token ids int32.
            if value.dtype == np.int32 and name in self._int64_inputs:
                feeds[name] = value.astype(np.int64)
        try:
            outputs: list[Array] = self.runtime.run(self.outputs, feeds)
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


@contextmanager
def _source(model: bytes | Path, options: Any, may_change: bool) -> Iterator[bytes | Path]:
    """Yield a file's outline, which opens in a fraction of the time and memory, and name its folder in `options`.

    Windows cannot delete a file that is mapped, and a read-only container cannot copy one. They get `model` itself.
    """
    source = model
    with ExitStack() as stack:
        with suppress(OSError):
            if isinstance(model, Path) and os.name == "posix" and (outline := _outline(model)):
                folder = model.absolute().parent
                is_link = model.is_symlink() or model.stat().st_nlink > 1  # The runtime refuses either kind.
                if may_change or is_link or model.name != MAPPED:
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="haltwise-")))
                    outline = _outline(shutil.copyfile(model, folder / MAPPED))
                options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
                source = outline or model
        yield source


def _outline(path: Path) -> bytes | None:
    """Read the outline at a file's end. If another tool has rewritten the file, its offsets no longer hold."""
    with path.open("rb") as file:
        end = file.seek(-FOOTER.size, os.SEEK_END)
        offset, length, mark = FOOTER.unpack(file.read())
        if mark != OUTLINED or offset + length != end:
            return None
        file.seek(offset)
        return file.read(length)
