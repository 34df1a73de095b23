import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.data.sources import read_samples, stream_samples
from haltwise.inference.errors import HaltwiseError

WORDS = ["card", "lost", "café", "€5", "don\u2019t", "“so”", "Größe", "señor", "São", "…", "½", "ÉTÉ"]
PLAIN = "text\n" + "where is my card\n" * 20_000
OTHER = {"cp1251": "где моя посылка", "shift_jis": "カードをなくしました", "gbk": "我的包裹在哪里"}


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


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_be_on_the_last_line(save, encoding):
    assert read_samples(save((PLAIN + "café").encode(encoding), "a.txt"), labels="ignored").items[-1] == "café"


@pytest.mark.parametrize("encoding", OTHER)
def test_another_script_is_refused_until_its_encoding_is_named(save, encoding):
    path = save(("text\n" + "where is my card\n" * 100 + OTHER[encoding]).encode(encoding))
    with pytest.raises(HaltwiseError, match="--encoding"):
        read_samples(path, labels="ignored")
    assert read_samples(path, labels="ignored", encoding=encoding).items[-1] == OTHER[encoding]
    assert next(stream_samples(path, 200, encoding=encoding)).items[-1] == OTHER[encoding]


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_files_joined_from_two_encodings_are_refused(save, encodings):
    parts = [("un café noir\n" * 25_000).encode(encoding) for encoding in encodings]
    with pytest.raises(HaltwiseError, match="mixture"):
        read_samples(save(b"".join(parts), "a.txt"), labels="ignored")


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
