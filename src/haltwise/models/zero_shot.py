"""An NLI model as an ordinary classifier, which takes a text's own tokens and gives a logit for each label."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.huggingface import HuggingFace
from haltwise.inference.preprocessing import TEXTS, Settings, TextPreprocessor
from haltwise.inference.zero_shot import ZeroShot
from haltwise.models.fingerprints import digest
from haltwise.models.inputs import Inputs
from haltwise.models.sources import Source, restore_source

#: The classifiers that pick their last </s> by a mask, which torch.export cannot follow.
READ_LAST_TOKEN = ("BartForSequenceClassification", "MBartForSequenceClassification")


@dataclass(frozen=True)
class PairFormat:
    """How a tokenizer pairs a text with each hypothesis: as `blanks`, into which the text's tokens go at `start`."""

    #: For each input but the mask, and each hypothesis, the pair without its text.
    blanks: dict[str, list[list[int]]]
    start: int
    text_type: int
    #: How many special tokens come before a lone text, and how many there are in all.
    leading: int
    specials: int
    limit: int
    cuts_left: bool
    pad_id: int

    @classmethod
    def of(cls, preprocessor: TextPreprocessor, hypotheses: list[str]) -> Self:
        """Find the format by tokenising one text alone and in each pair."""
        tokenizer = preprocessor.tokenizer
        text = TEXTS[1]
        own = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        alone = tokenizer(text, verbose=False)["input_ids"]
        pairs = tokenizer([[text, hypothesis] for hypothesis in hypotheses], verbose=False)
        start = _place(own, pairs["input_ids"][0])
        names = [name for name in ("input_ids", "token_type_ids") if name in pairs]
        blanks = {name: [row[:start] + row[start + len(own) :] for row in pairs[name]] for name in names}
        for hypothesis, blank in zip(hypotheses, blanks["input_ids"], strict=True):
            if len(blank) >= preprocessor.max_length:
                raise HaltwiseError(
                    f"Expected hypotheses that leave room for a text in the model's {preprocessor.max_length} tokens, "
                    f"but {hypothesis!r:.80} takes {len(blank)}. Shorten the label or the template."
                )
        return cls(
            blanks=blanks,
            start=start,
            text_type=pairs["token_type_ids"][0][start] if "token_type_ids" in pairs else 0,
            leading=_place(own, alone),
            specials=len(alone) - len(own),
            limit=preprocessor.max_length,
            cuts_left=preprocessor.cut_side == "left",
            pad_id=int(preprocessor.pad_id or 0),
        )

    @property
    def text_limit(self) -> int:
        """The most tokens of a lone text, with its special ones, that any pair has room for."""
        return self.limit - min(map(len, self.blanks["input_ids"])) + self.specials


def _place(part: list[int], whole: list[int]) -> int:
    for start in range(len(whole)):
        if whole[start : start + len(part)] == part:
            return start
    raise HaltwiseError(
        "This tokenizer reads a text otherwise in a pair than alone, so haltwise cannot build its pairs. Fit a "
        "function that calls the pipeline instead."
    )


def entailment_id(config: HuggingFace) -> int:
    """Find the logit of entailment as transformers' pipeline does. It is -1, the last, if no label is named so."""
    return next((int(at) for label, at in (config.label2id or {}).items() if label.lower().startswith("entail")), -1)


class ZeroShotClassifier(nn.Module):
    """Gives logits whose softmax, or for `multi_label` whose sigmoid, is the answer of transformers' pipeline."""

    def __init__(self, nli: HuggingFace, asked: ZeroShot, form: PairFormat) -> None:
        super().__init__()
        self.nli = nli
        self.config = nli.config
        self.config.get_text_config().pad_token_id = form.pad_id
        self.asked = asked
        self.form = form
        self.entailment = entailment_id(nli.config)
        self.pads_left = getattr(nli.config, "summary_type", None) == "last"  # XLNet reads the very last position.
        blanks = [pad_sequence(list(map(torch.tensor, rows)), batch_first=True) for rows in form.blanks.values()]
        self.blanks = nn.Buffer(torch.stack(blanks))
        self.sizes = nn.Buffer(torch.tensor([[len(row)] for row in form.blanks["input_ids"]]))
        self.to(nli.device).eval()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Give logits (rows, labels) for texts (rows, length), each tokenised alone and padded on either side."""
        return self.per_label(self._judged(self.pairs(input_ids, attention_mask)))

    def per_label(self, logits: Tensor) -> Tensor:
        """Turn the NLI model's logits (rows * labels, classes) into one for each label, (rows, labels)."""
        logits = logits.unflatten(0, (-1, len(self.sizes)))
        entailed = logits[..., self.entailment]
        return entailed - logits[..., -1 if self.entailment == 0 else 0] if self.asked.multi_label else entailed

    def pairs(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Inputs:
        """Make the NLI model's inputs (rows * labels, length). Only the text is cut, as far as each pair needs."""
        form = self.form
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask.long())[:, None]
        rows, length = input_ids.shape
        labels, longest = self.blanks.shape[1:]
        # Each of these is (rows, labels, 1) or spreads to it.
        tokens = (mask.sum(2, keepdim=True) - form.specials).clamp(min=0)
        kept = torch.minimum(tokens, form.limit - self.sizes)
        first = (mask.cumsum(2) == 0).sum(2, keepdim=True) + form.leading
        if form.cuts_left:
            first = first + tokens - kept

        # Unlike min, this leaves the exported graph open to texts on either side of the limit.
        width = torch.sym_min(length + (longest - form.specials), form.limit)
        at = torch.arange(width, device=input_ids.device).expand(rows, labels, -1)
        if self.pads_left:
            at = at + (kept + self.sizes - width)
        is_real = (at >= 0) & (at < kept + self.sizes)
        is_text = (at >= form.start) & (at < form.start + kept)
        in_text = torch.where(is_text, at - form.start + first, 0).clamp(max=length - 1)
        in_blank = torch.where(at < form.start, at, at - kept).clamp(0, longest - 1)

        text = input_ids.gather(1, in_text.flatten(1)).unflatten(1, (labels, -1))
        ids, *types = (blank.expand(rows, -1, -1).gather(2, in_blank) for blank in self.blanks)
        inputs = {"input_ids": text.where(is_text, ids).where(is_real, form.pad_id), "attention_mask": is_real.long()}
        if types:
            inputs["token_type_ids"] = types[0].where(~is_text, form.text_type)
        return {name: values.flatten(0, 1) for name, values in inputs.items()}

    def _judged(self, pairs: Inputs) -> Tensor:
        """Run the NLI model on these pairs, and return its logits."""
        if type(self.nli).__name__ not in READ_LAST_TOKEN:
            return cast(Tensor, self.nli(**pairs).logits)
        states = self.nli.model(pairs["input_ids"], pairs["attention_mask"])[0]
        positions = torch.arange(states.shape[1], device=states.device)
        last = (positions * (pairs["input_ids"] == self.config.eos_token_id)).amax(1)
        chosen = states.gather(1, last[:, None, None].expand_as(states[:, :1]))[:, 0]
        return cast(Tensor, self.nli.classification_head(chosen))


@dataclass(frozen=True, kw_only=True)
class ZeroShotSource(Source):
    """A zero-shot classifier, which is saved as its `nli` model and the tokens of its hypotheses."""

    nli: Source
    form: PairFormat
    zero_shot: ZeroShot

    @classmethod
    def of(cls, nli: Source, asked: ZeroShot, form: PairFormat) -> Self:
        return cls(ZeroShotClassifier(nli.model, asked, form), nli=nli, form=form, zero_shot=asked)

    @classmethod
    def restore(cls, state: Settings, model: nn.Module | str | Path | None, kept: Path) -> Self:
        """Open the classifier whose `state` this is. The other arguments are those of `restore_source`."""
        nli = restore_source(state | {"fingerprint": state["nli"]["fingerprint"]}, nli_in(model), kept=kept)
        return cls.of(nli, ZeroShot(**state["zero_shot"]), PairFormat(**state["nli"]["format"]))

    @property
    def class_names(self) -> list[str]:
        return self.zero_shot.candidate_labels

    def fingerprint(self) -> str:
        # Other labels make another reference of the same weights.
        return digest(self.nli.fingerprint(), self.zero_shot, self.form)

    def move_to(self, device: torch.device) -> None:
        self.nli.move_to(device)
        self.model.to(device)

    def state(self) -> Settings:
        state = self.nli.state()
        pairs = {"fingerprint": state["fingerprint"], "format": asdict(self.form)}
        return state | {"fingerprint": self.fingerprint(), "zero_shot": asdict(self.zero_shot), "nli": pairs}

    def keeping(self) -> Self:
        return replace(self, nli=self.nli.keeping())

    def write(self, folder: Path) -> None:
        self.nli.write(folder)


def nli_in(model: Any) -> Any:
    """Take the NLI model out of a zero-shot pipeline or classifier. Anything else is returned as it is."""
    return model.nli if isinstance(model, ZeroShotClassifier) else model.model if is_pipeline(model) else model


def is_pipeline(model: object) -> bool:
    """Check for transformers' zero-shot pipeline. A subclass may answer otherwise, and counts as a function."""
    kind = type(model)
    return kind.__name__ == "ZeroShotClassificationPipeline" and kind.__module__.startswith("transformers.")


def passes_in(model: nn.Module) -> int:
    """Count the rows that `model` makes of each that it is fed: one for every label of a zero-shot classifier."""
    classifiers = (each for each in model.modules() if isinstance(each, ZeroShotClassifier))
    return max((len(each.asked.candidate_labels) for each in classifiers), default=1)
