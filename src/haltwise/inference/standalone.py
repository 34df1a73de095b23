"""An exported model's preprocessor and decoder, from its files and its metadata, without transformers."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from haltwise.inference.certificate import Json
from haltwise.inference.decoding import Decoder, LabelDecoder, LabelSetDecoder, ScoreDecoder
from haltwise.inference.entities import EntityDecoder, Windows
from haltwise.inference.errors import HaltwiseError, first_line, require
from haltwise.inference.manifest import text_checksums
from haltwise.inference.pixels import ImageProcessor, PixelPreprocessor
from haltwise.inference.preprocessing import Batch, Items, Preprocessor, TextPreprocessor, chunks
from haltwise.inference.ranking import Candidates, RankingDecoder
from haltwise.inference.resizer import Resizer
from haltwise.inference.tokenising import PARTS, Backend


def decoder_of(facts: Json) -> Decoder:
    if "classes" in facts:
        return LabelDecoder(facts["classes"])
    if "tags" in facts:
        return EntityDecoder(facts["tags"])
    kinds = {"labels": LabelSetDecoder, "score": ScoreDecoder, "ranking": RankingDecoder}
    for key in kinds.keys() & facts.keys():
        decoder: Decoder = kinds[key](**facts[key])
        return decoder
    raise HaltwiseError("This file has a kind of output that this haltwise does not know. Upgrade haltwise.")


def preprocessor_of(facts: Json, folder: Path, input_names: Sequence[str]) -> Preprocessor:
    """Open an exported model's preprocessor. It needs transformers only where haltwise cannot do exactly the same."""
    options = dict(facts["preprocessing"])
    kind = options.pop("kind")
    if kind == PixelPreprocessor.kind:
        return PixelPreprocessor(**options)
    if kind == Arrays.kind:
        return Arrays()
    if not folder.is_dir():
        raise HaltwiseError(f"Expected the model's preprocessing in {folder}, but it is missing. Copy it there too.")
    is_exact = facts.get("standalone")
    try:
        _check_files(folder, facts.get("preprocessor_files", {}))
        if kind == ImageProcessor.kind:
            resizer = Resizer(json.loads((folder / "preprocessor_config.json").read_bytes()))
            suffices = resizer.is_plain if is_exact is None else is_exact and not resizer.limits_length
            return ImageProcessor(resizer) if suffices else ImageProcessor.read(folder, {})
        texts = {each.kind: each for each in (TextPreprocessor, Windows, Candidates)}[kind]
        if is_exact is False or not (folder / "tokenizer.json").exists():
            return texts.read(folder, options)
        return texts(FileTokenizer(folder, options["max_length"], input_names), **options)
    except HaltwiseError:
        raise
    except Exception as error:  # The tokenizers package raises no narrower kind.
        raise HaltwiseError(f"{folder} is damaged ({first_line(error)}). Restore it, or export again.") from error


def _check_files(folder: Path, expected: dict[str, str]) -> None:
    """Refuse a folder other than the one that the graph was exported with. An earlier release recorded no files."""
    found = text_checksums(folder) if expected else {}
    if changed := [name for name, digest in expected.items() if found.get(name) != digest]:
        raise HaltwiseError(
            f"Expected the preprocessing that this model was exported with, but {folder} has another or no "
            f"{', '.join(changed)}. Copy the file and its folder together, or export again."
        )


class FileTokenizer:
    """As much of a transformers tokenizer as the preprocessors use. It gives the inputs that have these `names`."""

    def __init__(self, folder: Path, max_length: int, names: Sequence[str]) -> None:
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        tokenizers = require("tokenizers", "Reading texts", "hf")
        self.backend_tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.backend_tokenizer.no_padding()
        stored = self.backend_tokenizer.truncation or {}
        self.truncation_side = config.get("truncation_side") or stored.get("direction", "right")
        self.backend_tokenizer.enable_truncation(max_length, direction=self.truncation_side)
        self.backend_tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
        self.pad_token_id = self._id(config.get("pad_token")) or 0
        self.unk_token_id = self._id(config.get("unk_token"))
        self.pad_token_type_id = 0
        self.encode = Backend(self.backend_tokenizer, [name for name in PARTS if name in names or name == "input_ids"])

    def __call__(self, *sides: Sequence[str], **options: object) -> SimpleNamespace:
        return SimpleNamespace(data=self.encode(list(zip(*sides, strict=True))))

    def __deepcopy__(self, memo: object) -> "FileTokenizer":
        """Share this tokenizer, since no call changes it."""
        return self

    def _id(self, token: str | Json | None) -> int | None:
        content = token.get("content") if isinstance(token, dict) else token
        return None if content is None else self.backend_tokenizer.token_to_id(content)


class Arrays(Preprocessor):
    """Rows that are the model's inputs already: each an array, or a tuple or a mapping of arrays."""

    kind = "rows"
    takes = "tensor"

    def batches(self, items: Items, size: int, sort: bool = False) -> Iterator[Batch]:
        for rows in chunks(range(len(items)), size):
            first = items[rows[0]]
            if isinstance(first, dict):
                yield rows, {name: _stacked([items[row][name] for row in rows]) for name in first}
            elif isinstance(first, tuple):
                yield rows, tuple(map(_stacked, zip(*(items[row] for row in rows), strict=True)))
            else:
                yield rows, _stacked([items[row] for row in rows])


def _stacked(rows: Items) -> np.ndarray:
    try:
        array = np.stack(rows)
    except ValueError as error:
        raise HaltwiseError(f"Expected rows of one shape ({first_line(error)}). Pad them.") from error
    if array.dtype == np.uint8 and array.ndim > 2:
        return array.astype(np.float32) / 255
    return array.astype(np.float32) if array.dtype.kind == "f" else array
