"""The processes that train one model together.

Accelerate finds the processes, their devices and their backend. Its `Accelerator` is not used, since that fixes one
device and precision for the life of the process and rewrites the model's `forward`.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from haltwise.inference.errors import HaltwiseError, first_line

T = TypeVar("T")

_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


@dataclass(frozen=True)
class Processes:
    """This process is number `rank` of `size`. It computes on `device`, and exchanges tensors on `link`."""

    device: torch.device
    rank: int = 0
    size: int = 1
    backend_device: torch.device | None = None

    @classmethod
    def join(cls, device: str | torch.device = "auto", local: bool = False) -> "Processes":
        """All processes of an `accelerate launch` job. Outside one, or if `local`, this process alone."""
        chosen = _choose(device)
        if local or all(int(os.environ.get(name, 1)) == 1 for name in _SIZE_VARIABLES):
            return cls(chosen)
        from accelerate import PartialState  # Takes a second to import, which a lone process need not pay.

        job = PartialState(cpu=_choose("auto").type == "cpu")
        own = job.device if job.device.type == chosen.type != "cpu" else chosen
        return cls(own, job.process_index, job.num_processes, job.device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """The first process's `value`, in every process."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0, device=self.backend_device)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the first process's."""
        if self.size > 1:
            for tensor in tensors:
                sent = tensor.to(self.backend_device).contiguous()
                distributed.broadcast(sent, src=0)
                tensor.copy_(sent)

    @torch.no_grad()
    def all_reduce_gradients(self, parameters: Sequence[Tensor], loss: Tensor, share: float) -> float:
        """Give each process the whole batch's gradients and return its loss. This one had `share` of the rows.

        A parameter that no process used keeps no gradient, so the optimiser skips it as it would in one process.
        """
        if self.size == 1:
            return float(loss)
        used = loss.new_tensor([parameter.grad is not None for parameter in parameters])
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        packed = torch.cat([part.flatten() for part in (loss, used, *gradients)]).mul_(share).to(self.backend_device)
        distributed.all_reduce(packed)
        head, *totals = packed.split([1 + len(parameters), *(parameter.numel() for parameter in parameters)])
        whole_loss, *users = head.tolist()
        for parameter, total, users_share in zip(parameters, totals, users, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(total.view(parameter.shape)) if users_share else None
        return float(whole_loss)

    def rows(self, total: int) -> tuple[slice, float]:
        """This process's rows of a batch, and their share. Short of rows, it repeats one, which counts for nothing."""
        first, last = total * self.rank // self.size, total * (self.rank + 1) // self.size
        return slice(first, max(last, first + 1)), (last - first) / total


def _choose(name: Any) -> torch.device:
    if name == "auto":
        on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
        name = "cpu" if on_cpu else torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # Proves that the device is there, and computes.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise HaltwiseError(f"Cannot use the device {name!r} ({first_line(error)}). Use 'auto' or 'cpu'.") from error
