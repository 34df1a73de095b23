"""Deeply-supervised nets on SVHN, with the softmax loss, as in the authors' code."""

from haltwise.data.imagesets import global_contrast, local_contrast
from haltwise.experiments import dsn_nin
from haltwise.experiments.datasets import read_svhn
from haltwise.experiments.recognition import Data, made_up
from haltwise.experiments.workspace import Table, Workspace
from haltwise.training.losses import cross_entropy

PUBLISHED: Table = {"cnn": {"error": 2.35}, "dsn": {"error": 1.92}}


def run(workspace: Workspace) -> Table:
    if workspace.preset == "smoke":
        everything, test = made_up(10, 6, 3, 8)
        training, validation = everything.hold_out(1)
    else:
        training, validation, test = read_svhn(workspace.data)
    data = Data(training, test, lambda images: local_contrast(global_contrast(images, 1)))
    return dsn_nin.rows(workspace, dsn_nin.methods(workspace, cross_entropy), data, validation)
