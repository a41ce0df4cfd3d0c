"""The OpenAPI description, made from the routes and the request models."""

from collections.abc import Sequence
from importlib import metadata

from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from engine.server.endpoints import ENDPOINTS
from engine.server.protocol.base import Json

_NOT_JSON = {"/": "text/html", "/metrics": "text/plain"}
_QUERIES = {"/sleep": [{"name": "level", "in": "query", "schema": {"enum": [1, 2], "default": 1}}]}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"]},
                "code": {"type": "string"},
            },
        }
    },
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
    schemas = definitions["$defs"] | {"Error": _ERROR}
    for body, _ in references:
        schemas[body.__name__]["properties"]["model"] = {"enum": [model_name, None]}

    paths = {route.path_format: _bodiless(route) for route in routes if route.path not in ENDPOINTS}
    for path, endpoint in ENDPOINTS.items():
        options = [references[body, "validation"] for body in bodies[path]]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        content = {"application/json": {"schema": schema, "example": endpoint.example}}
        streams = ["text/event-stream"] if "stream" in endpoint.body.model_fields else []
        operation = _operation(endpoint.handler.__doc__, "application/json", *streams)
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
    operation = _operation(route.endpoint.__doc__, _NOT_JSON.get(route.path, "application/json"))
    operation["parameters"] = _QUERIES.get(route.path, []) + [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.param_convertors
    ]
    return {"post" if route.methods == {"POST"} else "get": operation}


def _operation(summary: str | None, *media_types: str) -> Json:
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    return {
        "summary": summary,
        "responses": {
            "200": {"description": "Success", "content": {kind: {} for kind in media_types}},
            "4XX": {"description": "The request was refused", "content": error},
            "503": {"description": "The engine is stopped, stalled or asleep", "content": error},
        },
    }
