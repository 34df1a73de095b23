import json

import pytest

from haltwise.data.samples import Tags
from haltwise.data.sources import read_samples
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning

pytestmark = pytest.mark.filterwarnings("error::haltwise.HaltwiseWarning")
SENTENCES = [
    [("Ines", "NNP", "B-PER"), ("flew", "VBD", "O"), ("to", "TO", "O"), ("Porto", "NNP", "B-LOC")],
    [("#kites", "NN", "O"), ("#", "SYM", "O"), ("rock", "VBP", "O")],
]
TEXTS = ["Ines flew to Porto", "#kites # rock"]
TAGS = [("B-PER", "O", "O", "B-LOC"), ("O", "O", "O")]
TYPES = [("PER", "O", "O", "LOC"), ("O", "O", "O")]
PARTS = [("NNP", "VBD", "TO", "NNP"), ("NN", "SYM", "VBP")]


def conll(line, above=""):
    return "\n".join(
        above
        + "".join(
            line.format(at=at, word=word, part=part, tag=tag, type=tag.removeprefix("B-")) + "\n"
            for at, (word, part, tag) in enumerate(sentence, 1)
        )
        for sentence in SENTENCES
    )


@pytest.mark.parametrize(
    ("name", "content", "options", "labels"),
    [
        ("a.iob2", conll("{at}\t{word}\t{tag}\t-\tme", "# sent_id = 7\n# text = a; b, c\n"), {}, TAGS),
        ("a.txt", conll("{word} {tag} {part}"), {}, TAGS),
        ("a.txt", conll("{word} {part} B-NP {tag}"), {}, TAGS),
        ("a.txt", conll("{word} {part} {tag}"), {"label": 2}, PARTS),
        ("a.tsv", conll("{at}\t{word}\t{tag}\tO"), {"label": 3}, TAGS),
        ("a.tsv", "form\tgold\tguess\n" + conll("{word}\t{tag}\tO"), {"label": "Gold"}, TAGS),
        ("a.txt", conll("{part} {word} {tag}"), {"text": 2}, TAGS),
        ("a.txt", conll("{word} {tag}"), {"text": "tokens", "label": "ner_tags"}, TAGS),
        ("a.csv", "Kites, week 7\n\nWord,Tag\n" + conll("{word},{tag}"), {}, TAGS),
        ("a.txt", conll("{word}\t{type}"), {}, TYPES),
        ("a.conll", conll("{word}\t{type}\t{part}"), {"output": "tokens"}, TYPES),
        ("a.conll", conll("{word}\t{part}"), {}, PARTS),
    ],
)
def test_tags_in_any_column_with_or_without_prefixes(save, name, content, options, labels):
    samples = read_samples(save(content, name), labels="optional", **options)
    assert (samples.items, samples.labels, type(samples.labels[0])) == (TEXTS, labels, Tags)


def test_the_middle_of_an_entity_may_be_tagged_m(save):
    samples = read_samples(save("东 B-LOC\n方 M-LOC\n港 E-LOC\n大 O\n\n好 O\n", "a.txt"), labels="expected")
    assert samples.labels == [("B-LOC", "M-LOC", "E-LOC", "O"), ("O",)]


def test_the_choice_between_two_columns_of_tags_is_said(save):
    with pytest.warns(HaltwiseWarning, match=r"columns \[2, 3\] .* --label"):
        assert read_samples(save(conll("{word} O {tag}"), "a.txt"), labels="expected").labels == TAGS


@pytest.mark.parametrize("first", ["Rui B_PER", "Rui", "Rui PER\n", "#rui b-per", "Rui 0"])
def test_a_first_line_with_a_bad_tag_is_refused(save, first):
    with pytest.raises(HaltwiseError, match="on line 1 "):
        read_samples(save(f"{first}\n" + conll("{word} {tag}"), "a.conll"), labels="expected")


def test_a_column_that_is_not_there_is_refused(save):
    with pytest.raises(HaltwiseError, match="from 1 to 2, but got '3'"):
        read_samples(save(conll("{word} {tag}"), "a.conll"), labels="expected", label=3)


@pytest.mark.parametrize(
    "content", ["text,label\nkite,O\nwind,O\nshop,C\n", "text,label\nmy kite,O\n\nno wind,O\nhi,C\n"]
)
def test_a_class_may_be_called_o(save, content):
    assert read_samples(save(content), labels="expected").labels == ["O", "O", "C"]


def test_lists_of_tags_are_found_under_any_name(save):
    rows = [
        {"tokens": text.split(), "pos": pos, "bio": tags} for text, pos, tags in zip(TEXTS, PARTS, TAGS, strict=True)
    ]
    path = save("\n".join(map(json.dumps, rows)), "a.jsonl")
    assert read_samples(path, labels="optional").labels == TAGS
    assert read_samples(path, labels="optional", label="pos").labels == PARTS


@pytest.mark.parametrize("options", [{}, {"output": "single-label", "text": 1, "label": "label"}])
@pytest.mark.parametrize(("name", "end"), [("sentence", ""), ("sentence", "\n\n"), ("text", "\n\n")])
@pytest.mark.parametrize("classes", ["OX", "OOOOOOOOOX"])
def test_texts_without_spaces_in_a_class_called_o_are_a_table(save, options, name, end, classes):
    labels = list(classes * 4)
    texts = [f"风筝飞了{at}次" for at in range(len(labels))]
    path = save(f"{name}\tlabel\n" + "\n".join(map("{}\t{}".format, texts, labels)) + end, "a.tsv")
    samples = read_samples(path, labels="expected", **options)
    assert (samples.items, samples.labels) == (texts, labels)
    assert read_samples(path, labels="ignored", **options).items == texts
