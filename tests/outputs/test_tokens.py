import json

import fitting
import listing
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities

import haltwise as hw
from haltwise.inference.decoding import Result
from haltwise.inference.entities import EntityDecoder, Windows, marks_of, spans_in
from haltwise.inference.predictor import Predictor
from haltwise.inference.ragged import Ragged
from haltwise.outputs.base import Family, OwnHead
from haltwise.outputs.tokens import Tokens

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
BIOES = ["O", *(f"{prefix}-{name}" for name in "XY" for prefix in "BIES")]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "new", "york", "##er", "##s", ",", "-", "cafe"]
TEXTS = ["New Yorkers, a-b", "a café ☃ b  yorks", "", "  ", "b"]


def word_pieces():
    return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(PIECES)})


def byte_pairs():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS * 3, 280, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    model = json.loads(trained.to_str())["model"]
    return transformers.RobertaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))


def output_of(tags, max_length=64):
    output = Tokens(tags, own=True)
    output.use(Windows(word_pieces(), max_length))
    return output


def certain(output, rows):
    tags = torch.tensor([output.decoder.tags.index(tag) for row in rows for tag in row])
    return Ragged.of_rows([[len(row)] for row in rows]).holding(torch.eye(output.decoder.width)[tags])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.sampled_from(BIOES), min_size=1, max_size=8), min_size=1, max_size=3))
def test_any_tags_valid_or_not_give_the_entities_of_seqeval(rows):
    types = {"O": 0, "X": 1, "Y": 2}
    layout = Ragged.of_rows([[len(row)] for row in rows])
    spans = spans_in(layout.holding(marks_of([tag for row in rows for tag in row], types)))
    expected = [
        (start + first, start + last, types[name])
        for row, start in zip(rows, layout.starts, strict=False)
        for name, first, last in get_entities(row)
    ]
    assert list(zip(*spans, strict=True)) == expected


def test_f1_is_that_of_seqeval_whatever_the_scheme_of_the_labels():
    output = output_of(["O", "B-X", "I-X", "B-Y", "I-Y"])
    given = [["B-X", "I-X", "B-X", "O", "B-Y"], ["O", "O"], ["I-Y", "I-Y", "O"]]
    bio = [["B-X", "I-X", "B-X", "O", "O"], ["O", "O"], ["B-Y", "O", "B-X"]]
    iob1 = [["I-X", "I-X", "B-X", "O", "O"], ["O", "O"], ["I-Y", "O", "I-X"]]
    bioes = [["B-X", "E-X", "S-X", "O", "O"], ["O", "O"], ["S-Y", "O", "S-X"]]
    texts = [" ".join("a" * len(row)) for row in bio]
    for labels in (bio, iob1, bioes):
        targets = output.targets(list(map(tuple, labels)), texts)
        assert (1 - output.errors(certain(output, given), targets)).tolist() == pytest.approx([0.8, 1, 0])
        assert output.figures(certain(output, given), targets)["corpus_f1"] == pytest.approx(f1_score(bio, given))


def test_an_m_tag_goes_on_with_its_entity_in_the_labels_and_in_the_model_s_answers():
    output = output_of(["O", "B-X", "M-X", "E-X"])
    tags = ("B-X", "M-X", "M-X", "E-X", "O")
    targets = output.targets([tags], ["a b a b a"])
    assert list(zip(*spans_in(targets.numpy()), strict=True)) == [(0, 3, 1)]
    assert output.errors(certain(output, [tags]), targets).item() == 0


def test_a_word_that_the_tokenizer_splits_is_one_entity():
    output = output_of(["O", "B-X", "I-X"])
    targets = output.targets([("B-X", "B-X", "O")], ["a-b yorkers b"])
    assert output.errors(certain(output, [["B-X", "I-X", "I-X", "B-X", "O"]]), targets).item() == 0


def test_tags_that_do_not_fit_the_words_are_refused_and_strays_are_named():
    output = output_of(["O", "B-X", "I-X"])
    with pytest.raises(hw.HaltwiseError, match="for each of the 2 words"):
        output.targets([("O",)], ["a b"])
    with pytest.warns(hw.HaltwiseWarning, match="follows no tag of its type"):
        output.targets([("B-X", "O", "I-X")], ["a b a"])
    with pytest.raises(hw.HaltwiseError, match="Write the tags' names"):
        Tokens.of([("0", "1")], None)
    assert not Tokens.of([("O", "B-Z")], OwnHead(torch.zeros(1, 3), ["O", "B-X", "I-X"])).own


@pytest.mark.parametrize("tags", [("B", "I", "O"), ("B_X", "I_X", "O"), ("X-B", "X-I", "O")])
def test_prefixes_that_would_pass_for_types_are_refused(tags):
    with pytest.raises(hw.HaltwiseError, match="a prefix, a hyphen and a type"):
        Tokens.of([tags], None)


def test_tags_without_prefixes_make_an_entity_of_each_run():
    output = Tokens.of([("X", "X", "O", "Y")], None)
    output.use(Windows(word_pieces(), 64))
    targets = output.targets([("X", "X", "O", "Y")], ["a b a b"])
    assert output.errors(certain(output, [["B-X", "I-X", "O", "B-Y"]]), targets).item() == 0


@pytest.mark.parametrize("copies", [2, 30])
def test_tags_that_are_numbered_in_another_order_are_refused(copies):
    output = output_of(["O", "B-X", "I-X", "B-Y", "I-Y"])
    texts = ["a-b b a a"] * copies
    logits = certain(output, [["B-X", "I-X", "I-X", "O", "O", "B-Y"]] * copies)
    assert output.check_reference(logits, [("1", "0", "0", "3")] * copies, texts) == []
    with pytest.raises(hw.HaltwiseError, match=r"order differs.* 1 for B-Y, not B-X; 3 for B-X, not B-Y"):
        output.check_reference(logits, [("3", "0", "0", "1")] * copies, texts)
    for weak in (["O"] * 6, ["B-X", "I-X", "I-X", "O", "O", "B-X"]):
        doubts = output.check_reference(certain(output, [weak] * copies), [("1", "0", "0", "3")] * copies, texts)
        assert bool(doubts) == ("B-X" not in weak)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("make_tokenizer", [word_pieces, byte_pairs])
def test_entities_are_those_of_the_pipeline(make_tokenizer):
    tokenizer = make_tokenizer()
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=300, id2label=dict(enumerate(listing.TAGS)), initializer_range=1.0, **sizes
    )
    model = transformers.BertForTokenClassification(config).eval().requires_grad_(False)

    def run(inputs):
        logits = model(torch.tensor(inputs["input_ids"]), torch.tensor(inputs["attention_mask"])).logits.numpy()
        return Result(logits, np.zeros(len(logits), int), np.ones(len(logits)))

    found = Predictor(Windows(tokenizer, 64), run, EntityDecoder(listing.TAGS), 2).predict(TEXTS).entities
    pipeline = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="first", device="cpu")
    for text, ours in zip(TEXTS, found, strict=True):
        theirs = pipeline(text) if text else []
        assert ours == [each | {"score": pytest.approx(float(each["score"]), abs=1e-4)} for each in theirs]
    assert sum(map(len, found)) > 3


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.sampled_from(["a", "new york", "new yorkers"]), max_size=30), st.integers(5, 12))
def test_a_long_text_loses_no_entity(phrases, max_length):
    tag_of = np.zeros(len(PIECES), int)
    tag_of[[PIECES.index("new"), PIECES.index("york")]] = 1, 2

    def run(inputs):
        assert inputs["input_ids"].shape[1] <= max_length
        rows = len(inputs["input_ids"])
        return Result(np.eye(3, dtype=np.float32)[tag_of[inputs["input_ids"]]], np.zeros(rows, int), np.ones(rows))

    text = " ".join(phrases)
    predictor = Predictor(Windows(word_pieces(), max_length), run, EntityDecoder(["O", "B-X", "I-X"]), 4)
    [found] = predictor.predict([text]).entities
    assert [text[each["start"] : each["end"]] for each in found] == [each for each in phrases if each != "a"]


def test_with_the_exits_off_a_fitted_tagger_is_the_pipeline(tagger):
    texts = [" ".join(row["tokens"]) for row in listing.tagged(12, seed=1, longest=20)]
    theirs = transformers.pipeline("ner", tagger.model.backbone.source.name, aggregation_strategy="first")(texts)
    expected = [[each | {"score": pytest.approx(float(each["score"]), abs=1e-4)} for each in row] for row in theirs]
    assert tagger.predict([*texts, ""], full=True).entities == [*expected, []]
    assert tagger.predict([""]).entities == [[]]


def test_what_is_certified_is_what_is_served_also_where_windows_leave_apart(tagger):
    rows = [row for row in listing.tagged(100, seed=2) if len(row["tokens"]) == 40]
    output = tagger.model.output
    kept = [0, tagger.model.reference]
    reference = tagger.predict(rows, full=True).output
    logits = [fitting.with_rule(tagger, hw.policies.Fixed(), [t]).predict(rows).output for t in kept]
    trace = output.trace(logits, reference, None, [0.5, 1.0])
    family = Family.of_prices(output.policies(1)[0], trace)
    policy = family.policy(float(family.scores[:, 0].mean()))
    result = fitting.with_rule(tagger, policy, kept).predict(rows)
    assert any(len(set(result.exits[text].tolist())) > 1 for text in range(len(rows)))
    exits = trace.replay(policy)
    assert torch.equal(exits[reference.rows], result.exits.values)
    torch.testing.assert_close(trace.loss_at(exits), output.losses(result.output, reference, None))


def test_a_new_head_learns_from_a_conll_file_and_is_certified_by_type(bert, tmp_path):
    sentences = ["".join(map("{}\t{}\n".format, row["tokens"], row["ner_tags"])) for row in listing.tagged(200)]
    (tmp_path / "train.txt").write_text("\n".join(sentences))
    fitted = hw.fit(bert, tmp_path / "train.txt", tolerance=0.3, per_class=True)
    [[entity]] = fitted.predict(["my debt please"]).entities
    assert (entity["entity_group"], entity["word"], entity["start"], entity["end"]) == ("loans", "debt", 3, 7)
    assert fitted.record.calibration.classes.names == ["cards", "loans"]
    rule = fitting.with_rule(fitted, hw.policies.Fixed(0))
    figures = hw.evaluate(rule, listing.tagged(30, seed=1), report=tmp_path / "report.html")
    assert figures["quality"]["corpus_f1"] > 0.9
    assert "F1 by type of entity" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_tagger_is_certified_in_int8_and_its_file_finds_the_reference_s_entities(bert, tmp_path):
    fitted = hw.fit(bert, listing.tagged(200), output="tokens", tolerance=0.3)
    facts = hw.export(fitted, tmp_path / "tagger.onnx", int8=True, calibration=listing.tagged(150, seed=1))
    assert facts["precision"] == "int8"
    [[entity]] = hw.load(tmp_path / "tagger.onnx").predict(["my debt please"]).entities
    assert (entity["entity_group"], entity["word"]) == ("loans", "debt")
