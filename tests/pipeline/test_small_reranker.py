import shutil
from pathlib import Path

import fitting
import listing
import pytest
import torch
import transformers

import haltwise as hw
from haltwise.fitting import teaching
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.students import choice
from haltwise.students.encoders import load_reranker
from haltwise.students.pretrained import RERANKER
from haltwise.students.ranking import Overlap, Reranker

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
PAIRS = [("my card is lost", "a card"), ("loan", "the rate of my loan is a debt please")]


@pytest.fixture(autouse=True)
def pretrained(tmp_path, monkeypatch):
    """A folder goes before the hub. It counts as so cheap that it suits the tiny models here."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choice, "RERANKER_WORK", 1)
    return listing.save_reranker(Path(RERANKER))


@pytest.fixture
def made(monkeypatch):
    """The kinds of the students that a fit chooses."""
    kinds = []
    choose = teaching.choose_students

    def noting(*arguments):
        students = choose(*arguments)
        kinds.extend(type(each.model) for each in students)
        return students

    monkeypatch.setattr(teaching, "choose_students", noting)
    return kinds


@torch.no_grad()
def test_it_reads_pairs_as_its_origin_does_without_token_types_and_whatever_their_case(pretrained):
    original = transformers.AutoModel.from_pretrained(pretrained)
    theirs = transformers.AutoTokenizer.from_pretrained(pretrained)
    expected = original(**theirs(PAIRS, padding=True, return_tensors="pt")).last_hidden_state[:, 0]
    words = [word if word.startswith("[") else word.title() for word in sorted(theirs.get_vocab())]
    ours = transformers.BertTokenizer({word: at for at, word in enumerate(words)}, do_lower_case=False)
    inputs = ours([(a.title(), b.title()) for a, b in PAIRS], padding=True, return_tensors="pt")
    found = load_reranker(TextPreprocessor(ours, 24), 1e9)(inputs["input_ids"], inputs["attention_mask"])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_plain_fit_uses_it_where_it_pays_and_names_its_weights(pretrained):
    # The user's model is the small one with much idle work added, so that the student is all but exact and
    # pays on every machine.
    small = transformers.AutoModelForSequenceClassification.from_pretrained(pretrained)
    large = listing.save_reranker(Path("large"), intermediate_size=8000)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(large)
    with torch.no_grad():
        for wide, own in zip(model.parameters(), small.parameters(), strict=True):
            wide.zero_()[tuple(map(slice, own.shape))] = own
    model.save_pretrained(large)
    rows = listing.queries(400)
    fitted = hw.fit(large, rows, no_labels=True, tolerance=0.05, blocks=["bert.encoder.layer.1"])
    fitted = fitting.by_estimate(fitted)
    fitted.save("run")
    assert "student: small reranker" in fitted.exit_names
    assert "MS MARCO" in fitted.model.borrowed()[0]

    shutil.rmtree(pretrained)
    expected = fitted.predict(rows[:9])
    hw.export(fitted, "fast.onnx")
    for path in ("run", "fast.onnx"):
        found = hw.load(path).predict(rows[:9])
        torch.testing.assert_close(listing.flat(found.output), listing.flat(expected.output), atol=1e-3, rtol=1e-3)


def fit(**options):
    hw.fit(listing.save_reranker(Path("model")), listing.queries(60), tolerance=0.5, **options)


@pytest.mark.parametrize(
    ("work", "student", "kinds"), [(1, "auto", [Overlap, Reranker]), (1e4, "auto", [Overlap]), (1, "none", [Overlap])]
)
def test_it_is_tried_before_a_far_larger_model_unless_students_are_off(made, monkeypatch, work, student, kinds):
    monkeypatch.setattr(choice, "RERANKER_WORK", work)
    fit(student=student)
    assert made == kinds


def test_it_is_trained_even_if_the_user_s_model_has_used_up_the_time(logged):
    fit(time_limit=1e-9)
    assert any(line.startswith("Training the exits of the reranker student") for line in logged)


def test_texts_that_it_cannot_read_get_none(made, pretrained):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    transformers.BertTokenizer({word: at for at, word in enumerate(special)}).save_pretrained(pretrained)
    fit()
    assert made == [Overlap]


def test_a_fit_goes_on_without_its_weights(made, pretrained):
    (pretrained / "model.safetensors").unlink()
    with pytest.warns(hw.HaltwiseWarning, match="no small reranker among the students"):
        fit()
    assert made == [Overlap]
