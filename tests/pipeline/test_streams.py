"""How students learn on a GPU, with the CPU in its place."""

import random
from unittest.mock import Mock

import emulated
import fitting
import listing
import nli
import pytest
import streamed
import torch
from torch import nn

import haltwise as hw
from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.fitting.options import PretrainedOptions
from haltwise.fitting.teaching import Teaching
from haltwise.inference.preprocessing import WORD_MASK
from haltwise.inference.ragged import values_of
from haltwise.models.backbone import Backbone, open_feed
from haltwise.models.feed import collect
from haltwise.models.sources import open_model
from haltwise.outputs.single_label import SingleLabel
from haltwise.students import stream as streams
from haltwise.students.edits import edited
from haltwise.students.stream import TextStream
from haltwise.students.teacher import Teacher
from haltwise.training.trainer import Diverged

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
CPU = torch.device("cpu")
PAD, CLS, SEP = 1, 2, 3
IS_WORD = torch.arange(500) > SEP


def pairs(seed, rows=200, length=20):
    """Rows of two texts, either of which may be empty. A token begins a word if its id is even."""
    chance = random.Random(seed)
    texts = [[chance.sample(range(4, 500), chance.randint(0, 8)) for _ in range(2)] for _ in range(rows)]
    ids = torch.tensor([([CLS, *a, SEP, *b, SEP] + [PAD] * length)[:length] for a, b in texts])
    real = (ids != PAD).long()
    second = ((ids == SEP).cumsum(1) - (ids == SEP).long()) * real
    words = (IS_WORD[ids] & (ids % 2 == 0)).long()
    return {"input_ids": ids, "attention_mask": real, "token_type_ids": second, WORD_MASK: words, "rank": ids[:, 1]}


def sides(row):
    first, second = (row == SEP).nonzero()[:, 0].tolist()
    assert row[0] == CLS
    assert (row[second + 1 :] == PAD).all()
    return row[1:first].tolist(), row[first + 1 : second].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_an_edit_changes_one_side_of_a_chosen_row_and_leaves_a_well_formed_input(seed, monkeypatch):
    monkeypatch.setattr("haltwise.students.edits.UNSEEN", 0.2 * seed)
    torch.manual_seed(seed)
    before = pairs(seed)
    chosen = torch.arange(200) % 4 > 0
    after = edited(before, chosen, IS_WORD, {"input_ids": PAD})
    torch.testing.assert_close(before, pairs(seed))
    ids = after["input_ids"]
    assert all(torch.equal(after[name][~chosen], before[name][~chosen]) for name in before)
    assert torch.equal(after["attention_mask"], (ids != PAD).long())
    assert torch.equal(after["token_type_ids"], ((ids == SEP).cumsum(1) - (ids == SEP).long()) * (ids != PAD))
    assert torch.equal(after["rank"], before["rank"])
    assert seed or torch.equal(after[WORD_MASK], (IS_WORD[ids] & (ids % 2 == 0)).long())
    changes = []
    for old, new in zip(map(sides, before["input_ids"]), map(sides, ids), strict=True):
        assert list(map(bool, old)) == list(map(bool, new))
        assert IS_WORD[[*new[0], *new[1]]].all()
        changes.append(sum(a != b for a, b in zip(old, new, strict=True)))
    assert max(changes) == 1
    assert sum(changes) > 60


def stream_of(fitted, texts, known=None):
    model = fitted.model
    teacher = Teacher(model.backbone, model.output, model.own_reference, 1.0, CPU)
    teacher.dtype = None
    samples = Samples("text", texts)
    logits = values_of(collect(model.backbone.attached, model.backbone.feed, samples, "")[model.own_reference])
    targets = model.output.soft_targets(logits, None)
    stream = TextStream(model.backbone, teacher, targets[:1] if known is None else known(targets), Processes(CPU))
    assert stream.read(samples, lambda done: False) == len(texts)
    return stream, targets


@pytest.fixture(params=["text_model", "tagger"])
def fitted(request, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK", 7)
    torch.manual_seed(0)
    return request.getfixturevalue(request.param)


TEXTS = [" ".join(row["tokens"]) for row in listing.tagged(30)]


def test_a_text_s_target_is_the_reference_s_answer_however_it_is_padded(fitted, monkeypatch):
    monkeypatch.setattr(streams, "UNEDITED", 1)
    stream, targets = stream_of(fitted, TEXTS)
    assert {*stream.buckets} == {16, 24}
    for step in range(6):
        inputs, places = stream(step)
        lesson = stream.lesson(inputs, places, 3)
        counts = lesson.weights > 0
        torch.testing.assert_close(lesson.targets[counts], targets[places.flatten()[counts]], atol=1e-4, rtol=0)
        assert lesson.weights.sum() == pytest.approx(1)
        assert [each.shape[:2] for each in lesson.hidden] == [inputs["input_ids"].shape] * 3


def test_known_targets_stand_only_for_their_own_unedited_texts(fitted):
    stream, targets = stream_of(fitted, TEXTS, lambda targets: -targets[: len(targets) // 2])
    lessons = []
    for step in range(6):
        inputs, places = stream(step)
        lesson = stream.lesson(inputs, places, 1)
        is_known = (lesson.targets < 0).any(1) & (lesson.weights > 0)
        is_same = (lesson.inputs["input_ids"] == inputs["input_ids"]).all(1)
        assert is_same[is_known.view(len(places), -1).any(1)].all()
        assert torch.equal(lesson.targets[is_known], -targets[places.flatten()[is_known]])
        lessons.append(is_known.sum() / (lesson.weights > 0).sum())
    assert 0.05 < torch.stack(lessons).mean() < 0.25


def test_reading_ends_when_the_time_or_the_room_does(text_model, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK", 7)
    stream, _ = stream_of(text_model, TEXTS)
    assert stream.read(Samples("text", TEXTS), lambda done: done > 10) == 14
    monkeypatch.setattr(streams, "HELD_TOKENS", 1)
    assert stream.read(Samples("text", TEXTS), lambda done: False) == 7


def test_a_reference_that_drifts_in_half_precision_teaches_in_its_own(text_model, monkeypatch):
    model = text_model.model
    assert Teacher(model.backbone, model.output, 1, 1.0, CPU).dtype == torch.bfloat16
    monkeypatch.setattr("haltwise.students.teacher.rounding", lambda *_: 1e-7)
    assert Teacher(model.backbone, model.output, 1, 1.0, CPU).dtype is None


@pytest.mark.parametrize("case", streamed.CASES)
def test_an_encoder_of_every_kind_learns_in_captured_steps(case, bert, tmp_path, monkeypatch, logged):
    with emulated.gpu_to_learn_on() as launches:
        _, training = streamed.fit_and_check(case, tmp_path, monkeypatch, logged, student=bert)
    stream = training.examples.stream
    assert stream.drawn == 32 * (launches.call_count + len(stream.buckets)) > 500


@pytest.mark.parametrize(("device", "learns_on"), [("auto", "meta"), ("cpu", "cpu")])
def test_a_fit_for_onnx_runtime_looks_for_a_gpu_unless_it_is_told_not_to(device, learns_on, monkeypatch):
    monkeypatch.setattr("haltwise.core.processes._default_device", lambda: "meta")
    monkeypatch.setattr("haltwise.core.processes._opened", torch.device)
    asked = []
    monkeypatch.setattr(Teacher, "suits", asked.append)
    job = Mock(options=PretrainedOptions(runtime="onnx", device=device), processes=Processes(CPU))
    assert Teaching(job, *[Mock()] * 7)._teacher is None
    assert asked == [torch.device(learns_on)]


def test_the_teacher_of_images_gives_the_reference_s_softened_probabilities():
    images = torch.rand(24, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    samples = Samples("tensor", list(images))
    source = open_model(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(3136, 2)).eval())
    backbone = Backbone.attach(
        source, open_feed(source, samples, None, None, CPU), samples, 2, new_head=False, blocks=None
    )
    output = SingleLabel.of(["a", "b"] * 2, None)
    teacher = Teacher(backbone, output, backbone.attached.exits - 1, 0.5, CPU)
    [name] = backbone.example
    targets = (source.model(images).detach() / 2).softmax(1)
    torch.testing.assert_close(teacher({name: images}), targets, atol=0.01, rtol=0)


def test_a_gpu_that_is_full_leaves_the_students_to_the_cache(bert, monkeypatch, logged):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    streamed.hurry(monkeypatch)
    monkeypatch.setattr(Teacher, "__init__", fail)
    with emulated.gpu_to_learn_on() as launches:
        hw.fit(bert, fitting.texts(100), student=bert, tolerance=0.2)
    assert not launches.called
    assert any("cannot teach on the GPU (OutOfMemoryError: CUDA out of memory" in line for line in logged)
    assert any("Training the encoder" in line for line in logged)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), Diverged("The loss is NaN.")])
def test_large_batches_that_fail_leave_the_encoder_to_the_cache(error, bert, monkeypatch, logged):
    streamed.hurry(monkeypatch)
    monkeypatch.setattr(streams.TextStream, "lesson", Mock(side_effect=error))
    with emulated.gpu_to_learn_on():
        hw.fit(bert, fitting.texts(100), student=bert, tolerance=0.2)
    assert sum("Large batches failed" in line for line in logged) == 1
    assert sum("Training the encoder" in line for line in logged) == 2


def test_logs_that_one_student_learned_stay_known_when_the_next_has_no_time_for_them(bert, monkeypatch):
    streamed.hurry(monkeypatch)
    monkeypatch.setattr(streams.TextStream, "lesson", Mock(side_effect=Diverged("The loss is NaN.")))
    ask = Teaching._ask

    def ask_late(teaching, seconds, learning, is_encoder):
        return ask(teaching, 1e-9 if is_encoder else seconds, learning, is_encoder)

    monkeypatch.setattr(Teaching, "_ask", ask_late)
    logs, _ = fitting.texts(30, seed=1)
    with emulated.gpu_to_learn_on():
        fitted = hw.fit(bert, fitting.texts(100), unlabelled=logs, student=bert, tolerance=0.2)
    assert fitted.record.ledger.knows(Samples("text", logs).hashes()).all()


def test_a_zero_shot_classifier_teaches_in_captured_steps(bert, tmp_path, monkeypatch, logged):
    streamed.hurry(monkeypatch)
    options = {"candidate_labels": ["card", "loan"], "student": bert, "tolerance": 0.2}
    with emulated.gpu_to_learn_on() as launches:
        hw.fit(nli.save_nli(tmp_path), fitting.texts(100)[0], **options)
    assert launches.called
    assert not [line for line in logged if "step runs eagerly" in line or "cannot teach" in line]
