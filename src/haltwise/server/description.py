"""The OpenAPI description of the routes. FastAPI takes long to import, so it is made when it is first asked for."""

from typing import Any

from fastapi import FastAPI, Response
from pydantic import BaseModel
from starlette.routing import Route

from haltwise.inference.certificate import Json
from haltwise.inference.errors import version
from haltwise.server import schemas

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


def documentation(routes: list[Route], uploads: bool) -> FastAPI:
    """Make an app whose /openapi.json and /docs describe the `routes`. /predict may take `uploads` of images."""
    app = FastAPI(title="haltwise", version=version(), redoc_url=None)
    options = {
        "predict": _described(schemas.PredictRequest, schemas.PredictResponse, uploads),
        "rerank": _described(schemas.RerankRequest, schemas.RerankResponse),
        "info": {"response_model": Json},
    }
    for route in routes:
        app.add_api_route(
            route.path,
            route.endpoint,
            methods=sorted((route.methods or set()) - {"HEAD"}),
            include_in_schema=route.include_in_schema,
            **options.get(route.name, {"response_class": Response}),
        )
    app.openapi()  # FastAPI keeps it, and would otherwise make it on the event loop.
    return app


def _described(body: type[BaseModel], response: object, uploads: bool = False) -> dict[str, Any]:
    """Describe a route for OpenAPI. Routes parse their own bodies, to take several types and give TEI's errors."""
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
