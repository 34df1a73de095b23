"""The papers' recognition networks, and the diagnostics."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import haltwise as hw
from haltwise.models.networks import RECOGNISERS
from haltwise.papers.experiments.dsn_imagenet import _deepen
from haltwise.papers.experiments.reproduce import reproduce
from haltwise.papers.experiments.vgg_stop import Watched, scorers

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


@pytest.mark.parametrize(
    ("name", "side", "layers", "inputs"),
    [
        ("mnist-cnn", 28, 4, [4608, 1024]),
        ("nin", 32, 9, [196_608, 49_152, 12_288]),
        ("vgg16", 64, 16, [1024, 2048, 4096, 4096, 8192, 8192]),
    ],
)
def test_shapes_are_the_published_ones(name, side, layers, inputs):
    network = RECOGNISERS[name]("abc", 3, side)
    assert sum(isinstance(layer, nn.Conv2d | nn.Linear) for layer in network.modules()) == layers
    assert [head.classifier.in_features for head in network.supervised().heads] == inputs


def test_eleven_layers_start_with_the_answers_of_eight():
    shallow, deep = (RECOGNISERS[f"alexnet{layers}"]("abc", 3, 227, 0.02).eval() for layers in (8, 11))
    assert [sum(weight.ndim > 1 for weight in each.parameters()) for each in (shallow, deep)] == [8, 11]
    _deepen(deep, shallow)
    torch.testing.assert_close(deep(images := torch.rand(2, 3, 227, 227)), shallow(images))


def test_a_built_in_network_is_trained_on_a_folder_and_saved_whole(tmp_path):
    chance = np.random.default_rng(0)
    for name, turns in (("flat", 0), ("upright", 1)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(45):
            stripes = 150 * (np.arange(20)[:, None] // 3 % 2) + chance.integers(0, 100, (20, 20))
            Image.fromarray(np.rot90(stripes, turns).astype(np.uint8)).save(tmp_path / "data" / name / f"{number}.png")
    fitted = hw.fit("mnist-cnn", tmp_path / "data", out=tmp_path / "run", image_size=16, epochs=60, tolerance=0.1)
    assert fitted.certificate.caveats == ()
    answers = hw.load(tmp_path / "run").predict(tmp_path / "data").label
    assert np.mean(np.array(answers) == ["flat"] * 45 + ["upright"] * 45) > 0.9
    with pytest.raises(hw.HaltwiseError, match="at least 32 for vgg16"):
        hw.fit("vgg16", tmp_path / "data", image_size=20)
    with pytest.raises(hw.HaltwiseError, match="labelled images to train nin"):
        hw.fit("nin", tmp_path / "data", no_labels=True)


def test_the_policies_of_vgg_stop_really_stop():
    torch.manual_seed(0)
    model, images = RECOGNISERS["vgg16"]("abc", 3, 32, 0.05).supervised().eval(), torch.randn(6, 3, 32, 32)
    trace = hw.Trace.record(Watched(model), [(images, None)], lambda scores, _: scores.sum(1))
    for kind in ("statistics", "scores", "maps"):
        policy = hw.policies.LearnedPolicy(scorers(kind, model, 3, 0.1)).eval()
        middle = policy.logit(0, trace.features[0]).detach().sigmoid().quantile(0.5)
        policy = policy.using("threshold", float(middle))
        exits = hw.run(Watched(model), policy, images).exit
        assert torch.equal(exits, trace.replay(policy))
        assert int((exits == 0).sum()) == 3


class Answers(hw.Staged):
    """The inputs (rows, exits) are each exit's class."""

    def start(self, inputs):
        return hw.State(inputs)

    def step(self, t, state):
        return state

    def read(self, t, state):
        return nn.functional.one_hot(state.rows[:, t], 2)


def test_diagnostics():
    answers = torch.tensor([[1, 1, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]])
    found = hw.diagnostics.exits(Answers(3), [(rows, torch.ones(2)) for rows in answers.split(2)])
    assert found == hw.diagnostics.Exits([0.25, 0.5, 0.25], [0.25, 0.5, 0.0], overthought=0.5, hindsight=0.75)

    network, images = (
        nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU(inplace=True), nn.Conv2d(2, 1, 1)),
        torch.rand(3, 1, 2, 5),
    )
    maps, plain = hw.diagnostics.feature_maps(network, images).flatten(2), network[0](images).flatten(2)
    assert torch.equal(maps, plain * (plain >= plain.sort().values[..., -3:-2]))

    history = hw.train(network, lambda batch, _: network(*batch).mean(), (images,), hw.Recipe(steps=4, every=2))
    assert hw.diagnostics.gradients(history)["2"] == {report["step"]: report["gradient/2"] for report in history}


@pytest.mark.parametrize(
    ("name", "rows", "column"),
    [
        (
            "dsn-mnist",
            ["cnn-softmax", "cnn-l2svm", "dsn-softmax", "dsn-l2svm", "layerwise", "dsn-l2svm-gate"],
            "20_std",
        ),
        ("dsn-cifar10", ["cnn", "dsn", "layerwise", "dsn-augmented"], "gradient_variance"),
        ("dsn-cifar10-augmented", ["cnn-augmented", "dsn-augmented"], "error"),
        ("dsn-cifar100", ["cnn", "dsn"], "error"),
        ("dsn-mnist-chosen", ["cnn", "dsn"], "error_std"),
        ("dsn-svhn", ["cnn", "dsn"], "error"),
        ("dsn-imagenet", ["cnn-8", "dsn-8", "cnn-11", "dsn-11"], "epochs"),
        ("vgg-stop", ["final-only-last", "sdn-maps", "stage1-cost-aware", "stage1-hindsight"], "cost"),
    ],
)
def test_the_experiments_have_their_rows(tmp_path, name, rows, column):
    pytest.importorskip("matplotlib")
    table = reproduce(name, "smoke", out=tmp_path)["table"]
    assert all(0 <= table[row][column] <= 100 for row in rows)
    for row in table if name == "vgg-stop" else ():
        if row != "chosen" and not row.endswith("(published)"):
            ceiling = next(f"{kind}-hindsight" for kind in ("final-only", "sdn", "stage1") if row.startswith(kind))
            assert table[row]["accuracy"] <= table[ceiling]["accuracy"]
