"""The processes that train one model together.

Accelerate finds the processes, their devices and their backend. Its `Accelerator` is not used, since that fixes one
device and precision for the life of the process and rewrites the model's `forward`.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

from haltwise.inference.errors import HaltwiseError, first_line

T = TypeVar("T")

_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


@dataclass(frozen=True)
class Processes:
    """The processes of a job, as seen by the one with `rank` in a world of `size`.

    This one computes on `device`, and communicates on `backend_device`.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    backend_device: torch.device | None = None

    @classmethod
    def join(cls, device: str | torch.device = "auto", local: bool = False) -> "Processes":
        """Join all processes of an `accelerate launch` job. Outside one, or if `local`, this process is alone."""
        if device == "auto":
            device = _default_device()
        if all(int(os.environ.get(name, 1)) == 1 for name in _WORLD_SIZE_VARIABLES):
            return cls(_opened(device))
        # Opening a GPU takes memory on it, so each process first selects its own.
        if local:
            if str(device) == _default_device() != "cpu" and "LOCAL_RANK" in os.environ:
                torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
            return cls(_opened(device))
        from accelerate import PartialState  # Takes a second to import, which a lone process need not pay.

        job = PartialState(cpu=_default_device() == "cpu")
        if str(device).partition(":")[0] == job.device.type:
            device = job.device
        return cls(_opened(device), job.process_index, job.num_processes, job.device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Return the main process's `value` in every process."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0, device=self.backend_device)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Collect every process's `value`, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the main process's."""
        if self.size > 1:
            for tensor in tensors:
                sent = tensor.to(self.backend_device).contiguous()
                distributed.broadcast(sent, src=0)
                tensor.copy_(sent)

    @torch.no_grad()
    def all_reduce_gradients(self, parameters: Sequence[Tensor], loss: Tensor, share: float) -> Tensor:
        """Give each process the whole batch's gradients and return its loss. This one had `share` of the rows.

        A parameter that no process used keeps no gradient, so the optimiser skips it as it would in one process.
        """
        if self.size == 1:
            return loss
        used = loss.new_tensor([parameter.grad is not None for parameter in parameters])
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        packed = torch.cat([part.flatten() for part in (loss, used, *gradients)]).mul_(share).to(self.backend_device)
        distributed.all_reduce(packed)
        head, *totals = packed.split([1 + len(parameters), *(parameter.numel() for parameter in parameters)])
        users = head[1:].tolist()
        for parameter, total, users_share in zip(parameters, totals, users, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(total.view(parameter.shape)) if users_share else None
        return torch.clone(head[0])

    def rows(self, total: int) -> tuple[slice, float]:
        """Pick this process's rows of a batch, and give their share.

        Short of rows, it repeats one, which counts for nothing.
        """
        first = total * self.rank // self.size
        last = total * (self.rank + 1) // self.size
        return slice(first, max(last, first + 1)), (last - first) / total


def _default_device() -> str:
    """Find the type of device that "auto" means, without opening it."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        return "cpu"
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def _opened(name: str | torch.device) -> torch.device:
    try:
        zero = torch.zeros(1, device=name)
        zero.item()  # Proves that the device is there, and computes.
        return zero.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise HaltwiseError(f"Cannot use the device {name!r} ({first_line(error)}). Use 'auto' or 'cpu'.") from error
