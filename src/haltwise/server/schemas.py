"""The bodies of requests and responses: those of text-embeddings-inference (TEI), Hugging Face's clients and Cohere."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2)]
Scores = Annotated[
    list[float] | None, Field(description="One for each document. A model that was fitted with them needs them.")
]
Truncate = Annotated[bool | None, Field(description="If false, a text that is too long is refused, not cut.")]
ErrorType = Literal["Backend", "Empty", "Overloaded", "Tokenizer", "Unauthorized", "Validation"]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)


class Parameters(Body):
    top_k: Annotated[int, Field(ge=1)] | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    aggregation_strategy: str | None = None
    ignore_labels: list[str] | None = None


class PredictRequest(Body):
    inputs: str | list[str] | list[TextOrPair] = Field(
        description='A text; a pair, ["a", "b"]; or a batch, [["a"], ["b"]]. An image is sent in base64.',
        examples=["I like it."],
    )
    raw_scores: bool = False
    truncate: Truncate = None
    parameters: Parameters | None = Field(
        default=None, description="With these, as Hugging Face's clients send them, a list of texts is a batch."
    )


class RerankRequest(Body):
    query: str
    texts: list[str]
    retriever_scores: Scores = None
    raw_scores: bool = False
    return_text: bool = False
    truncate: Truncate = None


class CohereRequest(Body):
    model: str | None = None
    query: str
    documents: list[str]
    retriever_scores: Scores = None
    top_n: Annotated[int, Field(ge=1)] | None = None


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


PredictResponse = list[Prediction] | list[list[Prediction]] | list[Entity] | list[list[Entity]]
