import math
from pathlib import Path

import fitting
import listing
import pytest
import torch
import transformers

import haltwise as hw
from haltwise.core.processes import Processes
from haltwise.data.samples import Samples
from haltwise.fitting.budget import Budget
from haltwise.fitting.job import bears_bfloat16
from haltwise.fitting.split import fresh_texts
from haltwise.models.backbone import Backbone, open_feed
from haltwise.models.feed import collect
from haltwise.models.sources import open_model
from haltwise.outputs.multi_label import MultiLabel
from haltwise.outputs.single_label import SingleLabel
from haltwise.selection.calibration import Ledger, short_hashes
from haltwise.students.choice import choose_students
from haltwise.students.hidden import SPANS, in_spans
from haltwise.students.networks import Encoder, NGrams
from haltwise.students.pretrained import ENGLISH
from haltwise.students.training import Examples, StudentTraining

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")


def attached(model, samples, outputs):
    source = open_model(model)
    feed = open_feed(source, samples, None, None, torch.device("cpu"))
    return Backbone.attach(source, feed, samples, outputs, new_head=True, blocks=None)


def test_a_student_that_pays_is_kept_and_learns_from_no_held_out_input(bert, tmp_path):
    # Its one exit is so much slower than n-grams that those pay on every machine.
    large = fitting.save_bert(tmp_path / "large", hidden_size=256, intermediate_size=2048, num_hidden_layers=2)
    calibration = fitting.texts(150, seed=1)
    test = fitting.texts(20, seed=2)
    logs = fitting.texts(50, seed=3)[0]
    options = {"student": bert, "tolerance": 0.2, "blocks": ["encoder.layer.0"]}
    fitted = hw.fit(
        large,
        fitting.texts(300),
        calibration=calibration,
        test=test,
        unlabelled=[*logs, *calibration[0], *test[0]],
        out=tmp_path / "run",
        **options,
    )
    assert fitted.exit_names[0].startswith("student")
    assert fitted.evaluation["quality"]["adaptive"] > 0.8
    assert fitted.evaluation["truncation"] in ("encoder.layer.0", "output")
    assert "student" in (tmp_path / "run" / "report.html").read_text()

    loaded = hw.load(tmp_path / "run")
    fitting.assert_same(loaded.predict(test[0]), fitted.predict(test[0]))
    ledger = loaded.record.ledger
    assert ledger.knows(Samples("text", logs).hashes()).any()
    assert not ledger.knows(Samples("text", [*calibration[0], *test[0]]).hashes()).any()
    assert isinstance(loaded.model.members[0].model, NGrams)
    assert loaded.model.borrowed()[0].startswith(str(bert))


def test_without_a_pretrained_encoder_n_grams_start_from_the_model_s_own_vectors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(ENGLISH).mkdir(parents=True)  # A folder goes before the hub, and this one holds nothing.
    large = fitting.save_bert(tmp_path / "large", hidden_size=64, intermediate_size=60_000, num_hidden_layers=1)
    samples = Samples("text", *fitting.texts(30))
    backbone = attached(large, samples, 3)
    with pytest.warns(hw.HaltwiseWarning, match="no encoder among the students"):
        [student] = choose_students(backbone, SingleLabel.of(samples.labels, None), samples, "auto")
    assert isinstance(student.model, NGrams)


def test_no_encoder_is_trained_that_would_be_slower_than_the_best_plan(bert, tmp_path, caplog):
    large = fitting.save_bert(tmp_path / "large", hidden_size=256, intermediate_size=4096, num_hidden_layers=1)
    with caplog.at_level("INFO", "haltwise"):
        fitted = hw.fit(bert, fitting.texts(200), student=large, tolerance=0.2)
    assert "The encoder student would be slower than the best plan" in caplog.text
    assert "Training the encoder" not in caplog.text
    assert not any("layer 1 of" in name for name in fitted.exit_names)


def test_a_failure_in_a_student_is_not_swallowed(bert, tmp_path, monkeypatch):
    monkeypatch.setattr("haltwise.students.choice._text_students", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hw.fit(bert, fitting.texts(200), tolerance=0.2)


@pytest.mark.parametrize("logs", [[], [f"{text} again" for text in fitting.texts(200, seed=1)[0]]])
def test_without_labels_rules_are_not_ranked_on_rows_that_the_model_may_have_been_trained_on(logs):
    rows = Samples("text", fitting.texts(50)[0])
    fresh = fresh_texts(rows, Samples("text", logs), {*rows.hashes()}, 0, Ledger(short_hashes([])))
    assert len(fresh) > 25
    assert {*fresh.items}.isdisjoint(rows.items)
    assert ({*fresh.items} <= {*logs}) == bool(logs)

    words = Samples("text", [f"word{row}" for row in range(100)])
    assert fresh_texts(words, Samples("text", []), {*words.hashes()}, 0, Ledger(short_hashes([]))) == words


def test_a_second_fit_ranks_on_the_same_logs_although_students_learned_all_others():
    rows = Samples("text", fitting.texts(50)[0])
    logs = Samples("text", [f"log {row}" for row in range(200)])
    tuned = logs.take(range(70, 120))
    first = Ledger(short_hashes([]), distilled_on=short_hashes(logs.hashes()), tuned_on=short_hashes(tuned.hashes()))
    assert fresh_texts(rows, logs, set(), 0, first).hashes() == tuned.hashes()

    learned_too = first.merged(Ledger(short_hashes([]), distilled_on=first.tuned_on[:10]))
    assert fresh_texts(rows, logs, set(), 0, learned_too).hashes() == tuned.hashes()[10:]


def test_a_fit_remembers_which_logs_it_only_ranked_on(bert):
    logs = [f"my card {row}" for row in range(100)]
    data, calibration = ([f"{word} {row}" for row in range(90)] for word in ("hello", "thanks"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert)
    fitted = hw.fit(
        model, data, tokenizer=bert, calibration=calibration, unlabelled=logs, tolerance=0.2, student="none"
    )
    assert torch.isin(short_hashes(Samples("text", logs).hashes()), fitted.record.ledger.tuned_on).sum() == 30


def test_n_grams_do_not_learn_noisy_labels_by_heart(bert):
    torch.manual_seed(0)
    cpu = torch.device("cpu")
    texts, _ = fitting.texts(300)
    samples = Samples("text", texts, [("a",) if flag else ("b",) for flag in torch.rand(300) < 0.5])
    output = MultiLabel.of(samples.labels, None)
    targets = output.targets(samples.labels)
    backbone = attached(bert, samples, 2)
    untrained = NGrams(len(listing.WORDS) + 5, 16).with_exits(backbone, 2)

    def held_out_loss(held_out):
        examples = Examples(samples.take(range(150, 300)), targets[150:])
        held_out = Examples(held_out.take(range(150)), targets[:150])
        settings = ("no", 0, Processes.join(cpu), Budget(10).pace, lambda student: None)
        training = StudentTraining(backbone, output, examples, held_out, targets[:150], *settings)
        student, [logits] = training.run(untrained, 600, 1e-4, None)
        assert torch.allclose(collect(student, backbone.feed, held_out.inputs, "Checking")[0], logits)
        return output.training_loss(logits, targets[:150]).mean()

    chance = 2 * math.log(2)
    assert held_out_loss(samples) < 1.15 * chance < held_out_loss(Samples("text", texts))


@pytest.mark.parametrize("length", [1, 5, SPANS, 31])
def test_spans_weigh_every_token_alike_and_ignore_padding_on_either_side(length):
    states = torch.randn(1, length, 3, generator=torch.Generator().manual_seed(length))
    spans = in_spans(states, {"input_ids": torch.ones(1, length)})
    torch.testing.assert_close(spans, states.repeat_interleave(SPANS, 1).view(SPANS, length, 3).mean(1).view(1, -1))
    mask = torch.tensor([[0, 0] + [1] * length + [0]])
    padded = torch.nn.functional.pad(states, (0, 0, 2, 1), value=100)
    torch.testing.assert_close(in_spans(padded, {"input_ids": mask, "attention_mask": mask}), spans, atol=1e-4, rtol=0)


def test_an_encoder_and_its_tokens_learn_from_hidden_states(bert):
    samples = Samples("text", list(dict.fromkeys(fitting.texts(100)[0])))
    backbone = attached(bert, samples, 2)
    output = SingleLabel.of(["a", "b"], None)
    torch.manual_seed(0)
    start = Encoder("none", len(listing.WORDS) + 5, 64, 16, 2, 32, 1, 1e-6).with_exits(backbone, 2)
    for weight in start.heads.parameters():  # Undecided targets then move nothing.
        weight.detach().zero_()
    targets = torch.full((len(samples), 2), 0.5)

    def movement(hidden):
        settings = ("no", 0, Processes.join(torch.device("cpu")), Budget(10).pace, lambda student: None)
        examples = Examples(samples, targets, hidden)
        training = StudentTraining(backbone, output, examples, examples, targets.argmax(1), *settings)
        student, _ = training.run(start, 600, 1e-4, None)
        return (student.model.tokens.weight - start.model.tokens.weight).abs().max()

    assert movement(None) < 1e-4 < movement(torch.randn(len(samples), 4 * SPANS))


def test_a_good_rival_is_not_displaced_because_its_logits_were_stretched(bert):
    texts, _ = fitting.texts(200)
    flips = torch.rand(200, generator=torch.Generator().manual_seed(0)) < 0.1
    labels = [("a",) if ("card" in text) != flip else ("b",) for text, flip in zip(texts, flips, strict=True)]
    output = MultiLabel.of(labels, None)
    targets = output.targets(labels)
    backbone = attached(bert, Samples("text", texts), 2)
    torch.manual_seed(0)
    untrained = NGrams(len(listing.WORDS) + 5, 16).with_exits(backbone, 2)
    settings = ("no", 0, Processes.join(torch.device("cpu")), Budget(10).pace, lambda student: None)
    held_out = Examples(Samples("text", texts), targets)

    def run(examples, rival):
        return StudentTraining(backbone, output, examples, held_out, targets, *settings).run(
            untrained, 600, 1e-4, rival
        )

    rival = run(held_out, None).student
    rival.heads[0].rescale(16)
    assert run(held_out._replace(targets=torch.full(targets.shape, 0.5)), rival).student is rival


def test_a_rival_does_not_win_by_its_scale_either(bert):
    texts, labels = fitting.texts(200)
    output = SingleLabel.of(labels, None)
    truth = output.targets(labels)
    backbone = attached(bert, Samples("text", texts), output.decoder.width)
    torch.manual_seed(0)
    untrained = NGrams(len(listing.WORDS) + 5, 16).with_exits(backbone, output.decoder.width)
    settings = ("no", 0, Processes.join(torch.device("cpu")), Budget(10).pace, lambda student: None)
    held_out = Examples(Samples("text", texts), output.soft_targets(None, truth))

    def run(rows, rival):
        examples = Examples(held_out.inputs.take(range(rows)), held_out.targets[:rows])
        return StudentTraining(backbone, output, examples, held_out, truth, *settings).run(untrained, 600, 1e-4, rival)

    rival = run(40, None).student
    assert run(200, rival).student is not rival


def test_the_encoder_gets_hidden_states_for_every_text(bert, tmp_path, monkeypatch):
    large = fitting.save_bert(tmp_path / "large", hidden_size=256, intermediate_size=2048, num_hidden_layers=2)
    monkeypatch.setattr("haltwise.fitting.searching.Plans.least_cost", lambda *arguments: 0)
    monkeypatch.setattr("haltwise.fitting.teaching.MOST_AUGMENTED", 1)
    seen = []
    run = StudentTraining.run
    monkeypatch.setattr(
        StudentTraining, "run", lambda *arguments: seen.append(arguments[0].examples) or run(*arguments)
    )
    hw.fit(large, fitting.texts(200), student=bert, tolerance=0.2, blocks=["encoder.layer.0"])
    first, *_, last = seen
    assert first.hidden is None
    assert len(first.inputs) < len(last.inputs) == len({*last.inputs.items}) == len(last.hidden)


def test_unlabelled_rows_need_the_column_that_groups_the_data(bert):
    texts, labels = fitting.texts(200)
    data = {"text": texts, "label": labels, "customer": list(range(200))}
    with pytest.raises(hw.HaltwiseError, match="a column 'customer' to group by"):
        hw.fit(bert, data, group="customer", unlabelled=texts)


def test_a_small_model_gets_no_student_and_downloads_nothing(text_model):
    assert len(text_model.model.members) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"student": "some/encoder"}, "names an encoder for texts, but the data are tensors"),
        ({"student": "some/encoder", "train": "joint"}, "builds no student"),
        ({"unlabelled": ["a text"]}, "they are texts and the data tensors"),
        ({"time_limit": 0}, "positive time limit"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.fit(fitting.small(), fitting.parity_data(90), **options)


class Overwrites(torch.nn.Linear):
    def forward(self, x):
        return x.index_put((torch.arange(len(x)),), super().forward(x))


class Cancels(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + 300) - super().forward(torch.full_like(x, 300))


@pytest.mark.parametrize(("first", "expected"), [(torch.nn.Linear, True), (Overwrites, False), (Cancels, False)])
def test_a_model_that_fails_or_drifts_in_bfloat16_does_not_teach_in_it(first, expected):
    torch.manual_seed(0)
    model = torch.nn.Sequential(first(8, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)).eval()
    example = {"input": torch.randn(4, 8)}
    assert bears_bfloat16(hw.attach(model, example, blocks=["0", "1"]), example) is expected
