import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.data.sources import read_samples, stream_samples
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning

WORDS = ["card", "lost", "café", "€5", "don\u2019t", "“so”", "Größe", "señor", "São", "…", "½", "ÉTÉ"]
PLAIN = "text\n" + "where is my card\n" * 20_000
OTHER = {"cp1250": "zgubiłem kartę", "cp1257": "pazaudēju karti"}
SCRIPTS = {"cp1251": "где моя посылка", "gbk": "我的包裹在哪里", "shift_jis": "カードをなくしました、どこ"}


@pytest.mark.filterwarnings("ignore:.*as Windows-1252")
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    texts=st.lists(st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join), min_size=1, max_size=20),
    encoding=st.sampled_from(
        ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
    ),
)
def test_the_usual_encodings_are_detected(tmp_path_factory, texts, encoding):
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    path.write_text("\n".join(["text", *texts]), encoding)
    assert read_samples(path, labels="ignored").items == texts


@pytest.mark.filterwarnings("ignore:.*as Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_be_on_the_last_line(save, encoding):
    assert read_samples(save((PLAIN + "café").encode(encoding), "a.txt"), labels="ignored").items[-1] == "café"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", OTHER)
def test_another_latin_code_page_is_shown_as_read_until_it_is_named(save, encoding):
    path = save(("text\n" + "where is my card\n" * 100 + OTHER[encoding]).encode(encoding))
    with pytest.warns(HaltwiseWarning, match="--encoding") as caught:
        garbled = read_samples(path, labels="ignored").items[-1]
    assert repr(garbled) in str(caught[0].message)
    assert read_samples(path, labels="ignored", encoding=encoding).items[-1] == OTHER[encoding]
    assert next(stream_samples(path, 200, encoding=encoding)).items[-1] == OTHER[encoding]


@pytest.mark.parametrize("encoding", SCRIPTS)
@pytest.mark.parametrize("rows", [1, 100])
def test_another_script_is_refused_until_its_encoding_is_named(save, encoding, rows):
    path = save(("text" + f"\n{SCRIPTS[encoding]}" * rows).encode(encoding))
    with pytest.raises(HaltwiseError, match="--encoding"):
        read_samples(path, labels="ignored")
    assert read_samples(path, labels="ignored", encoding=encoding).items[-1] == SCRIPTS[encoding]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
@pytest.mark.parametrize("lines", [1, 25_000])
def test_files_joined_from_two_encodings_are_never_read_in_silence(save, encodings, lines):
    parts = [("un café noir\n" * lines).encode(encoding) for encoding in encodings]
    with pytest.raises((HaltwiseError, HaltwiseWarning), match="--encoding"):
        read_samples(save(b"".join(parts), "a.txt"), labels="ignored")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_unicode_is_read_without_a_warning(save, encoding):
    for text in (PLAIN, PLAIN + "café"):
        assert len(read_samples(save(text.encode(encoding)), labels="ignored")) >= 20_000


@pytest.mark.filterwarnings("error")
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    before=st.integers(0, 4) | st.integers(4085, 4096) | st.just(300_000),
    word=st.sampled_from(["где", "包裹", "αβ", "שלום", "บัตร", "😀"]),
    claim=st.sampled_from(["", '<meta charset="windows-1252">']),
)
def test_a_few_words_in_another_script_leave_a_file_utf_8(tmp_path_factory, before, word, claim):
    path = tmp_path_factory.getbasetemp() / "foreign.txt"
    text = ("where is my card " * 20_000)[:before] + f"{word} is lost {claim}"
    path.write_text(text, "utf-8")
    assert read_samples(path, labels="ignored").items == [text]


@pytest.mark.parametrize(
    "text", ["ID3 tags é", '<meta charset="koi8-r">', '<meta charset="cp1251"> é', "a\0b", "\x1b[0m é"]
)
def test_what_a_text_says_does_not_choose_its_encoding(save, text):
    assert read_samples(save(f"{text}\nand a second line\n", "a.txt"), labels="ignored").items[0] == text


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-9", "got 'utf-9'"), ("base64", "got 'base64'"), ("", "got ''"), ("ascii", "be ascii")],
)
def test_a_wrong_encoding_is_named(save, encoding, message):
    with pytest.raises(HaltwiseError, match=message):
        read_samples(save("text\ncafé\n"), labels="ignored", encoding=encoding)
