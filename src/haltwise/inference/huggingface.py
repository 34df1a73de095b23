"""Importing transformers quietly, and loading a tokenizer or an image processor with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Literal, TypeAlias

from haltwise.inference.errors import HaltwiseError, first_line, require

#: An object of transformers, whose attributes differ with the architecture and the version.
HuggingFace: TypeAlias = Any


@contextmanager
def quiet_transformers(purpose: str) -> Iterator[ModuleType]:
    """Yield the transformers package, without its progress bars and load reports."""
    transformers = require("transformers", purpose, "hf")
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_pretrained(
    auto: Literal["AutoTokenizer", "AutoImageProcessor"], name: str, revision: str | None = None
) -> HuggingFace:
    complaint = (
        "The data are texts, but no tokenizer" if auto == "AutoTokenizer" else "The data are images, but no processor"
    )
    with quiet_transformers("Preparing the data") as transformers:
        try:
            loaded = getattr(transformers, auto).from_pretrained(name, revision=revision, trust_remote_code=False)
        except Exception as error:
            fix = "Install the package" if isinstance(error, ImportError) else "Use a model made for such data"
            raise HaltwiseError(f"{complaint} could be loaded from {name} ({first_line(error)}). {fix}.") from error
    # Without its files, a tokenizer is made up of the special tokens alone, and reads every word as unknown.
    if auto == "AutoTokenizer" and len(loaded) <= len(loaded.all_special_tokens):
        raise HaltwiseError(f"{complaint} was found in {name}. Save one there, or name one with --tokenizer.")
    return loaded
