import numpy as np
import pytest
import torch
from PIL import Image

from haltwise.data.sources import read_samples, stream_samples
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning
from haltwise.inference.images import open_image


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), "red").save(folder / name)
    return folder


def test_a_folder_per_class(tmp_path):
    fill(tmp_path, "007/é b.JPG", "train/a.png", "train/b.png", ".cache/c.png")
    for stray in ("LICENSE.txt", ".DS_Store", "train/._a.png"):
        (tmp_path / stray).write_text("not an image")
    samples = read_samples(tmp_path, labels="required")
    assert (samples.kind, samples.labels) == ("image", ["007", "train", "train"])
    assert samples.columns == {"file": ["007/é b.JPG", "train/a.png", "train/b.png"]}
    first, second, third = samples.hashes()
    assert first != second == third


def test_a_flat_folder_or_one_image_has_no_labels(tmp_path):
    fill(tmp_path, "a.png", "b.webp", "c.tiff")
    assert [window.columns["file"] for window in stream_samples(tmp_path, 2)] == [["a.png", "b.webp"], ["c.tiff"]]
    assert list(read_samples(tmp_path / "a.png", labels="optional").items) == [tmp_path / "a.png"]
    with pytest.raises(HaltwiseError, match="Expected labels"):
        read_samples(tmp_path, labels="required")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/a.png", "val/cat/b.png"], "Pass .*train or .*val"),
        (["train/a.png", "test/b.png"], "are splits"),
        (["photos/cat/a.png", "photos/dog/b.png"], "Pass .*photos"),
        (["cat/a.png", "dog/b.png", "loose.png"], "loose.png"),
        ([], "found none"),
    ],
)
def test_folders_that_are_not_classes(tmp_path, names, message):
    with pytest.raises(HaltwiseError, match=message):
        read_samples(fill(tmp_path, *names), labels="required")


def test_an_unreadable_image_is_named(tmp_path):
    (fill(tmp_path, "cat/a.png") / "cat/broken.jpg").write_text("<html>")
    with pytest.raises(HaltwiseError, match=r"broken\.jpg"):
        read_samples(tmp_path, labels="required")


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.png", Image.new("L", (2, 2), 100), {}, (100, 100, 100)),
        ("deep.png", Image.new("I;16", (2, 2), 100 * 257), {}, (100, 100, 100)),
        ("float.tiff", Image.new("F", (2, 2), 0.2), {}, (51, 51, 51)),
        ("alpha.png", Image.new("RGBA", (2, 2), (9, 9, 9, 0)), {}, (255, 255, 255)),
        ("palette.png", Image.new("P", (2, 2), (255, 0, 0)), {}, (255, 0, 0)),
        ("clear.png", Image.new("P", (2, 2), (255, 0, 0)), {"transparency": 0}, (255, 255, 255)),
        ("print.tiff", Image.new("CMYK", (2, 2), (0, 255, 255, 0)), {}, (255, 0, 0)),
    ],
)
def test_every_mode_opens_as_it_looks(tmp_path, name, image, options, colour):
    image.save(tmp_path / name, **options)
    assert open_image(tmp_path / name, "RGB").getpixel((0, 0)) == colour


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 2)).save(tmp_path / "a.jpg", exif=exif)
    assert open_image(tmp_path / "a.jpg", "L").size == (2, 8)


def test_rows_of_pixels():
    pixels = torch.arange(90, dtype=torch.uint8).reshape(5, 6, 3)
    for row in (pixels, pixels.permute(2, 0, 1), pixels.numpy()):
        assert np.array_equal(open_image(row, "RGB"), pixels.numpy())
    assert np.array_equal(open_image(pixels[None, ..., 0], "L"), pixels[..., 0].numpy())
    with pytest.raises(HaltwiseError, match="uint8"):
        open_image(pixels.float(), "RGB")


def named(samples):
    return samples.kind, [path.name for path in samples.items], samples.labels


def test_metadata_overrules_subfolders(tmp_path, save):
    fill(tmp_path, "part_0/a.png", "part_1/b.png", "part_1/c.png")
    table = save("file_name,text,label\npart_1/b.png,a red square,x\npart_0\\a.png,a red dot,y\n", "metadata.csv")
    with pytest.warns(HaltwiseWarning, match="Leaving out 1 images"):
        assert named(read_samples(tmp_path, labels="required")) == ("image", ["b.png", "a.png"], ["x", "y"])
    assert read_samples(table, labels="required").items == ["a red square", "a red dot"]
    assert read_samples(table, labels="required", text="file_name").kind == "image"
    assert len(read_samples(tmp_path, labels="ignored")) == 3


def test_another_table_overrules_subfolders_only_when_asked(tmp_path, save):
    fill(tmp_path, "cat/a.png", "dog/b.png")
    save("file,mood\na.png,x\nb.png,y\n", "notes.csv")
    with pytest.warns(HaltwiseWarning, match=r"notes\.csv, pass --label"):
        assert read_samples(tmp_path, labels="required").labels == ["cat", "dog"]
    assert read_samples(tmp_path, labels="required", label="mood").labels == ["x", "y"]


@pytest.mark.parametrize("header", ["image,breed\n", ""])
def test_a_table_of_file_names_beside_images(tmp_path, save, header):
    fill(tmp_path, "images/a.png", "images/b.png", "images/c.png")
    table = save(header + "a.png,x\nb.png,y\nc.png,x\n")
    for source in (table, tmp_path):
        assert named(read_samples(source, labels="required")) == ("image", ["a.png", "b.png", "c.png"], ["x", "y", "x"])
    (tmp_path / "images/b.png").unlink()
    with pytest.raises(HaltwiseError, match=r"'b\.png' in line .* found 0"):
        read_samples(table, labels="required")
