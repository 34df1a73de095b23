"""The benchmark readers, on small files written to the published layouts."""

import gzip
import io
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from scipy.io import savemat

from haltwise import HaltwiseError
from haltwise.data import imagesets
from haltwise.papers.experiments import datasets as recognition
from haltwise.papers.experiments.datasets import read_imagenet

RANDOM = np.random.default_rng(0)


def contents(images):
    pixels, labels = next(images.batches(torch.clone, len(images)))
    return (255 * pixels).round().byte().permute(0, 2, 3, 1).numpy(), labels.tolist()


def pack(folder, kind):
    packed = shutil.make_archive(folder, kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    return folder.parent / packed


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def flat_jpeg(shade, size=(64, 64), mode="RGB"):
    Image.new("L", size, shade).convert(mode).save(buffer := io.BytesIO(), "jpeg")
    return buffer.getvalue()


def shades(images):
    pixels, labels = contents(images)
    return sorted(zip(pixels[:, 0, 0, 0].tolist(), labels, strict=True))


@pytest.mark.parametrize("zipped", [False, True])
def test_mnist(tmp_path, zipped):
    images = RANDOM.integers(0, 256, (3, 28, 28), np.uint8)
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", np.array([7, 0, 9], np.uint8))):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.tobytes()
            last = write(
                tmp_path / "mnist" / f"{part}-{name}-ubyte{'.gz' * zipped}",
                gzip.compress(content) if zipped else content,
            )
    for folder in (tmp_path, tmp_path / "mnist"):
        pixels, labels = contents(recognition.read_mnist(folder)[1])
        assert np.array_equal(pixels[..., 0], images)
        assert labels == [7, 0, 9]
    last.write_bytes(last.read_bytes()[:-2])
    with pytest.raises(HaltwiseError, match="t10k-labels"):
        recognition.read_mnist(tmp_path)


@pytest.mark.parametrize("kind", [None, "gztar"])
def test_cifar(tmp_path, kind):
    images = RANDOM.integers(0, 256, (2, 32, 32, 3), np.uint8)
    folder = tmp_path / "cifar-10-python"
    for name in [f"data_batch_{k}" for k in range(1, 6)] + ["test_batch"]:
        batch = {b"data": images.transpose(0, 3, 1, 2).reshape(2, -1), b"labels": [3, 8]}
        write(folder / "cifar-10-batches-py" / name, pickle.dumps(batch, 2))
    if kind:
        pack(folder, kind)
    source = recognition.CIFAR[10].find(tmp_path)
    train, test, is_jpeg = recognition.read_cifar(tmp_path, 10)
    assert not is_jpeg
    assert len(train) == 10
    assert np.array_equal(contents(test)[0], images)
    with pytest.raises(HaltwiseError, match=f"Expected train in {source}"):
        recognition.read_cifar_batches(source, 100)
    with pytest.raises(HaltwiseError, match=r"Expected CIFAR-100 .* Get it from cs\.toronto"):
        recognition.read_cifar(tmp_path, 100)
    if kind:
        source.write_bytes(source.read_bytes()[:3000])
        with pytest.raises(HaltwiseError, match=f"Could not read {source}"):
            recognition.read_cifar(tmp_path, 10)


def test_images_on_a_device_give_the_same_batches_and_each_epoch_has_every_image():
    pixels = RANDOM.integers(0, 256, (12, 4, 4, 3), np.uint8)
    stored = imagesets.ImageSet.spooled(zip(pixels, range(12), strict=True), "").take(torch.arange(2, 12))
    resident = stored.to(torch.device("cpu")).take(torch.arange(1, 10))
    assert np.array_equal(contents(resident)[0], pixels[3:])
    batches = resident.shuffled(torch.clone, 3, seed=1)
    orders = [torch.cat([batches(step)[1] for step in range(start, start + 3)]).tolist() for start in (0, 3, 0)]
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(3, 12))
    images, labels = batches(4)
    assert np.array_equal((255 * images).round().permute(0, 2, 3, 1), pixels[labels])


def test_svhn_validates_as_the_paper_does(tmp_path):
    for shade, (part, each) in enumerate({"train": 810, "extra": 420, "test": 1}.items()):
        labels = np.array([10, 1] * each, np.uint8)[:, None]
        savemat(tmp_path / f"{part}_32x32.mat", {"X": np.full((32, 32, 3, len(labels)), shade, np.uint8), "y": labels})
    train, validation, test = recognition.read_svhn(tmp_path)
    assert shades(validation) == [(0, 0)] * 400 + [(0, 1)] * 400 + [(1, 0)] * 200 + [(1, 1)] * 200
    assert len({*train.places.tolist(), *validation.places.tolist()}) == len(train) + 1200 == 2460
    assert contents(test)[1] == [0, 1]


def test_tiny_imagenet(tmp_path):
    folder = tmp_path / "tiny-imagenet-200"
    write(folder / "wnids.txt", b"n02\nn01\n")
    write(folder / "train/n01/images/n01_0.JPEG", flat_jpeg(10))
    write(folder / "train/n02/images/n02_0.JPEG", flat_jpeg(20, mode="L"))
    write(folder / "val/images/val_0.JPEG", flat_jpeg(30))
    write(folder / "test/images/test_0.JPEG", flat_jpeg(40))
    write(folder / "val/val_annotations.txt", b"val_0.JPEG\tn02\t0\t0\t9\t9\n")
    assert list(map(shades, recognition.read_tiny_imagenet(pack(folder, "zip")))) == [[(10, 0), (20, 1)], [(30, 1)]]


@pytest.mark.parametrize("packed", [False, True])
def test_imagenet(tmp_path, packed):
    def tar(files):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            for name, content in files.items():
                archive.add(write(tmp_path / "loose" / name, content), name)
        return buffer.getvalue()

    train = {wnid: {f"{wnid}_1.JPEG": flat_jpeg(shade, (50, 90))} for wnid, shade in (("n01", 10), ("n02", 20))}
    if packed:
        write(tmp_path / "ILSVRC2012_img_train.tar", tar({f"{wnid}.tar": tar(files) for wnid, files in train.items()}))
        write(tmp_path / "ILSVRC2012_img_val.tar", tar({"ILSVRC2012_val_00000002.JPEG": flat_jpeg(30, mode="CMYK")}))
        synsets = np.array([(1, "n02"), (2, "n01")], [("ILSVRC2012_ID", object), ("WNID", object)])
        savemat(meta := io.BytesIO(), {"synsets": synsets})
        kit = {"data/meta.mat": meta.getvalue(), "data/ILSVRC2012_validation_ground_truth.txt": b"2\n1\n"}
        write(tmp_path / "ILSVRC2012_devkit_t12.tar.gz", gzip.compress(tar(kit)))
    else:
        for wnid, files in train.items():
            write(tmp_path / "train" / wnid / f"{wnid}_1.JPEG", *files.values())
        write(tmp_path / "val/n02/ILSVRC2012_val_00000002.JPEG", flat_jpeg(30))
    assert list(map(shades, read_imagenet(tmp_path, 24))) == [[(10, 0), (20, 1)], [(30, 1)]]
    if packed:
        write(source := tmp_path / "ILSVRC2012_img_train.tar", source.read_bytes()[:1500])
        with pytest.raises(HaltwiseError, match=f"Could not read {source}"):
            read_imagenet(tmp_path)


def test_contrast_normalisation_and_whitening():
    torch.manual_seed(0)
    images = torch.rand(4000, 2, 3, 3).cumsum(3) / 3
    normal = imagesets.global_contrast(images).flatten(1)
    torch.testing.assert_close(normal.norm(dim=1), torch.full((4000,), 55.0))
    assert normal.mean(1).abs().max() < 1e-4
    assert not imagesets.global_contrast(torch.full((1, 3, 32, 32), 0.3)).any()
    white = imagesets.Zca(images.split(300), bias=1e-7)(images).flatten(1)
    torch.testing.assert_close(white.T.cov(), torch.eye(18), atol=0.02, rtol=0)

    def blurred(pixels):
        return ndimage.gaussian_filter(pixels, 2, mode="constant", radius=3)

    size = np.sqrt(blurred((pixels := RANDOM.normal(size=(12, 12))) ** 2))
    expected = (pixels - blurred(pixels)) / np.maximum(size, size.mean())
    assert np.allclose(imagesets.local_contrast(torch.from_numpy(pixels)[None, None])[0, 0], expected, atol=1e-5)


def test_every_crop_and_flip_occurs():
    torch.manual_seed(0)
    dots = torch.zeros(400, 1, 7, 7).index_fill(2, torch.tensor(3), 1) * (torch.arange(7) == 1)
    places = {tuple(place) for place in imagesets.pad_crop_flip(dots, 1).nonzero()[:, 2:].tolist()}
    assert places == {(row, column) for row in (2, 3, 4) for column in (0, 1, 2, 4, 5, 6)}
