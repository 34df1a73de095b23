import csv
import json
import shutil

import pytest
import torch
from photos import drawings, haltwise, write_classes

import haltwise as hw
from haltwise.papers.fewshot.options import FewShotOptions
from haltwise.papers.fewshot.task import HeldOutTasks, _set_aside

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
QUICK = {"epochs": 0.02, "steps": 2, "image_size": 16}


@pytest.fixture(scope="module")
def learner():
    return hw.fit("fewshot", drawings(range(12), 6), **QUICK)


def test_from_folders_to_a_table(tmp_path):
    data = write_classes(tmp_path / "data", drawings(range(9), 4))
    run = tmp_path / "run"
    new = write_classes(tmp_path / "new", drawings(range(10, 13), 4))
    fitted = haltwise("fit", "fewshot", data, "--out", run, "--epochs", 0.02, "--test", new)
    assert "600 tasks of 3 ways" in " ".join(fitted.stdout.split())
    support = write_classes(tmp_path / "support", drawings(range(20, 27), 1))
    write_classes(support / "sign 20", {"more": drawings([20], 1, 2)["sign 20"], ".old": drawings([21], 1)["sign 21"]})
    queries = write_classes(tmp_path / "queries", drawings(range(20, 27), 2, seed=1))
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
    support = drawings(range(20, 24), 2)
    queries = [images[0] for images in drawings(range(20, 24), 1, 1).values()]
    together = learner.predict(queries, support=support)
    singly = [learner([query], support) for query in queries]
    assert together.label == list(support)
    torch.testing.assert_close(together.output, torch.cat([each.output for each in singly]), atol=1e-4, rtol=1e-4)
    examples = [image for images in support.values() for image in images]
    assert learner(queries, (examples, [7, 7, 3, 3, 5, 5, 1, 1])).label == [7, 3, 5, 1]


@pytest.mark.parametrize("options", [{"train": "sampled"}, {"train": "oracle", "first_order": True}])
def test_maml_is_fitted_saved_and_knows_its_limit(tmp_path, options):
    fitted = hw.fit("maml", drawings(range(9), 2), tolerance=0.3, out=tmp_path, **QUICK | {"epochs": 0.004}, **options)
    support = drawings(range(20, 22), 2)
    queries = drawings([20], 3, seed=1)["sign 20"]
    answers = hw.load(tmp_path).predict(queries, support=support)
    assert torch.equal(answers.output, fitted.predict(queries, support=support).output)
    assert answers.steps.min() >= 1
    with pytest.raises(hw.HaltwiseError, match="at most 3 classes, but got 4"):
        fitted.predict(queries, support=drawings(range(4), 1))


def test_a_pretrained_backbone_is_named_not_copied(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    base = tmp_path / "base"
    transformers.Dinov2Model(config).save_pretrained(base)
    processor = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 28}, "crop_size": 28}
    (base / "preprocessor_config.json").write_text(json.dumps(processor))
    fitted = hw.fit("fewshot", drawings(range(5), 4), backbone=base, epochs=0.02, steps=2, out=tmp_path / "run")
    support = drawings(range(20, 23), 2)
    queries = drawings([21], 2, seed=1)["sign 21"]
    assert torch.equal(hw.load(tmp_path / "run")(queries, support).output, fitted(queries, support).output)
    transformers.Dinov2Model(config).save_pretrained(base)
    with pytest.raises(hw.HaltwiseError, match=r"not those of the .* that was certified"):
        hw.load(tmp_path / "run")


def test_no_class_has_two_roles():
    classes = drawings(range(50), 1)
    parts = _set_aside(classes, None, FewShotOptions())
    assert [len(part) for part in parts.values()] == [38, 6, 6]
    assert sorted(name for part in parts.values() for name in part) == sorted(classes)


def test_mistakes_name_the_class_and_the_counts(tmp_path, learner):
    classes = drawings(range(8), 4)
    (write_classes(tmp_path / "gap", classes) / "unicorn").mkdir()
    for part in ("train", "test"):
        write_classes(tmp_path / "split" / part, drawings([1, 2], 1))
    for data, options, message in (
        (tmp_path / "gap", {}, "unicorn has 0"),
        (write_classes(tmp_path / "one", drawings([1], 3)), {}, "at least 2 classes .* got 1: sign 1, with 3 images"),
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


def test_only_new_classes_certify_again(learner):
    fitted = hw.calibrate(learner, drawings(range(12), 6) | drawings(range(30, 34), 6), tolerance=0.1)
    held = 12 // 3
    assert f"pool of {held + 4} classes" in fitted.certificate.caveats[0]
    assert fitted.certificate.attempts == 2


def test_the_report_shows_the_images_of_the_very_task(learner):
    classes = drawings(range(30, 36), 6)
    held_out = HeldOutTasks(model=learner.model, classes=classes, shape=learner.model.shape, count=40, seed=(0,))
    shown = [picture for _, picture in held_out.example(21, learner.record.shortlist.rules[0]).pictures]
    episodes, _ = list(held_out.tasks(held_out.pool))[1]
    firsts = [episodes.support[5][episodes.labels[5] == label][0] for label in range(held_out.shape.ways)]
    torch.testing.assert_close(learner.model.embedder(shown), torch.stack(firsts), atol=1e-4, rtol=1e-4)


def test_a_folder_of_splits_gives_its_training_classes_and_its_new_ones(tmp_path):
    write_classes(tmp_path / "train", drawings(range(6), 3))
    write_classes(tmp_path / "val", drawings(range(10, 15), 3))
    assert "pool of 5 classes" in hw.fit("fewshot", tmp_path, **QUICK).certificate.caveats[0]


def test_a_saved_learner_can_still_be_tested_on_losses_that_are_fractions(learner, tmp_path):
    learner.save(tmp_path)
    loaded = hw.load(tmp_path)
    assert loaded.certificate.loss == "accuracy drop"
    limit = loaded.record.limit
    assert limit.passes(limit.shuffled([0.2, -0.4] * 500, seed=0))


def test_calibrating_for_other_tasks_remembers_their_shape(learner):
    again = hw.calibrate(learner, drawings(range(40, 44), 4), ways=4, shots=3, tolerance=0.5)
    assert (again.model.shape.ways, again.model.shape.shots) == (4, (3, 3))
    assert learner.model.shape.shots != (3, 3)


def test_queries_may_be_file_names(learner, tmp_path):
    support = write_classes(tmp_path / "examples", drawings(range(20, 22), 1))
    assert learner.predict([str(support / "sign 21" / "0.png")], support=support).label == ["sign 21"]
