"""What each route answers."""

import asyncio
import base64
import binascii
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse

from haltwise.inference.certificate import Json
from haltwise.inference.decoding import ScoreDecoder, is_void, sigmoid
from haltwise.inference.errors import HaltwiseError, warn
from haltwise.inference.images import Packed
from haltwise.inference.preprocessing import TextPreprocessor
from haltwise.inference.ranking import Query, RankingDecoder
from haltwise.inference.zero_shot import check_asked
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.cutting import differing
from haltwise.prediction.pipelines import as_item, check_entity_options, entities_but, label_scores
from haltwise.server.batcher import Answer, Batcher
from haltwise.server.gate import Limits
from haltwise.server.schemas import Parameters, PredictRequest, Refusal, RerankRequest
from haltwise.server.sizes import MANY_CHARACTERS, check_count, check_images, check_texts, is_plainly_small, texts_of

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

#: As nginx says that a client has gone. Nobody receives it.
GONE = 499
AS_BATCH = 'Send a batch as [["a"], ["b"]].'
NOT_FINITE = "The model's scores for this input are not finite."


class _Either(BaseModel):
    query: str | None = None


@dataclass
class Routes:
    model: Answerer
    batcher: Batcher
    limits: Limits
    #: Long texts are measured one request at a time, which bounds the tokenizer's memory.
    measuring: ThreadPoolExecutor = field(default_factory=partial(ThreadPoolExecutor, 1))

    async def either(self, request: Request) -> JSONResponse:
        """Rerank if the request has a query, and predict otherwise."""
        has_query = self.model.preprocessor.takes == "text" and _parsed(_Either, await request.body()).query is not None
        return await (self.rerank if has_query else self.predict)(request)

    async def predict(self, request: Request) -> JSONResponse:
        """Classify or score texts, pairs or images, or find entities."""
        if self.model.preprocessor.takes == "image":
            body, items, is_batch = await self._images(request)
        else:
            body = _parsed(PredictRequest, await request.body())
            items, is_batch = self._texts(body)
        options = body.parameters or Parameters()
        check_entity_options(options.aggregation_strategy, options.ignore_labels)
        check_asked(self.model.facts.get("zero_shot"), vars(options))
        rows = []
        for result, row in await self._answers(request, items, vars(body) | vars(options)):
            if hasattr(result, "entities"):
                rows.append(entities_but(options.ignore_labels, result.entities[row]))
            else:
                function = "none" if body.raw_scores else options.function_to_apply
                rows.append(label_scores(self.model, result, row, function)[: options.top_k])
        return _json(rows if is_batch else rows[0])

    async def rerank(self, request: Request) -> JSONResponse:
        """Order texts or documents by their relevance to a query."""
        body = _parsed(RerankRequest, await request.body())
        texts = body.candidates()
        logits = await self._logits(request, body, texts)
        scores = (logits if body.raw_scores else sigmoid(logits)).tolist()
        best = (-logits).argsort(kind="stable").tolist()[: body.top_n]
        covered = getattr(self.model.decoder, "top_k", len(best))
        if body.top_n and len(best) > covered:
            warn(f"A request asked for more than the top {covered}, which the certificate covers.")
        if body.documents is None:
            ranks: list[Json] = [{"index": at, "score": scores[at]} for at in best]
            has_texts = body.return_text or body.return_documents
            return _json([each | {"text": texts[each["index"]]} for each in ranks] if has_texts else ranks)
        version = request.url.path.removesuffix("rerank").strip("/v")
        results = [
            {"index": at, "relevance_score": scores[at], **_document(texts[at], version, body.return_documents)}
            for at in best
        ]
        meta = {"api_version": {"version": "2" if version == "2" else "1"}}
        return _json({"id": str(uuid.uuid4()), "results": results, "meta": meta})

    def _texts(self, body: PredictRequest) -> tuple[list[object], bool]:
        """Read a request's items, and tell whether the response is a list of their answers."""
        inputs: Any = body.inputs
        finds_entities = self.model.decoder.kind == "tokens"
        if isinstance(inputs, str):
            is_flat = body.parameters is None or finds_entities or body.parameters.candidate_labels is not None
            return [self._item([inputs])], not is_flat
        is_nested = not inputs or isinstance(inputs[0], list)
        if is_nested or body.parameters is not None or finds_entities:
            check_count(len(inputs), self.limits.inputs)
            return [self._item(each if is_nested else [each]) for each in inputs], True
        if len(inputs) > 2:
            raise HaltwiseError(f"Expected a text or a pair, but got {len(inputs)} texts. {AS_BATCH}")
        return [self._item(inputs)], False

    def _item(self, texts: Sequence[str]) -> object:
        if len(texts) == 2 and getattr(self.model.preprocessor, "single", False):
            raise HaltwiseError(f"Expected single texts, as this model was fitted on, but got a pair. {AS_BATCH}")
        return as_item(self.model, texts)

    async def _images(self, request: Request) -> tuple[PredictRequest, list[object], bool]:
        """From the body itself, from the files of a form, or from JSON with base64."""
        kind = request.headers.get("content-type", "")
        body = PredictRequest(inputs="")
        files: Sequence[object]
        if kind.startswith("multipart/"):
            async with request.form(max_files=self.limits.inputs + 1) as form:
                files = [await each.read() for _, each in form.multi_items() if isinstance(each, UploadFile)]
            is_batch = len(files) > 1
        elif kind.startswith("application/json"):
            body = _parsed(PredictRequest, await request.body())
            is_batch = not isinstance(body.inputs, str)
            files = body.inputs if is_batch else [body.inputs]
        else:
            is_batch = False
            files = [await request.body()]
        check_count(len(files), self.limits.inputs)
        return body, [Packed(f"number {at}", _content(file)) for at, file in enumerate(files, 1)], is_batch

    async def _logits(self, request: Request, body: RerankRequest, texts: list[str]) -> np.ndarray:
        """Of each document. A scorer of pairs reranks too, by scoring every one."""
        decoder = self.model.decoder
        preprocessor = self.model.preprocessor
        reads_pairs = isinstance(preprocessor, TextPreprocessor) and not preprocessor.single
        if not (reads_pairs and isinstance(decoder, RankingDecoder | ScoreDecoder)):
            found = "reads no pairs" if isinstance(decoder, ScoreDecoder) else f"has the output {decoder.kind}"
            raise Refusal(424, "Backend", f"Expected a reranker, but this model {found}. Use /predict.")
        assert isinstance(preprocessor, TextPreprocessor)
        check_count(len(texts), self.limits.inputs)
        if body.max_tokens_per_doc:
            cutting = partial(preprocessor.starts, texts, body.max_tokens_per_doc)
            texts = await self._tokenising(cutting, sum(map(len, texts)))
        query = Query.checked(body.query, texts, body.retriever_scores)
        if isinstance(decoder, RankingDecoder):
            [(result, row)] = await self._answers(request, [query], vars(body))
            return np.asarray(decoder.logit(result.output[row]))
        answers = await self._answers(request, [(query.text, text) for text in texts], vars(body))
        return np.array([result.output[row, 0] for result, row in answers])

    async def _is_large(self, items: Sequence[Any], options: Json) -> bool:
        """Check the `items` against the limits and the request's `options`, and say whether they take long."""
        preprocessor = self.model.preprocessor
        if not isinstance(preprocessor, TextPreprocessor):
            return await asyncio.to_thread(check_images, items)
        cutting = differing(preprocessor, options)
        texts = texts_of(preprocessor, items)
        limit = (self.limits.tokens, self.model.passes)
        if not cutting and is_plainly_small(texts, *limit):
            return False
        size = sum(map(len, texts))
        return await self._tokenising(partial(check_texts, preprocessor, items, cutting, *limit), size)

    async def _tokenising(self, work: Callable[[], T], size: int) -> T:
        """Do `work` on texts of `size` characters in a thread, where short ones do not wait for long ones."""
        return await asyncio.get_running_loop().run_in_executor(
            self.measuring if size > MANY_CHARACTERS else None, work
        )

    async def _answers(self, request: Request, items: Sequence[object], options: Json) -> list[Answer]:
        answers = self.batcher.submit(items, await self._is_large(items, options))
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
        if not (error is None or isinstance(error, HaltwiseError | Refusal)):
            # Another library's message may quote the input, so it goes to the client alone, and not into a log.
            raise Refusal(424, "Backend", f"The model failed with {type(error).__name__}: {error}"[:300])
        found = answers.result()
        if any(is_void(np.atleast_2d(result.output[row])).any() for result, row in found):
            raise Refusal(424, "Backend", NOT_FINITE)
        return found


def _parsed(kind: type[Body], content: bytes) -> Body:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        errors = error.errors(include_input=False)[:3]
        faults = [f"{'.'.join(map(str, each['loc'])) or 'the body'}: {each['msg']}" for each in errors]
        raise HaltwiseError(f"Expected JSON as /docs describes it, but found: {'; '.join(faults)}.") from None


def _document(text: str, version: str, is_wanted: bool | None) -> Json:
    """Give the fields that return a document, on the route of that `version`."""
    if is_wanted and version not in ("1", "2"):
        # Clients of vLLM and of Infinity send this same request, and each fails on the other's form of `document`.
        return {"text": text}
    return {"document": {"text": text}} if is_wanted or (is_wanted is None and version != "2") else {}


def _content(file: object) -> bytes:
    """Decode a file that came as bytes or in base64."""
    try:
        return file if isinstance(file, bytes) else base64.b64decode(str(file).rpartition("base64,")[2])
    except (binascii.Error, ValueError) as error:
        raise HaltwiseError(
            "Expected each image in base64, but got other text. Neither paths nor URLs are read."
        ) from error


def _json(content: object) -> JSONResponse:
    try:
        return JSONResponse(content)
    except ValueError:
        raise Refusal(424, "Backend", NOT_FINITE) from None
