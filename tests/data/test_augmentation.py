import random
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.data.augmentation import augmented, rewritten

SENTENCES = st.lists(st.sampled_from(["my", "card", "is", "lost"]), min_size=1, max_size=9).map(" ".join)


@settings(derandomize=True, deadline=None)
@given(st.lists(SENTENCES, min_size=1, max_size=4), st.integers(0, 99))
def test_a_new_text_is_made_of_the_given_words_and_is_never_empty(texts, seed):
    words = augmented(texts, random.Random(seed)).split()
    assert words
    assert {*words} <= {*" ".join(texts).split()}


def test_a_pair_keeps_one_side_and_a_script_without_spaces_gains_none():
    pairs = [("我的卡丢了怎么办", "请挂失这张卡"), ("贷款利率是多少", "请查看官网")]
    chance = random.Random(0)
    made = {augmented(pairs, chance) for _ in range(50)}
    assert len(made) > 20
    assert all(" " not in first + second for first, second in made)
    assert all(any(first == a or second == b for a, b in pairs) for first, second in made)


def test_one_huge_text_is_not_the_source_of_most_edits():
    texts = ["my card is lost again"] * 99 + ["spam " * 20_000]
    assert sum("spam" in text for text in rewritten(texts, random.Random(0))) < 10


def test_rewritten_texts_come_mostly_from_long_ones_and_keep_their_order():
    texts = [" ".join([f"{row:03}"] * (30 if row % 2 else 1)) for row in range(200)]
    made = [text.split() for text in rewritten(texts, random.Random(0))]
    assert len(made) == len(texts)
    assert sum(len(words) > 10 for words in made) > 170
    unmixed = [words[0] for words in made if len({*words}) == 1 and len(words) > 10]
    assert len(unmixed) > 50
    assert sum(first > second for first, second in pairwise(unmixed)) < 5
