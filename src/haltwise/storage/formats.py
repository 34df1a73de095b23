"""What a saved folder holds, and a reader for each released format."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from haltwise.inference.certificate import Json
from haltwise.inference.errors import HaltwiseError
from haltwise.selection.speedup import Speedup

Module = TypeVar("Module", bound=nn.Module)
#: Named tensors, by the part of a model that they belong to.
Parts = Mapping[str, Mapping[str, Tensor]]

PREPROCESSOR = "preprocessor"
INT8 = "int8"
QUANTISED = "quantised"
BASE = "base"
UNCHECKED = (
    "These calibration results come from an earlier haltwise, which kept no classes and counted a repeated input "
    "once. To check both, run calibrate with data."
)


@dataclass(frozen=True)
class Saved:
    settings: Json
    #: Each is named "part.name".
    tensors: dict[str, Tensor]
    #: Holds any further files, such as a tokenizer's.
    folder: Path

    def part(self, name: str) -> dict[str, Tensor]:
        prefix = f"{name}."
        return {key.removeprefix(prefix): value for key, value in self.tensors.items() if key.startswith(prefix)}

    def load(self, name: str, module: Module) -> Module:
        """Load the saved weights of one part into `module`, and return it frozen."""
        with loading_weights():
            module.load_state_dict(self.part(name))
        return module.eval().requires_grad_(False)


@contextmanager
def loading_weights() -> Iterator[None]:
    """Turn torch's complaint about missing or misshapen weights into one for the user."""
    try:
        yield
    except RuntimeError as error:
        raise HaltwiseError(f"The saved weights do not fit the model: {' '.join(str(error).split())[:400]}") from error


def upgraded(saved: Saved) -> Saved:
    """Convert a saved model to the present format."""
    if saved.settings["format"] == 1:
        saved = _from_format_1(saved)
    if saved.settings["format"] == 2:
        saved = _from_format_2(saved)
    return saved


def _from_format_2(saved: Saved) -> Saved:
    """Upgrade format 2, which held int8 as one graph for one set of exits."""
    settings: Json = {**saved.settings, "format": 3, "auto": False, "quantised": []}
    int8 = settings.pop("int8", None)
    return replace(saved, settings=settings | {"assembled": int8 and int8 | {"entries": []}})


def _from_format_1(saved: Saved) -> Saved:
    settings: Json = {**saved.settings, "format": 2}
    plan = settings.pop("plan")
    evidence = settings.pop("evidence")
    doubts = []
    if settings["task"] == "classify":
        settings["task"] = "pretrained"
        settings["output"] = {"name": "single-label", "settings": settings.pop("classes")}
        doubts.append(UNCHECKED)

    def with_interval(timing: Json) -> Json:
        speedup = timing["speedup"]
        return Speedup(speedup, low=speedup, high=speedup).to_json() | timing  # Format 1 kept no interval.

    settings["reference"] = plan["reference"]
    settings["costs"] = plan["costs"]
    settings["shortlist"] = {
        **settings["shortlist"],
        "truncation": plan["truncation"],
        "batch_size": plan["batch_size"],
    }
    settings["decision"] = {
        "speedup": with_interval(plan["timing"]),
        "rivals": {place: with_interval(timing) for place, timing in evidence["timings"].items()},
        "exit_shares": plan["exit_shares"],
        "changed": plan["changed"],
        "doubts": [],
    }
    settings["calibration"] = {
        "data": evidence["data"],
        "metric": evidence["metric"],
        "reference": evidence["reference"],
        "distinct": saved.tensors["evidence.losses"].shape[1],
        "classes": None,
        "caveats": settings["certificate"]["caveats"],
        "doubts": doubts,
    }
    tensors = saved.tensors | {f"calibration.{name}": tensor for name, tensor in saved.part("evidence").items()}
    return replace(saved, settings=settings, tensors=tensors)
