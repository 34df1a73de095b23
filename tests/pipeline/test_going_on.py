"""The time limit, Ctrl-C, the cache, and fits that go on from earlier ones."""

import logging
import os
import shutil
import signal
import stat
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import fitting
import pytest
import streamed
import torch
import transformers

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.fitting import asking, budget, heads
from haltwise.fitting.cache import Cache
from haltwise.fitting.compiling import Blocks
from haltwise.fitting.options import PretrainedOptions
from haltwise.fitting.rounds import Rounds, affordable
from haltwise.fitting.searching import Plans, Ranker
from haltwise.fitting.split import set_aside, split_tuning
from haltwise.fitting.teaching import Teaching
from haltwise.inference.metrics import CHANGED
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.models.feed import collect
from haltwise.runtimes.onnx.graph import Graph
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.calibration import Ledger, short_hashes
from haltwise.selection.shortlist import Shortlist
from haltwise.students import training
from haltwise.students.networks import NGrams

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALTWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(heads, "STEPS", 100)
    monkeypatch.setattr("haltwise.fitting.teaching.MOST_AUGMENTED", 1)
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its one exit is so much slower than n-grams that those pay on every machine."""
    sizes = {"hidden_size": 128, "intermediate_size": 4096, "num_hidden_layers": 2}
    return fitting.save_bert(tmp_path_factory.mktemp("large"), **sizes)


def fit_with_students(model, bert, data, **options):
    return hw.fit(model, data, student=bert, tolerance=0.2, blocks=["encoder.layer.0"], **options)


def on_note(monkeypatch, caplog, words, action):
    """Do `action` whenever a note has those words."""

    class Watcher(logging.Handler):
        def emit(self, record):
            if words in record.getMessage():
                action()

    caplog.set_level(logging.INFO, "haltwise")
    monkeypatch.setattr(logging.getLogger("haltwise"), "handlers", [Watcher()])


def test_two_fits_convert_the_reference_once_and_tokenise_and_answer_no_input_twice(tmp_path, monkeypatch):
    model = fitting.save_bert(tmp_path / "model", transformers.BertForSequenceClassification, num_hidden_layers=1)
    conversions = []
    tokenised = Counter()
    answered = Counter()
    convert, tokenise, answer = Graph.of.__func__, TextPreprocessor._tokenize_each, Cache._answer

    def counted_answer(self, question, samples):
        answered.update((question.name, each) for each in samples.hashes())
        answer(self, question, samples)

    monkeypatch.setattr(Graph, "of", classmethod(lambda *a, **k: conversions.append(1) or convert(*a, **k)))
    monkeypatch.setattr(TextPreprocessor, "_tokenize_each", lambda *a: tokenised.update(a[1]) or tokenise(*a))
    monkeypatch.setattr(Cache, "_answer", counted_answer)
    texts = list(dict.fromkeys(fitting.texts(450)[0]))
    totals = []
    with fitting.in_auto():
        for rows, minutes in ((300, 10), (300, 20), (len(texts), 20)):
            hw.fit(model, texts[:rows], tolerance=0.1, time_limit=minutes, out=tmp_path / "run")
            totals.append(answered.total())
    assert len(conversions) == 1
    assert tokenised == Counter(texts)
    assert set(answered.values()) == {1}
    # Training rows are answered once, and tuning and calibration rows once in each precision.
    assert 300 < totals[0] == totals[1] < 2 * 300


def test_an_encoder_learns_hidden_states_without_another_pass_over_any_input(bert, tmp_path, monkeypatch):
    model = fitting.save_bert(tmp_path / "model", transformers.BertForSequenceClassification, num_hidden_layers=2)
    answered = Counter()
    lessons = []
    answer, run = Cache._answer, training.StudentTraining.run

    def counted_answer(self, question, samples):
        if question.description != "Trying every exit":  # That is asked of each student too.
            answered.update(samples.hashes())
        answer(self, question, samples)

    monkeypatch.setattr(Cache, "_answer", counted_answer)
    monkeypatch.setattr(training.StudentTraining, "run", lambda *a: lessons.append(a[0].examples) or run(*a))
    monkeypatch.setattr(Plans, "least_cost", lambda *_: 0)  # Whatever the clock says, the encoder seems to pay.
    monkeypatch.setattr(heads, "MOST_SAMPLES", 50)
    hw.fit(model, list(dict.fromkeys(fitting.texts(300)[0])), student=bert, tolerance=0.2)
    assert len(lessons[-1].hidden) == len(lessons[-1].inputs) > 50
    assert set(answered.values()) == {1}


def test_the_teacher_stops_at_a_shortened_reference_and_gives_its_hidden_states(bert, monkeypatch):
    streamed.hurry(monkeypatch)
    monkeypatch.setattr("haltwise.fitting.teaching.MOST_AUGMENTED", 1)
    monkeypatch.setattr("haltwise.fitting.pipeline.best_reference", lambda *_: 0)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    seen = []
    ask = Teaching._ask
    monkeypatch.setattr(Teaching, "_ask", lambda *a: seen.append((a[0], ask(*a))) or seen[-1][1])
    hw.fit(bert, fitting.texts(100), student=bert, tolerance=0.2)
    [(teaching, examples)] = seen
    model, feed = teaching.job.backbone.attached, teaching.job.backbone.feed
    steps = []
    step = model.step
    monkeypatch.setattr(model, "step", lambda t, state: steps.append(t) or step(t, state))
    _, hidden = collect(teaching.asking.for_students(0).compute, feed, examples.inputs, "")
    assert set(steps) == {0}
    assert len(examples.inputs) > len(teaching.lessons.training)
    torch.testing.assert_close(examples.hidden, (hidden - hidden.mean(0)) / hidden.std(0, False), atol=1e-2, rtol=0)


def test_questions_share_their_sessions_until_those_are_closed(text_model, monkeypatch):
    opened = []
    monkeypatch.setattr(asking, "tapped_in", lambda graph, *_: opened.append(graph))
    model = text_model.model
    job = Mock(backbone=model.backbone, output=model.output, options=PretrainedOptions(), quick_precision="no")
    questions = asking.Asking(job, model.backbone.attached, Blocks("exact", "rounded", [2, 1], int8_teaches=True))
    for _ in range(2):
        questions.for_training()
        questions.for_tuning()
        questions.for_students(1)
    assert opened == ["exact", "rounded"]
    questions.close_spare_sessions()
    questions.for_students(1)
    questions.for_tuning()
    assert opened == ["exact", "rounded", "exact"]


@pytest.mark.parametrize(("speedups", "best"), [((4, 3), 0), ((3, 4), 1), ((4, 3.99), 1)])
def test_a_second_round_does_not_lose_a_clearly_faster_plan(speedups, best, bert, monkeypatch):
    ranked = []
    search = Ranker.search
    kept = []
    without_useless = Plans.without_useless
    monkeypatch.setattr(Ranker, "search", lambda *a: ranked.append(search(*a)) or ranked[-1])
    monkeypatch.setattr(Plans, "speedup", property(lambda self: speedups[any(self is each for each in ranked[1:])]))
    monkeypatch.setattr(Plans, "without_useless", lambda self: kept.append(self) or without_useless(self))
    monkeypatch.setattr(Rounds, "_promising", lambda self, plans: {next(iter(self.students)): 0.0})
    hw.fit(bert, fitting.texts(100), student=bert, tolerance=0.2)
    assert kept[0] is ranked[best]


def test_a_student_that_takes_long_to_compile_does_not_crowd_out_the_others():
    overheads = {"slow": 90, "quick": 10, "free": 0}
    assert affordable(overheads, 300, 20) == (["free", "quick", "slow"], 180)
    assert affordable(overheads, 150, 20) == (["free", "quick"], 120)
    assert affordable(overheads, 30, 20) == affordable(overheads, -5, 0) == ([], 0)


def test_the_cache_is_its_owner_s_alone_and_only_a_fit_with_a_folder_leaves_one(cache, tmp_path):
    options = {"blocks": ["0"], "tolerance": 0.2}
    hw.fit(fitting.small(), fitting.parity_data(100), **options)
    assert not cache.exists()
    hw.fit(fitting.small(), fitting.parity_data(100), out=tmp_path / "run", **options)
    [own] = cache.iterdir()
    assert os.name != "posix" or {stat.S_IMODE(each.stat().st_mode) for each in (cache, own)} == {0o700}

    (own / "inputs.sqlite").write_bytes(b"no database" * 100)
    with pytest.raises(hw.HaltwiseError, match="Delete that folder"):
        hw.fit(fitting.small(), fitting.parity_data(100), out=tmp_path / "other", **options)


def test_a_model_whose_code_has_changed_gets_none_of_the_old_answers(cache, tmp_path):
    class Scaled(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x * self.factor)

    for factor in (1, -1):
        model = Scaled(*fitting.small())
        model.factor = factor
        hw.fit(model, fitting.parity_data(100)[0], blocks=["0"], tolerance=0.2, out=tmp_path / str(factor))
    assert len([*cache.iterdir()]) == 2


def test_a_later_attempt_takes_unused_rows_if_there_are_any_and_otherwise_counts(tmp_path):
    inputs, labels = fitting.parity_data(900)
    options = {"blocks": ["0"], "out": tmp_path / "run"}
    first = hw.fit(fitting.small(), (inputs[:300], labels[:300]), tolerance=0.1, **options)
    again = hw.fit(fitting.small(), (inputs[:300], labels[:300]), tolerance=0.12, **options)
    more = hw.fit(fitting.small(), (inputs, labels), tolerance=0.1, **options)
    assert [each.certificate.overall_confidence for each in (first, again, more)] == [0.9, 0.8, 0.9]
    old = short_hashes(Samples("tensor", list(inputs[:300])).hashes())
    assert not torch.isin(more.record.calibration.hashes, old).any()


@pytest.mark.parametrize("seed", range(5))
def test_no_row_that_an_earlier_fit_learned_from_calibrates_or_ranks_plans(seed):
    data = Samples("text", [f"text {row % 700}" for row in range(900)])
    hashes = short_hashes(data.hashes()).unique()
    learned, tuned, tested, _ = hashes[torch.randperm(700, generator=torch.Generator().manual_seed(seed))].split(
        [300, 100, 150, 150]
    )
    ledger = Ledger(torch.cat([learned, tuned]), [tested], [[]], tuned_on=tuned)
    rest, units = set_aside(data, None, RiskLimit(CHANGED, 0.1), seed, None, ledger)
    assert not ledger.has_seen(units.samples.take(range(units.design.distinct)).hashes()).any()
    tuning, training = split_tuning(rest, 200, None, ledger)
    assert len(tuning) == 200
    assert not torch.isin(short_hashes(tuning.hashes()), learned).any()
    assert {*tuning.hashes()}.isdisjoint(training.hashes())


def test_fewer_calibration_units_keep_the_share_of_repeats():
    data = Samples("text", [f"text {row}" if row % 2 else "the same" for row in range(4000)])
    _, units = set_aside(data, None, RiskLimit(CHANGED, 0.01), 0)
    fewer = units.first(300, 0)
    rows = fewer.samples.take(fewer.design.rows).items
    assert fewer.design.distinct == 300
    assert list(rows).count("the same") / len(rows) == pytest.approx(0.5, abs=0.07)


def test_from_starts_a_retrained_model_s_students_where_they_were(large, bert, tmp_path, monkeypatch):
    earlier = fit_with_students(large, bert, fitting.texts(300), out=tmp_path / "old")
    retrained = transformers.AutoModel.from_pretrained(large)
    with torch.no_grad():
        retrained.encoder.layer[1].output.dense.weight.mul_(1.1)
    starts = []
    run = training.StudentTraining.run
    monkeypatch.setattr(training.StudentTraining, "run", lambda *a: starts.append(a[1].model) or run(*a))
    later = fit_with_students(retrained, bert, fitting.texts(300, seed=1), tokenizer=large, from_=tmp_path / "old")
    assert isinstance(starts[0], NGrams)
    assert torch.equal(starts[0].pairs.weight, earlier.model.members[0].model.pairs.weight)
    assert torch.isin(earlier.record.ledger.trained_on, later.record.ledger.trained_on).all()
    assert later.certificate.attempts == 1

    with pytest.raises(hw.HaltwiseError, match="Expected a saved model"):
        fit_with_students(large, bert, fitting.texts(300), from_=tmp_path / "nowhere")


def test_an_encoder_that_no_plan_uses_goes_on_until_the_folder_is_deleted(bert, cache, tmp_path, monkeypatch, logged):
    streamed.hurry(monkeypatch)
    monkeypatch.setattr(Shortlist, "thinned", lambda self, *_: replace(self, families=[]))
    monkeypatch.setattr(Shortlist, "used_exits", lambda *_: set())
    runs = []
    run = training.StudentTraining.run
    monkeypatch.setattr(training.StudentTraining, "run", lambda *a: runs.append((a[1], run(*a))) or runs[-1][1])

    def encoder_before_and_after():
        fitted = hw.fit(bert, fitting.texts(200), student=bert, tolerance=0.2, out=tmp_path / "run")
        assert len(fitted.model.members) == 1
        start, trained = runs[-1]
        return [each.model.layers[0].query.weight for each in (start, trained.student)]

    untrained, trained = encoder_before_and_after()
    assert not torch.equal(untrained, trained)
    assert torch.equal(encoder_before_and_after()[0], trained)
    shutil.rmtree(tmp_path / "run")
    assert torch.equal(encoder_before_and_after()[0], untrained)
    assert len(list(cache.glob("*/students/*/*/*"))) == 1
    assert not [line for line in logged if "n-grams student goes on" in line]


@pytest.fixture
def in_foreground():
    """A shell's background job ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("in_foreground")
def test_ctrl_c_certifies_what_there_is_and_a_second_one_loses_nothing(large, bert, tmp_path, monkeypatch, caplog):
    def press(times):
        return lambda: [signal.raise_signal(signal.SIGINT) for _ in range(times)]

    with monkeypatch.context() as patch:
        on_note(patch, caplog, "Tuning data expect", press(2))
        with pytest.raises(KeyboardInterrupt):
            fit_with_students(large, bert, fitting.texts(300), out=tmp_path / "run")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    caplog.clear()
    on_note(monkeypatch, caplog, "Exits learn from", press(1))
    fitted = fit_with_students(large, bert, fitting.texts(300), out=tmp_path / "run")
    assert "The n-grams student goes on from where it was" in caplog.text
    assert "Training the" not in caplog.text
    assert hw.load(tmp_path / "run").certificate == fitted.certificate
    assert isinstance(fitted.model.members[0].model, NGrams)


def test_when_the_time_is_up_only_n_grams_are_trained_and_more_is_asked_for(large, bert, monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(budget, "monotonic", lambda: now[0])
    on_note(monkeypatch, caplog, "Exits learn from", lambda: now.__setitem__(0, 600))
    fitted = fit_with_students(large, bert, fitting.texts(300))
    assert "Training the n-grams student" in caplog.text
    assert "Training the encoder" not in caplog.text
    assert "or up to 10 min if students can use the time" in caplog.text
    assert "a longer --time-limit" in fitted.gains()[-1]["change"]


def test_a_function_s_answers_are_reused_for_training_alone_and_only_while_it_agrees(bert, tmp_path):
    texts = list(dict.fromkeys(fitting.texts(300)[0]))
    asked = []
    flipped = []

    def ask(inputs):
        asked.extend(inputs)
        return [("card" in text.split()) != bool(flipped) for text in inputs]

    counts = []
    for change in ([], [], [True]):
        flipped += change
        asked.clear()
        fitted = hw.fit(ask, texts, student=bert, tolerance=0.1, out=tmp_path / "run")
        counts.append(len(asked))
        assert torch.isin(fitted.record.calibration.hashes, short_hashes(Samples("text", asked).hashes())).all()
    assert counts[0] == counts[2] == len(texts) > 2 * counts[1]
