"""A function, or its logged answers, as the reference."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from itertools import cycle
from types import SimpleNamespace

import fitting
import numpy as np
import pytest
import torch
from fitting import TOPICS, haltwise

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.fitting.fine_tuning import Epoch
from haltwise.fitting.function_task import DeferringOptions, DeferringTask
from haltwise.outputs.function_answers import Answer
from haltwise.plans.function import Function
from haltwise.storage.folder import work_folder
from haltwise.tasks.base import Splits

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
    assert [each.label for each in answers] == ["cards"] * 7 + [None] + ["cards"] * 92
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


def test_rows_that_the_function_fails_on_count_against_a_student_that_answers_them(bert):
    def no_loans(inputs):
        return [None if each == "loans" else each for each in topics(inputs)]

    fitted = hw.fit(no_loans, fitting.texts(900)[0], student=bert, tolerance=0.04, reference_ms=50)
    assert any("has no answer for" in caveat for caveat in fitted.certificate.caveats)
    fresh, truth = fitting.texts(75, seed=1)
    result = fitted.predict(fresh)
    assert sum(label not in (None, each) for label, each in zip(result.label, truth, strict=True)) <= 0.04 * 75
    assert (result.exit < fitted.early_exits).sum() > 0.9 * sum(each != "loans" for each in truth)


def test_a_gap_in_logs_counts_against_a_student_too(run):
    quality = hw.evaluate(hw.load(run), (["pin card lost", "loan rate debt", DEFERRED], ["cards", None, None]))[
        "quality"
    ]
    assert quality["changed"] == pytest.approx(1 / 3)


def test_a_deferred_answer_has_the_function_s_score_or_none(run):
    scored = hw.load(run, lambda inputs: [{"labels": ["CARDS", "other"], "scores": [0.625, 0.25]}] * len(inputs))
    assert scored.predict([DEFERRED]).confidence.tolist() == [0.625]
    expected = [{"label": "cards", "score": 0.625}, {"label": "other", "score": 0.25}]
    assert hw.pipeline(scored)(DEFERRED, top_k=None) == expected
    plain = hw.load(run, lambda inputs: ["cards"] * len(inputs))
    assert plain.predict([DEFERRED]).confidence.isnan().all()
    assert hw.pipeline(plain)(DEFERRED) == [{"label": "cards", "score": None}]


def test_a_function_s_scores_are_learned_from_and_certified(bert, tmp_path):
    scores = {"cards": 0.99, "loans": 0.7, "NA": 0.99}

    def scored(inputs):
        return [{"label": each, "score": scores[each]} for each in topics(inputs)]

    options = {"student": bert, "tolerance": 0.05, "reference_ms": 50, "threshold": 0.9, "out": tmp_path}
    hw.fit(scored, fitting.texts(900)[0], **options)
    fitted = hw.load(tmp_path, scored)
    fresh, truth = fitting.texts(300, seed=1)
    result = fitted.predict(fresh)
    changed = np.mean((result.confidence.numpy() > 0.9) != [scores[each] > 0.9 for each in truth])
    assert changed <= 0.05
    assert (result.exit < fitted.early_exits).float().mean() > 0.8
    assert hw.evaluate(fitted, fresh)["quality"]["changed_decisions"]["0.9"] == pytest.approx(changed)


@pytest.mark.parametrize("failing", [3, 20])
def test_a_prediction_with_failures_fails_and_loses_nothing(run, tmp_path, monkeypatch, failing):
    (tmp_path / "paid_reference.py").write_text("function = None")
    monkeypatch.syspath_prepend(tmp_path)
    inputs = fitting.texts(20, seed=4)[0]
    function = Counting(fails_on=inputs[:failing])
    monkeypatch.setattr("paid_reference.function", function)
    (tmp_path / "in.txt").write_text("\n".join(inputs))
    out = tmp_path / "answers" / "out.jsonl"
    out.parent.mkdir()
    out.write_text("earlier")
    command = ["predict", run, tmp_path / "in.txt", "--model", "call:paid_reference:function", "--full", "--out", out]

    def predictions(path):
        return [json.loads(line)["prediction"] for line in path.read_text().splitlines()]

    result = haltwise(*command)
    assert result.exit_code == 2
    assert f"{failing} of 20 have none" in result.stderr
    assert out.read_text() == "earlier"
    assert predictions(out.with_name("out.incomplete.jsonl")) == [None] * failing + topics(inputs[failing:])
    function.fails_on.clear()
    assert haltwise(*command).exit_code == 0
    assert predictions(out) == topics(inputs)
    assert max(function.answered.values()) == 1
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal.")
def test_sigterm_leaves_the_paid_answers_and_no_copy_of_the_texts(run, tmp_path):
    (tmp_path / "ending.py").write_text(
        "import signal\n"
        "def ask(texts):\n"
        "    if 'stop' in texts:\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "    return ['cards'] * len(texts)\n"
    )
    (tmp_path / "in.txt").write_text("\n".join([*fitting.texts(16)[0], "stop"]))
    out = tmp_path / "answers" / "out.csv"
    options = ["--model", "call:ending:ask", "--full", "--out", out]
    command = [sys.executable, "-m", "haltwise", "predict", run, "in.txt", *options]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == -signal.SIGTERM
    [journal] = out.parent.iterdir()
    assert journal.read_text().count("cards") == 16
    assert "please" not in journal.read_text()


class Editable:
    """Gives the `scores` in turn, or bare labels."""

    def __init__(self, *scores):
        self.scores = cycle(scores or [None])

    def __call__(self, inputs):
        return [{"label": each, "score": next(self.scores)} for each in topics(inputs)]


def asked(function, out, **options):
    task = DeferringTask(DeferringOptions(out=out, **options))
    data = Samples("text", texts(60))
    ledger = SimpleNamespace(knows=lambda hashes: torch.ones(len(hashes), dtype=torch.bool))
    return task.ask(function, Splits(data, None, None), ledger)[1].data.labels


@pytest.mark.parametrize("scores", [(), (0.2, 1, 3.5), (0.5,) * 20 + (3.5,)])
def test_a_function_that_was_refused_for_its_scores_can_be_mended(tmp_path, scores):
    with pytest.raises(hw.HaltwiseError, match="needs the reference's probabilities"):
        asked(Editable(*scores), tmp_path, threshold=0.9)
    assert {each.scores[0][1] for each in asked(Editable(0.75), tmp_path, threshold=0.9)} == {0.75}


def test_scores_that_appear_after_a_finished_fit_are_asked_for(tmp_path):
    assert not any(each.scores for each in asked(Editable(0.2, 1, 3.5), tmp_path))
    shutil.rmtree(work_folder(tmp_path, "answers"))
    assert all(each.scores for each in asked(Editable(0.75), tmp_path))


def test_merged_answers_and_cut_texts_are_caveats(bert):
    inputs = [text + " please" * 600 for text in texts(120)]
    answers = [each.title() if at % 2 else each for at, each in enumerate(topics(inputs))]
    caveats = " ".join(hw.fit("logged", (inputs, answers), student=bert, tolerance=0.2).certificate.caveats)
    assert "'Cards' and 'cards'" in caveats
    assert "tokens" in caveats


def test_a_fine_tuned_student_defers_too(bert, tmp_path, monkeypatch):
    def without_float64(feed, samples, targets, size):
        assert targets.dtype == torch.float32
        return Epoch(feed, samples, targets, size)

    monkeypatch.setattr("haltwise.fitting.fine_tuning.Epoch", without_float64)
    hw.fit(topics, texts(600), student=bert, train="joint", tolerance=0.06, reference_ms=50, out=tmp_path)
    assert hw.load(tmp_path).predict(["pin card lost", DEFERRED]).label == ["cards", None]


def test_a_student_that_could_not_be_opened_again_is_refused(tmp_path):
    with pytest.raises(hw.HaltwiseError, match="fetched again by name"):
        hw.fit("logged", fitting.parity_data(200), student=fitting.small(), out=tmp_path)


@pytest.mark.parametrize(
    ("answer", "scores"),
    [
        ("a", {}),
        ({"label": "a", "score": 1}, {"a": 1}),
        ({"label": "a", "score": "high"}, {}),
        ([{"label": "a"}, {"label": "b"}], {}),
        ([{"label": "b", "score": 0.25}, {"label": "a", "score": 0.75}], {"a": 0.75, "b": 0.25}),
        ({"labels": ["a", "b"]}, {}),
        ({"labels": ["a", "b"], "scores": np.array([0.75, 0.25], np.float32)}, {"a": 0.75, "b": 0.25}),
    ],
)
def test_a_pipelines_answers_are_read_and_journalled(answer, scores, tmp_path):
    function = Function(lambda inputs: [answer] * len(inputs))
    with function.journalled(tmp_path / "journal"):
        assert function.answers(Samples("text", ["x", "y"])) == [Answer("a", tuple(scores.items()))] * 2
    assert function.read(tmp_path / "journal") == function.known


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (topic, {}, "failed on 32 inputs in a row"),
        (lambda inputs: "cards", {}, "a list with one class for each"),
        ("call:nothing", {}, "call:module:function"),
        (topics, {"student": "none"}, "needs a student"),
        (topics, {"runtime": "onnx"}, "--runtime does not apply"),
        ("logged", {}, "label"),
        (topics, {"threshold": 0.9}, "needs the reference's probabilities"),
    ],
)
def test_mistakes_are_named(bert, model, options, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.fit(model, texts(120), **{"student": bert} | options)


def test_scikit_learn_gets_the_function_s_scores_if_they_cover_every_class(run):
    def estimator(labels, scores):
        return hw.as_sklearn(hw.load(run, lambda inputs: [{"labels": labels, "scores": scores}] * len(inputs)))

    classes = hw.as_sklearn(hw.load(run)).classes_.tolist()
    scores = np.arange(1, len(classes) + 1) / sum(range(len(classes) + 1))
    found = estimator(classes[::-1], scores[::-1].tolist()).predict_proba([DEFERRED])
    np.testing.assert_allclose(found, [scores])
    for lacking in (estimator(classes[:1], [0.6]), hw.as_sklearn(hw.load(run, topics)), hw.as_sklearn(hw.load(run))):
        with pytest.raises(hw.HaltwiseError, match="a probability for every class"):
            lacking.predict_proba([DEFERRED])


def test_a_student_that_defers_is_no_cross_encoder(run):
    for function in (topics, None):
        with pytest.raises(hw.HaltwiseError, match="defers some pairs"):
            hw.as_cross_encoder(hw.load(run, function))
