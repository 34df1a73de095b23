"""Measuring what the model would have to read of a request, before it reads any of it."""

from collections.abc import Mapping, Sequence
from string import ascii_letters
from typing import Any

from haltwise.inference.entities import Windows
from haltwise.inference.images import Packed, opened
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.prediction.cutting import check_cutting
from haltwise.server.schemas import Refusal

#: Texts of more characters than this are slow to measure.
MANY_CHARACTERS = 2**15
#: A request is large with over this many tokens, pixels or images.
MANY_TOKENS = 8192
MANY_PIXELS = 16_000_000
MANY_IMAGES = 32
#: The estimate takes a token for this many characters, or for each byte that is no English letter if that is more.
LETTERS = 4
#: From this many characters on it is large even if few tokens are read, since finding them takes time.
HUGE_CHARACTERS = 2**18
#: This many characters count as a token even if they give none, as spaces do. They are tokenised all the same.
CHARACTERS = 16
#: A zero-shot classifier reads a hypothesis of about this many tokens after each text.
HYPOTHESIS = 8
#: In one image, and in one request.
MOST_PIXELS = 64_000_000
MOST_PIXELS_IN_ALL = 8 * MOST_PIXELS
#: An image is resized by its shorter side, so a thinner one would grow without bound.
THINNEST = 100


def check_count(inputs: int, most: int) -> None:
    if not inputs:
        raise Refusal(400, "Empty", "Expected at least one input, but got none.")
    if inputs > most:
        fix = "Send fewer, or raise --max-inputs."
        raise Refusal(413, "Validation", f"Expected at most {most:,} inputs, but got {inputs:,}. {fix}")


def texts_of(preprocessor: TextPreprocessor, items: Sequence[object]) -> list[str]:
    """List all texts of the `items`. A query is there once for each of its documents."""
    return [text for row in preprocessor.plain(items)[1] for text in ([row] if isinstance(row, str) else row)]


def is_plainly_small(texts: Sequence[str], most: int, passes: int) -> bool:
    """Tell whether `passes` over `texts` are surely within `most` tokens and, by an estimate, not large."""
    # A character is at most four bytes, and so at most four tokens.
    if passes * sum(4 * len(text) + _added(passes) for text in texts) >= min(most, 4 * LETTERS * MANY_TOKENS):
        return False
    others = "".join(texts).encode(errors="replace").translate(None, ascii_letters.encode())
    return passes * (len(others) + len(texts) * _added(passes)) < MANY_TOKENS


def _added(passes: int) -> int:
    return HYPOTHESIS if passes > 1 else 0


def check_texts(
    preprocessor: TextPreprocessor, items: Sequence[object], cutting: Mapping[str, Any], most: int, passes: int
) -> bool:
    """Refuse texts whose `passes` read over `most` tokens, or that `cutting` would cut otherwise.

    Returns whether they are large.
    """
    is_whole = isinstance(preprocessor, Windows)
    tokens = 0
    for size in preprocessor.sizes(items, most if is_whole else 0):
        check_cutting(preprocessor, [size], cutting)
        read = size.total if is_whole else min(size.total + _added(passes), preprocessor.max_length)
        tokens += max(passes * read, size.characters // CHARACTERS)
        if tokens > most:
            raise Refusal(
                413,
                "Validation",
                f"Expected at most {most:,} tokens for the model to read, but got more. A query counts once for each "
                "document, and a text once for each candidate label. Send less, or raise --max-tokens.",
            )
    return tokens > MANY_TOKENS or sum(map(len, texts_of(preprocessor, items))) >= HUGE_CHARACTERS


def check_images(images: Sequence[Packed]) -> bool:
    """Refuse images that cost too much to decode, by their headers. Returns whether they are large."""
    pixels = 0
    for image in images:
        with opened(image) as header:
            width, height = header.size
        if width * height > MOST_PIXELS or max(width, height) > THINNEST * min(width, height):
            expected = f"at most {MOST_PIXELS:,} pixels, with no side {THINNEST} times the other"
            raise Refusal(413, "Validation", f"Expected an image of {expected}, but got {width} x {height}.")
        pixels += width * height
    if pixels > MOST_PIXELS_IN_ALL:
        fix = "Send fewer images, or smaller ones."
        raise Refusal(413, "Validation", f"Expected at most {MOST_PIXELS_IN_ALL:,} pixels, but got {pixels:,}. {fix}")
    return pixels > MANY_PIXELS or len(images) > MANY_IMAGES
