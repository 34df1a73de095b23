"""Parquet, Excel, Hugging Face data sets, archives and folders of splits."""

import io
import json
import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import fitting
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import haltwise as hw
from haltwise.data.photos import Photo
from haltwise.data.sources import read_samples, stream_samples
from haltwise.data.splits import choose_split, validation_split
from haltwise.inference.errors import HaltwiseWarning
from haltwise.inference.images import open_image

pyarrow, parquet, openpyxl = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet", "openpyxl"))
TEXTS, LABELS = ["café, please", "=1+1", ""], ["007", "NA", "7"]
CSV = "text,label\nhello,a\nbye,b\n"


def read(source, **options):
    samples = read_samples(source, labels="required", **options)
    return list(samples.items), samples.labels


def with_class_names(columns):
    """As `datasets` saves a table."""
    features = {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}}
    return pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.text(), st.integers(0, 9)), min_size=1, max_size=9))
def test_parquet_is_read_back(tmp_path_factory, rows):
    texts, labels = map(list, zip(*rows, ("z", 0), strict=True))
    parquet.write_table(
        pyarrow.table({"Text": texts, "label": labels}), path := tmp_path_factory.mktemp("p") / "a.parquet", 2
    )
    assert read(path) == (texts, list(map(str, labels)))
    assert [text for window in stream_samples(path, 4) for text in window.items] == texts


def test_excel_with_notes_a_title_and_margins(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in (["Tickets of May"], [], ["Text ", "LABEL"], *zip(TEXTS[:2], LABELS[:2], strict=True), [], [None, 7.0]):
        sheet.append([None, *row])
    sheet["B5"].data_type = "s"
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(HaltwiseWarning, match="blank cells for 1 texts, first at row 7"):
        assert read(tmp_path / "a.xlsx") == (TEXTS, LABELS)


def workbook(path, *sheets, hidden=()):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet()
        sheet.sheet_state = "hidden" if number in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_hidden_sheet_is_never_read(tmp_path):
    path = workbook(
        tmp_path / "a.xlsx", [["text", "label"], ["old", "a"]], [["review", "mood"], ["new", "b"]], hidden=[0]
    )
    assert read(path, label="mood") == (["new"], ["b"])


def test_a_sheet_without_a_header_keeps_every_row(tmp_path):
    rows = [
        ["praise", "the lid fits well"],
        ["question", "where is my parcel"],
        ["praise", "a fine sturdy box"],
        ["question", "can I pay now"],
    ]
    assert read(workbook(tmp_path / "a.xlsx", rows)) == ([row[1] for row in rows], [row[0] for row in rows])


def test_error_cells_are_neither_labels_nor_silent_texts(tmp_path):
    with pytest.raises(hw.HaltwiseError, match=r"row 3.* error cells"):
        read(workbook(tmp_path / "a.xlsx", [["text", "label"], ["a", "x"], ["b", "#N/A"]]))
    with pytest.warns(HaltwiseWarning, match="error or blank cells .* row 2"):
        read(workbook(tmp_path / "b.xlsx", [["text", "label"], ["#NAME?", "x"], ["b", "y"]]))


@pytest.mark.parametrize(
    ("column", "shown"),
    [
        (pyarrow.array([1, None], pyarrow.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
        (pyarrow.array([2**62, None], pyarrow.timestamp("us")), "out of range"),
        (pyarrow.array([[1], None], pyarrow.list_(pyarrow.duration("ns"))), "1"),
        (pyarrow.array([b"a\xff", None]).view(pyarrow.string()), "a\\xff"),
        (pyarrow.array([b"a", None]), "a"),
    ],
)
def test_an_unused_parquet_column_of_any_type(tmp_path, column, shown):
    parquet.write_table(pyarrow.table({"text": ["a", "b"], "other": column, "label": [0, 1]}), tmp_path / "a.parquet")
    samples = read_samples(tmp_path / "a.parquet", labels="required")
    assert (samples.items, samples.labels, samples.columns["other"][1]) == (["a", "b"], ["0", "1"], None)
    assert shown in str(samples.columns["other"][0])


def test_a_datasets_folder_gives_each_split_with_its_class_names(tmp_path):
    for split, shards in (("train", [[0], [1, 1]]), ("validation", [[1]]), ("test", [[-1]])):
        (tmp_path / split).mkdir()
        (tmp_path / split / "state.json").write_text("{}")
        for number, labels in enumerate(shards):
            table = with_class_names({"text": [split] * len(labels), "label": labels})
            path = tmp_path / split / f"data-0000{number}-of-0000{len(shards)}.arrow"
            with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
                writer.write_table(table)
    assert read(choose_split(tmp_path, "train")) == read(tmp_path / "train") == (["train"] * 3, ["no", "yes", "yes"])
    assert read(validation_split(tmp_path)) == (["validation"], ["yes"])
    assert read_samples(choose_split(tmp_path, "test"), labels="optional").labels is None
    with pytest.raises(hw.HaltwiseError, match="Expected one table"):
        read(tmp_path)


def test_a_data_set_of_images_by_name_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    home, commit = tmp_path / "datasets--someone--dots", "0" * 40
    for folder in ("refs/refs/convert", f"snapshots/{commit}/default/train"):
        (home / folder).mkdir(parents=True)
    (home / "refs/refs/convert/parquet").write_text(commit)
    Image.new("RGB", (2, 2), "red").save(picture := io.BytesIO(), "png")
    table = with_class_names({"image": [{"bytes": picture.getvalue(), "path": "dot.png"}], "label": [1]})
    parquet.write_table(table, home / f"snapshots/{commit}/default/train/0000.parquet")
    samples = read_samples(choose_split("someone/dots", "train"), labels="required")
    assert (samples.kind, samples.labels, samples.columns["image"]) == ("image", ["yes"], ["dot.png"])
    assert open_image(samples.items[0], "RGB").getpixel((0, 0)) == (255, 0, 0)
    with pytest.raises(hw.HaltwiseError, match="does not exist; nor could it be fetched"):
        read("someone/other")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_its_folder(tmp_path, kind):
    for split, count in (("train", 2), ("val", 1)):
        fitting.write_images(tmp_path / "photos" / split, count)
    (tmp_path / "photos/train/red").rename(tmp_path / "photos/train/rosé wine")
    (tmp_path / "photos/.DS_Store").touch()
    os.link(tmp_path / "photos/train/blue/0.png", tmp_path / "photos/train/blue/copy.PNG")
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "photos")
    packed, plain = (
        read_samples(choose_split(each, "train"), labels="required") for each in (archive, tmp_path / "photos")
    )
    assert (packed.hashes(), packed.labels, packed.columns) == (plain.hashes(), plain.labels, plain.columns)
    assert len(packed) == 7
    assert read(choose_split(archive, "test", "validation"))[1] == ["blue", "green", "red"]


def test_tables_in_an_archive(tmp_path):
    def zipped(*names):
        with zipfile.ZipFile(path := tmp_path / f"{len(names)}.zip", "w") as archive:
            for name in names:
                archive.writestr(name, CSV.replace("hello", name))
        return path

    assert read(zipped("data/only.csv"))[0][0] == "data/only.csv"
    several = zipped("README.txt", "my_train.csv", "test.csv", "test_labeled.csv")
    assert read(choose_split(several, "train"))[0][0] == "my_train.csv"
    with pytest.raises(hw.HaltwiseError, match=r"test\.csv, .*test_labeled\.csv"):
        choose_split(several, "test")


def test_no_archive_writes_outside_its_folder(tmp_path):
    for number, (name, target) in enumerate(
        [("../out.csv", ""), (str(tmp_path / "out.csv"), ""), ("a.csv", "../out.csv")]
    ):
        with tarfile.open(path := tmp_path / f"{number}.tar", "w") as archive:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE if target else tarfile.REGTYPE, target
            archive.addfile(member)
        with pytest.raises(hw.HaltwiseError, match=r"stay inside|link to no file"):
            read(path)
    assert not (tmp_path / "out.csv").exists()


@pytest.fixture
def little_memory():
    if sys.platform != "linux":
        pytest.skip("caps memory as Linux does")
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


def test_past_the_limits_input_is_refused_in_little_memory(tmp_path, little_memory):
    Image.new("L", (8, 8)).save(small := io.BytesIO(), "jpeg")
    size = small.getvalue().index(b"\xff\xc0") + 5
    (tmp_path / "vast.jpg").write_bytes(
        small.getvalue()[:size] + (60_000).to_bytes(2) * 2 + small.getvalue()[size + 4 :]
    )
    (tmp_path / "long.csv").write_text('text,label\n"' + "a" * (2**24 + 1) + '",b\n')
    member = tarfile.TarInfo("zeros.csv")
    member.size = 2**32
    (tmp_path / "bomb.tar").write_bytes(member.tobuf() + bytes(4096))
    for name, message in {
        "vast.jpg": "exceeds limit",
        "long.csv": "16,777,216 characters",
        "bomb.tar": "unpack to at most",
    }.items():
        with pytest.raises(hw.HaltwiseError, match=message):
            read(tmp_path / name)
    with pytest.raises(hw.HaltwiseError, match="60000 x 60000"):
        Photo.read(tmp_path / "vast.jpg")


def test_a_data_frame_is_read_by_its_columns():
    frame = pyarrow.table({"id": [1, 2, 3], "text": TEXTS, "intent": LABELS})
    assert read(frame) == read(frame, text="text", label="intent") == read(frame, text=2, label=3) == (TEXTS, LABELS)
    assert read((frame, [2, 0, 1])) == (TEXTS, [2, 0, 1])
    rows, labels = read(pyarrow.table({"height": [1.0, 2.0], "target": ["a", "b"], "weight": [3, 4]}))
    assert ([row.tolist() for row in rows], labels) == ([[1, 3], [2, 4]], ["a", "b"])


def test_a_split_beside_another_table_does_not_serve_in_another_role(tmp_path):
    (tmp_path / "test.csv").write_text(CSV)
    assert choose_split(tmp_path, "train") == tmp_path / "test.csv"
    (tmp_path / "reviews.csv").write_text(CSV)
    with pytest.raises(hw.HaltwiseError, match=r"a train split .* has test, reviews\.csv"):
        choose_split(tmp_path, "train")


def test_a_rating_among_numbers_stays_a_feature():
    frame = pyarrow.table({"height": [1.0, 2.0], "rating": [3.0, 4.5]})
    assert [row.tolist() for row in read_samples(frame, labels="ignored").items] == [[1, 3], [2, 4.5]]
