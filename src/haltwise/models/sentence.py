"""What sentence-transformers puts around a model of transformers, read from a checkpoint or from an object."""

from dataclasses import dataclass, field
from typing import Self

import torch

from haltwise.inference.errors import HaltwiseError
from haltwise.inference.huggingface import HuggingFace
from haltwise.inference.preprocessing import Settings
from haltwise.models.checkpoints import Checkpoint

CROSS_ENCODER = "CrossEncoder"
OWN_MODULE = "In Python, pass fit a module that returns the scores, with tokenizer=."
#: The options of a tokenizer's call that haltwise follows, with the values that it can follow; None for any.
FOLLOWED = {"max_length": None, "padding": None, "truncation": (True, "longest_first")}


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults are those of a model that sentence-transformers did not save."""

    #: The class that runs it, such as "CrossEncoder" or "SentenceTransformer".
    kind: str | None = None
    #: The class names of the transformer and of the modules after it.
    modules: tuple[str, ...] = ()
    max_length: int | None = None
    prompt: str = ""
    lowercase: bool = False
    #: The names of the pooling's modes.
    pooling: str = ""
    #: The class name of the function on a cross-encoder's logits, if one is named.
    activation: str | None = None
    #: Whether inputs go through the tokenizer's chat template. None means that they do if there is one.
    uses_template: bool | None = None
    #: The options with which the tokenizer is called.
    tokenizing: Settings = field(default_factory=dict)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, config: Settings, assume_absent: bool) -> Self:
        """Read the settings from the files beside a model. See `Checkpoint.read` for `assume_absent`."""
        modules = checkpoint.read("modules.json", assume_absent=assume_absent, kind=list)
        assume_absent = assume_absent and not modules
        model = checkpoint.read("config_sentence_transformers.json", assume_absent=assume_absent)
        transformer = checkpoint.read("sentence_bert_config.json", assume_absent=assume_absent)
        paths = {_class_name(module.get("type")): module.get("path") for module in modules}
        pooling = checkpoint.read(f"{paths.get('Pooling', '1_Pooling')}/config.json", assume_absent=not modules)
        kind = model.get("model_type") or ("SentenceTransformer" if modules else None)
        names = [_class_name(module.get("type")) for module in modules]
        return cls._of(kind, names, config, model, transformer, pooling)

    @classmethod
    def of_object(cls, encoder: HuggingFace) -> Self:
        """Read the settings from a `CrossEncoder` or a `SentenceTransformer`, whose attributes may have changed."""
        # Before version 5.4, a CrossEncoder held its model and its activation, and no modules.
        activation = getattr(encoder, "activation_fn", None)
        modules = [each for each in encoder.children() if each is not activation]
        names = ["Transformer" if hasattr(each, "base_model_prefix") else type(each).__name__ for each in modules]
        model = {name: getattr(encoder, name, None) for name in ("prompts", "default_prompt_name")}
        model["activation_fn"] = activation and _activation_name(activation)
        transformer = vars(modules[0]) | {"max_seq_length": getattr(encoder, "max_seq_length", None)}
        pooling: Settings = next((each.get_config_dict() for each in modules if type(each).__name__ == "Pooling"), {})
        return cls._of(sentence_class(encoder), names, {}, model, transformer, pooling)

    @classmethod
    def of_config(cls, config: Settings) -> Self:
        """Read the settings from a model's configuration alone, in which earlier versions named the activation."""
        return cls._of(None, [], config, {}, {}, {})

    @classmethod
    def _of(
        cls,
        kind: str | None,
        modules: list[str],
        config: Settings,
        model: Settings,
        transformer: Settings,
        pooling: Settings,
    ) -> Self:
        activation = (
            model.get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        processing = transformer.get("processing_kwargs") or {}
        tokenizing = (processing.get("text") or {}) | (processing.get("common") or {})
        modalities = transformer.get("modality_config")
        return cls(
            kind=kind or (CROSS_ENCODER if activation else None),
            modules=tuple(modules),
            max_length=tokenizing.get("max_length") or transformer.get("max_seq_length"),
            prompt=(model.get("prompts") or {}).get(model.get("default_prompt_name")) or "",
            lowercase=bool(transformer.get("do_lower_case")),
            pooling=str(pooling.get("pooling_mode") or [name for name, value in pooling.items() if value is True]),
            activation=activation and _class_name(activation),
            uses_template=None if modalities is None else "message" in modalities,
            tokenizing=tokenizing,
        )

    def check(self, name: str) -> None:
        """Refuse, by its name, any part of the model `name` that haltwise would leave out."""
        if self.modules and not self.modules[0].endswith("Transformer"):
            raise HaltwiseError(
                f"Expected a model that begins with a Transformer module, but {name} begins with {self.modules[0]}, "
                "which has no layers to exit from. Use another model."
            )
        if self.kind != CROSS_ENCODER:  # An embedding has no answers to keep, so its body gets a new head.
            return
        if further := self.modules[1:]:
            raise HaltwiseError(
                f"Expected a CrossEncoder that is one sequence classifier, but {name} gets its scores from "
                f"{' and '.join(further)}, which haltwise does not run. {OWN_MODULE}"
            )
        if self.activation not in (None, "Identity", "Sigmoid", "Softmax"):
            raise HaltwiseError(
                f"Expected a sigmoid, a softmax or no activation, but that of {name} is {self.activation}. Pass "
                "CrossEncoder(NAME, activation_fn=torch.nn.Identity()), and apply yours to the scores."
            )
        for option, value in self.tokenizing.items():
            if option not in FOLLOWED or value not in (FOLLOWED[option] or [value]):
                raise HaltwiseError(
                    f"{name} tokenises with {option}={value!r}, which haltwise does not. Remove that from its "
                    "processing_kwargs."
                )


def sentence_class(model: object) -> str | None:
    """Name the model class of sentence-transformers that `model` is an instance of, if it is of any."""
    names = {kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("sentence_transformers.")}
    return next(iter(names & {CROSS_ENCODER, "SentenceTransformer", "SparseEncoder"}), None)


def _class_name(path: object) -> str:
    return str(path).rpartition(".")[2]


def _activation_name(function: HuggingFace) -> str:
    """Name an activation by what it computes, since it may be a plain function."""
    logits = torch.linspace(-30, 30, 24).view(3, 8).T
    known = {"Identity": logits, "Sigmoid": logits.sigmoid(), "Softmax": logits.softmax(1)}
    found = function(logits.clone())
    own = getattr(function, "__name__", type(function).__name__)
    return next((name for name, values in known.items() if torch.equal(found, values)), own)
