"""Options that say how a long text is cut. Each is accepted wherever it gives the tokens that the model reads anyway.

Elsewhere it is refused, since the certificate is for the model's own way of cutting.
"""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from haltwise.inference.entities import Windows
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import Size, TextPreprocessor

#: The options of transformers' pipelines among them. The server's routes add their own.
CUTTING = ("truncation", "max_length", "stride")
#: For the strategies that cut one text of a pair, the place of the other.
SPARED = {"only_first": 1, "only_second": 0}


class TooLong(HaltwiseError):
    """A text is over the model's limit, and the caller forbids cutting it."""


def differing(preprocessor: TextPreprocessor, options: Mapping[str, Any]) -> dict[str, Any]:
    """Pick those of the `options` that may ask for another cut than the model's own."""
    limit = preprocessor.max_length
    if (options.get("max_length") or limit) < limit:
        raise HaltwiseError(f"The model was certified on texts of up to {limit} tokens. Leave out max_length.")
    harmless: dict[str, tuple[object, ...]] = {
        "truncate": (True,),
        "truncation": (True, "longest_first"),
        "truncation_direction": (preprocessor.cut_side, preprocessor.cut_side.title()),
        "max_length": (limit,),
        "max_chunks_per_doc": (1,),
    }
    if isinstance(preprocessor, Windows):  # A tagger cuts nothing, but chooses its own windows.
        harmless = {"stride": ()}
    given = {name: getattr(value, "value", value) for name, value in options.items() if value is not None}
    return {name: value for name, value in given.items() if name in harmless and value not in harmless[name]}


def check_cutting(preprocessor: TextPreprocessor, sizes: Iterable[Size], options: Mapping[str, Any]) -> None:
    """Refuse the first of these `differing` options that changes what is read of an input of one of the `sizes`."""
    limit = preprocessor.max_length
    too_long = (size for size in sizes if size.total > limit)
    for size, (name, value) in product(too_long, options.items()):
        if name in ("truncate", "truncation") and value in (False, "do_not_truncate"):
            raise TooLong(f"A text is over the model's limit of {limit} tokens. Shorten it, or set {name} to true.")
        if not _cuts_alike(size, value, limit):
            way = "reads it in windows" if name == "stride" else f"cuts the longer text on the {preprocessor.cut_side}"
            raise HaltwiseError(
                f"A text is over the limit of {limit} tokens, and {name}={value!r} would change what is read of it. "
                f"The model was certified as it {way}. Leave out {name}, or shorten the text."
            )


def _cuts_alike(size: Size, strategy: object, limit: int) -> bool:
    """Tell whether cutting the longer text first leaves whole the one that the `strategy` spares."""
    if strategy not in SPARED:
        return False
    if len(size.tokens) == 1:
        return strategy == "only_first"
    return size.tokens[SPARED[str(strategy)]] <= (limit - size.special) // 2
