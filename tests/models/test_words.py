"""A tagger's words end where BERT's would, whatever its tokenizer, and a word that the data give is one word."""

import json
import string

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.inference.decoding import Result
from haltwise.inference.entities import EntityDecoder, GivenWords, Windows
from haltwise.inference.predictor import Predictor
from haltwise.outputs.base import as_tensors
from haltwise.outputs.tokens import Tokens

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
PARTS = ["Lima", "to", "Zoë", "(", ")", ",", "-", "“", " ", "  ", "\n", "\t", "南", "京", "。", "7"]
TAGS = ["O", "B-X", "I-X", "S-Y"]


def sentence_pieces():
    pieces = ["▁", "▁to", "Lima", "▁Lima", "西安", *string.ascii_letters, *"ë(),-“南京。7我在"]
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in [*specials, *pieces]])


def byte_pairs():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(["Lima to Lima"] * 3, 280, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    model = json.loads(trained.to_str())["model"]
    return transformers.RobertaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))


def word_pieces():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", ".", "##a", "\u1112", "##\u1161"]
    return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})


@pytest.fixture(scope="module", params=[sentence_pieces, byte_pairs])
def windows(request):
    return Windows(request.param(), 16, bert_words=True)


def tagging(windows, known):
    """A tagger that gives each token of `known` its tag, and any other O."""
    table = np.zeros(len(windows.tokenizer), int)
    for token, index in windows.tokenizer.get_vocab().items():
        table[index] = TAGS.index(known.get(token.lstrip("▁Ġ"), "O"))

    def run(inputs):
        ids = inputs["input_ids"]
        return Result(9 * np.eye(4, dtype=np.float32)[table[ids]], np.zeros(len(ids), int), np.ones(len(ids)))

    return Predictor(windows, run, EntityDecoder(TAGS), 4)


def found(predictor, text):
    [entities] = predictor.predict([text]).entities
    assert all(each["word"] == text[each["start"] : each["end"]] for each in entities)
    return [each["word"] for each in entities]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PARTS), max_size=14).map("".join))
def test_words_are_those_of_bert(windows, text):
    normalised = tokenizers.normalizers.BertNormalizer(lowercase=False, strip_accents=False).normalize_str(text)
    expected = [word for word, _ in tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str(normalised)]
    [words] = windows.prepared([text])
    assert [text[start:end] for start, end in words.spans] == expected
    assert sum(len(window.words) for window in words.windows) == len(expected)


def test_names_beside_punctuation_and_line_breaks_are_found(windows):
    assert found(tagging(windows, {"Lima": "B-X"}), "to (Lima), to\nLima\nto “Lima-Lima。") == ["Lima"] * 4


def test_names_in_chinese_are_found_also_at_the_start():
    predictor = tagging(Windows(sentence_pieces(), 16, bert_words=True), {"西安": "B-X", "南": "B-X", "京": "I-X"})
    assert found(predictor, "西安我在南京。") == ["西安", "南京"]


def test_korean_words_stay_apart_though_their_letters_are_decomposed():
    [words] = Windows(word_pieces(), 16, bert_words=True).prepared(["하 하"])
    assert words.spans == [(0, 1), (2, 3)]


def test_a_model_of_an_earlier_format_keeps_the_words_that_it_was_certified_on(tmp_path):
    fitted = Windows(sentence_pieces(), 16, bert_words=True)
    fitted.write(tmp_path)
    options = {name: value for name, value in fitted.settings().items() if name != "kind"}
    assert len(Windows.read(tmp_path, options).prepared(["to(Lima)"])[0].words) == 4
    del options["bert_words"]
    assert len(Windows.read(tmp_path, options).prepared(["to(Lima)"])[0].words) == 1


def test_a_given_word_has_the_tag_of_its_first_token():
    windows = Windows(word_pieces(), 8, bert_words=True)
    predictor = tagging(windows, {"a": "B-X", "b": "S-Y"})
    text = "a.c.b. c.a b.c"
    assert found(predictor, text) == ["a", "b", "a", "b"]
    assert found(predictor, GivenWords(text)) == ["a.c.b.", "b.c"]
    output = Tokens(TAGS, own=True)
    output.use(windows)
    logits = as_tensors(predictor.predict([text]).output)
    assert output.errors(logits, output.targets([("B-X", "O", "B-Y")], [text])).item() == 0
    assert output.errors(logits, output.targets([("B-X", "B-X", "B-Y")], [text])).item() == pytest.approx(0.2)


def test_a_fit_ends_words_as_bert_does_and_its_entities_are_whole_given_words(tagger):
    assert tagger.preprocessor.settings()["bert_words"]
    words = ["card.loan", "my-pin", "debt", "rate,a,lost"] * 3
    [entities] = tagger.predict([{"tokens": words}], full=True).entities
    assert entities
    assert {word for each in entities for word in each["word"].split()} <= set(words)
