"""What each route answers."""

import asyncio
import base64
import binascii
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse

from haltwise.inference.certificate import Json
from haltwise.inference.decoding import ScoreDecoder, sigmoid
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.images import Packed, opened
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.inference.ranking import Query, RankingDecoder
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.pipelines import as_item, check_aggregation, label_scores
from haltwise.server.batcher import Answer, Batcher
from haltwise.server.gate import Limits
from haltwise.server.schemas import CohereRequest, Parameters, PredictRequest, Refusal, RerankRequest

Body = TypeVar("Body", bound=BaseModel)

MOST_PIXELS = 64_000_000
#: An image is resized by its shorter side, so a thinner one would grow without bound.
THINNEST = 100
#: As nginx says that a client has gone. Nobody receives it.
GONE = 499


@dataclass
class Routes:
    model: Answerer
    batcher: Batcher
    limits: Limits

    async def predict(self, request: Request) -> JSONResponse:
        """Classify or score texts, pairs or images, or find entities."""
        if self.model.preprocessor.takes == "image":
            body, items, is_batch = await self._images(request)
        else:
            body = _parsed(PredictRequest, await request.body())
            items, is_batch = self._texts(body)
        options = body.parameters or Parameters()
        check_aggregation(options.aggregation_strategy)
        answers = await self._answers(request, items, len(items), body.truncate)
        rows = []
        for result, row in answers:
            if hasattr(result, "entities"):
                ignored = options.ignore_labels or ()
                rows.append([each for each in result.entities[row] if each["entity_group"] not in ignored])
            else:
                function = "none" if body.raw_scores else options.function_to_apply
                rows.append(label_scores(self.model, result, row, function)[: options.top_k])
        return _json(rows if is_batch else rows[0])

    async def rerank(self, request: Request) -> JSONResponse:
        """Order texts by their relevance to a query, as text-embeddings-inference does."""
        body = _parsed(RerankRequest, await request.body())
        logits = await self._logits(
            request, Query.checked(body.query, body.texts, body.retriever_scores), body.truncate
        )
        scores = logits if body.raw_scores else sigmoid(logits)
        ranks: list[Json] = [{"index": index, "score": float(scores[index])} for index in _best_first(logits)]
        return _json([each | {"text": body.texts[each["index"]]} for each in ranks] if body.return_text else ranks)

    async def cohere_rerank(self, request: Request) -> JSONResponse:
        """Order documents by their relevance to a query, as Cohere does."""
        body = _parsed(CohereRequest, await request.body())
        logits = await self._logits(request, Query.checked(body.query, body.documents, body.retriever_scores), None)
        scores = sigmoid(logits)
        results = [{"index": at, "relevance_score": float(scores[at])} for at in _best_first(logits)[: body.top_n]]
        covered = getattr(self.model.decoder, "top_k", len(results))
        if body.top_n and len(results) > covered:
            warn(f"A request asked for more than the top {covered}, which the certificate covers.")
        return _json({"id": str(uuid.uuid4()), "results": results, "meta": {"api_version": {"version": "2"}}})

    def _texts(self, body: PredictRequest) -> tuple[list[object], bool]:
        """The items, and whether the response is a list of their answers."""
        inputs: Any = body.inputs
        finds_entities = self.model.decoder.kind == "tokens"
        if isinstance(inputs, str):
            return [as_item(self.model, [inputs])], body.parameters is not None and not finds_entities
        if not inputs or isinstance(inputs[0], list):
            return [as_item(self.model, texts) for texts in inputs], True
        if body.parameters is not None or finds_entities:
            return [as_item(self.model, [text]) for text in inputs], True
        if len(inputs) > 2:
            raise HaltwiseError(
                f'Expected a text or a pair, but got {len(inputs)} texts. Send a batch as [["a"], ["b"]].'
            )
        return [as_item(self.model, inputs)], False

    async def _images(self, request: Request) -> tuple[PredictRequest, list[object], bool]:
        """From the body itself, from the files of a form, or from JSON with base64."""
        kind = request.headers.get("content-type", "")
        body = PredictRequest(inputs="")
        if kind.startswith("multipart/"):
            async with request.form(max_files=self.limits.inputs + 1) as form:
                files = [await each.read() for _, each in form.multi_items() if isinstance(each, UploadFile)]
            is_batch = len(files) > 1
        elif kind.startswith("application/json"):
            body = _parsed(PredictRequest, await request.body())
            is_batch = not isinstance(body.inputs, str)
            files = list(map(_decoded, body.inputs if is_batch else [body.inputs]))
        else:
            is_batch = False
            files = [await request.body()]
        return body, [_checked(Packed(f"number {at}", content)) for at, content in enumerate(files, 1)], is_batch

    async def _logits(self, request: Request, query: Query, truncate: bool | None) -> np.ndarray:
        """Of each document. A scorer of pairs reranks too, by scoring every one."""
        decoder = self.model.decoder
        if isinstance(decoder, RankingDecoder):
            [(result, row)] = await self._answers(request, [query], len(query.documents), truncate)
            return np.asarray(decoder.logit(result.output[row]))
        if not isinstance(decoder, ScoreDecoder) or self.model.preprocessor.takes != "text":
            raise Refusal(
                424, "Backend", f"Expected a reranker, but this model's output is {decoder.kind}. Use /predict."
            )
        pairs = [(query.text, document) for document in query.documents]
        return np.array(
            [result.output[row, 0] for result, row in await self._answers(request, pairs, len(pairs), truncate)]
        )

    async def _answers(
        self, request: Request, items: Sequence[object], inputs: int, truncate: bool | None
    ) -> list[Answer]:
        if not inputs:
            raise Refusal(400, "Empty", "Expected at least one input, but got none.")
        if inputs > self.limits.inputs:
            fix = "Send fewer, or raise --max-inputs."
            raise Refusal(
                413, "Validation", f"Expected at most {self.limits.inputs:,} inputs, but got {inputs:,}. {fix}"
            )
        preprocessor = self.model.preprocessor
        is_strict = truncate is False and isinstance(preprocessor, TextPreprocessor)
        if is_strict and await asyncio.to_thread(preprocessor.cuts, items):  # type: ignore[attr-defined]
            raise Refusal(
                413, "Validation", "A text has more tokens than the model takes. Shorten it, or set truncate."
            )

        answers = self.batcher.submit(items)
        # The body has been read, so this waits for a disconnect.
        leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([answers, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            is_dropped = answers.cancel()
        if is_dropped:
            raise Refusal(GONE, "Backend", "The client has gone.")
        error = answers.exception()
        if error is None or isinstance(error, HaltwiseError):
            return answers.result()
        # Another library's message may quote the input, so it goes to the client alone, and not into a log.
        raise Refusal(424, "Backend", f"The model failed with {type(error).__name__}: {error}"[:300])


def _parsed(kind: type[Body], content: bytes) -> Body:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, each['loc'])) or 'the body'}: {each['msg']}" for each in error.errors()[:3]]
        raise HaltwiseError(f"Expected JSON as /docs describes it, but found: {'; '.join(faults)}.") from None


def _decoded(text: object) -> bytes:
    try:
        return base64.b64decode(str(text).rpartition("base64,")[2])
    except (binascii.Error, ValueError) as error:
        raise HaltwiseError(
            "Expected each image in base64, but got other text. Neither paths nor URLs are read."
        ) from error


def _checked(image: Packed) -> Packed:
    with opened(image) as header:
        width, height = header.size
    if width * height > MOST_PIXELS or max(width, height) > THINNEST * min(width, height):
        expected = f"at most {MOST_PIXELS:,} pixels, with no side {THINNEST} times the other"
        raise Refusal(413, "Validation", f"Expected an image of {expected}, but got {width} x {height}.")
    return image


def _best_first(logits: np.ndarray) -> list[int]:
    return list((-logits).argsort(kind="stable").tolist())


def _json(content: object) -> JSONResponse:
    try:
        return JSONResponse(content)
    except ValueError:
        raise Refusal(424, "Backend", "The model's scores for this input are not finite.") from None
