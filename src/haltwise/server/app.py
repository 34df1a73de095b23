"""Putting the server together: its routes, its limits, its batcher and its metrics."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import cache

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from haltwise.data.samples import Samples
from haltwise.inference.certificate import Certificate, Json, guarantee
from haltwise.inference.errors import HaltwiseError, version
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.cutting import TooLong
from haltwise.prediction.exported import Exported
from haltwise.server.batcher import Batcher
from haltwise.server.gate import Gate, Limits, refusing
from haltwise.server.metrics import Metrics
from haltwise.server.routes import Routes
from haltwise.server.schemas import Refusal

#: Of the early answers, unless another share is asked for.
AUDITED = 0.01
NO_ROUTE = (
    "There is no such route. This server classifies, scores and reranks, and gives neither embeddings nor tokens. It "
    "has POST /predict, /rerank, /v1/rerank and /v2/rerank, and GET /health, /info, /metrics and /docs."
)


def make_app(
    model: Answerer, name: str, limits: Limits, api_key: str | None, audit: float | None, falls_back: bool = False
) -> Starlette:
    """Make the app that answers for `model`. If it `falls_back`, the reference answers once quality has fallen."""
    if model.preprocessor.takes == "tensor":
        raise HaltwiseError("Expected a model for texts or images to serve, but this one takes arrays. Use `predict`.")
    if api_key == "":
        raise HaltwiseError("Expected a key, but --api-key or HALTWISE_API_KEY is empty. Set it, or leave it out.")
    if falls_back:
        _check_fallback(model, audit)
    if audit is None:
        audit = AUDITED if (falls_back or model.facts.get("reference")) and model.facts["audit"]["early"] else 0
    model.check_options(audit or None, False, None)
    if audit or falls_back:
        # This opens the reference if `load` has left it out. Later, a save into the folder may have deleted its files.
        model.answer(Samples("text", []), full=True)
    metrics = Metrics(model.facts["exits"])
    batcher = Batcher(model, audit, metrics.observe, limits.function_seconds, falls_back)
    metrics.watch(lambda: batcher.queued, batcher.audit_state if audit else None)
    answering = Routes(model, batcher, limits)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        batcher.start()
        yield
        batcher.stop()

    async def health(request: Request) -> Response:
        """Give 200 once the model is loaded, and 503 while the function that it defers to hangs. It needs no key."""
        return Response(status_code=503 if batcher.calls and batcher.calls.is_down else 200)

    async def info(request: Request) -> Response:
        """Describe the model, its certificate and the server's limits."""
        return JSONResponse(_info(model, name, limits, batcher))

    async def prometheus(request: Request) -> Response:
        """In the text format of Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/predict", answering.predict, methods=["POST"]),
        *(Route(path, answering.rerank, methods=["POST"]) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
        *(Route(path, answering.either, methods=["POST"], include_in_schema=False) for path in ("/", "/invocations")),
        Route("/health", health),
        Route("/ping", health, include_in_schema=False),
        Route("/info", info),
        Route("/metrics", prometheus),
    ]

    @cache
    def documentation() -> ASGIApp:
        from haltwise.server import description

        return description.documentation(routes, uploads=model.preprocessor.takes == "image")

    async def document(scope: Scope, receive: Receive, send: Send) -> None:
        pages = await asyncio.to_thread(documentation)  # Importing FastAPI would hold up every request.
        await pages(scope, receive, send)

    pages = [Route(path, Router(default=document), methods=["GET"]) for path in ("/docs", "/openapi.json")]
    app = Starlette(routes=[*routes, *pages], lifespan=lifespan)
    app.add_middleware(Gate, limits=limits, api_key=api_key, metrics=metrics)
    for kind in (Refusal, HaltwiseError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    return app


def _check_fallback(model: Answerer, audit: float | None) -> None:
    """Refuse --on-alarm full at the start, if no alarm could be raised or no reference could answer after one."""
    if audit == 0:
        raise HaltwiseError("--on-alarm full needs the audit, but --audit 0 switches it off. Leave one out.")
    facts = model.facts
    is_int8_alone = facts.get("reference") == "int8" and len(facts["exits"]) == 1
    if isinstance(model, Exported) and (is_int8_alone or not facts.get("reference")):
        found = "it in int8 alone" if is_int8_alone else "none" if "reference" in facts else "no audit"
        raise HaltwiseError(
            f"--on-alarm full needs the original model to compare with and to answer, but {model.path.name} has "
            f"{found}. Serve the saved folder, with haltwise and not haltwise-serve."
        )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = refusing(
            Refusal(error.status_code, "Validation", NO_ROUTE if error.status_code == 404 else error.detail)
        )
        response.headers.update(error.headers or {})
        return response
    status = 413 if isinstance(error, TooLong) else 422
    return refusing(error if isinstance(error, Refusal) else Refusal(status, "Validation", str(error)))


def _info(model: Answerer, name: str, limits: Limits, batcher: Batcher) -> Json:
    facts = model.facts
    decoder = model.decoder
    names = list(map(str, getattr(decoder, "names", None) or getattr(decoder, "tags", ["LABEL_0"])))
    labels = {"id2label": dict(enumerate(names)), "label2id": {label: index for index, label in enumerate(names)}}
    certificate = Certificate.from_json(facts["certificate"])
    notes = []
    if "costs" not in facts:
        notes.append("This file is from an earlier haltwise, so there are no early answers and no audit. Export again.")
    elif not (facts["reference"] or batcher.audit):
        notes.append("The original model is not at hand, so there is no audit.")
    elif facts["reference"] == "int8" and batcher.audit:
        notes.append("The audit compares with the original model in int8.")
    if batcher.has_fallen_back:
        notes.append("Quality has fallen, so the reference answers every request. Fit again, and restart the server.")
    if batcher.audit_failures:
        notes.append("The audit has failed, so drift may go unnoticed. The server's log has the traceback.")
    return {
        "model_id": name,
        "model_dtype": facts["precision"],
        "model_type": {"reranker" if decoder.kind == "ranking" else "classifier": labels},
        "max_input_length": facts["preprocessing"].get("max_length"),
        "max_client_batch_size": limits.inputs,
        "max_concurrent_requests": limits.requests,
        "max_request_tokens": limits.tokens,
        "max_body_bytes": limits.body_bytes,
        "auto_truncate": True,
        "version": version(),
        "output": decoder.kind,
        "exits": facts["exits"],
        "certificate": asdict(certificate),
        "guarantee": guarantee(certificate),
        "needs_retriever_scores": bool(facts["preprocessing"].get("scored")),
        "early_answers": not batcher.has_fallen_back and any(tier.last_exit is not None for tier in batcher.tiers),
        "on_alarm": "full" if batcher.falls_back else "warn",
        "audit": batcher.audit_state() if batcher.audit else None,
        "notes": notes,
    }
