import csv
import json
import os
import pickle
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from photos import haltwise
from PIL import Image

import haltwise as hw
from haltwise.experiments import fewshot
from haltwise.experiments.fewshot import SETTINGS, read_pools
from haltwise.experiments.reproduce import reproduce
from haltwise.tasks.fewshot.options import Options
from haltwise.tasks.fewshot.recipe import _set_aside
from haltwise.tasks.fewshot.trial import Tasks

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
QUICK = {"epochs": 0.02, "steps": 2, "image_size": 16}


def drawings(names, each, seed=0):
    """Each class is a pattern of its own, under noise."""
    noise = np.random.default_rng(seed)
    patterns = {name: np.random.default_rng(name).integers(0, 200, (4, 4)).repeat(5, 0).repeat(5, 1) for name in names}
    return {
        f"sign {name}": [(pattern + noise.integers(0, 55, (20, 20))).astype(np.uint8) for _ in range(each)]
        for name, pattern in patterns.items()
    }


def write(folder, classes):
    for name, images in classes.items():
        (folder / name).mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(image).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def learner():
    return hw.fit("fewshot", drawings(range(12), 6), **QUICK)


def test_from_folders_to_a_table(tmp_path):
    data, run = write(tmp_path / "data", drawings(range(9), 4)), tmp_path / "run"
    new = write(tmp_path / "new", drawings(range(10, 13), 4))
    fitted = haltwise("fit", "fewshot", data, "--out", run, "--epochs", 0.02, "--test", new)
    assert "600 tasks of 3 ways" in " ".join(fitted.stdout.split())
    support = write(tmp_path / "support", drawings(range(20, 27), 1))
    write(support / "sign 20", {"more": drawings([20], 1, 2)["sign 20"], ".old": drawings([21], 1)["sign 21"]})
    queries = write(tmp_path / "queries", drawings(range(20, 27), 2, seed=1))
    done = haltwise("predict", run, queries, "--support", support, "--out", tmp_path / "answers.csv")
    assert "steps on average" in done.stderr
    with (tmp_path / "answers.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["file", "prediction", "confidence", "exit", "steps"]
    assert [row["prediction"] for row in rows] == [row["file"].split("/")[0] for row in rows]
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "support")
    again = json.loads(haltwise("predict", run, queries, "--support", archive, "--json").stdout)
    assert [row["prediction"] for row in again["rows"]] == [row["prediction"] for row in rows]
    assert "--support" in haltwise("predict", run, queries).stderr


def test_an_answer_does_not_depend_on_the_other_queries(learner):
    support, queries = drawings(range(20, 24), 2), [images[0] for images in drawings(range(20, 24), 1, 1).values()]
    together, singly = learner.predict(queries, support=support), [learner([query], support) for query in queries]
    assert together.label == list(support)
    torch.testing.assert_close(together.output, torch.cat([each.output for each in singly]), atol=1e-4, rtol=1e-4)
    pairs = [image for images in support.values() for image in images], [7, 7, 3, 3, 5, 5, 1, 1]
    assert learner(queries, pairs).label == [7, 3, 5, 1]


@pytest.mark.parametrize("options", [{"train": "sampled"}, {"train": "oracle", "first_order": True}])
def test_maml_is_fitted_saved_and_knows_its_limit(tmp_path, options):
    fitted = hw.fit("maml", drawings(range(9), 2), tolerance=0.3, out=tmp_path, **QUICK | {"epochs": 0.004}, **options)
    support, queries = drawings(range(20, 22), 2), drawings([20], 3, seed=1)["sign 20"]
    answers = hw.load(tmp_path).predict(queries, support=support)
    assert torch.equal(answers.output, fitted.predict(queries, support=support).output)
    assert answers.steps.min() >= 1
    with pytest.raises(hw.HaltwiseError, match="at most 3 classes, but got 4"):
        fitted.predict(queries, support=drawings(range(4), 1))


def test_a_pretrained_backbone_is_named_not_copied(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(base := tmp_path / "base")
    processor = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 28}, "crop_size": 28}
    (base / "preprocessor_config.json").write_text(json.dumps(processor))
    fitted = hw.fit("fewshot", drawings(range(5), 4), backbone=base, epochs=0.02, steps=2, out=tmp_path / "run")
    support, queries = drawings(range(20, 23), 2), drawings([21], 2, seed=1)["sign 21"]
    assert torch.equal(hw.load(tmp_path / "run")(queries, support).output, fitted(queries, support).output)
    transformers.Dinov2Model(config).save_pretrained(base)
    with pytest.raises(hw.HaltwiseError, match="not those that were certified"):
        hw.load(tmp_path / "run")


def test_no_class_has_two_roles():
    classes = drawings(range(50), 1)
    parts = _set_aside(classes, None, Options())
    assert [len(part) for part in parts.values()] == [38, 6, 6]
    assert sorted(name for part in parts.values() for name in part) == sorted(classes)


def test_mistakes_name_the_class_and_the_counts(tmp_path, learner):
    classes = drawings(range(8), 4)
    (write(tmp_path / "gap", classes) / "unicorn").mkdir()
    for part in ("train", "test"):
        write(tmp_path / "split" / part, drawings([1, 2], 1))
    for data, options, message in (
        (tmp_path / "gap", {}, "unicorn has 0"),
        (write(tmp_path / "one", drawings([1], 3)), {}, "at least 2 classes .* got 1: sign 1, with 3 images"),
        (classes, {"ways": 5}, "at least 15 classes.* but got 8"),
        (classes | drawings([3], 2), {"shots": 3}, "at least 4 images .* sign 3 has 2"),
        (classes, {"calibration": drawings([7, 8], 4)}, "new classes in --calibration.*sign 7"),
        (classes, {"test": drawings([7, 8], 4)}, "new classes in --test.*sign 7"),
        (shutil.make_archive(tmp_path / "gap", "gztar", tmp_path, "gap"), {}, "unicorn has 0"),
        (classes, {"vary": "day"}, "by class or by task"),
        (classes, {"first_order": True}, "--first-order does not apply to fewshot"),
    ):
        with pytest.raises(hw.HaltwiseError, match=message):
            hw.fit("fewshot", data, **options)
    with pytest.raises(hw.HaltwiseError, match="test, train are splits"):
        learner.predict(classes["sign 1"], support=tmp_path / "split")
    with pytest.raises(hw.HaltwiseError, match=r"at least 9 classes to test on.* but got 8"):
        hw.evaluate(learner, classes, ways=9)
    with pytest.raises(hw.HaltwiseError, match="unicorn has 0"):
        learner.predict(classes["sign 0"], support=tmp_path / "gap")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 5])
def test_mini_imagenet_is_read_from_its_archive_without_running_code(tmp_path, protocol):
    def pack(content):
        with tarfile.open(tmp_path / "mini-imagenet.tar.gz", "w:gz") as archive:
            for split in ("train", "val", "test"):
                (file := tmp_path / f"mini-imagenet-cache-{split}.pkl").write_bytes(pickle.dumps(content, protocol))
                archive.add(file, file.name)

    images = np.random.default_rng(0).integers(0, 256, (75, 84, 84, 3), np.uint8)
    pack({"image_data": images, "class_dict": {f"n0{k}": list(range(15 * k, 15 * k + 15)) for k in range(5)}})
    pools = read_pools(SETTINGS["mini"], tmp_path)
    assert np.array_equal(255 - pools[2].items.permute(0, 2, 3, 1), images)
    pack({"image_data": Trap(tmp_path / "ran")})
    with pytest.raises(hw.HaltwiseError, match="code is never run"):
        read_pools(SETTINGS["mini"], tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_experiment_has_its_rows_and_settings(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    table = reproduce("fewshot", "smoke", out=tmp_path)["table"]
    for row in ("maml", "maml-stop", "maml-stop-fixed", "prototypes", "fewshot-stop"):
        assert list(table[row])[:3] == ["accuracy", "interval", "steps"]
    assert table["fewshot-stop"]["accuracy"] > 50
    assert table["maml-stop"]["steps"] == table["maml-stop-equal-cost"]["steps"]
    with pytest.raises(hw.HaltwiseError, match="Did you mean 'mini'"):
        reproduce("fewshot", "smoke", out=tmp_path, setting="mimi")

    # The published recipe, at a tiny size, on Omniglot's layout.
    monkeypatch.setitem(fewshot.PRESETS, "paper", replace(fewshot.PRESETS["smoke"], warm=0))
    for name, characters in (("images_background", range(50)), ("images_evaluation", range(50, 85))):
        write(tmp_path / name / "alphabet", drawings(characters, 2))
    result = reproduce("fewshot", "paper", tmp_path, tmp_path, "omniglot-5way-1shot")
    assert result["table"]["maml-stop (published)"] == {"accuracy": 99.62}
    assert (tmp_path / "fewshot-omniglot-5way-1shot.png").exists()


def test_only_new_classes_certify_again(learner):
    fitted = hw.calibrate(learner, drawings(range(12), 6) | drawings(range(30, 34), 6), tolerance=0.1)
    held = 12 // 3
    assert f"pool of {held + 4} classes" in fitted.certificate.caveats[0]
    assert fitted.certificate.attempts == 2


def test_the_report_shows_the_images_of_the_very_task(learner):
    classes = drawings(range(30, 36), 6)
    trial = Tasks(model=learner, classes=classes, shape=learner.shape, count=40, seed=(0,))
    shown = [picture for _, picture in trial.example(21, learner.plan.shortlist.rules[0]).pictures]
    episodes, _ = list(trial.batches())[1]
    firsts = [episodes.support[5][episodes.labels[5] == label][0] for label in range(learner.shape.ways)]
    torch.testing.assert_close(learner.embedder(shown), torch.stack(firsts), atol=1e-4, rtol=1e-4)


def test_a_folder_of_splits_gives_its_training_classes_and_its_new_ones(tmp_path):
    write(tmp_path / "train", drawings(range(6), 3))
    write(tmp_path / "val", drawings(range(10, 15), 3))
    assert "pool of 5 classes" in hw.fit("fewshot", tmp_path, **QUICK).certificate.caveats[0]


def test_calibrating_for_other_tasks_remembers_their_shape(learner):
    again = hw.calibrate(learner, drawings(range(40, 44), 4), ways=4, shots=3, tolerance=0.5)
    assert (again.shape.ways, again.shape.shots) == (4, (3, 3)) != (learner.shape.ways, learner.shape.shots)


def test_queries_may_be_file_names(learner, tmp_path):
    support = write(tmp_path / "examples", drawings(range(20, 22), 1))
    assert learner.predict([str(support / "sign 21" / "0.png")], support=support).label == ["sign 21"]
