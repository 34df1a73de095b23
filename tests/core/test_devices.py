"""Which GPU each process of a job opens, on an emulated machine with four."""

from types import SimpleNamespace

import accelerate
import pytest
import torch
from torch.overrides import TorchFunctionMode

from haltwise.core.processes import Processes


class FourGpus(TorchFunctionMode):
    """Notes the GPU on which each tensor is asked for, and makes the tensor on the CPU."""

    def __init__(self):
        super().__init__()
        self.current = 0
        self.opened = set()

    def select(self, index):
        self.current = index

    def join(self, cpu):
        """What Accelerate does in process 6 of 8, which is the third on its machine."""
        self.select(2)
        return SimpleNamespace(device=torch.device("cuda", 2), process_index=6, num_processes=8)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        device = torch.device(kwargs.pop("device", "cpu"))
        if device.type == "cuda":
            self.opened.add(self.current if device.index is None else device.index)
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    ("device", "local", "opened"),
    [
        ("auto", False, {2}),
        ("cuda", False, {2}),
        ("cuda:0", False, {2}),
        ("cpu", False, set()),
        ("auto", True, {2}),
        (torch.device("cuda"), True, {2}),
        ("cuda:1", True, {1}),
        ("cpu", True, set()),
    ],
)
def test_a_process_opens_only_its_own_gpu(monkeypatch, device, local, opened):
    gpus = FourGpus()
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "set_device_index", gpus.select)
    monkeypatch.setattr(accelerate, "PartialState", gpus.join)
    with gpus:
        processes = Processes.join(device, local)
    assert gpus.opened == opened
    assert (processes.rank, processes.size) == ((0, 1) if local else (6, 8))
