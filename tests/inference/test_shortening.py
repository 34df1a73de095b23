"""A long text gives the tokens that its own tokenizer gives, at a cost that does not grow with its length."""

import random
import warnings

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.inference.errors import HaltwiseWarning
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.inference.ranking import Candidates, Query
from haltwise.inference.standalone import preprocessor_of

WORDS = ["rain", "lamps", "unloaded", "Café", "1234567", "a", ",", "...", "\n", "   ", "北京", "🙂", "x" * 130]
LIMIT = 24


def text(words, seed=0):
    chance = random.Random(seed)
    return "".join(word + chance.choice(["", " ", " "]) for word in chance.choices(WORDS, k=words))


def trained(kind, side="right"):
    makers = {
        "pieces": tokenizers.BertWordPieceTokenizer,
        "bytes": tokenizers.ByteLevelBPETokenizer,
        "unigram": tokenizers.SentencePieceUnigramTokenizer,
    }
    maker = makers[kind]()
    options = {"unk_token": "[UNK]"} if kind == "unigram" else {}
    maker.train_from_iterator(
        [text(300)], vocab_size=300, special_tokens=["[PAD]", "[UNK]", "[SEP]"], show_progress=False, **options
    )
    backend = tokenizers.Tokenizer.from_str(maker.to_str())
    # Three special tokens leave an odd number for a pair.
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="[SEP] $A [SEP]", pair="[SEP] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[SEP]", 2)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    tokenizer.truncation_side = side
    return tokenizer


def ids(preprocessor, item):
    return preprocessor.alone(item)["input_ids"][0].tolist()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["pieces", "bytes", "unigram"])
def test_the_tokens_are_those_of_the_whole_text(kind, side):
    tokenizer = trained(kind, side)
    preprocessor = TextPreprocessor(tokenizer, LIMIT)
    lengths = st.sampled_from([0, 1, 3, 60, 150, 151, 400])

    @settings(derandomize=True, deadline=None, max_examples=25)
    @given(st.lists(st.tuples(lengths, st.integers(0, 3), st.sampled_from([0, 0, 5000])), min_size=1, max_size=2))
    def check(sides):
        texts = [" " * (spaces * (kind == "pieces")) + text(words, seed) for words, seed, spaces in sides]
        [expected] = tokenizer(*([each] for each in texts), truncation=True, max_length=LIMIT)["input_ids"]
        assert ids(preprocessor, texts[0] if len(texts) == 1 else tuple(texts)) == expected

    check()


@pytest.mark.parametrize("words", [(700, 699), (699, 700), (700, 700)])
def test_the_odd_token_goes_to_the_text_with_more_tokens_and_not_more_characters(words):
    tokenizer = trained("pieces")
    pair = ("a " * words[0], "rain     " * words[1])
    assert (
        ids(TextPreprocessor(tokenizer, LIMIT), pair) == tokenizer(*pair, truncation=True, max_length=LIMIT).input_ids
    )


def test_little_of_a_huge_text_is_tokenised():
    preprocessor = TextPreprocessor(trained("pieces"), LIMIT)
    shortener = preprocessor._shortener("right")
    huge = "rain lamps " * 500_000
    for texts in ([huge], [huge, "a"], [huge, huge + "a"]):
        assert max(map(len, shortener.shortened(texts, LIMIT))) < 4000
    assert sum(size for _, size in shortener.seen) < len(huge) / 4


def test_a_text_that_fits_exactly_is_not_over_the_limit():
    preprocessor = TextPreprocessor(trained("pieces"), LIMIT)
    sizes = preprocessor.sizes(["a " * 22, "a " * 23, ("a " * 20, "a"), ("a " * 20, "a a")])
    assert [size.total for size in sizes] == [LIMIT, LIMIT + 1, LIMIT, LIMIT + 1]


def test_an_exported_tokenizer_cuts_on_its_own_side(tmp_path):
    preprocessor = TextPreprocessor(trained("pieces", "left"), LIMIT)
    preprocessor.write(tmp_path)
    long = "rain " * 40 + "lamps " * 40
    expected = preprocessor.tokenizer("lamps " * 22).input_ids
    for standalone in (True, False):
        facts = {"preprocessing": preprocessor.settings(), "standalone": standalone}
        read = preprocessor_of(facts, tmp_path, ["input_ids"])
        assert (read._tokenize([long])["input_ids"], read.cut_side) == ([expected], "left")


def test_that_texts_are_cut_is_said_once():
    preprocessor = TextPreprocessor(trained("pieces"), LIMIT)
    with warnings.catch_warnings(record=True, action="always", category=HaltwiseWarning) as said:
        for texts in (["a"], ["a", "a " * 30], ["a " * 40] * 3):
            list(preprocessor.batches(texts, 8))
    assert [str(each.message)[:12] for each in said] == ["1 of 2 texts"]


def test_a_third_of_the_texts_being_cut_is_a_caveat():
    tokenizer = trained("pieces", "left")
    long, exact = "a " * 23, "a " * 22
    assert TextPreprocessor(tokenizer, LIMIT).caveats([long, exact, exact, exact]) == ()
    [caveat] = TextPreprocessor(tokenizer, LIMIT).caveats([long, "a", "a"])
    assert "over 24 tokens, and only their end is read" in caveat
    assert Candidates(tokenizer, LIMIT).caveats([Query("a", (long, "a")), Query("a", ())]) == (caveat,)
