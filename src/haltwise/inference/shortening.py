"""Finding the part of a long text that a model reads, without tokenising the rest.

A tokenizer cuts a text only after it has made all its tokens. For a pair it even keeps every combination of the two
texts' surplus, so that its memory grows with the product of their lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

#: A first guess at the characters of one token.
CHARACTERS = 6
#: Cutting a text changes at most this many tokens before the cut. WordPiece splits words of up to 100 characters.
MARGIN = 128
#: Two texts are compared in length up to this many tokens past the limit.
COMPARED = 20_000


@dataclass
class Shortener:
    """Shortens texts for a tokenizer of transformers, which keeps their end if `keeps_end`.

    It remembers each text that it has seen, since a query comes with every document. So it is made for one request.
    """

    tokenizer: Any
    keeps_end: bool = False
    seen: dict[tuple[str, int], list[int]] = field(default_factory=dict)

    def shortened(self, texts: Sequence[str], limit: int) -> list[str]:
        """Shorten a text or a pair, so that cutting it at `limit` tokens still gives the same tokens."""
        counts = [limit + MARGIN] * len(texts)
        if len(texts) == 2:
            # Where both are cut, an odd token goes to the longer. So that must stay the longer.
            counts[self._longer(texts, limit + COMPARED)] += 3 * MARGIN
        return [self.kept(text, count, MARGIN) for text, count in zip(texts, counts, strict=True)]

    def kept(self, text: str, count: int, slack: int = 0) -> str:
        """Cut `text` to `count` tokens, if it has over `slack` more than that."""
        reach = self.reach(text, count + slack + 1)
        return self._part(text, reach[count - 1]) if len(reach) > count + slack else text

    def reach(self, text: str, count: int) -> list[int]:
        """Count the characters that hold one token of `text`, two tokens and so on, for at least `count` or for all."""
        # A power of two, so that `seen` has it more often.
        size = 1 << (CHARACTERS // 2 * (count + MARGIN)).bit_length()
        while size < len(text) and len(self._reach(text, size)) < count + MARGIN:
            size *= 4
        return self._reach(text, min(size, len(text)))

    def _longer(self, pair: Sequence[str], most: int) -> int:
        """Find which text has more tokens or, if both have over `most`, more characters. In a tie it is the second."""
        enough = min(len(self.reach(min(pair, key=len), most)), most) + 1
        first, second = (min(len(self.reach(text, enough)), enough) for text in pair)
        return int(len(pair[0]) <= len(pair[1]) if min(first, second) > most else first <= second)

    def _reach(self, text: str, size: int) -> list[int]:
        if (text, size) not in self.seen:
            part = self._part(text, size)
            if hasattr(self.tokenizer, "backend_tokenizer"):
                # Unlike `encode`, this lets other threads run meanwhile.
                [first] = self.tokenizer.backend_tokenizer.encode_batch([part], add_special_tokens=False)
                spans = (span for each in (first, *first.overflowing) for span in each.offsets)
                reach = sorted(size - start if self.keeps_end else end for start, end in spans)
            else:  # A tokenizer in Python does not say where its tokens are, so nothing is shortened.
                reach = [len(text)] * len(self.tokenizer.tokenize(part))
            self.seen[text, size] = reach
        return self.seen[text, size]

    def _part(self, text: str, size: int) -> str:
        return text[len(text) - size :] if self.keeps_end else text[:size]
