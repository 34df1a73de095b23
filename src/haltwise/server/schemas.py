"""The bodies of requests and responses: those of text-embeddings-inference (TEI), Hugging Face's clients and Cohere."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

T = TypeVar("T")

#: Without `fail_fast`, a list of a million wrong values gives a million errors.
Many = Annotated[list[T], Field(fail_fast=True)]
Positive = Annotated[int, Field(ge=1)]
TextOrPair = Annotated[Many[str], Field(min_length=1, max_length=2)]
Scores = Annotated[
    Many[float] | None, Field(description="One for each document. A model that was fitted with them needs them.")
]
ErrorType = Literal["Backend", "Empty", "Overloaded", "Tokenizer", "Unauthorized", "Validation"]


class Body(BaseModel):
    """An option that is not known here may change the answer elsewhere, so it is refused unless it is null."""

    model_config = ConfigDict(strict=True, extra="allow")
    #: Clients send these, and they change no answer.
    ignored: ClassVar[set[str]] = {"model", "options", "priority", "user", "padding", "batch_size", "num_workers"}

    @model_validator(mode="after")
    def refuse_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.ignored:
                raise ValueError(f"{name!r:.60} is none of the options {', '.join(type(self).model_fields)}")
        return self


class CutBody(Body):
    """A request with TEI's options for long texts."""

    truncate: bool | None = Field(default=None, description="If false, a text that is too long is refused, not cut.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = Field(
        default=None, description="If it is not the model's own, a text that is too long is refused."
    )


class Parameters(Body):
    top_k: Positive | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    aggregation_strategy: str | None = None
    ignore_labels: Many[str] | None = None
    truncation: bool | str | None = None
    max_length: Positive | None = None
    stride: int | None = None
    candidate_labels: str | Many[str] | None = None
    hypothesis_template: str | None = None
    multi_label: bool | None = None


class PredictRequest(CutBody):
    inputs: str | Many[str] | Many[TextOrPair] = Field(
        description='A text; a pair, ["a", "b"]; or a batch, [["a"], ["b"]]. An image is sent in base64.',
        examples=["I like it."],
    )
    raw_scores: bool = False
    parameters: Parameters | None = Field(
        default=None, description="With these, as Hugging Face's clients send them, a list of texts is a batch."
    )


class Document(BaseModel):
    text: str


class RerankRequest(CutBody):
    """With `texts` the response is TEI's, and with `documents` it is Cohere's."""

    query: str
    texts: Many[str] | None = None
    documents: Many[str | Document] | None = None
    retriever_scores: Scores = None
    raw_scores: bool = False
    top_n: Positive | None = None
    return_text: bool = False
    return_documents: bool | None = Field(default=None, description="By default they are, except by /v2/rerank.")
    max_tokens_per_doc: Positive | None = Field(default=None, description="Each document is first cut to so many.")
    max_chunks_per_doc: Positive | None = Field(default=None, description="Above 1, a long document is refused.")
    rank_fields: Annotated[Many[Literal["text"]], Field(max_length=1)] | None = None

    @model_validator(mode="after")
    def need_candidates(self) -> Self:
        if (self.texts is None) == (self.documents is None):
            raise ValueError("it needs either texts or documents")
        return self

    def candidates(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.texts or self.documents or ()]


class Prediction(BaseModel):
    label: str
    score: float | None


class Entity(BaseModel):
    entity_group: str
    score: float
    word: str
    start: int
    end: int


class Rank(BaseModel):
    index: int
    score: float
    text: str | None = None


class CohereResult(BaseModel):
    index: int
    relevance_score: float
    document: Document | None = None
    text: str | None = None


class CohereResponse(BaseModel):
    id: str
    results: list[CohereResult]
    meta: dict[str, Any]


class Error(BaseModel):
    """`message` repeats `error`, for Cohere's clients."""

    error: str
    error_type: ErrorType
    message: str


class Refusal(Exception):
    def __init__(self, status: int, kind: ErrorType, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": message, "error_type": kind, "message": message}


RerankResponse = list[Rank] | CohereResponse
PredictResponse = list[Prediction] | list[list[Prediction]] | list[Entity] | list[list[Entity]]
