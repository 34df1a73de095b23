import gzip

import numpy as np
import pytest
import torch

from haltwise.data.arrays import read_idx
from haltwise.data.sources import read_samples
from haltwise.inference.errors import HaltwiseError

PIXELS = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
Y = np.array([2, 0, 1], dtype=np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def test_idx_finds_its_labels(tmp_path):
    images = tmp_path / "train-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(idx(PIXELS)))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(Y))
    assert np.array_equal(read_idx(images), PIXELS)
    for source in (images, tmp_path):
        samples = read_samples(source, labels="required")
        assert (samples.labels, samples.items[1].dtype) == ([2, 0, 1], torch.uint8)
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(PIXELS))
    with pytest.raises(HaltwiseError, match="found 2"):
        read_samples(tmp_path, labels="required")


def test_a_truncated_idx_file(tmp_path):
    (tmp_path / "cut").write_bytes(idx(PIXELS)[:-1])
    with pytest.raises(HaltwiseError, match=r"24 bytes .* found 23"):
        read_idx(tmp_path / "cut")


@pytest.mark.parametrize(
    "keys", [("x", "y"), ("X", "Y"), ("images", "labels"), ("arr_0", "arr_1"), ("x_test", "y_test")]
)
def test_npz_keys(tmp_path, keys):
    np.savez(tmp_path / "a.npz", **dict(zip(keys, (PIXELS, Y), strict=True)))
    samples = read_samples(tmp_path / "a.npz", labels="required")
    assert (samples.items[2].tolist(), samples.labels) == (PIXELS[2].tolist(), [2, 0, 1])


def test_npz_of_named_inputs(tmp_path):
    np.savez(tmp_path / "a.npz", input_ids=PIXELS, attention_mask=PIXELS > 3, labels=Y)
    assert list(read_samples(tmp_path / "a.npz", labels="ignored").items[0]) == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("dtype", ["<f8", ">f4"])
def test_npy_in_fortran_order(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.asfortranarray(PIXELS, dtype))
    row = read_samples(tmp_path / "a.npy", labels="optional").items[1]
    assert (row.dtype, row.tolist()) == (torch.float32, PIXELS[1].tolist())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}, {}]), "y": Y}, "pickled"),
        ({"x_train": PIXELS, "y_train": Y, "x_test": PIXELS, "y_test": Y}, "one split"),
        ({"x": PIXELS, "y": Y[:2]}, "3 labels"),
        ({"y": Y}, "Expected inputs"),
    ],
)
def test_npz_refusals(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(HaltwiseError, match=message):
        read_samples(tmp_path / "a.npz", labels="required")
