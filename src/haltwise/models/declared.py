"""What a Hugging Face model says that it is for, which is read before its weights and before the data."""

from dataclasses import dataclass, field
from typing import Self

from torch import nn

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.preprocessing import Settings
from haltwise.models.checkpoints import Checkpoint, is_offline
from haltwise.models.huggingface import OTHER_HEAD, TAGGER, sentence_settings
from haltwise.models.sentence import CROSS_ENCODER, SentenceSettings, sentence_class
from haltwise.models.sources import names_checkpoint

NEW_HEAD = "To train a new head on its body, pass transformers.AutoModel.from_pretrained(NAME) in Python."


@dataclass(frozen=True)
class Declared:
    """A model's name and its `config`, which is empty for one that is not from Hugging Face."""

    name: str = ""
    config: Settings = field(default_factory=dict)
    sentence: SentenceSettings = field(default_factory=SentenceSettings)

    @classmethod
    def by(cls, model: object) -> Self:
        """Read what `model` declares, and refuse it if no data could make it one that haltwise covers."""
        name = type(model).__name__
        if sentence_class(model):
            declared = cls(f"This {name}", {}, SentenceSettings.of_object(model))
        elif isinstance(model, nn.Module):
            config = {"problem_type": getattr(getattr(model, "config", None), "problem_type", None)}
            is_known = TAGGER in name or type(model).__module__.startswith("transformers.")
            declared = cls(f"This {name}", config | {"architectures": [name] if is_known else []})
        elif names_checkpoint(model):
            checkpoint = Checkpoint(str(model))
            adapter = checkpoint.read("adapter_config.json", assume_absent=is_offline())
            config = checkpoint.read("config.json", assume_absent=bool(adapter)) | adapter
            declared = cls(str(model), config, sentence_settings(checkpoint, config))
        else:
            return cls()
        declared.sentence.check(declared.name)
        if "ForQuestionAnswering" in declared.architecture or declared.config.get("task_type") == "QUESTION_ANS":
            raise HaltwiseError(
                f"{declared.name} is a question-answering model, which haltwise does not cover. It speeds up "
                f"classifiers, scorers, rerankers and taggers. {NEW_HEAD}"
            )
        return declared

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def output(self) -> str | None:
        """The kind of output, if that is "tokens" or "multi-label"."""
        if TAGGER in self.architecture or self.config.get("task_type") == "TOKEN_CLS":
            return "tokens"
        has_several = len(self.config.get("id2label") or "..") > 1
        is_multi_label = self.config.get("problem_type") == "multi_label_classification"
        return "multi-label" if is_multi_label and has_several else None

    def check_use(self, is_labelled: bool, ranks: bool) -> None:
        """Refuse data with which a new head would be certified in the place of what the model is used for."""
        is_body = self.architecture.endswith("Model") and not OTHER_HEAD.search(self.architecture)
        is_embedder = is_body or self.sentence.kind not in (None, CROSS_ENCODER)
        has_head = "Classification" in self.architecture or self.config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS")
        if is_embedder and not has_head and not is_labelled:
            raise HaltwiseError(
                f"{self.name} is an embedding model, and haltwise does not speed up embeddings. To make a classifier, "
                "a scorer, a reranker or a tagger of it, give data with labels."
            )
        if ranks and self.architecture.endswith("ForCausalLM") and not is_embedder:
            raise HaltwiseError(
                f"{self.name} is a language model. CrossEncoder ranks with its logits for yes and no, in a LogitScore "
                f"module, which haltwise does not run. {NEW_HEAD}"
            )
