import json
import re
from dataclasses import replace

import fitting
import pytest
from browser import PHONE, on_a_phone
from photos import haltwise

import haltwise as hw
from haltwise.report.drawing import Chart, Point

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
HOSTILE = '<img src="x.png" onerror="document.title=1"><script>document.title=1</script>{{ 7*7 }} & ' + "w" * 200


def test_the_first_screen_of_a_phone_answers_the_question(parity_model, tmp_path):
    figures = hw.evaluate(parity_model, fitting.parity_data(300, seed=3), report=tmp_path / "report.html")
    with on_a_phone(tmp_path / "report.html") as (page, asked):
        assert page.inner_text("h1") == "Ship it"
        speed = page.inner_text("#speed")
        assert all(part in speed for part in (f"{figures['timing'][0]['speedup']:.2f}x", "size 32", "thread"))
        assert f"{figures['quality']['adaptive']:.2%}" in page.inner_text("#quality")
        assert "With 90% confidence, accuracy falls by at most 2 points" in page.inner_text("#guarantee")
        box = page.locator("#guarantee").bounding_box()
        assert box["y"] + box["height"] < PHONE["height"]
        assert f"{figures['exit_shares'][0]:.1%}" in page.inner_text("#exits")
        assert page.locator(".chart circle").count() == parity_model.exiting.exits + 2
        assert {"The first to leave", "The last to leave", "The loss by class"} <= {
            *page.locator("h2").all_inner_texts()
        }
        assert not asked


def test_the_user_s_text_stays_text_and_fits_the_screen(text_model, tmp_path):
    texts, labels = fitting.texts(60, seed=1)
    model = replace(
        text_model, classes=replace(text_model.classes, names=[f"<b>{n}" for n in text_model.classes.names])
    )
    model = fitting.with_exits(model, data := [f"{text} {HOSTILE}" for text in texts])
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
    figures = hw.evaluate(hasty, fitting.parity_data(300, seed=3), report=tmp_path / "report.html")
    page, quality = (tmp_path / "report.html").read_text(), figures["quality"]
    assert "Look before you ship" in page
    assert f"lose {100 * (quality['reference'] - quality['adaptive']):.2f}" in page
    changed = page.partition("Answers that changed")[2]
    assert len(re.findall(r"Answer: (\d)\. The reference&#39;s: (?!\1)\d", changed)) == 6


def test_changed_answers_count_against_a_certificate_without_labels_whatever_the_accuracy(tmp_path):
    inputs, labels = fitting.parity_data(600)
    fitted = hw.fit(fitting.parity(), inputs, tolerance=0.03, blocks=["first"])
    hasty, (inputs, labels) = fitting.with_rule(fitted, hw.policies.Fixed(0)), fitting.parity_data(300, seed=3)
    hw.evaluate(hasty, (inputs, 1 - labels), report=tmp_path / "report.html")
    assert "(% of answers changed), over the tolerance of 3" in (tmp_path / "report.html").read_text()


def test_data_that_were_trained_on_are_no_test(parity_model, tmp_path):
    with pytest.warns(hw.HaltwiseWarning, match="100% of these data were trained or calibrated on"):
        hw.evaluate(parity_model, fitting.parity_data(600), report=tmp_path / "report.html")
    assert "Look before you ship" in (tmp_path / "report.html").read_text()


def test_fit_and_evaluate_write_it_and_an_outdated_one_goes(tmp_path):
    run, data = tmp_path / "run", fitting.parity_data(900)
    fitted = hw.fit(fitting.parity(), data, tolerance=0.03, blocks=["first"], out=run)
    assert "300 calibration samples, which also chose the rule" in " ".join((run / "report.html").read_text().split())
    (tmp_path / "other.html").write_text("mine")
    test = fitting.write_arrays(tmp_path / "test.npz", 70)
    command = "evaluate", run, test, "--model", "fitting:parity", "--json"
    assert json.loads(haltwise(*command).stdout)["report"] == str(run / "report.html")
    assert "70 test samples" in (run / "report.html").read_text()
    assert "is not a report of haltwise's" in haltwise(*command, "--report", tmp_path / "other.html").stderr
    fitted.save(run)
    assert (run / "report.html").exists()
    hw.calibrate(fitted, tolerance=0.1).save(run)
    assert not (run / "report.html").exists()


def test_the_chart_holds_every_point_in_order():
    chart = Chart([Point("", time, loss) for time, loss in [(0.1, 0.9), (0.5, 0.004), (1.3, -0.05)]], 0.01)
    across, down = (
        [float(place(getattr(point, name))[:-1]) for point in chart.points]
        for place, name in [(chart.x, "time"), (chart.y, "loss")]
    )
    assert 0 < across[0] < across[1] < across[2] < 100
    assert 100 > down[0] > down[1] > down[2] > 0
    assert {0, 0.01, 0.1} <= set(chart.ticks)
