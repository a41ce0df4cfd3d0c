"""The OpenAPI description, made from what the dialects declare."""

from collections.abc import Sequence
from importlib import metadata

from pydantic.json_schema import models_json_schema

from engine.server.errors import ApiError
from engine.server.protocol.base import Body
from engine.server.protocol.json_text import Json
from engine.server.routes import HttpRoute


def build_openapi(models: Sequence[str], routes: Sequence[HttpRoute]) -> Json:
    routes = [route for route in routes if not route.endpoint.needs_header]  # A path has one entry.
    references, definitions = models_json_schema(
        [(body, "validation") for route in routes for body in _bodies(route)],
        ref_template="#/components/schemas/{model}",
    )
    schemas = definitions["$defs"]
    for reference in references.values():
        name = reference["$ref"].rpartition("/")[2]
        schemas[name]["properties"]["model"] = {"enum": [*models, None]}
    keys: Json = {"key": {"type": "http", "scheme": "bearer"}}
    paths: Json = {}
    for route in routes:
        operation = _operation(route)
        if options := [references[body, "validation"] for body in _bodies(route)]:
            schema = options[0] if len(options) == 1 else {"anyOf": options}
            content = {"application/json": {"schema": schema, "example": route.endpoint.example}}
            operation["requestBody"] = {"required": True, "content": content}
        if header := route.dialect.key_header:
            keys[header] = {"type": "apiKey", "in": "header", "name": header}
            operation["security"] = [{}, {"key": []}, {header: []}]
        paths.setdefault(route.label, {})[route.endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "engine", "version": metadata.version("engine")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


def _bodies(route: HttpRoute) -> list[type[Body]]:
    return [body for body in (route.endpoint.body, route.endpoint.chat_body) if body]


def _operation(route: HttpRoute) -> Json:
    endpoint, dialect = route.endpoint, route.dialect
    success: Json = {endpoint.media_type: {}}
    if endpoint.body and "stream" in endpoint.body.model_fields:
        success[dialect.stream_type] = {}
    error = {"application/json": {"schema": _schema_of(dialect.error_body(ApiError(""), ""))}}
    in_query = [{"name": name, "in": "query", "schema": x} for name, x in endpoint.query.items()]
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in route.pattern.groupindex
    ]
    return {
        "summary": endpoint.handler.__doc__,
        "parameters": in_query + in_path,
        "responses": {
            "200": {"description": "Success", "content": success},
            "4XX": {"description": "The request was refused", "content": error},
            "503": {"description": "The engine is stopped, stalled or asleep", "content": error},
        },
    }


def _schema_of(example: object) -> Json:
    """Of an error's body, in which a null stands for a text that may be absent."""
    if isinstance(example, dict):
        properties = {key: _schema_of(value) for key, value in example.items()}
        return {"type": "object", "required": list(example), "properties": properties}
    if example is None:
        return {"type": ["string", "null"]}
    types = {str: "string", int: "integer", bool: "boolean", list: "array"}
    return {"type": types[type(example)]}
