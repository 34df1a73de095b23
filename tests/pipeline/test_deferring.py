"""A function, or its logged answers, as the reference."""

import csv
import json
from collections import Counter

import fitting
import pytest
from fitting import TOPICS, haltwise

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.plans.function import Function

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
DEFERRED = "my the is a please"


def topic(text):
    """Texts without a topic get one that no student can guess."""
    known = [name for name, words in TOPICS.items() if set(words) & set(text.split())]
    return known[0] if known else list(TOPICS)[sum(place * ord(c) for place, c in enumerate(text)) % 7 % 3]


def topics(texts):
    return list(map(topic, texts))


def texts(samples, seed=0):
    """A fifth have no topic."""
    found = fitting.texts(samples, seed)[0]
    found[::5] = [" ".join(word for word in text.split() if word in fitting.FILLER) for text in found[::5]]
    return found


class Counting:
    def __init__(self, fails_on=(), stops_after=None):
        self.answered = Counter()
        self.fails_on = set(fails_on)
        self.stops_after = stops_after

    def __call__(self, inputs):
        if self.stops_after is not None and len(self.answered) >= self.stops_after:
            raise KeyboardInterrupt
        if self.fails_on & set(inputs):
            raise TimeoutError("no answer")
        self.answered.update(inputs)
        return topics(inputs)


@pytest.fixture(scope="module")
def run(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged")
    inputs = texts(900)
    with (folder / "logs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "answer"), *zip(inputs, topics(inputs), strict=True)])
    options = ["--student", bert, "--tolerance", 0.04, "--label", "answer", "--out", folder / "run"]
    assert "the reference" in haltwise("fit", "logged", folder / "logs.csv", *options).stdout
    return folder / "run"


def test_a_student_of_logged_answers_leaves_empty_what_it_would_defer(run, tmp_path):
    inputs = texts(200, seed=1)
    (tmp_path / "in.txt").write_text("\n".join(inputs))
    haltwise("predict", run, tmp_path / "in.txt", "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    answered = [row for row in rows if row["prediction"]]
    assert 0.7 < len(answered) / 200 < 0.9
    assert sum(row["prediction"] != topic(row["text"]) for row in answered) <= 0.04 * 200
    assert {row["confidence"] for row in rows if not row["prediction"]} == {""}

    fitted = hw.load(run)
    report = hw.evaluate(fitted, (inputs, topics(inputs)), report=tmp_path / "report.html")
    assert report["quality"]["deferred"] == pytest.approx(1 - len(answered) / 200)
    assert report["timing"][0]["speedup"] == pytest.approx(1 / report["quality"]["deferred"], rel=0.02)
    assert "Measured in" not in (tmp_path / "report.html").read_text()
    for call in (lambda: fitted.predict(inputs, full=True), lambda: hw.evaluate(fitted, inputs)):
        with pytest.raises(hw.HaltwiseError, match="--model call:"):
            call()


def test_the_function_is_asked_once_about_each_deferred_input_and_no_other(run):
    function = Counting()
    fitted = hw.load(run, function)
    inputs = texts(100, seed=2) * 2
    result = fitted.predict(inputs)
    deferred = {text for text, exit in zip(inputs, result.exit, strict=True) if exit == len(fitted.exit_names) - 1}
    assert function.answered == Counter(deferred)
    assert all(label == topic(text) for text, label in zip(inputs, result.label, strict=True) if text in deferred)
    assert fitted.predict(inputs, full=True).label == topics(inputs)
    assert max(function.answered.values()) == 1


def test_a_new_class_is_passed_on_and_counts_against_the_student_alone(run):
    fitted = hw.load(run, lambda inputs: ["CARDS" if "pin" in text else "other" for text in inputs])
    assert fitted.predict([DEFERRED, "pin"], full=True).label == ["other", "cards"]
    quality = hw.evaluate(fitted, ["pin card lost", "loan rate debt", DEFERRED])["quality"]
    assert (quality["changed"], quality["deferred"]) == pytest.approx((1 / 3, 1 / 3))
    fitted.predict(["pin card lost", "loan rate debt"], audit=1)
    assert (fitted.audit["audited"], fitted.audit["changed"]) == (2, 1)


def test_a_call_that_fails_loses_no_other_row():
    inputs = [f"pin {number}" for number in range(100)]
    with pytest.warns(hw.HaltwiseWarning, match="failed on 1 inputs, first with .*no answer"):
        answers = Function(Counting(fails_on=["pin 7"])).answers(Samples("text", inputs))
    assert answers == ["cards"] * 7 + [None] + ["cards"] * 92
    with pytest.raises(hw.HaltwiseError, match="32 inputs in a row"):
        Function(Counting(fails_on=inputs)).answers(Samples("text", inputs))


def test_paid_answers_survive_an_interrupted_fit(bert, tmp_path):
    function = Counting(stops_after=100)
    options = {"student": bert, "tolerance": 0.2, "out": tmp_path / "run", "reference_ms": 50}
    with pytest.raises(KeyboardInterrupt):
        hw.fit(function, texts(240), **options)
    function.stops_after = None
    fitted = hw.fit(function, texts(240), **options)
    assert function.answered == Counter(set(texts(240)))
    assert fitted.certificate.loss == "share of changed answers"
    assert hw.calibrate(fitted, texts(200, seed=3)).certificate.certified


def test_paid_answers_survive_an_interrupted_prediction(run, tmp_path, monkeypatch):
    (tmp_path / "paid_reference.py").write_text("function = None")
    monkeypatch.syspath_prepend(tmp_path)
    function = Counting(stops_after=20)
    monkeypatch.setattr("paid_reference.function", function)
    inputs = texts(60, seed=4)
    (tmp_path / "in.txt").write_text("\n".join(inputs))
    out = tmp_path / "answers" / "out.jsonl"
    command = ["predict", run, tmp_path / "in.txt", "--model", "call:paid_reference:function", "--full", "--out", out]
    assert haltwise(*command).exit_code
    function.stops_after = None
    haltwise(*command)
    assert [json.loads(line)["prediction"] for line in out.read_text().splitlines()] == topics(inputs)
    assert max(function.answered.values()) == 1
    assert list(out.parent.iterdir()) == [out]


def test_a_fine_tuned_student_defers_too(bert, tmp_path):
    hw.fit(topics, texts(600), student=bert, train="joint", tolerance=0.06, reference_ms=50, out=tmp_path)
    assert hw.load(tmp_path).predict(["pin card lost", DEFERRED]).label == ["cards", None]


def test_a_student_that_could_not_be_opened_again_is_refused(tmp_path):
    with pytest.raises(hw.HaltwiseError, match="fetched again by name"):
        hw.fit("logged", fitting.parity_data(200), student=fitting.small(), out=tmp_path)


@pytest.mark.parametrize(
    "answer", ["a", {"label": "a", "score": 1}, [{"label": "a"}, {"label": "b"}], {"labels": ["a", "b"]}]
)
def test_a_pipelines_answers_are_read(answer):
    assert Function(lambda inputs: [answer] * len(inputs)).answers(Samples("text", ["x", "y"])) == ["a", "a"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (topic, {}, "failed on 32 inputs in a row"),
        (lambda inputs: "cards", {}, "a list with one class for each"),
        ("call:nothing", {}, "call:module:function"),
        (topics, {"student": "none"}, "needs a student"),
        (topics, {"runtime": "onnx"}, "--runtime does not apply"),
        ("logged", {}, "label"),
    ],
)
def test_mistakes_are_named(bert, model, options, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.fit(model, texts(120), **{"student": bert} | options)
