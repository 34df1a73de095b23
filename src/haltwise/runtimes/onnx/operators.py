"""Faster translations of attention and of adaptive pooling than the exporter's own.

onnxscript's `ort_fusions` fuse attention too, but leave the mask a dense bias, even for a ViT, which a BERT rebuilds
with twenty operators in each segment. They also move the projections into the kernel, where int8 cannot reach them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, fx
from torch.fx.operator_schemas import normalize_function
from torch.overrides import TorchFunctionMode

from haltwise.runtimes.onnx.writer import CONTRIB

aten = torch.ops.aten

#: These keep the order of the elements.
RESHAPES = {"reshape", "contiguous", "unflatten", "flatten", "_unsafe_view"}
#: These cannot compare one position with another, so a mask made of them that hides just the padding of a short
#: example does the same at any length. A sliding window would pass the example, and fails here.
POSITION_BLIND = RESHAPES | {"__and__", "add", "arange", "clone", "expand", "index", "masked_fill", "masked_fill_"}
POSITION_BLIND |= {"eq", "ge", "ne", "new_ones", "slice", "to", "unsqueeze", "zeros_like"}
POOLS = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)

Values = Mapping[fx.Node, Tensor]


def fuse_attention(node: fx.Node, values: Values, mask: fx.Node | None, source: fx.Node | None) -> None:
    """Rewrite one `scaled_dot_product_attention`, if it sees every token or every real one.

    `values` are the nodes' values on an example with padding. `mask` marks real tokens, going by the input `source`.
    """
    call = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    assert call is not None
    parts = [call.kwargs[name] for name in ("query", "key", "value")]
    hidden = call.kwargs["attn_mask"]
    shape = values[node].shape
    if call.kwargs["is_causal"] or len(shape) != 4 or any(values[part].shape != shape for part in parts):
        return
    graph = node.graph
    if hidden is not None and not _is_position_blind(hidden, [source]):
        if not _hides_own_padding(hidden, values, (shape[0], shape[2])):
            return
        with graph.inserting_before(node):
            mask = graph.call_function(_visible_keys, (hidden,))
    elif hidden is None or _shows(values[hidden], torch.tensor(True)):
        mask = None
    else:
        real = None if mask is None else values[mask].bool()
        if real is None or real.shape != (shape[0], shape[2]) or not _shows(values[hidden], real[:, None, None]):
            return

    heads = shape[1]
    scale = call.kwargs["scale"] or shape[3] ** -0.5
    with graph.inserting_before(node):
        joined = [_before_split(part, values) or graph.call_function(_join_heads, (part,)) for part in parts]
        fused = graph.call_function(_attend, (*joined, mask, heads, scale))
        if after := _after_join(node, values):
            after.replace_all_uses_with(fused)
        node.replace_all_uses_with(graph.call_function(_split_heads, (fused, heads)))
    graph.erase_node(node)  # It might draw random numbers, so it would not count as dead code.


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, heads: int, scale: float) -> Tensor:
    inputs = [query, key, value] if mask is None else [query, key, value, None, mask]
    attributes: dict[str, Any] = {"num_heads": heads, "scale": scale, "mask_filter_value": -1e30}
    return torch.onnx.ops.symbolic(
        f"{CONTRIB}::MultiHeadAttention", inputs, attributes, dtype=query.dtype, shape=query.shape, version=1
    )


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, 2, (heads, -1)).transpose(1, 2)


def _before_split(node: fx.Node, values: Values) -> fx.Node | None:
    """Find the node (rows, length, width) that `node` merely splits into heads, or return None."""
    if _swaps_heads(node) and _name(node.all_input_nodes[0]) in RESHAPES:
        whole = node.all_input_nodes[0].all_input_nodes[0]
        if whole in values and values[whole].shape == _join_heads(values[node]).shape:
            return whole
    return None


def _after_join(node: fx.Node, values: Values) -> fx.Node | None:
    """Find the node (rows, length, width) that merely joins the heads of `node`, if nothing else uses them."""
    output = values[node]
    swapped = False
    while len(node.users) == 1:
        node = next(iter(node.users))
        if not swapped and _swaps_heads(node) and values[node].shape == output.transpose(1, 2).shape:
            swapped = True
        elif _name(node) not in RESHAPES or (not swapped and values[node].shape != output.shape):
            break
        elif swapped and values[node].shape == _join_heads(output).shape:
            return node
    return None


def _swaps_heads(node: fx.Node) -> bool:
    if node.target is aten.permute.default:
        return node.args[1] == [0, 2, 1, 3]
    return node.target is aten.transpose.int and node.args[1:] in ((1, 2), (2, 1))


def _hides_own_padding(mask: fx.Node, values: Values, shape: tuple[int, int]) -> bool:
    """Check that an attention mask hides just the padding of rows of that `shape` which the model has made itself."""
    sources = [node for node, value in values.items() if isinstance(value, Tensor) and value.shape == shape]
    if values[mask].ndim != 4 or not _is_position_blind(mask, sources):
        return False
    real = _visible_keys(values[mask]).bool()
    return real.shape == shape and not real.all() and _shows(values[mask], real[:, None, None])


def _visible_keys(mask: Tensor) -> Tensor:
    first = mask[:, 0, 0]
    return (first if first.dtype == torch.bool else first == 0).int()


def _is_position_blind(mask: fx.Node, sources: Sequence[fx.Node | None]) -> bool:
    ahead = [mask]
    seen = set(sources)
    while ahead:
        node = ahead.pop()
        # Sizes, and arithmetic on them, say nothing about any one token.
        is_arithmetic = node.target is torch.sym_min or getattr(node.target, "__module__", None) == "_operator"
        if node in seen or _name(node) == "sym_size" or is_arithmetic:
            continue
        if _name(node) not in POSITION_BLIND or (_name(node) in ("add", "eq", "ge", "ne") and node.args[1] != 0):
            return False
        seen.add(node)
        ahead += node.all_input_nodes
    return True


def _shows(mask: Tensor, visible: Tensor) -> bool:
    """Tell whether a boolean or additive attention mask leaves just the `visible` keys, and those unchanged."""
    if mask.dtype == torch.bool:
        return bool((mask == visible).all())
    return bool(torch.where(visible, mask == 0, mask <= -1e4).all())


def _name(node: fx.Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else ""


class PoolingByProduct(TorchFunctionMode):
    """Within this context, pooling a map of fixed size to a grid is a matrix product. The exporter gathers windows."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in POOLS and len(args) == 2 and isinstance(args[1], tuple):
            features, grid = args
            if all(isinstance(size, int) for size in features.shape[2:]):
                return _pool(features, grid)
        return func(*args, **(kwargs or {}))


def _pool(features: Tensor, grid: tuple[int, ...]) -> Tensor:
    windows: NDArray[np.floating] = np.ones((1, 1), np.float64)
    for size, count in zip(features.shape[2:], grid, strict=True):
        windows = np.kron(windows, _windows(size, count))
    matrix = torch.tensor(windows, dtype=features.dtype)
    # With the constant on the left, this is not taken for a linear layer and rounded to int8.
    cells = matrix @ features.flatten(2).transpose(1, 2)
    return torch.unflatten(cells.transpose(1, 2), 2, grid)


def _windows(size: int, cells: int) -> NDArray[np.float64]:
    """Compute the weight (cells, size) of each position in each cell."""
    weights = np.zeros((cells, size), np.float64)
    for cell, row in enumerate(weights):
        window = row[cell * size // cells : math.ceil((cell + 1) * size / cells)]
        window[:] = 1 / len(window)
    return weights
