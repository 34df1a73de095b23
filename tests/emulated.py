"""The CUDA runtime on a CPU, with recorded operations in the place of CUDA graphs."""

from contextlib import contextmanager
from unittest.mock import Mock, patch

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import haltwise as hw
from haltwise.core.capture import Graph
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.models.attached import Attached
from haltwise.models.feed import Rows
from haltwise.runtimes.cuda.graphs import Graphs
from haltwise.runtimes.cuda.runtime import Cuda
from haltwise.students.teacher import Teacher

WAITING = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}


class Recording(TorchDispatchMode):
    """Like a graph, it replays operations on the same tensors, runs none of the Python between, and cannot wait."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in WAITING:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self, outputs):
        made = {}

        def current(tree):
            return tree_map_only(torch.Tensor, lambda each: made.get(id(each), each), tree)

        for operation, args, kwargs, result in self.calls:
            again = operation(*current(args), **current(kwargs))
            made |= {id(old): new for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True)}
        for output, new in zip(outputs, current(outputs), strict=True):
            output.copy_(new)


class Recorder:
    """Stands in for a `Capturer`."""

    def __init__(self, device):
        self.device = device

    @staticmethod
    def suits(device):
        return True

    def rehearse(self, work):
        self.capture(work)

    def capture(self, work):
        # The check of the classes runs on a CPU alone.
        with patch("haltwise.training.losses._check_classes"), Recording() as recording:
            outputs = work()
        return Graph(torch.no_grad()(lambda: recording.replay(outputs)), outputs, 2**20)


@contextmanager
def captured_training():
    """Let the trainer capture its steps on the CPU. Gives a mock that counts the replays."""
    launches = Mock()

    class Counted(Recorder):
        def capture(self, work):
            graph = super().capture(work)
            return graph._replace(launch=lambda: (launches(), graph.launch()))

    with patch("haltwise.training.steps.Capturer", Counted):
        yield launches


@contextmanager
def gpu_to_learn_on():
    """Let students learn on the CPU as they would on a GPU, in small batches. Gives a mock that counts the replays."""
    with (
        patch.object(Teacher, "suits", lambda device: True),
        patch.object(Attached, "mask", lambda self, inputs: self.padding and self.padding.mask(inputs)),
        patch.multiple("haltwise.students.stream", MOST_ROWS=32, MOST_DRAWS=4),
        captured_training() as launches,
    ):
        yield launches


class RecordedGraphs(Graphs):
    """Counts its waits. Each graph is taken to need a megabyte."""

    def __init__(self, device, captures=True):
        super().__init__(device, captures)
        self.room = 2**30 if captures else 0
        self.waits = 0

    def fetch(self, results):
        self.waits += 1
        return super().fetch(results)

    def _capture(self, work, inputs):
        return Recorder(self.device).capture(lambda: work(inputs))


@contextmanager
def gpu(graphs=RecordedGraphs):
    """Let `fit` and `load` take the CPU for a GPU."""
    with patch.object(Cuda, "suits", lambda device: True), patch("haltwise.runtimes.cuda.runtime.Graphs", graphs):
        yield


class ByRow(hw.Policy):
    """Stops each row at a given exit, so that rounding cannot move it."""

    def __init__(self, exits):
        super().__init__()
        self.exits = torch.as_tensor(exits)

    def forward(self, t, features, memory):
        exits = self.exits if memory is None else memory
        return exits == t, exits


def runtime_for(inputs, longest=40, **options):
    """The runtime for a model of the zoo, on the device of its `inputs`."""
    tokenizer = transformers.BertTokenizer()
    return Cuda(inputs, TextPreprocessor(tokenizer, longest) if "input_ids" in inputs else Rows(), **options)
