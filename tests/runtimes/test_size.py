"""One ONNX file holds 2 GB. These tests lower that limit."""

import onnx
import pytest
import torch
from torch import nn

import haltwise as hw
from haltwise.core.staged import Subset
from haltwise.runtimes.onnx import conversion
from haltwise.runtimes.onnx.writer import weight_bytes


class Repeating(nn.Module):
    """Its blocks share one matrix, as ALBERT's layers do."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
        self.head = nn.Linear(64, 2)
        for block in self.blocks:
            block.weight = self.blocks[0].weight

    def forward(self, x):
        return self.head(self.blocks(x))


def test_shared_weights_count_in_every_piece_that_holds_them(monkeypatch):
    monkeypatch.setattr(conversion, "MAX_BYTES", 3 * 64 * 64 * 4)
    example = torch.randn(2, 64)
    attached = hw.attach(Repeating().eval(), example)
    with pytest.raises(hw.HaltwiseError, match="up to 2 GB"):
        conversion.segments(Subset(attached, range(attached.exits)), {"x": example})
    assert len(conversion.segments(Subset(attached, [attached.exits - 1]), {"x": example})[1]) == 1


def test_a_file_that_is_too_large_as_a_whole_is_not_exported(parity_model, tmp_path, monkeypatch):
    hw.export(parity_model, tmp_path / "first.onnx")
    monkeypatch.setattr(conversion, "MAX_BYTES", weight_bytes(onnx.load(tmp_path / "first.onnx")) - 1)
    with pytest.raises(hw.HaltwiseError, match="up to 2 GB"):
        hw.export(parity_model, tmp_path / "second.onnx")
    assert not (tmp_path / "second.onnx").exists()
