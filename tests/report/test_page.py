import json
import re
from dataclasses import replace
from pathlib import Path

import fitting
import pytest
import torch
from browser import PHONE, on_a_phone
from fitting import haltwise

import haltwise as hw
from haltwise.data.sources import read_samples
from haltwise.fitting.rows import HeldOutRows
from haltwise.outputs.single_label import SingleLabel
from haltwise.report.charts import Chart, Point
from haltwise.tasks.evaluation import write_report

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
HOSTILE = '<img src="x.png" onerror="document.title=1"><script>document.title=1</script>{{ 7*7 }} & ' + "w" * 200


def test_the_first_screen_of_a_phone_answers_the_question(parity_model, tmp_path):
    data = fitting.parity_data(300, seed=3)
    figures = hw.evaluate(parity_model, data)
    # A busy machine may leave the speed in doubt.
    figures["doubts"] = [doubt for doubt in figures["doubts"] if "a tenth faster" not in doubt]
    held_out = HeldOutRows(model=parity_model.model, samples=read_samples(data, labels="required"))
    write_report(tmp_path / "report.html", parity_model, held_out, None, figures)
    with on_a_phone(tmp_path / "report.html") as (page, asked):
        assert page.inner_text("h1") == "Ship it"
        speed = page.inner_text("#speed")
        assert all(part in speed for part in (f"{figures['timing'][0]['speedup']:.2f}x", "size 32", "thread"))
        assert f"{figures['quality']['adaptive']:.2%}" in page.inner_text("#quality")
        assert "With 90% confidence, accuracy falls by at most 2 points" in page.inner_text("#guarantee")
        box = page.locator("#guarantee").bounding_box()
        assert box["y"] + box["height"] < PHONE["height"]
        assert f"{figures['exit_shares'][0]:.1%}" in page.inner_text("#exits")
        assert page.locator(".chart circle").count() == parity_model.model.exiting.exits + 2
        assert {"The first to leave", "The last to leave", "The loss by class"} <= {
            *page.locator("h2").all_inner_texts()
        }
        assert not asked


def test_the_user_s_text_stays_text_and_fits_the_screen(text_model, tmp_path):
    texts, labels = fitting.texts(60, seed=1)
    classes = text_model.model.output.classes
    output = SingleLabel(replace(classes, names=[f"<b>{name}" for name in classes.names]))
    data = [f"{text} {HOSTILE}" for text in texts]
    model = fitting.with_exits(type(text_model)(replace(text_model.model, output=output), text_model.record), data)
    hw.evaluate(model, (data, [f"<b>{label}" for label in labels]), report=tmp_path / "report.html")
    with on_a_phone(tmp_path / "report.html") as (page, asked):
        assert page.locator(".example p").first.inner_text() in data
        assert "<b>cards" in page.inner_text("body")
        assert page.locator("img, script, b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert not asked


def test_images_are_shown_as_themselves(tmp_path):
    photos = fitting.write_images(tmp_path / "photos")
    fitted = hw.fit("mnist-cnn", photos, image_size=16, epochs=2, tolerance=0.3)
    hw.evaluate(fitting.with_exits(fitted, photos), photos, report=tmp_path / "report.html")
    with on_a_phone(tmp_path / "report.html") as (page, asked):
        assert set(page.eval_on_selector_all(".example img", "all => all.map(each => each.naturalWidth)")) == {24}
        assert not asked


def test_a_rule_that_loses_too_much_is_not_recommended(parity_model, tmp_path):
    hasty = fitting.with_rule(parity_model, hw.policies.Fixed(0))
    with pytest.warns(hw.HaltwiseWarning, match="classes lose far more than the tolerance"):
        quality = hw.evaluate(hasty, fitting.parity_data(400, seed=3), report=tmp_path / "report.html")["quality"]
    page = (tmp_path / "report.html").read_text()
    assert "Look before you ship" in page
    assert (
        f"lose {100 * (quality['reference'] - quality['adaptive']):.2f} points, over the tolerance of 2 points" in page
    )
    changed = page.partition("Answers that changed")[2]
    assert len(re.findall(r"Answer: (\d)\. The reference&#39;s: (?!\1)\d", changed)) == 6


def test_data_that_were_trained_on_are_no_test(parity_model, tmp_path):
    trained_on = tuple(part[:40] for part in fitting.parity_data(250))
    with pytest.warns(hw.HaltwiseWarning, match="100% of these data were trained or calibrated on"):
        hw.evaluate(parity_model, trained_on, batch_size=4, report=tmp_path / "report.html")
    assert "Look before you ship" in (tmp_path / "report.html").read_text()


def test_a_doubt_is_kept_and_never_comes_with_ship_it(parity_model, tmp_path):
    inputs, labels = fitting.parity_data(300, seed=8)
    guessed = labels[torch.randperm(300, generator=torch.Generator().manual_seed(0))]
    with pytest.warns(hw.HaltwiseWarning, match="near chance"):
        hw.calibrate(fitting.fresh(parity_model), (inputs, guessed), tolerance=0.2, out=tmp_path)
    done = haltwise("calibrate", tmp_path, "--tolerance", 0.5, "--model", "fitting:parity")
    printed = " ".join(done.stdout.split())
    assert "but look at the doubts before you ship" in printed
    assert "Doubt The reference is near chance" in printed
    page = (tmp_path / "report.html").read_text()
    assert "Look before you ship" in page
    assert "near chance" in page
    assert "Ship it" not in page


def test_evaluate_replaces_only_a_report_and_an_outdated_one_goes(parity_model, tmp_path):
    run = tmp_path / "run"
    fitted = hw.calibrate(fitting.fresh(parity_model), tolerance=0.03, out=run)
    assert "400 calibration samples, which also chose the rule" in " ".join((run / "report.html").read_text().split())
    test = fitting.write_arrays(tmp_path / "test.npz", 70)
    figures = json.loads(haltwise("evaluate", run, test, "--model", "fitting:parity", "--json").stdout)
    assert figures["report"] == str(run / "report.html")
    assert "70 test samples" in (run / "report.html").read_text()
    (tmp_path / "other.html").write_text("mine")
    with pytest.raises(hw.HaltwiseError, match="is not a report of haltwise's"):
        hw.evaluate(fitted, test, report=tmp_path / "other.html")
    fitted.save(run)
    assert (run / "report.html").exists()
    hw.calibrate(fitted, tolerance=0.1).save(run)
    assert not (run / "report.html").exists()


def drawn(path):
    """Each line's name in the legend with its number of points, and the names of the static plans."""
    with on_a_phone(path) as (page, _):
        names = [each.strip() for each in page.locator(".legend span").all_inner_texts()]
        lines = page.locator(".chart g").all()
        assert all(each.locator("line").count() == each.locator("circle").count() - 1 for each in lines)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        counts = [(name, each.locator("circle").count()) for name, each in zip(names, lines, strict=False)]
        return counts, page.locator(".chart .static title").all_text_contents()


def test_the_chart_has_a_line_for_each_precision_and_a_point_for_each_static_plan(tmp_path):
    with fitting.in_auto():
        hw.fit(fitting.parity(), fitting.parity_data(600), tolerance=0.05, blocks=["first"], out=tmp_path / "run")
    lines, statics = drawn(tmp_path / "run/report.html")
    assert lines == [("The model, int8", 2), ("The model", 2)]
    assert statics == ["the whole reference in onnx int8", "the whole reference in onnx"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ranking", [("Student: overlap", 1), ("The model", 1)]), ("deferring", [("Student", 3), ("The reference", 1)])],
)
def test_students_are_drawn_apart_from_the_reference(name, expected, tmp_path):
    fitted = hw.load(Path(__file__).parents[1] / "saved/format-2" / name)
    write_report(tmp_path / "report.html", fitted, None, None)
    assert drawn(tmp_path / "report.html") == (expected, [])


@pytest.mark.parametrize(
    ("has_rule", "no_labels", "words"),
    [
        (True, True, "100.00% agreement with the reference On"),
        (False, True, "No change to any answer On"),
        (False, False, "accuracy, the same as the reference's On"),
    ],
)
def test_no_figure_is_compared_with_itself(has_rule, no_labels, words, parity_model, tmp_path):
    model = fitting.with_rule(parity_model, hw.policies.Fixed(), [parity_model.model.reference])
    if not has_rule:
        model.record = replace(model.record, decision=replace(model.record.decision, rule=None))
    hw.evaluate(model, fitting.parity_data(60, seed=3), no_labels=no_labels, report=tmp_path / "report.html")
    with on_a_phone(tmp_path / "report.html") as (page, _):
        assert words in " ".join(page.inner_text("#quality").split())


def test_the_chart_holds_every_point_in_order():
    chart = Chart([Point("", time, loss) for time, loss in [(0.1, 0.9), (0.5, 0.004), (1.3, -0.05)]], [], 0.01)
    across = [float(chart.x(point.time).removesuffix("%")) for point in chart.points]
    down = [float(chart.y(point.loss).removesuffix("%")) for point in chart.points]
    assert 0 < across[0] < across[1] < across[2] < 100
    assert 100 > down[0] > down[1] > down[2] > 0
    assert {0, 0.01, 0.1} <= set(chart.ticks)
