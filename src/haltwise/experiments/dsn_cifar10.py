"""Deeply-supervised nets on CIFAR-10."""

from dataclasses import replace
from functools import partial

from haltwise.experiments import dsn_nin
from haltwise.experiments.datasets import CIFAR10, Sets, read_cifar
from haltwise.experiments.recognition import Data, made_up
from haltwise.experiments.workspace import Table, Workspace
from haltwise.inference.errors import warn
from haltwise.training.losses import cross_entropy, hinge

PUBLISHED: Table = {
    "cnn": {"error": 10.41},
    "dsn": {"error": 9.69, "variance_ratio": 4.55},
    "layerwise": {"error": 9.92},
    "cnn-augmented": {"error": 8.81},
    "dsn-augmented": {"error": 7.97},
}


def read(workspace: Workspace) -> tuple[Sets, bool]:
    """The sets, and whether they are a lossy copy."""
    source = CIFAR10.find(workspace.data)
    if is_copy := "jpeg" in source.name:
        warn(f"{source.name} is a JPEG copy of CIFAR-10, so errors on it cannot be compared with published ones.")
    return read_cifar(source, 10), is_copy


def run(workspace: Workspace) -> Table:
    (everything, test), is_copy = (made_up(10, 6, 3, 8), False) if workspace.preset == "smoke" else read(workspace)
    training, validation = (everything, everything) if workspace.preset == "paper" else everything.hold_out(200)
    chosen = dsn_nin.methods(
        workspace, cross_entropy if workspace.preset == "cpu" else partial(hinge, one_vs_rest=True)
    )
    if workspace.preset != "cpu":
        chosen |= {f"{name}-augmented": method for name, method in chosen.items()}
        chosen["layerwise"] = replace(chosen["cnn"], layerwise=True)
    table = dsn_nin.rows(workspace, chosen, Data(training, test, dsn_nin.whitening(training)), validation)
    return {name: row | {"jpeg_copy": float(is_copy)} for name, row in table.items()}
