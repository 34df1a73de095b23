"""The hashes by which a saved fit and the cache recognise a model."""

import hashlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from haltwise.inference.huggingface import HuggingFace
from haltwise.models.huggingface import order_in_5_0


def digest(*parts: object) -> str:
    """Hash the printed form of some values into a short name."""
    return hashlib.sha256(repr(parts).encode(errors="surrogatepass")).hexdigest()[:24]


def fingerprint(model: nn.Module) -> str:
    """Hash the weights' values, without their names, order or type, which libraries change between versions."""
    hashes = [_hash([tensor.cpu().float()]) for tensor in _weights(model).values()]
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()


def fingerprints_in_format_1(model: nn.Module, config: HuggingFace) -> Iterator[str]:
    """Hash the weights in each order that format 1 may have found them in. Only a Hugging Face model has a `config`."""
    weights = _weights(model)
    yield _hash(weights.values())
    if config is not None:
        yield _hash(weights[name] for name in order_in_5_0(config.model_type, list(weights)))


def _weights(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and value.is_floating_point()}


def _hash(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return hashed.hexdigest()
