import fitting
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.inference.preprocessing import (
    POOL_TOKENS,
    SPARE_SHARE,
    SPARE_TOKENS,
    TextPreprocessor,
    in_pools,
    of_like_length,
)


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(0, 512), max_size=300), st.integers(1, 256), st.integers(0, 100))
def test_every_row_is_in_one_batch_that_wastes_little(lengths, size, spare):
    batches = list(of_like_length(lengths, size, spare))
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    for rows in batches:
        own = [lengths[row] for row in rows]
        assert 0 < len(rows) <= size
        assert len(own) * max(own) - sum(own) <= max(spare, SPARE_SHARE * sum(own))


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.integers(0, 2 * POOL_TOKENS) | st.integers(0, 512), max_size=300))
def test_every_row_is_in_one_pool_of_bounded_size(lengths):
    pools = list(in_pools(lengths))
    assert sorted(row for rows in pools for row in rows) == list(range(len(lengths)))
    assert all(len(rows) == 1 or len(rows) * max(lengths[row] for row in rows) <= POOL_TOKENS for rows in pools)


def test_rows_without_tokens_are_never_padded_to_other_rows():
    assert list(in_pools([0, 1, 0])) == list(of_like_length([0, 1, 0], 32, 100)) == [[0, 2], [1]]


def test_rows_of_one_length_fill_their_batches():
    assert list(map(len, of_like_length([40] * 70, 32, 0))) == [32, 32, 6]


@pytest.mark.parametrize("size", [32, 256])
def test_a_pool_of_mixed_lengths_is_not_padded_to_its_longest(bert, size):
    from transformers import AutoTokenizer

    texts = [" ".join([fitting.FILLER[0]] * (8 + row % 71)) for row in range(250)]
    preprocessor = TextPreprocessor(AutoTokenizer.from_pretrained(bert), 128)
    masks = [inputs["attention_mask"] for _, inputs in preprocessor.served(texts, size)]
    real = sum(mask.sum() for mask in masks)
    assert sum(mask.size for mask in masks) <= (1 + SPARE_SHARE) * real + SPARE_TOKENS * len(masks) < 1.3 * real
