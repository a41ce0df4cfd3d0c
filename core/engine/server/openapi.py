"""The OpenAPI description, made from the routes and the request models."""

from collections.abc import Sequence
from importlib import metadata

from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from engine.server.endpoints import ENDPOINTS
from engine.server.protocol.base import Json
from engine.server.routes import dialect_at
from engine.server.streams import EVENTS, JSON_LINES

_NOT_JSON = {"/": "text/html", "/metrics": "text/plain"}
_QUERIES: dict[str, dict[str, Json]] = {
    "/sleep": {"level": {"enum": [1, 2], "default": 1}},
    "/v1/responses/{response_id}/input_items": {
        "after": {"type": "string"},
        "limit": {"type": "integer", "minimum": 1, "maximum": 100, "default": 20},
        "order": {"enum": ["asc", "desc"], "default": "desc"},
    },
}
_TEXT = {"type": "string"}
_ERROR_NAMES = {"openai": "Error", "anthropic": "AnthropicError", "ollama": "OllamaError"}


def _object(**properties: Json) -> Json:
    return {"type": "object", "required": list(properties), "properties": properties}


_ERRORS = {
    "Error": _object(
        error=_object(message=_TEXT, type=_TEXT, param={"type": ["string", "null"]}, code=_TEXT)
    ),
    "AnthropicError": _object(
        type=_TEXT, error=_object(type=_TEXT, message=_TEXT), request_id=_TEXT
    ),
    "OllamaError": _object(error=_TEXT),
}


def build_openapi(model_name: str, routes: Sequence[Route]) -> Json:
    bodies = {
        path: [body for body in (endpoint.body, endpoint.chat_body) if body]
        for path, endpoint in ENDPOINTS.items()
    }
    references, definitions = models_json_schema(
        [(body, "validation") for own in bodies.values() for body in own],
        ref_template="#/components/schemas/{model}",
    )
    schemas = definitions["$defs"] | _ERRORS
    for body, _ in references:
        schemas[body.__name__]["properties"]["model"] = {"enum": [model_name, None]}

    paths: Json = {}
    for route in routes:
        if route.path not in ENDPOINTS:
            paths.setdefault(route.path_format, {}).update(_bodiless(route))
    for path, endpoint in ENDPOINTS.items():
        options = [references[body, "validation"] for body in bodies[path]]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        content = {"application/json": {"schema": schema, "example": endpoint.example}}
        stream = JSON_LINES if dialect_at(path) == "ollama" else EVENTS
        streams = [stream] if "stream" in endpoint.body.model_fields else []
        operation = _operation(path, endpoint.handler.__doc__, "application/json", *streams)
        paths[path] = {"post": operation | {"requestBody": {"required": True, "content": content}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "engine", "version": metadata.version("engine")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _bodiless(route: Route) -> Json:
    operation = _operation(
        route.path, route.endpoint.__doc__, _NOT_JSON.get(route.path, "application/json")
    )
    operation["parameters"] = [
        {"name": name, "in": "query", "schema": schema}
        for name, schema in _QUERIES.get(route.path, {}).items()
    ] + [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.param_convertors
    ]
    return {method.lower(): operation for method in route.methods or () if method != "HEAD"}


def _operation(path: str, summary: str | None, *media_types: str) -> Json:
    schema = {"$ref": f"#/components/schemas/{_ERROR_NAMES[dialect_at(path)]}"}
    error = {"application/json": {"schema": schema}}
    return {
        "summary": summary,
        "responses": {
            "200": {"description": "Success", "content": {kind: {} for kind in media_types}},
            "4XX": {"description": "The request was refused", "content": error},
            "503": {"description": "The engine is stopped, stalled or asleep", "content": error},
        },
    }
