"""What a run gives."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from torch import Tensor

#: A tensor or, where there is no torch, a NumPy array.
Array = TypeVar("Array", default="Tensor")


@dataclass(frozen=True)
class Result(Generic[Array]):
    """Each row's answer (rows, ...), the exit that gave it (rows,), and that exit's cost (rows,), in input order."""

    output: Array
    exit: Array
    cost: Array
