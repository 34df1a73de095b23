"""The baseline: what a careful engineer gets from ONNX Runtime's own tools, without haltwise."""

import copy
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor, nn

Inputs = Mapping[str, Tensor]


def plain(model: nn.Module, example: Inputs, calibration: Sequence[Inputs] | None = None) -> onnx.ModelProto:
    """`model`, which takes the keywords of `example` and returns logits: exported and optimised.

    With `calibration` batches it is in int8, though only convolutional networks read them. If the optimiser does not
    recognise a transformer's attention, a warning says so.
    """
    config = next((module.config for module in model.modules() if hasattr(module, "config")), None)
    heads = getattr(config, "num_attention_heads", None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        _export(model, example, path)
        if heads:
            kind = "vit" if hasattr(config, "patch_size") else "bert"
            optimised = optimize_model(str(path), kind, heads, config.hidden_size, opt_level=0)
            if not optimised.get_nodes_by_op_type("Attention"):
                warnings.warn(f"The optimiser did not fuse the attention of {config.model_type}.", stacklevel=2)
            optimised.save_model_to_file(str(path))
        # Without `reduce_range`, sums overflow on processors that lack VNNI.
        if calibration and not heads and any(isinstance(module, nn.Conv2d) for module in model.modules()):
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                path, path, _Reader(calibration), per_channel=True, reduce_range=True, activation_type=unsigned
            )
        elif calibration:
            quantization.quantize_dynamic(
                path,
                path,
                op_types_to_quantize=["Attention", "MatMul"],
                per_channel=True,
                reduce_range=True,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
        return onnx.load(path)


def _export(model: nn.Module, example: Inputs, path: Path) -> None:
    """With eager attention and the TorchScript exporter, whose graphs the optimiser's patterns were written for."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
    axes = {
        name: {0: "batch", 1: "length"} if value.ndim == 2 and not value.is_floating_point() else {0: "batch"}
        for name, value in example.items()
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Positional(model, list(example)).eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=["output"],
            dynamic_axes=axes | {"output": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )


class Positional(nn.Module):
    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *values: Tensor) -> object:
        return self.model(**dict(zip(self.names, values, strict=True)))


class _Reader:
    def __init__(self, batches: Sequence[Inputs]) -> None:
        self.feeds = ({name: value.numpy() for name, value in batch.items()} for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)
