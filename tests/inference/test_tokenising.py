import sys

import pytest
import transformers

from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.inference.tokenising import Tokenising

TEXTS = [("my card is lost",), ("",), ("hello [SEP] thanks " * 9,)]
PAIRS = [("my card", "a loan " * 9), ("", "hello")]


def called(tokenizer, rows, limit):
    sides = map(list, zip(*rows, strict=True))
    return dict(tokenizer(*sides, truncation=True, max_length=limit, return_attention_mask=True))


@pytest.mark.parametrize("rows", [TEXTS, PAIRS])
def test_only_the_first_call_goes_through_transformers(bert, rows, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    expected = called(tokenizer, rows, 8)
    tokenising = Tokenising(tokenizer)
    assert tokenising(rows, 8) == expected
    monkeypatch.delattr("haltwise.inference.tokenising.through_wrapper")
    assert tokenising(rows, 8) == expected


@pytest.mark.parametrize(
    "disturb",
    [
        lambda tokenizer: tokenizer(["hello", "my card"], padding="max_length", max_length=30),
        lambda tokenizer: tokenizer("hello", truncation=True, max_length=4),
        lambda tokenizer: setattr(tokenizer, "truncation_side", "left"),
        lambda tokenizer: setattr(tokenizer, "split_special_tokens", True),
        lambda tokenizer: setattr(tokenizer, "model_input_names", ["input_ids"]),
    ],
)
def test_other_uses_of_the_tokenizer_change_nothing_that_its_own_call_would_not(bert, disturb):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    tokenising = Tokenising(tokenizer)
    tokenising(TEXTS, 8)
    disturb(tokenizer)
    assert tokenising(TEXTS, 8) == tokenising(TEXTS, 8) == called(tokenizer, TEXTS, 8)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_call_in_another_thread_changes_no_tokens_wherever_it_falls(bert, is_first):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    texts = ["my card is lost", "", "hello thanks " * 900]
    expected = called(tokenizer, [(text,) for text in texts], 8)["input_ids"]
    preprocessor = TextPreprocessor(tokenizer, 8)
    preprocessor.has_warned = True
    if not is_first:
        next(preprocessor.batches(texts, 1))

    def interrupt(frame, event, argument):
        """Do what another thread's call does, before each call that haltwise or transformers makes."""
        tokenizer.backend_tokenizer.enable_truncation(5, stride=2)
        tokenizer.backend_tokenizer.enable_padding(length=30)

    sys.setprofile(interrupt)
    try:
        found = [inputs["input_ids"][0].tolist() for _, inputs in preprocessor.batches(texts, 1)]
        sizes = [size.tokens for size in preprocessor.sizes(texts[:2])]
    finally:
        sys.setprofile(None)
    assert (found, sizes) == (expected, [(4,), (0,)])


def test_a_tokenizer_with_a_call_of_its_own_is_always_called(bert):
    class Greeting(type(transformers.AutoTokenizer.from_pretrained(bert))):
        def __call__(self, texts, **options):
            return super().__call__([f"hello {text}" for text in texts], **options)

    tokenizer = Greeting.from_pretrained(bert)
    tokenising = Tokenising(tokenizer)
    assert tokenising(TEXTS, 8) == tokenising(TEXTS, 8) == called(tokenizer, TEXTS, 8)
