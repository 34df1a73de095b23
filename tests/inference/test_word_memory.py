from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from haltwise.inference.tokenising import PARTS, Backend

TOKENS = ["[UNK]", "[CLS]", "[SEP]", "card", "Card", "##s", "a", "##a", "e", "##e", "é", "\u03c3", "##ς", "中", "."]
#: With white space that the normaliser keeps, turns into a space or deletes, and an accent that follows its letter.
PIECES = [*TOKENS, *" \t\n\x1c\x85\xa0\u200b\u0301\0Σ文s", "  ", "<new>", "ae" * 60]
TEXTS = st.lists(st.sampled_from(PIECES) | st.just(" ") | st.text(max_size=2), max_size=20).map("".join)


def bert(lowercase=True, side="right", limit=9):
    tokenizer = Tokenizer(models.WordPiece({token: at for at, token in enumerate(TOKENS)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(TOKENS[:3])
    tokenizer.add_tokens([AddedToken("<new>", single_word=True, lstrip=True)])
    tokenizer.enable_truncation(limit, direction=side)
    return tokenizer


def assert_same(backend, texts):
    encodings = backend.backend.encode_batch(texts)
    expected = {name: [getattr(each, part) for each in encodings] for name, part in PARTS.items()}
    assert backend([(text,) if isinstance(text, str) else text for text in texts]) == expected


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXTS, max_size=4), st.booleans(), st.sampled_from(["left", "right"]), st.integers(3, 30))
def test_remembered_words_give_the_tokenizer_s_own_inputs(texts, lowercase, side, limit):
    backend = Backend(bert(lowercase, side, limit), list(PARTS))
    assert backend.memory
    assert_same(backend, texts[:2])
    assert_same(backend, texts)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(TEXTS, TEXTS), max_size=3), st.sampled_from(["left", "right"]), st.integers(5, 30))
def test_pairs_get_the_tokenizer_s_own_inputs_whether_or_not_they_are_cut(pairs, side, limit):
    backend = Backend(bert(side=side, limit=limit), list(PARTS))
    assert_same(backend, pairs)
    assert backend.memory.known or not pairs


@pytest.mark.parametrize("splits", [False, True])
def test_new_words_are_tokenised_together_unless_the_closing_token_is_not_matched(splits):
    tokenizer = bert(limit=60)
    tokenizer.encode_special_tokens = splits
    backend = Backend(tokenizer, list(PARTS))
    backend.memory.backend = spy = Mock(wraps=tokenizer)
    assert_same(backend, ["a cards", "Card."])
    assert [len(call.args[0]) for call in spy.encode_batch_fast.call_args_list] == [1, 3][: 1 + splits]


def test_texts_without_spaces_are_tokenised_once():
    backend = Backend(bert(limit=30), list(PARTS))
    backend.memory.backend = spy = Mock(wraps=backend.backend)
    assert_same(backend, ["中" * length for length in range(5, 40)])
    spy.encode_batch_fast.assert_called_once()


def test_of_a_batch_only_the_pairs_that_are_too_long_are_tokenised_again():
    backend = Backend(bert(), list(PARTS))
    pairs = [("a", "card"), ("a card", "a card a card a card"), ("card", "a")]
    assert_same(backend, pairs)
    backend.memory.backend = spy = Mock(wraps=backend.backend)
    assert_same(backend, pairs)
    spy.encode_batch_fast.assert_called_once_with([pairs[1]])


def test_with_another_layout_of_pairs_single_texts_are_still_remembered():
    tokenizer = bert()
    tokenizer.post_processor = processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1))
    backend = Backend(tokenizer, list(PARTS))
    assert_same(backend, [("a", "card")])
    assert not backend.memory.known
    assert_same(backend, ["a card"])
    assert backend.memory.known


def test_the_memory_is_emptied_when_it_is_full(monkeypatch):
    monkeypatch.setattr("haltwise.inference.word_memory.MOST_CHARACTERS", 10)
    backend = Backend(bert(), list(PARTS))
    assert_same(backend, ["a card"])
    assert backend.memory.known.keys() == {"a", "card"}
    assert_same(backend, ["a card and other cards"])
    assert not backend.memory.known


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["a card"]),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Replace("a card", "e")),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Punctuation()),
        lambda tokenizer: setattr(tokenizer, "post_processor", processors.TemplateProcessing("$A:1")),
        lambda tokenizer: tokenizer.no_truncation(),
    ],
)
def test_any_other_tokenizer_gets_whole_texts(change):
    tokenizer = bert()
    change(tokenizer)
    backend = Backend(tokenizer, list(PARTS))
    assert not backend.memory
    assert_same(backend, ["a card. A card"])
