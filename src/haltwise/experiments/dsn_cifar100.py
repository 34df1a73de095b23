"""Deeply-supervised nets on CIFAR-100, with the softmax loss, as in the authors' code."""

from haltwise.experiments import dsn_nin
from haltwise.experiments.datasets import CIFAR100, read_cifar
from haltwise.experiments.recognition import Data, made_up
from haltwise.experiments.workspace import Table, Workspace
from haltwise.training.losses import cross_entropy

PUBLISHED: Table = {"cnn": {"error": 35.68}, "dsn": {"error": 34.57}}


def run(workspace: Workspace) -> Table:
    smoke = workspace.preset == "smoke"
    everything, test = made_up(20, 4, 3, 8) if smoke else read_cifar(CIFAR100.find(workspace.data), 100)
    training, validation = (everything, everything) if workspace.preset == "paper" else everything.hold_out(20)
    data = Data(training, test, dsn_nin.whitening(training))
    return dsn_nin.rows(workspace, dsn_nin.methods(workspace, cross_entropy), data, validation)
