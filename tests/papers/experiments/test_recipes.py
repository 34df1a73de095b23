"""How the experiments on deep supervision choose their recipes, and that their steps can be captured."""

import math
from dataclasses import replace

import emulated
import numpy as np
import pytest

from haltwise.data.imagesets import ImageSet
from haltwise.papers.experiments import dsn_depth, dsn_nin, dsn_recipes, recognition
from haltwise.papers.experiments.reproduce import reproduce
from haltwise.papers.experiments.workspace import Workspace


@pytest.mark.parametrize(
    ("best", "tried"),
    [(0.2, [0.1, 0.2, 0.4]), (1.6, [0.1, 0.2, 0.4, 0.8, 1.6, 3.2]), (0.1, [0.05, 0.1, 0.2, 0.4])],
)
def test_a_sweep_widens_until_its_best_rate_is_at_no_edge(tmp_path, best, tried):
    def fit(name, is_trial, rate, seed, folder):
        return {"error": abs(math.log(rate / best))}

    [errors] = recognition.widened_sweep(
        Workspace("", "cpu", None, tmp_path, ""), fit, ["row"], (0.1, 0.2, 0.4)
    ).values()
    assert sorted(errors) == tried
    assert recognition.best_rate(errors) == best


def test_a_sweep_ends_when_every_rate_is_as_bad(tmp_path):
    workspace = Workspace("", "cpu", None, tmp_path, "")
    errors = recognition.widened_sweep(workspace, lambda *_: {"error": 100}, ["row"], (0.1, 0.2))
    assert sorted(errors["row"]) == [0.05, 0.1, 0.2]


def test_validation_images_choose_the_recipes_that_both_sets_test(tmp_path, monkeypatch):
    best = {"sgd": (2e-3, 0.4), "muon": (0.2, 0.025)}
    _, test = recognition.synthetic(10, 5, 3, 8)

    def trained(workspace, choice, data, seed, folder):
        [(images, _)] = data.scored.batches(data.prepare)
        distance = math.dist(map(math.log, choice[1:]), map(math.log, best[choice.candidate]))
        if images.shape[-1] == 4:
            scored = data.scored.resident.flatten(1)
            for others in (data.training, test.to("cpu")):
                assert not (scored[:, None] == others.resident.flatten(1)).all(2).any()
            return {"error": distance}
        return {"error": 50 if choice.candidate == "sgd" else 20}

    monkeypatch.setattr(dsn_recipes, "_trained", trained)
    table = reproduce("dsn-recipes", "smoke", out=tmp_path)["table"]
    for title in ("cifar10", "cifar100"):
        for name, choice in best.items():
            row = table[f"{title}-{name}"]
            assert (row["decay"], row["lr"]) == choice
        assert table[f"{title}-muon"]["gain"] == 30


def test_smaller_images_are_whitened_at_the_same_scale():
    noise = np.random.default_rng(0).integers(0, 256, (1000, 32, 32, 3), np.uint8)
    images = ImageSet.spooled(((image, 0) for image in noise), "noise")
    [(pixels, _)] = images.batches(lambda pixels: pixels, len(images))
    whitened = dsn_nin.whitening(images, shrink=8)(pixels)
    assert whitened.shape[2:] == (4, 4)
    # White entries of variance 1 are divided by the root of 1 + 0.1, and one of the 48 directions is the mean.
    assert float(whitened.var(0).mean()) == pytest.approx(47 / 48 / 1.1, abs=0.01)


@pytest.mark.parametrize("name", ["dsn-cifar10-augmented", "dsn-depth", "dsn-mnist-chosen", "dsn-recipes"])
def test_captured_steps_give_the_table_of_eager_ones(tmp_path, monkeypatch, logged, name):
    gpu = dsn_nin.PRESETS["gpu"]
    recipe = replace(gpu.recipe, steps=4, batch_size=8, precision="no")
    monkeypatch.setitem(dsn_nin.PRESETS, "smoke", gpu._replace(width=0.03, recipe=recipe, seeds=1, rates=()))
    monkeypatch.setattr(dsn_nin, "AS_PUBLISHED", ())
    monkeypatch.setitem(dsn_recipes.PRESETS, "smoke", dsn_recipes.PRESETS["smoke"]._replace(steps=2))
    for key, candidate in dsn_recipes.CANDIDATES.items():
        monkeypatch.setitem(dsn_recipes.CANDIDATES, key, candidate._replace(decays=candidate.decays[:1]))
    monkeypatch.setitem(dsn_depth.PRESETS, "smoke", dsn_depth.PRESETS["smoke"]._replace(depths=(4,), too_deep=4))
    monkeypatch.setattr(dsn_depth, "_plot", lambda *_: None)
    if name == "dsn-depth":
        pytest.importorskip("matplotlib")
    with emulated.captured_training() as launches:
        table = reproduce(name, "smoke", out=tmp_path)["table"]
    assert launches.called
    assert not any("eagerly" in line for line in logged)
    assert table == reproduce(name, "smoke", out=tmp_path)["table"]
