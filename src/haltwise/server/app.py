"""Putting the server together, and running it until it is told to stop."""

import signal
import socket
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from haltwise.inference.certificate import Certificate, Json, guarantee
from haltwise.inference.errors import HaltwiseError, HaltwiseWarning, version
from haltwise.inference.progress import log
from haltwise.prediction.answerer import Answerer
from haltwise.prediction.cutting import TooLong
from haltwise.server import schemas
from haltwise.server.batcher import Batcher
from haltwise.server.connection import Connection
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
ERRORS = {
    400: "There is no input",
    401: "The key is wrong",
    408: "The body came too slowly",
    413: "The request is over a limit",
    422: "The request is malformed",
    424: "The model cannot answer it",
    429: "Too many requests are waiting",
    504: "The function that the model defers to took too long",
}


def serve(
    model: Answerer, name: str, host: str, port: int, limits: Limits, api_key: str | None, audit: float | None
) -> None:
    """SIGTERM and Ctrl-C close the port, and finish the requests that were let in."""
    app = make_app(model, name, limits, api_key, audit)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise HaltwiseError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from error
    # asyncio does this only for sockets that it made. Without it, a response waits 40 ms for its header's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # This comes with every batch, and with other numbers each time.
    warnings.filterwarnings("ignore", ".*are not finite", HaltwiseWarning)
    for stop in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it is done.
        signal.signal(stop, lambda *_: None)
    log.info("Serving %s on http://%s:%d", name, f"[{host}]" if ":" in host else host, listener.getsockname()[1])
    config = uvicorn.Config(app, log_level="warning", access_log=False, server_header=False, http=Connection, ws="none")
    uvicorn.Server(config).run([listener])


def make_app(model: Answerer, name: str, limits: Limits, api_key: str | None, audit: float | None) -> FastAPI:
    if model.preprocessor.takes == "tensor":
        raise HaltwiseError("Expected a model for texts or images to serve, but this one takes arrays. Use `predict`.")
    if api_key == "":
        raise HaltwiseError("Expected a key, but --api-key or HALTWISE_API_KEY is empty. Set it, or leave it out.")
    if audit is None:
        audit = AUDITED if model.facts.get("reference") and model.facts["audit"]["early"] else 0
    model.check_options(audit or None, False, None)
    metrics = Metrics(model.facts["exits"])
    batcher = Batcher(model, audit, metrics.observe, limits.function_seconds)
    metrics.watch(lambda: batcher.queued, batcher.audit_state if audit else None)
    routes = Routes(model, batcher, limits)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        batcher.start()
        yield
        batcher.stop()

    app = FastAPI(title="haltwise", version=version(), lifespan=lifespan, redoc_url=None)
    app.add_middleware(Gate, limits=limits, api_key=api_key, metrics=metrics)
    for kind in (Refusal, HaltwiseError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    uploads = model.preprocessor.takes == "image"
    app.post("/predict", **_described(schemas.PredictRequest, schemas.PredictResponse, uploads))(routes.predict)
    for path in ("/", "/invocations"):
        app.post(path, include_in_schema=False)(routes.either)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        app.post(path, **_described(schemas.RerankRequest, schemas.RerankResponse))(routes.rerank)

    @app.get("/ping", include_in_schema=False)
    @app.get("/health", response_class=Response)
    async def health() -> Response:
        """200 once the model is loaded, and 503 while the function that it defers to hangs. It needs no key."""
        return Response(status_code=503 if batcher.calls and batcher.calls.is_down else 200)

    @app.get("/info")
    async def info() -> Json:
        """The model, its certificate and the server's limits."""
        return _info(model, name, limits, batcher)

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """In the text format of Prometheus."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = refusing(
            Refusal(error.status_code, "Validation", NO_ROUTE if error.status_code == 404 else error.detail)
        )
        response.headers.update(error.headers or {})
        return response
    status = 413 if isinstance(error, TooLong) else 422
    return refusing(error if isinstance(error, Refusal) else Refusal(status, "Validation", str(error)))


def _described(body: type[BaseModel], response: object, uploads: bool = False) -> dict[str, Any]:
    """For OpenAPI. The routes parse their own bodies, since one takes several types and all give TEI's errors."""
    schema = body.model_json_schema()
    schema = _inlined(schema, schema.pop("$defs", {}))
    content: Json = {"application/json": {"schema": schema}}
    if uploads:
        file = {"type": "string", "format": "binary"}
        content["application/octet-stream"] = {"schema": file}
        content["multipart/form-data"] = {"schema": {"type": "object", "properties": {"file": file}}}
    errors = {status: {"model": schemas.Error, "description": meaning} for status, meaning in ERRORS.items()}
    extra = {"requestBody": {"required": True, "content": content}}
    return {"response_model": response, "responses": errors, "openapi_extra": extra}


def _inlined(schema: Any, definitions: Json) -> Any:
    """Replace each reference in a JSON schema by its definition."""
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    own = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return {key: _inlined(value, definitions) for key, value in own.items()}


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
        "early_answers": bool(batcher.tiers) and batcher.tiers[0].last_exit is not None,
        "audit": batcher.audit_state() if batcher.audit else None,
        "notes": notes,
    }
