"""Saving a sparse solver, and opening it again. docs/format.md describes what is written."""

from pathlib import Path

import torch
from torch import Tensor

from haltwise.deploy import folder as folders
from haltwise.deploy.plan import Plan
from haltwise.runtimes.base import Torch
from haltwise.tasks.sparse.lista import Lista
from haltwise.tasks.sparse.problems import Sensing, with_doubles
from haltwise.tasks.sparse.solver import Network, Solver
from haltwise.tasks.sparse.vamp import Prior, Vamp


def save(solver: Solver, folder: Path) -> None:
    settings = {
        "task": solver.task,
        "solver": "vamp" if isinstance(solver.original, Vamp) else "lista",
        "steps": solver.original.exits,
        "snr": solver.snr,
        "worst": solver.worst.tolist(),
        "runtime": solver.runtime.name,
        **solver.plan.settings(),
    }
    parts = {
        "sensing": solver.original.sensing.state_dict(),
        "solver": _learned(solver.original),
        "tuned": {} if solver.exiting is solver.original else _learned(solver.exiting),
    }
    folders.write(folder, settings, folders.flatten(parts) | solver.plan.tensors())


def restore(saved: folders.Saved, device: torch.device) -> Solver:
    settings, sensing, device = saved.settings, Sensing(**saved.part("sensing.")), with_doubles(device)

    def network(part: str) -> Network:
        steps = settings["steps"]
        made = (
            Lista(sensing, steps)
            if settings["solver"] == "lista"
            else Vamp(sensing, Prior(**saved.part(f"{part}.prior.")), steps)
        )
        made.load_state_dict(saved.part(f"{part}.") | sensing.state_dict(prefix="sensing."))
        return made.eval().requires_grad_(False)

    with folders.loading_into("solver"):
        original = network("solver")
        exiting = network("tuned") if saved.part("tuned.") else original
        plan = Plan.restore(saved, original.features)
    return Solver(
        original=original.to(device),
        exiting=exiting.to(device),
        plan=plan,
        runtime=Torch(device),
        snr=settings["snr"],
        worst=torch.tensor(settings["worst"]),
    )


def _learned(network: Network) -> dict[str, Tensor]:
    return {name: value for name, value in network.state_dict().items() if not name.startswith("sensing.")}
